"""Faults of mixed precision that leave the loss finite."""

from collections.abc import Iterator

from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.saturation import saturates
from tfinspect.diagnose.roles import downstream, loss_scale
from tfinspect.record import Birth, Dump, Finding
from tfinspect.record.ops import facts_of

LOW_SCALE = 1.0
VANISHING_SCALE = 2.0**-14  # The smallest normal float16.

_TAKE_MASKS = frozenset({"Softmax", "LogSoftmax", "Exp", "Max"})


def loss_scale_collapse(checkup: Checkup) -> Iterator[Finding]:
    """The optimizer has skipped so many updates that its loss scale is under 1."""
    scale = loss_scale(checkup.latest)
    if scale is None or scale.after >= LOW_SCALE:
        return
    skipped = scale.after < scale.before
    if not skipped and scale.after >= VANISHING_SCALE:
        return  # Large targets need a low scale, and this one has settled.
    born = (step.dumps[b.dump] for step in reversed(checkup.steps) for b in step.trace.births)
    now = "it still skips them" if skipped else "now the gradients round to 0 in float16"
    yield checkup.warning(
        "loss_scale_collapse",
        "Loss scale collapse",
        next((dump for dump in born if dump.phase == "backward"), scale.dump),
        "Gradients keep coming out non-finite, so the optimizer keeps skipping updates. "
        f"By step {checkup.latest.number} the loss scale is down to {scale.after:.3g}, and {now}.",
        "keep roots, logarithms and divisors away from 0, scale the targets, "
        'or give the layer dtype="float32".',
    )


def float16_overflow(checkup: Checkup) -> Iterator[Finding]:
    """A value overflowed float16, and a later op made a finite but wrong number of it."""
    reported = set()
    for step in checkup.steps:
        for birth in step.trace.births:
            dump = step.dumps[birth.dump]
            place = dump.layer_path or dump.node_name
            if place in reported or checkup.is_ignored(dump.layer_path):
                continue
            if _is_overflow(checkup, birth, dump) and not (
                _is_mask(birth, dump) or saturates(dump)
            ):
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
    if birth.source != "op":
        # A ready-made infinity is usually meant, but Normalization casts its statistics.
        return checkup.call.layers.get(dump.layer_path or "") == "Normalization"
    # The infinity of a log, or of a division by 0, is exact. It would be there in any precision.
    facts = facts_of(dump.op_type)
    is_at_pole = facts.accepts is not None and (facts.passes is None or 0 in birth.operands)
    return not is_at_pole


def _is_mask(birth: Birth, dump: Dump) -> bool:
    """Whether it masks a softmax. A score of -1e9 becomes -inf in float16, and gives the same 0."""
    carriers = downstream(dump, lambda later: any(d.summary.neginf for d in later.inputs))
    return birth.result < 0 and any(later.op_type in _TAKE_MASKS for later in carriers)
