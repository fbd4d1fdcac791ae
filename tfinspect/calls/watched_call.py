"""One call's way from each step to the record: run it, check it, enter what went wrong."""

import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from types import FrameType
from typing import Any

import tensorflow as tf

from tfinspect import guard, progress, stack
from tfinspect.execute.eager.steps import EagerSteps
from tfinspect.execute.job import Execution, NotWatchableError
from tfinspect.execute.variables import Variables
from tfinspect.guard import Guard
from tfinspect.monitor.monitor import Monitor
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.repeats import Judgement
from tfinspect.monitor.report import Plan, Report
from tfinspect.monitor.window import Fault
from tfinspect.private import tf_private
from tfinspect.record import CallKind
from tfinspect.samples.tables import Data

IN_A_ROW_MOST = 32
"""How many steps in a row may be skipped, or have a non-finite loss, before a fit is stopped."""


class WatchedCall:
    """What a Keras call and a loop around a watched function have in common.

    All of tfinspect's work on the call happens under its guard. Once that has failed, the steps
    run plainly.
    """

    last_step_at = 0.0
    """When any call of this process last got a step, by `time.monotonic`."""

    def __init__(self, recording: Recording, kind: CallKind, model: str, **fields: Any) -> None:
        self.recording, self.thread = recording, threading.get_ident()
        self.guard = Guard(self._give_up)
        self._on_error = recording.options.on_error
        self._trains = kind in ("fit", "function")
        self._skips = self._trains and self._on_error == "skip"
        self._frame: FrameType | None = None
        """The frame of the user's call into Keras or the function, while that runs."""
        self._epoch: int | None = None
        self._first_row = 0
        self._data: Data | None = None
        self._interrupted = self.closed = False
        self.call = recording.begin(self, kind, model, **fields)

    @cached_property
    def monitor(self) -> Monitor:
        options = self.recording.options
        is_familiar = partial(self.recording.is_familiar, self.call)
        plan = Plan(options.steps, options.memory, is_familiar)
        if self._skips:  # Each faulty step must be found, and before its logs are seen.
            plan = plan._replace(is_familiar=lambda signature: False, reads_at_once=True)
        return self._new_monitor(plan)

    def _new_monitor(self, plan: Plan) -> Monitor:
        return Monitor(plan, Variables())

    @cached_property
    def eager(self) -> EagerSteps:
        return EagerSteps(self.call.kind, None if self.call.kind == "function" else self.call.model)

    @property
    def running(self) -> bool:
        return stack.is_running(self._frame, self.thread)

    @property
    def active(self) -> bool:
        return self.running

    def step(
        self, watched: Callable[[], Execution], plain: Callable[[], Any], steps: int = 1
    ) -> Any:
        """Run one execution, and deal with what it shows. Only the user's own errors come out."""
        __tracebackhide__ = True
        WatchedCall.last_step_at = time.monotonic()
        results: list[Any] = []
        if not self.guard.failed:
            with self.guard:
                self._run(watched, steps, results)
        if not results:
            return plain()
        with self.guard:
            undone = self._take(self.monitor.after())
            self._first_row = self.monitor.rows
            if undone:
                return self._result_after(undone[-1], results[0])
        return results[0]

    def _run(self, watched: Callable[[], Execution], steps: int, results: list[Any]) -> None:
        """The result goes into `results`, where it is safe from a fault that comes after it."""
        __tracebackhide__ = True
        monitor = self.monitor
        if (prepared := self._prepare(watched, steps)) is None:
            return
        execution, with_shares = prepared
        try:
            results.append(execution.run(with_shares))
        except tf.errors.InvalidArgumentError:
            with self.guard:
                self._enter(monitor.after(raised=True))
            raise
        except tf.errors.OutOfRangeError:  # The step's own iterator has ended, so it was no step.
            with self.guard:
                monitor.abandon()
                self._take(monitor.check())
            raise
        except tf.errors.ResourceExhaustedError:
            self.recording.store.shelf.leave_accelerator()
            if not monitor.retreat():
                raise
            guard.logger.warning("A snapshot did not fit on the device.", exc_info=True)
            self._run(watched, steps, results)

    def _prepare(
        self, watched: Callable[[], Execution], steps: int
    ) -> tuple[Execution, bool] | None:
        """The execution that may now run, and whether it should tap its shares of the metrics."""
        monitor = self.monitor
        # What others write cannot be applied again, so no step before that is undone after it.
        was_edited = self._skips and monitor.weights_were_touched
        if self._interrupted or monitor.was_interrupted or was_edited:
            self._take(monitor.check())
        try:
            execution = watched()
        except NotWatchableError as error:
            monitor.pass_over(steps)
            self.recording.note_gap(self.call, str(error))
            return None
        if is_foreseen := monitor.foresees_fault(execution):
            self._take(monitor.check())
        if self._trains and monitor.begins_sound_window:
            self.recording.make_way()
        return execution, monitor.before(execution, self._epoch, self._first_row, is_foreseen)

    def _result_after(self, undone: Report, result: Any) -> Any:
        """What the caller gets from an execution that led to a skip."""
        if not undone.redone:
            return result
        last = undone.redone[-1]
        return tf_private.pack_results(last.job.concrete, last.outputs or ())

    def check(self) -> None:
        """Deal with all the steps that have run."""
        if not self.guard.failed:
            with self.guard:
                self._take(self.monitor.check())

    def _take(self, report: Report) -> list[Report]:
        undone = self._enter(report)
        self._raise_if_asked()
        return undone

    def _raise_if_asked(self) -> None:
        # An exception of the user's own, or an interrupt, is never replaced.
        is_due = self._on_error == "raise" and self.recording.has_news and not self.call.raised
        if is_due and self.running and (error := self.recording.error(self.call)):
            guard.let_pass(error)
            raise error

    def _enter(self, report: Report) -> list[Report]:
        """Record a report and the faults that go with it. Gives a report for each step undone."""
        self.recording.note(self.call, report, self.monitor.variables)
        if not (steps := self.monitor.suspected):
            return []
        began, undone, self._interrupted = time.perf_counter(), [], True
        try:
            with progress.shown("replaying the step that went wrong"):
                while self.monitor.suspected:
                    undone += self._enter_faults()
        except KeyboardInterrupt:
            where = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            sentence = f"Something went wrong in {where}; its replay was interrupted."
            self.recording.update(self.call, unwatched=sentence)
            raise
        self.recording.update(self.call, unwatched=None)
        self.recording.spend(self.call, time.perf_counter() - began)
        self._interrupted = False
        return undone

    def _enter_faults(self) -> list[Report]:
        """Up to the first one that is undone, or that ends the call."""
        monitor = self.monitor
        for fault in monitor.faults():
            judgement = self.recording.enter(self.call, fault, monitor.variables, self._data)
            if not judgement.is_error:
                monitor.note_harmless(fault)
            if self._can_skip(fault, judgement):
                report = monitor.undo(fault)
                self.recording.note(self.call, report, monitor.variables)
                return [report]
            if self._ends_at(fault, judgement):
                monitor.forget_suspects()
                break
        return []

    def _can_skip(self, fault: Fault, judgement: Judgement) -> bool:
        symptom, executable = fault.symptom, fault.moment.job.executable
        if not (self._skips and judgement.is_error and judgement.is_batchs and executable.trains):
            return False
        loss = executable.outline.loss
        losses = () if loss is None else (executable.outline.results[loss].name,)
        harms = any(h.ruins or h.role == "loss" or h.name in losses for h in symptom.harms)
        return harms and not (symptom.raised or symptom.drifted)

    def _ends_at(self, fault: Fault, judgement: Judgement) -> bool:
        """Whether the search ends with this fault. If it ruined the weights, they are put back."""
        if not (self._on_error == "raise" and judgement.is_error and self.running):
            return False
        if judgement.ruins and self._trains:
            self.recording.go_back(self.call, fault.moment.position.number)
        return True

    def _give_up(self, reason: str) -> None:
        call = self.call
        sentence = f"this {call.kind} goes on unwatched from step {call.step_count} ({reason})."
        self.recording.update(call, unwatched=f"After a fault in tfinspect, {sentence}")
        details = 'The "tfinspect" logger has the details.'
        guard.warn(f"tfinspect met a fault of its own, so {sentence} {details}")

    def refresh(self) -> None:
        """Bring the record up to date between steps, on the call's own thread."""
        if threading.get_ident() == self.thread and not (self.running or self._interrupted):
            self._catch_up()

    def resume(self) -> None:
        """Finish a search for faults that the user interrupted."""
        if self._interrupted and not self.running:
            self._catch_up()

    def _catch_up(self) -> None:
        raise NotImplementedError

    def _check_at_rest(self) -> None:
        """No step is to come for now, so what the weights hold is what the user is left with."""
        self.check()
        if self._trains and not self.guard.failed:
            with self.guard:
                self.recording.note_spoilt(self.call, self.monitor.spoilt_from_outside())

    def close(self) -> None:
        """If a search was interrupted, the call stays open until `resume`."""
        if self.closed or (self._interrupted and not self.guard.failed):
            return
        self._check_at_rest()
        self._end()

    def _end(self) -> None:
        self.closed, self._frame, self._data = True, None, None
        with self.guard:
            self.recording.end(self, self.call)
            self.monitor.stop_listening()
        vars(self).pop("monitor", None)
