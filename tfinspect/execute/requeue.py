"""Take several batches from an iterator, hold them, and hand them on through another one.

It is all compiled, because a model that runs many steps per execution does so to avoid a trip
through Python for each batch. A batch is held as one element of a vector of optionals.
"""

import functools
from typing import Any

import tensorflow as tf

from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor

_UNROLLED_MOST = 32
"""Batches per call. A `while_loop` takes five times as long as straight code."""


class Requeue:
    """Holds the batches of one execution at a time, for iterators of one `element_spec`."""

    def __init__(self, spec: Any, count: int) -> None:
        self._optional, self._count = tf.OptionalSpec(spec), count
        sizes = [min(count - start, _UNROLLED_MOST) for start in range(0, count, _UNROLLED_MOST)]
        self._takers = [_taker(self._optional, tf.data.IteratorSpec(spec), size) for size in sizes]
        with tf.device("CPU"):
            self._held = _variable(tf.variant)
            self._cursor, self._start = _variable(tf.int32), tf.constant(0)
        # Making an iterator takes longer than many steps do, so full executions share one.
        next_batch = _next_of(self._optional, self._held, self._cursor)
        self._dataset = tf.data.Dataset.range(1).repeat().map(next_batch).with_options(_on_demand())
        self._endless = iter(self._dataset)

    def take(self, source: Any) -> tuple[Tensor, list[int]]:
        """The next execution's batches, and their numbers of rows."""
        pieces, rows = [], []
        for taker in self._takers:
            piece, own_rows = taker(source)
            pieces.append(piece)
            rows += own_rows.numpy().tolist()
            if len(rows) < len(pieces) * _UNROLLED_MOST:
                break
        return pieces[0] if len(pieces) == 1 else _joined(pieces), rows

    def iterator(self, batches: Tensor, count: int) -> Any:
        """Gives those batches to one execution."""
        tf.raw_ops.AssignVariableOp(resource=self._held, value=batches)
        tf.raw_ops.AssignVariableOp(resource=self._cursor, value=self._start)
        return self._endless if count == self._count else iter(self._dataset.take(count))

    def iterator_of(self, batches: list[Any]) -> Any:
        """The same for batches that were taken in another way."""
        optionals = map(tf.experimental.Optional.from_value, batches)
        wrapped = [tf_private.to_flat(self._optional, each)[0] for each in optionals]
        return self.iterator(tf.raw_ops.Pack(values=wrapped), len(batches))

    def batch(self, batches: Tensor, position: int) -> Any:
        return _unwrap(self._optional, batches[position])


@functools.lru_cache(maxsize=32)
def _taker(optional: Any, iterator: Any, count: int) -> Concrete:
    """The first two arguments are specs."""

    def take(source: Any) -> tuple[Tensor, Tensor]:
        optionals = [source.get_next_as_optional() for _ in range(count)]
        wrapped = [tf_private.to_flat(optional, each)[0] for each in optionals]
        # Grappler turns a stack of one into `ExpandDims`, which has no kernel for optionals.
        batches = tf.stack(wrapped) if count > 1 else tf.reshape(wrapped[0], [1])
        taken = tf.math.count_nonzero([each.has_value() for each in optionals], dtype=tf.int32)

        def rows() -> Tensor:
            # The last batch stands in for the missing ones, which saves a branch for each.
            present = tf.gather(batches, tf.minimum(tf.range(count), taken - 1))
            sizes = [_rows_in(_unwrap(optional, each)) for each in tf.unstack(present, count)]
            return tf.stack(sizes)[:taken]

        return batches, tf.cond(taken > 0, rows, lambda: tf.zeros([0], tf.int32))

    return tf.function(take, autograph=False).get_concrete_function(iterator)


def _joined(pieces: list[Tensor]) -> Tensor:
    """`tf.concat` has no kernel for optionals."""
    return tf.raw_ops.Pack(values=[batch for piece in pieces for batch in tf.unstack(piece)])


def _variable(dtype: tf.DType) -> Tensor:
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=tf_private.anonymous_name())


def _next_of(optional: Any, held: Tensor, cursor: Tensor) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def next_batch(_: Tensor) -> Any:
        position = tf.raw_ops.ReadVariableOp(resource=cursor, dtype=tf.int32)
        tf.raw_ops.AssignVariableOp(resource=cursor, value=position + 1)
        batches = tf.raw_ops.ReadVariableOp(resource=held, dtype=tf.variant)
        return _unwrap(optional, tf.gather(batches, position))

    return next_batch


def _on_demand() -> Any:
    """A batch that is fetched ahead would be that of the last execution."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    return options


def _unwrap(optional: Any, wrapped: Tensor) -> Any:
    return tf_private.from_flat(optional, [wrapped]).get_value()


def _rows_in(batch: Any) -> Tensor:
    leaves = (leaf for leaf in tf.nest.flatten(batch) if tf.is_tensor(leaf) and leaf.shape.rank)
    leaf = next(leaves, None)
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int32)
    return tf.constant(0) if leaf is None else tf.shape(leaf)[0]
