"""Try every batch on the same weights, and sort the samples that fail by how they fail."""

import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfinspect import guard
from tfinspect.execute import batch
from tfinspect.execute.trials import Trial, Trials
from tfinspect.monitor import symptoms
from tfinspect.monitor.monitor import Report
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.repeats import birthplaces
from tfinspect.record import Call, Evidence, Harm, Step, Symptom, Trace
from tfinspect.record.scan import BadSample, Scan, Tally
from tfinspect.samples import evidence, isolate
from tfinspect.samples.grid import Column, Grid
from tfinspect.samples.lots import Lot, Name
from tfinspect.samples.tables import table_of
from tfinspect.store.kept import Kept

_WAITING_MOST = 8


@dataclass
class _Kind:
    """One way of failing, with a replayed step that shows it."""

    kept: Kept
    is_error: bool
    """Not if only an ignored layer's infinities came out."""
    samples: dict[Hashable, BadSample] = field(default_factory=dict)
    batches: set[int] = field(default_factory=set)
    whole_batches: int = 0
    columns: Sequence[Column] = ()
    """Those that were at fault in its latest sample."""


class Scanner:
    """Replays one step for each way of failing. All else takes only runs at full speed."""

    def __init__(self, recording: Recording, call: Call, trials: Trials) -> None:
        self._recording, self._call, self._trials = recording, call, trials
        self._by_looks: dict[Hashable, _Kind] = {}
        self._by_birth: dict[Hashable, _Kind] = {}
        self._healthy: Lot | None = None
        self._waiting: list[tuple[int, Lot]] = []
        """Bad batches that came before any healthy one."""
        self._orders = itertools.count()
        self._met: set[object] = set()
        self.batches = self.rows = 0

    @property
    def bad_count(self) -> int:
        return sum(len(kind.samples) for kind in self._by_birth.values())

    def tallies(self) -> tuple[Tally, ...]:
        return tuple(
            Tally(k.kept.step.order, tuple(k.samples.values()), len(k.batches), k.whole_batches)
            for k in self._by_birth.values()
            if k.batches
        )

    def take(self, lot: Lot) -> None:
        trial = self._trials.run(lot.data)
        if trial.job.executable not in self._met:
            self._met.add(trial.job.executable)
            report = Report(self.batches, [trial.job.executable])
            self._recording.note(self._call, report, self._trials.variables)
        if self._harms(trial):
            self._waiting.append((self.batches, lot))
        else:
            if self._healthy is None:
                self._recording.store.shelf.add(self._kept(trial, None, self.batches))
            self._healthy = lot
        if self._healthy is not None or self.batches >= _WAITING_MOST:
            self.finish()
        self.batches, self.rows = self.batches + 1, self.rows + lot.size

    def finish(self) -> None:
        """Look into the bad batches that are still waiting."""
        while self._waiting:
            self._look_into(*self._waiting[0])
            del self._waiting[0]

    def _fails(self, grid: Grid) -> bool:
        return self._harms(self._trials.run(grid.data))

    def _harms(self, trial: Trial) -> bool:
        if self._symptom(trial) is None:
            return False
        return not self._recording.options.ignore or self._kind_of(trial).is_error

    def _symptom(self, trial: Trial) -> Symptom | None:
        if trial.error is not None:
            return Symptom(raised=True)
        sign = symptoms.sign_in(trial.job, trial.outputs, trial.tapped)
        if not (sign or trial.ruined):
            return None
        symptom = sign.symptom if sign else Symptom()
        uses = {path: self._trials.variables[path].use for path in trial.ruined}
        ruins = (
            Harm(u.role, path, trial.ruined[path], None, u.is_buffer) for path, u in uses.items()
        )
        return replace(symptom, harms=(*symptom.harms, *ruins))

    def _look_into(self, number: int, lot: Lot) -> None:
        bad = Grid.of(lot.data, lot.size)
        known = self._healthy and Grid.of(self._healthy.data, self._healthy.size)
        healthy = isolate.healthy_like(bad, known, self._fails)
        if healthy is None:
            self._count_whole(number, lot, bad)
            return
        rows = isolate.bad_rows(bad, healthy, self._fails)
        rest = bad.with_rows(healthy, rows)
        rest_fails = not rows or self._fails(rest)
        for row in rows:
            # The real batch shows the fault best, unless it has another fault besides.
            trial = self._trials.run((healthy if rest_fails else rest).with_rows(bad, [row]).data)
            if self._symptom(trial) is None:
                continue  # It fails only now and then, as a random draw can make it.
            kind = self._kind_of(trial)
            columns = isolate.bad_columns(bad, row, healthy, self._fails, kind.columns)
            kind.columns = columns or kind.columns
            self._count_sample(kind, trial, number, lot, row, _cells(lot, bad, row, columns))
        if rest_fails:
            self._count_whole(number, lot, rest)

    def _count_sample(
        self, kind: _Kind, trial: Trial, number: int, lot: Lot, row: int, cells: BadSample
    ) -> None:
        name = lot.name(row)
        if not kind.samples:
            self._record(kind, trial, number, lot, row)
        kind.samples[name] = replace(cells, sample=name.sample, source=name.source)
        kind.batches.add(number)

    def _count_whole(self, number: int, lot: Lot, grid: Grid) -> None:
        trial = self._trials.run(grid.data)
        if self._symptom(trial) is None:
            self._recording.note_gap(
                self._call, "Some batches failed only now and then, so their samples are not known."
            )
            return
        kind = self._kind_of(trial)
        if not kind.batches:
            self._record(kind, trial, number, lot, None)
        kind.batches.add(number)
        kind.whole_batches += 1

    def _kind_of(self, trial: Trial) -> _Kind:
        symptom = self._symptom(trial)
        looks = self._looks(trial), symptom
        if looks in self._by_looks:
            return self._by_looks[looks]
        kept = self._kept(trial, symptom, self.batches)
        trace = kept.find_origin(self._recording.store.shelf.room_for_values())
        if trial.error is not None and not trace.index_faults:
            raise trial.error  # Such as shapes that do not fit. `fit` would raise it too.
        birth = birthplaces(trace) or looks
        if birth not in self._by_birth:
            self._by_birth[birth] = _Kind(kept, self._is_error(kept))
        # A probe does not reach into loops, so there only a replay tells faults apart.
        if not any(trace.dumps[trace.births[b].dump].node.loop for b in _first_births(trace)):
            self._by_looks[looks] = self._by_birth[birth]
        return self._by_birth[birth]

    def _looks(self, trial: Trial) -> Hashable:
        if trial.error is not None:
            return tuple(re.findall(r"\{\{node [^}]*", trial.error.message)) or trial.error.message
        sign = symptoms.sign_in(trial.job, trial.outputs, trial.tapped)
        dirty = symptoms.dirty_inputs(trial.job)
        return sign and sign.signature, dirty, self._trials.probe(trial.job)

    def _is_error(self, kept: Kept) -> bool:
        """Asks the run, by entering the step as its only fault for a moment."""
        if not self._recording.options.ignore:
            return True
        shelf, scan = self._recording.store.shelf, self._call.scan
        shelf.add(kept)
        self._recording.update(self._call, scan=Scan(tallies=(Tally(kept.step.order),)))
        try:
            return bool(self._recording.run.known_errors)
        finally:
            self._recording.update(self._call, scan=scan)
            shelf.remove(kept)

    def _kept(self, trial: Trial, symptom: Symptom | None, number: int) -> Kept:
        store, order = self._recording.store, next(self._orders)
        step = Step(store, self._call, number, None, symptom, order=order, finite=symptom is None)
        snapshot, weights = self._trials.snapshot(trial), self._trials.variables.weakly()
        return Kept(step, trial.job.executable, snapshot, weights, exact=True)

    def _record(self, kind: _Kind, trial: Trial, number: int, lot: Lot, row: int | None) -> None:
        """Keep the step that shows this kind of fault, with the sample in it if there is one."""
        shelf = self._recording.store.shelf
        shelf.remove(kind.kept)
        if (
            kind.kept.step.number != number
            or kind.kept.snapshot.batch is not trial.job.batch().data
        ):
            kind.kept = self._kept(trial, self._symptom(trial), number)
            kind.kept.find_origin(shelf.room_for_values())
        trace = kind.kept.trace
        assert trace is not None
        attach = partial(evidence.attach, trace, trial.job.batch().parts, lot.given(), 0)
        name = Name(None) if row is None else lot.name(row)
        kind.kept.amend(_named(guard.optional(attach, trace), row, name), birthplaces(trace))
        shelf.add(kind.kept)


def _first_births(trace: Trace) -> list[int]:
    return [birth for birth in trace.harmful_births if not trace.births[birth].parents]


def _cells(lot: Lot, bad: Grid, row: int, columns: Sequence[Column]) -> BadSample:
    """The names of a row's bad columns, and the value in the first."""
    if not columns:
        return BadSample()
    flat, data = bad.flat, lot.given()
    leaves = {id(leaf.value): leaf for leaf in batch.leaves(batch.keras_parts(lot.data))}
    tables = {n: table_of(leaves[id(flat[n])], data) for n in {column.leaf for column in columns}}
    names = (table.column_name(c.position) for c in columns if (table := tables[c.leaf]))
    known = tuple(dict.fromkeys(name for name in names if name is not None))
    return BadSample(columns=known, value=bad.value(row, columns[0]))


def _named(trace: Trace, row: int | None, name: Name) -> Trace:
    """The trials have shown which row it is. The counts in the evidence are of one batch only."""

    def amended(fault: Any) -> Any:
        if row is None:
            return replace(fault, rows=None, evidence=None)
        samples = None if name.sample is None else (name.sample,)
        evidence = replace(fault.evidence or Evidence(), samples=samples, affected=None, total=None)
        return replace(fault, rows=(row,), evidence=evidence)

    harmful = trace.harmful_births
    births = (amended(birth) if n in harmful else birth for n, birth in enumerate(trace.births))
    strays = map(amended, trace.index_faults)
    return replace(trace, births=tuple(births), index_faults=tuple(strays))
