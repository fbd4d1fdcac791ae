"""Watch the steps of one call: snapshot now and then, and look closely only at a symptom."""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfinspect.execute import variables
from tfinspect.execute.batch import size_of
from tfinspect.execute.executable import Executable
from tfinspect.execute.job import Execution, Outcome, Single
from tfinspect.execute.missing import DroppedNans
from tfinspect.execute.variables import State, Variables, differ, non_finite, worsened
from tfinspect.monitor import locate, symptoms
from tfinspect.monitor.ledger import Ledger
from tfinspect.monitor.pace import Pace
from tfinspect.monitor.spikes import Leap, RecentLosses
from tfinspect.monitor.streams import Streams
from tfinspect.monitor.symptoms import Reading
from tfinspect.monitor.window import (
    Fault,
    Moment,
    Plan,
    Position,
    Ran,
    Report,
    Sign,
    Spike,
    Window,
    steps_of,
)
from tfinspect.record import Interruption, Symptom

IN_A_ROW_MOST = 32
"""How many steps in a row may be skipped, or train nothing, before a fit is stopped."""


@dataclass
class _Open:
    """A window that is not yet done with."""

    start: State
    readings: list[Reading]
    """The reading from before the window, then one for each group that has been read."""
    groups: list[list[Ran]] = field(default_factory=list)
    signs: dict[int, Sign] = field(default_factory=dict)
    spikes: list[tuple[range, Leap]] = field(default_factory=list)
    """The steps of each execution whose loss leapt."""
    size: int = 0
    seconds: float = 0.0
    is_foreseen: bool = False
    """Whether it is for one step that is expected to fail."""
    is_single: bool = False
    """Whether it must end after one step for another reason."""
    cleared: int = 0
    """How many groups it had when the variables were last found finite, at an epoch's end."""

    @property
    def is_cleared(self) -> bool:
        return 0 < self.cleared == len(self.groups)


class _Running(NamedTuple):
    """The execution that has begun, and what was written from outside just before it."""

    execution: Execution
    position: Position
    edits: State
    metrics_reset: bool
    began: float


class Monitor:
    """Checks one call's steps. Call `before` and `after` around each, then take the `faults`.

    An interrupt may come between any two lines. So nothing is let go until what follows from it
    is in place, and `check` takes up whatever was left half done.
    """

    def __init__(self, plan: Plan, known: Variables) -> None:
        self.variables = known
        self.step_count = self.rows = 0
        self.idle_steps = 0
        """How many of the latest steps are known to have had a non-finite loss and no effect."""
        self._bad_losses = 0
        self._undone_to: State = {}
        """The variables as a skip left them, until the next step."""
        self._plan, self._streams, self._pace = plan, Streams(plan.steps_before), Pace(plan.memory)
        self.ledger = Ledger(known)
        self._running: _Running | None = None
        self._open: _Open | None = None
        self._suspect: deque[tuple[Window, _Open]] = deque()
        self._reading, self._dropped = Reading(), DroppedNans()
        self._bad: dict[str, bool] = {}
        """The variables that were non-finite at the last check."""
        self._met: deque[Executable] = deque(maxlen=64)
        self._added: object = None
        self._losses = RecentLosses()
        self._spiked: tuple[Window, _Open] | None = None
        """The window that has just ended in a spike, for as long as that can be undone."""
        self._reads_in_bulk = self._snapshots_on_host = False

    # Steps in, reports out.

    def foresees_fault(self, execution: Execution) -> bool:
        """Whether the batch looks like one that failed. It then gets a window of its own."""
        if self._pace.fails_from is None or not isinstance(execution, Single):
            return False
        return symptoms.peak(execution.job) >= self._pace.fails_from

    def before(
        self, execution: Execution, epoch: int | None, first_row: int, is_foreseen: bool
    ) -> bool:
        """Gives whether to tap what the step adds to the metrics, as a running mean is NaN."""
        self.ledger.pause()
        self._spiked = None
        if execution.variables is not self._added:
            self._adopt(self._hold(self.variables.add(execution.variables.values())))
            self._added = execution.variables
        touched = self.ledger.touched
        reset = any(self.variables[path].use.by_metric for path in touched)
        if self._open is None:
            began = time.perf_counter()
            self._open, touched = _Open(self._hold(self.variables), [self._reading]), frozenset()
            self._pace.check_seconds += time.perf_counter() - began
            self._pace.snapshots += 1
        self._open.is_foreseen = is_foreseen
        # Code that copied the weights after the last step will do so after this one.
        self._open.is_single = self._plan.skips and self.ledger.weights_were_used
        position = Position(self.step_count, epoch, first_row, 0)
        self._running = _Running(
            execution, position, self._hold(touched), reset, time.perf_counter()
        )
        return bool(self._reading.stuck) and not reset

    def after(self, raised: bool = False) -> Report:
        """The execution has ended. `raised` says that an op refused its input, as a bad index."""
        report = Report(self.step_count)
        window = self._add(report, raised)
        assert window is not None
        if not self._reads_in_bulk:
            self._read(window, report)
        if window.groups and self._check_is_due(window):
            self._check(window, report)
        return report

    def check(self) -> Report:
        """Check everything that has run since the last snapshot."""
        report = Report(self.step_count)
        if (window := self._add(report, raised=False)) and window.groups:
            self._check(window, report)
        self._open = None
        return report

    def end_epoch(self) -> Report:
        """As `check`. But where a snapshot is dear and all is well, the window stays open."""
        window, report = self._open, Report(self.step_count)
        may_stay = self._pace.copies_are_dear and not (self._running or self._bad or self._suspect)
        if not (may_stay and window and window.groups):
            return self.check()
        self._read(window, report)
        if self._bad_losses or self._check_is_due(window) or self._non_finite():
            self._check(window, report)
        else:
            window.cleared = len(window.groups)
        return report

    @property
    def must_check(self) -> bool:
        """Whether what was written since the last step calls for a new window.

        What others write cannot be applied again, so no step before that is undone after it. And
        a window outlasts its epoch only if nothing but the metrics was touched in between.
        """
        if self._plan.skips and self.ledger.weights_were_used:
            return True
        return bool(self._open and self._open.is_cleared) and not all(
            self.variables[path].use.by_metric for path in self.ledger.touched
        )

    def abandon(self) -> None:
        """Forget the running execution, which found no batch to run on."""
        self._running = None
        self.ledger.resume()

    def pass_over(self, steps: int) -> None:
        """Count steps that ran unwatched."""
        self.step_count += steps

    @property
    def is_in_step(self) -> bool:
        """Whether an execution began that `after` has not seen to its end."""
        return self._running is not None

    @property
    def begins_sound_window(self) -> bool:
        """Whether the next step takes a snapshot, of weights that are known to be finite."""
        if self._open is not None or self._bad:
            return False
        return not non_finite(self.variables.read(self.ledger.assigned))

    # Faults, and what can be done about them.

    @property
    def suspected(self) -> range:
        """The steps among which `faults` will look. Empty if nothing has gone wrong."""
        if not self._suspect:
            return range(0)
        first, last = self._suspect[0][0].steps[0], self._suspect[-1][0].steps[-1]
        return range(first.position.number, last.position.number + 1)

    def faults(self) -> Iterator[Fault]:
        """The faulty steps in order. After an interrupt it begins again with the same window."""
        while self._suspect:
            for fault in locate.faults(self._suspect[0][0]):
                job, draws = fault.moment.job, fault.moment.snapshot.draws
                if fault.symptom.is_only_in_batch and self._dropped.covers(job, dict(draws)):
                    continue
                number = fault.moment.position.number
                self.ledger.note_harms(number, fault.symptom.harms)
                writers = self.ledger.writers(number)
                yield replace(fault, symptom=replace(fault.symptom, writers=writers))
            self._suspect.popleft()

    def note_harmless(self, fault: Fault) -> None:
        """A replay found no error in this step, so NaNs like those in its batch are no sign."""
        if fault.symptom.is_only_in_batch:
            self._dropped.add(fault.moment.job, dict(fault.moment.snapshot.draws))

    def forget_suspects(self) -> None:
        """End the search, because the call ends at the fault that has been found."""
        self._suspect.clear()

    def undo(self, fault: Fault) -> Report:
        """Set the variables as if a fault of the newest window had never come.

        The steps after it are applied again, and are suspects in their turn if they show a sign.
        """
        (window, read), number = self._suspect[-1], fault.moment.position.number
        redone, state = locate.redo_without(fault, window)
        position = next(i for i, group in enumerate(read.groups) if number in group[0].group)
        self._reading = (
            Reading() if read.groups[position][0].metrics_reset else read.readings[position]
        )
        again = _Open(fault.moment.snapshot.variables, [self._reading], [[ran] for ran in redone])
        # Metrics that have been reset for the next step stay so.
        kept = {path for path in window.edited_since if self.variables[path].use.by_metric}
        self.write_unheard({path: state[path] for path in self._written() if path not in kept})
        self._undone_to = state
        self._heal()
        self._suspect.clear()
        self._bad = {}
        self._pace.note_undone(symptoms.peak(fault.moment.job), read.is_foreseen)
        self.ledger.note_undone(number)
        report = Report(self.step_count, skipped=[number], redone=redone)
        if redone:
            self._read(again, report, records=False)
            self._close(again)
        return report

    def undo_spike(self, moment: Moment) -> Report | None:
        """The same for a step of the spike that was just reported. `None` if it is too late."""
        if self._spiked is None or self._suspect:
            return None
        self._suspect.append(self._spiked)
        self._spiked = None
        self._losses.forget_last()
        return self.undo(Fault(moment, Symptom(), None))

    def heal_after_skip(self) -> None:
        """Undo what the user's loop has made non-finite with a skipped step's results."""
        if self._undone_to:
            self._heal()
            self._undone_to = {}

    def _heal(self) -> None:
        good = self._undone_to
        bad = non_finite(self.variables.read(self.ledger.touched.intersection(good)))
        spoilt = worsened(non_finite({path: good[path] for path in bad}), bad)
        self.write_unheard({path: good[path] for path in spoilt})

    def write_unheard(self, state: State) -> None:
        """Write variables without the ledger taking that for the user's doing."""
        was_listening = self.ledger.is_listening
        self.ledger.pause()
        self.variables.write(state)
        if was_listening:
            self.ledger.resume()

    def ruined_now(self) -> list[str]:
        """The variables that are of no use, as far as the checks so far and the ledger show."""
        paths = (self._bad.keys() | self.ledger.touched).intersection(self.variables)
        return self._ruined(non_finite(self.variables.read(paths)))

    def _ruined(self, bad: Mapping[str, bool]) -> list[str]:
        """A buffer, such as a mask, may be infinite, and a metric is no part of the model."""
        uses = {path: self.variables[path].use for path in bad}
        return [p for p, use in uses.items() if not use.by_metric and (bad[p] or not use.is_buffer)]

    @property
    def was_healed(self) -> bool:
        """Whether other code has put sound weights in place since the last step."""
        touched = self.ledger.touched
        return any(self.variables[p].use.by_optimizer for p in touched) and not self.ruined_now()

    def interruption(self, located: Fault | None) -> tuple[Interruption | None, Moment]:
        """What is known of the suspects without a replay, and the last real state before them.

        Gives no `Interruption` if only a replay could tell whether they did harm.
        """
        windows = [window for window, _ in self._suspect]
        first = windows[0].steps[0]
        moment = Moment(first.job, first.position, windows[0].snapshot(first, windows[0].start))
        if located is not None and located.moment.exact:
            moment = located.moment
        spoilt = {path: nan for window in windows for path, nan in window.spoilt.items()}
        harms = [h for window in windows for sign in window.signs.values() for h in sign[0].harms]
        ruined, nan = self._ruined(spoilt), any(spoilt.values()) or any(h.nan for h in harms)
        found = Interruption(moment.position.number, self.suspected[-1], tuple(ruined), nan)
        return found if ruined or nan else None, replace(moment, finite=False)

    def retreat(self) -> bool:
        """After the running step ran out of memory: keep snapshots on the host from now on.

        That step may have written some variables, so they are set as they were before it. Gives
        false, and does nothing, if no snapshot was taking the device's memory.
        """
        window, running = self._open, self._running
        if window is None or running is None or self._snapshots_on_host:
            return False
        if all(map(variables.is_on_host, window.start.values())):
            return False
        self._snapshots_on_host, self._running = True, None
        window.start = {path: variables.to_host(value) for path, value in window.start.items()}
        self.variables.write(window.start)
        for ran in itertools.chain(*window.groups):
            self.variables.write(ran.edits)
            Single(ran.job).run(with_increments=False)
        self.variables.write(running.edits)
        return True

    # The open window.

    def _hold(self, paths: Iterable[str]) -> State:
        state = self.variables.read(paths)
        if self._snapshots_on_host:
            return {path: variables.to_host(value) for path, value in state.items()}
        return state

    def _written(self) -> list[str]:
        return [path for path, variable in self.variables.items() if variable.use.written]

    def _adopt(self, first_values: State) -> None:
        """Take in variables that the call uses for the first time."""
        bad = non_finite(first_values)
        self._bad |= bad
        self.ledger.note_bad_at_first(bad)
        if self._open is not None:
            self._open.start |= first_values

    def _add(self, report: Report, raised: bool) -> _Open | None:
        """Put the execution that has run, if there is one, into the open window."""
        running, window = self._running, self._open
        if running is None or window is None:
            return window
        seconds = time.perf_counter() - running.began
        outcome = running.execution.outcome(raised)
        if not outcome.jobs:
            self.abandon()
            return window
        if outcome.jobs[-1].executable not in self._met:
            self._meet(outcome, report)
            seconds = 0.0  # They were spent on compiling.
        group = steps_of(outcome, running.position, running.edits, running.metrics_reset)
        if not window.groups or window.groups[-1][0].group != group[0].group:
            window.groups.append(group)
        if raised:
            window.signs[group[-1].position.number] = Sign(Symptom(raised=True), "raised")
        held = (*running.edits.values(), *(outcome.outputs or ()), *outcome.tapped.values())
        window.size += sum(job.size for job in outcome.jobs) + sum(map(size_of, held))
        window.seconds += seconds
        self.step_count = report.step_count = group[0].group.stop
        self.rows = group[-1].position.first_row + group[-1].job.rows
        self._running = None
        self.ledger.listen(self.step_count - 1)
        return window

    def _meet(self, outcome: Outcome, report: Report) -> None:
        """Take note of an executable that this call has not run before."""
        job = outcome.jobs[-1]
        new = self.variables.add(job.variables.values())
        met = {path: outcome.met.get(id(self.variables[path].handle)) for path in new}
        self._adopt(self._hold(new) | {path: v for path, v in met.items() if v is not None})
        report.executables.append(job.executable)
        if job.executable.is_compiled and outcome.outputs is not None and not outcome.tapped:
            report.gaps += _checks_left_out(job.executable)
        if job.executable.is_compiled:
            self._pace.copied_bytes = sum(
                map(size_of, self.variables.read(self._written()).values())
            )
            # Reading a result makes the host wait for an accelerator.
            on_host = all(map(variables.is_on_host, outcome.outputs or ()))
            self._reads_in_bulk = not (on_host or self._plan.reads_at_once)
            self._met.append(job.executable)

    def _read(self, window: _Open, report: Report, records: bool = True) -> None:
        """Read the results that have not been read yet."""
        for group in window.groups[len(window.readings) - 1 :]:
            reading = symptoms.read(group, window.readings[-1], self._dropped)
            sign, last = reading.sign, group[-1].position.number
            if reading.loss is not None:
                report.losses[last] = reading.loss
                if records and self._plan.finds_spikes and not sign:
                    leap = self._losses.add(reading.loss, group[0].job.rows * len(group))
                    if leap is not None:
                        window.spikes.append((group[-1].group, leap))
            may_count = len(group) == 1 and last not in self._plan.wanted
            if sign and may_count and self._plan.is_familiar(sign.signature):
                report.repeats.append(sign.signature)
            elif sign:
                window.signs[last] = sign
            harms_loss = sign and any(harm.role == "loss" for harm in sign.symptom.harms)
            self._bad_losses = self._bad_losses + 1 if harms_loss else 0
            if sign:
                self.ledger.note_harms(last, sign.symptom.harms)
            window.readings.append(reading)
            self._reading = reading
            if records and group is window.groups[0] and group[-1].reruns_exactly:
                report.moments += self._first_moment(self._window(window, {}), reading)

    def _check_is_due(self, window: _Open) -> bool:
        last = window.groups[-1][-1]
        is_wanted = self.step_count in self._plan.wanted
        if every := self._plan.every:  # The next execution gets a snapshot if it has such a step.
            is_wanted = is_wanted or -self.step_count % every < len(last.group)
        if window.signs or window.spikes or window.is_foreseen:
            return True
        if is_wanted or not last.reruns_exactly:
            return True
        idle = self.idle_steps + min(self._bad_losses, len(window.groups))
        if window.is_single or (idle >= IN_A_ROW_MOST and self._plan.counts_idle_steps):
            return True
        steps = range(window.groups[0][0].position.number, self.step_count)
        return self._pace.is_due(steps, last.job.executable.trains, window.size, window.seconds)

    def _check(self, open_window: _Open, report: Report) -> None:
        began = time.perf_counter()
        self._read(open_window, report)
        self._streams.advance(self._window(open_window, {}))
        window = self._close(open_window)
        if self._plan.counts_idle_steps:
            self._count_idle_steps(open_window)
        if not open_window.groups[0][-1].reruns_exactly:
            report.moments += self._first_moment(window, open_window.readings[1])
        self._open = None
        if not self._suspect:
            self._pace.check_seconds = time.perf_counter() - began
            if open_window.is_foreseen:
                self._pace.fails_from = None
        finite = not (window.signs or window.spoilt or self._bad)
        report.moments += locate.moments(window, self._plan.wanted, finite)
        if self._plan.every:
            report.to_measure += _multiples(window, self._plan.every)
        if not (window.signs or window.spoilt):
            report.checked, report.start = window.steps, window.start
            report.spikes = [Spike(window, *spike) for spike in open_window.spikes]
            self._spiked = (window, open_window) if report.spikes and self._plan.skips else None

    def _count_idle_steps(self, window: _Open) -> None:
        """A NaN loss can have sound gradients, so only unchanged weights show a fit to be idle."""
        if self._bad_losses < len(window.groups):  # The healthy steps explain any change.
            self.idle_steps = min(self._bad_losses, 1)
            return
        uses = {path: self.variables[path].use for path in self._written()}
        paths = [path for path, use in uses.items() if use.by_optimizer]
        paths = paths or [path for path, use in uses.items() if not use.by_metric]
        # An optimizer's scalars, the loss scale among them, change when it skips an update too.
        scale = self._plan.loss_scale()
        paths = [path for path in paths if id(self.variables[path].handle) not in scale]
        trained = (p for p in paths if uses[p].role == "weight" or window.start[p].shape.rank)
        now = self.variables.read(trained)
        learns = any(differ(value, window.start[path]) for path, value in now.items())
        self.idle_steps = 0 if learns else self.idle_steps + len(window.groups)

    def _close(self, open_window: _Open) -> Window:
        """Check the variables. If anything is wrong, the window is kept for `faults`."""
        bad = {} if open_window.is_cleared else self._non_finite()
        # A variable that was healed from outside, as by a restore, can be spoilt again.
        edited = {path for group in open_window.groups for path in group[0].edits}
        before = non_finite({path: open_window.start[path] for path in bad.keys() - edited})
        window = self._window(open_window, worsened(before, bad))
        is_suspect = window.signs or window.spoilt
        # Only then are untapped draws worth a search.
        if is_suspect or self._plan.wanted or self._plan.every or open_window.spikes:
            window = self._streams.with_draws(window)
        if is_suspect and not (self._suspect and self._suspect[-1][1] is open_window):
            self._suspect.append((window, open_window))
        self._bad = bad
        return window

    def _non_finite(self) -> dict[str, bool]:
        paths = (path for path in self._written() if not self.variables[path].use.by_metric)
        return non_finite(self.variables.read(paths))

    def _window(self, window: _Open, spoilt: dict[str, bool]) -> Window:
        steps, touched = list(itertools.chain(*window.groups)), self.ledger.touched
        return Window(self.variables, window.start, steps, window.signs, spoilt, touched)

    def _first_moment(self, window: Window, reading: Reading) -> list[Moment]:
        """The window's first step, if it is worth recording. Its variables are at hand."""
        ran = window.steps[0]
        number = ran.position.number
        if reading.sign and len(ran.group) == 1 and number and number not in self._plan.wanted:
            return []
        draws = ran.tapped or self._streams.positions(ran)
        snapshot = ran.job.snapshot(self.variables, window.start, draws)
        spoilt = any(nan or not self.variables[p].use.is_buffer for p, nan in self._bad.items())
        finite = not (spoilt or reading.sign or reading.stuck)
        return [Moment(ran.job, ran.position, snapshot, finite=finite)]


def _multiples(window: Window, every: int) -> list[Moment]:
    """The window's steps whose numbers are multiples of `every`."""
    first = window.steps[0]
    numbers = frozenset(r.position.number for r in window.steps if r.position.number % every == 0)
    later = locate.moments(window, numbers, finite=True)
    if first.position.number not in numbers:
        return later
    return [Moment(first.job, first.position, window.snapshot(first, window.start)), *later]


def _checks_left_out(executable: Executable) -> list[str]:
    """For a step that ran inside Keras's own compiled loop, which gives out nothing but results."""
    if set(getattr(executable, "needed_taps", ())).issubset(executable.draws):
        return []
    return [
        "Indices, argmaxes, sorts and casts to integers beside seeded tf.random ops are not "
        "checked at every step of Keras's compiled loop, so a bad one can pass unseen. "
        "Draw with keras.random."
    ]
