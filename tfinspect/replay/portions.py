"""Tell which of a birth's elements reached the harm, and which were dropped on the way.

A log may give -inf in every row, of which a `where` keeps one. Only that row is to be named.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tfinspect.record import Array, Birth
from tfinspect.replay import kernels, lineage, rows
from tfinspect.replay.lineage import OpOutput
from tfinspect.replay.value import Born, Portion, Value


def carried(output: OpOutput, births: Sequence[Birth]) -> dict[int, Portion]:
    """The portion of each birth that an output holds. Its taint and decisions must be known."""
    value = output.value
    if output.array.dtype == bool and not value.decided:
        return pooled(output.inputs)  # An assertion may read this test of the values.
    found: dict[int, Portion] = {}
    held = [_births_in(read, births) for read in output.inputs]
    for birth in _births_in(value, births):
        if births[birth].dump == value.serials[0] and births[birth].count > 1:
            found[birth] = _new(output, births[birth], _mask(value, birth, births))
        for position in range(len(output.inputs)):
            if birth in held[position] and (portion := _passed(output, position, birth, births)):
                found[birth] = _joined(found[birth], portion) if birth in found else portion
    return found


def pooled(values: Iterable[Value]) -> dict[int, Portion]:
    """All that these values hold together, no longer element by element."""
    found: dict[int, Portion] = {}
    for value in values:
        for birth, portion in value.portions.items():
            portion = replace(portion, labels=None)
            found[birth] = _joined(found[birth], portion) if birth in found else portion
    return found


def narrowed(harmed: Iterable[Value]) -> Iterator[tuple[int, Birth]]:
    """The births of which only some elements reached these values, described by those alone."""
    for number, portion in pooled(harmed).items():
        if portion.held.any() and not portion.held.all():
            yield number, portion.born.narrowed(portion.held)


def _new(output: OpOutput, birth: Birth, mask: Array) -> Portion:
    """The portion that an op's output holds of a birth in it: all of it."""
    places = np.flatnonzero(mask)
    # A copy without portions, or the value would keep itself alive.
    kept = replace(output, value=replace(output.value, portions={}))

    def narrowed(held: Array) -> Birth:
        chosen = np.zeros(mask.shape, bool)
        chosen.flat[places[held]] = True
        return replace(lineage.located(birth, kept, chosen), dropped=int((~held).sum()))

    labels = np.zeros(mask.shape, np.int32)
    labels.flat[places] = np.arange(1, places.size + 1)
    owners = rows.numbers(output.value.rows, mask.shape)
    born = Born(None if owners is None else owners[mask], narrowed)
    return Portion(born, np.ones(places.size, bool), labels, by_row=owners is not None)


def _mask(value: Value, birth: int, births: Sequence[Birth]) -> Array:
    """The elements that hold a birth, the NaN that it became, or what that decided."""
    heirs = {n for n in _births_in(value, births) if n == birth or birth in births[n].parents}
    masks = [lineage.mask_of(value, n, births[n].nan) for n in heirs.intersection(value.taint)]
    masks += [mask for decision, mask in value.decided.items() if decision.birth in heirs]
    return np.broadcast_to(functools.reduce(np.logical_or, masks), value.shape)


def _passed(output: OpOutput, position: int, birth: int, births: Sequence[Birth]) -> Portion | None:
    """What an output holds of one input's portion of a birth."""
    read = output.inputs[position]
    portion = read.portions.get(birth)
    if portion is None or (portion.labels is None and not portion.by_row):
        return portion
    before = _mask(read, birth, births)
    hit = _mask(output.value, birth, births)
    if output.flow != "mix":  # That may spread a row to the others, as batch statistics do.
        hit = hit & lineage.reach(output, position, before)
    if not hit.any():
        return None
    if (labels := _labels_after(output, position, portion.labels)) is not None:
        labels = np.where(hit, labels, 0)
        held = np.bincount(labels.ravel(), minlength=portion.held.size + 1)[1:] > 0
        owners = rows.numbers(output.value.rows, hit.shape)
        if owners is None or portion.born.owners is None:
            return Portion(portion.born, held, labels, by_row=False)
        in_own_rows = np.array_equal(
            owners[labels > 0], portion.born.owners[labels[labels > 0] - 1]
        )
        return Portion(portion.born, held, labels, in_own_rows)
    had, has = rows.batch_rows(before, read.rows), rows.batch_rows(hit, output.value.rows)
    if portion.by_row and portion.born.owners is not None and had and has and set(has) <= set(had):
        held = portion.held & np.isin(portion.born.owners, has)
        if held.any():
            return Portion(portion.born, held, None, by_row=len(has) > 1)
    return Portion(portion.born, portion.held, None, by_row=False)


def _births_in(value: Value, births: Sequence[Birth]) -> set[int]:
    """The births that a value holds or was decided by, and the infinities that they came from."""
    own = {*value.taint, *(decision.birth for decision in value.decided)}
    return own.union(*(births[birth].parents for birth in own))


def _labels_after(output: OpOutput, position: int, labels: Array | None) -> Array | None:
    """An input's labels as they lie in the output, if the op keeps elements apart."""
    if labels is None or output.flow not in ("each", "select", "move"):
        return None
    if output.flow != "move":
        return labels if output.op.type != "Select" or position else None
    tensors = [value.tensor for value in output.inputs]
    return kernels.move(output.op, tensors, {position: labels}, output.slot)


def _joined(one: Portion, other: Portion) -> Portion:
    if one is other:  # As in most of a step, once a NaN has spread.
        return one
    labels = None
    if one.labels is not None and other.labels is not None:
        clash = (one.labels != other.labels) & (one.labels > 0) & (other.labels > 0)
        labels = None if clash.any() else np.maximum(one.labels, other.labels)
    return Portion(one.born, one.held | other.held, labels, one.by_row and other.by_row)
