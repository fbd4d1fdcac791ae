"""Follow the rows of the batch through ops."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array
from tfinspect.record.ops import facts_of
from tfinspect.replay import kernels, uneven
from tfinspect.replay.value import Rows, Value

_REORDERED_MOST = 1 << 22
_SLICE_MASKS = ("new_axis", "ellipsis", "shrink_axis")


def rows_of(op: Op, inputs: Sequence[Value], outputs: Sequence[Tensor], slot: int) -> Rows | None:
    shape, facts = tf_private.shape_of(outputs[slot]), facts_of(op.type)
    layouts = [value.rows for value in inputs if value.rows]
    if not layouts:
        return None
    if all(rows.only is not None for rows in layouts):
        if op.type in ("Pack", "ConcatV2") and len({rows.only for rows in layouts}) > 1:
            return _reordered(op, inputs, slot, shape) or layouts[0].single(-1)
        return layouts[0] if len({rows.only for rows in layouts}) == 1 else layouts[0].single(-1)
    if uneven.is_uneven(op):
        return uneven.rows_of(op, inputs, outputs, slot)
    if not facts.keeps_rows:
        return None
    for position, value in enumerate(inputs):
        if value.rows is None or value.rows.axis is None:
            continue
        found = _moved(op, inputs, position, value.rows, value.rows.axis, shape)
        if found is None and facts.flow == "move":
            is_splits = outputs[slot].dtype.is_integer and shape == ((value.rows.size or 0) + 1,)
            found = value.rows.unplaced if is_splits else _reordered(op, inputs, slot, shape)
        if found:
            return found
    return uneven.after_unplaced(inputs, shape) if shape else None


def of_part(rows: Rows | None, index: int | slice) -> Rows | None:
    """Of `tensor[index]`."""
    if rows is None or rows.axis is None:
        return rows
    if isinstance(index, slice):
        return rows if rows.axis else rows.owned_by(0, rows.owners_along()[index])
    if rows.axis:
        return rows._replace(axis=rows.axis - 1)
    return rows.single(int(index // rows.stride if rows.owners is None else rows.owners[index]))


def of_joined(pieces: Sequence[tuple[int | slice, Rows | None]], length: int) -> Rows | None:
    """Of a tensor that is put together along its first axis."""
    known = [(index, rows) for index, rows in pieces if rows]
    if not known:
        return None
    index, first = known[0]
    if first.axis is not None and (isinstance(index, int) or first.axis):
        return first._replace(axis=first.axis + isinstance(index, int))
    owners = np.full(length, -1)
    for index, rows in known:
        if rows.only is not None:
            owners[index] = rows.only
        elif rows.axis == 0 and isinstance(index, slice):
            owners[index] = rows.owners_along()
    return _with_owners(first, owners, 0) if owners.max(initial=-1) >= 0 else None


def _with_owners(rows: Rows, owners: Array, axis: int) -> Rows:
    is_single = owners.min() == owners.max() and len(owners) != rows.size
    return rows.single(int(owners[0])) if is_single else rows.owned_by(axis, owners)


def _reordered(op: Op, inputs: Sequence[Value], slot: int, shape: tuple[int, ...]) -> Rows | None:
    """For an op that picks, joins or repeats rows: let it move their numbers."""
    sizes = [math.prod(shape), *(math.prod(value.shape) for value in inputs)]
    if not sizes[0] or max(sizes) > _REORDERED_MOST:
        return None
    layouts = {i: v.rows._replace(offset=0) for i, v in enumerate(inputs) if v.rows}
    owners = {i: numbers(rows, inputs[i].shape) for i, rows in layouts.items()}
    marks = {i: each + 1 for i, each in owners.items() if each is not None}
    moved = kernels.move(op, [value.tensor for value in inputs], marks, slot)
    if moved is None or not moved.any():
        return None
    rows = inputs[min(marks)].rows
    assert rows is not None
    if not shape:
        return rows.single(int(moved) - 1)
    for axis in range(len(shape)):
        along = moved.max(tuple(a for a in range(len(shape)) if a != axis), keepdims=True)
        if ((moved == along) | (moved == 0)).all():
            return _with_owners(rows, along.ravel() - 1, axis)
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
    if not shape:
        return None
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
    elif op.type == "GatherV2":
        along = int(inputs[2].tensor) % len(inputs[0].shape)
        if position == 0 and axis == along:
            return None
        if position == 0 and axis > along:
            axis += len(shape) - len(before)
        elif position == 1 and axis >= op.attrs.get("batch_dims", 0):
            axis += along - op.attrs.get("batch_dims", 0)
    elif op.type in ("GatherNd", "ReverseV2", "Roll") and _reorders(op, inputs, position, axis):
        return None
    elif op.type in ("ExpandDims", "Pack"):
        added = op.attrs["axis"] if op.type == "Pack" else int(inputs[1].tensor)
        axis += added % len(shape) <= axis
    elif op.type.startswith("FusedBatchNorm") and len(shape) < len(before):
        return None
    elif op.type == "StridedSlice":
        if (tf_private.view(inputs[3].tensor) < 0).any():
            return None  # It may reverse them.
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


def _reorders(op: Op, inputs: Sequence[Value], position: int, axis: int) -> bool:
    if op.type == "GatherNd":
        return position == 0 and axis < inputs[1].shape[-1]
    return axis in tf_private.view(inputs[-1].tensor).ravel() % len(inputs[0].shape)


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
    count = rows.size if rows.owners is None else len(rows.owners)
    if not count:
        return None
    leading = 1
    for axis, length in enumerate(shape):
        if leading == outer and length and length % count == 0:
            if rows.owners is not None:
                return rows.owned_by(axis, np.repeat(rows.owners, length // count))
            return rows._replace(axis=axis, stride=length // count)
        leading *= length
    return None


def reduced_axes(inputs: Sequence[Value]) -> tuple[int, ...]:
    rank = max(len(inputs[0].shape), 1)
    return tuple({int(axis) % rank for axis in tf_private.view(inputs[1].tensor).flat})


def numbers(rows: Rows | None, shape: tuple[int, ...]) -> Array | None:
    """For each element of a tensor, its row in the whole batch, or -1."""
    if rows is not None and rows.only is not None and rows.only >= 0:
        return np.broadcast_to(rows.only + rows.offset, shape)
    if rows is None or rows.axis is None or rows.axis >= len(shape):
        return None
    owners = rows.owners_along()
    spread = [-1 if axis == rows.axis else 1 for axis in range(len(shape))]
    return np.broadcast_to(np.where(owners < 0, -1, owners + rows.offset).reshape(spread), shape)


def batch_rows(mask: Array, rows: Rows | None) -> tuple[int, ...] | None:
    """The rows that a mask touches. `None` if it touches anything that belongs to no one row."""
    if rows is not None and rows.only is not None:
        return None if rows.only < 0 else (rows.only + rows.offset,) * bool(mask.any())
    if rows is None or rows.axis is None or rows.axis >= mask.ndim:
        return None
    others = tuple(axis for axis in range(mask.ndim) if axis != rows.axis)
    touched = np.unique(rows.owners_along()[np.any(mask, axis=others)])
    return None if -1 in touched else tuple((touched + rows.offset).tolist())
