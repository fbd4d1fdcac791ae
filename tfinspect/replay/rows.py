"""Follow the rows of the batch through ops, so that a bad element can be put down to a sample.

Each tensor that is computed from the batch gets a `RowLayout`, which says where its rows lie. This
module has the rules by which an op's output gets one from its inputs.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array
from tfinspect.replay import kernels
from tfinspect.replay.value import RowLayout, Value

_REORDERED_MOST = 1 << 22
_SLICE_MASKS = ("new_axis", "ellipsis", "shrink_axis")


def rows_of(
    op: Op, inputs: Sequence[Value], outputs: Sequence[Tensor], slot: int
) -> RowLayout | None:
    """Where the rows lie in one output of an op. `None` if it has none, or that is not known."""
    shape, facts = tf_private.shape_of(outputs[slot]), op.facts
    layouts = [value.rows for value in inputs if value.rows]
    if not layouts:
        return None
    if all(rows.only is not None for rows in layouts):
        if op.type in ("Pack", "ConcatV2") and len({rows.only for rows in layouts}) > 1:
            return _reordered(op, inputs, slot, shape) or layouts[0].single(-1)
        return layouts[0] if len({rows.only for rows in layouts}) == 1 else layouts[0].single(-1)
    if facts.uneven:
        return _of_uneven(op, inputs, outputs, slot)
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
    return _after_unplaced(inputs, shape) if shape else None


def of_part(rows: RowLayout | None, index: int | slice) -> RowLayout | None:
    """Where the rows lie in `tensor[index]`."""
    if rows is None or rows.axis is None:
        return rows
    if isinstance(index, slice):
        return rows if rows.axis else rows.owned_by(0, rows.owners_along()[index])
    if rows.axis:
        return rows._replace(axis=rows.axis - 1)
    return rows.single(int(index // rows.stride if rows.owners is None else rows.owners[index]))


def of_joined(
    pieces: Sequence[tuple[int | slice, RowLayout | None]], length: int
) -> RowLayout | None:
    """Where the rows lie in a tensor that is put together along its first axis."""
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


def _with_owners(rows: RowLayout, owners: Array, axis: int) -> RowLayout:
    is_single = owners.min() == owners.max() and len(owners) != rows.size
    return rows.single(int(owners[0])) if is_single else rows.owned_by(axis, owners)


def _reordered(
    op: Op, inputs: Sequence[Value], slot: int, shape: tuple[int, ...]
) -> RowLayout | None:
    """The rows of an op that picks, joins or repeats them, found by running it on their numbers."""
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


def rows_of_noise(op: Op, shape: tuple[int, ...], batch: RowLayout | None) -> RowLayout | None:
    """Random numbers are taken to be drawn for the batch if they have its length."""
    return batch if op.facts.random and batch and shape[:1] == (batch.size,) else None


def _moved(
    op: Op,
    inputs: Sequence[Value],
    position: int,
    rows: RowLayout,
    axis: int,
    shape: tuple[int, ...],
) -> RowLayout | None:
    """Where the batch axis of one input ends up in an output of this shape."""
    before, flow, rule = inputs[position].shape, op.facts.flow, op.facts.axes
    length = before[axis]
    if not shape:
        return None
    if rule == "reshape":
        return _reshaped(rows, math.prod(before[:axis]), shape)
    if flow in ("each", "select") and op.type != "Select":
        axis += len(shape) - len(before)
    elif flow == "reduce":
        reduced = reduced_axes(inputs)
        if axis in reduced:
            return None
        if len(shape) < len(before):
            axis -= sum(other < axis for other in reduced)
    elif rule == "transpose":
        axis = tf_private.view(inputs[1].tensor).tolist().index(axis)
    elif rule == "matmul" and axis >= len(before) - 2:
        flag = ("transpose_a", "transpose_b", "adj_x", "adj_y")[position::2]
        flipped = any(op.attrs.get(name) for name in flag)
        if ((axis == len(before) - 1) != flipped) != (position == 1):
            return None  # The batch axis is the one that is summed over.
        axis = len(shape) - 2 + position
    elif rule == "einsum":
        operands, _, result = tf.compat.as_str(op.attrs["equation"]).partition("->")
        letters = operands.split(",")[position]
        if "." not in letters[: axis + 1]:
            axis = result.find(letters[axis])
            if axis < 0:
                return None
    elif rule == "gather":
        along = int(inputs[2].tensor) % len(inputs[0].shape)
        if position == 0 and axis == along:
            return None
        if position == 0 and axis > along:
            axis += len(shape) - len(before)
        elif position == 1 and axis >= op.attrs.get("batch_dims", 0):
            axis += along - op.attrs.get("batch_dims", 0)
    elif rule in ("gather_nd", "reverse") and _reorders(op, inputs, position, axis):
        return None
    elif rule == "insert":
        added = op.attrs["axis"] if "axis" in op.attrs else int(inputs[1].tensor)
        axis += added % len(shape) <= axis
    elif rule == "statistics" and len(shape) < len(before):
        return None
    elif rule == "slice":
        if (tf_private.view(inputs[3].tensor) < 0).any():
            return None  # It may reverse them.
        axis = _sliced_axes(op, inputs[1].shape[0], len(before)).get(axis, -1)
    elif rule == "remove":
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
    """Whether the op changes the order of the entries along an axis of one input."""
    if op.facts.axes == "gather_nd":
        return position == 0 and axis < inputs[1].shape[-1]
    return axis in tf_private.view(inputs[-1].tensor).ravel() % len(inputs[0].shape)


def _removed_axes(op: Op, before: tuple[int, ...]) -> list[int]:
    if "axis" in op.attrs:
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


def _reshaped(rows: RowLayout, outer: int, shape: tuple[int, ...]) -> RowLayout | None:
    """The rows after a reshape. `outer` is the product of the lengths before the batch axis."""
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


def numbers(rows: RowLayout | None, shape: tuple[int, ...]) -> Array | None:
    """For each element of a tensor, its row in the whole batch, or -1."""
    if rows is not None and rows.only is not None and rows.only >= 0:
        return np.broadcast_to(rows.only + rows.offset, shape)
    if rows is None or rows.axis is None or rows.axis >= len(shape):
        return None
    owners = rows.owners_along()
    spread = [-1 if axis == rows.axis else 1 for axis in range(len(shape))]
    return np.broadcast_to(np.where(owners < 0, -1, owners + rows.offset).reshape(spread), shape)


def batch_rows(mask: Array, rows: RowLayout | None) -> tuple[int, ...] | None:
    """The rows that a mask touches. `None` if it touches anything that belongs to no one row."""
    if rows is not None and rows.only is not None:
        return None if rows.only < 0 else (rows.only + rows.offset,) * bool(mask.any())
    if rows is None or rows.axis is None or rows.axis >= mask.ndim:
        return None
    others = tuple(axis for axis in range(mask.ndim) if axis != rows.axis)
    touched = np.unique(rows.owners_along()[np.any(mask, axis=others)])
    return None if -1 in touched else tuple((touched + rows.offset).tolist())


# Where rows differ in length: ragged and sparse tensors, and text.


def of_parts(parts: Sequence[Tensor], rows: RowLayout) -> list[RowLayout]:
    """The rows in each part of a ragged or sparse tensor, whose first axis has `rows`."""
    shapes = [tf_private.shape_of(part) for part in parts]
    owners = np.arange(rows.size or 0) if rows.axis != 0 else rows.owners_along()
    found = _sparse_owners(parts, shapes, owners) or _ragged_owners(parts, shapes, owners)
    return [
        rows.owned_by(0, found[slot]) if slot in found else rows.unplaced
        for slot in range(len(parts))
    ]


def _sparse_owners(
    parts: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], owners: Array
) -> dict[int, Array]:
    """The row of each entry, by part, if the parts are indices, values and a dense shape."""
    if len(parts) != 3 or shapes[0] != shapes[1] + shapes[2] or len(shapes[0]) != 2:
        return {}
    if not parts[0].dtype.is_integer or tf_private.view(parts[2])[0] != len(owners):
        return {}
    return dict.fromkeys((0, 1), np.take(owners, tf_private.view(parts[0])[:, 0], mode="clip"))


def _ragged_owners(
    parts: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], owners: Array
) -> dict[int, Array]:
    """The row of each entry, by part, if the parts are values and row splits, outermost first."""
    lengths, splits = {shape[0] for shape in shapes if shape}, set()
    for slot, part in enumerate(parts):
        if part.dtype.is_integer and shapes[slot] == (len(owners) + 1,):
            bounds = tf_private.view(part)
            is_followed = not lengths.isdisjoint((bounds[-1], bounds[-1] + 1))
            if bounds[0] == 0 and is_followed and (np.diff(bounds) >= 0).all():
                owners = np.repeat(owners, np.diff(bounds))
                splits.add(slot)
    values = (slot for slot, shape in enumerate(shapes) if shape[:1] == (len(owners),))
    return {slot: owners for slot in values if splits and slot not in splits}


def _of_uneven(
    op: Op, inputs: Sequence[Value], outputs: Sequence[Tensor], slot: int
) -> RowLayout | None:
    """`rows_of` for an op that takes such tensors apart or puts them together."""
    shape = tf_private.shape_of(outputs[slot])
    known = [value.rows for value in inputs if value.rows and value.rows.only is None]
    if not (known and shape):
        return None
    if op.type == "Where":
        if known[0].axis is None:
            return known[0]
        places = tf_private.view(outputs[0])[:, known[0].axis]
        return known[0].owned_by(0, known[0].owners_along()[places])
    if (position := op.facts.segment_ids) is not None and inputs[position].rows:
        return _of_segments(op, inputs[position], shape[0])
    if op.facts.segment_ids is not None and not op.facts.keeps_rows:
        return None
    if op.facts.uneven == "dense":
        shuffled = (rows.owners is not None and (np.diff(rows.owners) < 0).any() for rows in known)
        return None if any(shuffled) else _placed(known[0], shape)
    found = (of_parts(outputs, rows)[slot] for rows in (*known, known[0].unplaced))
    return next((rows for rows in found if rows.axis is not None), known[0].unplaced)


def _after_unplaced(inputs: Sequence[Value], shape: tuple[int, ...]) -> RowLayout | None:
    """A tensor made from row splits and the like has the rows once it has the batch's length."""
    for value in inputs:
        if (rows := value.rows) and rows.axis is None and rows.only is None:
            return (value.shape[:1] != shape[:1] and _placed(rows, shape)) or rows
    return None


def _placed(rows: RowLayout, shape: tuple[int, ...]) -> RowLayout | None:
    """The rows along the first axis, if that has the batch's length."""
    return RowLayout(0, shape[0], rows.offset) if rows.size in (None, shape[0]) else None


def _of_segments(op: Op, ids: Value, count: int) -> RowLayout | None:
    """The rows of a reduction over segments, if each segment lies within one row."""
    rows = ids.rows
    assert rows is not None
    if rows.axis is None or (op.facts.passes == "marks" and len(ids.shape) > 1):
        return _placed(rows, (count,)) if rows.only is None else rows
    numbers, owners = tf_private.view(ids.tensor), rows.owners_along()
    if numbers.shape != owners.shape:
        return None
    if np.array_equal(numbers, owners) and count <= (rows.size or 0):
        return rows.owned_by(0, np.arange(count))  # That includes the rows with no entries.
    if rows.owners is None or op.label.phase == "backward":
        return None
    inside = (numbers >= 0) & (numbers < count)
    found = np.full(count, -1)
    found[numbers[inside]] = owners[inside]
    return rows.owned_by(0, found) if (found[numbers[inside]] == owners[inside]).all() else None
