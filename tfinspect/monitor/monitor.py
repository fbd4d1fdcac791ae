"""Watch the steps of one call: snapshot now and then, and look closely only at a symptom."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfinspect.execute import variables
from tfinspect.execute.batch import size_of
from tfinspect.execute.executable import Executable
from tfinspect.execute.job import Execution, Outcome
from tfinspect.execute.variables import State, Variable, Variables, non_finite, worsened
from tfinspect.monitor import forward, locate, symptoms
from tfinspect.monitor.edits import Edits
from tfinspect.monitor.streams import Streams
from tfinspect.monitor.symptoms import Reading
from tfinspect.monitor.window import Fault, Moment, Position, Ran, Sign, Window
from tfinspect.record import Symptom, Writer

_STEPS_MOST = 256
_SNAPSHOT_SHARE = 0.005
"""Of the steps' own time, how much snapshots may take."""
_COPY_BYTES_PER_SECOND = 2e9

_orders = itertools.count()
_last_order = deque([-1], maxlen=1)


def steps_watched() -> int:
    """How many steps all the monitors of this process have seen."""
    return _last_order[0] + 1


class Plan(NamedTuple):
    """What a call asks of its monitor."""

    wanted: frozenset[int]
    """The numbers of further steps to record."""
    memory: int
    is_familiar: Callable[[Hashable], bool]
    """Whether a step with this signature may be counted as a repeat without a closer look."""
    reads_at_once: bool = False
    """Even on an accelerator, where that makes the host wait."""
    steps_before: int = 0
    """How many steps the model has trained before this call."""


@dataclass
class Report:
    """What a monitor has found out since its last report, apart from faults."""

    step_count: int
    executables: list[Executable] = field(default_factory=list)
    """Those that have run for the first time."""
    losses: dict[int, float] = field(default_factory=dict)
    repeats: list[Hashable] = field(default_factory=list)
    """The signatures of steps that were familiar."""
    moments: list[Moment] = field(default_factory=list)
    """Steps to record, that are not known to be faulty."""


@dataclass
class _Open:
    """The window that steps are being added to."""

    start: State
    groups: list[list[Ran]] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    """One for each group whose results have been read."""
    signs: dict[int, Sign] = field(default_factory=dict)
    size: int = 0
    seconds: float = 0.0


class _Running(NamedTuple):
    execution: Execution
    position: Position
    edits: State
    metrics_reset: bool
    began: float


class Monitor:
    """Call `before` and `after` around each execution, then take its `faults`.

    An interrupt may come between any two lines. So nothing is let go until what follows from it
    is in place, and `check` takes up whatever was left half done.
    """

    def __init__(self, plan: Plan, inherited: Iterable[Variable] = ()) -> None:
        self.variables = Variables(inherited)
        self.step_count = self.rows = 0
        self._plan, self._streams = plan, Streams(plan.steps_before)
        self._edits = Edits(self.variables)
        self._running: _Running | None = None
        self._open: _Open | None = None
        self._suspect: deque[Window] = deque()
        self._reading = Reading()
        self._bad: dict[str, bool] = {}
        """The variables that were non-finite at the last check."""
        self._accounted_for: set[str] = set()
        self._known: deque[Executable] = deque(maxlen=64)
        self._added: object = None
        self._snapshot_seconds = self._copy_seconds = 0.0
        self._reads_in_bulk = False

    def before(self, execution: Execution, epoch: int | None, first_row: int) -> bool:
        """Gives whether the execution should tap its shares of the running metrics."""
        self._edits.pause()
        if execution.variables is not self._added:
            self._adopt(self.variables.read(self.variables.add(execution.variables)))
            self._added = execution.variables
        touched = self._edits.touched
        reset = any(self.variables[path].use.role == "metric" for path in touched)
        if self._open is None:
            began = time.perf_counter()
            self._open, touched = _Open(self.variables.read(self.variables)), frozenset()
            self._snapshot_seconds += time.perf_counter() - began
        position = Position(self.step_count, epoch, first_row, 0)
        edits = self.variables.read(touched)
        self._running = _Running(execution, position, edits, reset, time.perf_counter())
        return bool(self._reading.stuck) and not reset

    def after(self, raised: bool = False) -> Report:
        """`raised` says that an op refused its input, as it does for a bad index."""
        report = Report(self.step_count)
        self._add(report, raised)
        if not self._reads_in_bulk:
            self._read(report)
        if self._check_is_due():
            self._check(report)
        return report

    def check(self) -> Report:
        """Check everything that has run since the last snapshot."""
        report = Report(self.step_count)
        self._add(report, raised=False)
        self._check(report)
        return report

    @property
    def was_interrupted(self) -> bool:
        """Whether an execution began that `after` has not seen to its end."""
        return self._running is not None

    @property
    def suspected(self) -> range:
        """The steps among which `faults` will look. Empty if nothing has gone wrong."""
        if not self._suspect:
            return range(0)
        first, last = self._suspect[0].steps[0], self._suspect[-1].steps[-1]
        return range(first.position.number, last.position.number + 1)

    def faults(self) -> Iterator[Fault]:
        """If this is interrupted, the next call begins again with the same window."""
        while self._suspect:
            for fault in locate.faults(self._streams.with_draws(self._suspect[0])):
                self._accounted_for.update(harm.name for harm in fault.symptom.harms)
                writers = tuple(self._edits.writers.values())
                yield replace(fault, symptom=replace(fault.symptom, writers=writers))
            self._suspect.popleft()

    def spoilt_from_outside(self) -> tuple[Writer, ...]:
        """What wrote the variables that are non-finite now, though no step made them so."""
        touched = self._edits.touched.union(self._edits.writers) - self._accounted_for
        paths = [path for path in touched if self.variables[path].use.role != "metric"]
        bad = non_finite(self.variables.read(sorted(paths)))
        meant = {path for path, nan in bad.items() if not nan and not self._is_trained(path)}
        return tuple(self._edits.writers.get(p, Writer(p)) for p in bad if p not in meant)

    def pass_over(self, steps: int) -> None:
        """Count steps that ran unwatched."""
        self.step_count += steps

    def forget_suspects(self) -> None:
        """For when the weights have been put back to before them."""
        self._suspect.clear()

    def stop_listening(self) -> None:
        self._edits.close()

    def _is_trained(self, path: str) -> bool:
        return self.variables[path].use.by_optimizer

    def _adopt(self, first_values: State) -> None:
        bad = non_finite(first_values)
        self._bad |= bad
        self._accounted_for |= bad.keys()
        if self._open is not None:
            self._open.start |= first_values

    def _add(self, report: Report, raised: bool) -> None:
        """Put the execution that has run into the open window."""
        running, window = self._running, self._open
        if running is None or window is None:
            return
        seconds = time.perf_counter() - running.began
        outcome = running.execution.outcome(raised)
        job = outcome.jobs[-1]
        if job.executable not in self._known:
            self._meet(outcome, report)
            seconds = 0.0  # They were spent on compiling.
        group = _steps_of(outcome, running)
        if not window.groups or window.groups[-1][0].group != group[0].group:
            window.groups.append(group)
        if raised:
            window.signs[group[-1].position.number] = Sign(Symptom(raised=True), "raised")
        held = (*running.edits.values(), *(outcome.outputs or ()), *outcome.tapped.values())
        window.size += sum(job.size for job in outcome.jobs) + sum(map(size_of, held))
        window.seconds += seconds
        self.step_count = report.step_count = group[0].group.stop
        self.rows = group[-1].position.first_row + job.rows
        self._running = None
        self._edits.listen()

    def _meet(self, outcome: Outcome, report: Report) -> None:
        """Take note of an executable that this call has not run before."""
        job = outcome.jobs[-1]
        new = self.variables.add(job.variables.values())
        met = {path: outcome.met.get(id(self.variables[path].handle)) for path in new}
        self._adopt(self.variables.read(new) | {p: v for p, v in met.items() if v is not None})
        report.executables.append(job.executable)
        if job.executable.can_rerun:
            written = (path for path, variable in self.variables.items() if variable.use.written)
            copied = sum(map(size_of, self.variables.read(written).values()))
            self._copy_seconds = copied / _COPY_BYTES_PER_SECOND
            # Reading a result makes the host wait for an accelerator.
            on_host = all(map(variables.is_on_host, outcome.outputs or ()))
            self._reads_in_bulk = not (on_host or self._plan.reads_at_once)
            self._known.append(job.executable)

    def _read(self, report: Report) -> None:
        """Read the results that have not been read yet."""
        window = self._open
        assert window is not None
        for group in window.groups[len(window.readings) :]:
            reading, last = symptoms.read(group, self._reading), group[-1].position.number
            if reading.loss is not None:
                report.losses[last] = reading.loss
            if reading.sign and len(group) == 1 and self._plan.is_familiar(reading.sign.signature):
                report.repeats.append(reading.sign.signature)
            elif reading.sign:
                window.signs[last] = reading.sign
            window.readings.append(reading)
            self._reading = reading
            if len(window.readings) == 1 and group[-1].reruns_exactly:
                report.moments += self._first_moment(self._closed(window, {}), reading)

    def _check_is_due(self) -> bool:
        window = self._open
        assert window is not None
        first, last = window.groups[0][0], window.groups[-1][-1]
        if window.signs or not last.reruns_exactly:
            return True
        # Many faults come early, and a short fit should have a snapshot near its end. Where
        # steps do not train, as in `predict`, an old snapshot is as good as a new one.
        number = first.position.number
        gap = number // 2 if last.job.executable.trains else number * 4
        return (
            self.step_count - number >= min(gap, _STEPS_MOST)
            or window.size > self._plan.memory // 4
            or window.seconds * _SNAPSHOT_SHARE > self._snapshot_seconds + self._copy_seconds
            or self.step_count in self._plan.wanted
        )

    def _check(self, report: Report) -> None:
        """Close the open window. If anything in it is wrong, keep it for `faults`."""
        if self._open is None or not self._open.groups:
            self._open = None
            return
        began = time.perf_counter()
        self._read(report)
        written = [p for p, v in self.variables.items() if v.use.written and not v.use.by_metric]
        bad = non_finite(self.variables.read(written))
        # A variable that was healed from outside, as by a restore, can be spoilt again.
        edited = {path for group in self._open.groups for path in group[0].edits}
        before = non_finite({path: self._open.start[path] for path in bad.keys() - edited})
        window = self._closed(self._open, worsened(before, bad))
        self._snapshot_seconds = time.perf_counter() - began
        self._streams.advance(window)
        if self._plan.wanted:  # Healthy steps are wanted, so their draws are worth a search.
            window = self._streams.with_draws(window)
        if not self._open.groups[0][-1].reruns_exactly:
            report.moments += self._first_moment(window, self._open.readings[0])
        report.moments += self._wanted_moments(window)
        if window.signs or window.spoilt:
            self._suspect.append(window)
        self._bad, self._open = bad, None

    def _closed(self, window: _Open, spoilt: dict[str, bool]) -> Window:
        steps = list(itertools.chain(*window.groups))
        return Window(
            self.variables, window.start, steps, window.signs, spoilt, self._edits.touched
        )

    def _first_moment(self, window: Window, reading: Reading) -> list[Moment]:
        """A window's first step costs nothing to record, since its variables are at hand."""
        ran = window.steps[0]
        number = ran.position.number
        if reading.sign and len(ran.group) == 1 and number and number not in self._plan.wanted:
            return []
        draws = ran.tapped or self._streams.positions(ran)
        snapshot = ran.job.snapshot(self.variables, window.start, draws)
        spoilt = any(nan or not self.variables[p].use.is_buffer for p, nan in self._bad.items())
        finite = not (spoilt or reading.sign or reading.stuck)
        return [Moment(ran.job, ran.position, snapshot, finite=finite)]

    def _wanted_moments(self, window: Window) -> Sequence[Moment]:
        """For steps in the middle of an execution, where no snapshot can be taken."""
        wanted = self._plan.wanted.intersection(ran.position.number for ran in window.steps[1:])
        if not wanted:
            return ()
        visits = itertools.islice(
            forward.visits(window), max(wanted) - window.steps[0].group[0] + 1
        )
        finite = not (window.signs or window.spoilt or self._bad)
        chosen = (visit for visit in visits if visit.ran.position.number in wanted)
        return [replace(visit.moment, finite=finite) for visit in chosen]


def _steps_of(outcome: Outcome, running: _Running) -> list[Ran]:
    number, epoch, row, _ = running.position
    group, steps = range(number, number + len(outcome.jobs)), []
    for number, job in zip(group, outcome.jobs, strict=True):
        position = Position(number, epoch, row, next(_orders))
        is_first, is_last = number == group[0], number == group[-1]
        edits, reset = (running.edits, running.metrics_reset) if is_first else ({}, False)
        outputs = outcome.outputs if is_last else None
        steps.append(Ran(job, position, edits, reset, group, outputs, outcome.tapped))
        row += job.rows
    _last_order.append(position.order)
    return steps
