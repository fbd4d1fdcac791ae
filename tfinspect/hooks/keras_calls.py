"""Put tfinspect between Keras and a model's step functions, for as long as a call is attached.

The patches are on `keras.Model`, not on any model, and each thread sees only its own calls. So
nothing is left on a model, a recompile needs no care, and other threads run plainly.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras

from tfinspect.calls.keras_call import KerasCall
from tfinspect.hooks import checkpoints
from tfinspect.hooks.patching import Patch, Wrappers
from tfinspect.private import keras_private
from tfinspect.record import CallKind
from tfinspect.samples.tables import Data


def attach(
    call: KerasCall, frame: FrameType, data: Data | None = None, held_out: Data | None = None
) -> None:
    """Give a call the steps that its model runs on this thread, until it is detached.

    A watcher passes the call's data. A `Callback` knows none, and has no watcher that would guard
    the checkpoints either.
    """
    call.attach(frame, _attached.remove if data else _unhook, data, held_out)
    with call.guard:
        _attached.add(call)
        if data is None and call.can_stop:
            checkpoints.patch.add(call)
        keras_private.look_up_test_function_again(frame, call.subject())


def _unhook(call: KerasCall) -> None:
    checkpoints.patch.remove(call)
    _attached.remove(call)


def innermost(model: keras.Model | None = None, kind: CallKind | None = None) -> KerasCall | None:
    """The call that was last attached on this thread, of that model and kind if they are given."""
    thread = threading.get_ident()
    calls: list[KerasCall] = _attached.users
    for call in reversed(calls):
        is_of_kind = call.thread == thread and kind in (None, call.call.kind)
        if is_of_kind and (model is None or call.subject() is model):
            return call
    return None


def is_attached_on(thread: int) -> bool:
    return any(call.thread == thread for call in _attached.users)


def clear_abandoned() -> None:
    """Close this thread's calls that ended in an exception of which they were never told."""
    for call in _attached.users:
        call.refresh()
    let_go_of_ended()


def let_go_of_ended() -> None:
    """Take the patches from this thread's calls that an interrupt kept from detaching."""
    for call in _attached.users:
        if call.thread == threading.get_ident() and not call.running:
            _unhook(call)
            call.stop_listening()


class _StandIn:
    """What Keras finds in the place of a model's step function while a call is attached."""

    def __init__(self, function: Any, call: KerasCall) -> None:
        self.function, self._call = function, call

    def __call__(self, source: Any) -> Any:
        __tracebackhide__ = True
        return self._call.run_function(
            self.function, source, keras_private.call_frame(sys._getframe(1))
        )


def _step_function(kind: CallKind, original: object) -> property:
    name = f"{keras_private.NAMES[kind]}_function"

    def get(model: keras.Model) -> Any:
        if name not in vars(model):
            raise AttributeError(name)
        function, call = vars(model)[name], innermost(model, kind)
        return function if function is None or call is None else _StandIn(function, call)

    def put(model: keras.Model, function: Any) -> None:
        # Saving a model takes the function off and puts it back.
        vars(model)[name] = function.function if isinstance(function, _StandIn) else function

    return property(get, put)


def _ending_epoch(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        fit = innermost(model, "fit")
        if fit is not None and fit is innermost():
            fit.end_epoch()
        return method(model, *args, **kwargs)

    return wrapper


def _reading_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    """A finite loss can hide ruined weights, and a callback may keep or save what it gets here."""

    @functools.wraps(method)
    def wrapper(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        fit = innermost(kind="fit")  # The model may be a part of the one that is training.
        if fit is not None and fit.is_between_steps:
            fit.check()
        return method(model, *args, **kwargs)

    return wrapper


def _wrappers() -> Wrappers:
    wrappers: dict[tuple[Any, str], Callable[[Any], Any]] = {}
    for model in keras_private.classes().model:
        for kind, name in keras_private.NAMES.items():
            wrappers[model, f"{name}_function"] = functools.partial(_step_function, kind)
        for name in ("get_weights", "get_state_tree"):
            if hasattr(model, name):
                wrappers[model, name] = _reading_weights
        last = keras_private.after_last_batch(model)
        getattr(model, last)  # If it is gone, that must show now, under the guard.
        wrappers[model, last] = _ending_epoch
    return wrappers


_attached = Patch(_wrappers)
