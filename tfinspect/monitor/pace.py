"""How long a window may grow before the next snapshot."""

from dataclasses import dataclass

_STEPS_MOST = 256
_SNAPSHOT_SHARE = 0.005
"""Of the steps' own time, how much snapshots may take."""
_COPY_BYTES_PER_SECOND = 2e9


@dataclass
class Pace:
    """What one call's snapshots cost, and how often it has had to go back to one."""

    memory: int
    check_seconds: float = 0.0
    copied_bytes: int = 0
    undone: int = 0

    def is_due(self, steps: range, trains: bool, size: int, seconds: float) -> bool:
        """For a window of these steps, which holds `size` bytes and took `seconds` to run."""
        # Many faults come early, and a short fit should have a snapshot near its end. Where
        # steps do not train, as in `predict`, an old snapshot is as good as a new one.
        gap = steps.start // 2 if trains else steps.start * 4
        # Each step that is undone runs half a window again, so short windows then pay.
        share = max(_SNAPSHOT_SHARE, len(steps) / 2 * self.undone / steps.stop)
        cost = self.check_seconds + self.copied_bytes / _COPY_BYTES_PER_SECOND
        return (
            len(steps) >= min(gap, _STEPS_MOST) or size > self.memory // 4 or seconds * share > cost
        )
