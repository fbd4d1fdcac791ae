"""Attach a monitor to one Keras call of one model, and leave no trace afterwards."""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras

from tfinspect.record import Call, CallKind
from tfinspect.watch import keras_private
from tfinspect.watch.keras_private import AFTER_LAST_BATCH, Model
from tfinspect.watch.monitor import Monitor
from tfinspect.watch.recording import Recording
from tfinspect.watch.samples import Data
from tfinspect.watch.steps import Steps

_MISSING = object()


class Hooked:
    """One `Call` of the record. It can be attached many times, as a fit's validation is."""

    def __init__(
        self, recording: Recording, model: Model, kind: CallKind, parent: "Hooked | None" = None
    ) -> None:
        self.recording, self.model, self.parent = recording, model, parent
        self.call = Call(kind, model.name, validation=parent is not None)
        self.monitor: Monitor = recording.monitor(self.call)
        self.validation: Hooked | None = None
        self.validation_data: Data | None = None
        self.frame: FrameType | None = None
        """The frame of the Keras call, where nobody is told if that raises."""
        self.thread = threading.get_ident()
        self._function = f"{keras_private.NAMES[kind]}_function"
        self._steps: Steps | None = None
        self._replaced: dict[str, tuple[Any, Any]] = {}
        self._attached = self._closed = False
        recording.store.live.append(self)
        if parent is not None:  # So that going back to a validation step restores the optimizer.
            self.monitor.variables.update(parent.monitor.variables)

    def attach(self, whole_call: bool) -> None:
        """`whole_call` is false for the `..._on_batch` methods."""
        monitor = self.monitor
        self._attached, self.thread = True, threading.get_ident()
        monitor.first_row, monitor.from_dataset = 0, whole_call
        monitor.epoch = self.parent.monitor.epoch if self.parent else None
        with monitor.guard:
            if outer := attached_to(self.model, self.call.kind):
                outer.withdraw()
            make = getattr(self.model, f"make_{self._function}")

            def make_and_wrap(*args: Any, **kwargs: Any) -> Any:
                made = make(*args, **kwargs)
                with monitor.guard:
                    self._wrap()
                return made

            # Keras calls this as the call begins, and so does a callback that recompiles.
            self._replace(f"make_{self._function}", make_and_wrap)
            if getattr(self.model, self._function) is not None:
                self._wrap()
            if self.call.kind == "fit" and whole_call:
                monitor.stops_on_ruin = self.recording.options.stop
                self._replace(AFTER_LAST_BATCH, self._before(getattr(self.model, AFTER_LAST_BATCH)))
            _attached[id(self.model), self.call.kind] = self

    def validating(self) -> "Hooked":
        """The one call that all of this fit's validations make up."""
        self.validation = self.validation or Hooked(self.recording, self.model, "evaluate", self)
        return self.validation

    def _wrap(self) -> None:
        original = getattr(self.model, self._function)
        if original == self._step:
            return
        if self._steps is None or self._steps.original is not original:
            self._steps = Steps(self.model, original, self.monitor)
        self._replace(self._function, self._step)

    def _replace(self, name: str, value: Any) -> None:
        """Through `__dict__`, because Keras tracks and wraps what is assigned to a model."""
        own = self.model.__dict__
        self._replaced[name] = own.get(name, _MISSING), value
        own[name] = value

    def _before(self, results_of_epoch: Callable[..., Any]) -> Callable[..., Any]:
        def end_epoch(*args: Any, **kwargs: Any) -> Any:
            if self.running:
                self.monitor.settle()
                self.monitor.first_row = 0
                self._stop_if_ruined()
            return results_of_epoch(*args, **kwargs)

        return end_epoch

    def _step(self, source: Any) -> Any:
        steps, monitor = self._steps, self.monitor
        assert steps is not None
        if threading.get_ident() != self.thread:
            return steps.original(source)
        if self.frame is not None and sys._getframe(1) is not self.frame and not self.running:
            self.refresh()
        if monitor.guard.failed or not self._attached or monitor.busy:
            return steps.original(source)
        if monitor.first_row == 0 and self.call.kind == "fit":
            if self.call.step_count == 0:
                self._note_optimizer()
            epoch = keras_private.epoch_of(sys._getframe(1))
            monitor.epoch = None if epoch is None else epoch + 1
        result = steps(source)
        if monitor.casebook.ruined is not None:
            self._stop_if_ruined()
        return result

    def _note_optimizer(self) -> None:
        with contextlib.suppress(Exception):  # A custom step may not use the optimizer at all.
            optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
            self.monitor.streams.steps_before = int(optimizer.iterations)
            self.call.optimizer = type(optimizer).__name__
            self.call.learning_rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))

    def _stop_if_ruined(self) -> None:
        monitor = self.monitor
        ruined, monitor.casebook.ruined = monitor.casebook.ruined, None
        if ruined is None or not monitor.stops_on_ruin:
            return
        with monitor.guard:
            self.model.stop_training = self.call.stopped = True
            target = self.recording.run.step_before_ruin(ruined)
            if self.recording.store.can_restore(target):
                self.recording.store.restore(target)

    def detach(self) -> None:
        self._attached = False
        own = self.model.__dict__
        for name, (before, hook) in self._replaced.items():
            if own.get(name) is hook:  # After a recompile, the old function must not come back.
                if before is _MISSING:
                    del own[name]
                else:
                    own[name] = before
        self._replaced = {}
        if _attached.get((id(self.model), self.call.kind)) is self:
            del _attached[id(self.model), self.call.kind]

    def close(self, error: BaseException | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self.call.raised = None if error is None else type(error).__name__
        try:
            if self.validation is not None:
                self.validation.close()
            self.detach()
            self.monitor.close()
        finally:
            self.frame = None
            self.recording.store.live.remove(self)

    def withdraw(self) -> None:
        """Give way to a watcher further in."""
        self.close()
        if self.call.step_count == 0:
            self.recording.store.calls.remove(self.call)

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def running(self) -> bool:
        if not self._attached or self.frame is None:
            return self._attached
        frame = sys._current_frames().get(self.thread)
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None

    def refresh(self) -> None:
        if threading.get_ident() != self.thread or self.monitor.busy or self.running:
            return
        if self._attached:  # The call raised, and only a callback was watching.
            self.close()
            self.call.raised = "an exception"
            self.recording.report()
        else:
            self.monitor.settle()

    def restored(self, keys: set[int]) -> None:
        self.monitor.restored(keys)


_attached: dict[tuple[int, CallKind], Hooked] = {}


def attached_to(model: Model, kind: CallKind) -> Hooked | None:
    return _attached.get((id(model), kind))


def clear_abandoned() -> None:
    """Close the calls that ended in an exception of which their callback was never told."""
    for hooked in tuple(_attached.values()):
        hooked.refresh()
