"""Try every batch on the same weights, and find the samples that make one fail."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tfinspect.execute import batch
from tfinspect.learning.scanned import Survey
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Report
from tfinspect.record import Call
from tfinspect.record.scan import BadSample
from tfinspect.samples.grid import Column, Grid
from tfinspect.samples.lots import Lot
from tfinspect.samples.tables import Data, Table, table_of
from tfinspect.scanning import isolate
from tfinspect.scanning.catalogue import Catalogue, Sighting
from tfinspect.scanning.lookalikes import Lookalikes
from tfinspect.scanning.trials import Trial, Trials

_PATIENCE = 8
"""How many batches may fail before healthy rows are looked for inside them."""
_THOROUGH_SEARCHES = 4
_QUICK_TRIES = 3
_WAITING_BYTES_MOST = 256 << 20
_RUINED = (
    "The weights, or statistics from adapt(), hold NaN already, so every batch fails. Only samples "
    "that hold a NaN or an infinity themselves could be listed. Mend the weights, and scan again."
)
_NOW_AND_THEN = "Some batches failed only now and then, so their samples are not known."


class _Waiting(NamedTuple):
    number: int
    lot: Lot
    trial: Trial


class Scanner:
    """Finds the samples that make batches fail, and enters them in its `catalogue`.

    Give it each batch with `take`, and then call `finish`.
    """

    def __init__(self, recording: Recording, call: Call, trials: Trials) -> None:
        self._recording, self._call, self._trials = recording, call, trials
        self.catalogue = Catalogue(recording, call, trials)
        self._lookalikes = Lookalikes(trials)
        self._survey = Survey(recording.options.memory)
        self.batches = self.rows = 0
        self._healthy: Lot | None = None
        self._stand_ins: dict[bool, Grid] = {}
        """Healthy rows from inside bad batches: from before a pipeline's last maps, or after."""
        self._waiting: list[_Waiting] = []
        """Bad batches that came before any healthy row, against which theirs could be tried."""
        self._searches = self._waiting_bytes = 0
        self._met: set[object] = set()
        self._likely: Sequence[Column] = ()
        """The columns that were at fault in the latest sample."""

    def take(self, lot: Lot) -> None:
        trial = self._trials.run(lot.data)
        if trial.job.executable not in self._met:
            self._met.add(trial.job.executable)
            report = Report(self.batches, [trial.job.executable])
            self._recording.note(self._call, report, self._trials.variables)
        if not self.catalogue.is_error(trial):
            if self._healthy is None:
                self.catalogue.keep_healthy(trial, self.batches)
            self._healthy = lot
            self._survey.take(lot, trial.job, trial.loss)
        elif self._healthy is None and self.catalogue.is_ruined(trial):
            self._list_non_finite_rows(self.batches, lot, trial)
        else:
            self._waiting.append(_Waiting(self.batches, lot, trial))
            self._waiting_bytes += trial.job.size
            if self.batches >= _PATIENCE:
                self._search(lot)
        while self._waiting and (
            self._has_healthy_rows or self._waiting_bytes > _WAITING_BYTES_MOST
        ):
            self._look_into_next(may_invent=not self._has_healthy_rows)
        self.batches, self.rows = self.batches + 1, self.rows + lot.size - lot.fillers

    def finish(self) -> None:
        """Look into the bad batches that are still waiting."""
        for waiting in self._waiting[:_PATIENCE]:
            self._search(waiting.lot)
        while self._waiting:
            self._look_into_next()

    def warn(self, data: Data) -> None:
        """Look for markers and for huge losses among the batches that gave no error."""
        kept = self._recording.store.shelf.of(self._call)
        if step := next((each.step for each in kept if each.step.symptom is None), None):
            trials = self._trials
            concerns = self._survey.concerns(step, data, trials.variables, trials.state)
            self._recording.update(self._call, concerns=tuple(concerns))

    @property
    def _has_healthy_rows(self) -> bool:
        return self._healthy is not None or bool(self._stand_ins)

    def _search(self, given: Lot) -> None:
        """Look for healthy rows inside a bad batch, unless some are known."""
        if self._has_healthy_rows:
            return
        lot, _ = self._earliest(given)
        self._searches += 1
        tries = None if self._searches <= _THOROUGH_SEARCHES else _QUICK_TRIES
        bad, fails = Grid.of(lot.data, lot.size), partial(self._fails, lot)
        if (healthy := isolate.healthy_like(bad, None, fails, tries)) is not None:
            self._stand_ins[lot is given] = healthy

    def _look_into_next(self, may_invent: bool = False) -> None:
        number, lot, trial = self._waiting[0]
        if self._has_healthy_rows or may_invent:
            self._look_into(number, lot, trial, may_invent)
        else:
            self._count_whole(number, lot, self._trials.run(lot.data))
        self._waiting_bytes -= trial.job.size
        del self._waiting[0]

    def _list_non_finite_rows(self, number: int, lot: Lot, trial: Trial) -> None:
        """List the rows that hold a NaN or an infinity. On ruined weights none can be tried."""
        self._recording.note_gap(self._call, _RUINED)
        bad = Grid.of(lot.data, lot.size)
        rows = bad.dirty_rows if self.catalogue.is_harmed_by_batch(trial) else []
        for row in (row for row in rows if row < lot.size - lot.fillers):
            found = _describer(lot, bad)(row, bad.dirty_columns(row))
            self.catalogue.add(Sighting(trial, number, lot, row), found)
        if not rows:
            self.catalogue.add(Sighting(trial, number, lot))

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

    def _look_into(self, number: int, given: Lot, failed: Trial, may_invent: bool) -> None:
        """Find the rows and columns that make a batch fail, by trying them among healthy ones."""
        lot, sound = self._earliest(given)
        bad, fails = Grid.of(lot.data, lot.size), partial(self._fails, lot)
        described = _describer(lot, bad)
        known = Grid.of(sound.data, sound.size) if sound else self._stand_ins.get(lot is given)
        if lot.size == 1 and known and known.size == 1 and not known.fits(bad):
            # Other samples pass alone in their batches, and this one does not.
            found = described(0, bad.dirty_columns(0))
            self.catalogue.add(Sighting(self._run(lot, bad), number, lot, 0, bad), found)
            return
        if may_invent:
            healthy = isolate.invented(bad, fails)
        else:
            healthy = isolate.healthy_like(bad, known, fails, tries=None)
        if healthy and lot is given and self._add_lookalikes(number, lot, failed, bad, healthy):
            return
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
                sighting = Sighting(trial, number, lot, row, alone)
                verdict = self.catalogue.add(sighting, described(row, columns))
                if lot is given:
                    self._lookalikes.learn(alone, row, columns, verdict)
        if rest_fails:
            self._count_whole(number, lot, self._run(lot, rest))

    def _add_lookalikes(
        self, number: int, lot: Lot, failed: Trial, bad: Grid, healthy: Grid
    ) -> bool:
        """Enter a batch's bad rows without a trial for each, if all are of kinds already met."""
        matches = self._lookalikes.find(failed.job, bad, healthy, partial(self._fails, lot))
        described = _describer(lot, bad)
        return bool(matches) and all(
            self.catalogue.add_alike(
                Sighting(failed, number, lot, row, bad), described(row, columns), verdict
            )
            for row, verdict, columns in matches
            if row < lot.size - lot.fillers
        )

    def _count_whole(self, number: int, lot: Lot, trial: Trial) -> None:
        if self.catalogue.is_error(trial):
            self.catalogue.add(Sighting(trial, number, lot))
        else:
            self._recording.note_gap(self._call, _NOW_AND_THEN)


def _describer(lot: Lot, bad: Grid) -> Callable[[int, Sequence[Column]], BadSample]:
    """Gives a row's sample, with the names of its bad columns and the value in the first."""

    @cache
    def table(at: int) -> Table | None:
        is_keras_batch = not isinstance(lot.data, tuple) or len(lot.data) <= len(batch.KERAS_PARTS)
        parts = batch.keras_parts(lot.data) if is_keras_batch else {"x": lot.data}
        leaves = {id(leaf.value): leaf for leaf in batch.leaves(parts)}
        return table_of(leaves[id(bad.flat[at])], lot.given())

    def described(row: int, columns: Sequence[Column]) -> BadSample:
        name = lot.name(row)
        found = BadSample(name.sample, name.source)
        if not columns:
            return found
        names = (own.column_name(c.position) for c in columns if (own := table(c.leaf)))
        known = tuple(dict.fromkeys(each for each in names if each is not None))
        return replace(found, columns=known, value=bad.value(row, columns[0]))

    return described
