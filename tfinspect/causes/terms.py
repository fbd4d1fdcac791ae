"""Which elements of an op's inputs went into one element of its output."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.causes.values import LostError, Spot, Values
from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Dump, as_real
from tfinspect.record.ops import facts_of

# An op may lack a kernel for the dtype, or a gradient.
_REFUSALS = (tf.errors.OpError, LookupError, TypeError, ValueError, NotImplementedError)


class Term(NamedTuple):
    """One element of an op's input that went into one element of its output."""

    spot: Spot
    sign: int
    """1 if the output rises with it, and -1 if it falls."""
    contribution: float
    """What it adds to the output, if the op is a sum or a weighted one."""
    fixed: bool
    """Whether it is a constant of the program."""
    among: int = 1
    """How many elements of its tensor went in."""

    @property
    def value(self) -> float:
        return self.spot.value


def terms_of(spot: Spot, values: Values) -> list[Term]:
    """The elements that went into an element, in the order of the op's inputs.

    Where an input gives many, as to a sum, only the extreme ones are listed.
    """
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
    """The index in an elementwise op's input that broadcasting pairs with this element."""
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
    """For each operand of an elementwise op: 1 if the result rises with it, -1 if it falls."""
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
    """The element that a reshape, an embedding or a list copied this one from, if it is such."""
    dump, element = spot.dump, spot.element
    if (facts := facts_of(dump.op_type)).same_values and facts.flow == "move":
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
    """The element that was put into a loop's list and came out as this one.

    The record has what was put in but not where, so entries are matched by value.
    """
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
    """The terms of any other op: the input elements that have a gradient from this element."""
    op = values.op(spot.dump)
    if op is None:
        raise LostError
    arrays = [values.array(read) for read in inputs]
    positions = _value_inputs(op, arrays)
    slopes: dict[int, Array] = {}
    if facts_of(op.type).passes == "weighted":
        finite = [np.nan_to_num(as_real(a), posinf=1, neginf=-1) for a in arrays]
        given = [finite[at] if at in positions else a for at, a in enumerate(arrays)]
        slopes = _slopes_of(op, spot.dump.output_slot, spot.element, given)
    if not any(slope.any() for slope in slopes.values()):
        # With ones for its values, every element that the op reads has a slope.
        ones = [
            np.ones(a.shape, np.float32) if at in positions else a for at, a in enumerate(arrays)
        ]
        slopes = _slopes_of(op, spot.dump.output_slot, spot.element, ones)
    terms = []
    for position, slope in slopes.items():
        read, places = inputs[position], np.flatnonzero(slope)
        if not places.size:
            continue
        found = as_real(arrays[position].reshape(-1)[places]).astype(np.float64)
        weights = slope.reshape(-1)[places]
        added = found * weights
        extremes = (np.argmax(added), np.argmin(added), np.argmin(np.abs(found)))
        for at in dict.fromkeys(map(int, extremes)):
            term = Spot(read, _unravelled(int(places[at]), read.shape), float(found[at]))
            sign = -1 if weights[at] < 0 else 1
            terms.append(Term(term, sign, float(added[at]), values.is_fixed(read), places.size))
    return terms


def _unravelled(place: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(place, shape)))


def _slopes_of(
    op: Op, slot: int, element: tuple[int, ...], arrays: Sequence[Array]
) -> dict[int, Array]:
    """By position, how much each element of an input counts in one element of an output.

    TensorFlow's own gradient knows this for every slice, gather, product and convolution.
    """
    positions = _value_inputs(op, arrays)
    dtype = np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32
    tensors = [
        tf.constant(array.astype(dtype) if position in positions else array)
        for position, array in enumerate(arrays)
    ]
    watched = [tensors[position] for position in positions]
    try:
        with tf.GradientTape() as tape:
            tape.watch(watched)
            output = _run(op, tensors)[slot]
        if not output.dtype.is_floating:
            raise LostError
        seed = np.zeros(output.shape, output.dtype.as_numpy_dtype)
        seed[element] = 1
        found = tape.gradient(output, watched, tf.constant(seed))
    except _REFUSALS as error:
        raise LostError from error
    pairs = zip(positions, found, strict=True)
    return {at: tf_private.view(tf.convert_to_tensor(s)) for at, s in pairs if s is not None}


def _value_inputs(op: Op, arrays: Sequence[Array]) -> list[int]:
    """The positions of the inputs that hold values, as opposed to axes, shapes or indices."""
    definition = tf_private.op_def(op.type)
    own = definition.output_arg[0].type_attr
    kinds = [arg.type_attr for arg in definition.input_arg for _ in range(_length(op, arg))]
    if len(kinds) != len(arrays) or any(array.dtype.kind in "cO" for array in arrays):
        raise LostError
    pairs = enumerate(zip(kinds, arrays, strict=True))
    return [at for at, (kind, array) in pairs if (own and kind == own) or _is_float(array)]


def _is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def _length(op: Op, argument: Any) -> int:
    if argument.type_list_attr:
        return len(op.attrs[argument.type_list_attr])
    return int(op.attrs[argument.number_attr]) if argument.number_attr else 1


def _run(op: Op, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run an op through `tf.raw_ops`, so that a gradient tape sees it."""
    definition = tf_private.op_def(op.type)
    if definition.is_stateful or not hasattr(tf.raw_ops, op.type):
        raise LostError
    function, arguments, given = getattr(tf.raw_ops, op.type), dict(op.attrs), iter(tensors)
    # Python renames some inputs, such as a sum's `reduction_indices`, but keeps their order.
    names = inspect.signature(function).parameters
    for name, argument in zip(names, definition.input_arg, strict=False):
        taken = list(itertools.islice(given, _length(op, argument)))
        is_list = argument.number_attr or argument.type_list_attr
        arguments[name] = taken if is_list else taken[0]
    for argument in definition.input_arg:
        for inferred in (argument.type_attr, argument.number_attr, argument.type_list_attr):
            arguments.pop(inferred, None)
    return list(tf.nest.flatten(function(**arguments)))
