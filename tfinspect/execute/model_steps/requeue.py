"""Hand batches that have been taken from an iterator on through another one.

A call that is no longer watched needs this too, so it uses none of TensorFlow's private names.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfinspect.private.tf_private import Tensor


class Requeue:
    """Holds the batches of one execution at a time, for iterators of one `element_spec`."""

    def __init__(self, spec: Any, count: int) -> None:
        self._count = count
        with tf.device("CPU"):
            self._held = tf.Variable(_wrapped(0), trainable=False, shape=tf.TensorShape(None))
            self._cursor = tf.Variable(0, trainable=False)
        # Making an iterator takes longer than many steps do, so full executions share one.
        next_batch = _next_of(tf.OptionalSpec(spec), self._held.handle, self._cursor.handle)
        self._dataset = tf.data.Dataset.range(1).repeat().map(next_batch).with_options(_on_demand())
        self._endless = iter(self._dataset)

    def iterator(self, batches: Sequence[Any]) -> Any:
        """Gives those batches to one execution."""
        with tf.device("CPU"):
            packed = tf.raw_ops.Pack(values=list(map(_wrapped, batches)))
            tf.raw_ops.AssignVariableOp(resource=self._held.handle, value=packed)
            tf.raw_ops.AssignVariableOp(resource=self._cursor.handle, value=0)
        is_full = len(batches) == self._count
        return self._endless if is_full else iter(self._dataset.take(len(batches)))


def _wrapped(data: Any) -> Tensor:
    """A batch of any structure as one scalar."""
    return tf.nest.flatten(tf.experimental.Optional.from_value(data), expand_composites=True)[0]


def _next_of(optional: Any, held: Tensor, cursor: Tensor) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def next_batch(_: Tensor) -> Any:
        position = tf.raw_ops.ReadVariableOp(resource=cursor, dtype=tf.int32)
        tf.raw_ops.AssignVariableOp(resource=cursor, value=position + 1)
        batches = tf.raw_ops.ReadVariableOp(resource=held, dtype=tf.variant)
        flat = [tf.gather(batches, position)]
        return tf.nest.pack_sequence_as(optional, flat, expand_composites=True).get_value()

    return next_batch


def _on_demand() -> Any:
    """A batch that is fetched ahead would be that of the last execution."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    return options
