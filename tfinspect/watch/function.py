"""Watch any `tf.function`, so that custom training loops work too."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfinspect.record import Call
from tfinspect.replay import tf_private
from tfinspect.run import Run
from tfinspect.watch import batch
from tfinspect.watch.eager import EagerJob, EagerSteps
from tfinspect.watch.job import Job
from tfinspect.watch.monitor import Monitor
from tfinspect.watch.options import Options
from tfinspect.watch.recording import Recording
from tfinspect.watch.router import Router


class Watched:
    """Call it as you would the function. Each call is one step of `run`."""

    def __init__(self, function: Any, options: Options) -> None:
        if not isinstance(function, tf.types.experimental.PolymorphicFunction):
            raise TypeError(
                f"tfinspect.watch needs a tf.function, not {function!r}. "
                "Wrap it first: tfinspect.watch(tf.function(step))."
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._loop: _Loop | None = None
        self._router: Router | None = None
        self._eager: EagerSteps | None = None
        self._bound: weakref.WeakKeyDictionary[Any, Watched] = weakref.WeakKeyDictionary()

    @property
    def run(self) -> Run:
        return self._recording.run

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording(self._options, None)

    def __get__(self, instance: Any, owner: type | None = None) -> "Watched":
        """As a decorator on a method, it watches each instance by itself."""
        if instance is None:
            return self
        if instance not in self._bound:
            self._bound[instance] = Watched(self._function.__get__(instance, owner), self._options)
        return self._bound[instance]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_function"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # Inside another function, a replica or a tape, this call is only a part of a step.
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        if not tf.executing_eagerly() or in_replica or tf_private.tape_is_recording():
            return self._function(*args, **kwargs)
        if self._loop is None:
            self._loop = _Loop(self._recording, getattr(self._function, "__name__", "function"))
            weakref.finalize(self, self._loop.close).atexit = False
        loop = self._loop
        monitor = loop.monitor
        job = None if monitor.guard.failed or monitor.busy else self._job(monitor, args, kwargs)
        if job is None:
            return self._function(*args, **kwargs)
        monitor.first_row = 0
        try:
            return monitor.run([job])
        finally:
            loop.report_news()

    def _job(self, monitor: Monitor, args: Any, kwargs: dict[str, Any]) -> Job | None:
        function = self._function
        with monitor.guard:
            if not tf.config.functions_run_eagerly():
                args, kwargs = batch.as_tensors((args, kwargs))
            parts = self._parts(args, kwargs)
            data = (*args, kwargs) if kwargs else args
            if tf.config.functions_run_eagerly():
                monitor.call.mode = "eager"
                self._eager = self._eager or EagerSteps("function", None, list)
                run: Callable[[], Any] = functools.partial(function, *args, **kwargs)
                return EagerJob(self._eager, run, data, parts)
        if monitor.guard.failed:
            return None
        self._router = self._router or Router(function, monitor, None)
        job = self._router.job(args, kwargs, data, parts)
        if job is not None and monitor.call.step_count == 0:
            labels = (place.label for place in job.binding.program.places)
            models = (label.layers[0].name for label in labels if label.in_model)
            monitor.call.model = next(models, monitor.call.model)
        return job

    @functools.cached_property
    def _parameters(self) -> list[str]:
        parameters = inspect.signature(self._function).parameters.values()
        return [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]

    def _parts(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        names = self._parameters
        return {
            names[i] if i < len(names) else f"args[{i}]": a for i, a in enumerate(args)
        } | kwargs


class _Loop:
    """The call that a watched function's steps make up. It has no end that could be seen."""

    def __init__(self, recording: Recording, name: str) -> None:
        self._recording = recording
        self.call = Call("function", name)
        self.monitor = recording.monitor(self.call)
        self.thread = threading.get_ident()
        self._errors = 0
        recording.store.live.append(self)

    @property
    def running(self) -> bool:
        return self.monitor.busy

    def refresh(self) -> None:
        if threading.get_ident() == self.thread and not self.monitor.busy:
            self.monitor.settle()
            self.report_news()

    def report_news(self) -> None:
        if self.monitor.casebook.errors > self._errors:
            self._errors = self.monitor.casebook.errors
            self._recording.report()

    def restored(self, keys: set[int]) -> None:
        self.monitor.restored(keys)

    def close(self) -> None:
        """The function is gone. Its last steps are checked when the run is next looked at."""
        self.monitor.stop_listening()
