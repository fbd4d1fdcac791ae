"""Watch one function or model, wherever it is called."""

import atexit
import functools
import weakref
from types import MethodType
from typing import Any

import tensorflow as tf

from tfinspect.calls.driver import open_calls
from tfinspect.calls.loop import Loop
from tfinspect.execute.job import refuse_tpu
from tfinspect.hooks import after_skip, checkpoints, session
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.private import keras_private
from tfinspect.run import Run


@atexit.register
def _check_last_steps() -> None:
    """A loop has no end to see, so harm in its last steps would otherwise never be told."""
    for call in open_calls():
        call.refresh()


class Watched:
    """Call it as you would the function or the model. Each call is one step of `run`."""

    def __init__(self, function: Any, options: Options) -> None:
        if not callable(function):
            raise TypeError(f"tfinspect.watch needs a function or a model, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._loop: Loop | None = None
        self._bound: dict[int, Watched] = {}
        """By the `id` of the instance, which need not be hashable, and may equal another."""

    @property
    def run(self) -> Run:
        return self._recording.run

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording(self._options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a decorator on a method, it watches each instance by itself."""
        function = self._function
        if instance is None or not hasattr(function, "__get__"):
            return self
        # A bound `tf.function` holds its instance weakly, and a bound method does not.
        is_compiled = isinstance(function, tf.types.experimental.PolymorphicFunction)
        if (bound := self._bound.get(id(instance))) is None:
            own = function.__get__(instance, owner) if is_compiled else function
            bound = self._bound[id(instance)] = Watched(own, self._options)
            try:
                weakref.finalize(instance, self._bound.pop, id(instance), None)
            except TypeError:  # It has slots. Keeping it keeps its `id` from any other.
                vars(bound)["_instance"] = instance
        return bound if is_compiled else MethodType(bound, instance)

    def __getattr__(self, name: str) -> Any:
        function = self.__dict__.get("_function")
        if name in session.METHODS and keras_private.is_model(function):
            return functools.partial(self._keras_call, name)
        return getattr(function, name)

    def _keras_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        watcher = _IntoRecording(self._recording)
        watcher.switch_on()
        try:
            result = getattr(self._function, name)(*args, **kwargs)
        finally:
            watcher.switch_off()
        self._recording.reporter.finish()
        return result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function = self._function
        plain = functools.partial(function, *args, **kwargs)
        if keras_private.are_symbolic((args, kwargs)):
            return plain()
        if self._loop is not None:
            return self._loop.call_function(function, args, kwargs, plain)
        self._loop = self._new_loop()
        result = self._loop.call_function(function, args, kwargs, plain)
        if self._loop.call.step_count:  # The loop has no end at which to look for them.
            self._recording.reporter.report_warnings()
        return result

    def _new_loop(self) -> Loop:
        refuse_tpu(None)
        function = self._function
        if keras_private.is_model(function):
            return Loop(self._recording, "predict", function.name, self)
        name = getattr(function, "__name__", "function")
        loop = Loop(self._recording, "function", name, self, after_skip.begin)
        with loop.guard:
            user = object()
            weakref.finalize(self, checkpoints.patch.remove, user).atexit = False
            checkpoints.patch.add(user)
        return loop


class _IntoRecording(session.Watcher):
    """Sends a watched model's `fit`, `evaluate` and `predict` into that model's own run."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def recording(self, on_batch: bool) -> Recording:
        return self._recording
