"""Which row each entry belongs to where rows differ in length: ragged and sparse tensors, text."""

import re
from collections.abc import Sequence

import numpy as np

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array
from tfinspect.replay.value import Rows, Value

_DENSIFIERS = re.compile("Dense|Segment|ToTensor|ToVariant|SparseReduce|Bincount")
_RESTRUCTURERS = re.compile("Ragged|Sparse(?!Softmax)|StringSplit|NGrams|Unicode|Tokenize")


def is_uneven(op: Op) -> bool:
    """Whether the op takes such tensors apart or puts them together."""
    return op.type == "Where" or bool(
        _RESTRUCTURERS.search(op.type) or _segment_ids(op) is not None
    )


def of_parts(parts: Sequence[Tensor], rows: Rows) -> list[Rows]:
    """For the parts of a ragged or sparse tensor, whose first axis has `rows`."""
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
    """The parts are indices, values and the dense shape."""
    if len(parts) != 3 or shapes[0] != shapes[1] + shapes[2] or len(shapes[0]) != 2:
        return {}
    if not parts[0].dtype.is_integer or tf_private.view(parts[2])[0] != len(owners):
        return {}
    return dict.fromkeys((0, 1), np.take(owners, tf_private.view(parts[0])[:, 0], mode="clip"))


def _ragged_owners(
    parts: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], owners: Array
) -> dict[int, Array]:
    """The parts are values, and row splits from the outermost inwards."""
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


def rows_of(op: Op, inputs: Sequence[Value], outputs: Sequence[Tensor], slot: int) -> Rows | None:
    """For an op that `is_uneven`."""
    shape = tf_private.shape_of(outputs[slot])
    known = [value.rows for value in inputs if value.rows and value.rows.only is None]
    if not (known and shape):
        return None
    if op.type == "Where":
        if known[0].axis is None:
            return known[0]
        places = tf_private.view(outputs[0])[:, known[0].axis]
        return known[0].owned_by(0, known[0].owners_along()[places])
    if (position := _segment_ids(op)) is not None and inputs[position].rows:
        return _of_segments(op, inputs[position], shape[0])
    if op.type.startswith("UnsortedSegment"):
        return None
    if _DENSIFIERS.search(op.type):
        shuffled = (rows.owners is not None and (np.diff(rows.owners) < 0).any() for rows in known)
        return None if any(shuffled) else placed(known[0], shape)
    found = (of_parts(outputs, rows)[slot] for rows in (*known, known[0].unplaced))
    return next((rows for rows in found if rows.axis is not None), known[0].unplaced)


def after_unplaced(inputs: Sequence[Value], shape: tuple[int, ...]) -> Rows | None:
    """A tensor made from row splits and the like has the rows once it has the batch's length."""
    for value in inputs:
        if (rows := value.rows) and rows.axis is None and rows.only is None:
            return (value.shape[:1] != shape[:1] and placed(rows, shape)) or rows
    return None


def placed(rows: Rows, shape: tuple[int, ...]) -> Rows | None:
    return Rows(0, shape[0], rows.offset) if rows.size in (None, shape[0]) else None


def _segment_ids(op: Op) -> int | None:
    """Which input says where each entry goes."""
    if "Segment" in op.type and "Grad" not in op.type:
        return 2 if op.type.startswith("Sparse") else 1
    return 0 if op.type in ("Bincount", "DenseBincount") else None


def _of_segments(op: Op, ids: Value, count: int) -> Rows | None:
    rows = ids.rows
    assert rows is not None
    if rows.axis is None or ("Bincount" in op.type and len(ids.shape) > 1):
        return placed(rows, (count,)) if rows.only is None else rows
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
