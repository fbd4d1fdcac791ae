"""Follow what a NaN decided: the finite result of an argmax, a sort, a draw or a cast on it."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.private import tf_private
from tfinspect.record import Array, Birth
from tfinspect.record.ops import facts_of
from tfinspect.replay import lineage
from tfinspect.replay.lineage import Output
from tfinspect.replay.value import Decision, Value


def decides(op: Op) -> bool:
    """Whether the op would turn a NaN in its first input into an ordinary result."""
    if op.type == "Cast":
        source, target = (tf.as_dtype(op.attrs[name]) for name in ("SrcT", "DstT"))
        return bool(source.is_floating and target.is_integer)
    return facts_of(op.type).decision is not None


def marks(output: Output, births: Sequence[Birth]) -> dict[Decision, Array]:
    """The elements of an output that a NaN decided, here or in an earlier op."""
    found: dict[Decision, Array] = {}
    for decision, position, mask in (*_made(output, births), *_handed_on(output)):
        hit = lineage.reach(output, position, mask) & _counts(output, position)
        if hit.any():
            hit = np.broadcast_to(hit, output.array.shape)
            found[decision] = found[decision] | hit if decision in found else hit
    return dict(sorted(found.items())[: lineage.BIRTHS_PER_KIND])


def everywhere(value: Value, selector: Value) -> dict[Decision, Array]:
    """The marks of what a branch gives, which `selector` picked."""
    return value.decided | dict.fromkeys(selector.decided, np.broadcast_to(True, value.shape))


def _made(output: Output, births: Sequence[Birth]) -> Iterator[tuple[Decision, int, Array]]:
    operand = output.inputs[0]
    if operand.taint and decides(output.op):
        for birth in operand.taint:
            if births[birth].nan:
                decision = Decision(birth, operand.serials[0], output.op.type)
                yield decision, 0, lineage.mask_of(operand, birth, nan=True)


def _handed_on(output: Output) -> Iterator[tuple[Decision, int, Array]]:
    for position, value in enumerate(output.inputs):
        for decision, mask in value.decided.items():
            yield decision, position, mask


def _counts(output: Output, position: int) -> Array:
    """Where an input has any effect. Unlike a NaN, a finite value is dropped by a mask of 0."""
    if output.op.type in ("Mul", "MulNoNan", "LogicalAnd"):
        other = output.inputs[1 - position]
        unsure = np.logical_or.reduce(list(other.decided.values()))
        return np.asarray((tf_private.view(other.tensor) != 0) | unsure)
    return np.asarray(True)
