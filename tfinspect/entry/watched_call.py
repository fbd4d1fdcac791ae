"""One call's way from each step to the record: run it, check it, enter what went wrong."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from types import FrameType
from typing import Any

import tensorflow as tf

from tfinspect import guard, progress, stack
from tfinspect.execute.eager import EagerSteps
from tfinspect.execute.job import Execution, NotWatchableError
from tfinspect.execute.variables import Variable
from tfinspect.guard import Guard
from tfinspect.monitor.monitor import Monitor, Plan, Report
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.repeats import Judgement
from tfinspect.monitor.window import Fault
from tfinspect.record import CallKind
from tfinspect.samples.tables import Data


class WatchedCall:
    """What a Keras call and a loop around a watched function have in common.

    All of tfinspect's work on the call happens under its guard. Once that has failed, the steps
    run plainly.
    """

    def __init__(self, recording: Recording, kind: CallKind, model: str, **fields: Any) -> None:
        self.recording, self.thread = recording, threading.get_ident()
        self.guard = Guard(self._give_up)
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
        return Monitor(
            self._plan(Plan(options.steps, options.memory, is_familiar)), self._inherited()
        )

    def _plan(self, plan: Plan) -> Plan:
        return plan

    def _inherited(self) -> Iterable[Variable]:
        return ()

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
        results: list[Any] = []
        if not self.guard.failed:
            with self.guard:
                self._run(watched, steps, results)
        if not results:
            return plain()
        with self.guard:
            self._take(self.monitor.after())
            self._first_row = self.monitor.rows
        return results[0]

    def _run(self, watched: Callable[[], Execution], steps: int, results: list[Any]) -> None:
        __tracebackhide__ = True
        if self._interrupted or self.monitor.was_interrupted:
            self._take(self.monitor.check())
        try:
            execution = watched()
        except NotWatchableError as error:
            self.monitor.pass_over(steps)
            self.recording.note_gap(self.call, str(error))
            return
        with_shares = self.monitor.before(execution, self._epoch, self._first_row)
        try:
            results.append(execution.run(with_shares))
        except tf.errors.InvalidArgumentError:
            with self.guard:
                self._take(self.monitor.after(raised=True))
            raise

    def check(self) -> None:
        """Deal with all the steps that have run."""
        if not self.guard.failed:
            with self.guard:
                self._take(self.monitor.check())

    def _take(self, report: Report) -> None:
        monitor, recording = self.monitor, self.recording
        recording.note(self.call, report, monitor.variables)
        if not (steps := monitor.suspected):
            return
        where = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
        began, self._interrupted = time.perf_counter(), True
        # This stands unless the search gets to its end.
        unfinished = f"Something went wrong in {where}; its replay was interrupted."
        try:
            with progress.shown("replaying the step that went wrong"):
                for fault in monitor.faults():
                    judgement = recording.enter(self.call, fault, monitor.variables, self._data)
                    if not self._goes_on_after(fault, judgement):
                        monitor.forget_suspects()
                        break
        except KeyboardInterrupt:
            recording.update(self.call, unwatched=unfinished)
            raise
        self._interrupted = False
        recording.update(self.call, unwatched=None)
        recording.spend(self.call, time.perf_counter() - began)

    def _goes_on_after(self, fault: Fault, judgement: Judgement) -> bool:
        return True

    def _give_up(self, reason: str) -> None:
        call = self.call
        sentence = f"this {call.kind} goes on unwatched from step {call.step_count}. {reason}"
        self.recording.update(call, unwatched=f"After a fault in tfinspect, {sentence}")
        guard.warn(
            f"tfinspect met a fault of its own, so {sentence} "
            'The "tfinspect" logger has the details.'
        )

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
        if self.call.kind in ("fit", "function") and not self.guard.failed:
            with self.guard:
                writers = self.monitor.spoilt_from_outside()
                self.recording.note_spoilt(self.call, writers)

    def close(self) -> None:
        """If a search was interrupted, the call stays open until `resume`."""
        if self.closed or self._interrupted:
            return
        self._check_at_rest()
        self._end()

    def _end(self) -> None:
        self.closed, self._frame, self._data = True, None, None
        with self.guard:
            self.recording.end(self, self.call)
            self.monitor.stop_listening()
        vars(self).pop("monitor", None)
