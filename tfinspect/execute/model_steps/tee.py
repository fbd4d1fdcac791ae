"""Run Keras's loop over several batches, and keep each batch that it takes.

A model runs many steps per execution to avoid a trip through Python for each. So the loop's own
code is traced once more, around an iterator that also adds each batch to a list.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.graph import tracing
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.replay import kernels


class Taken(NamedTuple):
    """The batches of one execution."""

    batches: Tensor
    """A tensor list of optionals."""
    rows: list[int]
    hold_nan: list[bool]
    spec: Any

    def batch(self, position: int) -> Any:
        with tf.device("CPU"):
            wrapped = tf.raw_ops.TensorListGetItem(
                input_handle=self.batches,
                index=position,
                element_shape=-1,
                element_dtype=tf.variant,
            )
            return tf_private.optional_value(self.spec, wrapped)


class Tee:
    """A copy of Keras's loop that keeps the batches it takes, for iterators of one spec."""

    def __init__(self, many_steps: Any, of_keras: Concrete, spec: Any) -> None:
        """`of_keras` is Keras's own trace of `many_steps`."""
        self._loop = tf_private.kept_with(of_keras, lambda: _traced(many_steps, of_keras))
        self._spec = spec
        with tf.device("CPU"):
            self._batches, self._rows = kernels.empty_variable(tf.variant), kernels.empty_variable()
            self._no_rows = tf.zeros([0], tf.int32)
        self.has_run = False
        """Whether the loop has begun since the last `clear`."""

    def clear(self) -> None:
        kernels.write(self._rows, self._no_rows)
        self.has_run = False

    def run(self, iterator: Any) -> Any:
        """As Keras's function does, it raises `StopIteration` if there is no batch left."""
        self.has_run = True
        results = self._loop(iterator, self._batches, self._rows)
        if not results.has_value():
            raise StopIteration
        return results.get_value()

    def taken(self) -> Taken:
        """The batches taken since the last `clear`, whether or not the loop got to its end."""
        notes = tf_private.view(kernels.read(self._rows, tf.int32.as_datatype_enum)).tolist()
        rows, hold_nan = notes[::2], list(map(bool, notes[1::2]))
        batches = kernels.read(self._batches, tf.variant.as_datatype_enum) if rows else None
        return Taken(batches, rows, hold_nan, self._spec)


class _Keeping(NamedTuple):
    """Stands in for the iterator in Keras's loop, and adds each batch to a list."""

    iterator: Any
    batches: Tensor
    rows: Tensor

    def get_next_as_optional(self) -> Any:
        optional = self.iterator.get_next_as_optional()
        with tf.device("CPU"):
            self._keep(optional)
        return optional

    def _keep(self, optional: Any) -> None:
        (wrapped,) = tf.nest.flatten(optional, expand_composites=True)
        batches = tf.raw_ops.ReadVariableOp(resource=self.batches, dtype=tf.variant)
        batches = tf.raw_ops.TensorListPushBack(input_handle=batches, tensor=wrapped)
        tf.raw_ops.AssignVariableOp(resource=self.batches, value=batches)
        # A branch that writes would be slower, so the empty optional at the data's end is kept too.
        new = tf.cond(
            optional.has_value(),
            lambda: _notes_on(optional.get_value()),
            lambda: tf.zeros([0], tf.int32),
        )
        rows = tf.raw_ops.ReadVariableOp(resource=self.rows, dtype=tf.int32)
        tf.raw_ops.AssignVariableOp(resource=self.rows, value=tf.concat([rows, new], 0))


def _traced(many_steps: Any, of_keras: Concrete) -> Concrete:
    def loop(iterator: Any, batches: Tensor, rows: Tensor) -> Any:
        with tf.device("CPU"):
            empty = tf.raw_ops.EmptyTensorList(
                element_shape=-1, max_num_elements=-1, element_dtype=tf.variant
            )
            tf.raw_ops.AssignVariableOp(resource=batches, value=empty)
        return many_steps.python_function(_Keeping(iterator, batches, rows))

    ((iterator,), _), handle = of_keras.structured_input_signature, tf.TensorSpec([], tf.resource)
    function = tf.function(loop, autograph=False)
    return tracing.trace_aside(function, (iterator, handle, handle), {})


def _notes_on(data: Any) -> Tensor:
    """Two numbers: a batch's rows, and 1 if it may hold a NaN. A sum with one in it is NaN."""
    parts = tf.nest.flatten(data, expand_composites=True)
    sums = [
        tf.cast(tf.reduce_sum(part), tf.float32)
        for part in parts
        if tf.is_tensor(part) and (part.dtype.is_floating or part.dtype.is_complex)
    ]
    is_nan = tf.math.is_nan(tf.add_n(sums)) if sums else False
    return tf.concat([_rows_in(data), tf.cast(is_nan, tf.int32)[None]], 0)


def _rows_in(batch: Any) -> Tensor:
    """How many rows a batch has, as a vector of one element."""
    leaves = (leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf) and leaf.shape.rank)
    leaf = next(leaves, None)
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int32)[None]
    return tf.constant([0]) if leaf is None else tf.shape(leaf)[:1]
