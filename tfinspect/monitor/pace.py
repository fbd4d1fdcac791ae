"""How long a window may grow before the next snapshot."""

import time
from dataclasses import dataclass, field

_STEPS_MOST = 256
_SNAPSHOT_FRACTION = 0.005
"""Of the steps' own time, how much snapshots may take."""
_EARLY_FRACTION = 0.02
"""Of a call's whole time, how much the copies for its close early snapshots may take."""
_EARLY_STEPS = 8
_COPY_BYTES_PER_SECOND = 2e9
_FREE_BYTES = 1 << 20
"""A state up to this size is as quick to copy as to check."""
_USUAL_PEAK = 1e3
_RERUN_COST = 2
"""In real steps. A rerun copies the variables, and they are checked after it."""


@dataclass
class Pace:
    """What one call's snapshots cost, and how often it has had to go back to one."""

    memory: int
    check_seconds: float = 0.0
    copied_bytes: int = 0
    snapshots: int = 0
    undone: int = 0
    """How many steps were undone that had not been foreseen."""
    fails_from: float | None = None
    """Batches that hold a number of this size are expected to fail, as earlier ones did."""
    began: float = field(default_factory=time.perf_counter)

    @property
    def copies_are_dear(self) -> bool:
        return self.copied_bytes > _FREE_BYTES

    def is_due(self, steps: range, trains: bool, size: int, seconds: float) -> bool:
        """Whether to close a window that holds `size` bytes and took `seconds`."""
        # Each step that is undone runs up to a window again, so short windows then pay.
        fraction = max(_SNAPSHOT_FRACTION, _RERUN_COST * len(steps) * self.undone / steps.stop)
        cost = self.check_seconds + self.copied_bytes / _COPY_BYTES_PER_SECOND
        return (
            len(steps) >= min(self._gap(steps.start, trains), _STEPS_MOST)
            or size > self.memory // 2
            or seconds * fraction > cost
        )

    def _gap(self, start: int, trains: bool) -> int:
        """Many faults come early, and a short fit should have a snapshot near its end."""
        if not trains:  # As in `predict`, where an old snapshot is as good as a new one.
            return start * 4
        spent = (self.snapshots + 1) * self.copied_bytes / _COPY_BYTES_PER_SECOND
        if self.copies_are_dear and spent > _EARLY_FRACTION * (time.perf_counter() - self.began):
            return max(start * 2, _EARLY_STEPS)
        return start // 2

    def note_undone(self, peak: float, was_foreseen: bool) -> None:
        """`peak` is the largest number in the step's batch. It is only a hint: the first batch
        that reaches it and is healthy ends the expectation."""
        self.undone += not was_foreseen
        if peak > _USUAL_PEAK:
            self.fails_from = min(peak / 2, self.fails_from or peak)
