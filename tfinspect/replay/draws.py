"""What a seeded `tf.random` op drew, worked out from its place in its stream.

Such a kernel is a counter-based generator: its draw equals the stateless op's, at a counter
that has moved on by 256 for each element drawn before.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Body, Op
from tfinspect.private.tf_private import Tensor

STATELESS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniformV2,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormalV2,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormalV2,
}
_PHILOX = 1


class StreamPosition(NamedTuple):
    """How much a trace had run before one of its steps."""

    steps: int
    rows: int
    own_rows: int


def has_fixed_shape(op: Op, body: Body) -> bool:
    """Otherwise its draws are taken to grow with the batch."""
    return body.constant(op.inputs[0]) is not None


def drawn_at(position: StreamPosition, op: Op, body: Body, shape: Sequence[int]) -> Tensor:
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
