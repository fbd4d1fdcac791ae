"""The "Fix" line. It follows from the cause, and its constants work in the op's dtype."""

import math
from collections.abc import Callable

from tfinspect.diagnose import why, words
from tfinspect.diagnose.why import Case
from tfinspect.record import Birth, Cause, Dump, IndexFault, Writer
from tfinspect.record.ops import Accepts, facts_of

_CONSTANTS = {
    "float16": {"tiny": "1e-4", "near_one": "0.999", "large": "1e4"},
    "bfloat16": {"tiny": "1e-7", "near_one": "0.99", "large": "1e9"},
}
_USUAL = {"tiny": "1e-7", "near_one": "0.999999", "large": "1e9"}
_NO_EPSILON = "An epsilon would hide this, and leave the sample without a gradient"


def of(case: Case) -> str:
    if case.trail.cause is None:
        return _what_to_look_at(case)
    return _filled(_FIXES[case.trail.cause](case), case)


def written(writer: Writer, case: Case | None = None) -> str:
    who = writer.callback or "that code"
    if case is None or not math.isfinite(case.value):
        return f"correct how {who} computes what it writes, and then train from good weights"
    least = ", such as at 0.01 or more" if case.trail.unfit in ("zero", "tiny") else ""
    return f"make {who} keep the value in range{least}"


def dropped(case: Case) -> str:
    if case.failing.node.is_given:
        return _MASK_FIRST
    return (
        "make the operand safe before the op as well, with the same condition: "
        "where(keep, f(where(keep, x, 0.5)), other)"
    )


_MASK_FIRST = (
    "replace the missing values before any arithmetic, as in where(isnan(y), 0.0, y), "
    "and mask the result as you do now"
)


def _filled(text: str, case: Case) -> str:
    """Layers' names may hold braces, so this is no `format`."""
    dtypes = {dump.dtype for dump in case.dumps[-2:]}
    constants = next((_CONSTANTS[dtype] for dtype in _CONSTANTS if dtype in dtypes), _USUAL)
    for name, constant in constants.items():
        text = text.replace(f"{{{name}}}", constant)
    return text


def _accepts(case: Case) -> Accepts:
    return facts_of(case.failing.op_type).accepts or Accepts()


def _guard(case: Case) -> str:
    """How to make the failing op take the value."""
    guard = _accepts(case).guard
    if case.operand == 0 and any(dump.op_type == "Sqrt" for dump in case.dumps[:-1]):
        # A guard after the root would leave its infinite slope in the gradient.
        return "add a small constant under the root, as in sqrt(x + {tiny})"
    if "divide" in guard:
        return f"divide with {guard}"
    return f"bound the operand with {guard}" if guard else "clip the operand"


def _is_index(case: Case) -> bool:
    return facts_of(case.failing.op_type).indexing is not None and case.trail.unfit in (
        "low",
        "high",
    )


def _layer(dump: Dump) -> str:
    return f'layer "{dump.layer}"' if dump.layer else "that op"


def _what_to_look_at(case: Case) -> str:
    op = case.source.op_type
    if "Collective" in op:
        return "look at the runs of the other workers"
    if "PyFunc" in op:
        return "call that Python function on the op's inputs, which the inspector shows"
    if op in ("Cholesky", "MatrixInverse", "MatrixSolve", "LogMatrixDeterminant"):
        return "look for repeated or dependent rows in the matrix, and at the size of its diagonal"
    if case.source.node.is_given or case.source.phase == "weights":
        return "look at the values that the step started from"
    return f"look at the inputs of {words.op_of(case.source)}{words.place_of(case.source)}"


def _data(case: Case) -> str:
    fault, unfit = case.fault, case.trail.unfit
    if case.failing.op_type.startswith("CTCLoss"):
        return "give the model more time steps, or drop the samples whose labels are too long"
    if _is_index(case):
        return _index(case)
    if isinstance(fault, Birth) and fault.source == "input":
        if case.part == "class_weight" or (
            fault.evidence and fault.evidence.part == "class_weight"
        ):
            return "give every class a finite weight; one computed from a count of 0 is not"
        if not fault.nan:
            return "replace or clip the infinities; a value too large for the dtype becomes one"
        if _is_tested_for_nan(case.source):
            return _MASK_FIRST
        return "drop or impute the missing values before the model sees them"
    if unfit == "huge":
        scale = "standardise the targets" if case.source.node_name[0] == "y" else "scale that input"
        return (
            "correct or drop that value, or use 0 if it is padding or a marker. "
            f"If such values are real, {scale}"
        )
    if case.trail.ending in ("equal", "zeros"):
        return f"drop such samples or, if they are valid, {_guard(case)}"
    return f"correct or drop that value in the data or, if it is valid, {_guard(case)}"


def _is_tested_for_nan(part: Dump) -> bool:
    """A program that tests for NaN knows of its missing values."""
    passed = [part]
    for dump in passed:
        for reader in dump.consumers:
            if reader.op_type in ("IsNan", "IsFinite"):
                return True
            if facts_of(reader.op_type).flow == "move" or facts_of(reader.op_type).passes == "copy":
                passed.append(reader)
    return False


def _index(case: Case) -> str:
    of_segments = isinstance(case.fault, IndexFault) and case.fault.of_segments
    noun = words.index_noun(case.failing, of_segments)
    if case.operand < 0:
        return f"replace negative values, such as a marker for a missing {noun}, first"
    size = {"segment id": "num_segments", "label": "the output layer"}.get(noun, "the table")
    least = words.number(case.operand + 1)
    return f"number them from 0 and map strays into range, or make {size} at least {least} in size"


def _empty(case: Case) -> str:
    ending = case.trail.ending
    if ending == "all_masked":
        return "drop the empty sequences, or mask with -{large} in place of -inf"
    if case.source.node.is_given and not case.source.summary.size:
        return "keep empty batches away from the model: filter the rows before batching them"
    if ending == "no_members" and case.value and not case.source.node.is_given:
        return "replace the result for empty segments by 0, with where(count > 0, result, 0.0)"
    if ending == "no_elements":
        if case.failing.op_type == "Mean":
            return "allow for an empty selection: divide its sum by maximum(count, 1)"
        return "give an empty selection a result of its own, such as 0"
    batch_sizes = {d.shape[:1] for d in case.trace.dumps if d.phase == "input"}
    if ending == "size" and (1,) in batch_sizes:
        return "keep a batch of one row away from it, as drop_remainder=True does for the last one"
    if ending != "size" and _accepts(case).guard.endswith("divide_no_nan"):
        return "allow for a count of 0: divide by at least 1, as in total / maximum(count, 1)"
    return f"leave out the empty case, or {_guard(case)}"


def _weight(case: Case) -> str:
    source, ending = case.source, case.trail.ending
    if ending == "adapted":
        return "clean the data that the layer is adapted on, and call adapt() again"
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
    if math.isfinite(_accepts(case).high) or _is_index(case):
        return f"keep {name} in range with a constraint"
    if case.value == 0 and source.summary.size > 1:
        return f"give {name} an initializer that is not 0, or {_guard(case)}"
    if case.value > 0:
        return f"keep {name} in range with a constraint, or {_guard(case)}"
    writes = (d for d in case.trace.dumps if d.phase == "update" and d.node.variable)
    if not any(write.node.variable == source.node.variable for write in writes):
        return f"initialise or load {name} with a positive value, or use softplus of it"
    return f"keep {name} positive: use softplus of it, or a constraint with a floor of {{tiny}}"


def _constant(case: Case) -> str:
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
    if _is_index(case):
        return _index(case)
    if math.isnan(case.value):
        return "find where that constant is computed, and make it finite"
    if case.trail.unfit in ("huge", "infinite") and abs(case.value) >= 1e4:
        large = "-{large}" if case.value < 0 else "{large}"
        if failing.dtype == "float16":
            return f"use a finite number that fits float16, such as {large}"
        if case.trail.unfit == "infinite":
            return f"use a finite number such as {large} or, if it is intended, ignore this layer"
        return "use a smaller number there"
    if case.trail.exact and case.value == 0:
        return "make that constant {tiny} or more"
    return "give that number a value that the op can take"


def _precision(case: Case) -> str:
    source, failing, ending = case.source, case.failing, case.trail.ending
    is_log = "log" in (failing.node.forward_op or failing.op_type).lower()
    if ending == "wraparound":
        return "cast to a wider dtype, such as int32 or float32, before that op"
    if _is_index(case):
        return 'give the ids an input of their own with dtype="int32", and keep them integers'
    if case.trail.unfit == "huge":
        return _overflow(failing)
    if ending in ("rounding", "cancellation"):
        is_at_the_edge = abs(case.trail.exact or 0) < abs(case.operand) / 1e6
        if math.isfinite(_accepts(case).high) or (is_at_the_edge and failing.op_type == "Sqrt"):
            return f"take off the rounding error with {_accepts(case).guard}"
        return (
            "subtract before you square or sum, as in mean(square(x - mean(x))), "
            "or compute this in a wider dtype"
        )
    if source.op_type == "Sigmoid" and is_log:
        stable = "log_sigmoid(-z)" if ending == "saturation" else "log_sigmoid(z)"
        return f"work from the logits z, with {stable} or from_logits=True. {_NO_EPSILON}"
    if source.op_type == "Softmax" and is_log:
        stable = "logsumexp of the other logits" if ending == "saturation" else "log_softmax"
        return f"work from the logits, with {stable} or from_logits=True. {_NO_EPSILON}"
    if ending == "saturation":
        if source.op_type == "Exp":
            return "use expm1(x) in place of exp(x) - 1"
        return f"rewrite the formula in terms of what goes into the {source.op_type}"
    if source.op_type == "Cast" or (source.dtype == "float16" and source.op_type != "Exp"):
        return _in_float32(source)
    if is_log:
        summed = case.last("sum") is not None
        how = "with logsumexp" if summed else "by adding up logs in place of multiplying"
        return f"stay in log space {how}. {_NO_EPSILON}"
    if source.op_type == "Exp" and case.last("sum"):
        return f"use softmax on the exponents, or subtract their maximum first. {_NO_EPSILON}"
    return f"stay in log space, and subtract logs in place of dividing. {_NO_EPSILON}"


def _overflow(failing: Dump) -> str:
    stable = "use the stable form of the formula: logsumexp, softmax, softplus or sigmoid"
    if failing.op_type == "Exp":
        return f"{stable}; or {_in_float32(failing)}" if failing.dtype == "float16" else stable
    if failing.op_type in ("Prod", "Cumprod"):
        return "add up logs in place of multiplying"
    return _in_float32(failing)


def _in_float32(dump: Dump) -> str:
    if dump.layer and dump.phase == "forward":
        return f'run layer "{dump.layer}" in float32, with dtype="float32"'
    return "cast to float32 before this op"


def _range(case: Case) -> str:
    source, unfit, accepts = case.source, case.trail.unfit, _accepts(case)
    is_linear = why.is_linear(source)
    if _is_index(case):
        return _index(case)
    if unfit == "infinite":
        return "keep the infinities away from this op, or use a finite number such as -{large}"
    if unfit == "huge":
        return f"bound the output of {_layer(source)}, with a tanh, a clip or a normalization"
    if is_linear and case.trail.ending == "unbounded" and case.value < 0 and accepts.high > 1:
        return f'give {_layer(source)} a positive activation, such as activation="softplus"'
    if is_linear and math.isfinite(accepts.high):
        return f'give {_layer(source)} a bounded activation, such as activation="tanh"'
    if is_linear and case.trail.ending == "unbounded":
        return f'give {_layer(source)} a bounded activation, such as activation="sigmoid"'
    if source.op_type in ("Relu", "LeakyRelu", "Elu", "Selu", "Tanh") and accepts.high > 1:
        return f"give {_layer(source)} an activation that stays above 0, such as softplus"
    return f"apply this op before that one, or {_guard(case)}" if unfit == "low" else _guard(case)


def _slope(case: Case) -> str:
    gradient = facts_of(case.failing.node.forward_op or "").gradient
    return gradient[1] if gradient else f"in the function that gives the gradient, {_guard(case)}"


def _draw(case: Case) -> str:
    return _index(case) if _is_index(case) else f"allow for that rare draw: {_guard(case)}"


_FIXES: dict[Cause, Callable[[Case], str]] = {
    "data": _data,
    "empty": _empty,
    "weight": _weight,
    "constant": _constant,
    "precision": _precision,
    "range": _range,
    "slope": _slope,
    "draw": _draw,
}
