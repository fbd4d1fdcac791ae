"""Say in plain words why a value was born non-finite, and what to do about it."""

import math

from tfinspect.diagnose import words
from tfinspect.diagnose.words import number
from tfinspect.record import Birth, Dump, Evidence, Harm, IndexFault, Trace
from tfinspect.record.ops import facts_of

_OVERFLOWS = {
    "Square": "Squaring {a}",
    "Mul": "Multiplying {a} by {b}",
    "Pow": "{a} to the power {b}",
    "Cast": "The value {a}",
    "Add": "Adding {a} and {b}",
    "AddV2": "Adding {a} and {b}",
}
_STABLE_LOGS = {
    "Softmax": "use log_softmax on the logits, not the log of a softmax",
    "Sigmoid": "use log_sigmoid on the logits, or a loss with from_logits=True",
}


def why(trace: Trace, birth: Birth) -> tuple[str, str]:
    """One sentence, and the fix without its full stop."""
    dump = trace.dumps[birth.dump]
    rows = words.in_rows(birth.rows, birth.evidence, dump.node.replica)
    if birth.source == "input":
        return _bad_input(birth, dump, rows)
    if birth.source == "variable":
        return _bad_variable(birth, dump)
    if birth.source == "constant":
        return (
            f"It passes on a constant {number(birth.result)}{rows}.",
            "use a large finite number such as -1e9 or, if the infinity is intended, "
            "ignore this layer",
        )
    if "Collective" in dump.op_type and not any(d.summary.non_finite for d in dump.inputs):
        return (
            "This worker's share of the all-reduce is finite; the value came from another worker.",
            "look at the runs of the other workers",
        )
    text, fix = _in_gradient(birth, dump) if dump.node.forward_op else _in_op(birth, dump)
    a, b = (*birth.operands, math.nan, math.nan)[:2]
    return text.format(a=number(a), b=number(b), rows=rows, limit=words.limit(dump.dtype)), fix


def _bad_input(birth: Birth, dump: Dump, rows: str) -> tuple[str, str]:
    evidence = birth.evidence if birth.evidence and birth.evidence.part else None
    where = words.in_columns(evidence or Evidence(part=dump.node_name))
    message = f"The batch arrives with {number(birth.result)} in {where}{rows and ','}{rows}."
    if birth.nan:
        return message, "drop or impute the missing values before the model sees them"
    return message, "replace or clip the infinities; a value too large for the dtype becomes one"


def _bad_variable(birth: Birth, dump: Dump) -> tuple[str, str]:
    value, name = number(birth.result), dump.node.variable
    if name is None:
        return (
            f"The statistics that this layer got from adapt() hold {value}, so the data it was "
            "adapted on had missing, infinite or far too large values.",
            "clean that data and call adapt() again",
        )
    when = "the call" if dump.step.number == 0 else "this step"
    held = f"held {value} in {birth.count:,} of {words.counted(dump.summary.size, 'element')}"
    if any(d.phase == "update" for d in dump.consumers) and dump.layer_path is None:
        return (
            f'The optimizer\'s state "{name}" {held} before {when} began, '
            "most likely from an earlier fit that failed.",
            "compile the model with a new optimizer; loading weights does not reset the old one",
        )
    return (
        f'The weight "{name}" {held} before {when} began, so no op here is at fault.',
        "build the model again or load earlier weights, then watch the run that ruined them",
    )


def _in_gradient(birth: Birth, dump: Dump) -> tuple[str, str]:
    forward = dump.node.forward_op or ""
    facts = facts_of(forward)
    large = any(math.isfinite(operand) and abs(operand) > 1e3 for operand in birth.operands)
    if facts.gradient and not birth.parents and not (large and dump.op_type == "Mul"):
        return facts.gradient
    text, fix = _in_op(birth, dump)
    if not birth.nan:
        fix = "clip the gradients or lower the learning rate, and check the scale of the inputs"
    return f"In the gradient of {forward}, {text[0].lower()}{text[1:]}", fix


def _in_op(birth: Birth, dump: Dump) -> tuple[str, str]:
    inputs, op = dump.inputs, dump.op_type
    if inputs and inputs[0].summary.size == 0:
        return (
            f"It takes the {op.lower()} of an empty tensor, of shape {list(inputs[0].shape)}.",
            "keep empty batches or selections away from it; filter rows before batching them",
        )
    a, b = (*birth.operands, math.nan, math.nan)[:2]
    facts = facts_of(op)
    cause = next((cause for cause in facts.causes if cause.when(a, b)), None)
    if cause is not None and (birth.operands or facts.flow == "mix"):
        return cause.why, _better_fix(birth, dump) or cause.fix
    if birth.parents:
        return (
            "It combines infinities with 0 or with each other{rows}, which gives NaN.",
            "keep the infinities away from it: mask with a large finite number such as -1e9",
        )
    peak = max((read.summary.peak for read in inputs), default=0.0)
    if birth.nan and peak < 1e4:
        return (
            f"{op} has no defined result for its finite input{{rows}}.",
            "look at its inputs in the inspector, and keep them inside the range that it accepts",
        )
    subject = _OVERFLOWS.get(op) if birth.operands else None
    subject = subject or f"{op}, on values up to {number(peak)},"
    fix = "scale down or clip the values that reach it"
    return f"{subject}{{rows}} goes beyond {{limit}}.", _better_fix(birth, dump) or fix


def _better_fix(birth: Birth, dump: Dump) -> str | None:
    """Where the surroundings suggest something more to the point than the op's own fix."""
    overflow = not birth.nan and 0 not in birth.operands and "Log" not in dump.op_type
    if overflow and dump.dtype == "float16":
        return 'run this layer in float32 (dtype="float32"), or scale its inputs down'
    if dump.phase == "update" and dump.line is None:
        if overflow:
            return "remove the outlier behind the huge gradient, or clip by value (clipvalue=)"
        return "keep the optimizer's epsilon above 0"
    if dump.op_type == "Log":
        maker = dump.inputs[0].op_type if dump.inputs else ""
        if maker in _STABLE_LOGS:
            return _STABLE_LOGS[maker]
        if dump.phase == "loss" and dump.line is None:
            return "this loss needs positive values: give the output layer a softplus activation"
    return None


def data_clause(birth: Birth) -> str | None:
    """What the user's data has to do with it."""
    evidence = birth.evidence
    if evidence is None or evidence.value is None:
        return None
    where, extent = words.in_columns(evidence), words.extent(evidence)
    if evidence.outlier:
        who = "the batch" if birth.rows or not evidence.samples else words.samples(evidence)
        who = ("one of them" if birth.rows[1:] else "that row") if birth.rows else who
        seen = f"{who} has {number(evidence.value)} in {where}, far from the usual values"
        return f"{seen}, and {extent} there" if extent and evidence.affected != 1 else seen
    if birth.dropped:  # The count would include the samples in which such a value does no harm.
        extent = None
    if birth.source == "input":
        return extent and f"{extent} there"
    return f"{extent} in {where}" if extent else f"the value comes from {where}"


def became_nan(trace: Trace, birth: Birth, infinity: Dump) -> str:
    dump = trace.dumps[birth.dump]
    op = f"the gradient of {dump.node.forward_op}" if dump.node.forward_op else dump.op_type
    where = (
        f' in layer "{dump.layer}"'
        if dump.layer
        else f" in the {dump.phase}" * (dump.phase != "backward")
    )
    masked = dump.phase == "backward" != infinity.phase and 0 in birth.operands
    how = ", as a branch that is not picked still gets a gradient of 0 × inf" * masked
    return f"{op}{where} turns the infinity into NaN{how}"


def where_it_ended(trace: Trace, harm: Harm) -> str:
    """For a value that a decision or a check met, and that therefore shows in no result."""
    assert harm.dump is not None
    readers = (d for d in trace.dumps[harm.dump].consumers if d.op_type == harm.name)
    layer = next(readers, trace.dumps[-1]).layer
    op = words.harmed([harm]) + (f' in layer "{layer}"' if layer else "")
    if harm.role == "check":
        return f"it reaches {op}, which raised the error"
    return f"it reaches {op}, whose result looks ordinary but means nothing"


def stray_index(trace: Trace, fault: IndexFault, raised: bool) -> tuple[str, str]:
    dump = trace.dumps[fault.dump]
    rows = words.in_rows(fault.rows, fault.evidence, dump.node.replica)
    noun = (
        "segment id"
        if fault.of_segments or dump.op_type.startswith("UnsortedSegment")
        else "label"
        if "Entropy" in dump.op_type
        else "index"
    )
    if raised:
        fate = "so the kernel raised an error"
    else:
        reads = noun == "index" and "Scatter" not in dump.op_type
        fate = f"so it is silently {'clamped or read as 0' if reads else 'dropped'}"
    span = f"0 to {fault.bound - 1} (the bound is {fault.bound})"
    message = f"The {noun} {fault.value}{rows} is outside {span}, {fate}."
    if fault.evidence and (extent := words.extent(fault.evidence)):
        message += " " + words.sentence(f"{extent} in {words.in_columns(fault.evidence)}")
    size = {"segment id": "num_segments", "label": "the output layer"}.get(noun, "the table")
    if fault.value < 0:
        return message, f"replace negative values, such as a marker for a missing {noun}, first"
    return message, f"make {size} at least {fault.value + 1} in size, or map such values into range"
