"""Test whether a fit diverged, and find a learning rate or a scale with which it would not."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfinspect.causes.suspects import Attempt
from tfinspect.diagnose import divergence, roles
from tfinspect.diagnose.words import number
from tfinspect.execute.variables import State
from tfinspect.experiment.bench import Bench
from tfinspect.experiment.changes import Change, Tensor, Variables, WithoutTotals
from tfinspect.private import tf_private
from tfinspect.record import Array, Birth, Check, Step, as_real

_STEPS = 10
"""How many times a fix has to train on the batch, from the weights before the climb."""
_CLIMB = 3.0
_HUGE_GROWTH = 1e3

EarlierWeights = Callable[[int], State | None]
"""Gives the sound variables from before a step of the same call, if any were kept."""


def checks(bench: Bench, birth: Birth, earlier: EarlierWeights) -> Iterator[Check]:
    """The experiments on divergence and on its fixes. None if the losses do not suggest it."""
    step = bench.trace.dumps[birth.dump].step
    if (began := divergence.onset(step, birth)) is None or (state := earlier(began)) is None:
        return
    state = _without_rates(state, bench, step)
    has_grown = _peak(bench.snapshot.variables, step) > _HUGE_GROWTH * _peak(state, step)
    if not (divergence.has_climbed(step) or has_grown):
        return  # A weight that was huge from the start, such as a bias, is no sign of it.
    result = bench.run(Variables(state))
    cured = result.cures(birth)
    yield Check(
        "divergence", "on the weights from before the climb", cured, cured and result.is_sound
    )
    can_train = bench.executable.reruns_exactly and bench.executable.outline.loss is not None
    if not (cured and can_train) or divergence.has_fallen(step, began):
        return
    # Training on one batch tells nothing unless it diverges as the real fit did.
    if _learns(bench, state):
        return
    # Scaled data calls for a new start, since the weights have grown to suit the large values.
    first = _without_rates(earlier(0) or state, bench, step)
    for attempts, start in ((_scalings(step), first), (_lower_rates(step), state)):
        working = (words for words, changes in attempts if _learns(bench, start, changes))
        if advice := next(working, None):
            yield Check("fix", advice, cured=True, sound=True)


def _without_rates(state: State, bench: Bench, step: Step) -> State:
    """The earlier values of this step's variables. The learning rate stays as it is now."""
    rates = {dump.node.variable for dump in roles.learning_rates(step)}
    return {path: state[path] for path in bench.snapshot.variables.keys() & state.keys() - rates}


def _peak(state: State, step: Step) -> float:
    arrays = (as_real(tf_private.view(state[p])) for p in divergence.trained(step) if p in state)
    return max((float(np.abs(array).max(initial=0)) for array in arrays), default=0.0)


def _learns(bench: Bench, state: State, changes: Sequence[Change] = ()) -> bool:
    """Whether some steps on the batch stay finite, and end with a loss below the first one."""
    losses = []
    for _ in range(_STEPS):
        outcome = bench.run(*changes, Variables(state), WithoutTotals(bench.executable)).with_state
        if outcome.symptom is not None and not outcome.symptom.may_be_harmless:
            return False
        losses.append(float(outcome.outputs[bench.executable.outline.loss or 0]))
        if not abs(losses[-1]) <= _CLIMB * abs(losses[0]):
            return False
        state = state | outcome.state
    return losses[-1] < losses[0]


def _lower_rates(step: Step) -> Iterator[Attempt]:
    reads = roles.learning_rates(step)
    if reads and (rate := reads[0].summary.peak):
        for power in (1, 2, 3, 5):
            lower = 10.0 ** (math.floor(math.log10(rate) + 0.5) - power)
            changes = [Tensor(read, lambda x, by=lower / rate: x * by) for read in reads]  # type: ignore[misc]
            yield Attempt(f"lower the learning rate from {number(rate)} to {lower:g}", changes)


def _scalings(step: Step) -> Iterator[Attempt]:
    """Advice to standardise the large inputs, then the large targets, and then both."""
    found = []
    for parts, what in zip(divergence.unscaled_parts(step), ("inputs", "targets"), strict=True):
        if parts:
            advice = f"standardise the {what}"
            found.append(Attempt(advice, [Tensor(part, _standardised) for part in parts]))
    yield from found
    if len(found) == 2:
        yield Attempt(
            "standardise the inputs and the targets", [*found[0].changes, *found[1].changes]
        )


def _standardised(x: Array) -> Array:
    axes = tuple(range(max(x.ndim - 1, 1)))
    spread = x.std(axes)
    return np.asarray((x - x.mean(axes)) / np.where(spread > 0, spread, 1))
