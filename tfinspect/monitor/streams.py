"""Keep track of seeded `tf.random` streams, where their draws could not be tapped.

How far a stream had got before the watch began is found by trying, against the results of the
first watched step.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from tfinspect import guard
from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.variables import is_finite
from tfinspect.graph.variants import Tap
from tfinspect.monitor.window import Ran, Window
from tfinspect.private import tf_private
from tfinspect.replay import kernels
from tfinspect.replay.kernels import StreamPosition

_SEARCH_SECONDS = 5.0

Offset = tuple[int, int]
"""The steps and the rows that a trace ran before the watch began."""


class Streams:
    """Where each seeded `tf.random` op of one call stands in its stream."""

    def __init__(self, steps_before: int) -> None:
        """`steps_before` is the most steps that can have run, and also the likeliest number."""
        self._steps_before = steps_before
        self._streams: dict[Executable, _Stream] = {}

    def advance(self, window: Window) -> None:
        """Count a window's draws. Where they are not tapped, a window is one execution."""
        executable = window.steps[0].job.executable
        if executable.draws and executable.can_rerun and not window.steps[-1].tapped:
            if executable not in self._streams:
                self._streams[executable] = _Stream(window, self._steps_before)
            self._streams[executable].advance(window.steps)

    def positions(self, ran: Ran) -> dict[Tap, StreamPosition]:
        """Where a step's draws stand in their streams, if that is known without a search."""
        stream = self._streams.get(ran.job.executable)
        position = stream and stream.known_position(ran)
        return dict.fromkeys(ran.job.executable.draws, position) if position else {}

    def with_draws(self, window: Window) -> Window:
        """The same window, as if its steps' draws had been tapped."""
        if (stream := self._streams.get(window.steps[0].job.executable)) is None:
            return window
        drawn = (guard.optional(partial(stream.draws, ran), ran.tapped) for ran in window.steps)
        steps = [ran._replace(tapped=own) for ran, own in zip(window.steps, drawn, strict=True)]
        return replace(window, steps=steps)


class _Stream:
    """The untapped draws of one trace."""

    def __init__(self, first: Window, steps_before: int) -> None:
        self._first, self._steps_before = first, steps_before
        self._executable = executable = first.steps[0].job.executable
        self._places = {
            Tap(place.path, place.op.outputs[0]): place
            for place in executable.program.places
            if place.op.type in kernels.STATELESS and place.direct and place.has_seeded_kernel
        }
        self._computable = self._places.keys() == set(executable.draws)
        self._shapes: dict[int, dict[Tap, tuple[int, ...]]] = {}
        self._total = 0, 0
        self._drawn_before: dict[int, Offset] = {}

    def advance(self, steps: Sequence[Ran]) -> None:
        first = {ran.position.number for ran in self._first.steps}
        self._drawn_before = {n: drawn for n, drawn in self._drawn_before.items() if n in first}
        for ran in steps:
            self._drawn_before[ran.position.number] = self._total
            self._total = self._total[0] + 1, self._total[1] + ran.job.rows

    def known_position(self, ran: Ran) -> StreamPosition | None:
        is_known = "_offset" in vars(self) or not self._steps_before
        return self._position(ran, self._offset) if is_known and self._offset else None

    def draws(self, ran: Ran) -> Tapped:
        return self._draws(ran, self._offset) if self._offset else {}

    @cached_property
    def _offset(self) -> Offset | None:
        return next(filter(self._fits, self._candidates()), None) if self._computable else None

    def _candidates(self) -> Iterator[Offset]:
        yield 0, 0
        if not all(map(is_finite, self._first.steps[-1].outputs or ())):
            return  # A NaN would fit too much.
        size, deadline = self._first.steps[0].job.rows or 1, time.perf_counter() + _SEARCH_SECONDS
        # A trace for batches of any size has seen the partial ones too.
        fixed = all(kernels.has_fixed_shape(p.op, p.body) for p in self._places.values())
        for rows in range(self._steps_before * size, 0, -size if fixed else -1):
            if time.perf_counter() > deadline:
                return
            yield -(-rows // size), rows

    def _fits(self, offset: Offset) -> bool:
        state = self._first.start
        for ran in self._first.steps:
            drawn = ran._replace(tapped=self._draws(ran, offset))
            state, outputs, _ = self._executable.rerun(self._first.snapshot(drawn, state))
        return all(
            # A group's predictions are joined, so only their end is this step's.
            np.allclose(np.ravel(a)[-np.size(b) :], np.ravel(b), rtol=1e-6, atol=0, equal_nan=True)
            for a, b in zip(self._first.steps[-1].outputs or (), outputs, strict=False)
        )

    def _draws(self, ran: Ran, offset: Offset) -> Tapped:
        if ran.job.rows not in self._shapes:
            snapshot = self._first.snapshot(ran, self._first.start)
            tapped = self._executable.rerun(snapshot, list(self._places)).tapped
            self._shapes[ran.job.rows] = {tap: tf_private.shape_of(t) for tap, t in tapped.items()}
        position, shapes = self._position(ran, offset), self._shapes[ran.job.rows]
        return {
            tap: kernels.drawn_at(position, place.op, place.body, shapes[tap])
            for tap, place in self._places.items()
        }

    def _position(self, ran: Ran, offset: Offset) -> StreamPosition:
        steps, rows = self._drawn_before[ran.position.number]
        return StreamPosition(steps + offset[0], rows + offset[1], ran.job.rows)
