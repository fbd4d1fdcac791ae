"""How long a window may grow before the next snapshot."""

from dataclasses import dataclass

_STEPS_MOST = 256
_SNAPSHOT_FRACTION = 0.005
"""Of the steps' own time, how much snapshots may take."""
_COPY_BYTES_PER_SECOND = 2e9
_RERUN_COST = 2
"""In real steps. A rerun copies the variables, and they are checked after it."""


@dataclass
class Pace:
    """What one call's snapshots cost, and how often it has had to go back to one."""

    memory: int
    check_seconds: float = 0.0
    copied_bytes: int = 0
    undone: int = 0
    """How many steps were undone that had not been foreseen."""
    dirty_batches_fail: bool = False
    """Whether the last batch that is known to have held a NaN or an infinity was undone."""

    def is_due(self, steps: range, trains: bool, size: int, seconds: float) -> bool:
        """Whether to close a window that holds `size` bytes and took `seconds`."""
        # Many faults come early, and a short fit should have a snapshot near its end. Where
        # steps do not train, as in `predict`, an old snapshot is as good as a new one.
        gap = steps.start // 2 if trains else steps.start * 4
        # Each step that is undone runs up to a window again, so short windows then pay.
        fraction = max(_SNAPSHOT_FRACTION, _RERUN_COST * len(steps) * self.undone / steps.stop)
        cost = self.check_seconds + self.copied_bytes / _COPY_BYTES_PER_SECOND
        return (
            len(steps) >= min(gap, _STEPS_MOST)
            or size > self.memory // 2
            or seconds * fraction > cost
        )
