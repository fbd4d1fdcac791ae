"""Work out what seeded `tf.random` ops drew, where their outputs could not be tapped.

Such a kernel is a counter-based generator: its draw equals the stateless op's, at a counter
that has moved on by 256 for each element drawn before. How many were drawn before the watch
began is found by trying, against the results of the first watched step.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.replay.graph import Op
from tfinspect.replay.rewrite import Tap
from tfinspect.watch import locate
from tfinspect.watch.plan import Plan, Tapped
from tfinspect.watch.symptoms import Tick
from tfinspect.watch.variables import State, is_finite

_STATELESS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniformV2,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormalV2,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormalV2,
}
_PHILOX = 1
_SEARCH_SECONDS = 5.0

Offset = tuple[int, int]
"""The steps and the rows that a trace ran before the watch began."""


class Stream:
    """The untapped draws of one trace, during one call."""

    def __init__(self, plan: Plan, first: Sequence[Tick], before: State, guess: int) -> None:
        """`guess` is the most steps that can have run before, and also the likeliest number."""
        self._plan, self._first, self._before, self._guess = plan, first, before, guess
        self._ops = {
            Tap(place.path, place.op.outputs[0]): (
                place.op,
                place.body.constant(place.op.inputs[0]),
            )
            for place in plan.program.places
            if place.op.type in _STATELESS and place.direct
        }
        self._shapes: dict[int, Tapped] = {}
        self._steps = self._rows = 0
        self._offset: Offset | None = None
        self._searched = self._ops.keys() != set(plan.draws)

    def advance(self, tick: Tick) -> None:
        tick.drawn_before = self._steps, self._rows
        self._steps, self._rows = self._steps + 1, self._rows + tick.job.rows

    def recover(self, tick: Tick) -> None:
        if not self._searched:
            self._searched = True
            self._offset = next(filter(self._fits, self._candidates()), None)
        if self._offset is not None:
            tick.job.tapped = self._draws(tick, self._offset)

    def _candidates(self) -> Iterator[Offset]:
        yield 0, 0
        if not all(map(is_finite, self._first[-1].job.outputs or ())):
            return  # A NaN would fit too much.
        size, deadline = self._first[0].job.rows or 1, time.perf_counter() + _SEARCH_SECONDS
        # A trace for batches of any size has seen the partial ones too.
        stride = 1 if any(shape is None for _, shape in self._ops.values()) else size
        for rows in range(self._guess * size, 0, -stride):
            if time.perf_counter() > deadline:
                return
            yield -(-rows // size), rows

    def _fits(self, offset: Offset) -> bool:
        state, outputs = self._before, None
        for tick in self._first:
            tick.job.tapped = self._draws(tick, offset)
            state, outputs, _ = locate.run_aside(tick.job, state)
            tick.job.tapped = {}
        real = self._first[-1].job.outputs
        return all(
            # A group's predictions are joined, so only their end is this step's.
            np.allclose(np.ravel(a)[-np.size(b) :], np.ravel(b), rtol=1e-6, atol=0, equal_nan=True)
            for a, b in zip(real or (), outputs or (), strict=True)
        )

    def _draws(self, tick: Tick, offset: Offset) -> Tapped:
        job = tick.job
        if job.rows not in self._shapes:
            self._shapes[job.rows] = locate.run_aside(job, self._before, list(self._ops))[2]
        steps, rows = tick.drawn_before
        draws = {}
        for tap, (op, fixed_shape) in self._ops.items():
            like = self._shapes[job.rows][tap]
            count = tf_private.count_of(like)
            if fixed_shape is None and job.rows:
                drawn = count * (rows + offset[1]) // job.rows
            else:
                drawn = count * (steps + offset[0])
            draws[tap] = _draw(op, like, drawn)
        return draws


def _draw(op: Op, like: tf.Tensor, drawn: int) -> tf.Tensor:
    key = np.array([op.attrs["seed"]], np.int64).view(np.uint64)
    counter = np.array([256 * drawn, op.attrs["seed2"]], np.int64).view(np.uint64)
    return _STATELESS[op.type](
        shape=tf.shape(like), key=key, counter=counter, alg=_PHILOX, dtype=like.dtype
    )
