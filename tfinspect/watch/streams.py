"""Keep track of seeded `tf.random` streams, where their draws could not be tapped.

How far a stream had got before the watch began is found by trying, against the results of the
first watched step.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tfinspect.replay import draws, tf_private
from tfinspect.replay.draws import Position
from tfinspect.replay.rewrite import Tap
from tfinspect.watch import locate
from tfinspect.watch.guard import Guard
from tfinspect.watch.plan import Plan, Tapped, has_seeded_kernel
from tfinspect.watch.symptoms import Tick
from tfinspect.watch.variables import State, is_finite

_SEARCH_SECONDS = 5.0

Offset = tuple[int, int]
"""The steps and the rows that a trace ran before the watch began."""


class Streams:
    """Those of one call."""

    def __init__(self) -> None:
        self.steps_before = 0
        """The most steps that can have run before this call, and also the likeliest number."""
        self.begin_here = False
        """The function that holds them has never run."""
        self._of_plan: dict[Plan | None, _Stream] = {}

    def advance(self, ticks: Sequence[Tick], before: State) -> bool:
        """Note one execution. Gives whether it made draws that were not tapped."""
        job = ticks[-1].job
        if job.plan is None or not job.plan.draws or job.tapped:
            return False
        if job.plan not in self._of_plan:
            offset = (0, 0) if self.begin_here else None
            self._of_plan[job.plan] = _Stream(job.plan, ticks, before, self.steps_before, offset)
        for tick in ticks:
            self._of_plan[job.plan].advance(tick)
        return True

    def position(self, tick: Tick) -> Position | None:
        """Where that is known without a search."""
        stream = self._of_plan.get(tick.job.plan)
        return stream.position(tick) if stream else None

    def recover(self, ticks: Sequence[Tick]) -> None:
        """Give these steps the draws that they made, as if those had been tapped."""
        for tick in ticks:
            if stream := self._of_plan.get(tick.job.plan):
                Guard.optional(partial(stream.recover, tick))


class _Stream:
    """The untapped draws of one trace."""

    def __init__(
        self, plan: Plan, first: Sequence[Tick], before: State, guess: int, offset: Offset | None
    ) -> None:
        self._first, self._before, self._guess = first, before, guess
        self._places = {
            Tap(place.path, place.op.outputs[0]): place
            for place in plan.program.places
            if place.op.type in draws.STATELESS and place.direct and has_seeded_kernel(place)
        }
        self._like: dict[int, Tapped] = {}
        self._steps = self._rows = 0
        computable = self._places.keys() == set(plan.draws)
        self._offset = offset if computable else None
        self._may_search = computable and offset is None

    def advance(self, tick: Tick) -> None:
        tick.drawn_before = self._steps, self._rows
        self._steps, self._rows = self._steps + 1, self._rows + tick.job.rows

    def position(self, tick: Tick) -> Position | None:
        return self._offset and _position(tick, self._offset)

    def recover(self, tick: Tick) -> None:
        if self._may_search:
            self._may_search = False
            self._offset = next(filter(self._fits, self._candidates()), None)
        if self._offset is not None and not tick.job.tapped:
            tick.job.tapped = self._draws(tick, self._offset)

    def _candidates(self) -> Iterator[Offset]:
        yield 0, 0
        if not all(map(is_finite, self._first[-1].job.outputs or ())):
            return  # A NaN would fit too much.
        size, deadline = self._first[0].job.rows or 1, time.perf_counter() + _SEARCH_SECONDS
        # A trace for batches of any size has seen the partial ones too.
        fixed = all(draws.has_fixed_shape(p.op, p.body) for p in self._places.values())
        for rows in range(self._guess * size, 0, -size if fixed else -1):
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
        job, position = tick.job, _position(tick, offset)
        if job.rows not in self._like:
            self._like[job.rows] = locate.run_aside(job, self._before, list(self._places))[2]
        like = self._like[job.rows]
        return {
            tap: draws.drawn_at(position, place.op, place.body, tf_private.shape_of(like[tap]))
            for tap, place in self._places.items()
        }


def _position(tick: Tick, offset: Offset) -> Position:
    steps, rows = tick.drawn_before
    return Position(steps + offset[0], rows + offset[1], tick.job.rows)
