"""Tell which of a birth's elements reached the harm, and which were dropped on the way.

A log may give -inf in every row, of which a `where` keeps one. Only that row is to be named.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tfinspect.record import Array, Birth
from tfinspect.replay import kernels, lineage, rows
from tfinspect.replay.lineage import Output
from tfinspect.replay.value import Born, Share, Value


def carried(output: Output, births: Sequence[Birth]) -> dict[int, Share]:
    """The shares of an output whose taint and decisions are known."""
    value = output.value
    if output.array.dtype == bool and not value.decided:
        return pooled(output.inputs)  # An assertion may read this test of the values.
    found: dict[int, Share] = {}
    held = [_births_in(read, births) for read in output.inputs]
    for birth in _births_in(value, births):
        if births[birth].dump == value.serials[0] and births[birth].count > 1:
            found[birth] = _new(output, births[birth], _mask(value, birth, births))
        for position in range(len(output.inputs)):
            if birth in held[position] and (share := _passed(output, position, birth, births)):
                found[birth] = _joined(found[birth], share) if birth in found else share
    return found


def pooled(values: Iterable[Value]) -> dict[int, Share]:
    """All that these values hold together, no longer element by element."""
    found: dict[int, Share] = {}
    for value in values:
        for birth, share in value.shares.items():
            share = replace(share, labels=None)
            found[birth] = _joined(found[birth], share) if birth in found else share
    return found


def narrowed(harmed: Iterable[Value]) -> Iterator[tuple[int, Birth]]:
    """The births of which only some elements reached these values, described by those alone."""
    for number, share in pooled(harmed).items():
        if share.held.any() and not share.held.all():
            yield number, share.born.narrowed(share.held)


def _new(output: Output, birth: Birth, mask: Array) -> Share:
    places = np.flatnonzero(mask)
    # A copy without shares, or the value would keep itself alive.
    kept = replace(output, value=replace(output.value, shares={}))

    def narrowed(held: Array) -> Birth:
        chosen = np.zeros(mask.shape, bool)
        chosen.flat[places[held]] = True
        return replace(lineage.located(birth, kept, chosen), dropped=int((~held).sum()))

    labels = np.zeros(mask.shape, np.int32)
    labels.flat[places] = np.arange(1, places.size + 1)
    owners = rows.numbers(output.value.rows, mask.shape)
    born = Born(None if owners is None else owners[mask], narrowed)
    return Share(born, np.ones(places.size, bool), labels, by_row=owners is not None)


def _mask(value: Value, birth: int, births: Sequence[Birth]) -> Array:
    """The elements that hold a birth, the NaN that it became, or what that decided."""
    heirs = {n for n in _births_in(value, births) if n == birth or birth in births[n].parents}
    masks = [lineage.mask_of(value, n, births[n].nan) for n in heirs.intersection(value.taint)]
    masks += [mask for decision, mask in value.decided.items() if decision.birth in heirs]
    return np.broadcast_to(functools.reduce(np.logical_or, masks), value.shape)


def _passed(output: Output, position: int, birth: int, births: Sequence[Birth]) -> Share | None:
    """What an output holds of one input's share."""
    read = output.inputs[position]
    share = read.shares.get(birth)
    if share is None or (share.labels is None and not share.by_row):
        return share
    before = _mask(read, birth, births)
    hit = _mask(output.value, birth, births)
    if output.flow != "mix":  # That may spread a row to the others, as batch statistics do.
        hit = hit & lineage.reach(output, position, before)
    if not hit.any():
        return None
    if (labels := _labels_after(output, position, share.labels)) is not None:
        labels = np.where(hit, labels, 0)
        held = np.bincount(labels.ravel(), minlength=share.held.size + 1)[1:] > 0
        owners = rows.numbers(output.value.rows, hit.shape)
        if owners is None or share.born.owners is None:
            return Share(share.born, held, labels, by_row=False)
        in_own_rows = np.array_equal(owners[labels > 0], share.born.owners[labels[labels > 0] - 1])
        return Share(share.born, held, labels, in_own_rows)
    had, has = rows.batch_rows(before, read.rows), rows.batch_rows(hit, output.value.rows)
    if share.by_row and share.born.owners is not None and had and has and set(has) <= set(had):
        held = share.held & np.isin(share.born.owners, has)
        if held.any():
            return Share(share.born, held, None, by_row=len(has) > 1)
    return Share(share.born, share.held, None, by_row=False)


def _births_in(value: Value, births: Sequence[Birth]) -> set[int]:
    own = {*value.taint, *(decision.birth for decision in value.decided)}
    return own.union(*(births[birth].parents for birth in own))


def _labels_after(output: Output, position: int, labels: Array | None) -> Array | None:
    if labels is None or output.flow not in ("each", "select", "move"):
        return None
    if output.flow != "move":
        return labels if output.op.type != "Select" or position else None
    tensors = [value.tensor for value in output.inputs]
    return kernels.move(output.op, tensors, {position: labels}, output.slot)


def _joined(one: Share, other: Share) -> Share:
    if one is other:  # As in most of a step, once a NaN has spread.
        return one
    labels = None
    if one.labels is not None and other.labels is not None:
        clash = (one.labels != other.labels) & (one.labels > 0) & (other.labels > 0)
        labels = None if clash.any() else np.maximum(one.labels, other.labels)
    return Share(one.born, one.held | other.held, labels, one.by_row and other.by_row)
