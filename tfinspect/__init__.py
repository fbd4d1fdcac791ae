"""Find the op, layer, line and sample where a Keras model's NaN was born."""

from typing import TYPE_CHECKING, Any

from tfinspect.history import last
from tfinspect.record import Dump, Finding, has_inf_or_nan
from tfinspect.run import Run, load

# This rebinds `tfinspect.watch` from the subpackage to the function of that name.
from tfinspect.watch import capture, watch

if TYPE_CHECKING:
    from tfinspect.magic import load_ipython_extension as load_ipython_extension
    from tfinspect.watch import Callback

__all__ = [
    "Callback",
    "Dump",
    "Finding",
    "Run",
    "capture",
    "has_inf_or_nan",
    "last",
    "load",
    "watch",
]

# These need TensorFlow or IPython, which reading a saved run must not.
_LAZY = {
    "Callback": "tfinspect.watch",
    "load_ipython_extension": "tfinspect.magic",
    "unload_ipython_extension": "tfinspect.magic",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tfinspect' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)
