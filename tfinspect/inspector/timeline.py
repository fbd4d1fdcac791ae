"""The loss by step, and the recorded steps to pick from."""

import itertools
import math

import numpy as np

from tfinspect.diagnose.origin import real_harms
from tfinspect.inspector.text import Json
from tfinspect.record import Call, Step
from tfinspect.run import Run

_BUCKETS = 300


def timeline(run: Run, call: Call | None) -> Json | None:
    """One call's curve, and the recorded steps of all calls."""
    if call is None:
        return None
    failed = {error.recorded for error in run.known_errors}
    failed |= {step for step in run.steps if _did_harm(step)}
    firsts = {(step.owner, step.number) for step in failed if step}
    names = _call_names([*dict.fromkeys([*run.calls, call])])
    return {
        "call": names[call].rstrip(",") if len(names) > 1 else None,
        "length": call.step_count,
        **curve(call),
        "skipped": skips(call),
        "steps": [
            {
                "step": step.order,
                "number": step.number,
                "label": f"{names.get(step.owner, step.call)} step {step.number}",
                "error": step in failed or (step.owner, step.repeat_of) in firsts,
                "skipped": step.number in step.owner.skipped,
                "plotted": step.owner is call,
            }
            for step in run.steps
        ],
    }


def _did_harm(step: Step) -> bool:
    """A step whose error is counted with an earlier one has no finding, and is still not sound."""
    if step.symptom is None:
        return False
    # A result's infinities may be those of an ignored layer.
    harms = (h for h in step.symptom.harms if h.nan or h.role not in ("prediction", "output"))
    if step.symptom.bad_index or any(harms):
        return True
    # A NaN that a kernel made a number of, or that failed a check, shows only in the replay.
    hidden = step.symptom.decided or step.symptom.raised or step.symptom.nan_in_batch
    return hidden and any(harm.nan or harm.role == "check" for harm in real_harms(step))


def _call_names(calls: list[Call]) -> dict[Call, str]:
    kinds = ["validation" if call.validation else call.kind for call in calls]
    seen: dict[str, int] = {}
    names = {}
    for call, kind in zip(calls, kinds, strict=True):
        seen[kind] = seen.get(kind, 0) + 1
        names[call] = f"{kind} {seen[kind]}," if kinds.count(kind) > 1 else kind
    return names


def curve(call: Call) -> Json:
    # Sliced first: the training thread cannot append to an array whose buffer is lent out.
    losses = np.frombuffer(call.losses[:], np.float32)
    finite = np.isfinite(losses)
    steps = np.arange(losses.size)
    if losses.size > 2 * _BUCKETS:
        # Each bucket's extremes, so that a spike of one step stays in the picture.
        width = math.ceil(losses.size / _BUCKETS)
        grid = np.minimum(np.arange(_BUCKETS * width), losses.size - 1).reshape(_BUCKETS, width)
        lowest = np.where(finite, losses, np.inf)[grid].argmin(axis=1)
        highest = np.where(finite, losses, -np.inf)[grid].argmax(axis=1)
        steps = np.unique(np.take_along_axis(grid, np.stack([lowest, highest], axis=1), axis=1))
    good = losses[finite]
    return {
        "x": steps.tolist(),
        "y": [float(f"{y:.5g}") if math.isfinite(y) else None for y in losses[steps].tolist()],
        "log": bool(good.size and good.min() > 0 and float(good.max()) > 1e3 * float(good.min())),
    }


def skips(call: Call) -> list[Json]:
    """The steps that were undone. In a long call, those too close to tell apart share a mark."""
    width = max(1, math.ceil(call.step_count / _BUCKETS))
    buckets = itertools.groupby(sorted(call.skipped), key=lambda number: number // width)
    groups = (list(numbers) for _, numbers in buckets)
    return [{"first": group[0], "last": group[-1], "count": len(group)} for group in groups]
