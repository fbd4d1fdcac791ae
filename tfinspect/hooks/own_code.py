"""Notice the user's own steps: a `tf.function` with weights, `model(x)`, and a tape's step."""

import functools
import itertools
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Hashable
from functools import partial
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet

import tensorflow as tf

from tfinspect.calls import loop
from tfinspect.calls.driver import training_calls
from tfinspect.calls.loop import Loop, TapeLoop
from tfinspect.graph import tracing
from tfinspect.guard import Guard
from tfinspect.hooks import after_skip, keras_calls, patching
from tfinspect.hooks.patching import Patch
from tfinspect.monitor.recording import Recording
from tfinspect.private import keras_private, tf_private

LIBRARIES = ("keras.", "tf_keras.", "tensorflow.", "tfinspect.")
"""The beginnings of the names of modules whose functions are not the user's steps."""

_IN_REPLICA = "Eager code ran unwatched inside a strategy's replica. Wrap the step in tf.function."
_NO_START = "A tf.function that computes the first values of its variables ran unwatched once."
_KERAS_CALL = (
    "Steps of a fit, an evaluation or a prediction ran unwatched. Look up a method such as "
    "model.fit inside the block, and wrap a model's own train_function in tfinspect.watch."
)
_SAVED_MODEL = "A loaded SavedModel ran unwatched. Wrap the call in a tf.function."
_ON_THREAD = "Another thread trained unwatched during a Keras call. Give it a capture of its own."
_LONE_UPDATE = "An optimizer applied gradients that no watched step had computed."

_with_weights: WeakSet[Any] = WeakSet()
"""The functions that are known to use a Keras layer or a float variable."""
_met_on_thread: WeakSet[Any] = WeakSet()


class Host(Protocol):
    """A watcher, which keeps the loops that are found here."""

    thread: int
    guard: Guard

    def loop_for(self, subject: Any, kind: Hashable, new: Callable[[Recording], Any]) -> Any: ...

    def note_unwatched(self, sentence: str) -> None: ...


def _claimant(patch: Patch) -> tuple[Host | None, bool]:
    """The watcher of what this thread is about to run, and whether that is in a Keras call."""
    if not tf.executing_eagerly() or keras_calls.innermost() or loop.is_in_step():
        return None, False
    host: Host | None = patch.user_of_this_thread()
    if host is None or host.guard.failed:
        return None, False
    if host.thread == threading.get_ident():
        return host, False
    if type(threading.current_thread()).__name__ == "_DummyThread":  # It runs an input pipeline.
        return None, False
    return host, keras_calls.is_attached_on(host.thread)


def host_of(patch: Patch) -> Host | None:
    """Who watches what this thread is about to run. Nobody, if that is part of something else.

    While the watcher's own thread is in a Keras call, other threads are taken to feed it data.
    """
    host, is_busy = _claimant(patch)
    return None if is_busy else host


def is_outside_steps() -> bool:
    """Whether no tape and no replica has this thread."""
    return not (loop.is_in_tape() or loop.is_in_replica())


def has_weights(concrete: Any) -> bool:
    return any(variable.dtype.is_floating for variable in concrete.variables)


def _function_call(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        (host, is_busy), found = _claimant(functions), None
        if host is not None:
            with host.guard:
                if is_busy:
                    _note_if_it_trains(host, function, args, kwargs)
                else:
                    found = _loop_of_function(host, function, args, kwargs)
        if found is None:
            return call(function, *args, **kwargs)
        return found.call_function(function, args, kwargs, partial(call, function, *args, **kwargs))

    return watched


def _loop_of_function(host: Host, function: Any, args: Any, kwargs: dict[str, Any]) -> Loop | None:
    if tf.config.functions_run_eagerly() or not is_outside_steps():
        return None
    has_start = True
    if function not in _with_weights:
        if _is_helper(function):
            _note_if_it_runs_a_model(host, function)
            return None
        if (concrete := tracing.trace(function, args, kwargs)) is None:
            has_start = False
        elif tracing.uses_keras(function, concrete) or has_weights(concrete):
            _with_weights.add(function)
        else:
            return None
    name, models = getattr(function, "__name__", "function"), keras_private.classes().model
    # One function that is handed each trial's model makes a call for each.
    given = [id(each) for each in (*args, *kwargs.values()) if isinstance(each, models)]
    found: Loop = host.loop_for(
        function,
        ("function", *given),
        lambda recording: Loop(recording, "function", name, function, after_skip.begin),
    )
    if not has_start:
        found.recording.note_gap(found.call, _NO_START)
    return found if has_start else None


def _is_helper(function: Any) -> bool:
    """Whether a function is Keras's or TensorFlow's own, and no layer or `strategy.run`."""
    code = function.python_function
    if isinstance(getattr(code, "__self__", code), keras_private.classes().layer):
        return False
    module = getattr(code, "__module__", None) or ""
    return module.startswith(LIBRARIES) and not module.endswith("mirrored_run")


def _note_if_it_runs_a_model(host: Host, helper: Any) -> None:
    code = helper.python_function
    if keras_private.MAKES_STEP_FUNCTION.search(getattr(code, "__qualname__", "")):
        if not code.__module__.startswith("tfinspect."):
            host.note_unwatched(_KERAS_CALL)
    elif any(map(has_weights, getattr(helper, "concrete_functions", ()))):
        host.note_unwatched(_SAVED_MODEL)


def _note_if_it_trains(host: Host, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if function not in _met_on_thread and not _is_helper(function):
        concrete = tracing.trace(function, args, kwargs)
        ops = concrete.graph.get_operations() if concrete else ()
        if any(op.name.startswith(("gradient_tape/", "gradients/")) for op in ops):
            host.note_unwatched(_ON_THREAD)
        else:
            _met_on_thread.add(function)


def _model_call(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def watched(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # AutoGraph converts this for `tf.function(model)`, and knows no `:=`.
        host, found = host_of(eager_code) if tf.executing_eagerly() else None, None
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
    is_watched = host_of(eager_code) is not None and not loop.is_in_replica()
    return loop.latest_tape_loop() if is_watched else None


def _begin_step(host: Host, caller: FrameType) -> None:
    if not is_outside_steps():
        return
    loop.end_tape_step()
    code, names = caller.f_code, dict(caller.f_locals)
    visible = ChainMap(names, caller.f_globals)
    new = partial(TapeLoop, code=code, on_skip=after_skip.begin)
    loops = (host.loop_for(code, ("tape", number), new) for number in itertools.count())
    next(found for found in loops if found.has_same_models(visible)).begin_step(names, visible)


def _tape_enter(enter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(enter)
    def watched(tape: Any) -> Any:
        __tracebackhide__ = True
        if (host := host_of(eager_code)) is not None:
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
    """The loop whose step a gradient or an update belongs to. If that has ended, one begins."""
    taping = _tape_loop()
    if taping is not None and not loop.is_in_tape():
        if taping.taped is not None and taping.taped.is_cut_off:
            taping.end_step()
        if taping.taped is None:
            taping.begin_step({}, {})
    return taping if taping is not None and taping.taped is not None else None


def _tape_gradient(gradient: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gradient)
    def watched(tape: Any, /, target: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        taping = None if watched in patching.retired else _step_going_on()
        gradients = gradient(tape, target, *args, **kwargs)
        # One that another tape records is only a part of that tape's loss.
        if taping and taping.taped and (taping.open_tapes <= 1 or not loop.is_in_tape()):
            is_inner = taping.open_tapes and tf_private.tape_is_recording()
            taping.taped.note_gradients(target, gradients, is_inner=bool(is_inner))
        return gradients

    return watched


def _note_lone_update() -> None:
    """If a watched function gave the gradients, its call accounts for the update."""
    host, is_busy = _claimant(eager_code)
    if host is None or loop.is_in_replica():
        return
    if not any(isinstance(call, Loop) for call in training_calls()):
        host.note_unwatched(_ON_THREAD if is_busy else _LONE_UPDATE)


def _update(apply: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply)
    def watched(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        taping = _step_going_on() if tf.executing_eagerly() else None
        taped = taping.taped if taping else None
        if taping is None:
            _note_lone_update()
        if taping is None or taped is None or taped.is_updating:
            return apply(optimizer, *args, **kwargs)
        with taped.updating():
            result = apply(optimizer, *args, **kwargs)
        if taped.is_done and not taping.open_tapes:
            taping.end_step()
        return result

    return watched


def _eager_patches() -> patching.Wrappers:
    return {
        (tf.GradientTape, "__enter__"): _tape_enter,
        (tf.GradientTape, "__exit__"): _tape_exit,
        (tf.GradientTape, "gradient"): _tape_gradient,
        **{(model, "__call__"): _model_call for model in keras_private.classes().model},
        **dict.fromkeys(keras_private.update_methods(), _update),
    }


functions = Patch(lambda: {(tf_private.function_class(), "__call__"): _function_call})
eager_code = Patch(_eager_patches)
