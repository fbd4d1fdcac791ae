"""How watching starts: `capture`, `Callback`, `watch` and `--on`.

TensorFlow is imported on first use.
"""

import os
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfinspect import progress
from tfinspect.options import DEFAULT_MEMORY, OnError, Options, require_tensorflow_backend

if TYPE_CHECKING:
    from tfinspect.api.callback import Callback
    from tfinspect.api.function import Watched
    from tfinspect.hooks.session import Session
    from tfinspect.hooks.standing import Standing
    from tfinspect.run import Run

__all__ = ["Callback", "Session", "Standing", "capture", "compare", "scan", "watch"]

_LAZY = {"Callback": "api.callback", "Session": "hooks.session", "Standing": "hooks.standing"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_tensorflow_backend()
    return getattr(import_module(f"tfinspect.{_LAZY[name]}"), name)


def capture(
    *,
    ignore: object = (),
    stop: bool | None = None,
    on_error: OnError | None = None,
    steps: int | Iterable[int] = (),
    memory: int = DEFAULT_MEMORY,
    save_to: str | os.PathLike[str] | None = None,
    every: int | None = None,
    strict: bool | str | Iterable[str] = False,
) -> "Session":
    """Watch the Keras calls, custom steps and eager code in a `with` block. Gives the `Run`.

    Args:
        ignore: Layers whose infinities are intended: names, paths, globs or `Layer` objects.
        stop: Short for `on_error="stop"` if true, and for `"continue"` if false.
        on_error: `"stop"` (the default) ends a `fit` that has ruined its weights and puts the
            last good ones back; `"continue"` touches nothing; `"raise"` restores, saves and raises
            `NumericError`; `"skip"` undoes the step and trains on.
        steps: Further step numbers to record.
        memory: Bytes for kept values, batches and snapshots, apart from the newest snapshot.
        save_to: Where to save the run whenever a call ends or raises.
        every: Keep each layer's statistics at every Nth training step, for `Run.layers()`.
        strict: `True`, or the kinds of warning that are to count as errors.
    """
    options = Options.of(
        ignore=ignore,
        stop=stop,
        on_error=on_error,
        steps=steps,
        memory=memory,
        save_to=save_to,
        every=every,
        strict=strict,
    )
    session: Session = __getattr__("Session")(options)
    return session


def watch(
    function: Any,
    *,
    ignore: object = (),
    stop: bool | None = None,
    on_error: OnError | None = None,
    steps: int | Iterable[int] = (),
    memory: int = DEFAULT_MEMORY,
    save_to: str | os.PathLike[str] | None = None,
    every: int | None = None,
    strict: bool | str | Iterable[str] = False,
) -> "Watched":
    """Wrap a function or a model so that each call is one watched step. `.run` is its `Run`.

    The options are those of `capture`. Nothing stops the loop, since that is the caller's.
    """
    options = Options.of(
        ignore=ignore,
        stop=stop,
        on_error=on_error,
        steps=steps,
        memory=memory,
        save_to=save_to,
        every=every,
        strict=strict,
    )
    require_tensorflow_backend()
    from tfinspect.api.function import Watched

    return Watched(function, options)


def scan(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int = 32,
    ignore: object = (),
) -> "Run":
    """Find every sample that gives an error. `bad_samples()` of the result lists them.

    Each batch goes through the model's own step, on copies of the current weights, so nothing
    changes. That is the training step if the model has a loss, and otherwise predict.
    An interrupt gives the result so far.

    Args:
        x, y, sample_weight: The data, as `fit` takes it.
        batch_size: For arrays and frames. Other data comes in its own batches.
        ignore: Layers whose infinities are intended: names, paths, globs or `Layer` objects.
    """
    options = Options.of(ignore=ignore)
    require_tensorflow_backend()
    from tfinspect.samples.tables import Data
    from tfinspect.scanning.scan import scan_and_tell

    data = Data({"x": x, "y": y, "sample_weight": sample_weight}, batch_size=batch_size)
    return scan_and_tell(model, data, options)


def compare(
    model: Any, other: Any, x: Any, y: Any = None, *, memory: int = DEFAULT_MEMORY
) -> "Run":
    """Take one batch through two things that should agree, and find the layer where they part.

    If they differ by more than rounding, the run has one error, of kind `difference`. Its `layer`
    makes the difference, and its `cause` says how. Neither model is changed.

    Args:
        model: A built model of Keras 3 or Keras 2. It runs in inference mode.
        other: Another model; a dict of arrays by the names of `model`'s layers; or, for the same
            model in another way, `"mixed_float16"`, `"mixed_bfloat16"`, `"float32"`, `"float64"`,
            `"xla"` or `"training"`.
        x: One batch, as `predict_on_batch` takes it.
        y: Its targets, to compare the loss and the gradients too.
        memory: Bytes for the layers' outputs. What does not fit goes to a temporary file.
    """
    options = Options.of(memory=memory)
    require_tensorflow_backend()
    from tfinspect.api.comparison import run_comparison

    with progress.shown("comparing"):
        return run_comparison(model, other, x, y, options)
