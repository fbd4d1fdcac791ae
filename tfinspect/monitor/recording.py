"""One run in the making. Nothing else writes its record."""

import contextlib
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfinspect import guard, history
from tfinspect.errors import NumericError
from tfinspect.execute.executable import Executable
from tfinspect.execute.variables import Variables
from tfinspect.graph import sites
from tfinspect.monitor import dataset_loop, description, explain, folding
from tfinspect.monitor.repeats import Judgement, Repeats, birthplaces
from tfinspect.monitor.report import Report
from tfinspect.monitor.window import Fault, Moment
from tfinspect.options import Options
from tfinspect.record import Call, CallKind, Finding, Step, Symptom, Writer
from tfinspect.run import Run
from tfinspect.samples.tables import Data
from tfinspect.store.kept import Kept
from tfinspect.store.store import OpenCall, Store

SEARCH_SECONDS = 10.0
SEARCH_SHARE = 0.1
"""A call may search its pipeline for so many seconds, or this share of its time if that is more."""


@dataclass
class _Progress:
    """What is needed only while a call grows."""

    repeats: Repeats
    judged: dict[int, Judgement] = field(default_factory=dict)
    """The latest fault's, by step number. After an interrupt it may be entered again."""
    described: set[int] = field(default_factory=set)
    searched: float = 0.0
    """The seconds spent on looking for rows in a pipeline."""


class Recording:
    """The calls of one run, and the store of their steps."""

    def __init__(self, options: Options, quiet: bool = False) -> None:
        """A quiet one leaves it to its maker to show errors."""
        self.options = options
        self._calls: list[Call] = []
        self._open: list[OpenCall] = []
        self._lock = threading.RLock()
        self.store = Store(options.memory, self._calls, self._open)
        self.run = Run(self.store, options.ignore)
        self._quiet = quiet
        self._progress: dict[Call, _Progress] = {}
        self._has_news = False
        self._told: set[Hashable] = set()
        self.come_forward()

    def come_forward(self) -> None:
        """Make this the latest run. Earlier runs then give back memory, which may fail."""
        if history.last() is not self.run:
            guard.optional(partial(history.add, self.run), None)

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open)

    def begin(self, watcher: OpenCall | None, kind: CallKind, model: str, **fields: Any) -> Call:
        cell = guard.optional(sites.running_cell, None)
        call = Call(kind, model, cell=cell, began=time.time(), **fields)
        # A call that skips is meant to train on at full speed, and each skip takes time already.
        skips = self.options.on_error == "skip"
        self._progress[call] = _Progress(Repeats(1, 0.01) if skips else Repeats(8, 0.05))
        with self._lock:
            self._calls.append(call)
            self._open.extend([watcher] if watcher else [])
        return call

    def end(self, watcher: OpenCall | None, call: Call) -> None:
        with self._lock:
            if watcher and watcher in self._open:
                self._open.remove(watcher)
            self._progress.pop(call, None)
            self._note_dropped(self.store.shelf.end(call))
            self.store.note_weights(call)
            for old in self._calls[1 : -folding.CALLS_WITH_HEALTHY_STEPS]:
                earlier = self._calls[: self._calls.index(old)]
                if old not in self._progress and folding.fold(old, earlier, self.store.shelf):
                    self._calls.remove(old)

    @contextlib.contextmanager
    def call_on_copies(self, kind: CallKind, model: str, **fields: Any) -> Iterator[Call]:
        """A call whose steps run on copies of the variables, so that nobody has to watch it."""
        call = self.begin(None, kind, model, **fields)
        try:
            yield call
        finally:
            self.end(None, call)

    def withdraw(self, call: Call) -> None:
        """For a call that a watcher further in took over before its first step."""
        with self._lock:
            self._calls.remove(call)

    def update(self, call: Call, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(call, name, value)

    def note_gap(self, call: Call, *sentences: str) -> None:
        call.gaps = tuple(dict.fromkeys((*call.gaps, *sentences)))

    def note_spoilt(self, call: Call, writers: tuple[Writer, ...]) -> None:
        """A step that met those variables has told of them already."""
        if (
            writers
            and writers != call.spoilt_by
            and not any(error.phase == "weights" for error in self._errors_of(call))
        ):
            call.spoilt_by = writers
            self._has_news = True
            self._keep_last_good(call, call.step_count - 1)

    def _errors_of(self, call: Call) -> list[Finding]:
        return [e for e in self.run.known_errors if e.recorded and e.recorded.owner is call]

    def is_familiar(self, call: Call, signature: Hashable) -> bool:
        return self._progress[call].repeats.familiar((signature, frozenset())) is not None

    def note(self, call: Call, report: Report, variables: Variables) -> None:
        """Enter what is known of the steps without a replay."""
        call.step_count, shelf = report.step_count, self.store.shelf
        for executable in report.executables:
            self._describe(call, executable)
        for number, loss in report.losses.items():
            call.losses.extend([loss] * (number + 1 - len(call.losses)))
            call.losses[number] = loss  # That of a step which was applied again replaces the first.
        call.skipped.extend(report.skipped)
        for signature in report.repeats:
            self._count(call, self._progress[call].repeats.seen((signature, frozenset())))
        for moment in report.moments:
            kept, number = self._kept(call, moment, None, variables), moment.position.number
            for_good = number == 0 or number in self.options.steps
            self._note_dropped(shelf.add(kept) if for_good else shelf.add_latest(kept))

    def enter(self, call: Call, fault: Fault, variables: Variables, data: Data | None) -> Judgement:
        """Replay a faulty step and record it, or count it as a repeat."""
        progress, number = self._progress[call], fault.moment.position.number
        if number not in progress.judged:
            ruined = frozenset(harm.name for harm in fault.symptom.harms if harm.ruins)
            judgement = progress.repeats.familiar((fault.signature, ruined))
            judgement = judgement or self._judge(call, fault, ruined, variables, data)
            progress.judged = {number: judgement}
            if judgement.first != number:
                self._doubt(call, number, judgement.first)
                self._count(call, judgement)
        return progress.judged[number]

    def make_way(self) -> None:
        """For the next snapshot of a call that trains."""
        self._note_dropped(self.store.shelf.make_way())

    def spend(self, call: Call, seconds: float) -> None:
        """Count time towards the share that repeats may take."""
        self._progress[call].repeats.spend(seconds)

    def _judge(
        self,
        call: Call,
        fault: Fault,
        ruined: frozenset[str],
        variables: Variables,
        data: Data | None,
    ) -> Judgement:
        fault = guard.optional(partial(dataset_loop.narrowed, fault, variables), fault)
        moment, repeats = fault.moment, self._progress[call].repeats
        number = moment.position.number
        kept = self._kept(call, moment, fault.symptom, variables)
        trace = kept.find_origin(self.store.shelf.room_for_values())
        birth = birthplaces(trace) or fault.signature, ruined
        judgement = repeats.earlier(birth, bool(ruined))
        if judgement is None and fault.symptom.raised and not (trace.index_faults or trace.notes):
            judgement = Judgement(number, is_error=False, ruins=False)
        elif judgement is None:
            kept.amend(trace, birth)
            kept = self._explained(call, kept, moment, data)
            self._note_dropped(self.store.shelf.add(kept))
            errors = self.run.errors_in(kept.step)
            trained = any(harm.ruins and not harm.is_buffer for harm in fault.symptom.harms)
            ruins = trained or any(ruined or error.phase == "weights" for error in errors)
            is_batchs = not any(e.phase == "weights" or e.diverged_at is not None for e in errors)
            judgement = Judgement(number, bool(errors), ruins, is_batchs)
            self._keep_last_good(call, number)
            self._has_news = self._has_news or bool(errors)
        # That one NaN of a batch was dropped says nothing about a NaN in another column.
        is_typical = judgement.is_error or not fault.symptom.is_only_in_batch
        repeats.note((fault.signature, ruined) if is_typical else None, birth, judgement)
        return judgement

    def _explained(self, call: Call, kept: Kept, moment: Moment, data: Data | None) -> Kept:
        progress, room = self._progress[call], self.store.shelf.room_for_values()
        allowed = max(SEARCH_SECONDS, SEARCH_SHARE * (time.time() - (call.began or time.time())))
        kept, seconds = explain.explained(kept, moment, data, allowed - progress.searched, room)
        progress.searched += seconds
        return kept

    def go_back(self, call: Call, number: int) -> None:
        """Put back the last good weights from before a step, if any were kept."""
        call.restored = None
        if (step := self._keep_last_good(call, number)) is not None:
            self.store.put_back(step)

    def _keep_last_good(self, call: Call, number: int) -> Step | None:
        """Record for good the step to go back to. After divergence, it is before the climb."""
        onsets = (error.diverged_at for error in self._errors_of(call))
        began = next((onset for onset in onsets if onset is not None), number)
        if (step := self.store.shelf.keep_sound(call, began)) is not None:
            call.last_good[number] = step.number
        return step

    def _kept(
        self, call: Call, moment: Moment, symptom: Symptom | None, variables: Variables
    ) -> Kept:
        number, epoch, _, order = moment.position
        step = Step(self.store, call, number, epoch, symptom, order=order, finite=moment.finite)
        return Kept(step, moment.job.executable, moment.snapshot, variables.weakly(), moment.exact)

    def _note_dropped(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.number in self.options.steps:
                sentence = "Steps that were asked for are missing: the temporary folder is full."
                self.note_gap(step.owner, sentence)

    def _doubt(self, call: Call, number: int, first: int) -> None:
        """A step that was recorded with no symptom has turned out to repeat a fault."""
        for kept in self.store.shelf.of(call):
            if kept.step.number == number:
                step = replace(kept.step, finite=False, repeat_of=first)
                self.store.shelf.add(kept.as_step(step))

    def _count(self, call: Call, judgement: Judgement) -> None:
        call.repeats[judgement.first] = call.repeats.get(judgement.first, 0) + 1

    def _describe(self, call: Call, executable: Executable) -> None:
        """Add what can be read off the graph."""
        self.note_gap(call, *executable.gaps)
        described = self._progress[call].described
        if id(executable.outline) in described:  # Eager steps that are alike share one.
            return
        described.add(id(executable.outline))
        self.update(call, **description.of(executable, call, is_first=len(described) == 1))

    @property
    def has_news(self) -> bool:
        """Whether an error has come since the last report."""
        return self._has_news

    def report(self) -> None:
        """Tell of errors that are new, and save the run if that was asked for."""
        self._has_news = False
        try:
            new = self._untold()
            self._told.update(map(_key, new))
            if new and not self._quiet:
                self.come_forward()
                if not history.announce_error(self.run):
                    print(self.run.describe(new), file=sys.stderr)
            if self.options.save_to is not None:
                self.run.write(self.options.save_to)
        except Exception as error:
            guard.logger.warning("A run could not be reported or saved.", exc_info=True)
            reason = f"{type(error).__name__}: {error}"
            guard.warn(f"tfinspect could not report or save this run. {reason}")

    def error(self, call: Call) -> NumericError | None:
        """For `on_error="raise"`: the exception for the errors that are new. Saves the run."""
        new = self._untold()
        if not new or self.options.on_error != "raise":
            return None
        self._told.update(map(_key, new))
        call.raised = NumericError.__name__
        self.report()
        if not self._quiet:
            history.announce_error(self.run)
        return NumericError(self.run.describe(new), new[0], self.run)

    def _untold(self) -> list[Finding]:
        return [error for error in self.run.known_errors if _key(error) not in self._told]

    def finish(self) -> None:
        try:
            self.run.warn_of_unmatched()
        except Warning as warning:  # Warnings are errors here.
            print(warning, file=sys.stderr)


def _key(error: Finding) -> Hashable:
    return error.title, error.recorded
