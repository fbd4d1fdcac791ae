"""The two charts above the tree: the loss by step, and the largest values by layer."""

import itertools
import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from tfinspect.diagnose.origin import real_harms
from tfinspect.inspector.outline import Item, Outline, is_value
from tfinspect.inspector.text import Json, badges
from tfinspect.record import Call, Dump, Step, layer_name
from tfinspect.record.printing import number
from tfinspect.run import Run

_BUCKETS = 300


def timeline(run: Run, call: Call | None) -> Json | None:
    """One call's curve, and the recorded steps of all calls."""
    if call is None:
        return None
    failed = {error.recorded for error in run.known_errors}
    failed |= {step for step in run.steps if _did_harm(step)}
    firsts = {(step.owner, step.number) for step in failed if step}
    names = call_names([*dict.fromkeys([*run.calls, call])])
    return {
        "call": names[call].rstrip(",") if len(names) > 1 else None,
        "length": call.step_count,
        **curve(call),
        "validation": validation(call),
        "spikes": _spikes(run, call),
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
    """Whether to mark a step in red. One whose error is counted with another has no finding."""
    if step.symptom is None:
        return False
    # A result's infinities may be those of an ignored layer.
    harms = (h for h in step.symptom.harms if h.nan or h.role not in ("prediction", "output"))
    if step.symptom.bad_index or any(harms):
        return True
    # A NaN that a kernel made a number of, or that failed a check, shows only in the replay.
    hidden = step.symptom.decided or step.symptom.raised or step.symptom.nan_in_batch
    return hidden and any(harm.nan or harm.role == "check" for harm in real_harms(step))


def call_names(calls: list[Call]) -> dict[Call, str]:
    """What stands before "step 3": `fit`, or `fit 2,` where the run has several."""
    kinds = ["validation" if call.validation else call.kind for call in calls]
    seen: dict[str, int] = {}
    names = {}
    for call, kind in zip(calls, kinds, strict=True):
        seen[kind] = seen.get(kind, 0) + 1
        names[call] = f"{kind} {seen[kind]}," if kinds.count(kind) > 1 else kind
    return names


def curve(call: Call) -> Json:
    """A call's losses, thinned to a few hundred points, and whether they need a log scale."""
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
        "y": [_rounded(y) for y in losses[steps].tolist()],
        "log": bool(good.size and good.min() > 0 and float(good.max()) > 1e3 * float(good.min())),
    }


def validation(call: Call) -> Json:
    """A fit's validation losses, each at the training step before it. Many are thinned."""
    losses = call.validation_losses.copy()
    steps = sorted(losses)
    width = max(1, math.ceil(len(steps) / _BUCKETS))
    buckets = (steps[start : start + width] for start in range(0, len(steps), width))
    # Each bucket's highest, so that one bad epoch stays in the picture.
    shown = [max(bucket, key=losses.__getitem__) for bucket in buckets]
    return {"x": shown, "y": [_rounded(losses[step]) for step in shown]}


def _rounded(loss: float) -> float | None:
    return float(f"{loss:.5g}") if math.isfinite(loss) else None


def _spikes(run: Run, call: Call) -> list[int]:
    """The numbers of the call's steps that have a finding of kind `loss_spike`."""
    unrecorded = {concern.step for concern in call.concerns if concern.kind == "loss_spike"}
    numbers = {
        finding.step
        for finding in run.known_findings
        if finding.kind == "loss_spike" and finding.recorded and finding.recorded.owner is call
    }
    return sorted(step for step in numbers | unrecorded if step is not None)


def skips(call: Call) -> list[Json]:
    """The steps that were undone. In a long call, those too close to tell apart share a mark."""
    width = max(1, math.ceil(call.step_count / _BUCKETS))
    buckets = itertools.groupby(sorted(call.skipped), key=lambda step: step // width)
    groups = (list(numbers) for _, numbers in buckets)
    return [{"first": group[0], "last": group[-1], "count": len(group)} for group in groups]


def depth(outline: Outline, is_ignored: Callable[[str | None], bool]) -> Json:
    """The largest activation and gradient of each layer, in order, to show where they blow up."""
    layers = [layer for root in outline.roots if root.phase == "forward" for layer in _leaves(root)]
    gradients = [outline.groups.get(("backward", layer.path)) for layer in layers]
    names = Counter(map(layer_name, outline.step.owner.layers))
    ruined = {
        harm.name: outline.trace.dumps[harm.dump]
        for harm in outline.trace.harms
        if harm.role == "weight" and harm.dump is not None
    }
    return {
        "layers": [layer.label for layer in layers],
        "unique": [layer.path if names[layer.label] > 1 else layer.label for layer in layers],
        "ruined": [_point(_weights_of(layer, ruined)) for layer in layers],
        "activations": [_point(layer.dumps, is_ignored(layer.path)) for layer in layers],
        "gradients": [_point(_gradients_of(group)) if group else None for group in gradients],
    }


def _leaves(group: Item) -> list[Item]:
    """The innermost layers that do any work."""
    inner = [leaf for child in group.children if child.kind == "layer" for leaf in _leaves(child)]
    return inner or ([group] if group.kind == "layer" and group.dumps else [])


def _gradients_of(group: Item) -> list[Dump]:
    """What a layer's gradient ops hand on to other layers, or else all that they compute."""
    dumps = [d for op in group.children if op.kind == "op" for d in op.dumps if is_value(d)]
    if not dumps:
        return []
    trace = dumps[0].step.trace
    inside = {dump.index for dump in dumps}
    leaving = [d for d in dumps if not inside.issuperset(trace.consumers_of(d.index))]
    return leaving or dumps


def _weights_of(layer: Item, weights: dict[str, Dump]) -> list[Dump]:
    """Those of the weights that the layer's own ops read."""
    read = (op.dumps[0].node.variable for op in layer.children if op.kind == "op")
    return [weights[name] for name in read if name in weights]


def _point(dumps: list[Dump], intended: bool = False) -> Json | None:
    """The worst of these dumps. If their infinities are `intended`, only a NaN counts as bad."""
    if not dumps:
        return None
    worst = max(dumps, key=_severity)
    bad = [] if intended and not worst.summary.nan else badges([worst])
    peak = worst.summary.peak
    label = ", ".join(bad) or number(peak)
    return {"dump": worst.index, "peak": peak, "bad": bool(bad), "label": label}


def _severity(dump: Dump) -> tuple[bool, bool, float]:
    return dump.summary.nan > 0, dump.summary.inf > 0, dump.summary.peak
