"""Run one op by itself, with the plain kernel or as XLA compiles it."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.replay.graph import Op
from tfinspect.replay.tf_private import Tensor

_COMPILED_KEPT = 64
_compiled: OrderedDict[Hashable, Any] = OrderedDict()


def run(op: Op, inputs: Sequence[Tensor], **changed: Any) -> list[Tensor]:
    attrs = tuple(itertools.chain.from_iterable((op.attrs | changed).items()))
    return tf_private.run_op(op.type, len(op.outputs), inputs, attrs)


def run_as(op_type: str, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
    """An op with one output, whose type attribute `T` is that of its first input."""
    flat = ("T", inputs[0].dtype.as_datatype_enum, *itertools.chain.from_iterable(attrs.items()))
    return tf_private.run_op(op_type, 1, inputs, flat)[0]


def run_compiled(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    assert op.proto is not None  # Only traced ops run under XLA.
    attrs = {key: value for key, value in op.proto.attr.items() if key[0] != "_"}
    key = (op.type, *sorted((name, value.SerializeToString()) for name, value in attrs.items()))
    if key not in _compiled:

        def single_op(*tensors: Tensor) -> list[Tensor]:
            made = tf.compat.v1.get_default_graph().create_op(op.type, tensors, attrs=attrs)
            return list(made.outputs)

        function = tf.function(single_op, jit_compile=True, autograph=False)
        specs = [tf.TensorSpec(None, tensor.dtype) for tensor in inputs]
        _compiled[key] = function.get_concrete_function(*specs)
        if len(_compiled) > _COMPILED_KEPT:
            _compiled.popitem(last=False)
    return list(_compiled[key](*inputs))


def constant(op: Op) -> Tensor:
    return tf.constant(tf.make_ndarray(op.attrs["value"]), op.attrs["dtype"])


def new_variable(value: Tensor) -> Tensor:
    """The handle of a variable that nothing else knows. It shares `value` until it is written."""
    dtype = value.dtype.as_datatype_enum
    handle = tf.raw_ops.VarHandleOp(
        dtype=dtype, shape=value.shape, shared_name=tf_private.ANONYMOUS
    )
    assign(handle, value)
    return handle


def assign(handle: Tensor, value: Tensor) -> None:
    attrs = ("dtype", value.dtype.as_datatype_enum)
    tf_private.run_op("AssignVariableOp", 0, [handle, value], attrs)


def read(handle: Tensor, dtype: int) -> Tensor:
    """No copy is made until the variable is next written."""
    return tf_private.run_op("ReadVariableOp", 1, [handle], ("dtype", dtype))[0]
