"""Watch the steps of one call: snapshot now and then, and look closely only at a symptom."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfinspect import progress
from tfinspect.record import Call, Symptom
from tfinspect.run import Run
from tfinspect.watch import locate, variables
from tfinspect.watch.batch import size_of, tensors_in
from tfinspect.watch.binding import Binding
from tfinspect.watch.casebook import Casebook
from tfinspect.watch.guard import Guard
from tfinspect.watch.job import Job
from tfinspect.watch.locate import Window
from tfinspect.watch.options import Options
from tfinspect.watch.store import Store
from tfinspect.watch.streams import Streams
from tfinspect.watch.symptoms import Reader, Tick
from tfinspect.watch.variables import Edits, State, Variable

_STEPS_MOST = 256
_SNAPSHOT_SHARE = 0.005
"""Of the steps' own time, how much snapshots may take."""
_COPY_BYTES_PER_SECOND = 2e9


class Monitor:
    def __init__(self, run: Run, store: Store, call: Call, options: Options) -> None:
        self.call, self.guard = call, Guard(call)
        self.epoch: int | None = None
        self.first_row = 0
        self.from_dataset = False
        self.streams = Streams()
        self.stops_on_ruin = False
        self.busy = False
        self.variables: dict[int, Variable] = {}
        self.casebook = Casebook(run, store, call, self.variables)
        self._store, self._options = store, options
        self._reader = Reader(call)
        self._edits = Edits(self.variables)
        self._window: Window | None = None
        self._suspects: list[Tick] = []
        self._bindings: list[Binding] = []
        self._last_known: Mapping[int, Variable] | None = None
        self._totals: set[int] = set()
        self._bad: set[int] = set()
        self._edited: set[int] = set()
        self._snapshot_seconds = self._copy_seconds = 0.0
        self._waits = False

    def run(
        self,
        jobs: Sequence[Job],
        together: Callable[[], Any] | None = None,
        traced: Callable[[], Job | None] | None = None,
    ) -> Any:
        """Run one step, or several in one execution. Only the user's own exceptions come out.

        `traced` gives a compiled stand-in for an eager step, in case that raises.
        """
        ticks: list[Tick] = []
        self.busy = self._edits.muted = True
        try:
            with self.guard:
                ticks = [self._begin(job) for job in jobs]
                if together is None:
                    jobs[0].prepare(bool(self._reader.stuck))
            began = time.perf_counter()
            try:
                result = together() if together else jobs[0].execute()
            except BaseException as error:
                with self.guard:
                    self._abandon(ticks, isinstance(error, tf.errors.InvalidArgumentError), traced)
                raise
            if not self.guard.failed:
                with self.guard:
                    if together:
                        jobs[-1].outputs = tensors_in(result)
                        for tick in ticks:
                            tick.group = ticks
                    self._end(ticks, time.perf_counter() - began)
            return result
        finally:
            self.busy = False
            self._edits.muted = self.guard.failed

    def skip(self, rows: int, steps: int = 1) -> None:
        """Count a step that sets up its own variables, and so has no state to be replayed from."""
        self.call.step_count += steps
        self.first_row += rows

    def _begin(self, job: Job) -> Tick:
        known = job.variables_before()
        if known is not self._last_known:
            self._last_known = known
            new = {key: variable for key, variable in known.items() if key not in self.variables}
            self._adopt(new, variables.read(new))
        edits, reset = None, self.call.step_count == 0
        if written := self._edits.written:
            self._edits.written = set()
            edits = variables.read(self.variables, written)
            reset = reset or not self._totals.isdisjoint(written)
            self._edited |= written
            if healed := written & self._bad:
                self._bad -= healed - variables.non_finite({k: edits[k] for k in healed}).keys()
        if self._window is None:
            began = time.perf_counter()
            self._window, edits = Window(variables.read(self.variables)), None
            self._snapshot_seconds += time.perf_counter() - began
        order = next(self._store.orders)
        tick = Tick(job, self.call.step_count, order, self.epoch, self.first_row, edits, reset)
        self._window.ticks.append(tick)
        self.call.step_count += 1
        self.first_row += job.rows
        return tick

    def _adopt(self, new: Mapping[int, Variable], values: State) -> None:
        self.variables.update(new)
        self._bad.update(variables.non_finite(values))
        if self._window is not None:
            self._window.start.update(values)

    def _end(self, ticks: list[Tick], seconds: float) -> None:
        window, job = self._window, ticks[-1].job
        assert window is not None
        met = job.met()
        if self._bind(ticks):
            seconds = 0.0  # They were spent on compiling.
        if met:
            new = {key: v for key, v in job.binding.variables.items() if key in met}
            self._adopt(new, {key: met[key] for key in new})
        window.seconds += seconds
        window.size += sum(t.job.size + (_size(t.edits) if t.edits else 0) for t in ticks)
        untapped = self.streams.advance(ticks, window.start)
        if ticks[0] is window.ticks[0]:
            self._keep(ticks[0], window.start)
        for tick in () if self._waits else ticks:
            self._examine(tick)
        repeatable = job.plan is not None and job.plan.exact and not untapped
        if self._suspects or not repeatable or self._snapshot_is_due(window):
            self._settle()

    def _snapshot_is_due(self, window: Window) -> bool:
        # Many faults come early, and a short fit should have a snapshot near its end. Where
        # steps change nothing, as in `predict`, an old snapshot is as good as a new one.
        first = window.ticks[0]
        gap = first.number // 2 if first.job.binding.changes_state else first.number * 4
        return (
            len(window.ticks) >= min(gap, _STEPS_MOST)
            or window.size > self._options.memory // 4
            or window.seconds * _SNAPSHOT_SHARE > self._snapshot_seconds + self._copy_seconds
            or self.call.step_count in self._options.steps
        )

    def _bind(self, ticks: list[Tick]) -> bool:
        """Take note of the traces that this call has not run before, if there are any."""
        new = [t.job.binding for t in ticks if t.job.binding not in self._bindings]
        if not new:
            return False
        for binding in dict.fromkeys(new):
            self._bindings = [*self._bindings[-63:], binding]
            binding.describe(self.call)
            for key, variable in binding.variables.items():
                if key in self.variables:
                    written = variable.written or self.variables[key].written
                    self.variables[key] = replace(variable, written=written)
            self._totals |= binding.totals
        changing = (key for key, variable in self.variables.items() if variable.written)
        copied = _size(variables.read(self.variables, changing))
        self._copy_seconds = copied / _COPY_BYTES_PER_SECOND
        # Reading a result makes the host wait for an accelerator, so there they are read in bulk.
        self._waits = not all(map(variables.is_on_host, ticks[-1].job.outputs or ()))
        return True

    def _keep(self, tick: Tick, before: State) -> None:
        if self._options.steps:  # Healthy steps are wanted, so they are worth a search.
            self.streams.recover([tick])
        kept = self.casebook.kept(tick, None, before)
        if position := self.streams.position(tick):
            kept.draw_from(position)
        if tick.number == 0 or tick.number in self._options.steps:
            self._store.add(kept)
        else:
            self._store.add_latest(kept)

    def _examine(self, tick: Tick) -> None:
        self._reader.examine(tick)
        if tick.symptom is not None and not self.casebook.repeats.counted_unseen(tick.signature):
            self._suspects.append(tick)

    def _abandon(
        self, ticks: list[Tick], explain: bool, traced: Callable[[], Job | None] | None
    ) -> None:
        """The step raised, or was interrupted."""
        if not ticks or self._window is None:
            return
        if ticks[0].job.plan is None:  # The log of an eager step breaks off where it raised.
            self._window.ticks.remove(ticks[0])
            self.call.step_count -= 1
            if not (explain and traced and (job := self.guard.optional(traced))):
                return
            ticks = [self._begin(job)]
        self._bind(ticks)
        if explain:
            for tick in ticks:
                tick.examined, tick.symptom = True, Symptom(raised=True)
            self._suspects += ticks
            self._settle()

    def settle(self) -> None:
        """Check everything that ran since the last snapshot."""
        if self.busy or self.guard.failed:
            return
        self.busy = self._edits.muted = True
        try:
            with self.guard:
                self._settle()
        finally:
            self.busy = False
            self._edits.muted = self.guard.failed

    def _settle(self) -> None:
        window, self._window = self._window, None
        if window is None or not window.ticks:
            return
        began = time.perf_counter()
        for tick in window.ticks:
            if not tick.examined:
                self._examine(tick)
        suspects, self._suspects = self._suspects, []
        exposed = [
            key
            for key, variable in self.variables.items()
            if (variable.written or key in self._edited) and key not in self._totals
        ]
        self._edited = set()
        bad = variables.non_finite(variables.read(self.variables, exposed))
        # What was written from outside after the last step is no doing of that step.
        excused = self._bad | self._edits.written
        spoilt = {key: nan for key, nan in bad.items() if key not in excused}
        self._bad = self._bad.difference(exposed) | bad.keys()
        self._snapshot_seconds = time.perf_counter() - began
        asked = [tick for tick in window.ticks[1:] if tick.number in self._options.steps]
        self.streams.recover(window.ticks if asked else ())
        for tick, before in locate.states_before(window, asked):
            self._keep(tick, before)
        if suspects or spoilt:
            self._investigate(window, suspects, spoilt)
            self.casebook.repeats.seconds += time.perf_counter() - began

    def _investigate(self, window: Window, suspects: list[Tick], spoilt: dict[int, bool]) -> None:
        try:
            with progress.shown("replaying the step that went wrong"):
                self.streams.recover(window.ticks)
                for fault in locate.faults(window, suspects, spoilt, self.variables):
                    self.casebook.enter(*fault)
                    if self.casebook.ruined and self.stops_on_ruin:
                        break
        except KeyboardInterrupt:
            first, last = window.ticks[0].number, window.ticks[-1].number
            steps = f"step {last}" if first == last else f"steps {first} to {last}"
            self.call.unwatched = f"Something went wrong in {steps}; its replay was interrupted."
            raise

    def restored(self, keys: set[int]) -> None:
        self._edits.written |= keys & self.variables.keys()

    def stop_listening(self) -> None:
        self._edits.retire()

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._edits.close()
            self._store.end(self.call)


def _size(state: State) -> int:
    return sum(map(size_of, state.values()))
