"""Follow what a NaN decided: the ordinary-looking result that an op made out of it.

An argmax, a sort, a comparison or a cast to integers always gives such a result. A ReLU, a pooling
or a clip does so with some kernels. The elements of that result are marked, and the marks flow
through later ops as the values do. A decision whose marks reach a result of the step is harm.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.record import Array, Birth, Phase, as_real
from tfinspect.record.ops import facts_of
from tfinspect.replay import lineage
from tfinspect.replay.lineage import OpOutput
from tfinspect.replay.value import Decision, Value


def decides(op: Op) -> bool:
    """Whether the op is one whose first input is tested for NaN at every step."""
    if op.type == "Cast":
        source, target = (tf.as_dtype(op.attrs[name]) for name in ("SrcT", "DstT"))
        return bool(source.is_floating and target.is_integer)
    return op.facts.decision is not None


def differs_under_xla(op: Op, inputs: Iterable[Value]) -> bool:
    """Whether XLA's kernel may give another answer for these inputs than the plain one."""
    if op.facts.xla_differs == "always":
        return True
    may_differ = bool(op.facts.xla_differs or decides(op))
    return may_differ and any(value.summary and value.summary.non_finite for value in inputs)


def marks(output: OpOutput, births: Sequence[Birth], phase: Phase) -> dict[Decision, Array]:
    """The elements of an output that a NaN decided, here or in an earlier op."""
    found: dict[Decision, Array] = {}
    for decision, hit in (*_made(output, births, phase), *_handed_on(output)):
        if hit.any():
            hit = np.broadcast_to(hit, output.array.shape)
            found[decision] = found[decision] | hit if decision in found else hit
    kept = lineage.worth_keeping({decision.birth for decision in found}, births)
    by_birth = sorted(decision for decision in found if decision.birth in kept)
    return {decision: found[decision] for decision in by_birth[: len(kept) + lineage.BIRTHS_MOST]}


def everywhere(value: Value, selector: Value) -> dict[Decision, Array]:
    """The marks of what a branch gives, which `selector` picked."""
    return value.decided | dict.fromkeys(selector.decided, np.broadcast_to(True, value.shape))


def used_as_masks(output: OpOutput) -> Iterator[Decision]:
    """The comparisons by which this op drops the very NaN that they met.

    In `where(depth > 0, depth, 0)` the comparison is the user's test for a missing value.
    """
    facts = output.op.facts
    if facts.drops or facts.indexing:
        dropped = {birth for read in output.inputs for birth in read.taint}
        dropped -= output.value.taint.keys()
        for decision in (decision for read in output.inputs for decision in read.decided):
            if decision.birth in dropped and facts_of(decision.op_type).passes == "test":
                yield decision


def times_zero(output: OpOutput, births: Sequence[Birth]) -> frozenset[int]:
    """The births of an output's NaNs that got here only through a product with 0.

    The product is still NaN. But had a kernel made a number of the NaN, that would be gone now.
    """
    zeroed, alive = set[int](), set[int]()
    for position, read in enumerate(output.inputs):
        factor = output.inputs[1 - position] if output.op.facts.zero_masks else None
        for birth in read.taint:
            is_zeroed = birth in read.times_zero
            if not is_zeroed and factor and factor.summary and factor.summary.zero:
                mask = lineage.mask_of(read, birth, births[birth].nan)
                is_zeroed = not (mask & _counts(output, position)).any()
            (zeroed if is_zeroed else alive).add(birth)
    return frozenset(zeroed - alive)


def _made(
    output: OpOutput, births: Sequence[Birth], phase: Phase
) -> Iterator[tuple[Decision, Array]]:
    """The decisions that this op makes, each with the elements that it decides."""
    always = decides(output.op)
    if not (always or (phase != "update" and _may_swallow(output))):
        return
    for position, operand in enumerate(output.inputs[:1] if always else output.inputs):
        for birth in (birth for birth in operand.taint if births[birth].nan):
            hit = lineage.reach(output, position, lineage.mask_of(operand, birth, nan=True))
            if not always and output.value.summary and output.value.summary.nan:
                if output.flow not in ("each", "reduce") and birth in output.value.taint:
                    continue  # Which elements it reached is not known, and the NaN goes on.
                hit = hit & ~np.isnan(as_real(output.array))
            yield Decision(birth, operand.serials[0], output.op.type), hit


def _may_swallow(output: OpOutput) -> bool:
    """Whether a finite element of this output may have been made out of a NaN."""
    facts, inputs = output.op.facts, output.inputs
    if facts.tests_for_nan or (facts.passes == "test" and _are_same(inputs)):  # As in x != x.
        return False
    holds_no_nan = output.array.dtype.kind in "biuO" and len(output.op.outputs) == 1
    return facts.swallows is not None or holds_no_nan


def _are_same(inputs: Sequence[Value]) -> bool:
    first, last = inputs[0], inputs[-1]  # An op that hands a tensor on shares its summary.
    return len(inputs) == 2 and first.summary is last.summary and first.shape == last.shape


def _handed_on(output: OpOutput) -> Iterator[tuple[Decision, Array]]:
    for position, value in enumerate(output.inputs):
        for decision, mask in value.decided.items():
            yield decision, lineage.reach(output, position, mask) & _counts(output, position)


def _counts(output: OpOutput, position: int) -> Array:
    """Where an input has any effect. Unlike a NaN, a finite value is dropped by a mask of 0."""
    if output.op.facts.zero_masks:
        other = output.inputs[1 - position]
        unsure = np.logical_or.reduce(list(other.decided.values()))
        return np.asarray((tf_private.view(other.tensor) != 0) | unsure)
    return np.asarray(True)
