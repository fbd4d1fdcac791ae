"""Decide by experiment whether an edit cures a step, or only makes it finite.

Both the unchanged and the edited code are traced afresh, and run on benches from the state that
the failed step started from. `docs/fixes.md` lists what must hold.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.causes import suspects
from tfinspect.causes.edits.keywords import EPSILON_KEYWORDS
from tfinspect.causes.edits.source import Proposal
from tfinspect.diagnose import roles
from tfinspect.diagnose.case import Case
from tfinspect.diagnose.words import counted, number
from tfinspect.execute import variables
from tfinspect.execute.job import Job
from tfinspect.execute.variables import State
from tfinspect.experiment.altered import Skim
from tfinspect.experiment.bench import Bench, BenchRun, Result
from tfinspect.experiment.changes import (
    Change,
    Rewrite,
    Rows,
    Tensor,
    Variables,
    Wider,
    WithoutTotals,
)
from tfinspect.experiment.draws import on_the_same_draws
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor as Value
from tfinspect.record import Array, Dump, Finding, Harm, Step, Trace, as_real
from tfinspect.record.edit import NoFixError
from tfinspect.record.ops import Accepts, facts_of
from tfinspect.replay.recorder import Recorder

FURTHER_STEPS = 30
_COMPARED_STEPS = 4
"""In so many of the further steps, the unchanged code runs too."""
_UNUSUAL = 50.0
"""A loss or a gradient of this many times the healthy size is a fault that was only hidden."""
_SATURATING = 200.0
"""From here on, a sigmoid or a softmax gives exactly 0 and 1 in float32."""


class RejectedError(Exception):
    """The edit failed a check. The message says which, to follow the words "With it"."""


class Traced:
    """One fresh trace of the step, with a bench for each recorded batch. The first one failed."""

    def __init__(self, jobs: Sequence[Job], known: variables.Variables, state: State) -> None:
        self.jobs, self.known = jobs, known
        self.benches = [
            Bench(job.executable, job.snapshot(known, state, {}), job.batch().parts) for job in jobs
        ]

    def run(self, batch: int, draws: Sequence[Array], *changes: Change) -> Result:
        bench = self.benches[batch]
        return on_the_same_draws(bench, draws, *changes, WithoutTotals(bench.executable))

    def draws_of(self, batch: int, outcome: BenchRun) -> list[Array]:
        taps = self.benches[batch].executable.random_draws
        return [tf_private.view(outcome.tapped[tap]) for tap in taps if tap in outcome.tapped]

    def replay(self, batch: int, result: Result, step: Step) -> Trace:
        """Its dumps are not those of `step`, so only their own fields may be read."""
        recorder = Recorder(budget=0)
        return recorder.trace(step, self.benches[batch].replay(result.setup, recorder), False)


class _Healthy(NamedTuple):
    """A run in which the unchanged code was sound, and the edited code agreed with it."""

    batch: int
    result: Result
    size: float


FindingsOf = Callable[[Traced, int, Result], list[Finding]]
"""Gives the errors and warnings of a run of one batch."""


class Prover:
    """Puts the edits for one fault to the test."""

    def __init__(
        self,
        case: Case,
        unchanged: Traced,
        draws: Sequence[Array],
        ignored: Collection[str],
        findings_of: FindingsOf,
    ) -> None:
        """`draws` are the failed step's. Raises `NoFixError` if that step does not fail again."""
        self._case, self._step, self._unchanged = case, case.failing.step, unchanged
        self._draws, self._ignored, self._findings_of = draws, ignored, findings_of
        self._failed = unchanged.run(0, draws)
        has_halves = any("float16" in dump.dtype for dump in case.trace.dumps)
        self._tolerance = 3e-2 if has_halves else 2e-3
        if self._is_sound(self._failed.outcome) and not self._harms(
            unchanged.replay(0, self._failed, self._step).harms
        ):
            raise NoFixError(
                "The step does not fail when its code is traced again, so no edit can be tested. "
                "If the code has changed since the run, run it again."
            )

    def prove(self, proposal: Proposal, edited: Traced, tick: Callable[[], None]) -> str:
        """The sentences on what was checked. Raises `RejectedError` if a check fails."""
        result = edited.run(0, self._draws)
        mended = result.with_state
        if not self._is_sound(mended):
            raise RejectedError("the step still fails")
        trace = edited.replay(0, result, self._step)
        if self._harms(trace.harms):
            raise RejectedError("the step still fails when it is run op by op")
        healthy = list(self._with_healthy_rows(edited))
        tick()
        extremes = self._try_extremes(proposal, edited, trace)
        last, compared = self._train_on(edited, mended.state, tick)
        healthy += compared
        claims = [f"With the edit, step {self._step.number} is finite"]
        claims += self._compare(proposal, mended, trace, healthy)
        if extremes:
            claims.append("it holds at the extremes of the operand")
        claims.append(self._look_for_warnings(edited, *last))
        return f"{'; '.join(claims)}. {proposal.caveat}".strip()

    # Soundness.

    def _harms(self, harms: Sequence[Harm]) -> list[Harm]:
        """Without the infinite outputs that an ignored layer may be meant to give."""
        meant = ("prediction", "output") if self._ignored else ()
        return [harm for harm in harms if harm.nan or harm.role not in meant]

    def _is_sound(self, outcome: BenchRun) -> bool:
        if (symptom := outcome.symptom) is None:
            return True
        is_marked = symptom.raised or symptom.bad_index or symptom.decided
        return not (is_marked or self._harms(symptom.harms))

    # The healthy rows.

    def _with_healthy_rows(self, edited: Traced) -> Iterator[_Healthy]:
        """Both codes on the failed batch, with its healthy rows in the place of the others."""
        bad, count = set(self._case.fault.rows or ()), edited.benches[0].row_count
        good = [row for row in range(count) if row not in bad]
        if bad and good:
            order = [good[row % len(good)] if row in bad else row for row in range(count)]
            result = edited.run(0, self._draws, Rows(order))
            yield from self._agreement(0, self._draws, Rows(order), result.with_state)

    def _agreement(
        self, batch: int, draws: Sequence[Array], change: Change, edited: BenchRun
    ) -> Iterator[_Healthy]:
        """Where the unchanged code is sound, the edited code must give the same."""
        result = self._unchanged.run(batch, draws, change)
        if self._is_sound(plain := result.with_state):
            start = result.setup.snapshot.variables
            if not self._are_close(plain.outputs, edited.outputs):
                raise RejectedError("the results of healthy rows change")
            if not _update_alike(start, plain.state, edited.state):
                raise RejectedError("healthy rows train the weights in another way")
            yield _Healthy(batch, result, self._size(plain.outputs))

    def _are_close(self, expected: Sequence[Value], got: Sequence[Value]) -> bool:
        if len(expected) != len(got):
            return False
        for one, other in zip(_floats(expected), _floats(got), strict=False):
            slack = self._tolerance * (0.01 + 0.1 * _peak(one))
            if one.shape != other.shape or not np.allclose(other, one, self._tolerance, slack):
                return False
        return True

    # The mended rows.

    def _size(self, outputs: Sequence[Value]) -> float:
        """That of the step's loss or, if it has none, of its largest result."""
        loss = self._unchanged.benches[0].executable.outline.loss
        return max(map(_peak, _floats(outputs if loss is None else [outputs[loss]])), default=0.0)

    @cached_property
    def _in_float64(self) -> tuple[Sequence[Value], float] | None:
        """The results and the size of the gradients of the unchanged step, if they are finite."""
        wide = self._unchanged.run(0, self._draws)
        bench = self._unchanged.benches[0]
        wide = Result(bench, Wider("float64").apply(wide.setup))
        trace = self._unchanged.replay(0, wide, self._step)
        if trace.harms or trace.notes:
            return None
        skim = Skim({dump.node_name for dump in trace.dumps})
        bench.replay(wide.setup, skim)
        return None if skim.results is None else (skim.results, _gradient_size(trace))

    def _compare(
        self, proposal: Proposal, mended: BenchRun, trace: Trace, healthy: Sequence[_Healthy]
    ) -> list[str]:
        """Check the mended step's results and gradients against whatever is known to be right."""
        claims = ["healthy rows give the same results"] if healthy else []
        before = self._failed.outcome.outputs
        had_results = bool(before) and all(np.isfinite(a).all() for a in _floats(before))
        if had_results and self._case.failing.phase == "backward":
            if not self._are_close(before, mended.outputs):
                raise RejectedError("the step's results change, though they were finite")
            claims = claims or ["its results are unchanged"]
        size, gradient = self._size(mended.outputs), _gradient_size(trace)
        if proposal.is_stable_form and (wide := self._in_float64):
            if not self._are_close(wide[0], mended.outputs) or gradient > 2 * wide[1] + 1e-3:
                raise RejectedError("the step does not agree with the same step in float64")
            return [*claims, "it agrees with the same step in float64"]
        if not claims:
            claims = ["the unchanged code has no healthy rows to compare with"]
        usual = max((each.size for each in healthy), default=_usual_loss(self._step))
        usual = max(usual, 1.0, self._size(before) if had_results else 0.0)
        usual_gradient = usual * _loss_scale(self._case.trace)
        if healthy and gradient > _UNUSUAL * usual_gradient:
            like = self._unchanged.replay(healthy[0].batch, healthy[0].result, self._step)
            usual_gradient = _gradient_size(like)
        if size <= _UNUSUAL * usual and gradient <= _UNUSUAL * usual_gradient:
            what = "results and gradients" if gradient else "results"
            return [*claims, f"its {what} are of ordinary size"]
        wide = self._in_float64
        if wide and size <= 2 * self._size(wide[0]) and gradient <= 2 * wide[1]:
            return [*claims, "it gives no larger numbers than the same step in float64"]
        if size > _UNUSUAL * usual:
            raise RejectedError(f"a result is {number(size)}, far above its usual size")
        raise RejectedError(f"a gradient is {number(gradient)}, far above its usual size")

    # The extremes.

    def _try_extremes(self, proposal: Proposal, edited: Traced, trace: Trace) -> int:
        """Run the edited step with the operand pushed to its limits. Gives how many were tried."""
        count = 0
        for dump, rewrite in _extremes(self._case, proposal):
            if twins := _twins_in(trace, dump):
                result = edited.run(0, self._draws)
                setup = result.setup
                for twin in twins:
                    setup = Tensor(twin, rewrite).apply(setup)
                extreme = edited.replay(0, Result(edited.benches[0], setup), self._step)
                if self._harms(extreme.harms):
                    raise RejectedError("the step fails for other values that the operand can take")
                count += not extreme.notes
        return count

    # Further steps.

    def _train_on(
        self, edited: Traced, state: State, tick: Callable[[], None]
    ) -> tuple[tuple[int, Result], list[_Healthy]]:
        """Gives the last step's batch and run, and the steps in which both codes agreed."""
        healthy: list[_Healthy] = []
        for count in range(1, FURTHER_STEPS + 1):
            tick()
            batch, change = count % len(edited.benches), Variables(state)
            bench = edited.benches[batch]
            result = bench.run(change, WithoutTotals(bench.executable))
            if not self._is_sound(outcome := result.with_state):
                raise RejectedError(f"the step fails again after {counted(count, 'more step')}")
            if count <= _COMPARED_STEPS:
                healthy += self._agreement(batch, edited.draws_of(batch, outcome), change, outcome)
            state = state | outcome.state
        return (batch, result), healthy

    def _look_for_warnings(self, edited: Traced, batch: int, result: Result) -> str:
        found = [f for f in self._findings_of(edited, batch, result) if f.severity != "notice"]
        if found:
            title = found[0].title.partition(f" in {self._step.call}, step")[0]
            raise RejectedError(f'this is still wrong: "{title}". {found[0].message.rstrip(".")}')
        count = len(edited.benches)
        batches = f"{count} recorded batches" if count > 1 else "its batch"
        return f"and {FURTHER_STEPS} more steps over {batches} stay finite, with no warning"


def _floats(tensors: Sequence[Value]) -> list[Array]:
    kept = (t for t in tensors if t is not None and (t.dtype.is_floating or t.dtype.is_complex))
    return [as_real(tf_private.view(tensor)).astype(np.float64) for tensor in kept]


def _peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _update_alike(start: State, one: State, other: State) -> bool:
    """Whether two runs moved the variables in nearly the same way."""
    moved = apart = size = 0.0
    for path in one.keys() & other.keys():
        if one[path].dtype.is_floating and start[path].shape == one[path].shape:
            was, a, b = (tf.cast(state[path], tf.float32) for state in (start, one, other))
            moved += float(tf.norm(a - was))
            apart += float(tf.norm(a - b))
            size += float(tf.norm(was))
    return not apart > 0.1 * moved + 1e-6 * size


def _gradient_size(trace: Trace) -> float:
    """The largest element of the gradients that reach the optimizer or leave the step."""
    backward = {dump.index for dump in trace.dumps if dump.phase == "backward"}
    applied = (i for dump in trace.dumps if dump.phase == "update" for i in dump.input_indexes)
    ends = backward.intersection(applied) or {i for i in backward if not trace.consumers_of(i)}
    floats = (trace.dumps[index] for index in ends if "float" in trace.dumps[index].dtype)
    return max((dump.summary.peak for dump in floats), default=0.0)


def _usual_loss(step: Step) -> float:
    losses = [abs(loss) for loss in step.owner.losses[: step.number] if math.isfinite(loss)]
    given = (min(d.summary.peak, 1e15) ** 2 for d in step.dumps if d.node.is_given)
    return float(np.median(losses)) if losses else max(given, default=1.0)


def _loss_scale(trace: Trace) -> float:
    scale = roles.loss_scale(trace.dumps[0].step)
    return max(scale.before, 1.0) if scale else 1.0


def _extremes(case: Case, proposal: Proposal) -> Iterator[tuple[Dump, Rewrite]]:
    """Tensors of the failed step, each with the worst values that it can take."""

    def filled(value: float) -> Rewrite:
        return lambda x: np.full_like(x, value)

    def alternating(size: float) -> Rewrite:
        return lambda x: size * (-1.0) ** np.arange(x.size).reshape(x.shape)

    def further(x: Array) -> Array:
        return np.asarray(np.clip(10 * x, -6e4, 6e4))

    op = proposal.guarded or suspects.forward_op(case) or case.failing
    operand, accepts = suspects.operand_of(op), facts_of(op.op_type).accepts
    if operand is not None and op.op_type not in ("Softmax", "Mean", "Cholesky"):
        if accepts is None and case.operand != 0:
            yield from [(operand, further)] if math.isfinite(case.operand) else ()
        elif proposal.guarded is not None:
            low, high = (accepts or Accepts()).low, (accepts or Accepts()).high
            edges = [edge for edge in (low, high) if math.isfinite(edge)] or [0.0]
            if accepts and accepts.excess(case.operand):
                edges.append(2 * case.operand)
            yield from ((operand, filled(edge)) for edge in edges)
    if any(name in EPSILON_KEYWORDS for _, name, _ in proposal.attributes):
        sums = (dump for dump in case.dumps[::-1] if facts_of(dump.op_type).passes == "sum")
        terms = next((dump.inputs for dump in sums), ())
        yield from ((term, filled(0.0)) for term in terms if not term.node.bookkeeping)
    for dump in case.dumps[-2::-1]:
        gives = facts_of(dump.op_type).gives
        if gives and dump.inputs and math.isfinite(gives[1]):
            yield dump.inputs[0], alternating(_SATURATING)
            yield dump.inputs[0], alternating(-_SATURATING)
            return
        if dump.op_type == "Exp":
            yield dump.inputs[0], further
            return


def _twins_in(trace: Trace, dump: Dump) -> list[Dump]:
    """The tensor of the edited step that is a given one of the failed step, if it has one."""

    def looks(each: Dump) -> tuple[object, ...]:
        return each.op_type, each.phase, each.layer, each.shape, each.dtype, each.output_slot

    alike = {each.node_name: each for each in trace.dumps if looks(each) == looks(dump)}
    if dump.node_name in alike:
        return [alike[dump.node_name]]
    # A model that was built again has other numbers in its names.
    same = [each for each in alike.values() if each.summary == dump.summary]
    return same[:1]
