"""A fault that repeats is counted, not recorded again, and must not slow the call down."""

import time
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from tfinspect.record import Trace

FAULTS_MOST = 32
"""How many different faulty steps a call records. Later ones count as repeats of the last."""


class Judgement(NamedTuple):
    """What the record makes of a faulty step."""

    first: int
    """The number of the first step that failed in this way."""
    is_error: bool
    ruins: bool
    """Whether the weights are of no use after it."""
    is_batchs: bool = False
    """Whether the step's batch is to blame, and neither divergence nor bad weights."""


class Repeats:
    """The faults that one call has met, by where they were born and by how they showed."""

    def __init__(self, replays_at_least: int, share: float) -> None:
        """That many steps with the same looks are replayed, and more within a share of the time."""
        self._replays_at_least, self._share = replays_at_least, share
        self._by_birth: dict[Hashable, Judgement] = {}
        self._by_looks: dict[Hashable, Judgement] = {}
        self._replays: Counter[Hashable] = Counter()
        self._began, self._seconds = time.perf_counter(), 0.0

    def familiar(self, looks: Hashable) -> Judgement | None:
        """That of an earlier step with the same looks, if time is too short for another replay."""
        affordable = self._seconds < self._share * (time.perf_counter() - self._began)
        early = self._replays[looks] < self._replays_at_least and self._seconds < 10.0
        return None if affordable or early else self._by_looks.get(looks)

    def seen(self, looks: Hashable) -> Judgement:
        return self._by_looks[looks]

    def earlier(self, birth: Hashable, ruins: bool) -> Judgement | None:
        """That of an earlier step which this replayed one repeats."""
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
