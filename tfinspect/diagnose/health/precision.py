"""Faults of mixed precision that leave the loss finite."""

from collections.abc import Iterator
from typing import NamedTuple

from tfinspect.diagnose.health.checkup import Checkup, downstream
from tfinspect.record import Birth, Dump, Finding, Step

COLLAPSED_SCALE = 1.0

# Their infinities are exact, and would be there in any precision.
_POLES = frozenset({"Log", "Log1p", "Atanh", "Lgamma", "Digamma", "Xlogy", "Xlog1py"})
_QUOTIENTS = frozenset({"RealDiv", "Div", "Reciprocal", "Inv", "Rsqrt", "Pow"})
_TAKE_MASKS = frozenset({"Softmax", "LogSoftmax", "Exp", "Max"})


class LossScale(NamedTuple):
    before: float
    after: float
    dump: Dump


def loss_scale(step: Step) -> LossScale | None:
    """The factor of a `LossScaleOptimizer`, on both sides of the step."""
    dumps = [
        dump
        for dump in step.dumps
        if (dump.node.variable or "").endswith("dynamic_scale") and dump.summary.max is not None
    ]
    return LossScale(dumps[0].summary.peak, dumps[-1].summary.peak, dumps[-1]) if dumps else None


def loss_scale_collapse(checkup: Checkup) -> Iterator[Finding]:
    step = checkup.latest
    scale = loss_scale(step)
    # A low scale that has settled is fine. One that has reached 0 can neither fall nor recover.
    if scale and scale.after < COLLAPSED_SCALE and (scale.after < scale.before or not scale.after):
        born = (step.dumps[birth.dump] for birth in step.trace.births)
        yield checkup.warning(
            "loss_scale_collapse",
            "Loss scale collapse",
            next((dump for dump in born if dump.phase == "backward"), scale.dump),
            f"The loss scale has fallen to {scale.after:.3g}, and the gradients are still not "
            "finite. The optimizer keeps skipping its updates, so the model does not learn.",
            'make this gradient finite: give its layer dtype="float32", keep roots and '
            "logarithms away from 0, or scale the targets.",
        )


def float16_overflow(checkup: Checkup) -> Iterator[Finding]:
    reported = set()
    for step in checkup.steps:
        for birth in step.trace.births:
            dump = step.dumps[birth.dump]
            place = dump.layer_path or dump.node_name
            if place in reported or checkup.is_ignored(dump.layer_path):
                continue
            if _is_overflow(checkup, birth, dump) and not _is_mask(birth, dump):
                reported.add(place)
                values = "1 value is" if birth.count == 1 else f"{birth.count:,} values are"
                yield checkup.warning(
                    "float16_overflow",
                    "Overflow in float16",
                    dump,
                    f"{values} beyond float16's limit of 65504, and so infinite. A later op "
                    "erases that, and the results are finite but may be wrong.",
                    'give this layer dtype="float32", scale its inputs, or use mixed_bfloat16.',
                )


def _is_overflow(checkup: Checkup, birth: Birth, dump: Dump) -> bool:
    if dump.dtype != "float16" or dump.phase not in ("forward", "loss") or birth.nan:
        return False
    if birth.source == "constant":
        # An infinite constant is usually meant. Normalization's are statistics cast to float16.
        return checkup.call.layers.get(dump.layer_path or "") == "Normalization"
    exact = dump.op_type in _POLES or (dump.op_type in _QUOTIENTS and 0 in birth.operands)
    return birth.source == "op" and not exact


def _is_mask(birth: Birth, dump: Dump) -> bool:
    """A score of -1e9 becomes -inf in float16, and its softmax is the same 0."""
    carriers = downstream(dump, lambda later: any(d.summary.neginf for d in later.inputs))
    return birth.result < 0 and any(later.op_type in _TAKE_MASKS for later in carriers)
