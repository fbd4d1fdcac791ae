"""A layer that stays as it was while the rest of the model trains."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tfinspect.diagnose import words
from tfinspect.diagnose.health.activations import dead_relu
from tfinspect.diagnose.health.checkup import Checkup
from tfinspect.diagnose.health.gradients import applied_gradients, first_zero, is_zero
from tfinspect.diagnose.health.precision import loss_scale_collapse
from tfinspect.diagnose.roles import downstream
from tfinspect.record import Dump, Finding, Step
from tfinspect.record.ops import facts_of, spoken

FEWEST_STEPS = 6
"""Before that, a layer may only be waiting its turn, as in a GAN."""


def untrained_layer(checkup: Checkup) -> Iterator[Finding]:
    """The last trainable layer that the loss depends on, but that gets no gradient or no update."""
    first, latest = checkup.steps[0], checkup.latest
    is_long = latest.number - first.number >= FEWEST_STEPS
    gradients = applied_gradients(latest)
    # Behind an op with no slope, one step shows it. Otherwise the weights must have stood still.
    cut_off = {
        gradient.layer_path
        for gradient in gradients
        if is_zero(gradient)
        and facts_of(first_zero(gradient).node.forward_op or "").passes == "steps"
    }
    if not (is_long or cut_off) or all(map(is_zero, gradients)):
        return
    if any(dead_relu(checkup)) or any(loss_scale_collapse(checkup)):
        return  # Those warnings give the reason.
    before, layers = _first_reads(first), defaultdict(list)
    updated = {d.node.variable for d in latest.dumps if _is_update(d)}
    for path, read in _first_reads(latest).items():
        if path in before and (path in updated or path in checkup.call.trainable):
            layers[read.layer_path].append((before[path], read))
    still = {
        layer: [now for _, now in reads]
        for layer, reads in layers.items()
        if layer in cut_off or (is_long and all(then.summary == now.summary for then, now in reads))
    }
    moved = [now for layer, reads in layers.items() if layer not in still for _, now in reads]
    if not (still and moved):
        return
    learnt = set(moved).union(*(downstream(read, _is_forward) for read in moved))
    starved = []
    for layer, reads in still.items():
        own = [gradient for gradient in gradients if gradient.layer_path == layer]
        # A teacher or a target network meets the trained layers only in the loss.
        feeds_trained = not learnt.isdisjoint(downstream(reads[0], _is_forward))
        if all(map(is_zero, own)) and (own or feeds_trained) and _reaches_loss(reads[0]):
            starved.append((reads[0], own))
    if starved:
        read, own = starved[-1]
        others = [f'"{other.layer_label}"' for other, _ in starved[:-1]]
        message = "Its weights are trainable and the loss depends on them, but "
        if read.layer_path in cut_off:
            message += "they get no gradient, while other layers' do."
        else:
            message += f"by step {latest.number} they have not changed, while other layers' have."
        if others:
            message += f" The same goes for {words.listed('layer', others)}."
        why, fix = _zero_gradient(own[-1]) if own else _no_update(read)
        headline = "A layer that never trains"
        warning = checkup.warning("no_gradient", headline, read, message, fix, why)
        yield replace(warning, op_type=None)


def _zero_gradient(gradient: Dump) -> tuple[str, str]:
    """The reason and the advice for a gradient that is exactly 0."""
    flat = first_zero(gradient)
    op = flat.node.forward_op or flat.op_type
    why = f"its gradient is exactly 0, from {spoken(op)}{words.place_of(flat)} on."
    if facts_of(op).passes == "steps":
        return why, _STRAIGHT_THROUGH
    return why, "look at what that op receives, and at weights after this layer that are all 0."


_STRAIGHT_THROUGH = (
    "look at that op, which has no slope. x + stop_gradient(op(x) - x) gives the same values and "
    "lets the gradient through."
)


def _no_update(read: Dump) -> tuple[str, str]:
    """The reason and the advice for weights that the optimizer gets no gradient for."""
    if not any(d.phase == "backward" and d.layer_path == read.layer_path for d in read.step.dumps):
        cuts = (dump for dump in downstream(read, _is_forward) if _cuts_gradient(dump))
        if cut := min(cuts, key=lambda dump: dump.index, default=None):
            why = f"no gradient comes back through {spoken(cut.op_type)}{words.place_of(cut)}."
            if facts_of(cut.op_type).passes == "steps":
                return why, _STRAIGHT_THROUGH
            return why, "look at that op. If the layer is meant to stay, set trainable=False."
    return (
        "the step hands the optimizer no gradient for them.",
        "look at the variables that the step gives to tape.gradient, and at whether compile() "
        "came after the last change of trainable. If the layer is meant to stay, set "
        "trainable=False.",
    )


def _cuts_gradient(dump: Dump) -> bool:
    facts = facts_of(dump.op_type)
    has_no_slope = facts.passes == "steps" or dump.op_type == "StopGradient"
    return has_no_slope or ("float" not in dump.dtype and not facts.shape_only)


def _first_reads(step: Step) -> dict[str, Dump]:
    """The forward pass's first read of each layer's variables, by path and in order."""
    reads: dict[str, Dump] = {}
    for dump in step.dumps:
        is_read = facts_of(dump.op_type).variable == "read" and not dump.input_indexes
        if is_read and dump.node.variable and dump.layer_path and _is_forward(dump):
            reads.setdefault(dump.node.variable, dump)
    return reads


def _is_update(dump: Dump) -> bool:
    return dump.phase == "update" and facts_of(dump.op_type).variable == "write"


def _is_forward(dump: Dump) -> bool:
    return dump.phase == "forward"


def _reaches_loss(read: Dump) -> bool:
    later = downstream(read, lambda dump: dump.phase in ("forward", "loss"))
    return any(dump.phase == "loss" for dump in later)
