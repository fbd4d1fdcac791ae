"""Follow the batch axis, and the batch's columns, through ops."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.record import Array
from tfinspect.record.ops import facts_of
from tfinspect.replay import kernels
from tfinspect.replay.value import Rows, Value

_COLUMNS_MOST = 1 << 12
_CELLS_MOST = 1 << 18
_SOURCES_MOST = 4
_SLICE_MASKS = ("new_axis", "ellipsis", "shrink_axis")
_DENSIFIERS = re.compile("Dense|Segment|ToTensor|SparseReduce")


def rows_of(op: Op, inputs: Sequence[Value], shape: tuple[int, ...]) -> Rows | None:
    facts = facts_of(op.type)
    if not shape or not facts.keeps_rows:
        return None
    for position, value in enumerate(inputs):
        rows = value.rows
        if rows is None or rows.axis is None:
            continue
        if found := _moved(op, inputs, position, rows, rows.axis, shape):
            return found
    for value in inputs:
        if (rows := value.rows) and rows.axis is None:
            densifies = value.shape[:1] != shape[:1] or _DENSIFIERS.search(op.type)
            placed = densifies and rows.size in (None, shape[0])
            return Rows(0, shape[0], rows.offset) if placed else rows
    return None


def rows_of_noise(op: Op, shape: tuple[int, ...], batch: Rows | None) -> Rows | None:
    """Noise comes from a shape alone, but is drawn for the batch if it has its length."""
    is_noise = "Random" in op.type or "TruncatedNormal" in op.type
    return batch if is_noise and batch and shape[:1] == (batch.size,) else None


def _moved(
    op: Op, inputs: Sequence[Value], position: int, rows: Rows, axis: int, shape: tuple[int, ...]
) -> Rows | None:
    before, flow = inputs[position].shape, facts_of(op.type).flow
    length = before[axis]
    if op.type == "Reshape":
        return _reshaped(rows, math.prod(before[:axis]), shape)
    if flow in ("each", "select") and op.type != "Select":
        axis += len(shape) - len(before)
    elif flow == "reduce":
        reduced = reduced_axes(inputs)
        if axis in reduced:
            return None
        if len(shape) < len(before):
            axis -= sum(other < axis for other in reduced)
    elif op.type == "Transpose":
        axis = tf_private.view(inputs[1].tensor).tolist().index(axis)
    elif op.type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3") and axis >= len(before) - 2:
        flag = ("transpose_a", "transpose_b", "adj_x", "adj_y")[position::2]
        flipped = any(op.attrs.get(name) for name in flag)
        if ((axis == len(before) - 1) != flipped) != (position == 1):
            return None  # The batch axis is the one that is summed over.
        axis = len(shape) - 2 + position
    elif op.type == "Einsum":
        operands, _, result = tf.compat.as_str(op.attrs["equation"]).partition("->")
        letters = operands.split(",")[position]
        if "." not in letters[: axis + 1]:
            axis = result.find(letters[axis])
            if axis < 0:
                return None
    elif op.type in ("ExpandDims", "Pack"):
        added = op.attrs["axis"] if op.type == "Pack" else int(inputs[1].tensor)
        axis += added % len(shape) <= axis
    elif op.type.startswith("FusedBatchNorm") and len(shape) < len(before):
        return None
    elif op.type == "StridedSlice":
        axis = _sliced_axes(op, inputs[1].shape[0], len(before)).get(axis, -1)
    elif op.type in ("Unpack", "Squeeze"):
        removed = _removed_axes(op, before)
        if axis in removed:
            return None
        axis -= sum(other < axis for other in removed)
    if not (0 <= axis < len(shape) and shape[axis] == length):
        if flow != "mix" or shape.count(length) != 1:
            return None
        axis = shape.index(length)
    return rows._replace(axis=axis)


def _removed_axes(op: Op, before: tuple[int, ...]) -> list[int]:
    if op.type == "Unpack":
        return [op.attrs["axis"] % len(before)]
    named = [axis % len(before) for axis in op.attrs.get("squeeze_dims", ())]
    return named or [axis for axis, length in enumerate(before) if length == 1]


def _sliced_axes(op: Op, entries: int, rank: int) -> dict[int, int]:
    """Where each axis that a slice such as `x[..., None, 0]` keeps ends up."""
    new, ellipsis, shrink = (op.attrs.get(f"{name}_mask", 0) for name in _SLICE_MASKS)
    named = sum(not (new | ellipsis) >> entry & 1 for entry in range(entries))
    kept: dict[int, int] = {}
    source = target = 0
    for entry in range(entries + 1):
        if entry == entries or ellipsis >> entry & 1:
            whole = rank - source if entry == entries else rank - named
        elif new >> entry & 1:
            whole, target = 0, target + 1
        else:
            whole = int(not shrink >> entry & 1)
            source += not whole
        kept.update(zip(range(source, source + whole), itertools.count(target)))
        source, target = source + whole, target + whole
    return kept


def _reshaped(rows: Rows, outer: int, shape: tuple[int, ...]) -> Rows | None:
    if not rows.size:
        return None
    leading = 1
    for axis, length in enumerate(shape):
        if leading == outer and length and length % rows.size == 0:
            return rows._replace(axis=axis, stride=length // rows.size)
        leading *= length
    return None


def reduced_axes(inputs: Sequence[Value]) -> tuple[int, ...]:
    rank = max(len(inputs[0].shape), 1)
    return tuple({int(axis) % rank for axis in tf_private.view(inputs[1].tensor).flat})


def marked(mask: Array, rows: Rows | None) -> Array | None:
    """For each row of this replica, whether the mask touches it."""
    if rows is None or rows.axis is None or rows.axis >= mask.ndim:
        return None
    others = tuple(axis for axis in range(mask.ndim) if axis != rows.axis)
    touched: Array = np.any(np.any(mask, axis=others).reshape(-1, rows.stride), axis=1)
    return touched


def batch_rows(mask: Array, rows: Rows | None) -> tuple[int, ...] | None:
    touched = marked(mask, rows)
    if touched is None or rows is None:
        return None
    return tuple((np.flatnonzero(touched) + rows.offset).tolist())


def first_cells(leaf: int, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Number the columns of a batch tensor, which lie along its last axis."""
    width = shape[-1] if len(shape) > 1 else 1
    if not shape or width > _COLUMNS_MOST:
        return ()
    numbers = leaf * _COLUMNS_MOST + 1 + np.arange(width, dtype=np.int32)
    return (np.broadcast_to(numbers, shape),)


def cells_of(op: Op, inputs: Sequence[Value], slot: int, out: Value) -> tuple[Array, ...]:
    flow = facts_of(op.type).flow
    sources = inputs[1:] if flow == "select" else inputs
    if not any(value.cells for value in sources):
        return ()
    if flow in ("each", "select"):
        if any(value.rows and not value.cells for value in sources):
            return ()  # It is mixed with what a layer made of many columns.
        same = [cells for value in sources if value.shape == out.shape for cells in value.cells]
        return tuple({id(cells): cells for cells in same}.values())[:_SOURCES_MOST]
    if flow != "move" or math.prod(out.shape) > _CELLS_MOST or not out.tensor.dtype.is_floating:
        return ()
    numbers = {position: value.cells[0] for position, value in enumerate(inputs) if value.cells}
    moved = kernels.move(op, [value.tensor for value in inputs], numbers, slot)
    return () if moved is None else (moved,)


def cells_under(mask: Array, sources: Sequence[Array]) -> tuple[tuple[int, int], ...]:
    """The (batch tensor, column) pairs behind the masked elements."""
    numbers = {int(n) for cells in sources for n in np.unique(cells[mask]) if n}
    return tuple(divmod(number - 1, _COLUMNS_MOST) for number in sorted(numbers))
