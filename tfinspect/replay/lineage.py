"""Tell, element by element, which birth each non-finite value of a tensor goes back to.

Doing this while the values are at hand is what lets blame work later without them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.record import Array, Birth, as_real, is_numeric
from tfinspect.record.ops import Flow
from tfinspect.replay import kernels, rows
from tfinspect.replay.value import Taint, Value

BIRTHS_MOST = 6
"""How many births of NaNs, and how many of infinities, are followed through one tensor."""
_COLUMNS_MOST = 1 << 12
_CELLS_MOST = 1 << 18
_SOURCES_MOST = 4
_EVERYWHERE = np.ones((), bool)


@dataclass(slots=True)
class OpOutput:
    """One output of an op, with the inputs that it was computed from."""

    op: Op
    inputs: Sequence[Value]
    slot: int
    value: Value
    array: Array

    @property
    def flow(self) -> Flow:
        if self.op.type == "BiasAdd" and self.op.attrs.get("data_format") in ("NCHW", b"NCHW"):
            return "mix"
        return self.op.facts.flow


def trace_back(output: OpOutput, births: list[Birth], source: Any) -> Taint:
    """The birth of each non-finite element of an output. New births are added to `births`.

    `source` says what kind of birth a new one is, if the op did not compute it.
    """
    summary = output.value.summary
    assert summary is not None
    taint: Taint = {}
    for nan, count in ((True, summary.nan), (False, summary.inf)):
        if count:
            taint |= _of_kind(output, nan, count == summary.size, births, source)
    return taint


def _of_kind(output: OpOutput, nan: bool, whole: bool, births: list[Birth], source: Any) -> Taint:
    """`trace_back` for the NaNs, or for the infinities. `whole` says that all elements are such."""
    carriers = _carriers(output, nan, births)
    distinct = {birth for _, birth in carriers}
    constants = [i for i, value in enumerate(output.inputs) if _is_constant(value, nan)]
    flow = output.flow
    if len(distinct) == 1 and not constants:
        flooded = whole and nan and flow != "select" and any(v.is_all_nan for v in output.inputs)
        if flooded or flow in ("move", "mix"):
            return dict.fromkeys(distinct)

    bad = _kind_mask(output.array, nan)
    left = bad
    masks: dict[int, Array] = {}
    for position, birth in carriers:
        hit = bad & reach(output, position, mask_of(output.inputs[position], birth, nan))
        if hit.any():
            masks[birth] = masks[birth] | hit if birth in masks else hit
            left = left & ~hit
    if left.any():
        if carriers and flow == "mix":  # It may mix rows, as a product of a batch with itself does.
            masks = {birth: masks.get(birth, left) | left for birth in distinct}
        else:
            masks[len(births)] = left
            births.append(_birth(output, left, nan, births, constants, source))
    if len(masks) == 1:
        return dict.fromkeys(masks)
    return {birth: masks[birth] for birth in worth_keeping(masks, births)}


def worth_keeping(numbers: Iterable[int], births: Sequence[Birth]) -> list[int]:
    """The earliest births, since the first gets the blame, and all that came with the batch."""
    ranked = enumerate(sorted(numbers))
    return [n for rank, n in ranked if rank < BIRTHS_MOST or births[n].source == "input"]


def _birth(
    output: OpOutput, born: Array, nan: bool, births: list[Birth], constants: list[int], source: Any
) -> Birth:
    """The birth of the masked elements, which no input handed on as they are."""
    parents: set[int] = set()
    if nan:
        infinite = _carriers(output, False, births)
        for position, birth in infinite:
            if (
                born & reach(output, position, mask_of(output.inputs[position], birth, False))
            ).any():
                parents.add(birth)
        if not parents and output.flow == "mix":
            parents = {birth for _, birth in infinite}
    passed_on = any(
        (born & reach(output, position, mask_of(output.inputs[position], None, nan))).any()
        for position in constants
    )
    if source is None or (source == "adapted" and not passed_on):
        source = "constant" if passed_on else "op"
    source = "variable" if source == "adapted" else source
    return located(Birth(output.value.serials[0], 0, source, tuple(sorted(parents))), output, born)


def located(birth: Birth, output: OpOutput, born: Array) -> Birth:
    """The same birth, described by the masked elements of its output."""
    element = tuple(int(i) for i in np.unravel_index(np.argmax(born), born.shape))
    return replace(
        birth,
        result=float(as_real(output.array)[element]),
        count=int(np.count_nonzero(born)),
        element=element,
        operands=_operands(output, element),
        rows=rows.batch_rows(born, output.value.rows),
        cells=cells_under(born, _blamed_cells(output)),
    )


def _blamed_cells(output: OpOutput) -> Sequence[Array]:
    """The columns behind an output. Of a division by 0, only the divisor's are to blame."""
    if output.op.facts.passes == "quotient" and len(output.inputs) == 2:
        divisor = output.inputs[1]
        if divisor.summary and divisor.summary.zero:
            return [np.broadcast_to(each, output.array.shape) for each in divisor.cells]
    return output.value.cells


def _carriers(output: OpOutput, nan: bool, births: list[Birth]) -> list[tuple[int, int]]:
    """Each input's position with each birth of this kind that it holds."""
    return [
        (position, birth)
        for position, value in enumerate(output.inputs)
        for birth in value.taint
        if births[birth].nan == nan
    ]


def _is_constant(value: Value, nan: bool) -> bool:
    """Whether it holds non-finite values that are not born yet."""
    summary = value.summary
    return bool(summary and (summary.nan if nan else summary.inf) and not value.taint)


def _kind_mask(array: Array, nan: bool) -> Array:
    return np.asarray((np.isnan if nan else np.isinf)(as_real(array)))


def mask_of(value: Value, birth: int | None, nan: bool) -> Array:
    """The elements of a value that a birth accounts for or, with no birth, all of that kind."""
    mask = None if birth is None else value.taint[birth]
    if mask is not None:
        return mask
    if value.summary is None or value.tensor is None:
        return _EVERYWHERE
    return _kind_mask(tf_private.view(value.tensor), nan)


def reach(output: OpOutput, position: int, mask: Array) -> Array:
    """The output elements that the masked elements of one input can have affected."""
    flow, inputs, shape = output.flow, output.inputs, output.array.shape
    if mask is _EVERYWHERE or flow == "each":
        return mask
    if flow == "select":
        picks_first = tf_private.view(inputs[0].tensor)
        if output.op.type == "Select":  # Its condition may be a vector over the first axis.
            picks_first = picks_first.reshape(
                picks_first.shape + (1,) * (len(shape) - picks_first.ndim)
            )
        if position == 0:
            return mask.reshape(picks_first.shape)
        return np.asarray(mask & (picks_first if position == 1 else ~picks_first))
    if flow == "last_axis" and position == 0:
        return np.asarray(mask.any(axis=-1, keepdims=True))
    if flow == "reduce" and position == 0:
        return np.asarray(mask.any(axis=rows.reduced_axes(inputs))).reshape(shape)
    if flow == "move":
        tensors = [value.tensor for value in inputs]
        if (moved := kernels.move(output.op, tensors, {position: mask}, output.slot)) is not None:
            return np.asarray(moved != 0)
    touched, layout = rows.batch_rows(mask, inputs[position].rows), output.value.rows
    if touched is None or layout is None or layout.axis is None:
        return _EVERYWHERE
    owners = layout.owners_along()
    spread = [-1 if axis == layout.axis else 1 for axis in range(len(shape))]
    return np.asarray(np.isin(owners + layout.offset, touched) | (owners < 0)).reshape(spread)


def _operands(output: OpOutput, element: tuple[int, ...]) -> tuple[float, ...]:
    """What the op computed an element from. See `Birth.operands`."""
    inputs, flow, shape = output.inputs, output.flow, output.array.shape
    if not inputs or any(value.tensor is None or value.summary is None for value in inputs):
        return ()
    if (indexing := output.op.facts.indexing) and indexing.kind == "classes":
        return float(tf_private.view(inputs[1].tensor)[element[0]]), float(inputs[0].shape[-1])
    if flow not in ("each", "last_axis", "reduce"):
        return ()
    arrays = [tf_private.view(value.tensor) for value in inputs]
    if not all(map(is_numeric, arrays)):
        return ()
    if flow == "each":
        picked = (np.asarray(np.broadcast_to(array, shape)[element]) for array in arrays)
        return tuple(float(as_real(operand)) for operand in picked)
    axes = rows.reduced_axes(inputs) if flow == "reduce" else (arrays[0].ndim - 1,)
    kept = iter(element)
    place: list[int | slice] = []
    for axis in range(arrays[0].ndim):
        index = next(kept) if axis not in axes or len(shape) == arrays[0].ndim else 0
        place.append(slice(None) if axis in axes else index)
    group = as_real(np.asarray(arrays[0][tuple(place)]))
    return (float(group.min()), float(group.max())) if group.size else ()


# Which columns of the batch a value was computed from directly.


def first_cells(leaf: int, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Number the columns of a batch tensor, which lie along its last axis."""
    width = shape[-1] if len(shape) > 1 else 1
    if not shape or width > _COLUMNS_MOST:
        return ()
    numbers = leaf * _COLUMNS_MOST + 1 + np.arange(width, dtype=np.int32)
    return (np.broadcast_to(numbers, shape),)


def cells_of(op: Op, inputs: Sequence[Value], slot: int, out: Value) -> tuple[Array, ...]:
    """For each element of an output, the numbers of the batch's columns that it comes from.

    Only elementwise ops and moves keep them, so they are lost at the first dense layer.
    """
    flow = op.facts.flow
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
