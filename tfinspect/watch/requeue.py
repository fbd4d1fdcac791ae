"""Hand batches that were already taken from an iterator to code that needs a real iterator."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfinspect.replay import tf_private


class Requeue:
    def __init__(self, spec: Any) -> None:
        self._spec = spec
        self._queue: Any = None
        self._endless: Any = None

    def iterator(self, batches: Sequence[Any], full: bool) -> Any:
        """Unless `full`, it ends after these batches, as the user's own did."""
        if self._queue is None:
            with tf.device("CPU"):
                self._queue = tf.queue.FIFOQueue(-1, tf_private.flat_dtypes(self._spec))
        for data in batches:
            tensors = tf_private.to_flat(self._spec, data)
            tf.raw_ops.QueueEnqueueV2(handle=self._queue.queue_ref, components=tensors)
        if not full:
            return iter(self._dataset(len(batches)))
        self._endless = self._endless or iter(self._dataset(-1))
        return self._endless

    def _dataset(self, count: int) -> Any:
        queue, spec = self._queue, self._spec

        def take(_: Any) -> Any:
            return tf_private.from_flat(spec, tf.nest.flatten(queue.dequeue()))

        # Reading ahead would block on the empty queue.
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        options.autotune.enabled = False
        ticks = tf.data.Dataset.from_tensors(0).repeat(count)
        return ticks.map(tf.autograph.experimental.do_not_convert(take)).with_options(options)
