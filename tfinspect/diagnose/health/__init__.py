"""The warnings of a call in which every number is finite. `docs/health.md` states each rule.

The rules here read only summaries and batches, which every saved run holds. What takes an
experiment is found by `tfinspect.learning` and kept in `Call.concerns`. So a loaded run gives the
same warnings. A false alarm costs more than a miss, and each rule looks for a gross fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tfinspect.diagnose.health import (
    activations,
    gradients,
    ids,
    inputs,
    outputs,
    precision,
    targets,
    untrained,
)
from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.record import Call, Concern, Finding, Step

__all__ = ["WARNING_KINDS", "health_findings"]

WARNING_KINDS = (
    *("not_learning", "loss_spike", "validation_gap", "low_learning_rate"),
    *("output_mismatch", "label_mismatch", "broadcast", "index_out_of_range"),
    *("odd_input", "rounded_inputs", "rounded_ids"),
    *("no_gradient", "dead_relu", "saturated_activation"),
    *("vanishing_gradient", "exploding_gradient"),
    *("loss_scale_collapse", "float16_overflow", "unstable_pattern"),
)

_RULES = (
    targets.unfit_activation,
    outputs.logits_as_probabilities,
    outputs.probabilities_as_logits,
    outputs.broadcast,
    targets.label_mismatch,
    ids.rounded_ids,
    ids.one_hot_out_of_range,
    inputs.unadapted_normalization,
    inputs.rounded_inputs,
    gradients.no_gradient,
    untrained.untrained_layer,
    activations.dead_relu,
    activations.saturated_activation,
    gradients.vanishing_gradient,
    gradients.exploding_gradient,
    precision.loss_scale_collapse,
    precision.float16_overflow,
    targets.negative_cross_entropy,
)
_ABOUT_OTHER_THINGS = ("loss_spike", "validation_gap", "not_learning")


def health_findings(
    call: Call, steps: Sequence[Step], is_ignored: Callable[[str | None], bool]
) -> list[Finding]:
    """The warnings of one call. `steps` are its recorded steps that have been replayed."""
    # A harmed step has an error that says more, and validation would repeat what its fit shows.
    sound = [step for step in steps if step.finite and not (step.symptom and step.symptom.harms)]
    is_harmed = any(step.symptom and step.symptom.harms for step in steps)
    concerns = (each for each in call.concerns if not (is_harmed and each.cause == "divergence"))
    found = [_warning(concern, call, steps) for concern in concerns]
    if sound and not call.validation:
        sound.sort(key=lambda step: step.number)
        checkup = Checkup(call, sound, harmed=len(sound) < len(steps), is_ignored=is_ignored)
        found += [finding for rule in _RULES for finding in rule(checkup)]
    exact = next((each for each in found if each.kind not in _ABOUT_OTHER_THINGS), None)
    if exact is None:
        return found
    fix = f"look at the {exact.kind} warning first, which may be the reason."
    return [
        replace(each, fix=fix) if each.kind == "not_learning" and each.cause is None else each
        for each in found
    ]


def _warning(concern: Concern, call: Call, steps: Sequence[Step]) -> Finding:
    where = "scan" if call.scan else call.kind
    when = "" if concern.step is None else f", step {concern.step}"
    epoch = f" (epoch {concern.epoch})" if concern.epoch else ""
    return Finding(
        kind=concern.kind,
        severity="warning",
        title=f"{concern.headline} in {where}{when}{epoch}",
        message=concern.message,
        why=concern.why,
        fix=concern.fix,
        model=call.model,
        call=call.kind,
        step=concern.step,
        epoch=concern.epoch,
        phase=concern.phase,
        layer_path=concern.layer_path,
        site=concern.site,
        rows=concern.rows,
        samples=concern.samples,
        sources=concern.sources,
        columns=concern.columns,
        count=concern.count,
        cause=concern.cause,
        checks=concern.checks,
        recorded=next((step for step in steps if step.number == concern.step), None),
    )
