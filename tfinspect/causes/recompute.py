"""Run ops of the step again in another dtype: for their slopes, or for a more exact result."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.causes.values import LostError, Spot, Values
from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Dump, as_real
from tfinspect.record.ops import facts_of

_OPS_MOST = 48
_ELEMENTS_MOST = 1 << 22
# An op may lack a kernel for the dtype, or a gradient.
_REFUSALS = (tf.errors.OpError, LookupError, TypeError, ValueError, NotImplementedError)


def slopes(
    op: Op, slot: int, element: tuple[int, ...], arrays: Sequence[Array]
) -> dict[int, Array]:
    """By position, how much each element of an input counts in one element of an output.

    TensorFlow's own gradient knows this for every slice, gather, product and convolution.
    """
    positions = value_inputs(op, arrays)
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


def value_inputs(op: Op, arrays: Sequence[Array]) -> list[int]:
    """The positions of the inputs that hold values, as opposed to axes, shapes or indices."""
    definition = tf_private.op_def(op.type)
    own = definition.output_arg[0].type_attr
    kinds = [arg.type_attr for arg in definition.input_arg for _ in range(_length(op, arg))]
    if len(kinds) != len(arrays) or any(array.dtype.kind in "cO" for array in arrays):
        raise LostError
    pairs = enumerate(zip(kinds, arrays, strict=True))
    return [at for at, (kind, array) in pairs if (own and kind == own) or _is_float(array)]


def exactly(spot: Spot, values: Values, ops: int = _OPS_MOST) -> float | None:
    """The element as 64 bits give it, with up to `ops` of the ops that led to it done again."""
    chosen: list[Dump] = []
    elements = 0
    for dump in values.ancestors(spot.dump):
        if dump.input_indexes:
            elements += dump.summary.size
            if len(chosen) == ops or (chosen and elements > _ELEMENTS_MOST):
                break
            chosen.append(dump)
    wide: dict[int, Array] = {}
    for dump in reversed(chosen):
        inputs = values.inputs(dump)
        arrays = [wide[d.index] if d.index in wide else values.array(d) for d in inputs]
        if (result := _widely(dump, values.op(dump), arrays)) is not None:
            wide[dump.index] = result
    if spot.dump.index not in wide:
        return None
    return float(as_real(np.asarray(wide[spot.dump.index][spot.element])))


def _widely(dump: Dump, op: Op | None, arrays: Sequence[Array]) -> Array | None:
    if dump.op_type == "Cast" and "float" in dump.dtype and arrays[0].dtype.kind != "c":
        return arrays[0].astype(np.float64)
    if dump.op_type == "Cast" and "int" in dump.dtype and arrays[0].dtype.kind != "c":
        return arrays[0].astype(np.int64)
    if op is None or tf_private.op_def(op.type).is_stateful or facts_of(op.type).passes == "draw":
        return None
    try:
        positions = value_inputs(op, arrays)
        tensors = [
            tf.constant(_widened(array) if at in positions else array)
            for at, array in enumerate(arrays)
        ]
        result = tf_private.view(_run(op, tensors)[dump.output_slot])
    except (LostError, *_REFUSALS):
        return None
    return result if result.shape == dump.shape else None


def _widened(array: Array) -> Array:
    if array.dtype.kind in "iu":
        return array.astype(np.int64)
    return array.astype(np.float64) if _is_float(array) else array


def _is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def _length(op: Op, argument: Any) -> int:
    if argument.type_list_attr:
        return len(op.attrs[argument.type_list_attr])
    return int(op.attrs[argument.number_attr]) if argument.number_attr else 1


def _run(op: Op, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Through `tf.raw_ops`, which takes the dtypes from the inputs and tells a tape."""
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
