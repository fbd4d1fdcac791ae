"""Watch any `tf.function`, so that custom training loops work too."""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect.entry.keras_call import refuse_tpu
from tfinspect.entry.watched_call import WatchedCall
from tfinspect.execute import batch, router
from tfinspect.execute.eager import Eager
from tfinspect.execute.job import Execution, NotWatchableError, Single
from tfinspect.execute.router import Router
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.private import tf_private
from tfinspect.run import Run

_INSIDE = (
    "A watched function ran unwatched inside a tape, a replica or another function. "
    "Watch the outermost function."
)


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
        self._bound: weakref.WeakKeyDictionary[Any, Watched] = weakref.WeakKeyDictionary()

    @property
    def run(self) -> Run:
        return self._recording.run

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording(self._options)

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
        plain = partial(self._function, *args, **kwargs)
        if self._loop is None:
            refuse_tpu(None)
            self._loop = _Loop(
                self._recording, getattr(self._function, "__name__", "function"), self
            )
        return self._loop.run(partial(self._execution, self._loop, args, kwargs), plain)

    def _execution(self, loop: "_Loop", args: Any, kwargs: dict[str, Any]) -> Execution:
        function = self._function
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        if in_replica or tf_private.tape_is_recording():
            raise NotWatchableError(_INSIDE)
        if not tf.config.functions_run_eagerly():
            args, kwargs = batch.as_tensors((args, kwargs))
        data, parts = (*args, kwargs) if kwargs else args, self._parts(args, kwargs)
        if tf.config.functions_run_eagerly():
            return Eager(loop.eager, partial(function, *args, **kwargs), data, parts)
        concrete = router.trace(function, args, kwargs)
        return Single(Router(function, "function", None).job(concrete, args, kwargs, data, parts))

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


class _Loop(WatchedCall):
    """The call that a watched function's steps make up. It ends when the function is dropped."""

    def __init__(self, recording: Recording, name: str, function: Watched) -> None:
        super().__init__(recording, "function", name)
        self._function = weakref.ref(function)
        self._turn = threading.Lock()

    def run(self, watched: Callable[[], Execution], plain: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if not tf.executing_eagerly():
            self.recording.note_gap(self.call, _INSIDE)
            return plain()
        with self._turn:
            is_busy = self.running
            if not is_busy:
                self._frame, self.thread, self._first_row = (
                    sys._getframe(),
                    threading.get_ident(),
                    0,
                )
        if is_busy:
            self.recording.note_gap(self.call, "Calls that overlapped another ran unwatched.")
            return plain()
        try:
            self.recording.update(self.call, raised=None)
            return self.step(watched, plain)
        finally:
            self._frame = None
            if self.recording.has_news:
                self.recording.report()

    def _catch_up(self) -> None:
        self._interrupted = False
        if self._function() is None:
            self.close()
        else:
            self._check_at_rest()
        if self.recording.has_news:
            self.recording.report()
