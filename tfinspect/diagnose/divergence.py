"""Tell a fit that diverged from one that met a bad sample."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfinspect.diagnose import roles
from tfinspect.diagnose.words import number
from tfinspect.record import Array, Birth, Dump, Step
from tfinspect.record.ops import facts_of

_GROWTH = 1e3
"""How far above its usual level the loss has climbed before the fault."""
_STILL_USUAL = 3.0
_HUGE_WEIGHT = 1e6
_UNSCALED = 20.0
_SMOOTHING = 9


def onset(step: Step, birth: Birth) -> int | None:
    """The last step at which the loss was still at its usual level, if the fit seems to diverge."""
    if step.call not in ("fit", "function") or birth.source != "op" or birth.cells:
        return None
    if birth.trail and birth.trail.cause in ("empty", "draw", "constant"):
        return None
    numbers, losses = _losses_before(step)
    if not losses.size or not (has_climbed(step) or _largest_weight(step) >= _HUGE_WEIGHT):
        return None
    return int(numbers[np.flatnonzero(losses <= _STILL_USUAL * _usual(losses))[-1]])


def has_climbed(step: Step) -> bool:
    """Whether the loss just before a step is far above its usual level."""
    losses = _losses_before(step)[1]
    usual = _usual(losses)
    is_far = losses[-3:].min() > _GROWTH * usual or losses[-1] > _GROWTH**3 * usual
    return bool(is_far and losses[-1] > 10 * losses[0])


def has_fallen(step: Step, began: int) -> bool:
    """Whether the loss grew in size only by falling further and further below 0."""
    start, peak = _climb(step, began)
    return peak < -_GROWTH * abs(start)


def trained(step: Step) -> set[str]:
    """The paths of the weights that an optimizer updates."""
    updated = {dump.node.variable for dump in step.dumps if dump.phase == "update"}
    read = (dump.node.variable for dump in step.dumps if dump.phase == "forward")
    return {path for path in read if path is not None and path in updated}


def _losses_before(step: Step) -> tuple[Array, Array]:
    """The numbers of the earlier steps, and the sizes of their losses.

    A loss of exactly 0, as of a batch whose samples have no weight, says nothing of the level.
    """
    losses = np.abs(np.array(step.owner.losses[: step.number], np.float64))
    numbers = np.flatnonzero(np.isfinite(losses) & (losses > 0))
    return numbers, losses[numbers]


def _usual(losses: Array) -> float:
    """The lowest level that the loss held for some steps, or else where it started."""
    padded = np.concatenate([np.full(_SMOOTHING - 1, losses[0]), losses])
    windows = sliding_window_view(padded, _SMOOTHING)
    return float(np.median(windows[:: max(1, len(windows) // 10_000)], axis=1).min())


def _largest_weight(step: Step) -> float:
    paths = trained(step)
    reads = (d for d in step.dumps if d.phase == "forward" and d.node.variable in paths)
    return max((dump.summary.peak for dump in reads), default=0.0)


def _climb(step: Step, began: int) -> tuple[float, float]:
    """The loss when the climb began, and the largest in size since."""
    losses = np.array(step.owner.losses[began : step.number], np.float64)
    finite = losses[np.isfinite(losses)]
    return float(losses[0]), float(finite[np.abs(finite).argmax()])


def explain_climb(step: Step, began: int) -> str:
    """The Why line, without a full stop."""
    start, peak = _climb(step, began)
    climb = f", from {number(start)} to {number(peak)}" if abs(peak) > abs(start) else ""
    how = "fall without bound" if has_fallen(step, began) else "climb"
    story = f"training diverged: the loss began to {how} after step {began}{climb}"
    rates = {dump.node.variable for dump in roles.learning_rates(step)}
    for writer in step.symptom.writers if step.symptom else ():
        if writer.callback and writer.variable in rates:
            story += f"; the callback {writer.callback} sets the learning rate"
    for parts, what in zip(unscaled_parts(step), ("inputs", "targets"), strict=True):
        if parts:
            story += f". The {what} are unscaled: {_peaks(parts)}"
    return story


def what_to_look_at(step: Step, began: int) -> str:
    """The Fix line where no fix has been shown to work, without a full stop."""
    if has_fallen(step, began):
        return (
            "look at why the loss has no lower bound: at its signs, and at whether the labels are "
            "in its range. A lower learning rate would only put this off"
        )
    first, reads = step.owner.learning_rate, roles.learning_rates(step)
    advice = "look at the learning rate"
    if rate := reads[0].summary.peak if reads else first:
        grown = f", up from {number(first)}" if first and rate > 2 * first else ""
        advice += f" (it is {number(rate)}{grown})"
    for parts, what in zip(unscaled_parts(step), ("inputs", "targets"), strict=True):
        if parts:
            advice += f", and at the scale of the {what}"
    return advice


def unscaled_parts(step: Step) -> tuple[list[Dump], list[Dump]]:
    """The inputs, and the targets, that are still large when the model computes with them."""
    inputs, targets = (
        [part for part in parts if part.summary.peak > _UNSCALED]
        for parts in (roles.parts_with(step, "input"), roles.parts_with(step, "target"))
    )
    return list(filter(_meets_weights, inputs)), list(filter(_is_an_amount, targets))


def _peaks(parts: Sequence[Dump]) -> str:
    sizes = ", ".join(f"{d.node_name} reaches {number(d.summary.peak)}" for d in parts[:3])
    return f"{sizes} in this batch"


def _is_an_amount(part: Dump) -> bool:
    """Whether the loss does arithmetic on it. A class number is only looked up."""
    arithmetic = ("difference", "product", "quotient")
    return any(facts_of(d.op_type).passes in arithmetic for d in _still_large(part))


def _meets_weights(part: Dump) -> bool:
    """Whether it is multiplied by a kernel before anything has scaled it."""
    readers = (reader for dump in _still_large(part) for reader in dump.consumers)
    return any(facts_of(reader.op_type).passes == "weighted" for reader in readers)


def _still_large(part: Dump) -> list[Dump]:
    """A part of the batch, and the floats made from it for as long as they stay large."""

    def stays_large(reader: Dump) -> bool:
        facts = facts_of(reader.op_type)
        keeps_scale = facts.flow != "mix" and not facts.indexing and "float" in reader.dtype
        return keeps_scale and reader.phase != "backward" and reader.summary.peak > _UNSCALED

    return [part, *roles.downstream(part, stays_large)]
