"""Run one op by itself, with the plain kernel or as XLA compiles it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor


def run(op: Op, inputs: Sequence[Tensor], **changed: Any) -> list[Tensor]:
    attrs = tuple(itertools.chain.from_iterable((op.attrs | changed).items()))
    return tf_private.run_op(op.type, len(op.outputs), inputs, attrs)


def run_as(op_type: str, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """An op with one output, whose type attribute `T` is that of its first input."""
    flat = ("T", inputs[0].dtype.as_datatype_enum, *itertools.chain.from_iterable(attrs.items()))
    return tf_private.run_op(op_type, 1, inputs, flat)[0]


def run_compiled(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    assert op.proto is not None  # Only traced ops run under XLA.
    attrs = tuple(
        (k, v.SerializeToString()) for k, v in sorted(op.proto.attr.items()) if k[0] != "_"
    )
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


class Table:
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
    """An op that is made outside this runs on device 0, and copies its inputs there."""
    return tf.device(tensor.backing_device.rpartition("/")[2])


def new_variable(value: Tensor) -> Tensor:
    """The handle of a variable that nothing else knows. It shares `value` until it is written."""
    dtype = value.dtype.as_datatype_enum
    with on_device_of(value):
        name = tf_private.anonymous_name()
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=value.shape, shared_name=name)
    tf_private.run_op("AssignVariableOp", 0, [handle, value], ("dtype", dtype))
    return handle


def read(handle: Tensor, dtype: int) -> Tensor:
    """No copy is made until the variable is next written."""
    return tf_private.run_op("ReadVariableOp", 1, [handle], ("dtype", dtype))[0]
