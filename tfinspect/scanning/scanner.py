"""Try every batch on the same weights, and find the samples that make one fail."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tfinspect.execute import batch
from tfinspect.experiment.trials import Trial, Trials
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Report
from tfinspect.record import Call
from tfinspect.record.scan import BadSample
from tfinspect.samples.grid import Column, Grid
from tfinspect.samples.lots import Lot, Name
from tfinspect.samples.tables import table_of
from tfinspect.scanning import isolate
from tfinspect.scanning.catalogue import Catalogue, Sighting

_WAITING_MOST = 8
_HOPELESS_MOST = 4
_QUICK_TRIES = 1
_NOW_AND_THEN = "Some batches failed only now and then, so their samples are not known."


class Scanner:
    """Give it each lot, then call `finish`. What it finds goes into `catalogue`."""

    def __init__(self, recording: Recording, call: Call, trials: Trials) -> None:
        self._recording, self._call, self._trials = recording, call, trials
        self.catalogue = Catalogue(recording, call, trials)
        self.batches = self.rows = 0
        self._healthy: Lot | None = None
        self._waiting: list[tuple[int, Lot]] = []
        """Bad batches that came before any healthy one."""
        self._hopeless = 0
        """In how many batches in a row no healthy row was found."""
        self._met: set[object] = set()
        self._likely: Sequence[Column] = ()
        """The columns that were at fault in the latest sample."""

    def take(self, lot: Lot) -> None:
        trial = self._trials.run(lot.data)
        if trial.job.executable not in self._met:
            self._met.add(trial.job.executable)
            report = Report(self.batches, [trial.job.executable])
            self._recording.note(self._call, report, self._trials.variables)
        if self.catalogue.is_error(trial):
            self._waiting.append((self.batches, lot))
        else:
            if self._healthy is None:
                self.catalogue.keep_healthy(trial, self.batches)
            self._healthy = lot
        if self._healthy is not None or self.batches >= _WAITING_MOST:
            self.finish()
        self.batches, self.rows = self.batches + 1, self.rows + lot.size - lot.fillers

    def finish(self) -> None:
        """Look into the bad batches that are still waiting."""
        while self._waiting:
            self._look_into(*self._waiting[0])
            del self._waiting[0]

    def _run(self, lot: Lot, grid: Grid) -> Trial:
        return self._trials.run(lot.maps.apply(grid.data) if lot.maps else grid.data)

    def _fails(self, lot: Lot, grid: Grid) -> bool:
        return self.catalogue.is_error(self._run(lot, grid))

    def _earliest(self, lot: Lot) -> tuple[Lot, Lot | None]:
        """The bad batch and a healthy one, from before any maps that can spread or move a fault."""
        if lot.before_maps is not None:
            raw = lot.before_maps()
            # A fault that takes a certain draw is not seen again if the maps run again.
            if raw.size and all(self._fails(raw, Grid.of(raw.data, raw.size)) for _ in range(2)):
                healthy = self._healthy and self._healthy.before_maps
                return raw, healthy() if healthy else None
        return lot, self._healthy

    def _look_into(self, number: int, given: Lot) -> None:
        lot, known = self._earliest(given)
        bad, fails = Grid.of(lot.data, lot.size), partial(self._fails, lot)
        # Where no row has ever been healthy, as with ruined weights, a long search is in vain.
        tries = _QUICK_TRIES if self._hopeless >= _HOPELESS_MOST else None
        healthy = isolate.healthy_like(bad, known and Grid.of(known.data, known.size), fails, tries)
        self._hopeless = 0 if healthy or known else self._hopeless + 1
        rows = isolate.bad_rows(bad, healthy, fails) if healthy else []
        if healthy is None or not rows:
            self._count_whole(number, given, self._trials.run(given.data))
            return
        rest = bad.with_rows(healthy, rows)
        rest_fails = fails(rest)
        # The real batch shows a fault best, unless it has another fault besides.
        backdrop = healthy if rest_fails else rest
        for row in [row for row in rows if row < lot.size - lot.fillers]:
            alone = backdrop.with_rows(bad, [row])
            trial = self._run(lot, alone)
            if not self.catalogue.is_error(trial):
                self._recording.note_gap(self._call, _NOW_AND_THEN)
            else:
                columns = isolate.bad_columns(bad, row, healthy, fails, self._likely)
                self._likely = columns or self._likely
                found = _described(lot, bad, row, columns, lot.name(row))
                self.catalogue.add(Sighting(trial, number, lot, row, alone), found)
        if rest_fails:
            self._count_whole(number, lot, self._run(lot, rest))

    def _count_whole(self, number: int, lot: Lot, trial: Trial) -> None:
        if self.catalogue.is_error(trial):
            self.catalogue.add(Sighting(trial, number, lot))
        else:
            self._recording.note_gap(self._call, _NOW_AND_THEN)


def _described(lot: Lot, bad: Grid, row: int, columns: Sequence[Column], name: Name) -> BadSample:
    """With the names of the row's bad columns, and the value in the first."""
    found = BadSample(name.sample, name.source)
    if not columns:
        return found
    is_keras_batch = not isinstance(lot.data, tuple) or len(lot.data) <= len(batch.KERAS_PARTS)
    parts = batch.keras_parts(lot.data) if is_keras_batch else {"x": lot.data}
    flat, leaves = bad.flat, {id(leaf.value): leaf for leaf in batch.leaves(parts)}
    tables = {at: table_of(leaves[id(flat[at])], lot.given()) for at in {c.leaf for c in columns}}
    names = (table.column_name(c.position) for c in columns if (table := tables[c.leaf]))
    known = tuple(dict.fromkeys(name for name in names if name is not None))
    return replace(found, columns=known, value=bad.value(row, columns[0]))
