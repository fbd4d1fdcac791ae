"""Skip the rest of a batch: what a custom loop does with the results of a step that was undone.

The loop goes on to hand that step's NaN gradients to an optimizer, or its NaN predictions to a
metric. Until the next step begins, each of them drops one update that is not finite.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.calls.driver import Driver
from tfinspect.execute import batch, variables
from tfinspect.hooks.patching import Patch, Wrappers
from tfinspect.private import keras_private


class _SkippedBatch:
    """The time from a skipped step to the next step, on one thread."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._step_at = Driver.last_step_at
        self._updated: set[int] = set()

    def drops(self, receiver: object, arguments: Any) -> bool:
        """An optimizer or a metric that comes a second time is at work on another batch."""
        if self._step_at != Driver.last_step_at or id(receiver) in self._updated:
            _patch.remove(self)
            return False
        is_dropped = guard.optional(lambda: _holds_non_finite(arguments), False)
        self._updated.update([id(receiver)] if is_dropped else [])
        return is_dropped


def begin() -> None:
    """A step of this thread has just been undone."""
    earlier = _of_this_thread()
    _patch.add(_SkippedBatch())
    if earlier is not None:
        _patch.remove(earlier)


def end() -> None:
    if (skipped := _of_this_thread()) is not None:
        _patch.remove(skipped)


def _of_this_thread() -> _SkippedBatch | None:
    return next((user for user in _patch.users if user.thread == threading.get_ident()), None)


def _holds_non_finite(arguments: Any) -> bool:
    leaves = tf.nest.flatten(arguments)
    tensors = batch.tensors_in([leaf for leaf in leaves if not hasattr(leaf, "assign")])
    tensors += [
        tf.constant(leaf)
        for leaf in leaves
        if isinstance(leaf, float | np.floating | np.ndarray) and np.result_type(leaf).kind == "f"
    ]
    return bool(variables.non_finite({str(i): tensor for i, tensor in enumerate(tensors)}))


def _dropping(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def wrapper(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        skipped = _of_this_thread() if tf.executing_eagerly() else None
        if skipped is not None:
            args = _listed(args)
            if skipped.drops(receiver, (args, kwargs)):
                return None
        return update(receiver, *args, **kwargs)

    return wrapper


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keras 2's optimizers take a `zip`, which can be read only once."""
    return tuple(list(each) if isinstance(each, Iterator) else each for each in args)


def _subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _wrappers() -> Wrappers:
    metrics = (each for base in keras_private.classes().metric for each in _subclasses(base))
    updates = [(metric, "update_state") for metric in metrics if "update_state" in vars(metric)]
    return dict.fromkeys([*updates, *keras_private.update_methods()], _dropping)


_patch = Patch(_wrappers)
