"""Notice a step whose loss is far above those just before it, at the cost of a comparison."""

import math
from collections import deque
from typing import NamedTuple

FAR_ABOVE = 10.0
"""How many times the highest of the recent losses a spike is."""
_RECENT_STEPS = 24
_FEWEST_STEPS = 8
_STEADY_ROWS = 16
"""The loss of a smaller batch varies more, so its spike must be higher in proportion."""


class Leap(NamedTuple):
    """A loss that is far above those before it."""

    loss: float
    usual: float
    """The highest of the losses before it."""
    is_mild: bool
    """Whether one wrong answer could give it. That multiplies a nearly perfect model's loss."""


class RecentLosses:
    """The sizes of one call's latest finite losses."""

    def __init__(self) -> None:
        self._sizes: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._first: float | None = None

    def add(self, loss: float, rows: int) -> Leap | None:
        """Take in a step's loss, and say if it is a spike."""
        if not math.isfinite(loss):
            return None
        sizes, leap = self._sizes, None
        if self._first is None:
            self._first = abs(loss)
        elif len(sizes) >= _FEWEST_STEPS and loss > FAR_ABOVE * sizes[-1]:
            highest = max(sizes)
            # What counts as a high loss: 1, or the level from which this call has come down.
            high = min(self._first, 1.0) if self._first > FAR_ABOVE * highest else 1.0
            if loss > max(high / 4, FAR_ABOVE * highest * max(_STEADY_ROWS / (rows or 1), 1)):
                leap = Leap(loss, highest, is_mild=loss < high)
        sizes.append(abs(loss))
        return leap

    def forget_last(self) -> None:
        """The latest step has been undone."""
        self._sizes.pop()
