"""One fit, evaluation or prediction. It alone decides what a fit does about a fault."""

import threading
import weakref
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from tfinspect import guard
from tfinspect.calls import patches
from tfinspect.calls.watched_call import IN_A_ROW_MOST, WatchedCall
from tfinspect.errors import NumericError
from tfinspect.execute import variables
from tfinspect.execute.model_steps.keras_2 import Keras2Steps
from tfinspect.execute.model_steps.keras_3 import KerasSteps
from tfinspect.execute.variables import Variables
from tfinspect.monitor.monitor import Monitor
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.repeats import Judgement
from tfinspect.monitor.report import Plan, Report
from tfinspect.monitor.window import Fault
from tfinspect.private import keras_private
from tfinspect.record import CallKind
from tfinspect.samples.tables import Data
from tfinspect.scanning.rescan import Rescan


class KerasCall(WatchedCall):
    """It is attached while Keras runs. A fit's validation and an `..._on_batch` loop are attached
    many times, and in between they do not keep the model alive."""

    def __init__(
        self,
        recording: Recording,
        model: keras.Model,
        kind: CallKind,
        on_batch: bool = False,
        fit: "KerasCall | None" = None,
    ) -> None:
        """With `fit`, this is the one call that all of that fit's validations make up."""
        self.model, self.on_batch, self.fit = weakref.ref(model), on_batch, fit
        self._validation: KerasCall | None = None
        self._validation_data: Data | None = None
        self._steps: KerasSteps | Keras2Steps | None = None
        self._callbacks_wait = False
        self._last_logs: Any = None
        nested = fit is None and patches.innermost() is not None
        super().__init__(recording, kind, model.name, validation=fit is not None, nested=nested)

    @property
    def active(self) -> bool:
        return self.running or (self.on_batch and not self.closed)

    def subject(self) -> keras.Model | None:
        return self.model()

    def attach(self, frame: FrameType, data: Data | None, held_out: Data | None = None) -> None:
        """Stand in for the model's step function on this thread, until `frame` returns."""
        self._frame, self._first_row, self.thread = frame, 0, threading.get_ident()
        self._data, self._validation_data = data, held_out
        if self.fit is not None:
            self._epoch, self._data = self.fit._epoch, self.fit._validation_data
        with self.guard:
            patches.attach(self)
            keras_private.look_up_test_function_again(frame, self.model())
            if self._data is not None and not self.on_batch:
                rescan = Rescan(self.model(), self._data, self.recording.run)
                self.recording.store.note_rescan(self.call, rescan)

    def validation(self) -> "KerasCall":
        self._validation = self._validation or KerasCall(
            self.recording, self.model(), "evaluate", fit=self
        )
        return self._validation

    def run_function(self, function: Any, source: Any, caller: FrameType) -> Any:
        """What Keras gets when it calls the model's train, test or predict function."""
        __tracebackhide__ = True
        if self._frame is None or self._frame.f_code.co_name != self.call.kind:
            return self._run_turns(function, source, caller)
        # A `Callback` attached it. Keras tells that of no exception, and of no other call.
        if caller is not self._frame:
            self.refresh()
            return function(source)
        try:
            return self._run_turns(function, source, caller)
        except (StopIteration, tf.errors.OutOfRangeError):
            raise  # The data has ended, and the call goes on.
        except BaseException as error:
            self.detach(error)
            if self.fit is not None:
                self.fit.detach(error)
            raise

    def _run_turns(self, function: Any, source: Any, caller: FrameType) -> Any:
        __tracebackhide__ = True
        turns = None
        if not self.guard.failed:
            with self.guard:
                if self._steps is None or self._steps.function is not function:
                    model, eager = self.model(), lambda: self.eager
                    steps = Keras2Steps if keras_private.is_keras_2(model) else KerasSteps
                    self._steps = steps(model, function, self.call.kind, eager)
                if self._first_row == 0 and self.call.kind == "fit" and not self.on_batch:
                    self._begin_epoch(caller)
                turns = self._steps.turns(source, from_dataset=not self.on_batch)
        if not turns or self._steps is None:
            return function(source)
        results = []
        for turn in turns:
            results.append(self.step(*turn))
            self._last_logs = results[-1] if self._skips else None
            if self.call.stopped:
                break
        return self._steps.result(results)

    def _begin_epoch(self, fit: FrameType) -> None:
        self._epoch, callbacks = keras_private.state_of(fit)
        self._callbacks_wait = any(map(_looks_at_each_batch, callbacks))

    def _new_monitor(self, plan: Plan) -> Monitor:
        # Going back to a validation step restores the optimizer too.
        inherited = self.fit.monitor.variables.values() if self.fit else ()
        model = self.model
        known = Variables(inherited, lambda: variables.of_model(model()))
        optimizer: Any = getattr(model(), "optimizer", None)
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        if self.call.kind != "fit" or not isinstance(optimizer, keras_private.classes().optimizer):
            return Monitor(plan, known)
        try:
            rate = float(tf.convert_to_tensor(optimizer.learning_rate))
        except Exception:  # A custom step may not use the optimizer at all.
            guard.logger.info("The learning rate cannot be read.", exc_info=True)
            rate = None
        self.recording.update(self.call, optimizer=type(optimizer).__name__, learning_rate=rate)
        at_once = plan.reads_at_once or self._callbacks_wait
        steps_before = int(tf.convert_to_tensor(optimizer.iterations))
        return Monitor(plan._replace(reads_at_once=at_once, steps_before=steps_before), known)

    def end_epoch(self) -> None:
        """Before validation or a callback sees the weights."""
        self.check()
        self._first_row = 0

    def _result_after(self, undone: Report, result: Any) -> Any:
        """The logs of a skipped step are those of the steps that stand."""
        if undone.redone or not isinstance(result, dict):
            return super()._result_after(undone, result)
        model: keras.Model = self.model()
        earlier = self._last_logs or keras.tree.map_structure(tf.zeros_like, result)
        metrics = {} if self.on_batch else model.get_metrics_result()
        return {name: metrics.get(name, value) for name, value in earlier.items()}

    @property
    def _may_stop(self) -> bool:
        return self.call.kind == "fit" and not self.on_batch and self._on_error in ("stop", "skip")

    def _ends_at(self, fault: Fault, judgement: Judgement) -> bool:
        if not (judgement.ruins and self._may_stop):
            return super()._ends_at(fault, judgement)
        if self.running:
            self._stop()
            self.recording.go_back(self.call, fault.moment.position.number)
        return True

    def _enter(self, report: Report) -> list[Report]:
        undone = super()._enter(report)
        if self._may_stop and not self.call.stopped:
            skipped = self.call.skipped[-IN_A_ROW_MOST:]
            if len(skipped) == IN_A_ROW_MOST and skipped[-1] - skipped[0] < IN_A_ROW_MOST:
                self._stop(f"{IN_A_ROW_MOST} skipped steps in a row")
            elif self.monitor.bad_losses >= IN_A_ROW_MOST and not self._skips:
                self._stop(f"{IN_A_ROW_MOST} non-finite losses in a row")
        return undone

    def _stop(self, reason: str | None = None) -> None:
        model: keras.Model = self.model()
        model.stop_training = True
        self.recording.update(self.call, stopped=True, stop_reason=reason)

    def detach(self, error: BaseException | None = None) -> None:
        """Keras has returned or raised."""
        if self.closed:
            return
        try:
            if error is not None:
                self.recording.update(self.call, raised=type(error).__name__)
            if error is not None or not (self.on_batch or self.fit):
                self.close()
            elif self.fit:
                self.check()
                self.monitor.stop_listening()
        finally:
            patches.detach(self)
            self._frame = self._steps = None
        is_saved = isinstance(error, NumericError)
        if not (self.fit or is_saved) and (self.closed or self.recording.has_news):
            self.recording.report()

    def close(self) -> None:
        if self._validation is not None:
            self._validation.close()
        super().close()

    def _check_at_rest(self) -> None:
        super()._check_at_rest()
        # Callbacks run after the last step, and even after a stop.
        call, restores = self.call, self._may_stop or self._on_error == "raise"
        if (call.stopped or call.spoilt_by) and restores and self.running:
            with self.guard:
                weights = self.monitor.variables.weakly()
                if not weights.are_sound(weights.read()):
                    self.recording.go_back(call, call.step_count - 1)
        self._raise_if_asked()

    def withdraw(self) -> None:
        """Give way to a watcher further in, before the first step."""
        patches.detach(self)
        self._end()
        self.recording.withdraw(self.call)

    def _catch_up(self) -> None:
        was_attached, self._interrupted = self._frame is not None, False
        if was_attached:  # Keras raised, and nobody was told.
            self.recording.update(self.call, raised=self.call.raised or "an exception")
            patches.detach(self)
        if was_attached or self.call.raised:
            self.close()
        else:
            self._check_at_rest()
        if was_attached or self.recording.has_news:
            self.recording.report()


def _looks_at_each_batch(callback: keras.callbacks.Callback) -> bool:
    """Keras waits for the device before such a callback runs, so reading late gains nothing."""
    if isinstance(callback, keras.callbacks.ProgbarLogger):
        return False
    hooks = "on_batch_end", "on_train_batch_end"
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(_PLAIN_CALLBACK, hook)
        for hook in hooks
    )


_PLAIN_CALLBACK = keras.callbacks.Callback
