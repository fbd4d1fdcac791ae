"""Gradients that are far too small or far too large to learn from."""

import math
from collections.abc import Iterator
from itertools import takewhile

from tfinspect.diagnose.health.checkup import Checkup, root_mean_square
from tfinspect.diagnose.health.precision import LOW_SCALE
from tfinspect.diagnose.roles import loss_scale, queries_and_keys
from tfinspect.record import Dump, Finding, Step
from tfinspect.record.ops import facts_of

VANISHED = 1e-6
VANISHED_FRACTION = 1e-4
EXPLODED = 1e6
EXPLODED_GAIN = 1e3
LOSS_GROWTH = 1e3
LOSS_FLOOR = 100.0
LOSS_WINDOW = 3
SETTLED_LOSS = 1e-3


def no_gradient(checkup: Checkup) -> Iterator[Finding]:
    """Every gradient is exactly 0, though the loss is not."""
    step = checkup.latest
    applied = applied_gradients(step)
    # A loss scale that has collapsed rounds the gradients to 0, and has a warning of its own.
    if not applied or not all(map(is_zero, applied)) or _scale(step) < LOW_SCALE:
        return
    if not abs(loss := _loss(step)) > SETTLED_LOSS:
        return
    flat = first_zero(applied[0])
    yield checkup.warning(
        "no_gradient",
        "No gradient",
        flat,
        f"The loss is {loss:.3g}, but every gradient is exactly 0, so this step teaches the model "
        "nothing. On the way back from the loss, the gradient is 0 from this op on.",
        "train on a smooth value, and round it or take its sign only in the predictions."
        if facts_of(flat.node.forward_op or "").passes == "steps"
        else "look at what this op receives. If that lies where the op is flat, as beyond a clip "
        "or below a ReLU, scale the inputs and end in an activation that suits the loss.",
    )


def applied_gradients(step: Step) -> list[Dump]:
    """The gradients that the optimizer receives."""
    return [d for d in step.dumps if _is_backward(d) and d.summary.size and _is_applied(d)]


def first_zero(gradient: Dump) -> Dump:
    """For a gradient of 0, the op at which it became 0 on its way back from the loss."""
    while zeros := [d for d in gradient.inputs if _is_backward(d) and is_zero(d)]:
        gradient = zeros[0]
    return gradient


def vanishing_gradient(checkup: Checkup) -> Iterator[Finding]:
    """The first layer's gradient is tiny, both in itself and beside the strongest layer's."""
    # Attention's queries and keys scale each other's gradients, and may start out this quiet.
    quiet = queries_and_keys(checkup.latest)
    gradients = [d for d in _weight_gradients(checkup.latest) if d.layer_path not in quiet]
    if not gradients:
        return
    # Only the first layer: a quiet one further in, as behind a residual gate, holds nothing back.
    first, strongest = gradients[0], max(gradients, key=_peak)
    scale = _scale(checkup.latest)
    least, most = _peak(first) / scale, _peak(strongest) / scale
    # Exactly 0 comes from a layer that starts at zero on purpose, or from a dead ReLU.
    if 0 < least < min(VANISHED, VANISHED_FRACTION * most):
        yield checkup.warning(
            "vanishing_gradient",
            "Vanishing gradient",
            first,
            f"The gradient of its weights is at most {least:.2g}, against {most:.2g} in layer "
            f'"{strongest.layer_label}". It fades on the way back, so the early layers '
            "barely learn.",
            "use relu in place of sigmoid or tanh, check the weight initializers, "
            "or add normalization layers or residual connections.",
        )


def exploding_gradient(checkup: Checkup) -> Iterator[Finding]:
    """The layers magnify the gradient enormously, or the loss has climbed far above its start."""
    if checkup.harmed:
        return  # It is too late for a warning, and the error tells of the divergence.
    amplified = [_amplified_gradient(step) for step in checkup.steps]
    if all(amplified) and (worst := amplified[-1]):
        yield checkup.warning(
            "exploding_gradient",
            "Exploding gradient",
            worst,
            f"The gradient of its weights reaches {_peak(worst) / _scale(worst.step):.2g}. "
            "The layers multiply it many times over on the way back from the loss.",
            "start from smaller weights, scale the inputs, add normalization layers, "
            "or give the optimizer a global_clipnorm.",
        )
    elif (growth := _loss_growth(checkup)) and (gradients := _weight_gradients(checkup.latest)):
        yield checkup.warning(
            "exploding_gradient",
            "Exploding gradient",
            max(gradients, key=_peak),
            f"The loss grew from {growth[0]:.3g} to {growth[1]:.3g} in {checkup.call.step_count} "
            "steps: the updates overshoot. This layer has the largest gradient.",
            "lower the learning rate, scale the inputs, or give the optimizer a global_clipnorm.",
        )


def _amplified_gradient(step: Step) -> Dump | None:
    """The largest gradient of a weight, if it is huge and the layers have made it so.

    Large targets alone make large gradients too, and those are no fault.
    """
    worst = max(_weight_gradients(step), key=_peak, default=None)
    if worst is None or _peak(worst) / _scale(step) < EXPLODED:
        return None
    from_loss = (
        _norm(operand)
        for dump in step.dumps
        if dump.phase == "backward" and dump.layer_path
        for operand in dump.inputs
        if _is_gradient(operand) and not operand.layer_path
    )
    return worst if _peak(worst) >= EXPLODED_GAIN * next(from_loss, math.inf) else None


def _loss_growth(checkup: Checkup) -> tuple[float, float] | None:
    """The call's first and last loss, if the loss has grown a thousandfold."""
    losses = checkup.call.losses
    early, late = losses[:LOSS_WINDOW], losses[-LOSS_WINDOW:]
    if len(losses) < 2 * LOSS_WINDOW or not all(map(math.isfinite, early + late)):
        return None
    grown = min(late) >= max(LOSS_FLOOR, LOSS_GROWTH * max(map(abs, early)))
    return (early[0], late[-1]) if grown else None


def _weight_gradients(step: Step) -> list[Dump]:
    """The largest gradient that each layer hands to the optimizer, in the forward pass's order."""
    largest: dict[str, Dump] = {}
    depths: dict[str | None, int] = {}
    for dump in step.dumps:
        if dump.phase == "forward" and not dump.node.bookkeeping and not dump.node.variable:
            depths.setdefault(dump.layer_path, dump.index)
        elif dump.layer_path and _is_gradient(dump) and _is_applied(dump):
            if dump.summary.non_finite:
                return []  # Loss scaling skips this step.
            largest[dump.layer_path] = max(largest.get(dump.layer_path, dump), dump, key=_peak)
    return sorted(largest.values(), key=lambda dump: depths.get(dump.layer_path, dump.index))


def _loss(step: Step) -> float:
    """The step's loss. Where the call kept none, it is the last number before the gradients."""
    if 0 <= step.number < len(step.owner.losses):
        return step.owner.losses[step.number]
    before = takewhile(lambda dump: dump.phase != "backward", step.dumps)
    numbers = [d.summary.mean for d in before if d.phase == "loss" and not d.shape]
    return (numbers[-1] if numbers else None) or 0.0


def _is_backward(dump: Dump) -> bool:
    return dump.phase == "backward" and ("float" in dump.dtype or "complex" in dump.dtype)


def _is_gradient(dump: Dump) -> bool:
    return _is_backward(dump) and not dump.node.bookkeeping


def is_zero(dump: Dump) -> bool:
    return dump.summary.zero == dump.summary.size


def _is_applied(dump: Dump) -> bool:
    return any(consumer.phase == "update" for consumer in dump.consumers)


def _scale(step: Step) -> float:
    """What loss scaling multiplies every gradient by."""
    scale = loss_scale(step)
    return (scale and scale.before) or 1.0


def _peak(dump: Dump) -> float:
    return dump.summary.peak


def _norm(dump: Dump) -> float:
    return root_mean_square(dump.summary) * math.sqrt(dump.summary.size)
