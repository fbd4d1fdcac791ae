"""A fault that repeats is counted, not recorded again, and must not slow the call down."""

import time
from collections import Counter
from collections.abc import Hashable

from tfinspect.record import Call, Symptom, Trace

_ALWAYS_REPLAYED = 8
_REPLAY_SHARE = 0.05
FAULTS_MOST = 32
"""How many different faulty steps a call records. Later ones count as repeats of the last."""


class Repeats:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._first_steps: dict[Hashable, int] = {}
        self._by_signature: dict[Hashable, int] = {}
        self._seen: Counter[Hashable] = Counter()
        self._began = time.perf_counter()
        self.seconds = 0.0
        """Spent on replays."""

    def counted_unseen(self, signature: Hashable) -> bool:
        """Count a step as a repeat on its symptom alone, if that is familiar and time is short."""
        self._seen[signature] += 1
        affordable = self.seconds < _REPLAY_SHARE * (time.perf_counter() - self._began)
        if signature not in self._by_signature or affordable:
            return False
        if self._seen[signature] <= _ALWAYS_REPLAYED and self.seconds < 10.0:
            return False
        self._count(self._by_signature[signature])
        return True

    def is_new(self, number: int, signature: Hashable, key: Hashable, ruins: bool) -> bool:
        """Whether a replayed step is worth recording. If not, it is counted."""
        if key not in self._first_steps and len(self._first_steps) >= FAULTS_MOST and not ruins:
            key = next(reversed(self._first_steps))
        first = self._by_signature[signature] = self._first_steps.setdefault(key, number)
        if first != number:
            self._count(first)
        return first == number

    def _count(self, first: int) -> None:
        self._call.repeats[first] = self._call.repeats.get(first, 0) + 1


def fault_key(signature: Hashable, symptom: Symptom, trace: Trace) -> Hashable:
    """Where all that did harm was born, whichever layers are ignored later, and what it ruined."""
    dumps = [trace.births[birth].dump for birth in trace.harmful_births]
    dumps += [fault.dump for fault in trace.index_faults]
    places = frozenset(trace.dumps[index].node.place for index in dumps)
    return places or signature, frozenset(harm.name for harm in symptom.harms if harm.ruins)
