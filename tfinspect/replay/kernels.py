"""Run one op by itself, with the plain kernel or as XLA compiles it, on resources of our own."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Body, Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array

STATELESS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniformV2,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormalV2,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormalV2,
}
"""For each seeded op whose draws can be worked out, the stateless op that gives the same."""
_PHILOX = 1


def run(op: Op, inputs: Sequence[Tensor], **changed: Any) -> list[Tensor]:
    """Run an op's plain kernel. `changed` overrides some of its attributes."""
    attrs = tuple(itertools.chain.from_iterable((op.attrs | changed).items()))
    with _on_device_for(inputs, op):
        return tf_private.run_op(op.type, len(op.outputs), inputs, attrs)


def move(op: Op, inputs: Sequence[Tensor], marks: Mapping[int, Array], slot: int) -> Array | None:
    """Run an op that moves elements on `marks`, whole numbers by input, to see where they go.

    Unmarked inputs hold 0. Gives `None` if the op moves no marked input, or for an index that only
    XLA lets pass.
    """
    signature = tf_private.op_def(op.type)
    kind = signature.output_arg[0].type_attr
    listed = len(inputs) - len(signature.input_arg) + 1
    is_copied = [
        argument.type_attr == kind
        for argument in signature.input_arg
        for _ in range(listed if argument.number_attr else 1)
    ]
    if not any(is_copied[position] for position in marks):
        return None
    tensors = [
        tf.constant(np.broadcast_to(marks.get(position, 0), tensor.shape).astype(np.float64))
        if is_copied[position]
        else tensor
        for position, tensor in enumerate(inputs)
    ]
    try:
        moved = run(op, tensors, **{kind: tf.float64.as_datatype_enum})[slot]
    except tf.errors.OpError:
        return None
    return tf_private.view(moved).astype(np.int32)


def run_as(op_type: str, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """Run an op by its type. It has one output, and `T` is its first input's dtype."""
    flat = ("T", inputs[0].dtype.as_datatype_enum, *itertools.chain.from_iterable(attrs.items()))
    with _on_device_for(inputs):
        return tf_private.run_op(op_type, 1, inputs, flat)[0]


def run_compiled(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run an op as XLA compiles it by itself."""
    assert op.proto is not None  # Only traced ops run under XLA.
    attrs = tuple(
        (k, v.SerializeToString()) for k, v in sorted(op.proto.attr.items()) if k[0] != "_"
    )
    with _on_device_for(inputs, op):
        return list(_compiled(op.type, attrs, tuple(tensor.dtype for tensor in inputs))(*inputs))


@functools.lru_cache(maxsize=64)
def _compiled(op_type: str, attrs: tuple[tuple[str, bytes], ...], dtypes: tuple[Any, ...]) -> Any:
    parsed = {name: tf.compat.v1.AttrValue.FromString(value) for name, value in attrs}

    def single_op(*tensors: Tensor) -> list[Tensor]:
        made = tf.compat.v1.get_default_graph().create_op(op_type, tensors, attrs=parsed)
        return list(made.outputs)

    function = tf.function(single_op, jit_compile=True, autograph=False)
    return function.get_concrete_function(*(tf.TensorSpec(None, dtype) for dtype in dtypes))


def constant(op: Op) -> Tensor:
    return tf.constant(tf.make_ndarray(op.attrs["value"]), op.attrs["dtype"])


class LookupTable:
    """One of the user's lookup tables. All that can be done with it is to take a copy."""

    def __init__(self, handle: Tensor, key_dtype: int, value_dtype: int) -> None:
        self._handle, self._dtypes = handle, {"key_dtype": key_dtype, "value_dtype": value_dtype}

    def copy(self) -> Tensor:
        """The handle of a table that nothing else knows."""
        attrs = ("Tkeys", self._dtypes["key_dtype"], "Tvalues", self._dtypes["value_dtype"])
        keys, values = tf_private.run_op("LookupTableExportV2", 2, [self._handle], attrs)
        if keys.shape.rank > 1:  # A dense table gives its buckets, each with one key.
            keys = tf.reshape(keys, [-1])
        if values.shape.rank > 1:
            shape = values.shape[1:]
            table = tf.raw_ops.AnonymousMutableHashTableOfTensors(**self._dtypes, value_shape=shape)
        else:
            table = tf.raw_ops.AnonymousHashTable(**self._dtypes)
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        return table


def on_device_of(tensor: Tensor) -> Any:
    """A scope for a tensor's device. Outside one, ops run on device 0 and copy inputs there."""
    return tf.device(tensor.backing_device.rpartition("/")[2])


def _on_device_for(inputs: Sequence[Tensor], op: Op | None = None) -> Any:
    """The device that the op was traced for, or else that of its largest input.

    Inputs on the host do not count: a batch lies there even when the step runs on a GPU.
    """
    traced_for = op.proto.device if op is not None and op.proto is not None else ""
    placed = [tensor for tensor in inputs if not tensor.backing_device.endswith("CPU:0")]
    # TensorFlow runs an op that takes a resource where the resource is.
    if not (traced_for or placed) or any(tensor.dtype is tf.resource for tensor in inputs):
        return contextlib.nullcontext()
    if traced_for:
        return tf.device(traced_for.rpartition("/")[2])
    return on_device_of(max(placed, key=tf_private.count_of))


def new_variable(value: Tensor, device: str | None = None) -> Tensor:
    """The handle of a variable that nothing else knows, by default on its value's device.

    It shares the memory of `value` until it is written.
    """
    with tf.device(device.rpartition("/")[2]) if device else on_device_of(value):
        name = tf_private.anonymous_name()
        handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    write(handle, value)
    return handle


def empty_variable(dtype: tf.DType = tf.int32) -> Tensor:
    """The handle of a variable of any shape, that has no value yet."""
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=tf_private.anonymous_name())


def write(handle: Tensor, value: Tensor) -> None:
    """Write a variable of tfinspect's own. Op callbacks, and so open calls, do not hear of it."""
    attrs = "dtype", value.dtype.as_datatype_enum
    tf_private.run_op("AssignVariableOp", 0, [handle, value], attrs)


def read(handle: Tensor, dtype: int) -> Tensor:
    """A variable's value. No copy is made until the variable is next written."""
    return tf_private.run_op("ReadVariableOp", 1, [handle], ("dtype", dtype))[0]


def read_all(variables: Mapping[str, tuple[Tensor, int]]) -> dict[str, Tensor]:
    """The values of many variables, each given as its handle and its dtype."""
    devices = {handle.device for handle, _ in variables.values()}
    if len(devices) != 1 or "CPU" not in devices.pop():
        return {path: read(*variable) for path, variable in variables.items()}
    values = tf_private.read_variables(*zip(*variables.values(), strict=True))
    return dict(zip(variables, values, strict=True))


class StreamPosition(NamedTuple):
    """How many steps and rows a trace had run before one step, and that step's own rows."""

    steps: int
    rows: int
    own_rows: int


def has_fixed_shape(op: Op, body: Body) -> bool:
    """Whether a random op draws as much at every step. If not, that grows with the batch."""
    return body.constant(op.inputs[0]) is not None


def drawn_at(position: StreamPosition, op: Op, body: Body, shape: Sequence[int]) -> Tensor:
    """What a seeded `tf.random` op drew at a step, worked out from its place in its stream.

    Its kernel is a counter-based generator: the draw equals the stateless op's, at a counter that
    has moved on by 256 for each element drawn before.
    """
    count = math.prod(shape)
    if position.own_rows and not has_fixed_shape(op, body):
        before = count * position.rows // position.own_rows
    else:
        before = count * position.steps
    return STATELESS[op.type](
        shape=tf.constant(shape, tf.int64),
        key=np.array([op.attrs["seed"]], np.int64).view(np.uint64),
        counter=np.array([256 * before, op.attrs["seed2"]], np.int64).view(np.uint64),
        alg=_PHILOX,
        dtype=op.attrs["dtype"],
    )
