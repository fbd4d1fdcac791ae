"""Numerically unstable formulas, found in the graph before anything fails."""

from tfinspect.record import Pattern, PatternName
from tfinspect.replay.graph import Body, Op
from tfinspect.replay.program import Program


def unstable_patterns(program: Program) -> list[Pattern]:
    """Only in the user's own lines: nobody can act on a formula inside a stock layer."""
    found = []
    for place in program.places:
        op, label = place.op, place.label
        if op.type not in ("Log", "Log1p") or label.phase == "backward" or label.site is None:
            continue
        if name := _pattern(op, place.body):
            rewritten = not place.xla and fuses_with_softmax(op, place.body)
            found.append(Pattern(name, program.node(op.name, op.type, label), rewritten))
    return found


def fuses_with_softmax(op: Op, body: Body) -> bool:
    """Whether Grappler makes this a `LogSoftmax`, as it does if nothing else reads the softmax."""
    if op.type != "Log" or op.proto is None:
        return False
    maker = body.makers.get(op.inputs[0])
    return maker is not None and maker.type == "Softmax" and body.readers[op.inputs[0]] == 1


def _pattern(log: Op, body: Body) -> PatternName | None:
    argument = body.maker(log.inputs[0])
    if argument is None:
        return None
    if log.type == "Log1p":
        return "softplus" if _may_overflow(argument, body) else None
    operands = [body.maker(ref) for ref in argument.inputs]
    types = [operand and operand.type for operand in operands]
    if argument.type == "Softmax":
        return "log_softmax"
    if argument.type == "Sigmoid":
        return "log_sigmoid"
    if argument.type == "Mul" and "Softmax" in types:
        return "log_softmax_times"
    if argument.type in ("RealDiv", "Div") and types[0] == "Softmax":
        return "log_softmax_over"
    if argument.type == "Sum" and _may_overflow(operands[0], body):
        return "logsumexp"
    if argument.type in ("Add", "AddV2"):
        for exp, other in zip(operands, reversed(argument.inputs), strict=True):
            one = body.constant(other)
            if one is not None and (one == 1).all() and _may_overflow(exp, body):
                return "softplus"
    return None


def _may_overflow(op: Op | None, body: Body) -> bool:
    """Whether `op` is an `Exp` whose argument none of the usual guards keeps small."""
    if op is None or op.type != "Exp":
        return False
    argument = body.maker(op.inputs[0])
    if argument is None:
        return True
    if argument.type == "Sub":  # x - max(x)
        return not _comes_from(argument.inputs[1], ("Max", "Maximum"), body)
    if argument.type == "Neg":  # -|x|
        return not _comes_from(argument.inputs[0], ("Abs",), body)
    return argument.type not in ("Minimum", "Maximum", "ClipByValue", "Select", "SelectV2", "Tanh")


def _comes_from(ref: str, types: tuple[str, ...], body: Body, hops: int = 4) -> bool:
    op = body.maker(ref)
    if op is None or op.type in types:
        return op is not None
    passes_on = op.type in ("StopGradient", "Reshape", "ExpandDims", "Select", "SelectV2", "Cast")
    return passes_on and hops > 0 and any(_comes_from(r, types, body, hops - 1) for r in op.inputs)
