"""Run a window's steps again on copies of the variables, and compare with what really happened."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute.executable import Rerun
from tfinspect.execute.variables import State
from tfinspect.monitor.window import Moment, Window
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import as_real

_ROUNDING = {tf.float16: 2e-2, tf.bfloat16: 1e-1}
_USUAL_ROUNDING = 1e-2


class Agreement(IntEnum):
    """How well a run forward has matched the real steps' results so far."""

    DRIFTED = 0
    CLOSE = 1
    """Within rounding, as on a GPU, whose kernels are not deterministic."""
    EXACT = 2


class Visit:
    """One step of a run forward. The step is run again only if something asks what it gave."""

    def __init__(self, window: Window, index: int, state: State, agreement: Agreement) -> None:
        self.ran, self.agreement = window.steps[index], agreement
        self.before = state | self.ran.edits
        self._window, self._index = window, index

    @cached_property
    def next(self) -> "Visit | None":
        """Once the run has drifted, the variables stay as they were then."""
        if self._index + 1 == len(self._window.steps):
            return None
        agreement = self.agreement and self.agreement_after
        state = self.after if agreement else self.before
        return Visit(self._window, self._index + 1, state, agreement)

    @cached_property
    def moment(self) -> Moment:
        snapshot = self._window.snapshot(self.ran, self.before)
        exact = self.agreement is Agreement.EXACT
        return Moment(self.ran.job, self.ran.position, snapshot, exact)

    @cached_property
    def rerun(self) -> Rerun | Exception:
        """What the step gave, or why it gave nothing."""
        if not self.ran.job.executable.can_rerun:
            return NotImplementedError("This step cannot run again.")
        try:
            return self.ran.job.executable.rerun(self.moment.snapshot)
        except (tf.errors.OpError, MemoryError) as error:
            guard.logger.info("A step failed when it ran again.", exc_info=True)
            return error

    @property
    def after(self) -> State:
        changes = self.ran.job.executable.writes
        return self.rerun.state if changes and isinstance(self.rerun, Rerun) else self.before

    @cached_property
    def agreement_after(self) -> Agreement:
        if not self.ran.job.executable.writes:
            return self.agreement
        if not isinstance(self.rerun, Rerun):
            return Agreement.DRIFTED
        return min(self.agreement, _compared(self.ran.outputs or (), self.rerun.outputs))


def visits(window: Window) -> Iterator[Visit]:
    visit: Visit | None = Visit(window, 0, window.start, Agreement.EXACT)
    while visit is not None:
        yield visit
        visit = visit.next


def _compared(real: Sequence[Tensor], again: Sequence[Tensor]) -> Agreement:
    agreement = Agreement.EXACT
    for one, other in zip(real, again, strict=False):
        if not one.dtype.is_floating:
            continue  # A count or a class can turn on the last bit of a float.
        # A group's predictions are joined, so only their end is its last step's.
        rerun = as_real(tf_private.view(other)).ravel()
        truth = as_real(tf_private.view(one)).ravel()[-rerun.size :]
        if truth.size != rerun.size:
            return Agreement.DRIFTED
        # A running mean that an earlier step spoilt starts clean in a rerun.
        truth, rerun = truth[np.isfinite(truth)], rerun[np.isfinite(truth)]
        if not np.array_equal(truth, rerun):
            rounding = _ROUNDING.get(one.dtype, _USUAL_ROUNDING) * max(np.abs(truth).max(), 1.0)
            if not np.abs(truth - rerun).max() <= rounding:
                return Agreement.DRIFTED
            agreement = Agreement.CLOSE
    return agreement


def moments(window: Window, numbers: frozenset[int], finite: bool) -> list[Moment]:
    """For steps in the middle of an execution, where no snapshot can be taken."""
    wanted = numbers.intersection(ran.position.number for ran in window.steps[1:])
    if not wanted:
        return []
    passed = itertools.islice(visits(window), max(wanted) - window.steps[0].position.number + 1)
    return [replace(v.moment, finite=finite) for v in passed if v.ran.position.number in wanted]
