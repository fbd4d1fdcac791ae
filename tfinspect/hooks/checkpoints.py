"""Keep ruined weights out of the checkpoints that are written while a call is watched.

The patches are on the functions that every way of saving ends in, so it does not matter under
which name the user imported one.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from tfinspect.calls.driver import training_calls
from tfinspect.hooks.patching import Patch
from tfinspect.private import keras_private


class _Saving(threading.local):
    now = False
    """These functions call one another, and only the outermost has to look at the weights."""


_saving = _Saving()


def _with_good_weights(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _saving.now or not tf.executing_eagerly():
            return write(*args, **kwargs)
        try:
            _saving.now = True
            with ExitStack() as guarded:
                for call in training_calls():
                    guarded.enter_context(call.good_weights())
                return write(*args, **kwargs)
        finally:
            _saving.now = False

    return wrapper


patch = Patch(lambda: dict.fromkeys(keras_private.checkpoint_writers(), _with_good_weights))
