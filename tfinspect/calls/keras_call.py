"""Adapts the call driver to `fit`, `evaluate`, `predict` and the `..._on_batch` methods."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from types import FrameType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.calls.driver import Driver
from tfinspect.errors import NumericError
from tfinspect.execute import variables
from tfinspect.execute.model_steps.keras_2 import Keras2Steps
from tfinspect.execute.model_steps.keras_3 import KerasSteps
from tfinspect.execute.variables import Variables
from tfinspect.graph import tracing
from tfinspect.learning.examiner import Examiner
from tfinspect.monitor.monitor import Monitor
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Fault, Plan, Report
from tfinspect.private import keras_private
from tfinspect.record import CallKind
from tfinspect.samples.tables import Data
from tfinspect.scanning.rescan import Rescan

_PLAIN_CALLBACK = keras.callbacks.Callback


class KerasCall(Driver):
    """A call whose steps Keras asks for, through the model's train, test or predict function.

    It is attached while Keras runs. A fit's validation and a loop of `..._on_batch` calls are
    attached many times, and in between they do not keep the model alive.
    """

    def __init__(
        self,
        recording: Recording,
        model: keras.Model,
        kind: CallKind,
        on_batch: bool = False,
        nested: bool = False,
        fit: "KerasCall | None" = None,
    ) -> None:
        """With `fit`, this is the one call that all of that fit's validations make up."""
        self.on_batch, self.fit = on_batch, fit
        self.can_stop = kind == "fit" and not on_batch
        self._validation: KerasCall | None = None
        self._validation_data: Data | None = None
        self._validations: Examiner | None = None
        """What is kept of a fit's validation, which ends before the fit does."""
        self._steps: KerasSteps | Keras2Steps | None = None
        self._unhook: Callable[[KerasCall], None] = lambda call: None
        self._callbacks_wait = False
        self._last_logs: Any = None
        self._unread: dict[frozenset[str], bool] = {}
        super().__init__(
            recording, kind, model.name, model, validation=fit is not None, nested=nested
        )

    @property
    def active(self) -> bool:
        return self.running or (self.on_batch and not (self.closed or self._is_searching))

    @property
    def _goes_on_for_long(self) -> bool:
        fit = self.fit or self
        return fit.can_stop and not fit.call.stopped

    def attach(
        self,
        frame: FrameType,
        unhook: Callable[["KerasCall"], None],
        data: Data | None,
        held_out: Data | None,
    ) -> None:
        """Keras begins to run in `frame`. `unhook` is called once it has returned or raised."""
        self._frame, self._first_row, self.thread = frame, 0, threading.get_ident()
        self._unhook, self._data, self._validation_data = unhook, data, held_out
        if self.fit is not None:
            self._epoch, self._data = self.fit._epoch, self.fit._validation_data
        if self._data is not None and not self.on_batch:
            with self.guard:
                rescan = Rescan(self.subject(), self._data, self.recording.run)
                self.recording.store.note_rescan(self.call, rescan)

    def validation(self) -> "KerasCall":
        self.check()  # Validation is judged against the fit's latest snapshot.
        if self._validation is None:
            self._validation = KerasCall(self.recording, self.subject(), "evaluate", fit=self)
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
                    model, eager = self.subject(), lambda: self.eager
                    steps = Keras2Steps if keras_private.is_keras_2(model) else KerasSteps
                    self._steps = steps(model, function, self.call.kind, eager)
                if self._first_row == 0 and self.can_stop:
                    self._epoch, callbacks = keras_private.state_of(caller)
                    self._callbacks_wait = any(map(_looks_at_each_batch, callbacks))
                turns = self._steps.turns(source, from_dataset=not self.on_batch)
        if not turns or self._steps is None:
            return function(source)
        results = []
        for turn in turns:
            results.append(self.step(*turn))
            self._last_logs = results[-1] if self._skips or self.fit else None
            if self.call.stopped:
                break
        return self._steps.result(results)

    def end_epoch(self) -> None:
        """Check the epoch's steps before validation or a callback sees the weights."""
        if not self.guard.failed:
            with self.guard:
                self._take(self.monitor.end_epoch())
        self._first_row = 0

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
                with self.guard:
                    self.examiner.end_round(is_split=bool(self._data and self._data.offset))
                    self.fit._validations = self.examiner
                guard.optional(self._note_validation_loss, None)
                self.stop_listening()
        finally:
            self._let_go()
        if not (self.fit or isinstance(error, NumericError)):  # That error is its own report.
            self._report()

    def _note_validation_loss(self) -> None:
        """The last batch's logs have Keras's mean over all of them, which is its `val_loss`."""
        logs = self._last_logs
        if self.fit and not self.guard.failed and isinstance(logs, dict) and "loss" in logs:
            fit = self.fit.call
            fit.validation_losses[max(0, fit.step_count - 1)] = float(np.mean(logs["loss"]))

    def withdraw(self) -> None:
        """Give way to a watcher further in, before the first step."""
        self._let_go()
        self._end()
        self.recording.withdraw(self.call)

    def _let_go(self) -> None:
        self._unhook(self)
        self._frame = self._steps = None

    def close(self, may_write: bool = True) -> None:
        try:
            if self._validation is not None:
                self._validation.close(may_write)
        finally:
            try:
                super().close(may_write)
            finally:
                self._validations = None

    def _examine(self, is_last: bool) -> None:
        # Between `train_on_batch` calls, a GAN's loop may switch `trainable` on and off.
        model = self.subject() if self.can_stop else None
        self.examiner.conclude(model, self._data, self._validations, is_last)

    def _catch_up(self) -> None:
        if self._frame is not None:  # Keras raised, and nobody was told.
            self.recording.update(self.call, raised=self.call.raised or "an exception")
            self._let_go()
        super()._catch_up()

    @property
    def _has_ended(self) -> bool:
        return bool(self.call.raised) or not (self.on_batch or self.fit)

    def _new_monitor(self, plan: Plan) -> Monitor:
        # Going back to a validation step restores the optimizer too.
        inherited = self.fit.monitor.variables.values() if self.fit else ()
        model = self._subject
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
        plan = plan._replace(reads_at_once=at_once, steps_before=steps_before)
        return Monitor(plan._replace(loss_scale=partial(_loss_scale_handles, model)), known)

    def _result_after(self, undone: Report, result: Any) -> Any:
        """The logs of a skipped step are those of the steps that stand."""
        if undone.redone or not isinstance(result, dict):
            return super()._result_after(undone, result)
        earlier = self._last_logs or keras.tree.map_structure(tf.zeros_like, result)
        metrics = {} if self.on_batch else self.subject().get_metrics_result()
        return {name: metrics.get(name, value) for name, value in earlier.items()}

    def _stop_training(self, is_idle: bool) -> None:
        model = self.subject()
        model.stop_training = True
        if (scaling := keras_private.loss_scale(model)) is not None:
            # Each skipped update has halved it, and it takes thousands of steps to double again.
            scale, initial = scaling
            if float(tf.convert_to_tensor(scale)) < (initial if is_idle else min(initial, 1.0)):
                scale.assign(initial)
                self.recording.update(self.call, loss_scale_reset=initial)

    def _is_unread_statistic(self, fault: Fault) -> bool:
        """If the training step reads it, the next step shows that, and is stopped in its turn."""
        paths = frozenset(harm.name for harm in fault.symptom.harms if harm.ruins)
        if paths and paths not in self._unread:
            model, handles = self.subject(), {id(self.monitor.variables[p].handle) for p in paths}
            trained = [*model.trainable_weights, *keras_private.optimizer_variables(model)]
            is_trained = not handles.isdisjoint(variables.described(trained))
            x = fault.moment.job.batch().parts.get("x")
            self._unread[paths] = not (is_trained or _inference_reads(model, x, handles))
        return self._unread.get(paths, False)


def _loss_scale_handles(model: Callable[[], keras.Model]) -> Collection[int]:
    scaling = keras_private.loss_scale(model())
    return variables.described(scaling[:1] if scaling else ())


def _inference_reads(model: keras.Model, x: Any, handles: Collection[int]) -> bool:
    """Whether a prediction may depend on one of the variables whose handles have these ids."""
    try:
        concrete = tracing.trace_aside(tf.function(lambda x: model(x, training=False)), (x,), {})
    except Exception:
        guard.logger.info("The model cannot be traced for inference.", exc_info=True)
        return True
    pending = [inner for outer, inner in concrete.graph.captures if id(outer) in handles]
    reached = set()
    while pending:
        if (tensor := pending.pop()).name not in reached:
            reached.add(tensor.name)
            pending += [output for op in tensor.consumers() for output in op.outputs]
    return any(output.name in reached for output in concrete.outputs)


def _looks_at_each_batch(callback: keras.callbacks.Callback) -> bool:
    """Keras waits for the device before such a callback runs, so reading late gains nothing."""
    if isinstance(callback, keras.callbacks.ProgbarLogger):
        return False
    hooks = "on_batch_end", "on_train_batch_end"
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(_PLAIN_CALLBACK, hook)
        for hook in hooks
    )
