"""The columns of the table of ops."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Flow = Literal[
    "each",  # Each output element comes from the broadcast inputs' elements at the same place.
    "select",  # The same, but only from the input that the condition picks.
    "move",  # Elements are copied to other places, unchanged.
    "reduce",  # Axes given by input 1 are summed up.
    "last_axis",  # Each element depends on its neighbours along the last axis.
    "mix",  # Anything else.
]

Passes = Literal[
    "copy",  # It hands a value on, at most in another dtype.
    "sum",
    "difference",
    "product",
    "quotient",
    "power",  # It gives 0 only for 0, and grows with its operand's size.
    "weighted",  # A sum of products.
    "spectrum",  # A Fourier transform along the last axis.
    "bound",  # It picks one of its operands, or a limit.
    "positive",  # In exact arithmetic it never gives 0.
    "squash",  # In exact arithmetic it never gives its limit, 1 or -1.
    "steps",  # It rounds on purpose.
    "test",
    "marks",  # It gives 0 except in a few places.
    "lookup",  # It gives ids or positions.
    "size",
    "draw",
]

Axes = Literal[
    "reshape",
    "transpose",  # Input 1 is the new order of the axes.
    "matmul",
    "einsum",
    "gather",  # Input 2 is the axis that input 1 picks from.
    "gather_nd",
    "reverse",  # It reorders the entries along the axes that its last input names.
    "insert",  # It adds one axis.
    "remove",
    "slice",
    "statistics",  # Its outputs of lower rank are sums over the batch.
]


@dataclass(frozen=True, slots=True)
class Failure:
    """One way in which an op gives NaN or an infinity.

    The text is a format string. `{a}` and `{b}` are the operands, `{rows}` says where in the batch
    they are (or is empty), and `{limit}` names the dtype's largest number. In guards, `{tiny}` and
    `{near_one}` are numbers that the op's dtype can tell from 0 and from 1.
    """

    when: Callable[[float, float], bool]
    text: str


@dataclass(frozen=True, slots=True)
class Accepts:
    """The range that an operand must lie in. The op or its slope may fail at 0 or at an end."""

    low: float = -math.inf
    high: float = math.inf
    guard: str = ""
    """Code that keeps a value in the range."""
    operand: int = 0

    def excess(self, value: float) -> float:
        """How far a value lies outside the range."""
        return max(self.low - value, value - self.high, 0.0)


@dataclass(frozen=True, slots=True)
class Indexing:
    """Which of an op's inputs holds indices, and which one gives their bound."""

    indices: int
    bound: int
    kind: Literal["rows", "axis", "nd", "nd_shape", "segments", "classes"] = "rows"
    also: "Indexing | None" = None
    """A second input with indices, under a bound of its own."""


@dataclass(frozen=True, slots=True)
class OpFacts:
    """One row of the table. The defaults are what is safe to assume of an unknown op."""

    # How values go through it.
    flow: Flow = "mix"
    """Which output elements an input element can affect."""
    causes: tuple[Failure, ...] = ()
    """The ways in which it makes a NaN or an infinity. The first that fits is told to the user."""
    gradient: str | None = None
    """Why its gradient fails where the op itself is finite."""
    overflow: str | None = None
    """What it does, as the start of a sentence on a result that is too large."""
    unsaturated: str | None = None
    """Advice for a formula that fails because this op's result is rounded to its limit."""
    passes: Passes | None = None
    """What kind of arithmetic it is. The search for a cause follows a value back by this."""
    accepts: Accepts | None = None
    gives: tuple[float, float] | None = None
    """For an activation, the range in which its output lies."""
    indexing: Indexing | None = None
    same_values: bool = False
    """Its output has the very elements of its first input, in the same order."""
    shape_only: bool = False
    """It reads no element of its input, only the shape."""
    monotonic: bool = False
    """It keeps or reverses the order of values, so Grappler drops it in front of an argmax."""
    levels_off: bool = False
    """Towards one infinity or both, its output nears a finite limit."""
    never_negative: bool = False
    """Its output is at least 0, whatever its inputs."""
    clips: bool = False
    """It holds its operand to a limit that another input gives."""
    is_log: bool = False
    zero_masks: bool = False
    """Where one of its two operands is 0, a finite value in the other has no effect."""

    # What it does with a NaN, other than to hand it on.
    decision: str | None = None
    """What users call it, if it always makes an ordinary result of a NaN in its first input.

    That input is tested for NaN at every step.
    """
    swallows: str | None = None
    """The same for an op that is too common to be tested at every step, or whose kernels differ."""
    tests_for_nan: bool = False
    drops: bool = False
    """It is a way to mask a value on purpose: it leaves out a NaN where another input says so."""
    check: str | None = None
    """What users call it, if it is there to raise an error for a bad value."""

    # Where the rows of the batch end up in its outputs.
    keeps_rows: bool = True
    """False if the output has no batch axis, whatever its shape."""
    axes: Axes | None = None
    """The rule by which it moves the batch axis, if `flow` does not tell."""
    uneven: Literal["parts", "dense"] | None = None
    """It works on ragged or sparse tensors or text, and gives their parts or a dense tensor."""
    segment_ids: int | None = None
    """The input that says to which output row each entry goes."""

    # Its kernels.
    xla_differs: Literal["always", "on_non_finite"] | None = None
    """For which inputs XLA's kernel gives another answer than the plain one."""
    unwritten: Callable[[int, Mapping[str, Any]], bool] | None = None
    """Given a slot and the op's attributes, whether that output may be raw memory and not numbers.

    Such an output can look like NaN, so it is never summarised or blamed.
    """

    # What it does besides computing.
    control: Literal["call", "loop", "branch", "dataset_loop"] | None = None
    functions: tuple[str, ...] = ()
    """The attributes that name the functions which it runs."""
    variable: Literal["read", "write"] | None = None
    assigns: str | None = None
    """For a write of a whole variable, the op that gives the new value from the old and input 1."""
    table: Literal["find", "read", "write"] | None = None
    """What it does to a lookup table."""
    all_reduce: bool = False
    repeatable: bool = False
    """TensorFlow marks it as stateful, but running it again gives the same and changes nothing."""
    random: bool = False
    takes_batch: bool = False
    """It takes the next element of an iterator."""
    parses: bool = False
    """It reads or decodes a record, so its results were stored and not computed."""
    python_api: str | None = None
    """If it runs the user's Python code, the function of TensorFlow's that makes such an op."""

    @property
    def spreads_nan(self) -> bool:
        """Whether an element of its output is NaN wherever that of any input is."""
        is_arithmetic = self.passes in ("sum", "difference", "product", "quotient", "power")
        return self.flow == "each" and is_arithmetic and not (self.drops or self.swallows)

    @property
    def makes_number_of_nan(self) -> str | None:
        """What users call it, if it can turn a NaN into an ordinary result."""
        return self.decision or self.swallows

    @property
    def is_long_product(self) -> bool:
        """Whether it multiplies all the elements along an axis."""
        return self.passes == "product" and self.flow != "each"
