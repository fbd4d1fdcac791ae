"""Watch all that runs in a block."""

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
from tfinspect.calls import loop, patches
from tfinspect.calls.keras_call import KerasCall
from tfinspect.calls.loop import Loop
from tfinspect.calls.watched_call import WatchedCall
from tfinspect.execute.batch import KERAS_PARTS, keras_parts
from tfinspect.execute.job import refuse_tpu
from tfinspect.hooks import own_code
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.private import keras_private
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

    own_code_patches: tuple[patches.ClassPatch, ...] = ()
    """What it watches beside Keras's `fit`, `evaluate` and `predict`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.loops: dict[tuple[int, Hashable, threading.Thread], KerasCall | Loop] = {}
        """The calls of one function or model on one thread are the steps of one call."""
        self._lock = threading.RLock()
        self.guard = guard.Guard(_warn_of_own_code)
        """For noticing custom steps and eager code. After a fault it notices no more."""

    def recording(self, on_batch: bool) -> Recording:
        """The one for a call that is beginning."""
        raise NotImplementedError

    def switch_on(self, outermost: bool = False) -> None:
        self.thread = threading.get_ident()
        _watchers.add(self, first=outermost)
        with self.guard:
            for patch in self.own_code_patches:
                patch.add(self, first=outermost)

    def switch_off(self) -> None:
        self._stop_getting_calls()
        self.end_loops()

    def _stop_getting_calls(self) -> None:
        for patch in (_watchers, *self.own_code_patches):
            patch.remove(self)

    def call_for(self, model: keras.Model, kind: CallKind, on_batch: bool) -> KerasCall:
        if not on_batch:
            return KerasCall(self._recording_for(on_batch), model, kind)
        new = partial(KerasCall, model=model, kind=kind, on_batch=True)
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
        """A call that is made inside another, as from a callback, belongs to that one's run."""
        outer = patches.innermost()
        return outer.recording if outer and self.owns(outer.recording) else self.recording(on_batch)

    def owns(self, recording: Recording) -> bool:
        return False

    def end_loops(self) -> None:
        patches.clear_abandoned()
        with self._lock:
            self._close(list(self.loops))

    def _close(self, keys: list[Any]) -> None:
        calls = [self.loops.pop(key) for key in keys]
        for call in calls:
            if not call.running:
                call.close()
        for recording in {call.recording for call in calls}:
            recording.report()


def _warn_of_own_code(reason: str) -> None:
    guard.warn(
        "tfinspect met a fault of its own, so custom steps and eager code go on unwatched "
        f'({reason}). The "tfinspect" logger has the details.'
    )


class Session(Watcher):
    """A `with` block, all of whose calls make one run."""

    own_code_patches = (own_code.functions, own_code.eager_code)

    def __init__(self, options: Options, quiet: bool = False) -> None:
        super().__init__()
        self._options, self._quiet = options, quiet

    def recording(self, on_batch: bool) -> Recording:
        return self._recording

    def __enter__(self) -> Run:
        self._recording = Recording(self._options, self._quiet)
        self._began = time.monotonic()
        loop.end_tape_step()
        self.switch_on()
        return self._recording.run

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stop_getting_calls()
        loops = [call for call in self.loops.values() if not (call.running or call.closed)]
        for call in loops:
            call.close()
        # The last steps of a loop are checked only now.
        late = self._recording.error(loops[-1].call) if loops and error is None else None
        self.end_loops()
        for record in self._recording.run.calls[-1:] if self.guard.failed else ():
            self._recording.note_gap(record, _OWN_CODE_UNWATCHED)
        self._recording.finish()
        if late is not None:
            raise late
        is_empty = not self._recording.run.calls and WatchedCall.last_step_at < self._began
        if is_empty and error is None and not (self._quiet or self.guard.failed):
            guard.warn(
                "tfinspect.capture watched nothing: it saw no Keras model or GradientTape run. "
                "Wrap any other function in tfinspect.watch, and look up a method such as "
                "model.fit inside the block."
            )


def _watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    kind, on_batch = METHODS[name], name.endswith("_on_batch")
    parameters = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def watched(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        refuse_tpu(model)
        loop.end_tape_step()
        given = dict(zip(parameters, args, strict=False)) | kwargs
        call = guard.optional(partial(_call_for, model, kind, on_batch, given), None)
        if call is None:
            return method(model, *args, **kwargs)
        try:
            parts = {part: given.get(part) for part in KERAS_PARTS}
            data = Data(parts, batch_size=given.get("batch_size"))
            call.attach(sys._getframe(), data, _held_out(parts, given))
            result = method(model, *args, **kwargs)
        except BaseException as error:
            call.detach(error)
            raise
        call.detach()
        return result

    return watched


_watchers = patches.ClassPatch(
    lambda: {
        (model, name): partial(_watched, name)
        for model in keras_private.classes().model
        for name in METHODS
    }
)


def _call_for(
    model: keras.Model, kind: CallKind, on_batch: bool, given: dict[str, Any]
) -> KerasCall | None:
    patches.clear_abandoned()
    if given.get(keras_private.VALIDATION_FLAG):
        fit: KerasCall | None = patches.innermost(model, "fit")
        return fit.validation() if fit else None
    watcher: Watcher | None = _watchers.user_of_this_thread()
    return watcher.call_for(model, kind, on_batch) if watcher else None


def _held_out(parts: dict[str, Any], given: dict[str, Any]) -> Data | None:
    """Keras checks these arguments later, so here they may be anything."""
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
