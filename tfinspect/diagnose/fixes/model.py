"""Fixes in the model: a weight, a constant, a layer's range, or an op's slope."""

import math

from tfinspect.diagnose import words
from tfinspect.diagnose.case import Case, is_linear
from tfinspect.diagnose.fixes.guards import guard, index
from tfinspect.record import Birth, Dump
from tfinspect.record.ops import facts_of

_ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh")


def of_weight(case: Case) -> str:
    source, ending = case.source, case.trail.ending
    if ending == "adapted":
        return "clean the data that the layer is adapted on, and call adapt() again"
    if ending == "growth" and source.node.loop:
        return "use a bounded activation such as tanh in the loop, or start its weights smaller"
    if ending == "growth":
        return "start the weights smaller, as the default initializers do, or normalise in between"
    if not math.isfinite(case.value):
        if words.is_optimizer_state(source):
            return (
                "compile the model with a new optimizer; loading weights does not reset the old one"
            )
        return "build the model again or load earlier weights, then watch the run that ruined them"
    name = f'"{source.node.variable}"'
    if case.trail.unfit == "huge":
        return f"start {name} at a smaller value, or bound it with a constraint"
    if math.isfinite(case.accepts.high) or case.is_index:
        return f"keep {name} in range with a constraint"
    if case.value == 0 and source.summary.size > 1:
        return f"give {name} an initializer that is not 0, or {guard(case)}"
    if case.value > 0:
        return f"keep {name} in range with a constraint, or {guard(case)}"
    writes = (d for d in case.trace.dumps if d.phase == "update" and d.node.variable)
    if not any(write.node.variable == source.node.variable for write in writes):
        return f"initialise or load {name} with a positive value, or use softplus of it"
    if source.step.number == 0:  # A constraint acts only after an update.
        return f"keep {name} positive: use softplus of it, or start it above 0 and constrain it"
    return f"keep {name} positive: use softplus of it, or a constraint with a floor of {{tiny}}"


def of_constant(case: Case) -> str:
    ending, failing = case.trail.ending, case.failing
    if ending == "counter":
        if case.value == 0:
            return "count the steps from 1 in this formula, as in step + 1"
        return (
            "make the schedule's number of steps cover all the epochs, "
            "or hold the step count at that number with a minimum"
        )
    if ending == "guard":
        if failing.phase == "update" and failing.line is None:
            return "give the optimizer an epsilon of {tiny} or more"
        if case.trail.exact and case.source.op_type != "Cast":
            return "bound it with keras.ops.maximum(x, {tiny}) in place of adding the constant"
        return "make that constant {tiny} or more"
    if case.is_index:
        return index(case)
    if math.isnan(case.value):
        return "find where that constant is computed, and make it finite"
    if case.trail.unfit in ("huge", "infinite") and abs(case.value) >= 1e4:
        large = "-{large}" if case.value < 0 else "{large}"
        if failing.dtype == "float16":
            return f"use a finite number that fits float16, such as {large}"
        if isinstance(case.fault, Birth) and case.fault.nan and math.isinf(case.value):
            return f"use a finite number such as {large}"
        if case.trail.unfit == "infinite":
            return f"use a finite number such as {large} or, if it is intended, ignore this layer"
        return "use a smaller number there"
    if case.trail.exact and case.value == 0:
        return "make that constant {tiny} or more"
    return _other_number(case)


def _other_number(case: Case) -> str:
    value, failing = words.number(case.value), case.failing
    if failing.phase == "update" and failing.line is None:
        return f"change the argument of the optimizer or its schedule that is {value}"
    if facts_of(case.source.op_type).flow == "move":
        return f"apply {words.op_of(failing)} before the padding is added, or {guard(case)}"
    if case.source.summary.size > 1:
        return f"keep {value} out of that array where you compute it, or {guard(case)}"
    if case.operand == 0 and case.is_unchanged:
        return "set that number above 0, or leave out this formula where it is 0"
    return f"change that {value}, so that {words.op_of(failing)} gets a value in its range"


def of_range(case: Case) -> str:
    source, unfit = case.source, case.trail.unfit
    if case.is_index:
        return index(case)
    if unfit == "infinite":
        return "keep the infinities away from this op, or use a finite number such as -{large}"
    if unfit == "huge":
        return f"bound the output of {_name(source)}, with a tanh, a clip or a normalization"
    is_head = is_linear(source) and case.trail.ending == "unbounded"
    if source.layer and (is_head or source.op_type in _ACTIVATIONS):
        return _new_activation(case)
    was_in_range = case.trail.operands[:1] and not case.accepts.excess(case.trail.operands[0])
    if unfit == "low" and was_in_range:
        return f"apply {words.op_of(case.failing)} before {_name(source)}, or {guard(case)}"
    return guard(case)


def _new_activation(case: Case) -> str:
    """For a layer whose output can leave the range that the failing op takes."""
    source = case.source
    if math.isfinite(case.accepts.high):
        if not case.is_unchanged:  # A sum or a norm of bounded values is not bounded alike.
            return f"scale the operand into range, or {guard(case)}"
        kind, activation = "a bounded", "tanh"
    elif (squash := _activation_for_labels(case)) or case.value > 0:
        kind, activation = "a bounded", squash or "sigmoid"
    else:
        kind, activation = "a positive", "softplus"
    # A later layer that shifts the values, such as a normalization, would undo the activation.
    sums = (d for d in case.dumps[-2:0:-1] if facts_of(d.op_type).passes in ("sum", "difference"))
    others = (None, source.layer_path, case.failing.layer_path)
    if shift := next((dump for dump in sums if dump.layer_path not in others), None):
        return f"put {kind} activation, such as {activation}, after {_name(shift)}"
    return f'give {_name(source)} {kind} activation, such as activation="{activation}"'


def _activation_for_labels(case: Case) -> str | None:
    """Where the loss compares the source with labels of 0 and 1, it stands for probabilities."""
    labels, shape = case.batch_part("y"), case.source.shape
    if labels is None or case.failing.phase != "loss" or labels.summary.max != 1:
        return None
    size, ones = labels.summary.size, labels.summary.size - labels.summary.zero
    is_binary = math.isclose((labels.summary.mean or 0) * size, ones, rel_tol=1e-4)
    if not is_binary or not shape or size != case.source.summary.size:
        return None
    return "softmax" if shape[-1] > 1 and ones * shape[-1] == size else "sigmoid"


def _name(dump: Dump) -> str:
    return f'layer "{dump.layer_label}"' if dump.layer else words.op_of(dump)


def of_slope(case: Case) -> str:
    gradient = facts_of(case.failing.node.forward_op or "").gradient
    return gradient[1] if gradient else f"in the function that gives the gradient, {guard(case)}"
