"""Adapts the call driver to a loop that the user has written, around a function or a tape."""

import contextlib
import inspect
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any

import tensorflow as tf

from tfinspect.calls.driver import Driver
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
    """The loops that each thread has last taken steps of."""

    loop: Callable[[], "Loop | None"] = staticmethod(lambda: None)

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
    """End this thread's tape step if no optimizer has, since something else is to be watched."""
    if (loop := latest_tape_loop()) and not loop.open_tapes and not is_in_step():
        loop.end_step()


class Loop(Driver):
    """Each call of a function or a model is one step. The loop ends when that is dropped."""

    def __init__(
        self,
        recording: Recording,
        kind: CallKind,
        name: str,
        subject: Any,
        on_skip: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_skip` is called when a step has been undone, before the user's loop goes on."""
        super().__init__(recording, kind, name, subject)
        self._on_skip = on_skip
        self._turn = threading.RLock()
        self._parameters: list[str] | None = None
        self._routes = Routes()

    def _after_skip(self) -> None:
        if self.running:
            self._on_skip()

    def call_function(self, function: Any, args: Any, kwargs: Any, plain: Callable[[], Any]) -> Any:
        """Call the function as one step. `plain` makes the same call unwatched."""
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
        """Gives false if the loop is in a step already, on another thread or by recursion."""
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
                self._report()
            finally:
                self._frame = None

    def _note_raised(self, error: Exception) -> None:
        self.recording.update(self.call, raised=type(error).__name__)
        if self.call.mode == "eager" and not self.recording.reporter.has_news:
            self.recording.note_gap(self.call, _RAISED)

    def _execution(self, function: Any, args: Any, kwargs: Any, plain: Any) -> Execution:
        if is_in_replica() or is_in_tape():
            raise NotWatchableError(_INSIDE)
        is_compiled = isinstance(function, tf.types.experimental.PolymorphicFunction)
        is_compiled = is_compiled and not tf.config.functions_run_eagerly()
        if is_compiled:
            args, kwargs = self._as_tensors(function, args, kwargs)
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

    def _as_tensors(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """Convert arrays as the function would: to the dtypes of its signature, if it has one."""
        specs = getattr(function, "input_signature", None) or ()
        by_name = dict(zip(_names(function), specs, strict=False)) if specs and kwargs else {}
        padded = itertools.chain(specs, itertools.repeat(None))
        return (
            tuple(map(batch.as_tensors, args, padded)),
            {name: batch.as_tensors(value, by_name.get(name)) for name, value in kwargs.items()},
        )

    def _parts(self, function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments under the names of the function's parameters."""
        if self._parameters is None:
            is_model = keras_private.is_model(getattr(function, "python_function", function))
            self._parameters = ["x"] if is_model else _names(function)
        names = self._parameters
        named = {names[i] if i < len(names) else f"args[{i}]": a for i, a in enumerate(args)}
        return named | kwargs


def _names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class TapeLoop(Loop):
    """Each step runs from an outermost `GradientTape` to the update that uses its gradients."""

    def __init__(self, recording: Recording, code: Any, on_skip: Callable[[], None]) -> None:
        """`code` is that of the user's function in which the tape stands."""
        super().__init__(recording, "function", code.co_name, code, on_skip)
        self.open_tapes = 0
        self.taped: Taped | None = None
        """The step that has begun and not ended."""
        self._models: dict[int, weakref.ref[Any]] = {}
        self._named: dict[str, weakref.ref[Any]] = {}
        """The models that the steps call, by the names of the user's variables that hold them."""
        self._visible: Mapping[str, Any] = {}

    def subject(self) -> Any:
        is_whole = all(model() is not None for model in self._models.values())
        return super().subject() if is_whole else None

    def has_same_models(self, visible: Mapping[str, Any]) -> bool:
        """The same code on another model, as in a sweep, is another call."""
        return all(visible.get(name, model()) is model() for name, model in self._named.items())

    def begin_step(self, names: dict[str, Any], visible: Mapping[str, Any]) -> None:
        """`names` are the user's local variables. `visible` has the global ones too."""
        __tracebackhide__ = True
        _latest.tape_loop, Driver.last_step_at = weakref.ref(self), time.monotonic()
        self._visible = visible
        with self._taking_turn(sys._getframe()):
            if not self.guard.failed:
                with self.guard:
                    taped = Taped(self.eager, names, self._options.memory // 4)
                    self._prepare(lambda: taped, 1)
                    self.taped = taped
                    taped.start()

    def note_model(self, model: Any, x: Any) -> None:
        """The step calls a model on an input."""
        if self.taped is None:
            return
        self.taped.note_input(x)
        if id(model) not in self._models:
            self._models[id(model)] = reference = weakref.ref(model)
            holders = [name for name, value in list(self._visible.items()) if value is model]
            self._named.update(dict.fromkeys(holders, reference))

    def end_step(self, error: BaseException | None = None) -> None:
        __tracebackhide__ = True
        if self.taped is not None:
            with self._taking_turn(sys._getframe()):
                self._finish(error)

    def _finish(self, error: BaseException | None = None) -> None:
        taped, self.taped, self._visible = self.taped, None, {}
        if taped is None:
            return
        with self.guard:
            taped.finish(is_whole=error is None)
            if error is not None:
                self.recording.update(self.call, raised=type(error).__name__)
            self._take(self.monitor.after(isinstance(error, tf.errors.InvalidArgumentError)))
            if isinstance(error, tf.errors.InvalidArgumentError):
                self._note_raised(error)

    def _finish_step(self) -> bool:
        if not self.open_tapes:
            self._finish()
        return not self.open_tapes

    def close(self, may_write: bool = True) -> None:
        self.open_tapes = 0
        super().close(may_write)
