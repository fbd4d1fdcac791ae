"""Watchers, which get the calls that begin while they are on, and the one that is a block."""

import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from types import TracebackType
from typing import Any

import keras

from tfinspect import guard
from tfinspect.calls import loop
from tfinspect.calls.driver import Driver, open_calls
from tfinspect.calls.keras_call import KerasCall
from tfinspect.execute.batch import KERAS_PARTS, keras_parts
from tfinspect.execute.eager.steps import Eager
from tfinspect.execute.job import refuse_tpu
from tfinspect.hooks import after_skip, checkpoints, keras_calls, own_code, patching, unwatched
from tfinspect.hooks.patching import Patch
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.private import keras_private, tf_private
from tfinspect.record import CallKind
from tfinspect.run import Run
from tfinspect.samples.tables import Data

METHODS: dict[str, CallKind] = {
    "fit": "fit",
    "evaluate": "evaluate",
    "predict": "predict",
    "train_on_batch": "fit",
    "test_on_batch": "evaluate",
    "predict_on_batch": "predict",
}
_OWN_CODE_UNWATCHED = "After a fault in tfinspect, custom steps and eager code were not watched."


class Watcher:
    """Gets the calls of its own thread, and those of threads that have no watcher."""

    patches: tuple[Patch, ...] = (checkpoints.patch,)
    """What it needs beside the patches on Keras's `fit`, `evaluate` and `predict`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.loops: dict[tuple[int, Hashable, threading.Thread], Driver] = {}
        """The calls of one function or model on one thread are the steps of one call."""
        self._lock = threading.RLock()
        self.guard = guard.Guard(_warn_of_own_code)
        """For noticing custom steps and eager code. After a fault it notices no more."""

    def recording(self, on_batch: bool) -> Recording:
        """The recording that a call which is beginning goes into."""
        raise NotImplementedError

    def note_unwatched(self, sentence: str) -> None:
        """Something ran that cannot be watched. Only a verdict on a whole block has to say so."""

    def switch_on(self, outermost: bool = False) -> None:
        self.thread = threading.get_ident()
        _watchers.add(self, first=outermost)
        with self.guard:
            for patch in self.patches:
                patch.add(self, first=outermost)

    def switch_off(self) -> None:
        self._stop_getting_calls()
        self.end_loops()

    def _stop_getting_calls(self) -> None:
        for patch in (_watchers, *self.patches):
            patch.remove(self)
        after_skip.end()

    def call_for(self, model: keras.Model, kind: CallKind, on_batch: bool) -> KerasCall:
        nested = keras_calls.innermost() is not None
        if not on_batch:
            return KerasCall(self._recording_for(on_batch), model, kind, nested=nested)
        new = partial(KerasCall, model=model, kind=kind, on_batch=True, nested=nested)
        call: KerasCall = self.loop_for(model, (kind, "on batch"), new)
        return call

    def loop_for(self, subject: Any, kind: Hashable, new: Callable[[Recording], Any]) -> Any:
        """The open call that has such steps of that subject on this thread, or else a new one."""
        key = id(subject), kind, threading.current_thread()
        with self._lock:
            call = self.loops.get(key)
            if call is None or call.subject() is not subject or call.closed:
                loops = self.loops.items()
                self._close([k for k, c in loops if c.subject() is None or not k[2].is_alive()])
                call = self.loops[key] = new(self._recording_for(on_batch=True))
            return call

    def _recording_for(self, on_batch: bool) -> Recording:
        """A new call's recording. One that is made inside another call joins that one's run."""
        outer = keras_calls.innermost()
        return outer.recording if outer and self.owns(outer.recording) else self.recording(on_batch)

    def owns(self, recording: Recording) -> bool:
        return False

    def end_loops(self) -> None:
        keras_calls.clear_abandoned()
        with self._lock:
            self._close(list(self.loops))

    def _close(self, keys: list[Any]) -> None:
        calls = [self.loops.pop(key) for key in keys]
        for call in calls:
            if not call.running:
                call.close()
        for recording in {call.recording for call in calls}:
            recording.reporter.report()


def _warn_of_own_code(reason: str) -> None:
    guard.warn(
        "tfinspect met a fault of its own, so custom steps and eager code go on unwatched "
        f'({reason}). The "tfinspect" logger has the details.'
    )


class Session(Watcher):
    """A `with` block, all of whose calls make one run."""

    patches = (checkpoints.patch, own_code.functions, own_code.eager_code, unwatched.patch)

    def __init__(self, options: Options, quiet: bool = False) -> None:
        super().__init__()
        self._options, self._quiet = options, quiet

    def recording(self, on_batch: bool) -> Recording:
        return self._recording

    def note_unwatched(self, sentence: str) -> None:
        self._recording.note_unwatched(sentence)

    def __enter__(self) -> Run:
        self._recording = Recording(self._options, self._quiet)
        self._began = time.monotonic()
        loop.end_tape_step()
        self._outer_steps = _eager_steps_listening()
        try:
            self.switch_on()
        except BaseException:
            self._stop_getting_calls()
            raise
        return self._recording.run

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._finish(error)
        finally:
            self._leave_nothing_behind()

    def _finish(self, error: BaseException | None) -> None:
        self._stop_getting_calls()
        recording, reporter = self._recording, self._recording.reporter
        for call in list(self.loops.values()):
            if not call.running:
                call.close()
        guard.optional(recording.check_weights_left, None)
        # The last steps of a loop, and what was written after the last call, are checked only now.
        calls = recording.run.calls
        late = reporter.error() if reporter.has_news and error is None else None
        self.end_loops()
        if self.guard.failed:
            recording.note_unwatched(_OWN_CODE_UNWATCHED)
        recording.end_block()
        if reporter.has_news:
            reporter.report()
        reporter.finish(replays=not isinstance(error, KeyboardInterrupt | SystemExit))
        if late is not None:
            raise late
        is_empty = not calls and Driver.last_step_at < self._began
        if is_empty and error is None and not (self._quiet or self.guard.failed):
            guard.warn(
                "tfinspect.capture watched nothing: it saw no Keras model or GradientTape run. "
                "Wrap any other function in tfinspect.watch, and look up a method such as "
                "model.fit inside the block."
            )

    def _leave_nothing_behind(self) -> None:
        """An interrupt can come anywhere, so no call can be trusted to have cleaned up."""
        try:
            self._stop_getting_calls()
            keras_calls.let_go_of_ended()
            for call in open_calls():
                if call.recording is self._recording and not call.running:
                    call.stop_listening()
            for step in _eager_steps_listening():
                if step not in self._outer_steps:
                    guard.optional(step.stop_listening, None)
        except KeyboardInterrupt:
            self._leave_nothing_behind()
            raise


def _eager_steps_listening() -> list[Eager]:
    """The eager steps whose op callbacks are on this thread."""
    callbacks: list[Any] = guard.optional(tf_private.op_callbacks_of_this_thread, [])
    owners = (getattr(callback, "__self__", None) for callback in callbacks)
    return [owner for owner in owners if isinstance(owner, Eager)]


def _watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    kind, on_batch = METHODS[name], name.endswith("_on_batch")
    parameters = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def watched(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if watched in patching.retired:
            return method(model, *args, **kwargs)
        refuse_tpu(model)
        loop.end_tape_step()
        given = dict(zip(parameters, args, strict=False)) | kwargs
        call = guard.optional(partial(_call_for, model, kind, on_batch, given), None)
        if call is None:
            return method(model, *args, **kwargs)
        try:
            parts = {part: given.get(part) for part in KERAS_PARTS}
            data = Data(parts, batch_size=given.get("batch_size"))
            keras_calls.attach(call, sys._getframe(), data, _held_out(parts, given))
            result = method(model, *args, **kwargs)
        except BaseException as error:
            call.detach(error)
            raise
        call.detach()
        return result

    return watched


_watchers = Patch(
    lambda: {
        (model, name): partial(_watched, name)
        for model in keras_private.classes().model
        for name in METHODS
    }
)


def _call_for(
    model: keras.Model, kind: CallKind, on_batch: bool, given: dict[str, Any]
) -> KerasCall | None:
    keras_calls.clear_abandoned()
    if given.get(keras_private.VALIDATION_FLAG):
        fit = keras_calls.innermost(model, "fit")
        return fit.validation() if fit else None
    watcher: Watcher | None = _watchers.user_of_this_thread()
    return watcher.call_for(model, kind, on_batch) if watcher else None


def _held_out(parts: dict[str, Any], given: dict[str, Any]) -> Data | None:
    """A fit's validation data. Keras checks its arguments later, so they may be anything."""
    data, split = given.get("validation_data"), given.get("validation_split")
    if isinstance(data, tuple | list) and 1 <= len(data) <= len(KERAS_PARTS):
        return Data(keras_parts(data))
    if data is not None:
        return Data(keras_parts((data,)))
    shape = (
        getattr(next(iter(keras.tree.flatten(parts["x"])), None), "shape", None) if split else None
    )
    if data is None and shape and isinstance(split, float):
        return Data(parts, offset=int(shape[0] * (1.0 - split)))
    return None
