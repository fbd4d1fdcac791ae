"""Warnings before a run fails. `docs/health.md` states each rule and its thresholds.

The rules read only summaries and batches, which every saved run holds, so a loaded run gives the
same warnings. A false alarm costs more than a miss: each rule looks for a gross fault.
"""

from collections.abc import Callable, Sequence

from tfinspect.diagnose.health.activations import dead_relu, saturated_activation
from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.gradients import exploding_gradient, no_gradient, vanishing_gradient
from tfinspect.diagnose.health.ids import one_hot_out_of_range, rounded_ids
from tfinspect.diagnose.health.precision import float16_overflow, loss_scale_collapse
from tfinspect.diagnose.health.targets import label_mismatch, output_mismatch
from tfinspect.record import Call, Finding, Step

__all__ = ["health_findings"]

_RULES = (
    output_mismatch,
    label_mismatch,
    rounded_ids,
    one_hot_out_of_range,
    no_gradient,
    dead_relu,
    saturated_activation,
    vanishing_gradient,
    exploding_gradient,
    loss_scale_collapse,
    float16_overflow,
)


def health_findings(
    call: Call, steps: Sequence[Step], is_ignored: Callable[[str | None], bool]
) -> list[Finding]:
    """`steps` are the call's recorded steps that have been replayed."""
    # A harmed step has an error that says more, and validation would repeat what its fit shows.
    sound = [step for step in steps if step.finite and not (step.symptom and step.symptom.harms)]
    if call.validation or not sound:
        return []
    sound.sort(key=lambda step: step.number)
    checkup = Checkup(call, sound, harmed=len(sound) < len(steps), is_ignored=is_ignored)
    return [finding for rule in _RULES for finding in rule(checkup)]
