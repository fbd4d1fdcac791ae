"""What the interpreter knows about a tensor while it is alive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Birth, Role, Summary

Taint = dict[int, Array | None]
"""For each birth, a mask of the elements it accounts for. `None` is all of its kind."""


class Decision(NamedTuple):
    """A NaN that an op such as an argmax turned into an ordinary result."""

    birth: int
    operand: int
    """The serial of the dump that held the NaN."""
    op_type: str


class RowLayout(NamedTuple):
    """Where the rows of the batch lie in a tensor."""

    axis: int | None
    """`None` with `only`, or if they are unplaced, as in the row splits of a ragged batch: the
    next dense result then has them first."""
    size: int | None
    """How many rows this replica has. `None` until the first dense result shows it."""
    offset: int = 0
    """The rows that earlier replicas have."""
    stride: int = 1
    """Entries per row along the axis, after a reshape that folds other axes into it."""
    owners: Array | None = None
    """The row of each entry along the axis, if they are not in plain order. -1 is no row."""
    only: int | None = None
    """The row that the whole tensor belongs to, as inside `map_fn`. -1 once several are mixed."""

    @property
    def unplaced(self) -> "RowLayout":
        """The same batch in a tensor where its rows have no axis."""
        return RowLayout(None, self.size, self.offset)

    def owners_along(self) -> Array:
        """The row of each entry along the batch axis."""
        if self.owners is not None:
            return self.owners
        return np.repeat(np.arange(self.size or 0), self.stride)

    def owned_by(self, axis: int, owners: Array) -> "RowLayout":
        """The same batch in a tensor whose entries along `axis` belong to `owners`."""
        in_order = (owners == np.arange(len(owners))) | (owners < 0)
        is_plain = len(owners) == self.size and in_order.all()
        return RowLayout(axis, self.size, self.offset, owners=None if is_plain else owners)

    def single(self, row: int) -> "RowLayout":
        """The same batch in a tensor that belongs to one row."""
        return RowLayout(None, self.size, self.offset, only=row)


class Born(NamedTuple):
    """The non-finite elements that were born together in one output, in order."""

    owners: Array | None
    """The row of the batch that each is in."""
    narrowed: Callable[[Array], Birth]
    """Describes the birth by some of them."""


@dataclass(frozen=True, slots=True, eq=False)
class Portion:
    """Those elements of a birth that have got as far as one tensor."""

    born: Born
    held: Array
    """For each of those elements, whether it got here."""
    labels: Array | None
    """Which of them each element of the tensor comes from, from 1, until several are combined."""
    by_row: bool
    """Whether each is still in its own row, so that dropping the row drops it."""

    def part(self, index: int | slice) -> "Portion":
        return self if self.labels is None else replace(self, labels=np.asarray(self.labels[index]))


@dataclass(slots=True, eq=False)
class Value:
    """A tensor during a replay, with all that has been followed to it."""

    tensor: Tensor
    serials: tuple[int, ...] = ()
    """Its dump or, for a list or optional, the dumps of what was put in."""
    summary: Summary | None = None
    shape: tuple[int, ...] = ()
    taint: Taint = field(default_factory=dict)
    rows: RowLayout | None = None
    cells: tuple[Array, ...] = ()
    """For values computed straight from the batch, which batch cell each element came from."""
    data: bool = False
    """Whether it depends on the values of the batch, a variable or a draw."""
    slot: "Slot | None" = None
    items: "Mapping[int, Value] | None" = None
    """The entries of a tensor list or an optional, by position. A missing one is zeros."""
    decided: dict[Decision, Array] = field(default_factory=dict)
    """For each decision, a mask of the elements that depend on it."""
    times_zero: frozenset[int] = frozenset()
    """The births whose elements got here only through a product with 0."""
    portions: dict[int, Portion] = field(default_factory=dict)
    """By birth."""

    @property
    def is_all_nan(self) -> bool:
        return self.summary is not None and 0 < self.summary.nan == self.summary.size

    def under(self, serials: tuple[int, ...]) -> "Value":
        """The same value as that of other dumps. A long loop needs this too often for `replace`."""
        return Value(self.tensor, serials, *_after_serials(self))


_after_serials = attrgetter(*(each.name for each in fields(Value)[2:]))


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
        """Free the variable's tensor after its last use. The summary of its value stays."""
        self.tensor = None
        self.value = self.value and replace(self.value, tensor=None, taint={})
