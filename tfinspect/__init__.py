"""Find the op, layer, line and sample where a Keras model's NaN was born."""

from typing import TYPE_CHECKING, Any

from tfinspect.api import capture, compare, scan, watch
from tfinspect.errors import NumericError
from tfinspect.history import last
from tfinspect.record import Dump, Finding, has_inf_or_nan
from tfinspect.record.edit import Edit
from tfinspect.run import Run, load

if TYPE_CHECKING:
    from tfinspect.api import Callback
    from tfinspect.magic import load_ipython_extension as load_ipython_extension

__all__ = [
    "Callback",
    "Dump",
    "Edit",
    "Finding",
    "NumericError",
    "Run",
    "capture",
    "compare",
    "has_inf_or_nan",
    "last",
    "load",
    "scan",
    "watch",
]

# These need TensorFlow or IPython, which reading a saved run must not.
_LAZY = {
    "Callback": "tfinspect.api",
    "load_ipython_extension": "tfinspect.magic",
    "unload_ipython_extension": "tfinspect.magic",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tfinspect' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)
