"""Fixes for what a step was given: a value in the batch, an empty case, or a random draw."""

import math

from tfinspect.diagnose.case import Case
from tfinspect.diagnose.fixes.guards import guard, index
from tfinspect.record import Birth, Dump
from tfinspect.record.ops import facts_of


def of_value(case: Case) -> str:
    if case.failing.op_type.startswith("CTCLoss"):
        return "give the model more time steps, or drop the samples whose labels are too long"
    if case.is_index:
        return index(case)
    if isinstance(case.fault, Birth) and case.fault.source == "input":
        return _non_finite(case, case.fault)
    if case.trail.ending == "unscaled":
        return scaling(case)
    if case.trail.unfit == "huge":
        return (
            "correct or drop that value, or use 0 if it is padding or a marker. "
            f"If such values are real, {scaling(case)}"
        )
    if _fails_in_most_rows(case):
        return f"most rows have such values, so allow for them: {_allowance(case)}"
    if case.trail.ending in ("equal", "zeros"):
        return f"drop such samples or, if they are valid, {guard(case)}"
    return f"correct or drop that value in the data or, if it is valid, {_allowance(case)}"


def scaling(case: Case) -> str:
    """How to bring the source, a part of the batch, to an ordinary size."""
    if case.source.node_name.startswith("y"):
        return "standardise the targets"
    return "scale that input to values near 1 before the model sees it"


def mask_first(case: Case) -> str:
    name = "y" if case.source.node_name.startswith("y") else "x"
    what, test = ("missing values", "isnan") if math.isnan(case.value) else ("infinities", "isinf")
    return (
        f"replace the {what} before any arithmetic, as in where({test}({name}), 0.0, {name}), "
        "and mask the result as you do now"
    )


def _non_finite(case: Case, birth: Birth) -> str:
    if birth.evidence and birth.evidence.part == "class_weight":
        return "give every class a finite weight; one computed from a count of 0 is not"
    if not birth.nan:
        return "replace or clip the infinities; a value too large for the dtype becomes one"
    if _is_tested_for_nan(case.source):
        return mask_first(case)
    weights = case.batch_part("sample_weight")
    if weights and weights.summary.zero and weights is not case.source:
        return (
            "drop the missing values, or replace them by a number also where the sample's weight "
            "is 0, since 0 times NaN is NaN"
        )
    return "drop or impute the missing values before the model sees them"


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


def _fails_in_most_rows(case: Case) -> bool:
    rows, shape = case.fault.rows or (), case.source.shape
    return len(rows) > 2 and bool(shape) and shape[0] >= len(rows) > shape[0] / 2


def _allowance(case: Case) -> str:
    """How to take a valid value. A floor would make all the negative ones of a feature alike."""
    failing = case.failing
    is_feature = case.is_unchanged and failing.phase in ("input", "forward")
    if is_feature and failing.op_type in ("Log", "Log1p") and case.operand < 0:
        return "take a log that keeps the sign, as in sign(x) * log1p(abs(x))"
    if is_feature and failing.op_type == "Log":
        return f"use log1p(x), or {guard(case)}"
    return guard(case)


def of_emptiness(case: Case) -> str:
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
    if case.failing.line is None and case.failing.layer and case.failing.phase == "forward":
        return (  # The op is inside a library's layer, where the user can add no guard.
            f'drop the samples that leave layer "{case.failing.layer_label}" nothing to work on, '
            "or give each at least one element"
        )
    if ending != "size" and case.accepts.guard.endswith("divide_no_nan"):
        return "allow for a count of 0: divide by at least 1, as in total / maximum(count, 1)"
    if ending == "no_count":
        return "allow for a count of 0: use maximum(count, 1) in its place"
    return f"leave out the empty case, or {guard(case)}"


def of_draw(case: Case) -> str:
    return index(case) if case.is_index else f"allow for that rare draw: {guard(case)}"
