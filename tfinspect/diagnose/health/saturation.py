"""Tell an overflow of float16 that still gives the right answer, as the cube in GELU does."""

import math

from tfinspect.diagnose.health.sources import CLIPS, MOVES
from tfinspect.record import Dump
from tfinspect.record.ops import facts_of

FLOAT16_LIMIT = 65504.0
SATURATED = 10.0
NEGLIGIBLE = 1e-4


def saturates(overflow: Dump) -> bool:
    """Whether each op that erases the infinities would give the same for their true values."""
    pending = [(overflow, FLOAT16_LIMIT)]  # Each with the least size that those values can have.
    weakest: dict[Dump, float] = {}
    base = list(overflow.inputs[:1]) if overflow.op_type in ("Pow", "Square") else None
    erased = False
    while pending:
        dump, size = pending.pop()
        for reader in dump.consumers:
            if reader.phase not in ("forward", "loss") or reader.node.bookkeeping:
                continue
            others = [other for other in reader.inputs if other is not dump]
            peak = max((other.summary.peak for other in others), default=0.0)
            if reader.summary.non_finite:
                if _is_sum(reader.op_type) and others == base:
                    peak = min(peak, math.sqrt(FLOAT16_LIMIT))  # A power outgrows its own base.
                left = _least_size(reader, dump, size, peak)
                if left < weakest.get(reader, math.inf):
                    weakest[reader] = left
                    pending.append((reader, left))
            elif not (erased := _levels_off(reader.op_type, size, peak)):
                return False
    return erased


def _is_sum(op: str) -> bool:
    """Whether the op adds or subtracts two tensors, element by element."""
    facts = facts_of(op)
    return facts.flow == "each" and facts.passes in ("sum", "difference") and "Squared" not in op


def _least_size(result: Dump, operand: Dump, size: float, peak: float) -> float:
    """How large an op's result must be, if the operand is at least `size` and the others are at
    most `peak`. It is 0 where that is not known."""
    op = result.op_type
    if op in MOVES or op in CLIPS or op in ("Neg", "Abs"):
        return size
    if _is_sum(op):
        return max(size - peak, 0.0)
    if op == "Sqrt" or facts_of(op).is_log:
        return math.sqrt(size) if op == "Sqrt" else math.log1p(size)
    if op == "Mul":
        factors = [other.summary for other in result.inputs if other is not operand]
        return size * min((max(f.min or 0, -(f.max or 0), 0) for f in factors), default=1)
    if op in ("RealDiv", "Div") and result.inputs[0] is operand and peak:
        return size / peak
    return 0.0


def _levels_off(op: str, size: float, peak: float) -> bool:
    """Whether the op gives about the same for any operand of at least `size` as for an infinity."""
    if op in ("RealDiv", "Div", "Reciprocal"):
        return max(peak, 1.0) < NEGLIGIBLE * size
    return size > max(SATURATED, peak) and (facts_of(op).levels_off or op in CLIPS)
