"""Advice for each cause, with the change that following it would make to the step.

The advice names only what the user can change. It becomes a Fix line once that change has cured
the step on the bench.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tfinspect.causes import suspects
from tfinspect.causes.suspects import Attempt, before, constants_of, replacing
from tfinspect.diagnose import roles, words
from tfinspect.diagnose.case import Case, is_linear
from tfinspect.diagnose.causes import stable_form
from tfinspect.diagnose.words import number
from tfinspect.experiment.changes import Rewrite, Tensor, Wider
from tfinspect.record import Array, Birth, Cause, Dump, IndexFault
from tfinspect.record.ops import facts_of

Attempts = Iterator[Attempt]


def _softmax(x: Array) -> Array:
    shifted = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(shifted / shifted.sum(axis=-1, keepdims=True))


_ACTIVATIONS: dict[str, Rewrite] = {
    "softplus": lambda x: np.logaddexp(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": _softmax,
    "tanh": np.tanh,
}


def remedies(case: Case) -> Attempts:
    """For a case whose cause has been borne out, the best advice first."""
    assert case.suspect is not None
    if case.is_index and case.suspect != "precision":
        return _for_index(case)
    return _for_late_mask(case) if case.dropper else _BY_CAUSE[case.suspect](case)


def _for_data(case: Case) -> Attempts:
    ending, fault = case.trail.ending, case.fault
    if isinstance(fault, Birth) and fault.source == "input":
        yield Attempt(_for_non_finite_data(case, fault))
    elif ending == "no_alignment":
        yield Attempt("drop the samples whose labels are too long")
    elif ending == "unscaled":
        yield from _scaling(case)
    elif case.trail.unfit == "huge":
        yield Attempt("correct or drop that value, such as padding or a marker")
        yield from _prefixed("if such values are real, ", _scaling(case))
    elif _fails_in_most_rows(case):
        yield from _prefixed("most rows have such values, so allow for them: ", _allowances(case))
    else:
        is_row = ending in ("equal", "zeros")
        yield Attempt("drop such samples" if is_row else "correct or drop that value in the data")
        yield from _prefixed("if such values are valid, ", _allowances(case))


def _prefixed(opening: str, attempts: Attempts) -> Attempts:
    return (attempt._replace(words=opening + attempt.words) for attempt in attempts)


def _for_non_finite_data(case: Case, birth: Birth) -> str:
    evidence, source = birth.evidence, case.source
    if evidence and evidence.part == "class_weight":
        return "give every class a finite weight; one computed from a count of 0 is not"
    if len(birth.rows or ()) > 3 and source.shape[:1] == (len(birth.rows or ()),):
        return (
            "make those values finite where they are computed. Every row of the batch has one, as "
            "after scaling by a spread or a maximum of 0"
        )
    if not birth.nan:
        return "replace or clip the infinities; a value too large for the dtype becomes one"
    weights = roles.parts_with(source.step, "sample_weight")
    if any(part.summary.zero and part is not source for part in weights):
        return (
            "drop the missing values, or replace them by a number also where the sample's weight "
            "is 0, since 0 times NaN is NaN"
        )
    return "drop or impute the missing values before the model sees them"


def _scaling(case: Case) -> Attempts:
    advice = "scale that input to values near 1 before the model sees it"
    if roles.role_of(case.source) == "target":
        advice = "scale the targets to values near 1"
    yield Attempt(advice, [Tensor(case.source, suspects.scaled_down)])


def _fails_in_most_rows(case: Case) -> bool:
    rows, shape = case.fault.rows or (), case.source.shape
    return len(rows) > 2 and bool(shape) and shape[0] >= len(rows) > shape[0] / 2


def _allowances(case: Case) -> Attempts:
    """How to take a valid value. A floor would make all the negative ones of a feature alike."""
    op = case.failing
    is_feature = case.is_unchanged and op.phase in ("input", "forward") and op.node.site
    if is_feature and facts_of(op.op_type).is_log and case.operand < 0:
        one = 1 if op.op_type == "Log" else 0
        size = before(op, lambda x: one + np.abs(x))
        yield Attempt("take a log that keeps the sign, as in sign(x) * log1p(abs(x))", size)
    yield from _guards(case)


def _guards(case: Case) -> Attempts:
    """Ways to make the failing op take the value, if it is on a line of the user's."""
    op, constants = suspects.forward_op(case), constants_of(case)
    if op is None or op.node.site is None or (operand := suspects.operand_of(op)) is None:
        return
    accepts, tiny = facts_of(op.op_type).accepts, float(constants.tiny)
    # A guard after a root would leave the root's infinite slope in the gradient.
    root = next((d for d in (op, *case.dumps[::-1]) if d.op_type in ("Sqrt", "Rsqrt")), None)
    if root and root.node.site and case.operand == 0 and _is_never_negative(root.inputs[0]):
        advice = f"add a small constant under the root, as in sqrt(x + {constants.tiny})"
        yield Attempt(advice, before(root, lambda x: x + tiny))
    if accepts is not None and math.isfinite(accepts.low):
        advice = f"bound the operand with {accepts.guard.format(**constants._asdict())}"
        yield Attempt(advice, before(op, suspects.inside(accepts, constants)))
    elif accepts is not None:  # Dividing by a huge number gives the same 0, and no gradient.
        huge = replacing(lambda x: x == 0, 6e4 if operand.dtype == "float16" else 1e18)
        yield Attempt("divide with keras.ops.divide_no_nan", before(op, huge))


def _is_never_negative(dump: Dump) -> bool:
    """Whether the ops that made it cannot give less than 0, not even by rounding."""
    facts, inputs = facts_of(dump.op_type), dump.inputs
    if dump.node.bookkeeping and not inputs:
        return (dump.summary.min or 0) >= 0
    if facts.never_negative:
        return True
    if dump.op_type == "Pow":
        return inputs[1].summary.min == inputs[1].summary.max == 2
    if facts.passes == "positive" or (facts.passes == "product" and inputs[1:] == inputs[:1]):
        return True
    if dump.op_type != "Neg" and (
        facts.passes in ("sum", "copy", "product", "quotient") or facts.flow == "move"
    ):
        floats = [read for read in inputs if "float" in read.dtype]
        return bool(floats) and all(map(_is_never_negative, floats))
    return False


def _for_index(case: Case) -> Attempts:
    fault, failing = case.fault, case.failing
    indexing = facts_of(failing.op_type).indexing
    assert indexing is not None
    of_segments = isinstance(fault, IndexFault) and fault.of_segments
    noun, indices = words.index_noun(failing, of_segments), case.dumps[-2:][0]
    bound = fault.bound if isinstance(fault, IndexFault) else failing.inputs[0].shape[-1]
    plural = "indices" if noun == "index" else f"{noun}s"
    low, high = int(indices.summary.min or 0), int(indices.summary.max or 0)
    if low >= 1 and high == bound:
        shifted = Tensor(indices, lambda x: x - 1)
        yield Attempt(f"subtract 1: the {plural} run to {high}, but count from 0", [shifted])
    if noun == "label" and (case.operand < 0 or (case.operand == 255 and bound < 255)):
        marker = number(case.operand)
        yield Attempt(f"if {marker} marks a missing label, give the loss ignore_class={marker}")
    advice = (
        f"map the {plural} into 0 to {bound - 1} first; in this batch they run from {low} to {high}"
    )
    yield Attempt(advice, [Tensor(indices, lambda x: np.clip(x, 0, bound - 1))])


def _for_emptiness(case: Case) -> Attempts:
    ending, source, failing = case.trail.ending, case.source, case.failing
    if ending == "all_masked":
        if case.proof("sample"):
            yield Attempt("drop the empty sequences")
        large = constants_of(case).large
        hidden = next((dump for dump in case.dumps if dump.summary.neginf), failing)
        finite = Tensor(hidden, replacing(np.isneginf, -float(large)))
        yield Attempt(f"mask with -{large} in place of -inf", [finite])
    elif ending == "no_elements" and source.node.is_given:
        is_batch = all(not part.summary.size for part in roles.parts_with(source.step, "input"))
        batches = "keep empty batches away from the model: filter the rows before batching them"
        yield Attempt(batches if is_batch else f"see that {case.part} is never empty")
    elif ending == "no_elements":
        advice = "give an empty selection a result of its own, such as 0"
        if failing.op_type == "Mean":
            advice = "allow for an empty selection: divide its sum by maximum(count, 1)"
        yield Attempt(advice, suspects.empty_results(case))
    elif ending == "no_members" and case.value and not source.node.is_given:
        yield Attempt(
            "replace the result for empty segments by 0, with where(count > 0, result, 0.0)"
        )
    else:
        if ending != "size" and failing.node.site and case.operand == 0:
            is_divisor = facts_of(failing.op_type).passes == "quotient"
            how = (
                "divide by at least 1, as in total / maximum(count, 1)"
                if is_divisor
                else "use maximum(count, 1)"
            )
            op = suspects.forward_op(case) or failing
            least = before(op, replacing(lambda x: x == 0, 1))
            yield Attempt(f"allow for a count of 0: {how}", least)
        yield from _guards(case)
        if case.proof("sample"):
            yield Attempt("drop the samples that have nothing to count, or give each an element")


def _for_draw(case: Case) -> Attempts:
    yield from _prefixed("allow for that rare draw: ", _guards(case))


def _for_weight(case: Case) -> Attempts:
    source, name = case.source, f'"{case.source.node.variable}"'
    if case.trail.ending == "adapted":
        yield Attempt("clean the data that the layer is adapted on, and call adapt() again")
    elif case.trail.ending == "growth":
        yield from _bounded_activation(case)
        yield Attempt("start those weights smaller, as the default initializers do")
    elif not math.isfinite(case.value) and words.is_optimizer_state(source):
        yield Attempt("compile the model with a new optimizer; loading weights keeps the old one")
    elif not math.isfinite(case.value):
        yield Attempt(f"give {name} finite values, by its initializer or from earlier weights")
    elif case.trail.unfit == "huge":
        yield Attempt(f"start {name} at a smaller value", [Tensor(source, suspects.scaled_down)])
    else:
        if case.value == 0 and source.summary.size > 1:
            start = Tensor(source, replacing(lambda x: x == 0, 0.05))
            yield Attempt(f"give {name} an initializer that is not 0", [start])
        elif case.value <= 0 and math.isinf(case.accepts.high) and case.accepts.low <= 0:
            positive = Tensor(source, _ACTIVATIONS["softplus"])
            yield Attempt(f"keep {name} positive: use softplus of it", [positive])
        yield from _guards(case)


def _bounded_activation(case: Case) -> Attempts:
    """For values that grow from one time step to the next."""
    if relus := suspects.unbounded_in_loop(case):
        is_tried = (proof := case.proof("cause")) and proof.change == suspects.BOUNDED_IN_LOOP
        advice = f'give {_name(relus[0])} a bounded activation, as in activation="tanh"'
        yield Attempt(advice, [] if is_tried else [Tensor(relu, np.tanh) for relu in relus])


def _for_callback(case: Case) -> Attempts:
    assert case.writer is not None
    who = case.writer.callback or "that code"
    if not math.isfinite(case.value):
        yield Attempt(f"make {who} write finite values, and then train from good weights")
    else:
        floor = Tensor(case.source, lambda x: np.maximum(x, 0.01))
        yield Attempt(f"make {who} keep the value at 0.01 or more", [floor])


def _for_constant(case: Case) -> Attempts:
    ending, source, failing = case.trail.ending, case.source, case.failing
    constants, is_optimizers = constants_of(case), failing.phase == "update" and not failing.line
    tiny = suspects.alike(case, lambda x: np.maximum(x, float(constants.tiny)))
    if ending == "counter" and case.value == 0:
        yield Attempt("count the steps from 1 in this formula, as in step + 1")
    elif ending == "counter" and case.trail.operands:
        last = case.trail.operands[0]
        held = Tensor(source, lambda x: np.minimum(x, last - 1))
        yield Attempt(
            f"make the schedule cover all the steps, or hold the step count below {number(last)}",
            [held],
        )
    elif ending == "guard" and case.trail.exact and source.op_type != "Cast":
        yield from _guards(case)
    elif ending == "guard" or (case.trail.exact and case.value == 0):
        what = "give the optimizer an epsilon of" if is_optimizers else "make that constant"
        yield Attempt(f"{what} {constants.tiny} or more", tiny)
    elif math.isnan(case.value):
        yield Attempt("make that constant finite, where it is computed")
    elif abs(case.value) >= 1e4:
        fits = " that fits float16" if failing.dtype == "float16" else ""
        may_be_meant = case.trail.unfit == "infinite" and failing.layer and not fits
        unless = " or, if the infinity is intended, ignore this layer" if may_be_meant else ""
        for size in dict.fromkeys((constants.large, "1e4")):
            large = f"-{size}" if case.value < 0 else size
            fitting = replacing(lambda x: np.abs(x) >= abs(case.value), float(large))
            advice = f"use a finite number{fits}, such as {large}{unless}"
            yield Attempt(advice, suspects.alike(case, fitting))
    elif facts_of(source.op_type).flow == "move":
        yield from _guards(case)
    else:
        where = "the argument of the optimizer or its schedule that is" if is_optimizers else "that"
        purpose = f"so that {words.op_of(failing)} gets a value in its range"
        yield Attempt(f"change {where} {number(case.value)}, {purpose}")


def _for_range(case: Case) -> Attempts:
    source = case.source
    if case.trail.unfit == "huge":
        yield from _bounded_activation(case)
        bounded = Tensor(source, np.tanh)
        yield Attempt(
            f"bound the output of {_name(source)}, with a tanh or a normalization", [bounded]
        )
    elif case.trail.unfit == "infinite":
        large = constants_of(case).large
        finite = Tensor(source, lambda x: np.clip(x, -float(large), float(large)))
        yield Attempt(
            f"clip the output of {_name(source)} to between -{large} and {large}", [finite]
        )
    else:
        is_activation = facts_of(source.op_type).passes in ("bound", "squash") and not source.line
        if source.layer and (is_linear(source) or is_activation or case.last("bound") is source):
            yield from _activations(case)
        yield from _guards(case)


def _activations(case: Case) -> Attempts:
    """One whose whole range the failing op takes, for the layer at the source."""
    source, accepts = case.source, case.accepts
    if math.isfinite(accepts.high):  # A sum or a norm of bounded values is not bounded alike.
        kind, activation = "a bounded", "tanh" if case.is_unchanged else None
    elif (squash := _activation_for_labels(case)) or case.value > 0:
        kind, activation = "a bounded", squash or "sigmoid"
    else:
        kind, activation = "a positive", "softplus"
    if activation is None or accepts.low > 0:
        return
    # A later layer that shifts the values, such as a normalization, would undo the activation.
    sums = (d for d in case.dumps[-2:0:-1] if facts_of(d.op_type).passes in ("sum", "difference"))
    others = (None, source.layer_path, case.failing.layer_path)
    if shift := next((dump for dump in sums if dump.layer_path not in others), None):
        advice = f"put {kind} activation, such as {activation}, after {_name(shift)}"
    else:
        advice = f'give {_name(source)} {kind} activation, such as activation="{activation}"'
    yield Attempt(advice, [Tensor(shift or source, _ACTIVATIONS[activation])])


def _activation_for_labels(case: Case) -> str | None:
    """Where the loss compares the source with labels of 0 and 1, it stands for probabilities."""
    targets, shape = roles.parts_with(case.source.step, "target"), case.source.shape
    if not targets or case.failing.phase != "loss" or targets[0].summary.max != 1:
        return None
    labels = targets[0].summary
    ones = labels.size - labels.zero
    is_binary = math.isclose((labels.mean or 0) * labels.size, ones, rel_tol=1e-4)
    if not is_binary or not shape or labels.size != case.source.summary.size:
        return None
    return "softmax" if shape[-1] > 1 and ones * shape[-1] == labels.size else "sigmoid"


def _name(dump: Dump) -> str:
    return f'layer "{dump.layer_label}"' if dump.layer else words.op_of(dump)


def _for_slope(case: Case) -> Attempts:
    yield from _guards(case)
    op = suspects.forward_op(case)
    if op and op.node.site and op.inputs and facts_of(op.op_type).accepts is None:
        advice = f"add a small constant such as 0.01 to what goes into {words.op_of(op)}"
        yield Attempt(advice, before(op, lambda x: x + 0.01))


def _for_late_mask(case: Case) -> Attempts:
    assert case.dropper is not None
    facts, op = facts_of(case.dropper.op_type), case.failing.node.forward_op or case.failing.op_type
    if case.failing.node.is_given:
        name = "y" if roles.role_of(case.source) == "target" else "x"
        what, test = (
            ("missing values", "isnan") if math.isnan(case.value) else ("infinities", "isinf")
        )
        yield Attempt(
            f"replace the {what} before any arithmetic, as in where({test}({name}), 0.0, {name}), "
            "and mask the result as you do now"
        )
    elif facts.passes == "bound":
        yield Attempt(f"clip what goes into {op}, not only its result")
    elif facts.indexing:
        yield Attempt(f"select the elements first, and apply {op} only to those")
    else:
        yield Attempt(
            "make the operand safe before the op as well, with the same condition: "
            "where(keep, f(where(keep, x, 0.5)), other)"
        )


def _for_precision(case: Case) -> Attempts:
    """Never an epsilon, which would leave the sample without a gradient."""
    proof, ending, failing = case.proof("cause"), case.trail.ending, case.failing
    is_at_the_edge = abs(case.trail.exact or 0) < 1e-6
    is_log = "log" in failing.op_type.lower()
    if ending in ("rounding", "cancellation") and case.operand and is_at_the_edge and not is_log:
        yield from _prefixed("take off the rounding error: ", _guards(case))
    elif ending == "rounding":
        yield from _guards(case)
    if proof is None or not proof.change.startswith("in "):  # No wider dtype cured the step.
        return
    if ending == "wraparound":
        yield Attempt(
            f"cast to int64 before {words.op_of(case.source)}{words.place_of(case.source)}"
        )
        return
    if case.is_index:
        yield Attempt(
            'give the ids an input of their own with dtype="int32", and keep them integers'
        )
        return
    if failing.op_type == "Cast" and case.source.node.is_given:
        yield from _scaling(case)
    if stable := stable_form(case):  # It gives what the wider dtype gave.
        yield Attempt(stable)
    if proof.change == "in float32":
        yield from _layers_in_float32(case)
    if not stable:
        yield Attempt(f"compute this {proof.change}")


def _layers_in_float32(case: Case) -> Attempts:
    """The layer in which the value was lost, and then also those that would cast it back."""
    narrow = case.failing if case.trail.unfit == "huge" else case.source
    if narrow.layer_path is None:
        return
    later = roles.downstream(narrow, lambda dump: dump.phase == "forward")
    layers = {dump.layer_path: dump.layer_label for dump in (narrow, *later) if dump.layer_path}
    for count in range(1, min(len(layers), 2) + 1):
        paths, labels = list(layers)[:count], [f'"{label}"' for label in layers.values()][:count]
        ops = {dump.node_name for dump in case.trace.dumps if dump.layer_path in paths}
        advice = f'run {words.listed("layer", labels)} in float32, with dtype="float32"'
        yield Attempt(advice, [Wider("float32", ops)])


_BY_CAUSE: dict[Cause, Callable[[Case], Attempts]] = {
    "data": _for_data,
    "empty": _for_emptiness,
    "draw": _for_draw,
    "weight": _for_weight,
    "callback": _for_callback,
    "constant": _for_constant,
    "range": _for_range,
    "slope": _for_slope,
    "precision": _for_precision,
}
