"""Notice the user's own steps: a `tf.function` that uses Keras, `model(x)`, and a tape's step."""

import functools
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Protocol

import tensorflow as tf

from tfinspect.calls import loop, patches
from tfinspect.calls.loop import Loop, TapeLoop
from tfinspect.graph import tracing
from tfinspect.guard import Guard
from tfinspect.monitor.recording import Recording
from tfinspect.private import keras_private, tf_private

_HELPERS = ("keras.", "tf_keras.", "tensorflow.", "tfinspect.")
_IN_REPLICA = "Eager code ran unwatched inside a strategy's replica. Wrap the step in tf.function."
_NO_START = "A tf.function that computes the first values of its variables ran unwatched once."


class Host(Protocol):
    """A watcher, which keeps the loops that are found here."""

    thread: int
    guard: Guard

    def loop_for(self, subject: Any, kind: str, new: Callable[[Recording], Any]) -> Any: ...


def _host(patch: patches.ClassPatch) -> Host | None:
    """Who watches what this thread is about to run. Nobody, if that is part of something else."""
    if not tf.executing_eagerly() or patches.innermost() or loop.is_in_step():
        return None
    host: Host | None = patch.user_of_this_thread()
    if host is None or host.guard.failed:
        return None
    if host.thread != threading.get_ident():
        # Such threads feed a pipeline or a Keras call with data.
        is_native = type(threading.current_thread()).__name__ == "_DummyThread"
        if is_native or patches.is_attached_on(host.thread):
            return None
    return host


def _function_call(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        found = None
        if (host := _host(functions)) is not None:
            with host.guard:
                found = _loop_of_function(host, function, args, kwargs)
        if found is None:
            return call(function, *args, **kwargs)
        return found.call_function(function, args, kwargs, partial(call, function, *args, **kwargs))

    return watched


def _loop_of_function(host: Host, function: Any, args: Any, kwargs: dict[str, Any]) -> Loop | None:
    if tf.config.functions_run_eagerly() or _is_helper(function):
        return None
    if loop.is_in_tape() or loop.is_in_replica():
        return None
    concrete = None
    if not tracing.is_known_to_use_keras(function):
        concrete = tracing.trace(function, args, kwargs)
        if concrete is not None and not tracing.uses_keras(function, concrete):
            return None
    name = getattr(function, "__name__", "function")
    found: Loop = host.loop_for(function, "function", lambda r: Loop(r, "function", name, function))
    if concrete is None and not tracing.is_known_to_use_keras(function):
        found.recording.note_gap(found.call, _NO_START)
        return None
    return found


def _is_helper(function: Any) -> bool:
    """Keras's and TensorFlow's own, unless it is a layer, or what `strategy.run` wraps."""
    code = function.python_function
    if isinstance(getattr(code, "__self__", code), keras_private.classes().layer):
        return False
    module = getattr(code, "__module__", None) or ""
    return module.startswith(_HELPERS) and not module.endswith("mirrored_run")


def _model_call(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # AutoGraph converts this for `tf.function(model)`, and knows no `:=`.
        host, found = _host(eager_code) if tf.executing_eagerly() else None, None
        if host is not None:
            with host.guard:
                found = _loop_of_model(host, model, args, kwargs)
        if found is None:
            return call(model, *args, **kwargs)
        return found.call_function(model, args, kwargs, partial(call, model, *args, **kwargs))

    return watched


def _loop_of_model(host: Host, model: Any, args: Any, kwargs: dict[str, Any]) -> Loop | None:
    if keras_private.are_symbolic((args, kwargs)):
        return None
    if loop.is_in_tape() and not loop.is_in_replica():
        if (taping := loop.latest_tape_loop()) is not None:
            taping.note_model(model, next(iter((*args, *kwargs.values())), None))
        return None
    found: Loop = host.loop_for(model, "predict", lambda r: Loop(r, "predict", model.name, model))
    if loop.is_in_replica():
        found.recording.note_gap(found.call, _IN_REPLICA)
        return None
    return found


def _tape_loop() -> TapeLoop | None:
    is_watched = _host(eager_code) is not None and not loop.is_in_replica()
    return loop.latest_tape_loop() if is_watched else None


def _begin_step(host: Host, caller: FrameType) -> None:
    if loop.is_in_tape() or loop.is_in_replica():
        return
    loop.end_tape_step()
    code = caller.f_code
    found = host.loop_for(code, "function", lambda recording: TapeLoop(recording, code))
    found.begin_step(dict(caller.f_locals))


def _tape_enter(enter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(enter)
    def watched(tape: Any) -> Any:
        __tracebackhide__ = True
        if (host := _host(eager_code)) is not None:
            with host.guard:
                _begin_step(host, sys._getframe(1))
        result = enter(tape)
        if (taping := _tape_loop()) is not None:
            taping.open_tapes += 1
        return result

    return watched


def _tape_exit(leave: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(leave)
    def watched(tape: Any, kind: Any, error: BaseException | None, traceback: Any) -> None:
        __tracebackhide__ = True
        leave(tape, kind, error, traceback)
        if (taping := _tape_loop()) is not None and taping.open_tapes:
            taping.open_tapes -= 1
            is_done = taping.taped is not None and taping.taped.is_done
            if not taping.open_tapes and (error is not None or is_done):
                taping.end_step(error)

    return watched


def _step_going_on() -> TapeLoop | None:
    """A gradient or an update that comes after its tape's step has ended begins another."""
    taping = _tape_loop()
    if taping is not None and taping.taped is None and not loop.is_in_tape():
        taping.begin_step({})
    return taping if taping is not None and taping.taped is not None else None


def _tape_gradient(gradient: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gradient)
    def watched(tape: Any, /, target: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        taping = _step_going_on()
        gradients = gradient(tape, target, *args, **kwargs)
        # One that another tape records is only a part of that tape's loss.
        if taping and taping.taped and (taping.open_tapes <= 1 or not loop.is_in_tape()):
            is_inner = taping.open_tapes and tf_private.tape_is_recording()
            taping.taped.note_gradients(target, gradients, is_inner=bool(is_inner))
        return gradients

    return watched


def _update(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def watched(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        taping = _step_going_on() if tf.executing_eagerly() else None
        taped = taping.taped if taping else None
        if taping is None or taped is None or taped.is_updating:
            return apply(optimizer, *args, **kwargs)
        with taped.updating():
            result = apply(optimizer, *args, **kwargs)
        if taped.is_done and not taping.open_tapes:
            taping.end_step()
        return result

    return watched


def _eager_patches() -> patches.Wrappers:
    return {
        (tf.GradientTape, "__enter__"): _tape_enter,
        (tf.GradientTape, "__exit__"): _tape_exit,
        (tf.GradientTape, "gradient"): _tape_gradient,
        **{(model, "__call__"): _model_call for model in keras_private.classes().model},
        **dict.fromkeys(keras_private.update_methods(), _update),
    }


functions = patches.ClassPatch(lambda: {(tf_private.function_class(), "__call__"): _function_call})
eager_code = patches.ClassPatch(_eager_patches)
