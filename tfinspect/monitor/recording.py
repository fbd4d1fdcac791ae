"""Enter calls and their steps in one run's record, and have each faulty step replayed."""

import contextlib
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfinspect import guard, history, stack
from tfinspect.execute.executable import Executable
from tfinspect.execute.variables import State, Variables, Weights
from tfinspect.experiment.measure import measure_layers
from tfinspect.graph import patterns, sites
from tfinspect.monitor import dataset_loop, explain, repeats
from tfinspect.monitor.repeats import Judgement, Repeats, birthplaces
from tfinspect.monitor.reporter import Reporter
from tfinspect.monitor.window import Fault, Moment, Report
from tfinspect.options import Options
from tfinspect.record import (
    Call,
    CallKind,
    Concern,
    Finding,
    Interruption,
    Step,
    Symptom,
    Trace,
    Writer,
)
from tfinspect.run import Run
from tfinspect.samples.tables import Data
from tfinspect.store.kept import Kept
from tfinspect.store.store import OpenCall, Store

SEARCH_SECONDS = 10.0
SEARCH_FRACTION = 0.1
"""A call may search its pipeline for so many seconds, or for this fraction of its time."""


@dataclass
class _Progress:
    """What is needed only while a call grows."""

    repeats: Repeats
    judged: dict[int, Judgement] = field(default_factory=dict)
    """The latest fault's, by step number. After an interrupt it may be entered again."""
    described: set[int] = field(default_factory=set)
    searched: float = 0.0
    """The seconds spent on looking for rows in a pipeline."""


class _ModelNames:
    """Gives each model of a run a name of its own, since the trials of a sweep often share one."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], tuple[str, Callable[[], bool]]] = {}
        self._counts: Counter[str] = Counter()

    def of(self, name: str, identity: int, is_alive: Callable[[], bool]) -> str:
        """`identity` is the model's `id`, which passes to another once `is_alive` gives false."""
        if (known := self._known.get((name, identity))) and known[1]():
            return known[0]
        trial = guard.optional(_running_trial, None)
        label = name if trial is None else f"{name} (trial {trial})"
        self._counts[label] += 1
        if self._counts[label] > 1:
            label = f"{label} ({self._counts[label]})"
        self._known[name, identity] = label, is_alive
        return label


def _running_trial() -> object:
    """The id that KerasTuner or Optuna has given to the trial which this thread is running."""
    for frame in stack.frames(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("keras_tuner", "optuna") and "trial" in frame.f_code.co_varnames:
            trial = frame.f_locals.get("trial")
            return getattr(trial, "trial_id", getattr(trial, "number", None))
    return None


class Recording:
    """One run in the making: its calls, and the store of their steps."""

    def __init__(self, options: Options, quiet: bool = False, listed: bool = True) -> None:
        """A quiet one prints nothing, and leaves it to its maker to show the run.

        One that is not `listed` does not become the latest run.
        """
        self.options = options
        self._calls: list[Call] = []
        self._open: list[OpenCall] = []
        self._lock = threading.RLock()
        self.store = Store(options.memory, self._calls, self._open)
        self.run = Run(self.store, options.ignore)
        self.reporter = Reporter(self.store, self.run, options, quiet)
        self._progress: dict[Call, _Progress] = {}
        self._names = _ModelNames()
        self._unfoldable: set[Call] = set()
        self._left: dict[tuple[str, CallKind], tuple[Call, Weights]] = {}
        """The latest call of each kind of each model, with the variables that it left finite."""
        self._unwatched: dict[str, None] = {}
        if listed:
            history.come_forward(self.run)

    # Calls.

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open)

    def begin(
        self, driver: OpenCall | None, kind: CallKind, name: str, model: Any = None, **fields: Any
    ) -> Call:
        """A function's call gets its name from the model that its first step turns out to use."""
        cell = guard.optional(sites.running_cell, None)
        call = Call(kind, name, name=name, cell=cell, began=time.time(), **fields)
        call.strict = self.options.strict
        # A call that skips is meant to train on at full speed, and each skip takes time already.
        skips = self.options.on_error == "skip"
        self._progress[call] = _Progress(Repeats(1, 0.01) if skips else Repeats(8, 0.05))
        with self._lock:
            if model is not None and kind != "function":
                reference = weakref.ref(model)
                call.model = self._names.of(name, id(model), lambda: reference() is not None)
            if model is not None:
                self.store.subjects.note(call, model)
            self._calls.append(call)
            self._open.extend([driver] if driver else [])
        return call

    def end(self, driver: OpenCall | None, call: Call) -> None:
        with self._lock:
            if driver and driver in self._open:
                self._open.remove(driver)
            self._progress.pop(call, None)
            self._note_dropped(self.store.shelf.end(call))
            self.store.keep_pipeline(call)
            if call.stopped:  # Callbacks have had their say since.
                self.store.note_weights(call)
            for old in self._calls[1 : -repeats.CALLS_WITH_HEALTHY_STEPS]:
                is_measured = self.options.every and old.layer_steps
                if not (is_measured or old in self._progress or old in self._unfoldable):
                    earlier = self._calls[: self._calls.index(old)]
                    if repeats.fold(old, earlier, self.store.shelf):
                        self._calls.remove(old)
                    else:
                        self._unfoldable.add(old)

    @contextlib.contextmanager
    def call_on_copies(self, kind: CallKind, model: str, **fields: Any) -> Iterator[Call]:
        """A call whose steps run on copies of the variables, so that nobody has to watch it."""
        call = self.begin(None, kind, model, **fields)
        try:
            yield call
        finally:
            self.end(None, call)

    def withdraw(self, call: Call) -> None:
        """Forget a call that a watcher further in took over before its first step."""
        with self._lock:
            self._calls.remove(call)

    # What happens in a block outside its calls.

    def note_unwatched(self, sentence: str) -> None:
        """Something ran in the block that belongs to no call, and was not watched."""
        self._unwatched[sentence] = None
        for call in self._calls[:1]:
            self.note_gap(call, sentence)

    def keep_an_eye_on(self, call: Call, weights: Weights) -> None:
        """A call has ended. Its variables are checked once more when the block ends."""
        self._left[call.model, call.kind] = call, weights

    def check_weights_left(self) -> None:
        """Before a block is called healthy: has any code ruined a model since its last call?"""
        left, self._left = list(self._left.values()), {}
        for call, weights in reversed(left):
            if call in self._calls and not self.run.known_errors:
                self.note_spoilt(call, tuple(map(Writer, weights.ruined(weights.read()))))

    def end_block(self) -> None:
        if self._unwatched and not self._calls:  # The sentences need a call to stand in.
            self.end(None, self.begin(None, "function", "block"))
        for sentence in list(self._unwatched):
            self.note_unwatched(sentence)
            self.reporter.has_news = True  # A saved run must say so too.

    # Steps.

    def update(self, call: Call, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(call, name, value)

    def note_gap(self, call: Call, *sentences: str) -> None:
        call.gaps = tuple(dict.fromkeys((*call.gaps, *sentences)))

    def note_spoilt(self, call: Call, writers: tuple[Writer, ...]) -> None:
        """Record what outside code left non-finite, unless a step has met it and told of it."""
        if (
            writers
            and writers != call.spoilt_by
            and not any(error.phase == "weights" for error in self._errors_of(call))
        ):
            call.spoilt_by = writers
            self.reporter.has_news = True
            self._keep_last_good(call, call.step_count - 1)

    def _errors_of(self, call: Call) -> list[Finding]:
        return [e for e in self.run.known_errors if e.recorded and e.recorded.owner is call]

    def is_familiar(self, call: Call, signature: Hashable) -> bool:
        return self._progress[call].repeats.familiar((signature, frozenset())) is not None

    def note(self, call: Call, report: Report, variables: Variables) -> None:
        """Enter what is known of the steps without a replay."""
        call.step_count, shelf = report.step_count, self.store.shelf
        for executable in report.executables:
            self._describe(call, executable, variables)
        for number, loss in report.losses.items():
            call.losses.extend([loss] * (number + 1 - len(call.losses)))
            call.losses[number] = loss  # That of a step which was applied again replaces the first.
        call.skipped.extend(report.skipped)
        if report.gaps:
            self.note_gap(call, *report.gaps)
        for signature in report.repeats:
            self._count(call, self._progress[call].repeats.seen((signature, frozenset())))
        for moment in report.moments:
            kept, number = self._kept(call, moment, None, variables), moment.position.number
            for_good = number == 0 or number in self.options.steps
            self._note_dropped(shelf.add(kept) if for_good else shelf.add_latest(kept))
        for moment in report.to_measure:
            self._measure(call, moment)

    def _measure(self, call: Call, moment: Moment) -> None:
        """A watched function's step that takes no gradient is no training step."""
        executable = moment.job.executable
        if executable.trains or any(p.label.phase == "backward" for p in executable.program.places):
            measuring = partial(measure_layers, executable, moment.snapshot, often=True)
            if (measured := guard.optional(measuring, None)) is not None:
                self.store.add_layer_step(call, moment.position.number, measured)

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

    def keep(self, call: Call, moment: Moment, variables: Variables) -> None:
        """Record and replay a step that did no harm, for good."""
        kept = self._kept(call, moment, None, variables)
        self._note_dropped(self.store.shelf.add(kept))
        self.run.replay([kept.step])

    def note_concerns(self, call: Call, concerns: Sequence[Concern], has_ended: bool) -> None:
        """Set the warnings that experiments have found. With `strict`, warnings are errors, and so
        all of a call's are looked for as soon as it has ended."""
        call.concerns = tuple(concerns)
        if call.strict:
            if has_ended:
                self.run.replay(kept.step for kept in self.store.shelf.of(call))
            self.reporter.has_news |= any(e.kind in call.strict for e in self.run.known_errors)

    def make_way(self) -> None:
        """Free memory for the next snapshot of a call that trains."""
        self._note_dropped(self.store.shelf.make_way())

    def end_search(self, call: Call, seconds: float) -> None:
        """All suspect steps have been looked into. The time counts against further replays."""
        call.interrupted = call.unwatched = None
        self._progress[call].repeats.spend(seconds)

    def note_interruption(
        self, call: Call, known: Interruption | None, moment: Moment, variables: Variables
    ) -> None:
        """The search for a faulty step was interrupted. `moment` is the last state before it."""
        first = moment.position.number
        last = known.last if known else call.step_count - 1
        where = f"step {first}" if first >= last else f"steps {first} to {last}"
        call.unwatched = f"Something went wrong in {where}; its replay was interrupted."
        recorded = (kept.step for kept in self.store.shelf.of(call))
        if not any(step.number == first and step.symptom for step in recorded):
            self._note_dropped(self.store.shelf.add(self._kept(call, moment, None, variables)))
        self._keep_last_good(call, first)
        call.interrupted, self.reporter.has_news = known, True

    def _judge(
        self,
        call: Call,
        fault: Fault,
        ruined: frozenset[str],
        variables: Variables,
        data: Data | None,
    ) -> Judgement:
        fault = guard.optional(partial(dataset_loop.narrowed, fault, variables), fault)
        moment, met = fault.moment, self._progress[call].repeats
        number = moment.position.number
        kept = self._kept(call, moment, fault.symptom, variables)
        if fault.symptom.drifted and fault.symptom.nan_in_batch:
            kept = self._in_spite_of_drift(kept)
        trace = kept.find_origin(self.store.shelf.room_for_values())
        birth = birthplaces(trace) or fault.signature, ruined
        judgement = met.earlier(birth, bool(ruined))
        if judgement is None and fault.symptom.raised and not (trace.index_faults or trace.notes):
            judgement = Judgement(number, is_error=False, ruins=False)
        elif judgement is None:
            kept.amend(trace, birth)
            kept = self._explained(call, kept, moment, data)
            self._note_dropped(self.store.shelf.add(kept))
            errors = self.run.errors_in(kept.step)
            if errors:
                guard.optional(partial(self.store.subjects.note_failure, call, moment.job), None)
            trained = any(harm.ruins and not harm.is_buffer for harm in fault.symptom.harms)
            ruins = trained or any(ruined or error.phase == "weights" for error in errors)
            caused_by_batch = not any(
                e.phase == "weights" or e.diverged_at is not None for e in errors
            )
            judgement = Judgement(number, bool(errors), ruins, caused_by_batch)
            self._keep_last_good(call, number)
            self.reporter.has_news = self.reporter.has_news or bool(errors)
        # That one NaN of a batch was dropped says nothing about a NaN in another column.
        is_typical = judgement.is_error or not fault.symptom.is_only_in_batch
        met.note((fault.signature, ruined) if is_typical else None, birth, judgement)
        return judgement

    def _in_spite_of_drift(self, kept: Kept) -> Kept:
        """A NaN in the batch is an origin on any weights, so it needs no exact run forward."""
        assert kept.step.symptom is not None
        symptom = replace(kept.step.symptom, drifted=False)
        trusting = kept.as_step(replace(kept.step, symptom=symptom))
        trace = trusting.replay(0)
        return trusting if trace.reproduces(symptom) and _is_all_from_batch(trace) else kept

    def _explained(self, call: Call, kept: Kept, moment: Moment, data: Data | None) -> Kept:
        progress, shelf = self._progress[call], self.store.shelf
        allowed = max(SEARCH_SECONDS, SEARCH_FRACTION * (time.time() - (call.began or time.time())))
        kept, seconds = explain.explained(kept, moment, data, allowed - progress.searched, shelf)
        progress.searched += seconds
        return kept

    def go_back(self, call: Call, number: int) -> None:
        """Put back the last good weights from before a step, if any were kept."""
        call.restored = None
        if (step := self._keep_last_good(call, number)) is not None:
            self.store.put_back(step)

    def last_good_state(self, call: Call) -> tuple[int, State] | None:
        """The variables that `go_back` would write now, with the number of their step."""
        step = self._keep_last_good(call, call.step_count - 1)
        kept = step and self.store.shelf.get(step)
        return (kept.step.number, kept.snapshot.before_step) if kept else None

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

    def _describe(self, call: Call, executable: Executable, variables: Variables) -> None:
        """Add what can be read off a step's graph: its layers, its mode, its unstable formulas."""
        self.note_gap(call, *executable.gaps)
        described = self._progress[call].described
        if id(executable.outline) in described:  # Eager steps that are alike share one.
            return
        described.add(id(executable.outline))
        program = executable.program
        found = (*patterns.unstable_patterns(program), *call.patterns)
        call.patterns = list({(one.name, one.node.place): one for one in found}.values())
        call.layer_ids = call.layer_ids | {path: one.id for path, one in program.layers.items()}
        call.layers = call.layers | {path: one.class_name for path, one in program.layers.items()}
        call.trains = call.trains or executable.trains
        if not executable.is_compiled:
            call.mode = "eager"
        elif call.mode == "graph" and any(place.xla for place in program.places):
            call.mode = "xla"
        if call.kind == "function" and len(described) == 1:
            model = next((p.label.layers[0] for p in program.places if p.label.in_model), None)
            weights = Weights({p: v for p, v in variables.items() if v.use.role == "weight"})
            call.name, identity = (model.name, model.id) if model else (call.name, id(call))
            with self._lock:
                call.model = self._names.of(call.name, identity, lambda: weights.all_exist)


def _is_all_from_batch(trace: Trace) -> bool:
    births = [trace.births[number] for number in trace.harmful_births]
    return bool(births) and all(birth.source == "input" or birth.parents for birth in births)
