"""Take several batches from an iterator, hold them, and hand them on through another one.

It is all one compiled call, because a model that runs many steps per execution does so to
avoid a trip through Python for each batch.
"""

from typing import Any

import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.replay.tf_private import Tensor


class Requeue:
    def __init__(self, spec: Any, count: int) -> None:
        self._spec, self._count = spec, count
        self._optional = tf.OptionalSpec(spec)
        nothing = tf.stack(tf_private.to_flat(self._optional, tf.experimental.Optional.empty(spec)))
        self.iterator = iter(self._dataset(nothing[:0]))
        """Gives the batches last taken, and then ends. It can never block."""
        self.take = tf.function(self._take, autograph=False)

    def _take(self, source: Any) -> tuple[Tensor, Tensor]:
        """The batches, each wrapped as one element of a vector, and their numbers of rows."""

        def take_one(taken: Tensor, more: Tensor, held: Any, rows: Any) -> tuple[Any, ...]:
            optional = source.get_next_as_optional()
            more = optional.has_value()
            size = tf.cond(more, lambda: _rows_in(optional.get_value()), lambda: 0)
            wrapped = tf_private.to_flat(self._optional, optional)[0]
            held, rows = held.write(taken, wrapped), rows.write(taken, size)
            return taken + tf.cast(more, tf.int32), more, held, rows

        taken, _, held, rows = tf.while_loop(
            lambda taken, more, *lists: more & (taken < self._count),
            take_one,
            (0, True, _growing(tf.variant), _growing(tf.int32)),
            parallel_iterations=1,
        )
        batches = held.stack()[:taken]
        tf_private.restart_iterator(self.iterator, self._dataset(batches))
        return batches, rows.stack()[:taken]

    def batch(self, batches: Tensor, position: int) -> Any:
        return self._unwrap(batches[position])

    def _unwrap(self, wrapped: Tensor) -> Any:
        return tf_private.from_flat(self._optional, [wrapped]).get_value()

    def _dataset(self, batches: Tensor) -> Any:
        unwrap = tf.autograph.experimental.do_not_convert(lambda wrapped: self._unwrap(wrapped))
        return tf.data.Dataset.from_tensor_slices(batches).map(unwrap)


def _growing(dtype: tf.DType) -> Any:
    return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=())


def _rows_in(batch: Any) -> Tensor:
    leaves = (leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf) and leaf.shape.rank)
    leaf = next(leaves, None)
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int32)
    return tf.constant(0) if leaf is None else tf.shape(leaf)[0]
