"""The "Why" line: in words, where the operand at fault came from."""

import math
from collections.abc import Callable

from tfinspect.diagnose import words
from tfinspect.diagnose.case import Case, is_linear
from tfinspect.diagnose.words import number, op_of, place_of
from tfinspect.record import Dump, Ending, Writer
from tfinspect.record.ops import facts_of

_SMALLEST = {"float32": 2.0**-126, "bfloat16": 2.0**-126, "float16": 2.0**-24}


def explain_cause(case: Case) -> str:
    """The story of the cause that the trail suggests, without a full stop."""
    if case.dropper is not None:
        return _dropped(case.dropper)
    if case.writer is not None:
        return explain_write(case.writer, case)
    trail, failing = case.trail, case.failing
    if trail.cause == "slope":
        op = "the function" if failing.node.forward_op == "IdentityN" else failing.node.forward_op
        return _with_source(f"{op} gives a finite value here, but its gradient is not finite", case)
    if trail.cause == "precision" and trail.unfit == "huge" and trail.ending != "wraparound":
        return _with_source(f"the result is too large for {failing.dtype}", case)
    return _ENDINGS[trail.ending](case)


def explain_doubt(case: Case) -> str:
    """How far the trail goes, and what was tried in vain."""
    tried = [check.change for check in case.fault.checks or () if check.claim == "cause"]
    story = _lost(case) if case.trail.hops[1:] else "not known"
    if not tried:
        return f"{story}. No experiment could test that"
    return f"{story}. The step also fails {', and '.join(tried[:2])}"


def explain_write(writer: Writer, case: Case | None = None) -> str:
    by = f"the callback {writer.callback}" if writer.callback else "code outside the steps"
    site = f" ({writer.site})" if writer.site else ""
    value = number(case.value) if case else "that value"
    return f'{by}{site} wrote {value} to "{writer.variable}" between steps'


def _with_source(story: str, case: Case) -> str:
    """Go on to where the operand came from, if changing that cured the step too."""
    is_borne_out = case.fault.checks is None or case.proof("source")
    if case.trail.ending == "lost" or not case.trail.hops[1:] or not is_borne_out:
        return story
    return f"{story}. Further back, {_ENDINGS[case.trail.ending](case)}"


def _dropped(dropper: Dump) -> str:
    facts = facts_of(dropper.op_type)
    op, rest = "selection" if facts.indexing else dropper.op_type, "what"
    if facts.flow == "select":
        op, rest = "where", "a branch that"
    return (
        f"the {op}{place_of(dropper)} keeps this value out of the result, but not out of the "
        f"gradient: {rest} is not picked gets a gradient of 0, and 0 times NaN or infinity is NaN"
    )


def _named(dump: Dump) -> str:
    if is_linear(dump) and dump.layer and dump.phase == "forward":
        return f'layer "{dump.layer_label}"'
    if dump.node.forward_op:
        return f"{dump.op_type} in {op_of(dump)}{place_of(dump)}"
    return op_of(dump) + place_of(dump)


def _subject(case: Case) -> str:
    """`Log gets 0, which is`, or `..., which goes back to`, before the name of a source."""
    if not case.trail.hops[1:]:
        return "it is"
    return f"{_gets(case)}, which {'is' if case.is_unchanged else 'goes back to'}"


def _gets(case: Case) -> str:
    noun = f"the {words.index_noun(case.failing)} " if case.is_index else ""
    op = "the loss" if noun == "the label " else op_of(case.failing)
    return f"{op} gets {noun}{number(case.operand)}"


def _batch(case: Case) -> str:
    if not case.trail.hops[1:]:
        return "the value is in the batch as the model received it, so no op of the step made it"
    if case.is_unchanged:
        return f"{_gets(case)}, which comes unchanged from {case.part}"
    return f"{_subject(case)} {number(case.value)} in {case.part}"


def _unscaled(case: Case) -> str:
    return f"{_batch(case)}. That is not scaled: most rows of the batch have values of that size"


def _equal(case: Case) -> str:
    zeros = (d for d, hop in zip(case.dumps, case.trail.hops, strict=True) if hop.value == 0)
    difference = next(zeros, case.failing)
    return (
        f"{_named(difference)} gives 0 because it subtracts equal values, as for constant data "
        f"or an identical pair. They go back to {case.part}"
    )


def _no_count(case: Case) -> str:
    sums = [d for d in case.dumps[:-1] if facts_of(d.op_type).flow in ("reduce", "mix")]
    count = next((d for d in reversed(sums) if d.input_indexes), case.source)
    story = f"{_named(count)} counts nothing: all that it adds up is 0"
    return f"{story}, which goes back to {case.part}" if case.source.node.is_given else story


def _no_elements(case: Case) -> str:
    if case.source.node.is_given:
        return f"{case.part} is empty: it has the shape {list(case.source.shape)}"
    if case.source.summary.size:
        return f"{_named(case.source)} is taken over an empty tensor"
    return f"the selection{place_of(case.source)} is empty: no element met its condition"


def _no_members(case: Case) -> str:
    if case.source.node.is_given:
        return f"a row of {case.part} is empty, so its length is 0"
    return f"{_named(case.source)} gives {number(case.value)} for a segment that is empty"


def _all_masked(case: Case) -> str:
    story = "the mask hides every position of that row, so nothing is left to attend to"
    return f"{story}; it comes from {case.part}" if case.source.node.is_given else story


def _size(case: Case) -> str:
    if facts_of(case.source.op_type).passes != "size":
        return f"{_named(case.source)} is taken over a single element, which has no spread"
    return f"{_subject(case)} a tensor's size, {number(case.value)}{place_of(case.source)}"


def _variable(case: Case) -> str:
    name = words.variable(case.source)
    if case.trail.hops[1:]:
        holds = "" if case.is_unchanged else f", at {number(case.value)}"
        return f"{_subject(case)} {name}{holds}"
    if case.source.step.number == 0:
        return f"{name} was loaded or initialised that way, or an earlier fit left it so"
    return f"{name} took that value before this step"


def _growth(case: Case) -> str:
    count = sum(facts_of(dump.op_type).passes == "weighted" for dump in case.dumps)
    story = f"{count} products with weights magnify it in turn, from {_named(case.source)} on"
    return f"{story}, with no bounded activation between them" if _is_unbounded(case) else story


def _is_unbounded(case: Case) -> bool:
    """Whether no op on the trail, such as a tanh, keeps its values within limits."""
    return all(facts_of(dump.op_type).passes not in ("squash", "positive") for dump in case.dumps)


def _counter(case: Case) -> str:
    name = case.source.node.variable
    story = f'{_subject(case)} the step count "{name}"'
    if not case.is_unchanged:
        story += f", at {number(case.value)}"
    if case.value and case.trail.operands:
        return f"{story}, in a formula with the constant {number(case.trail.operands[0])}"
    return story


def _constant(case: Case) -> str:
    source, value = case.source, case.value
    where = place_of(source) or place_of(case.dumps[min(1, len(case.dumps) - 1)])
    if facts_of(source.op_type).flow == "move":
        return f"{_subject(case)} the padding that {_named(source)} adds"
    if case.trail.exact and value == 0:
        return f"the constant {number(case.trail.exact)}{where} is 0 in {source.dtype}"
    story = f"{_subject(case)} the constant {number(value)}{where}"
    if source.summary.size > 1:
        element = list(case.trail.hops[0].element)
        story = f"{_subject(case)} element {element} of a constant array{where}"
    elif case.is_unchanged:
        story = f"{_subject(case)} a constant of the program{where}"
    if source.dtype == "float16" and math.isinf(value):
        return f"{story}. In float16, so is any number beyond 65504, such as 1e9"
    if source.dtype == "float16" and value == 0:
        return f"{story}. In float16, so is any number below 3e-08"
    return story


def _adapted(case: Case) -> str:
    if math.isfinite(case.value):
        statistic = f"{number(case.value)} in the statistics from adapt()"
        return f"{_subject(case)} {statistic}{place_of(case.source)}"
    return "the data that it was adapted on had missing, infinite or far too large values"


def _guard(case: Case) -> str:
    guard = case.last("sum", "bound") or case.source
    story = f"the constant{place_of(guard)} that should keep the operand from 0"
    if case.source is guard:
        return f"{story}, {number(case.trail.exact or 0)}, is added to a larger one first, and lost"
    if case.source.dtype == "float16":
        return f"{story} is itself 0, as any number below 3e-08 is in float16"
    return f"{story} is itself 0"


def _underflow(case: Case) -> str:
    source, exact, operands = case.source, case.trail.exact, case.trail.operands
    story = f"{_named(source)} underflows"
    if source.op_type == "Softmax":
        if len(operands) == 2 and case.fault.checks is not None:  # Earlier releases saved others.
            story += f" for a logit {number(operands[1] - operands[0])} below the largest"
    elif operands:
        story += f" on {words.listed('', [number(operand) for operand in operands])}"
    true = f"its true value, {number(exact)}," if exact else "its true value is not 0, but it"
    # A kernel may lose a value on its way that the dtype could just hold as a result.
    is_borderline = abs(exact or 0) >= _SMALLEST.get(source.dtype, math.inf)
    size = "at the lower limit of" if is_borderline else "too small for"
    return f"{story}: {true} is {size} {source.dtype}"


def _saturation(case: Case) -> str:
    operands = case.trail.operands
    of_what = f" of {number(operands[0])}" if len(operands) == 1 else ""
    story = (
        f"the {op_of(case.source)}{of_what}{place_of(case.source)} is rounded to exactly "
        f"{number(case.value)} in {case.source.dtype}"
    )
    limits = (read for d in case.dumps[1:-1] if facts_of(d.op_type).clips for read in d.inputs)
    if any(read.node.bookkeeping and read.summary.max == case.value for read in limits):
        story += f". The clip lets that through, since its limit is {number(case.value)} there too"
    return story


def _cancellation(case: Case) -> str:
    operands = [number(operand) for operand in case.trail.operands]
    terms = f" ({words.listed('', operands)})" if operands else ""
    story = f"{_named(case.source)} cancels nearly equal values{terms}, and rounding in "
    story += f"{case.source.dtype} leaves {number(case.value)}"
    exact = case.trail.exact
    return story if exact is None else f"{story}; in float64 the operand is {number(exact)}"


def _rounding(case: Case) -> str:
    source, exact = case.source, number(case.trail.exact or 0)
    if source.op_type == "Cast":
        return (
            f"the cast to {source.dtype}{place_of(source)} rounds {exact} to {number(case.value)}"
        )
    return (
        f"rounding in {source.dtype} takes {_named(source)} just out of range, to "
        f"{case.operand:.9g}; in float64 it is {case.trail.exact or 0:.9g}"
    )


def _wraparound(case: Case) -> str:
    true = "" if case.trail.exact is None else f" from {number(case.trail.exact)}"
    return (
        f"{_named(case.source)} wraps around in {case.source.dtype},{true} to {number(case.value)}"
    )


def _unbounded(case: Case) -> str:
    if math.isinf(case.value) and case.trail.hops[1:]:
        return f"{_named(case.source)} gives {number(case.value)}, which this op cannot take"
    if not case.trail.hops[1:]:
        return "its operands are of ordinary size, but nothing bounds what it makes of them"
    lack = "nothing bounds it" if case.trail.unfit == "huge" else "nothing keeps it in range"
    value = "" if case.is_unchanged else f", {number(case.value)}"
    ends = (None, case.source.layer_path, case.failing.layer_path)
    if between := next((d for d in case.dumps[::-1] if d.layer_path not in ends), None):
        value += f', by way of layer "{between.layer_label}"'
    return f"{_subject(case)} the output of {_named(case.source)}{value}, and {lack}"


def _clamped(case: Case) -> str:
    source, operands = case.source, case.trail.operands
    if is_linear(source):
        return f"{_gets(case)}, which a test on the output of {_named(source)} decides"
    given = f" for {number(operands[0])}" if operands else ""
    return f"{_named(source)} gives exactly {number(case.value)}{given}, as it is designed to"


def _draw(case: Case) -> str:
    classes = case.source.step.owner.layers
    if "Dropout" in classes.get(case.source.layer_path or "", "") and case.operand == 0:
        layer = case.source.layer_label
        return f'the dropout of layer "{layer}" happened to drop all that went into it'
    return f"{_subject(case)} a random draw of {number(case.value)}{place_of(case.source)}"


def _lost(case: Case) -> str:
    if not case.trail.hops[1:]:
        return "not known: the trail ends at this op" if case.fault.trail else ""
    return (
        f"not known: {_gets(case)}, which could be followed back only as far as "
        f"{number(case.value)} in {_tensor(case)}"
    )


def _tensor(case: Case) -> str:
    source = case.source
    if source.node.is_given:
        return case.part
    is_variable = source.node.variable is not None and not source.input_indexes
    return words.variable(source) if is_variable else f"the output of {_named(source)}"


_ENDINGS: dict[Ending, Callable[[Case], str]] = {
    "batch": _batch,
    "unscaled": _unscaled,
    "equal": _equal,
    "zeros": lambda case: f"the values of {case.part} that go into it are all 0",
    "no_count": _no_count,
    "no_elements": _no_elements,
    "no_members": _no_members,
    "all_masked": _all_masked,
    "no_alignment": lambda case: "the label is too long for the time steps that the model gives it",
    "size": _size,
    "variable": _variable,
    "growth": _growth,
    "counter": _counter,
    "constant": _constant,
    "adapted": _adapted,
    "guard": _guard,
    "underflow": _underflow,
    "saturation": _saturation,
    "cancellation": _cancellation,
    "rounding": _rounding,
    "wraparound": _wraparound,
    "unbounded": _unbounded,
    "clamped": _clamped,
    "draw": _draw,
    "lost": _lost,
}
