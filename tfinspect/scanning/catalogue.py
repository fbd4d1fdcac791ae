"""The ways in which the batches of a scan have failed, each with one replayed step."""

import itertools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from tfinspect import guard
from tfinspect.graph.variants import Tap
from tfinspect.monitor import explain, symptoms
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.repeats import birthplaces
from tfinspect.record import (
    Birth,
    Call,
    Check,
    Evidence,
    IndexFault,
    Step,
    Symptom,
    Trace,
    as_real,
)
from tfinspect.record.scan import BadSample, Scan, Tally
from tfinspect.samples import evidence
from tfinspect.samples.grid import Grid
from tfinspect.samples.lots import Lot, evidence_of
from tfinspect.samples.origins import SPREAD, Origin, Origins, Unknown
from tfinspect.scanning.trials import Trial, Trials, terms_of
from tfinspect.store.kept import Kept

Fault = TypeVar("Fault", Birth, IndexFault)
_ISOLATED = Check("sample", "with a healthy row in its place", cured=True, sound=True)


class Sighting(NamedTuple):
    """A failed trial, in which one row is at fault or else the batch as a whole."""

    trial: Trial
    number: int
    lot: Lot
    row: int | None = None
    grid: Grid | None = None
    """What was tried, before the lot's remaining maps."""


class Verdict(NamedTuple):
    """What a replay said of all trials that look alike."""

    birth: Hashable
    """Equal for trials that have the same fault."""
    is_error: bool
    """False if only an ignored layer's infinities came out."""
    arrives_in: str | None
    """The tensor of the batch that brought the value, if one did."""
    is_ruined: bool
    """Whether a NaN in the weights, or in statistics from `adapt()`, did harm too."""
    terms: Tap | None = None
    """The tensor in which the fault last stood before it reached a result."""


@dataclass
class _Entry:
    kept: Kept
    samples: dict[Hashable, BadSample] = field(default_factory=dict)
    batches: set[int] = field(default_factory=set)
    whole_batches: set[int] = field(default_factory=set)

    def count(self, number: int, sample: BadSample | None, origin: Origin | Unknown | None) -> None:
        self.batches.add(number)
        if sample is None:
            self.whole_batches.add(number)
            return
        if isinstance(origin, Origin):  # The batch's NaN is in no record.
            sample = replace(sample, value=origin.operand)
        self.samples[sample.sample, sample.source] = sample


class Catalogue:
    """Sorts the failed trials of a scan by their fault, and keeps each fault's samples.

    A replay is slow, so only the first of the trials that look alike gets one.
    """

    def __init__(self, recording: Recording, call: Call, trials: Trials) -> None:
        self._recording, self._call, self._trials = recording, call, trials
        self._shelf = recording.store.shelf
        self._verdicts: dict[Hashable, Verdict] = {}
        self._entries: dict[Hashable, _Entry] = {}
        self._latest: tuple[Trial, Kept] | None = None
        self._origins, self._orders = Origins(), itertools.count()

    @property
    def bad_count(self) -> int:
        return sum(len(entry.samples) for entry in self._entries.values())

    def tallies(self) -> tuple[Tally, ...]:
        return tuple(
            Tally(e.kept.step.order, (*e.samples.values(),), len(e.batches), len(e.whole_batches))
            for e in self._entries.values()
        )

    def keep_healthy(self, trial: Trial, number: int) -> None:
        self._shelf.add(self._kept(trial, None, number))

    def is_error(self, trial: Trial) -> bool:
        """Whether a trial failed. A masked NaN or an ignored infinity is no failure."""
        if (symptom := trial.outcome.symptom) is None:
            return False
        is_plain = not self._recording.options.ignore and not symptom.may_be_harmless
        return is_plain or self.verdict(trial, 0).is_error

    def is_ruined(self, trial: Trial) -> bool:
        """Whether a failed trial would fail on any batch, since the weights hold a NaN."""
        return self.verdict(trial, 0).is_ruined

    def is_harmed_by_batch(self, trial: Trial) -> bool:
        """Whether a NaN or an infinity with which the batch arrived did harm."""
        return self.verdict(trial, 0).arrives_in is not None

    def add(self, sighting: Sighting, sample: BadSample | None = None) -> Verdict:
        """Enter a failed trial under its fault, with the sample that is to blame if one is."""
        verdict = self.verdict(sighting.trial, sighting.number)
        key, origin = self._key(sighting, verdict)
        entry = self._entries.get(key)
        if entry is None or (sample and not entry.samples):  # A step with a sample tells more.
            kept = self._explained(sighting, origin)
            if entry is not None:
                self._shelf.remove(entry.kept)
            self._shelf.add(kept)
            entry = self._entries[key] = replace(entry, kept=kept) if entry else _Entry(kept)
        entry.count(sighting.number, sample, origin)
        return verdict

    def add_alike(self, sighting: Sighting, sample: BadSample, verdict: Verdict) -> bool:
        """Enter one of a trial's bad rows under a known fault. False if it has no entry yet."""
        key, origin = self._key(sighting, verdict)
        if (entry := self._entries.get(key)) is None or not entry.samples:
            return False
        entry.count(sighting.number, sample, origin)
        return True

    def _key(
        self, sighting: Sighting, verdict: Verdict
    ) -> tuple[Hashable, Origin | Unknown | None]:
        origin = guard.optional(partial(self._origin, sighting, verdict), None)
        return (verdict.birth, origin.place if isinstance(origin, Origin) else origin), origin

    def _origin(self, sighting: Sighting, verdict: Verdict) -> Origin | Unknown | None:
        trial, _, lot, row, grid = sighting
        if verdict.arrives_in is None or (lot.is_complete and not lot.feeds(row or 0)):
            return None
        tensor = explain.tensor_named(verdict.arrives_in, trial.job.batch().parts)
        if tensor is None or not tensor.ndim:
            return None
        holes = np.ravel(~np.isfinite(as_real(tensor)).reshape(len(tensor), -1).all(axis=1))
        # Maps on the whole batch may have moved the row.
        at = row if row is not None and holes[row : row + 1].any() else int(holes.argmax())
        own = at if row is None else row
        feeds = lot.feeds(own)
        if lot.maps and grid:
            feeds[-1] = feeds[-1]._replace(element=grid.data)
        origin = self._origins.of(feeds, lot.is_complete, tensor[at])
        return None if origin is SPREAD else origin

    def _explained(self, sighting: Sighting, origin: Origin | Unknown | None) -> Kept:
        trial, number, lot, row, _ = sighting
        kept = self._replayed(trial, number)
        self._latest = None
        trace = kept.trace
        assert trace is not None
        attach = partial(evidence.attach, trace, trial.job.batch().parts, lot.given(), 0)
        named = None if row is None else evidence_of([(lot, row)])
        kept.amend(_with_row(guard.optional(attach, trace), row, named), birthplaces(trace))
        explain.add_checks(kept, self._shelf)
        return guard.optional(partial(explain.with_origin, kept, origin, self._shelf), kept)

    def verdict(self, trial: Trial, number: int) -> Verdict:
        """What a replay says of a failed trial, or said of an earlier one that looked the same."""
        looks = self._looks(trial)
        if looks in self._verdicts:
            return self._verdicts[looks]
        kept = self._replayed(trial, number)
        trace = kept.trace
        assert trace is not None
        if trial.outcome.error is not None and not (trace.index_faults or trace.harms):
            raise trial.outcome.error  # Such as shapes that do not fit. `fit` would raise it too.
        first = explain.arrival(trace)
        arrival = None if first is None else trace.births[first]
        part = None if arrival is None else trace.dumps[arrival.dump].node_name
        # A missing value and an infinity in the same tensor are two faults, with two fixes.
        birth = birthplaces(trace) or looks, arrival and arrival.nan
        is_ruined = any(
            isinstance(f, Birth) and f.source == "variable" and f.nan for f in trace.faults
        )
        verdict = Verdict(birth, self._has_errors(kept), part, is_ruined)
        # A probe does not reach into loops, so there only a replay tells faults apart.
        firsts = (trace.births[n] for n in trace.harmful_births if not trace.births[n].parents)
        if not any(trace.dumps[birth.dump].node.loop for birth in firsts):
            terms = guard.optional(partial(terms_of, trial.job.executable, trace), None)
            self._verdicts[looks] = verdict = verdict._replace(terms=terms)
        return verdict

    def _looks(self, trial: Trial) -> Hashable:
        dirty = symptoms.input_kinds(trial.job)
        if trial.outcome.error is not None:
            message = trial.outcome.error.message
            return tuple(re.findall(r"\{\{node [^}]*", message)) or message, dirty
        sign = symptoms.sign_in(trial.job, trial.outcome.outputs, trial.outcome.tapped)
        return sign and sign.signature, trial.outcome.symptom, dirty, self._trials.probe(trial.job)

    def _has_errors(self, kept: Kept) -> bool:
        """Whether a step has an error under the ignored layers. The run is asked for a moment."""
        scan = self._call.scan
        self._shelf.add(kept)
        self._recording.update(self._call, scan=Scan(tallies=(Tally(kept.step.order),)))
        try:
            return bool(self._recording.run.known_errors)
        finally:
            self._recording.update(self._call, scan=scan)
            self._shelf.remove(kept)

    def _replayed(self, trial: Trial, number: int) -> Kept:
        if self._latest and self._latest[0] is trial and self._latest[1].step.number == number:
            return self._latest[1]
        kept = self._kept(trial, trial.outcome.symptom, number)
        kept.find_origin(self._shelf.room_for_values())
        self._latest = trial, kept
        return kept

    def _kept(self, trial: Trial, symptom: Symptom | None, number: int) -> Kept:
        store, order = self._recording.store, next(self._orders)
        step = Step(store, self._call, number, None, symptom, order=order, finite=symptom is None)
        snapshot, weights = self._trials.snapshot(trial), self._trials.variables.weakly()
        return Kept(step, trial.job.executable, snapshot, weights, exact=True)


def _with_row(trace: Trace, row: int | None, named: Evidence | None) -> Trace:
    """The trace with the row that the trials have isolated, and no counts over one batch."""

    def amended(fault: Fault) -> Fault:
        if row is None or named is None:
            return replace(fault, rows=None, evidence=None)
        seen = replace(fault.evidence or named, samples=named.samples, given=named.given)
        seen = replace(seen, labels=None, sources=named.sources, affected=None, total=None)
        return replace(
            fault, rows=(row,), evidence=seen, checks=(_ISOLATED,) if fault.trail else None
        )

    harmful = trace.harmful_births
    births = (amended(birth) if n in harmful else birth for n, birth in enumerate(trace.births))
    strays = (amended(fault) for fault in trace.index_faults)
    return replace(trace, births=tuple(births), index_faults=tuple(strays))
