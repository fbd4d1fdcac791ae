"""Where the operand at fault came from, and the experiments that tested it."""

from dataclasses import dataclass
from typing import Literal

Cause = Literal[
    "data",
    "empty",
    "weight",
    "constant",
    "precision",
    "range",
    "slope",
    "draw",
    "divergence",
    "callback",
    "setting",
    "code",
    "signal",
    "penalty",
    "statistics",
]

Unfit = Literal[
    "zero",
    "tiny",
    "huge",
    "low",  # Below what the op accepts.
    "high",
    "exact",  # It is just the value that fails, such as 1 in log(1 - p), or it decides a test.
    "equal",  # It cancels another computed value.
    "infinite",
    "masked",  # It is -inf, like every other score of its softmax.
]

Ending = Literal[
    "batch",
    "unscaled",  # A large value of the batch, among others of its size.
    "equal",  # Values of the batch that are the same, and cancel.
    "zeros",  # Values of the batch that are all 0.
    "no_count",  # A count of things that the batch does not hold.
    "no_elements",  # An empty tensor.
    "no_members",  # An empty segment.
    "all_masked",
    "no_alignment",  # A label that is too long for the time steps of a CTC loss.
    "size",  # The size of a tensor, such as a batch of one row.
    "variable",
    "growth",  # One weight after another magnified it.
    "counter",  # A step count, which a formula holds for only within limits.
    "constant",
    "adapted",  # A statistic from `adapt`.
    "guard",  # A constant that should keep it from 0, but does not.
    "underflow",
    "saturation",  # A function that only nears a limit was rounded to it.
    "cancellation",
    "rounding",
    "wraparound",
    "unbounded",  # An op whose output may lie anywhere.
    "clamped",  # An op that gives 0 for a whole range of inputs.
    "draw",
    "lost",  # It could be followed no further.
]


@dataclass(frozen=True, slots=True)
class Hop:
    """One element of one dump."""

    dump: int
    element: tuple[int, ...]
    value: float


@dataclass(frozen=True, slots=True)
class Trail:
    """The way of one unfit element, from its source to the op that failed on it."""

    hops: tuple[Hop, ...]
    """In order of execution. The last is the failing op's own output."""
    ending: Ending
    """What the source is, or what it did."""
    cause: Cause | None = None
    unfit: Unfit | None = None
    """What the failing op found wrong with its operand. `None` if that is not known."""
    operands: tuple[float, ...] = ()
    """What went into the source. For a counter, the constant that it is measured against."""
    exact: float | None = None
    """What wider precision gives for the source, where that was computed."""


Claim = Literal[
    "sample",  # These rows of the batch are at fault.
    "cause",
    "source",  # Behind a slope or an overflow, the trail's source is at fault as well.
    "divergence",
    "fix",
]


@dataclass(frozen=True, slots=True)
class Check:
    """One experiment on a faulty step: what was changed, and what came of it."""

    claim: Claim
    """What it was meant to show."""
    change: str
    """In words: `in float64`, `with 1 in its place`. For a fix, the advice itself."""
    cured: bool
    """Whether the fault was gone."""
    sound: bool = False
    """Whether the step had no other fault either."""
