"""Tell a fit that diverged from one that met a bad sample."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfinspect.diagnose.words import number
from tfinspect.record import Birth, Dump, Step
from tfinspect.record.ops import facts_of

_GROWTH = 1e3
"""How far above its usual level the loss has climbed before the fault."""
_STILL_USUAL = 3.0
_HUGE_WEIGHT = 1e6
_UNSCALED = 20.0
_SMOOTHING = 9


def onset(step: Step, birth: Birth) -> int | None:
    """The last step at which the loss was still at its usual level, if the fit diverged."""
    if step.call not in ("fit", "function") or birth.source != "op" or birth.cells:
        return None
    if birth.trail and birth.trail.cause in ("empty", "draw", "constant"):
        return None
    losses = np.abs(np.array(step.owner.losses[: step.number], np.float64))
    finite = np.flatnonzero(np.isfinite(losses))
    if not finite.size:
        return None
    seen = losses[finite]
    usual = _usual(seen)
    climbed = seen[-3:].min() > _GROWTH * usual or seen[-1] > _GROWTH**3 * usual
    if not (climbed and seen[-1] > 10 * seen[0]) and _largest_weight(step) < _HUGE_WEIGHT:
        return None
    return int(finite[np.flatnonzero(seen <= _STILL_USUAL * usual)[-1]])


def _usual(losses: np.ndarray) -> float:
    """The lowest level that the loss held for some steps, or else where it started."""
    padded = np.concatenate([np.full(_SMOOTHING - 1, losses[0]), losses])
    windows = sliding_window_view(padded, _SMOOTHING)
    return float(np.median(windows[:: max(1, len(windows) // 10_000)], axis=1).min())


def _largest_weight(step: Step) -> float:
    """Among those that an optimizer updates."""
    trained = {dump.node.variable for dump in step.dumps if dump.phase == "update"} - {None}
    used = (d for d in step.dumps if d.phase == "forward" and d.node.variable in trained)
    return max((dump.summary.peak for dump in used), default=0.0)


def explanation(step: Step, began: int) -> tuple[str, str]:
    """A clause on the climb, and the fix."""
    losses = np.array(step.owner.losses[began : step.number], np.float64)
    finite = losses[np.isfinite(losses)]
    start, peak = losses[0], finite[np.abs(finite).argmax()]
    climb = f", from {number(start)} to {number(peak)}" if abs(peak) > abs(start) else ""
    if peak < -_GROWTH * abs(start):
        return (
            f"training diverged: the loss began to fall without bound after step {began}{climb}",
            "give the loss a lower bound: check its signs, and that the labels are in its range. "
            "A lower learning rate would only put this off",
        )
    story = f"training diverged: the loss began to climb after step {began}{climb}"
    for writer in step.symptom.writers if step.symptom else ():
        if writer.callback and writer.variable.endswith("learning_rate"):
            story += f"; the callback {writer.callback} sets the learning rate"
    rates = (d for d in step.dumps if (d.node.variable or "").endswith("learning_rate"))
    rate = next((dump.summary.mean for dump in rates), None) or step.owner.learning_rate
    fix = "lower the learning rate"
    if rate is not None:
        first = step.owner.learning_rate
        grown = f", up from {number(first)}" if first and rate > 2 * first else ""
        fix += f" (it is {number(rate)}{grown})"
    large = [d for d in step.dumps if d.phase == "input" and d.summary.peak > _UNSCALED]
    targets = [dump for dump in large if dump.node_name.startswith("y") and _is_target(dump)]
    features = [d for d in large if not d.node_name.startswith("y") and _meets_weights(d)]
    remedies = []
    if features:
        remedies.append(f"scale the inputs ({_peaks(features)}) with a Normalization layer")
    if targets:
        remedies.append(f"standardise the targets ({_peaks(targets)})")
    return story, f"{' and '.join(remedies)}, or {fix}" if remedies else fix


def _peaks(parts: Sequence[Dump]) -> str:
    peaks = ", ".join(f"{d.node_name} reaches {number(d.summary.peak)}" for d in parts[:3])
    return f"{peaks} in this batch"


def _is_target(part: Dump) -> bool:
    """Whether the loss does arithmetic on it. A class number is only looked up."""
    arithmetic = ("difference", "product", "quotient")
    return any(facts_of(d.op_type).passes in arithmetic for d in _still_large(part))


def _meets_weights(part: Dump) -> bool:
    """Whether it is multiplied by a kernel before anything has scaled it."""
    readers = (reader for dump in _still_large(part) for reader in dump.consumers)
    return any(facts_of(reader.op_type).passes == "weighted" for reader in readers)


def _still_large(part: Dump) -> Iterator[Dump]:
    """A part of the batch, and the floats made from it for as long as they stay large."""
    pending, seen = [part], {part}
    while pending:
        dump = pending.pop()
        yield dump
        for reader in set(dump.consumers) - seen:
            facts = facts_of(reader.op_type)
            keeps_scale = facts.flow != "mix" and not facts.indexing and "float" in reader.dtype
            if keeps_scale and reader.phase != "backward" and reader.summary.peak > _UNSCALED:
                seen.add(reader)
                pending.append(reader)
