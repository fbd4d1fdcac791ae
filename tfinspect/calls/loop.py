"""The steps of a loop that the user has written make up one call."""

import contextlib
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import tensorflow as tf

from tfinspect.calls.watched_call import WatchedCall
from tfinspect.execute import batch
from tfinspect.execute.compiled import router
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.compiled.routes import Routes, kind_of
from tfinspect.execute.eager.steps import Eager
from tfinspect.execute.eager.taped import Taped
from tfinspect.execute.job import Execution, Job, NotWatchableError, Single
from tfinspect.monitor.recording import Recording
from tfinspect.private import keras_private, tf_private
from tfinspect.record import CallKind

_INSIDE = (
    "A watched function ran unwatched inside a tape, a replica or another function. "
    "Watch the outermost function."
)
_RAISED = (
    "An eager op raised InvalidArgumentError, and so was not written down. If an index or a label "
    "is out of range, wrap the step in tf.function to have its row named."
)


class _OfThread(threading.local):
    loop: Callable[[], "Loop | None"] = staticmethod(lambda: None)
    """A weak reference to the loop that this thread last took a step of."""
    tape_loop: Callable[[], "TapeLoop | None"] = staticmethod(lambda: None)


_latest = _OfThread()


def is_in_step() -> bool:
    """Whether this thread is inside a loop's function, or in tfinspect's work on one."""
    loop = _latest.loop()
    return loop is not None and loop.running and loop.thread == threading.get_ident()


def is_in_replica() -> bool:
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


def latest_tape_loop() -> "TapeLoop | None":
    loop = _latest.tape_loop()
    return None if loop is None or loop.closed else loop


def is_in_tape() -> bool:
    loop = latest_tape_loop()
    return bool(loop and loop.open_tapes) or tf_private.tape_is_recording()


def end_tape_step() -> None:
    """A tape's step that no optimizer has ended lasts until something else is watched."""
    if (loop := latest_tape_loop()) and not loop.open_tapes and not is_in_step():
        loop.end_step()


class Loop(WatchedCall):
    """Each call of a function or a model is one step. It ends when that is dropped."""

    def __init__(self, recording: Recording, kind: CallKind, name: str, subject: Any) -> None:
        super().__init__(recording, kind, name)
        self._subject = weakref.ref(subject)
        self._turn = threading.Lock()
        self._parameters: list[str] | None = None
        self._routes = Routes()

    def subject(self) -> Any:
        """What the loop calls, or `None` once that is gone."""
        return self._subject()

    def call_function(self, function: Any, args: Any, kwargs: Any, plain: Callable[[], Any]) -> Any:
        """`plain` makes the same call unwatched."""
        __tracebackhide__ = True
        if not tf.executing_eagerly() or (is_in_step() and _latest.loop() is not self):
            self.recording.note_gap(self.call, _INSIDE)
            return plain()
        end_tape_step()
        with self._taking_turn(sys._getframe()) as has_turn:
            if has_turn:
                return self.step(partial(self._execution, function, args, kwargs, plain), plain)
        self.recording.note_gap(self.call, "Calls that overlapped another ran unwatched.")
        return plain()

    @contextlib.contextmanager
    def _taking_turn(self, frame: FrameType) -> Iterator[bool]:
        with self._turn:
            is_free = not self.running
            if is_free:
                self._frame, self.thread, self._first_row = frame, threading.get_ident(), 0
        if not is_free:
            yield False
            return
        try:
            _latest.loop = weakref.ref(self)
            self.recording.update(self.call, raised=None)
            yield True
        except tf.errors.InvalidArgumentError as error:
            self._note_raised(error)
            raise
        finally:
            try:
                if self.recording.has_news:
                    self.recording.report()
            finally:
                self._frame = None

    def _note_raised(self, error: Exception) -> None:
        self.recording.update(self.call, raised=type(error).__name__)
        if self.call.mode == "eager" and not self.recording.has_news:
            self.recording.note_gap(self.call, _RAISED)

    def _execution(self, function: Any, args: Any, kwargs: Any, plain: Any) -> Execution:
        if is_in_replica() or is_in_tape():
            raise NotWatchableError(_INSIDE)
        is_compiled = isinstance(function, tf.types.experimental.PolymorphicFunction)
        is_compiled = is_compiled and not tf.config.functions_run_eagerly()
        if is_compiled:
            args = tuple(map(batch.as_tensors, args))
            kwargs = {name: batch.as_tensors(value) for name, value in kwargs.items()}
        data, parts = (*args, kwargs) if kwargs else args, self._parts(function, args, kwargs)
        if self.call.kind == "predict":
            data = next(iter(parts.values()), None)
        if not is_compiled:
            return Eager(self.eager, plain, data, parts)

        def dispatch() -> Job:
            concrete = router.trace(function, args, kwargs)
            return Router(function, "function", None).job(concrete, args, kwargs, data, parts)

        # Within a strategy, the scope and the device choose the trace too.
        if tf.distribute.has_strategy() or (kind := kind_of((args, kwargs))) is None:
            return Single(dispatch())
        tensors = batch.tensors_in((args, kwargs))
        return Single(self._routes.job(kind, tensors, data, parts, dispatch))

    def _parts(self, function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        if self._parameters is None:
            is_model = keras_private.is_model(getattr(function, "python_function", function))
            self._parameters = ["x"] if is_model else _names(function)
        names = self._parameters
        named = {names[i] if i < len(names) else f"args[{i}]": a for i, a in enumerate(args)}
        return named | kwargs

    def _catch_up(self) -> None:
        self._interrupted = False
        if self.subject() is None:
            self.close()
        else:
            self._check_at_rest()
        if self.recording.has_news:
            self.recording.report()


def _names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class TapeLoop(Loop):
    """Each step runs from an outermost `GradientTape` to the update that uses its gradients."""

    def __init__(self, recording: Recording, code: Any) -> None:
        """`code` is that of the user's function in which the tape stands."""
        super().__init__(recording, "function", code.co_name, code)
        self.open_tapes = 0
        self.taped: Taped | None = None
        """The step that has begun and not ended."""
        self._models: dict[int, weakref.ref[Any]] = {}

    def subject(self) -> Any:
        """The same code with a new model is a new call."""
        is_whole = all(model() is not None for model in self._models.values())
        return super().subject() if is_whole else None

    def begin_step(self, names: dict[str, Any]) -> None:
        """`names` are the user's variables, among which the batch is."""
        __tracebackhide__ = True
        _latest.tape_loop, WatchedCall.last_step_at = weakref.ref(self), time.monotonic()
        with self._taking_turn(sys._getframe()):
            if not self.guard.failed:
                with self.guard:
                    taped = Taped(self.eager, names)
                    self._prepare(lambda: taped, 1)
                    self.taped = taped
                    taped.start()

    def note_model(self, model: Any, x: Any) -> None:
        if self.taped is not None:
            self._models.setdefault(id(model), weakref.ref(model))
            self.taped.note_input(x)

    def end_step(self, error: BaseException | None = None) -> None:
        __tracebackhide__ = True
        if self.taped is not None:
            with self._taking_turn(sys._getframe()):
                self._finish(error)

    def _finish(self, error: BaseException | None = None) -> None:
        taped, self.taped = self.taped, None
        if taped is None:
            return
        with self.guard:
            taped.finish(is_whole=error is None)
            if error is not None:
                self.recording.update(self.call, raised=type(error).__name__)
            self._take(self.monitor.after(isinstance(error, tf.errors.InvalidArgumentError)))
            if isinstance(error, tf.errors.InvalidArgumentError):
                self._note_raised(error)

    def refresh(self) -> None:
        if not self.open_tapes:
            super().refresh()

    def _check_at_rest(self) -> None:
        self._finish()
        super()._check_at_rest()
