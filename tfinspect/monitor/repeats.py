"""Count what repeats in place of keeping it: a fault that comes again, and a run's old calls."""

import time
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tfinspect.record import Call, Trace
from tfinspect.store.shelf import Shelf

FAULTS_MOST = 32
"""How many different faulty steps a call records. Later ones count as repeats of the last."""


class Judgement(NamedTuple):
    """What the record makes of a faulty step."""

    first: int
    """The number of the first step that failed in this way."""
    is_error: bool
    ruins: bool
    """Whether the weights are of no use after it."""
    caused_by_batch: bool = False
    """Whether the step's batch is to blame, and neither divergence nor bad weights."""


class Repeats:
    """The faults that one call has met, by where they were born and by how they showed."""

    def __init__(self, replays_at_least: int, time_fraction: float) -> None:
        """A step's looks are its symptom's signature and the variables that it ruined.

        That many steps with the same looks are replayed. More are while replays have taken less
        than that fraction of the call's time.
        """
        self._replays_at_least, self._time_fraction = replays_at_least, time_fraction
        self._by_birth: dict[Hashable, Judgement] = {}
        self._by_looks: dict[Hashable, Judgement] = {}
        self._replays: Counter[Hashable] = Counter()
        self._began, self._seconds = time.perf_counter(), 0.0

    def familiar(self, looks: Hashable) -> Judgement | None:
        """The judgement on an earlier step with the same looks, if another replay is too dear."""
        affordable = self._seconds < self._time_fraction * (time.perf_counter() - self._began)
        early = self._replays[looks] < self._replays_at_least and self._seconds < 10.0
        return None if affordable or early else self._by_looks.get(looks)

    def seen(self, looks: Hashable) -> Judgement:
        return self._by_looks[looks]

    def earlier(self, birth: Hashable, ruins: bool) -> Judgement | None:
        """The judgement on an earlier step whose fault was born in the same place."""
        if birth not in self._by_birth and len(self._by_birth) >= FAULTS_MOST and not ruins:
            birth = next(reversed(self._by_birth))
        return self._by_birth.get(birth)

    def note(self, looks: Hashable, birth: Hashable, judgement: Judgement) -> None:
        self._by_looks[looks] = judgement
        self._replays[looks] += 1
        if len(self._by_birth) < FAULTS_MOST or judgement.ruins:
            self._by_birth.setdefault(birth, judgement)

    def spend(self, seconds: float) -> None:
        self._seconds += seconds


def birthplaces(trace: Trace) -> frozenset[object]:
    """Where all that did harm was born, whichever layers are ignored later."""
    places = frozenset(trace.dumps[fault.dump].node.place for fault in trace.faults)
    # A NaN in a sample of weight 0 may be harmless where one in another sample is not.
    is_weightless = any(harm.times_zero for harm in trace.harms if not harm.ruins)
    return places | {"times zero"} if is_weightless else places


CALLS_WITH_HEALTHY_STEPS = 16
"""Apart from a run's first call, only so many of its latest keep their healthy steps and losses."""


def fold(old: Call, earlier: Sequence[Call], shelf: Shelf) -> bool:
    """Merge a call into an earlier one like it, unless it has a fault of its own.

    Gives whether nothing is left of it.
    """
    alike = [call for call in earlier if _kind_of(call) == _kind_of(old)]
    first = {kept.birth: kept.step for call in alike for kept in shelf.of(call) if kept.birth}
    own = shelf.of(old)
    if (
        old.spoilt_by
        or old.skipped
        or old.interrupted
        or any(kept.birth and kept.birth not in first for kept in own)
    ):
        return False
    for kept in own:
        shelf.remove(kept)
        if kept.birth:
            twin, count = first[kept.birth], 1 + old.repeats.get(kept.step.number, 0)
            twin.owner.repeats[twin.number] = twin.owner.repeats.get(twin.number, 0) + count
    if not alike or old.unwatched:
        return False
    alike[-1].folded_calls += 1 + old.folded_calls
    alike[-1].folded_steps += old.step_count + old.folded_steps
    return True


def _kind_of(call: Call) -> tuple[object, ...]:
    return call.kind, call.model, call.mode, call.validation, call.nested, call.gaps
