"""Follow the batch's columns through the ops that work on them directly."""

import math
from collections.abc import Sequence

import numpy as np

from tfinspect.graph.body import Op
from tfinspect.record import Array
from tfinspect.record.ops import facts_of
from tfinspect.replay import kernels
from tfinspect.replay.value import Value

_COLUMNS_MOST = 1 << 12
_CELLS_MOST = 1 << 18
_SOURCES_MOST = 4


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
