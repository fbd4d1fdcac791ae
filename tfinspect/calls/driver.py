"""The life of a watched call: run each step, check it, record what went wrong, and act on it."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import FrameType
from typing import Any

import tensorflow as tf

from tfinspect import guard, progress, stack
from tfinspect.calls.decide import Action, Trouble, decide, spoils_training
from tfinspect.calls.good_weights import GoodWeights
from tfinspect.execute.eager.steps import EagerSteps
from tfinspect.execute.job import Execution, NotWatchableError
from tfinspect.execute.variables import State, Variables
from tfinspect.guard import Guard
from tfinspect.learning.examiner import Examiner
from tfinspect.monitor.monitor import IN_A_ROW_MOST, Monitor
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.repeats import Judgement
from tfinspect.monitor.window import Fault, Plan, Report
from tfinspect.private import tf_private
from tfinspect.record import CallKind
from tfinspect.samples.tables import Data

_drivers: "weakref.WeakKeyDictionary[Driver, None]" = weakref.WeakKeyDictionary()
_drivers_lock = threading.RLock()


def open_calls() -> list["Driver"]:
    """This thread's calls that have not ended, oldest first."""
    with _drivers_lock:
        calls = list(_drivers)
    return [call for call in calls if call.thread == threading.get_ident() and not call.closed]


def training_calls() -> list["Driver"]:
    return [call for call in open_calls() if call.call.kind in ("fit", "function")]


class Driver:
    """Takes one call from its first step to its end. `KerasCall` and `Loop` adapt it.

    An adapter turns what its caller asks for into executions, and hands them to `step`. All else
    happens here, under the call's guard: after a fault in tfinspect, the steps run plainly.

    The user's variables are written only inside the user's call, while a checkpoint is written,
    and when a block ends. So looking at a run, which also checks its steps, never changes them.
    """

    last_step_at = 0.0
    """When any call of this process last got a step, by `time.monotonic`."""
    can_stop = False
    """Whether this is a fit whose loop Keras runs."""

    def __init__(
        self, recording: Recording, kind: CallKind, name: str, subject: Any, **fields: Any
    ) -> None:
        """`subject` is the model, function or code whose steps these are. It is held weakly."""
        self.recording, self.thread = recording, threading.get_ident()
        self.guard = Guard(self._give_up)
        self.closed = False
        self._subject, self._options = weakref.ref(subject), recording.options
        self._trains = kind in ("fit", "function")
        self._skips = self._trains and self._options.on_error == "skip"
        self._frame: FrameType | None = None
        """The frame of the user's call into Keras or the function, while that runs."""
        self._epoch: int | None = None
        self._first_row = 0
        self._data: Data | None = None
        self._may_write = False
        self._is_searching = False
        """Stays true if the search for a faulty step is interrupted."""
        self._located: Fault | None = None
        self._skip_is_due = False
        """Whether a look at the run has found a step that is still to be undone."""
        self.call = recording.begin(self, kind, name, subject, **fields)
        with _drivers_lock:
            _drivers[self] = None

    # What an adapter may change.

    def subject(self) -> Any:
        """The model or the function, or `None` once that is gone."""
        return self._subject()

    @property
    def active(self) -> bool:
        """Whether the call is running, or more steps are expected soon."""
        return self.running

    @property
    def _goes_on_for_long(self) -> bool:
        """Whether to tell of an error when it comes, since the job may be killed before the end."""
        return False

    def _new_monitor(self, plan: Plan) -> Monitor:
        return Monitor(plan, Variables())

    def _finish_step(self) -> bool:
        """End a step that has no clear end of its own. False if one is still going on."""
        return True

    def _is_unread_statistic(self, fault: Fault) -> bool:
        """Whether neither training nor inference needs any of the variables that a fault ruined."""
        return False

    def _stop_training(self, is_idle: bool) -> None:
        """Make the fit end after this step. `is_idle` says that it was skipping every update."""

    def _examine(self, is_last: bool) -> None:
        """Look for trouble with no NaN in the steps so far."""
        self.examiner.conclude(None, self._data, None, is_last)

    def _after_skip(self) -> None:
        """A step has been undone."""

    def _result_after(self, undone: Report, result: Any) -> Any:
        """What the caller gets from an execution that led to a skip."""
        if not undone.redone:
            return result
        last = undone.redone[-1]
        return tf_private.results_packer(last.job.concrete)(last.outputs or ())

    # Steps.

    @cached_property
    def monitor(self) -> Monitor:
        options = self._options
        is_familiar = partial(self.recording.is_familiar, self.call)
        plan = Plan(
            options.steps, options.memory, is_familiar, options.every if self._trains else None
        )
        plan = plan._replace(finds_spikes=self._trains)
        if self._skips:  # Each faulty step must be found, and before its logs are seen.
            plan = plan._replace(is_familiar=lambda looks: False, reads_at_once=True, skips=True)
        elif self.can_stop and options.on_error == "stop":
            plan = plan._replace(counts_idle_steps=True)
        return self._new_monitor(plan)

    @cached_property
    def examiner(self) -> Examiner:
        return Examiner(self.recording, self.call, self.monitor.variables)

    @cached_property
    def _weights(self) -> GoodWeights:
        return GoodWeights(self.recording, self.call, self.monitor)

    @cached_property
    def eager(self) -> EagerSteps:
        return EagerSteps(self.call.kind, None if self.call.kind == "function" else self.call.name)

    @property
    def running(self) -> bool:
        """Whether the call's thread is inside the user's call now."""
        return stack.is_running(self._frame)

    @property
    def is_between_steps(self) -> bool:
        """Whether the steps so far may be checked: none is running, and none is being looked at."""
        return not (self._is_searching or ("monitor" in vars(self) and self.monitor.is_in_step))

    def step(
        self, watched: Callable[[], Execution], plain: Callable[[], Any], steps: int = 1
    ) -> Any:
        """Run one execution, and deal with what it shows. Only the user's own errors come out."""
        __tracebackhide__ = True
        Driver.last_step_at = time.monotonic()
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
        execution, taps_metrics = prepared
        try:
            results.append(execution.run(taps_metrics))
        except tf.errors.InvalidArgumentError:
            with self.guard:
                self._record(monitor.after(raised=True))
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
        """The execution that may now run, and whether to tap what it adds to the metrics."""
        monitor = self.monitor
        if self._is_searching or self._skip_is_due or monitor.is_in_step or monitor.must_check:
            self._take(monitor.check())
        if self._skips:
            monitor.heal_after_skip()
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
        self.call.unchecked = True
        return execution, monitor.before(execution, self._epoch, self._first_row, is_foreseen)

    def check(self) -> None:
        """Deal with all the steps that have run."""
        if not self.guard.failed:
            with self.guard:
                self._take(self.monitor.check())

    # Faults.

    def _take(self, report: Report) -> list[Report]:
        """Record a report and its faults, and tell of them. Gives a report for each step undone."""
        undone = self._record(report)
        if self.recording.reporter.has_news:
            self._raise_if_asked()
            if self._goes_on_for_long and self.running and not self.call.raised:
                self.recording.reporter.report_midway()
        return undone

    def _raise_if_asked(self) -> None:
        # An exception of the user's own, or an interrupt, is never replaced.
        is_due = self.recording.reporter.has_news and self.running and not self.call.raised
        if is_due and (error := self.recording.reporter.error(self.call)):
            guard.let_pass(error)
            raise error

    def _record(self, report: Report) -> list[Report]:
        monitor = self.monitor
        self.recording.note(self.call, report, monitor.variables)
        undone = self._search() if self._is_searching or monitor.suspected else []
        if report.checked and (self._trains or self.call.validation):
            self.examiner.note(report)
            undone += self._act_on_spikes(report)
        if undone:
            skipped = self.call.skipped[-IN_A_ROW_MOST:]
            if len(skipped) == IN_A_ROW_MOST and skipped[-1] - skipped[0] < IN_A_ROW_MOST:
                self._stop_if_idle(f"{IN_A_ROW_MOST} skipped steps in a row")
        elif monitor.idle_steps >= IN_A_ROW_MOST:
            self._stop_if_idle(f"{IN_A_ROW_MOST} non-finite losses in a row")
        return undone

    def _act_on_spikes(self, report: Report) -> list[Report]:
        """Look into each spike of the loss. With `strict`, one that its batch caused is skipped."""
        may_skip = self._skips and "loss_spike" in self._options.strict and self.running
        for spike in report.spikes:
            moment = self.examiner.look_into(spike, self._data, may_skip)
            if moment and may_skip and (undone := self.monitor.undo_spike(moment)):
                self.recording.note(self.call, undone, self.monitor.variables)
                self._after_skip()
                return [undone]
        return []

    def _search(self) -> list[Report]:
        """Find the faulty steps among the suspects, and act on each."""
        is_live = self._may_write or self.running
        if self._skip_is_due and not is_live:
            return []
        # Since an interrupt, or a look that left a step to undo, other weights may have come.
        is_stale = self._is_searching or (self._skip_is_due and self.monitor.was_healed)
        began, undone = time.perf_counter(), []
        try:
            self._is_searching, self._skip_is_due = True, False
            with progress.shown("replaying the step that went wrong"):
                while self.monitor.suspected and not self._skip_is_due:
                    undone += self._act_on_faults(is_live, is_stale)
        except KeyboardInterrupt:
            self._note_interruption(is_live and not is_stale)
            raise
        self.recording.end_search(self.call, time.perf_counter() - began)
        self._is_searching, self._located = False, None
        return undone

    def _act_on_faults(self, is_live: bool, is_stale: bool) -> list[Report]:
        """Go through the faults up to the first one that is undone, or that ends the call."""
        monitor = self.monitor
        for fault in monitor.faults():
            self._located = self._located or (fault if fault.symptom.harms else None)
            judgement = self.recording.enter(self.call, fault, monitor.variables, self._data)
            if not judgement.is_error:
                monitor.note_harmless(fault)
            trouble = self._trouble(fault, judgement)
            action = decide(trouble, self._options)
            if action is Action.SKIP and not is_stale:
                if not is_live:
                    self._skip_is_due = True
                    return []
                report, self._located = monitor.undo(fault), None
                self.recording.note(self.call, report, monitor.variables)
                self._after_skip()
                return [report]
            if action in (Action.STOP, Action.RAISE):
                if is_live and not is_stale:
                    if judgement.ruins and self._trains:
                        self.recording.go_back(self.call, fault.moment.position.number)
                    if action is Action.STOP:
                        self._stop(None)
                monitor.forget_suspects()
                break
        return []

    def _trouble(self, fault: Fault, judgement: Judgement) -> Trouble:
        symptom = fault.symptom
        # Bad weights that reach the loss are read, whatever else the step did.
        spares_loss = judgement.caused_by_batch or all(h.role != "loss" for h in symptom.harms)
        ends_learning = judgement.ruins and not (
            self.can_stop and spares_loss and self._is_unread_statistic(fault)
        )
        can_skip = self._skips and judgement.caused_by_batch and spoils_training(fault)
        return Trouble(judgement.is_error, ends_learning, can_skip, self.can_stop)

    def _stop_if_idle(self, reason: str) -> None:
        trouble = Trouble(is_error=True, ends_learning=True, can_skip=False, can_stop=self.can_stop)
        if decide(trouble, self._options) is Action.STOP and self.running and not self.call.stopped:
            self._stop(reason)

    def _stop(self, reason: str | None) -> None:
        """`reason` is for a fit whose weights are not ruined."""
        self._stop_training(is_idle=reason is not None)
        self.recording.update(self.call, stopped=True, stop_reason=reason)
        if reason or self.call.restored is not None:
            self._weights.note_stop()

    @property
    def _puts_weights_back(self) -> bool:
        """Whether the options ask for ruined weights to be mended in some way."""
        ruin = Trouble(is_error=True, ends_learning=True, can_skip=True, can_stop=self.can_stop)
        return self._trains and decide(ruin, self._options) is not Action.GO_ON

    def _note_interruption(self, may_write: bool) -> None:
        """Say what is known without a replay, and put ruined weights back while they are ours."""
        if self.call.interrupted is not None or not self.monitor.suspected:
            return
        with self.guard:
            interruption, moment = self.monitor.interruption(self._located)
            self.recording.note_interruption(
                self.call, interruption, moment, self.monitor.variables
            )
            if interruption and interruption.ruined and may_write and self._puts_weights_back:
                self.recording.go_back(self.call, interruption.first)

    def _give_up(self, reason: str) -> None:
        call = self.call
        sentence = f"this {call.kind} goes on unwatched from step {call.step_count} ({reason})."
        self.recording.update(call, unwatched=f"After a fault in tfinspect, {sentence}")
        details = 'The "tfinspect" logger has the details.'
        guard.warn(f"tfinspect met a fault of its own, so {sentence} {details}")

    # Checkpoints.

    @contextlib.contextmanager
    def good_weights(self) -> Iterator[None]:
        """For the writing of a checkpoint. In this block, the model holds no ruined weights.

        A fit that ruined them has been stopped by then. Otherwise the last good weights are in
        the model only for the block, so that the user's loop goes on as it would have.
        """
        ruined: State = {}
        try:
            if self._options.on_error != "continue" and not self.guard.failed:
                with self._writing(), self.guard:
                    if not self._is_searching and self._finish_step() and self.is_between_steps:
                        self.check()
                        self._weights.undo_keras_writes()
                    if not self.monitor.is_in_step:
                        self._weights.swap_in(ruined)
            yield
        finally:
            if ruined:
                self.monitor.write_unheard(ruined)

    @contextlib.contextmanager
    def _writing(self, may_write: bool = True) -> Iterator[None]:
        before = self._may_write
        try:
            self._may_write = may_write
            yield
        finally:
            self._may_write = before

    # Between steps, and at the end.

    def _settle(self, is_last: bool = False) -> None:
        """No step is to come for now, so what the variables hold is what the user is left with."""
        if not self._finish_step():
            return
        self.check()
        if self.guard.failed:
            return
        with self.guard:
            if self._may_write or self.running:
                self.monitor.heal_after_skip()
                self._weights.undo_keras_writes()
            if self._trains:
                self._weights.check_outside_writes(self.running and self._puts_weights_back)
            self.recording.update(self.call, unchecked=False)
            if self._trains and not self.call.raised:  # An interrupt waits for no experiment.
                self._examine(is_last)
            self._raise_if_asked()

    def refresh(self) -> None:
        """Bring the record up to date between steps, on the call's own thread."""
        is_at_rest = threading.get_ident() == self.thread and not self.running
        if is_at_rest and not (self.closed or self._is_searching):
            self._catch_up()
            self._report()

    def resume(self) -> None:
        """Finish a search for faults that the user interrupted."""
        if self._is_searching and not self.running:
            self.check()
            self._catch_up()
            self.recording.reporter.report(prints=False)

    def _catch_up(self) -> None:
        if self._has_ended:
            self.close(may_write=False)
        else:
            self._settle()

    @property
    def _has_ended(self) -> bool:
        """Whether no further step can come, though the call is not closed yet."""
        return self.subject() is None

    def _report(self) -> None:
        if self.closed or self.recording.reporter.has_news:
            self.recording.reporter.report()

    def close(self, may_write: bool = True) -> None:
        """End the call. If a search was interrupted, it stays open until `resume`."""
        if self.closed:
            return
        try:
            if self._is_searching and not self.guard.failed:
                self._note_interruption(may_write=False)
                return
            with self._writing(may_write):
                self._settle(is_last=True)
            self._end()
        finally:
            self.stop_listening()

    def stop_listening(self) -> None:
        """Take this call's op callback off the thread, until its next step."""
        if "monitor" in vars(self):
            with self.guard:
                self.monitor.ledger.close()

    def _end(self) -> None:
        self.stop_listening()
        with self.guard:
            if not self.guard.failed and self.call.step_count:
                self.recording.keep_an_eye_on(self.call, self.monitor.ledger.weights_left())
        with self.guard:
            self.recording.end(self, self.call)
        self.closed, self._frame, self._data = True, None, None
        for part in ("monitor", "examiner", "_weights"):
            vars(self).pop(part, None)
