"""Watch the steps of one call: snapshot now and then, and look closely only at a symptom."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect.record import Call, Symptom
from tfinspect.replay import patterns
from tfinspect.run import Run
from tfinspect.watch import locate, variables
from tfinspect.watch.batch import size_of, tensors_in
from tfinspect.watch.casebook import Casebook
from tfinspect.watch.guard import Guard, progress
from tfinspect.watch.job import Binding, Job
from tfinspect.watch.locate import Window
from tfinspect.watch.options import Options
from tfinspect.watch.plan import Plan
from tfinspect.watch.store import Store
from tfinspect.watch.streams import Stream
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
        self.steps_before = 0
        """The most steps that the model can have run before this call."""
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
        self._streams: dict[Plan | None, Stream] = {}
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
        window = self._window
        assert window is not None
        for tick in ticks:
            job = tick.job
            met = job.met()
            if job.binding not in self._bindings:
                self._bind(job)
                seconds = 0.0  # It was spent on compiling.
            if met:
                used = job.binding.variables
                self._adopt(
                    {k: used[k] for k in met if k in used}, {k: met[k] for k in met if k in used}
                )
            window.size += job.size + (_size(tick.edits) if tick.edits else 0)
            if tick is window.ticks[0]:
                self._keep(tick, window.start)
            if not self._waits:
                self._examine(tick)
        window.seconds += seconds
        plan = ticks[-1].job.plan
        untapped = plan is not None and bool(plan.draws) and not ticks[-1].job.tapped
        if plan is not None and untapped:
            if plan not in self._streams:
                self._streams[plan] = Stream(plan, ticks, window.start, self.steps_before)
            for tick in ticks:
                self._streams[plan].advance(tick)
        if (
            self._suspects
            or plan is None
            or not plan.exact
            or untapped
            # Many faults come early, and a short call should have a snapshot near its end.
            or len(window.ticks) >= min(window.ticks[0].number // 2, _STEPS_MOST)
            or window.size > self._options.memory // 4
            or window.seconds * _SNAPSHOT_SHARE > self._snapshot_seconds + self._copy_seconds
            or self.call.step_count in self._options.steps
        ):
            self._settle()

    def _bind(self, job: Job) -> None:
        binding, call = job.binding, self.call
        self._bindings = [*self._bindings[-63:], binding]
        for key, variable in binding.variables.items():
            if key in self.variables:
                written = variable.written or self.variables[key].written
                self.variables[key] = replace(variable, written=written)
        self._totals |= binding.totals
        changing = (key for key, variable in self.variables.items() if variable.written)
        copied = _size(variables.read(self.variables, changing))
        self._copy_seconds = copied / _COPY_BYTES_PER_SECOND
        # Reading a result makes the host wait for an accelerator, so there they are read in bulk.
        self._waits = not all(map(variables.is_on_host, job.outputs or ()))
        layers = binding.program.layers.items()
        call.layer_ids = call.layer_ids | {path: layer.id for path, layer in layers}
        call.layers = call.layers | {path: layer.class_name for path, layer in layers}
        if any(place.xla for place in binding.program.places) and call.mode == "graph":
            call.mode = "xla"
        places = {pattern.node.place for pattern in call.patterns}
        for pattern in patterns.unstable_patterns(binding.program):
            if pattern.node.place not in places:
                places.add(pattern.node.place)
                call.patterns.append(pattern)

    def _keep(self, tick: Tick, before: State) -> None:
        kept = self.casebook.kept(tick, None, before)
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
        tick = ticks[-1]
        if traced is not None:
            self._window.ticks.remove(tick)
            self.call.step_count -= 1
            if not explain or (job := self.guard.optional(traced)) is None:
                return
            tick = self._begin(job)
        if tick.job.binding not in self._bindings:
            self._bind(tick.job)
        if explain:
            for each in ticks if traced is None else [tick]:
                each.examined, each.symptom = True, Symptom(raised=True)
                self._suspects.append(each)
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
        for tick, before in locate.states_before(window, asked):
            self._keep(tick, before)
        if not (suspects or spoilt):
            return
        with progress("tfinspect is replaying the step that went wrong"):
            for tick in window.ticks:
                if tick.job.plan in self._streams:
                    self.guard.optional(partial(self._streams[tick.job.plan].recover, tick))
            for tick, symptom, before in locate.faults(window, suspects, spoilt, self.variables):
                self.casebook.enter(tick, symptom, before)
                if self.casebook.ruined and self.stops_on_ruin:
                    break
        self.casebook.repeats.seconds += time.perf_counter() - began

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
