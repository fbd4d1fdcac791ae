"""Say in plain words what the op at fault did, and in which data."""

import math
from collections.abc import Sequence

from tfinspect.diagnose import words
from tfinspect.diagnose.roles import reachable
from tfinspect.diagnose.words import number
from tfinspect.record import Birth, Dump, Evidence, Harm, IndexFault, Trace
from tfinspect.record.ops import facts_of


def what_happened(trace: Trace, birth: Birth) -> str:
    """A sentence on what the op did with which numbers, in which rows."""
    dump = trace.dumps[birth.dump]
    rows = words.in_rows(birth.rows, birth.evidence, dump.node.replica)
    if birth.source == "input":
        evidence = birth.evidence if birth.evidence and birth.evidence.part else None
        where = words.in_columns(evidence or Evidence(part=dump.node_name))
        return f"The batch arrives with {number(birth.result)} in {where}{rows and ','}{rows}."
    if birth.source == "variable":
        return _bad_variable(birth, dump)
    if birth.source == "constant" and dump.step.owner.mode == "eager":
        return (
            f"It passes on {number(birth.result)}{rows}, which no TensorFlow op of this step made: "
            "it is a constant, or came from NumPy or other code outside the ops."
        )
    if birth.source == "constant":
        return f"It passes on a constant {number(birth.result)}{rows}."
    if facts_of(dump.op_type).all_reduce and not any(d.summary.non_finite for d in dump.inputs):
        return (
            "This worker's share of the all-reduce is finite; the value came from another worker."
        )
    text = _in_gradient(birth, dump) if dump.node.forward_op else _in_op(birth, dump)
    a, b = (*birth.operands, math.nan, math.nan)[:2]
    return text.format(a=number(a), b=number(b), rows=rows, limit=words.limit(dump.dtype))


def _bad_variable(birth: Birth, dump: Dump) -> str:
    value = number(birth.result)
    if dump.node.variable is None:
        layer = "this layer" if dump.layer else "a Normalization layer"
        feature = _feature(birth, dump)
        for_feature = f" for {feature}" if feature else ""
        return f"The statistics that {layer} got from adapt(){for_feature} hold {value}."
    when = "the call" if dump.step.number == 0 else "this step"
    held = f"held {value} in {birth.count:,} of {words.counted(dump.summary.size, 'element')}"
    return words.sentence(
        f"{words.variable(dump)} {held} before {when} began, so no op here is at fault"
    )


def _feature(birth: Birth, dump: Dump) -> str | None:
    """The part of the data that an adapted layer's op works on, if it works on just one."""
    earlier = reachable(dump.inputs, lambda one: () if one.node.is_given else one.inputs)
    given = [one for one in earlier if one.node.is_given]
    if len(given) != 1 or (name := given[0].node_name.removeprefix("record/")) == "record":
        return None
    if given[0].op_type != "Placeholder" and name != given[0].node_name:
        return None  # A parser gave it, so it has no name of the user's.
    width = dump.shape[-1] if dump.shape else 1
    is_one_column = width > 1 and birth.count * width == dump.summary.size
    is_unmoved = given[0] in dump.inputs and given[0].shape[-1:] == (width,)
    return f"column {birth.element[-1]} of {name}" if is_one_column and is_unmoved else name


def _in_gradient(birth: Birth, dump: Dump) -> str:
    forward = dump.node.forward_op or ""
    gradient = facts_of(forward).gradient
    if gradient and not birth.parents and not _gets_large_gradient(birth, dump):
        return gradient
    text = _in_op(birth, dump)
    if not text.startswith(dump.op_type):
        text = text[0].lower() + text[1:]
    return f"In {words.op_of(dump)}, {text}"


def _gets_large_gradient(birth: Birth, dump: Dump) -> bool:
    """Whether an overflow is due to the gradient that arrives, and not to the op's own slope."""
    sizes = [abs(operand) for operand in birth.operands if math.isfinite(operand)]
    if dump.op_type == "Mul":
        return any(size > 1e3 for size in sizes)
    if len(sizes) != 2:
        return False
    own, arriving = sizes if dump.op_type.endswith("Grad") else sizes[::-1]
    return arriving > 1e3 and 1e-2 < own < 1e2


def _in_op(birth: Birth, dump: Dump) -> str:
    """A sentence on why an op failed, with `{a}`, `{b}`, `{rows}` and `{limit}` to fill in."""
    inputs, op = dump.inputs, dump.op_type
    if facts_of(op).python_api:
        return f"The Python function returns {number(birth.result)}{{rows}}."
    if inputs and inputs[0].summary.size == 0:
        return f"It takes the {op.lower()} of an empty tensor, of shape {list(inputs[0].shape)}."
    a, b = (*birth.operands, math.nan, math.nan)[:2]
    facts = facts_of(op)
    failure = next((failure for failure in facts.causes if failure.when(a, b)), None)
    if op.startswith("CTCLoss") and birth.trail and birth.trail.unfit == "huge":
        return "The logits{rows} lie so far apart that the label's probability is 0."
    if failure is not None and (birth.operands or facts.flow == "mix"):
        return failure.text
    if birth.parents:
        return "It combines infinities with 0 or with each other{rows}, which gives NaN."
    peak = max((read.summary.peak for read in inputs), default=0.0)
    subject = facts.overflow if birth.operands else None
    if peak < 1e4 and (birth.nan or not (subject or dump.dtype == "float16")):
        return f"{op} gives {number(birth.result)} for its finite input{{rows}}."
    subject = subject or f"{op}, on values up to {number(peak)},"
    return f"{subject}{{rows}} goes beyond {{limit}}."


def data_clause(birth: Birth) -> str | None:
    """A clause on the column and the value at fault, and on how many samples have one."""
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


def became_nan(trace: Trace, birth: Birth) -> str:
    dump = trace.dumps[birth.dump]
    return f"{words.op_of(dump)}{words.in_layer(dump)} turns the infinity into NaN"


def where_it_ended(trace: Trace, harm: Harm) -> str:
    """A clause on the argmax or the assertion that met a value which shows in no result."""
    assert harm.dump is not None
    readers = (d for d in trace.dumps[harm.dump].consumers if d.op_type == harm.name)
    layer = next(readers, trace.dumps[-1]).layer_label
    op = words.harmed([harm]) + (f' in layer "{layer}"' if layer else "")
    if harm.role == "check":
        return f"it reaches {op}, which raised the error"
    return f"it reaches {op}, whose result looks ordinary but means nothing"


def swallowed(trace: Trace, harms: Sequence[Harm], carriers: frozenset[int]) -> str:
    """A clause on a NaN that reaches a result op by op, though the real results were finite."""
    on_the_way = (trace.dumps[index] for index in sorted(carriers))
    able = next((dump for dump in on_the_way if facts_of(dump.op_type).swallows), None)
    seen = f"op by op it reaches {words.harmed(harms)}, though the step's results do not show it"
    if able is None:
        return f"{seen}: a compiled kernel can turn a NaN into an ordinary number"
    op = words.deciding_op(able.op_type) + words.in_layer(able)
    return f"{seen}: it passes {op}, whose compiled kernel can turn a NaN into an ordinary number"


def dropped(trace: Trace, birth: int) -> str:
    """A sentence that names the op which kept a value of the batch from doing harm."""
    holders = [dump for dump in trace.dumps if birth in dump.births]
    if any(birth in harm.times_zero for harm in trace.harms):
        return "Its sample has a weight of 0, or another factor of 0, so it does no harm."
    enders = [
        reader
        for dump in holders
        for reader in dump.consumers
        if birth not in reader.births and reader.phase != "backward"
        if not (reader.node.bookkeeping or facts_of(reader.op_type).tests_for_nan)
    ]
    if not enders:
        return "No result of the step is computed from it, so it does no harm."
    masks = (dump for dump in enders if (row := facts_of(dump.op_type)).drops or row.indexing)
    ender = next(masks, enders[0])
    place = words.in_layer(ender) or (" in the loss" if ender.phase == "loss" else "")
    line = f" ({ender.node.site})" if ender.node.site else ""
    facts = facts_of(ender.op_type)
    if facts.makes_number_of_nan:
        return f"It ends at {ender.op_type}{place}{line}, and what that makes of it is not used."
    name = "A where" if facts.flow == "select" else ender.op_type
    return f"{name}{place}{line} drops it before it does any harm."


def stray_index(trace: Trace, fault: IndexFault, raised: bool) -> str:
    """A sentence on an index that is out of range, and on what the kernel did with it."""
    dump = trace.dumps[fault.dump]
    rows = words.in_rows(fault.rows, fault.evidence, dump.node.replica)
    noun = words.index_noun(dump, fault.of_segments)
    if raised:
        fate = "so the kernel raised an error"
    else:
        reads = noun == "index" and "Scatter" not in dump.op_type
        fate = f"so it is silently {'clamped or read as 0' if reads else 'dropped'}"
    span = f"0 to {fault.bound - 1} (the bound is {fault.bound})"
    message = f"The {noun} {fault.value}{rows} is outside {span}, {fate}."
    if fault.evidence and (extent := words.extent(fault.evidence)):
        message += " " + words.sentence(f"{extent} in {words.in_columns(fault.evidence)}")
    return message
