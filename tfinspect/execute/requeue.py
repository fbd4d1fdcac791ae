"""Hand batches that have been taken from an iterator on through another one."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.replay import kernels


class Requeue:
    """Holds the batches of one execution at a time, for iterators of one `element_spec`."""

    def __init__(self, spec: Any, count: int) -> None:
        self._spec, self._count = spec, count
        with tf.device("CPU"):
            self._held, self._cursor = kernels.empty_variable(tf.variant), kernels.empty_variable()
        # Making an iterator takes longer than many steps do, so full executions share one.
        next_batch = _next_of(tf.OptionalSpec(spec), self._held, self._cursor)
        self._dataset = tf.data.Dataset.range(1).repeat().map(next_batch).with_options(_on_demand())
        self._endless = iter(self._dataset)

    def iterator(self, batches: Sequence[Any]) -> Any:
        """Gives those batches to one execution."""
        with tf.device("CPU"):
            flat = (tf_private.to_flat(self._spec, data) for data in batches)
            wrapped = [tf.raw_ops.OptionalFromValue(components=tensors) for tensors in flat]
            tf.raw_ops.AssignVariableOp(resource=self._held, value=tf.raw_ops.Pack(values=wrapped))
            tf.raw_ops.AssignVariableOp(resource=self._cursor, value=0)
        is_full = len(batches) == self._count
        return self._endless if is_full else iter(self._dataset.take(len(batches)))


def _next_of(optional: Any, held: Tensor, cursor: Tensor) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def next_batch(_: Tensor) -> Any:
        position = tf.raw_ops.ReadVariableOp(resource=cursor, dtype=tf.int32)
        tf.raw_ops.AssignVariableOp(resource=cursor, value=position + 1)
        batches = tf.raw_ops.ReadVariableOp(resource=held, dtype=tf.variant)
        return tf_private.from_flat(optional, [tf.gather(batches, position)]).get_value()

    return next_batch


def _on_demand() -> Any:
    """A batch that is fetched ahead would be that of the last execution."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    return options
