"""Find which steps of a window went wrong, by running them again on copies of the variables.

This run forward starts from the window's snapshot. Its results are compared with the real ones as
it goes, so that no fault is blamed on a step whose state never existed.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import missing
from tfinspect.execute.executable import Rerun
from tfinspect.execute.variables import State, non_finite, worsened
from tfinspect.monitor import symptoms
from tfinspect.monitor.window import Fault, Moment, Ran, Sign, Window
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Harm, Symptom, as_real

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
        """The following step. Once the run has drifted, the variables stay as they were then."""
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
    """The wanted steps that lie inside an execution, where no snapshot can be taken."""
    wanted = numbers.intersection(ran.position.number for ran in window.steps[1:])
    if not wanted:
        return []
    passed = itertools.islice(visits(window), max(wanted) - window.steps[0].position.number + 1)
    return [replace(v.moment, finite=finite) for v in passed if v.ran.position.number in wanted]


def faults(window: Window) -> Iterator[Fault]:
    """The faulty steps, in order.

    Two things need a step: each sign in the results, and each variable that is spoilt at the
    window's end. The run forward goes only as far as it takes to account for them all.
    """
    unexplained = dict(window.spoilt)
    last_sign = max(window.signs, default=-1)
    answered: set[range] = set()
    for visit in visits(window):
        ran = visit.ran
        sign = _sign_of(visit, window.signs.get(ran.group[-1]), ran.group in answered)
        ruined = _ruined_by(visit, unexplained, window)
        if ruined or (sign and not sign.symptom.is_only_in_batch):
            answered.add(ran.group)
        if sign or ruined:
            unexplained = {path: nan for path, nan in unexplained.items() if path not in ruined}
            yield _fault(visit, sign, ruined, window)
        if not unexplained and ran.position.number >= last_sign:
            return
        if sign and sign.symptom.raised:
            return


def _sign_of(visit: Visit, of_group: Sign | None, is_answered: bool) -> Sign | None:
    """This step's sign. Only a group's last step has results, so that one may be any step's."""
    ran = visit.ran
    if of_group is None or len(ran.group) == 1:
        return of_group
    is_last = ran.position.number == ran.group[-1]
    if of_group.symptom.raised:
        if isinstance(visit.rerun, tf.errors.InvalidArgumentError):
            return of_group
    elif visit.agreement and isinstance(visit.rerun, Rerun):
        own = symptoms.sign_in(ran.job, visit.rerun.outputs)
        if own is not None and (is_answered or not is_last or not own.symptom.is_only_in_batch):
            return own
    if of_group.symptom.is_only_in_batch:
        return of_group if missing.in_batch(ran.job, ran.tapped) else None
    # If no member shows the sign again, the last one answers for it.
    return of_group if is_last and (of_group.symptom.raised or not is_answered) else None


def _ruined_by(visit: Visit, unexplained: Mapping[str, bool], window: Window) -> dict[str, bool]:
    """Which of the spoilt variables this step spoilt, each with whether it holds a NaN."""
    if not unexplained:
        return {}
    is_last = visit.ran is window.steps[-1]
    if visit.agreement is Agreement.DRIFTED:
        # No step can be told from another. The first with a sign, or else the last, stands for it.
        return dict(unexplained) if is_last or visit.ran.position.number in window.signs else {}
    if is_last and window.edited_since.isdisjoint(unexplained):
        after = dict(unexplained)  # These are the real variables, so no rerun is needed.
    else:
        after = non_finite({path: visit.after[path] for path in unexplained})
    ruined = worsened(non_finite({path: visit.before[path] for path in after}), after)
    # A rerun can meet a NaN of its own. The real results of this step or the next one show that.
    if ruined and visit.next and visit.next.agreement_after is Agreement.DRIFTED:
        return {}
    return ruined


def _fault(visit: Visit, sign: Sign | None, ruined: Mapping[str, bool], window: Window) -> Fault:
    symptom, signature = sign or (Symptom(), symptoms.dirty_inputs(visit.ran.job))
    uses = {path: window.variables[path].use for path in ruined}
    harms = (Harm(use.role, path, ruined[path], None, use.is_buffer) for path, use in uses.items())
    drifted = visit.agreement is Agreement.DRIFTED
    symptom = replace(symptom, harms=(*symptom.harms, *harms), drifted=drifted)
    return Fault(replace(visit.moment, finite=symptom.is_only_in_batch), symptom, signature)


def redo_without(fault: Fault, window: Window) -> tuple[list[Ran], State]:
    """Run the steps after a fault as if it had never come. Gives them, and the state after."""
    number, state, steps = fault.moment.position.number, fault.moment.snapshot.variables, []
    for ran in window.steps:
        if (own := ran.position.number) > number:
            state, outputs, _ = ran.job.executable.rerun(window.snapshot(ran, state | ran.edits))
            steps.append(ran._replace(outputs=outputs, group=range(own, own + 1)))
    return steps, state
