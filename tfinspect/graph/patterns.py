"""Numerically unstable formulas, found in the graph before anything fails."""

from tfinspect.graph.body import Body, Op
from tfinspect.graph.program import Program
from tfinspect.record import Pattern, PatternName

_SUMS = ("Add", "AddV2")
_QUOTIENTS = ("RealDiv", "Div")
_COMPLEMENTS: dict[str | None, PatternName] = {
    "Softmax": "log_one_minus_softmax",
    "Sigmoid": "log_one_minus_sigmoid",
}
# The log of `constant + sign * exp(x)`, by constant and sign.
_EXPONENTIALS: dict[tuple[float | None, int], PatternName] = {
    (1, 1): "softplus",
    (-1, 1): "log_exp_minus_one",
    (1, -1): "log_one_minus_exp",
}


def unstable_patterns(program: Program) -> list[Pattern]:
    """The unstable formulas in the user's own lines. Nobody can act on one in a stock layer."""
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
    """The name of the unstable formula that ends in this log, if it is one."""
    argument = _maker(log.inputs[0], body)
    if argument is None:
        return None
    operands = [_maker(ref, body) for ref in argument.inputs]
    if log.type == "Log1p":
        if argument.type == "Neg":
            return _COMPLEMENTS.get(_squashing(operands[0], body))
        return "softplus" if _may_overflow(argument, body) else None
    if squashing := _squashing(argument, body):
        return "log_softmax" if squashing == "Softmax" else "log_sigmoid"
    types = [operand and operand.type for operand in operands]
    if argument.type == "Mul" and "Softmax" in types:
        return "log_softmax_times"
    if argument.type in _QUOTIENTS and "Softmax" in types:
        return "log_softmax_over" if types[0] == "Softmax" else "log_over_softmax"
    if argument.type in ("Sum", "Mean") and _may_overflow(operands[0], body):
        return "logsumexp" if argument.type == "Sum" else "logmeanexp"
    if argument.type in _SUMS and all(_may_overflow(operand, body) for operand in operands):
        return "logaddexp"
    constant, sign, term = _offset(argument, body)
    if (constant, sign) == (1, -1) and (squashing := _squashing(term, body)):
        return _COMPLEMENTS[squashing]
    return _EXPONENTIALS.get((constant, sign)) if _may_overflow(term, body) else None


def _maker(ref: str, body: Body) -> Op | None:
    """The op that computes a tensor, looking through the casts of mixed precision."""
    op = body.maker(ref)
    return _maker(op.inputs[0], body) if op is not None and op.type == "Cast" else op


def _scalar(ref: str, body: Body) -> float | None:
    """The one number that a constant holds in all its elements."""
    op = _maker(ref, body)
    if op is None or op.type not in ("Const", "OnesLike"):
        return None
    numbers = {1} if op.type == "OnesLike" else set(body.constant(op.outputs[0]).flat)
    return numbers.pop() if len(numbers) == 1 else None


def _offset(op: Op | None, body: Body) -> tuple[float | None, int, Op | None]:
    """Reads a sum or a difference as `constant + sign * term`. Any other op has no term."""
    if op is None or op.type not in (*_SUMS, "Sub"):
        return None, 1, None
    signs = (1, -1 if op.type == "Sub" else 1)
    for slot, other in ((0, 1), (1, 0)):
        if (constant := _scalar(op.inputs[slot], body)) is not None:
            sign, term = signs[other], _maker(op.inputs[other], body)
            if term is not None and term.type == "Neg":
                sign, term = -sign, _maker(term.inputs[0], body)
            return signs[slot] * constant, sign, term
    return None, 1, None


def _squashing(op: Op | None, body: Body) -> str | None:
    """`Softmax` or `Sigmoid` if the op is one. A sigmoid may be spelled `1 / (1 + exp(x))`."""
    if op is None or op.type in ("Softmax", "Sigmoid"):
        return op.type if op else None
    if op.type == "Reciprocal" or (op.type in _QUOTIENTS and _scalar(op.inputs[0], body) == 1):
        constant, sign, term = _offset(_maker(op.inputs[-1], body), body)
        if (constant, sign) == (1, 1) and _may_overflow(term, body):
            return "Sigmoid"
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
