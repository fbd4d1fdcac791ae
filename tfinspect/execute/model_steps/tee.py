"""Run Keras's loop over several batches, and keep each batch that it takes.

A model runs many steps per execution to avoid a trip through Python for each. So the loop's own
code is traced once more, around an iterator that also adds each batch to a list.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.execute.batch import tensors_in
from tfinspect.graph import tracing
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.replay import kernels

_traced_notes: ContextVar[Tensor] = ContextVar("notes")
"""While a loop is being traced, the variable to which its steps add their notes."""


class Taken(NamedTuple):
    """The batches of one execution."""

    batches: Tensor
    """A tensor list of optionals. Those after the end of the data are empty."""
    notes: list[int]
    """The two numbers of `_notes_on`, for one batch after the other."""
    spec: Any

    @property
    def rows(self) -> list[int]:
        return self.notes[::2]

    @property
    def hold_nan(self) -> list[bool]:
        return list(map(bool, self.notes[1::2]))

    def batch(self, position: int) -> Any:
        with tf.device("CPU"):
            return tf_private.optional_value(self.spec, _item(self.batches, position))


class Tee:
    """A copy of Keras's loop that keeps the batches it takes, for iterators of one spec."""

    def __init__(self, many_steps: Any, of_keras: Concrete, spec: Any) -> None:
        """`of_keras` is Keras's own trace of `many_steps`."""
        self._loop = tf_private.kept_with(of_keras, lambda: _traced(many_steps, of_keras))
        self._name = tf_private.function_name(self._loop)
        self._spec, self._results_spec = spec, self._loop.structured_outputs[2].element_spec
        with tf.device("CPU"):
            self._batches = kernels.empty_variable(tf.variant)
            self._notes = kernels.empty_variable()
            self._no_batches = tf.raw_ops.EmptyTensorList(
                element_shape=-1, max_num_elements=-1, element_dtype=tf.variant
            )
        self._taken: Taken | None = None
        self.has_run = False
        """Whether the loop has begun since the last `clear`."""

    def clear(self) -> None:
        kernels.write(self._batches, self._no_batches)
        self._taken, self.has_run = None, False

    def run(self, iterator: Any) -> Any:
        """As Keras's function does, it raises `StopIteration` if there is no batch left."""
        self.has_run, loop = True, self._loop
        inputs = [*tensors_in(iterator), self._batches, self._notes, *loop.captured_inputs]
        count = len(loop.outputs)
        batches, notes, _, *results = tf_private.call_function(self._name, inputs, count, loop)
        # The steps have run, and cannot run plainly instead. So no private name is used from here.
        self._taken = Taken(batches, notes.numpy().tolist(), self._spec)
        if not self._taken.notes:
            raise StopIteration
        return tf.nest.pack_sequence_as(self._results_spec, results, expand_composites=True)

    def taken(self) -> Taken:
        """The batches taken since the last `clear`, whether or not the loop got to its end."""
        if self._taken is not None:
            return self._taken
        # A loop that was cut short may have taken a batch that no step has made a note on.
        with tf.device("CPU"):
            batches = kernels.read(self._batches, tf.variant.as_datatype_enum)
            count = int(tf.raw_ops.TensorListLength(input_handle=batches))
            optionals = (_item(batches, position) for position in range(count))
            full = (each for each in optionals if tf.raw_ops.OptionalHasValue(optional=each))
            notes = [_notes_on(tf_private.optional_value(self._spec, each)) for each in full]
        return Taken(batches, [int(number) for pair in notes for number in pair], self._spec)


def _item(batches: Tensor, position: int) -> Tensor:
    return tf.raw_ops.TensorListGetItem(
        input_handle=batches, index=position, element_shape=-1, element_dtype=tf.variant
    )


class _Keeping(NamedTuple):
    """Stands in for the iterator in Keras's loop, and adds each batch to a list."""

    iterator: Any
    batches: Tensor

    def get_next_as_optional(self) -> Any:
        optional = self.iterator.get_next_as_optional()
        (wrapped,) = tensors_in(optional)
        with tf.device("CPU"):
            batches = tf.raw_ops.ReadVariableOp(resource=self.batches, dtype=tf.variant)
            batches = tf.raw_ops.TensorListPushBack(input_handle=batches, tensor=wrapped)
            tf.raw_ops.AssignVariableOp(resource=self.batches, value=batches)
        return _Noting(optional)


class _Noting(tf.experimental.ExtensionType):  # type: ignore[misc]
    """Stands in for a batch's optional, and makes a note on the batch when a step opens it.

    Only there is it known to hold one. A branch of our own would cost as much as all the rest.
    """

    optional: tf.experimental.Optional

    def has_value(self) -> Tensor:
        return self.optional.has_value()

    def get_value(self) -> Any:
        with tf.device("CPU"):
            handle, new = _traced_notes.get(), _notes_on(self.optional.get_value())
            notes = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.concat([notes, new], 0))
        return self.optional.get_value()


def _traced(many_steps: Any, of_keras: Concrete) -> Concrete:
    def loop(iterator: Any, batches: Tensor, notes: Tensor) -> Any:
        with tf.device("CPU"):
            tf.raw_ops.AssignVariableOp(resource=notes, value=tf.zeros([0], tf.int32))
        token = _traced_notes.set(notes)
        try:
            results = many_steps.python_function(_Keeping(iterator, batches))
        finally:
            _traced_notes.reset(token)
        with tf.device("CPU"):
            kept = tf.raw_ops.ReadVariableOp(resource=batches, dtype=tf.variant)
            noted = tf.raw_ops.ReadVariableOp(resource=notes, dtype=tf.int32)
        return kept, noted, results, _opened(results)

    ((iterator,), _), handle = of_keras.structured_input_signature, tf.TensorSpec([], tf.resource)
    function = tf.function(loop, autograph=False)
    return tracing.trace_aside(function, (iterator, handle, handle), {})


def _opened(optional: Any) -> Any:
    """The flat tensors in an optional, or zeros if it is empty. Python is slow to open one."""
    specs = tf.nest.flatten(optional.element_spec, expand_composites=True)
    return tf.cond(
        optional.has_value(),
        lambda: tensors_in(optional.get_value()),
        lambda: [tf.zeros([], spec.dtype) for spec in specs],
    )


def _notes_on(data: Any) -> Tensor:
    """Two numbers: a batch's rows, and 1 if it may hold a NaN. A sum with one in it is NaN."""
    sums = [
        tf.cast(tf.reduce_sum(part), tf.float32)
        for part in tensors_in(data)
        if part.dtype.is_floating or part.dtype.is_complex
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
