"""Which recorded steps are kept, and which of them must leave memory."""

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator

from tfinspect import guard
from tfinspect.record import Call, Step
from tfinspect.store.kept import Kept

_SPARES = 8
_DISK_MOST = 4 << 30
_SMALL = 1 << 16


class Shelf:
    """The kept steps of one run, within its `memory`. Any thread may use it."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self.set_aside = 0
        """The bytes of `memory` that the layers' statistics take."""
        self._recorded: dict[Step, Kept] = {}
        self._latest: dict[Call, Kept] = {}
        """Each call's newest snapshot, which is recorded only until its next one."""
        self._spares: dict[Call, list[Kept]] = defaultdict(list)
        """Earlier snapshots of a running fit, in case that it turns out to have diverged."""
        self._examined: dict[Step, Kept] = {}
        self._lock = threading.RLock()

    def get(self, step: Step) -> Kept | None:
        return self._examined.get(step) or self._recorded.get(step)

    @contextlib.contextmanager
    def examining(self, kept: Kept) -> Iterator[None]:
        """Let a step's dumps find each other before it is recorded. It is not listed meanwhile."""
        self._examined[kept.step] = kept
        try:
            yield
        finally:
            del self._examined[kept.step]

    def all(self) -> list[Kept]:
        """The recorded steps, in order of time."""
        with self._lock:
            return sorted(self._recorded.values(), key=lambda kept: kept.step.order)

    def of(self, call: Call) -> list[Kept]:
        return [kept for kept in self.all() if kept.step.owner is call]

    def add(self, kept: Kept) -> list[Step]:
        """Record a step for good, in place of its earlier record. Gives those that had to go."""
        with self._lock:
            self._recorded[kept.step] = kept
            for other in self.of(kept.step.owner):
                if other.step.order == kept.step.order and other is not kept:
                    self.remove(other)
            dropped = self._make_room()
            self.trim_values(newest=kept)
            return dropped

    def add_latest(self, kept: Kept) -> list[Step]:
        """Record a call's newest snapshot, until the next one comes."""
        call = kept.step.owner
        with self._lock:
            if (previous := self._latest.get(call)) is not None:
                self.remove(previous)
                if call.kind in ("fit", "function") and previous.step.finite:
                    previous.drop_values()
                    self._spares[call] = _thinned([*self._spares[call], previous])
            self._recorded[kept.step] = self._latest[call] = kept
            return self._make_room()

    def remove(self, kept: Kept) -> None:
        with self._lock:
            self._recorded.pop(kept.step, None)
            self._unmark_latest(kept)

    def _unmark_latest(self, kept: Kept) -> None:
        if self._latest.get(kept.step.owner) is kept:
            del self._latest[kept.step.owner]

    def newest_sound(self, call: Call, number: int) -> Kept | None:
        """The newest snapshot from which training could go on, taken at or before a step."""
        with self._lock:
            early = (k for k in (*self._spares[call], *self.of(call)) if k.step.number <= number)
            newest_first = sorted(early, key=lambda kept: kept.step.number)[::-1]
            return next((kept for kept in newest_first if kept.is_sound), None)

    def keep_sound(self, call: Call, number: int) -> Step | None:
        """Record that snapshot for good."""
        with self._lock:
            if (kept := self.newest_sound(call, number)) is None:
                return None
            self._recorded[kept.step] = kept
            self._unmark_latest(kept)
            return kept.step

    def make_way(self) -> list[Step]:
        """A new snapshot is about to be taken for training, and only it may exceed the budget."""
        with self._lock:
            return self._make_room(exempt=0, drops=list(self._latest.values()))

    def end(self, call: Call) -> list[Step]:
        """After training, no copy of the weights stays on the device or beyond the budget."""
        with self._lock:
            self._spares.pop(call, None)
            self._latest.pop(call, None)
            return self._make_room(exempt=0) if call.kind in ("fit", "function") else []

    def leave_accelerator(self) -> None:
        with self._lock:
            self._spares.clear()
            for kept in self.all():
                kept.leave_accelerator()

    def retire(self) -> None:
        """Give back memory for a newer run: drop the values, and move snapshots to disk."""
        for kept in self.all():
            kept.drop_values()
            kept.thaw()
            # What an evaluation holds is the model's own memory, until it is trained again.
            if kept.size > _SMALL and kept.step.call in ("fit", "function"):
                self._spill(kept)

    def room_for_values(self) -> int:
        return max(self._memory - self.set_aside - sum(kept.size for kept in self._older()), 0)

    def trim_values(self, newest: Kept) -> None:
        """The newest replay keeps its values, then the faulty steps, then the others."""
        room = self.room_for_values()
        for kept in sorted(self.all(), key=lambda k: (k is not newest, k.step.symptom is None)):
            if kept.values_size > (self._memory if kept is newest else room):
                kept.drop_values()
            room -= kept.values_size

    def _older(self, exempt: int = 2) -> list[Kept]:
        """The snapshots in memory that count against the budget: spares, then the oldest."""
        with self._lock:
            held = [kept for kept in self.all() if not kept.is_spilled]
            spares = itertools.chain(*self._spares.values())
            return [
                *(kept for kept in spares if kept.step not in self._recorded),
                *held[: -exempt or None],
            ]

    def _make_room(self, exempt: int = 2, drops: Collection[Kept] = ()) -> list[Step]:
        """Old snapshots get half the budget. Beyond it spares go, and recorded steps go to disk."""
        older, dropped = self._older(exempt), []
        excess = sum(kept.size for kept in older) - self._memory // 2
        for kept in older:
            if excess <= 0:
                kept.leave_accelerator()
                continue
            excess -= kept.size
            if kept.step not in self._recorded:
                self._spares[kept.step.owner].remove(kept)
            elif kept in drops and not _is_needed(kept.step):
                self.remove(kept)  # A later one is about to take its place.
            elif not self._spill(kept) and not _is_needed(kept.step):
                self.remove(kept)
                dropped.append(kept.step)
        return dropped

    def _spill(self, kept: Kept) -> bool:
        spilled = [other for other in self.all() if other.is_spilled]
        model = kept.step.owner.model
        earlier = next((other for other in spilled if other.step.owner.model == model), None)
        if sum(other.size for other in spilled) + kept.size <= _DISK_MOST or _is_needed(kept.step):
            try:
                kept.spill(earlier)
            except OSError:
                guard.logger.info("A snapshot does not fit in the temporary folder.", exc_info=True)
        return kept.is_spilled


def _is_needed(step: Step) -> bool:
    """Whether it went wrong, or holds the weights that a restore goes back to."""
    return step.symptom is not None or step.number in step.owner.last_good.values()


def _thinned(spares: list[Kept]) -> list[Kept]:
    """Keep recent snapshots close together and old ones far apart."""
    if len(spares) <= _SPARES:
        return spares
    numbers = [kept.step.number for kept in spares]

    def gap_if_dropped(i: int) -> float:
        return (numbers[i + 1] - numbers[i - 1]) / (numbers[-1] - numbers[i - 1])

    drop = min(range(1, len(spares) - 1), key=gap_if_dropped)
    return spares[:drop] + spares[drop + 1 :]
