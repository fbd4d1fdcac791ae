"""Which elements of an op's inputs went into one element of its output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.causes import recompute
from tfinspect.causes.values import LostError, Spot, Values
from tfinspect.record import Array, Dump, as_real
from tfinspect.record.ops import facts_of

_RESHAPES = frozenset({"Reshape", "ExpandDims", "Squeeze"})


class Term(NamedTuple):
    spot: Spot
    sign: int
    """1 if the output rises with it, and -1 if it falls."""
    share: float
    """What it adds to the output, if the op is a sum or a weighted one."""
    fixed: bool
    """Whether it is a constant of the program."""
    among: int = 1
    """How many elements of its tensor went in."""

    @property
    def value(self) -> float:
        return self.spot.value


def terms_of(spot: Spot, values: Values) -> list[Term]:
    """In the order of the inputs. Of an input's many elements, only the extreme ones are given."""
    dump, inputs = spot.dump, values.inputs(spot.dump)
    facts = facts_of(dump.op_type)
    if not inputs:
        raise LostError
    if (copied := _copied_from(spot, inputs, values)) is not None:
        return [Term(copied, 1, copied.value, values.is_fixed(copied.dump))]
    if facts.flow in ("each", "select") or facts.passes == "copy":
        if facts.passes != "copy" and (op := values.op(dump)) and len(inputs) < len(op.inputs):
            raise LostError  # An operand comes from an iteration that the record leaves out.
        spots = [values.spot(read, _broadcast(spot, read)) for read in inputs]
        signs = _signs(dump.op_type, [each.value for each in spots])
        return [
            Term(each, sign, sign * each.value, values.is_fixed(each.dump))
            for each, sign in zip(spots, signs, strict=True)
        ]
    return _by_slopes(spot, inputs, values)


def _broadcast(spot: Spot, read: Dump) -> tuple[int, ...]:
    rank, shape = len(read.shape), spot.dump.shape
    if rank > len(shape):
        raise LostError
    # The condition of the old `where` may be a vector over the first axis.
    element = (
        spot.element[:rank] if spot.dump.op_type == "Select" else spot.element[::-1][:rank][::-1]
    )
    if spot.dump.op_type == "BiasAdd" and rank == 1 and read.shape != shape[-1:]:
        return spot.element[1:2]  # Channels first.
    return tuple(at if length > 1 else 0 for at, length in zip(element, read.shape, strict=True))


def _signs(op_type: str, operands: Sequence[float]) -> list[int]:
    passes = facts_of(op_type).passes
    signs = [-1 if operand < 0 else 1 for operand in operands]
    if passes == "difference":
        return [1, -1]
    if op_type == "Neg":
        return [-1]
    if passes == "product":
        return signs[::-1]
    if passes == "quotient":
        return [signs[1], -signs[0]] if len(signs) == 2 else [-1]
    return signs if passes == "power" else [1] * len(signs)


def _copied_from(spot: Spot, inputs: Sequence[Dump], values: Values) -> Spot | None:
    """For the copies that have no gradient of their own to ask, or need none."""
    dump, element = spot.dump, spot.element
    if dump.op_type in _RESHAPES:
        place = int(np.ravel_multi_index(element, dump.shape)) if element else 0
        return Spot(inputs[0], _unravelled(place, inputs[0].shape), spot.value)
    if dump.op_type == "ResourceGather":
        table, ids = inputs
        rank = len(ids.shape)
        row = int(np.clip(values.spot(ids, element[:rank]).value, 0, table.shape[0] - 1))
        return Spot(table, (row, *element[rank:]), spot.value)
    if dump.op_type.startswith(("TensorList", "Optional")) or dump.op_type == "IdentityN":
        return _taken_out(spot, inputs, values)
    return None


def _taken_out(spot: Spot, inputs: Sequence[Dump], values: Values) -> Spot:
    """The record has what was put into a list, but not where, so entries are matched by value."""
    shape, element, whole = spot.dump.shape, spot.element, values.array(spot.dump)
    for entry in inputs:
        if entry.shape == shape and _same(values.array(entry), whole):
            return Spot(entry, element, spot.value)
        if shape and entry.shape == shape[1:] and _same(values.array(entry), whole[element[0]]):
            return Spot(entry, element[1:], spot.value)
        if entry.shape and entry.shape[1:] == shape:
            for place, piece in enumerate(values.array(entry)):
                if _same(piece, whole):
                    return Spot(entry, (place, *element), spot.value)
    raise LostError


def _same(one: Array, other: Array) -> bool:
    return one.dtype == other.dtype and one.tobytes() == other.tobytes()


def _by_slopes(spot: Spot, inputs: Sequence[Dump], values: Values) -> list[Term]:
    op = values.op(spot.dump)
    if op is None:
        raise LostError
    arrays = [values.array(read) for read in inputs]
    positions = recompute.value_inputs(op, arrays)
    slopes: dict[int, Array] = {}
    if facts_of(op.type).passes == "weighted":
        finite = [np.nan_to_num(as_real(a), posinf=1, neginf=-1) for a in arrays]
        given = [finite[at] if at in positions else a for at, a in enumerate(arrays)]
        slopes = recompute.slopes(op, spot.dump.output_slot, spot.element, given)
    if not any(slope.any() for slope in slopes.values()):
        # With ones for its values, every element that the op reads has a slope.
        ones = [
            np.ones(a.shape, np.float32) if at in positions else a for at, a in enumerate(arrays)
        ]
        slopes = recompute.slopes(op, spot.dump.output_slot, spot.element, ones)
    terms = []
    for position, slope in slopes.items():
        read, places = inputs[position], np.flatnonzero(slope)
        if not places.size:
            continue
        found = as_real(arrays[position].reshape(-1)[places]).astype(np.float64)
        weights = slope.reshape(-1)[places]
        shares = found * weights
        extremes = (np.argmax(shares), np.argmin(shares), np.argmin(np.abs(found)))
        for at in dict.fromkeys(map(int, extremes)):
            term = Spot(read, _unravelled(int(places[at]), read.shape), float(found[at]))
            sign = -1 if weights[at] < 0 else 1
            terms.append(Term(term, sign, float(shares[at]), values.is_fixed(read), places.size))
    return terms


def _unravelled(place: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(place, shape)))
