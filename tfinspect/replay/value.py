"""What the interpreter knows about a tensor while it is alive."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Role, Summary

Taint = dict[int, Array | None]
"""For each birth, a mask of the elements it accounts for. `None` is all of its kind."""


class Decision(NamedTuple):
    """A NaN that an op such as an argmax turned into an ordinary result."""

    birth: int
    operand: int
    """The serial of the dump that held the NaN."""
    op_type: str


class Rows(NamedTuple):
    """Where the rows of the batch lie in a tensor."""

    axis: int | None
    """`None` for the parts of a sparse or ragged batch: the next dense result has them first."""
    size: int | None
    """How many rows this replica has. `None` until the first dense result shows it."""
    offset: int = 0
    """The rows that earlier replicas have."""
    stride: int = 1
    """Entries per row along the axis, after a reshape that folds other axes into it."""


@dataclass(slots=True, eq=False)
class Value:
    tensor: Tensor
    serials: tuple[int, ...] = ()
    """Its dump or, for a list or optional, the dumps of what was put in."""
    summary: Summary | None = None
    shape: tuple[int, ...] = ()
    taint: Taint = field(default_factory=dict)
    rows: Rows | None = None
    cells: tuple[Array, ...] = ()
    """For values computed straight from the batch, which batch cell each element came from."""
    data: bool = False
    """Whether it depends on the values of the batch, a variable or a draw."""
    slot: "Slot | None" = None
    items: "dict[int, Value] | None" = None
    """The entries of a tensor list, without their tensors. Key -1 stands for any other entry."""
    decided: dict[Decision, Array] = field(default_factory=dict)
    """For each decision, a mask of the elements that depend on it."""


@dataclass(slots=True, eq=False)
class Slot:
    """A variable during a replay. The user's own is never touched."""

    name: str
    role: Role
    tensor: Tensor
    is_buffer: bool = False
    value: Value | None = None
    """Set by the first op that uses it."""
    before: Summary = field(default_factory=lambda: Summary(0))
    written: bool = False

    @property
    def was_harmed(self) -> bool:
        """Whether the step wrote its first non-finite value, or its first NaN."""
        after = self.value.summary if self.written and self.value else None
        if after is None:
            return False
        return not self.before.nan if after.nan else bool(after.inf and not self.before.non_finite)

    def release(self) -> None:
        """After its last use, only the summary of its new value is needed."""
        self.tensor = None
        self.value = self.value and replace(self.value, tensor=None, taint={})
