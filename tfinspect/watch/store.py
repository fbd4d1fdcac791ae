"""The source of a live run: its calls and recorded steps, within a memory budget."""

import contextlib
import itertools
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from tfinspect import progress
from tfinspect.record import Array, Call, Dump, NotKeptError, Step, Trace
from tfinspect.watch.kept import Kept, Replayed

CALLS_WITH_HEALTHY_STEPS = 16
"""Apart from a run's first call, only so many of its latest keep their healthy steps and losses."""
_SPARES = 8
_DISK_MOST = 4 << 30
_SMALL = 1 << 16


class Live(Protocol):
    """A call that has not been closed."""

    @property
    def call(self) -> Call: ...

    @property
    def running(self) -> bool: ...

    @property
    def thread(self) -> int: ...

    def refresh(self) -> None: ...

    def restored(self, keys: set[int]) -> None: ...


class Store:
    def __init__(self, memory: int) -> None:
        self.memory = memory
        self.calls: list[Call] = []
        self.live: list[Live] = []
        self.orders = itertools.count()
        self._kept: dict[Step, Kept] = {}
        self._latest: dict[Call, Kept] = {}
        self._spares: dict[Call, list[Kept]] = {}
        self._lock = threading.RLock()
        self._replaying = threading.RLock()

    @property
    def steps(self) -> Sequence[Step]:
        with self._lock:
            return sorted(self._kept, key=lambda step: step.order)

    @property
    def active(self) -> bool:
        return any(live.running for live in tuple(self.live))

    def refresh(self) -> None:
        for live in tuple(self.live):
            live.refresh()

    def is_replayed(self, step: Step) -> bool:
        kept = self._kept.get(step)
        return kept is not None and kept.replayed is not None

    def trace(self, step: Step) -> Trace:
        return self._replayed(step).trace

    def would_recompute(self, dump: Dump) -> bool:
        replayed = self._replayed(dump.step)
        return replayed.serials[dump.index] not in replayed.values and not self._runs_elsewhere()

    def tensor(self, dump: Dump) -> Array:
        replayed = self._replayed(dump.step)
        serial = replayed.serials[dump.index]
        if (array := replayed.values.get(serial)) is not None:
            return array
        self._refuse_during_call("This value was not kept. It can be recomputed")
        with self._replaying, progress.shown(f"recomputing {dump.tensor_name}"):
            kept = self._find(dump.step)
            replayed.values = {}
            values = kept.recompute(serial, self.room_for_values())
            if values[serial].nbytes <= self.memory:
                replayed.values = values
            self._trim_values(newest=kept)
            return values[serial]

    def batch(self, step: Step) -> Any:
        with self._replaying:
            return self._find(step).stash.batch()

    def can_restore(self, step: Step) -> bool:
        return step in self._kept and self._kept[step].can_restore

    def restore(self, step: Step) -> None:
        if not self.can_restore(step):
            raise NotKeptError(
                f"There is nothing to restore for step {step.number}: "
                "its model has no weights, or no longer exists."
            )
        self.refresh()
        with self._replaying:
            keys = self._kept[step].restore()
        step.owner.restored = step.number
        for live in tuple(self.live):
            live.restored(keys)

    def retire(self) -> None:
        if self.active:
            return
        with self._replaying, self._lock:
            self._spares = {c: s for c, s in self._spares.items() if self.live}
            for kept in self._kept.values():
                if kept.replayed is not None:
                    kept.replayed.values = {}
                # What an evaluation holds is the model's own memory, until it is trained again.
                if kept.stash.size > _SMALL and kept.step.call in ("fit", "function"):
                    with contextlib.suppress(OSError):
                        kept.stash.spill()

    def _find(self, step: Step) -> Kept:
        if (kept := self._kept.get(step)) is None:
            raise NotKeptError(f"Step {step.number} has made way for a later one.")
        return kept

    def _replayed(self, step: Step) -> Replayed:
        kept = self._find(step)
        if kept.replayed is None:
            self._refuse_during_call(f"Step {step.number} can be replayed")
            with self._replaying, progress.shown(f"replaying step {step.number}"):
                kept.replayed = kept.replayed or kept.replay(self.room_for_values())
                self._trim_values(newest=kept)
        return kept.replayed

    def _runs_elsewhere(self) -> bool:
        return any(c.running and c.thread != threading.get_ident() for c in tuple(self.live))

    def _refuse_during_call(self, what: str) -> None:
        if self._runs_elsewhere():
            raise NotKeptError(f"{what} once the running call has ended.")

    # The watcher's side.

    def add(self, kept: Kept) -> None:
        """Record a step for good. It replaces an earlier record of the same step."""
        kept.pinned = True
        with self._lock:
            call, number = kept.step.owner, kept.step.number
            for step in [s for s in self._kept if s.owner is call and s.number == number]:
                del self._kept[step]
            self._kept[kept.step] = kept
            self._enforce()
            self._trim_values(newest=kept)

    def add_latest(self, kept: Kept) -> None:
        """Record a call's newest snapshot, until the next one comes."""
        call = kept.step.owner
        with self._lock:
            previous, self._latest[call] = self._latest.get(call), kept
            replaced = previous and not previous.pinned and self._kept.pop(previous.step, None)
            if replaced and call.kind in ("fit", "function") and call.losses:
                replaced.replayed = None
                self._spares[call] = _thinned([*self._spares.get(call, ()), replaced])
            self._kept[kept.step] = kept
            self._enforce()

    def promote(self, call: Call, number: int) -> None:
        """Record for good the newest snapshot that was taken at or before a step."""
        with self._lock:
            recorded = (kept for kept in self._kept.values() if kept.step.owner is call)
            earlier = [
                k for k in (*recorded, *self._spares.get(call, ())) if k.step.number <= number
            ]
            if earlier:
                best = max(earlier, key=lambda kept: kept.step.number)
                best.pinned, self._kept[best.step] = True, best

    def end(self, call: Call) -> None:
        with self._lock:
            self._spares.pop(call, None)
            self._latest.pop(call, None)
            for old in self.calls[1:-CALLS_WITH_HEALTHY_STEPS]:
                if not any(live.call is old for live in self.live):
                    self._fold(old)

    def _fold(self, old: Call) -> None:
        """Merge an old call into an earlier one like it, unless it has a fault of its own."""
        earlier = self.calls[: self.calls.index(old)]
        alike = [call for call in earlier if _kind_of(call) == _kind_of(old)]
        first = {k.fault: k.step for k in self._kept.values() if k.step.owner in alike and k.fault}
        own = [kept for kept in self._kept.values() if kept.step.owner is old]
        if any(kept.fault and kept.fault not in first for kept in own):
            return
        for kept in own:
            del self._kept[kept.step]
            if kept.fault:
                twin, count = first[kept.fault], 1 + old.repeats.get(kept.step.number, 0)
                twin.owner.repeats[twin.number] = twin.owner.repeats.get(twin.number, 0) + count
        if alike and not old.unwatched:
            alike[-1].folded_calls += 1 + old.folded_calls
            alike[-1].folded_steps += old.step_count + old.folded_steps
            self.calls.remove(old)

    def room_for_values(self) -> int:
        return max(self.memory - sum(kept.stash.size for kept in self._older()), 0)

    def _older(self) -> list[Kept]:
        """The snapshots in memory that count against the budget, oldest first."""
        with self._lock:
            held = [kept for kept in self._kept.values() if not kept.stash.spilled]
            spares = [
                k for k in itertools.chain(*self._spares.values()) if k.step not in self._kept
            ]
        return [*spares, *sorted(held, key=lambda kept: kept.step.order)[:-2]]

    def _enforce(self) -> None:
        """Old snapshots get half the budget. Beyond it spares go, and recorded steps go to disk."""
        older = self._older()
        excess = sum(kept.stash.size for kept in older) - self.memory // 2
        for kept in sorted(older, key=lambda kept: kept.step in self._kept):
            if excess <= 0:
                kept.stash.leave_accelerator()
                continue
            excess -= kept.stash.size
            if kept.step not in self._kept:
                self._spares[kept.step.owner].remove(kept)
            elif not self._spill(kept) and kept.step.symptom is None:
                del self._kept[kept.step]

    def _spill(self, kept: Kept) -> bool:
        on_disk = sum(other.stash.size for other in self._kept.values() if other.stash.spilled)
        if on_disk + kept.stash.size <= _DISK_MOST or kept.step.symptom:
            with contextlib.suppress(OSError):
                kept.stash.spill()
        return kept.stash.spilled

    def _trim_values(self, newest: Kept) -> None:
        with self._lock:
            others = [kept for kept in self._kept.values() if kept is not newest]
        room = self.room_for_values() - (newest.replayed.size if newest.replayed else 0)
        for kept in sorted(others, key=lambda kept: (kept.step.symptom is None, kept.step.order)):
            if kept.replayed is not None:
                if kept.replayed.size > room:
                    kept.replayed.values = {}
                room -= kept.replayed.size


def _kind_of(call: Call) -> tuple[object, ...]:
    return call.kind, call.model, call.mode, call.validation


def _thinned(spares: list[Kept]) -> list[Kept]:
    """Keep recent snapshots close together and old ones far apart."""
    if len(spares) <= _SPARES:
        return spares
    numbers = [kept.step.number for kept in spares]

    def gap_if_dropped(i: int) -> float:
        return (numbers[i + 1] - numbers[i - 1]) / (numbers[-1] - numbers[i - 1])

    drop = min(range(1, len(spares) - 1), key=gap_if_dropped)
    return spares[:drop] + spares[drop + 1 :]
