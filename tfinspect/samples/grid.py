"""A batch as rows and columns, from which other batches of the same shape can be mixed."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.experiment.changes import take_rows
from tfinspect.private import tf_private
from tfinspect.record import Array, as_real, is_numeric

_COLUMNS_MOST = 1 << 12


class Column(NamedTuple):
    """A position on the last axis of one dense tensor of a batch."""

    leaf: int
    position: int


class Grid:
    """One batch, from which others are made by exchanging its rows or cells. It never changes.

    `leaves` are its tensors, the dense ones as arrays. One that has no batch axis is left as it is.
    """

    def __init__(self, structure: Any, leaves: Sequence[Any], size: int) -> None:
        self._structure, self.leaves, self.size = structure, leaves, size

    @classmethod
    def of(cls, data: Any, size: int) -> "Grid":
        def plain(leaf: Any) -> Any:
            is_dense = isinstance(leaf, tf.Tensor) and _has_rows(leaf, size)
            return tf_private.view(leaf) if is_dense else leaf

        return cls(data, [plain(leaf) for leaf in tf.nest.flatten(data)], size)

    def _with(self, leaves: Iterable[Any], size: int | None = None) -> "Grid":
        return Grid(self._structure, list(leaves), size or self.size)

    @property
    def flat(self) -> list[Any]:
        """The tensors of the batch that this one was mixed from."""
        return list(tf.nest.flatten(self._structure))

    @property
    def data(self) -> Any:
        """The batch as the step takes it: tensors, in their own nesting."""
        flat = [tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in self.leaves]
        return tf.nest.pack_sequence_as(self._structure, flat)

    def fits(self, other: "Grid") -> bool:
        """Whether rows of the two can stand in one batch."""
        pairs = zip(self.leaves, other.leaves, strict=True)
        return all(_row_shape(mine) == _row_shape(theirs) for mine, theirs in pairs)

    def tiled(self, rows: Sequence[int], size: int) -> "Grid":
        """A batch of that size, made of these rows in turn."""
        chosen = np.resize(np.asarray(rows), size)
        leaves = (
            take_rows(one, chosen) if _has_rows(one, self.size) else one for one in self.leaves
        )
        return self._with(leaves, size)

    def with_rows(self, donor: "Grid", rows: Sequence[int], at: Sequence[int] = ()) -> "Grid":
        """This batch with some rows of another, in their own places or else `at` those."""
        chosen = np.arange(self.size)
        chosen[list(at or rows)] = np.asarray(rows, int) + self.size
        return self._with(
            take_rows(_joined(mine, theirs), chosen) if _has_rows(mine, self.size) else mine
            for mine, theirs in zip(self.leaves, donor.leaves, strict=True)
        )

    @cached_property
    def columns(self) -> list[Column]:
        arrays = (pair for pair in enumerate(self.leaves) if isinstance(pair[1], np.ndarray))
        widths = {leaf: array.shape[-1] if array.ndim > 1 else 1 for leaf, array in arrays}
        return [
            Column(leaf, position)
            for leaf, width in widths.items()
            for position in range(width if width <= _COLUMNS_MOST else 0)
        ]

    def with_cells(self, donor: "Grid", row: int, columns: Sequence[Column]) -> "Grid":
        """This batch with some columns of one row of another."""
        leaves = list(self.leaves)
        for leaf in {column.leaf for column in columns}:
            cells = self._cells(leaf, row, [c.position for c in columns if c.leaf == leaf])
            leaves[leaf] = leaves[leaf].copy()
            leaves[leaf][cells] = donor.leaves[leaf][cells]
        return self._with(leaves)

    def _cells(self, leaf: int, row: int, positions: Any) -> tuple[Any, ...]:
        return (row, ..., positions) if self.leaves[leaf].ndim > 1 else (row,)

    def value(self, row: int, column: Column) -> float | None:
        """The cell's number. Where a column has many cells in a row, one that is not finite."""
        array = self.leaves[column.leaf]
        if not is_numeric(array):
            return None
        cells = np.ravel(as_real(np.asarray(array[self._cells(column.leaf, row, column.position)])))
        chosen = cells if cells.size == 1 else cells[~np.isfinite(cells)]
        return float(chosen[0]) if chosen.size else None

    @cached_property
    def _holes(self) -> dict[int, Array]:
        """Where each dense tensor that has any non-finite values has them."""
        arrays = (pair for pair in enumerate(self.leaves) if isinstance(pair[1], np.ndarray))
        masks = ((leaf, ~np.isfinite(array)) for leaf, array in arrays if is_numeric(array))
        return {leaf: mask for leaf, mask in masks if mask.any()}

    @cached_property
    def dirty_rows(self) -> list[int]:
        """The rows that hold a NaN or an infinity."""
        return sorted({int(row) for mask in self._holes.values() for row in np.nonzero(mask)[0]})

    def dirty_columns(self, row: int) -> list[Column]:
        return [
            Column(leaf, int(position))
            for leaf, mask in self._holes.items()
            for position in np.unique(np.nonzero(np.atleast_1d(mask[row]))[-1])
        ]

    def filled(self, leaf: int) -> "Grid":
        """This batch with an ordinary number throughout one dense tensor: 0 for ids or labels."""
        leaves = list(self.leaves)
        if is_numeric(leaves[leaf]):
            leaves[leaf] = np.full_like(leaves[leaf], 0.5)
        return self._with(leaves)

    def patched(self) -> "Grid":
        """This batch with an ordinary number in place of each NaN and infinity."""
        leaves = list(self.leaves)
        for leaf, mask in self._holes.items():
            usual = leaves[leaf][~mask]
            leaves[leaf] = leaves[leaf].copy()
            leaves[leaf][mask] = np.median(as_real(usual)) if usual.size else 1
        return self._with(leaves)


def _has_rows(leaf: Any, size: int) -> bool:
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows()) == size
    is_array = isinstance(leaf, np.ndarray | tf.Tensor | tf.SparseTensor)
    return is_array and tuple(leaf.shape)[:1] == (size,)


def _row_shape(leaf: Any) -> Any:
    return tuple(getattr(leaf, "shape", ()))[1:]


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, tf.SparseTensor):
        return tf.sparse.concat(0, [first, second])
    is_dense = isinstance(first, np.ndarray)
    return np.concatenate([first, second]) if is_dense else tf.concat([first, second], 0)
