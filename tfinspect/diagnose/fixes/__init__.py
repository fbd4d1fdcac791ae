"""The "Fix" line. It follows from the cause, and its constants work in the op's dtype.

The texts in this package write those constants as `{tiny}`, `{near_one}` and `{large}`.
"""

import math
from collections.abc import Callable

from tfinspect.diagnose import words
from tfinspect.diagnose.case import Case
from tfinspect.diagnose.fixes import data, model, precision
from tfinspect.record import Cause, Dump, Writer
from tfinspect.record.ops import facts_of

_CONSTANTS = {
    "float16": {"tiny": "1e-4", "near_one": "0.999", "large": "1e4"},
    "bfloat16": {"tiny": "1e-7", "near_one": "0.99", "large": "1e9"},
}
_USUAL = {"tiny": "1e-7", "near_one": "0.999999", "large": "1e9"}
_FIXES: dict[Cause, Callable[[Case], str]] = {
    "data": data.of_value,
    "empty": data.of_emptiness,
    "draw": data.of_draw,
    "weight": model.of_weight,
    "constant": model.of_constant,
    "range": model.of_range,
    "slope": model.of_slope,
    "precision": precision.of,
}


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


def dropped(case: Case, dropper: Dump) -> str:
    """For a value that `dropper` keeps out of the result, but not out of the gradient."""
    if case.failing.node.is_given:
        return data.mask_first(case)
    facts, op = facts_of(dropper.op_type), case.failing.node.forward_op or case.failing.op_type
    if facts.passes == "bound":
        return f"clip what goes into {op}, not only its result"
    if facts.indexing:
        return f"select the elements first, and apply {op} only to those"
    return (
        "make the operand safe before the op as well, with the same condition: "
        "where(keep, f(where(keep, x, 0.5)), other)"
    )


def _filled(text: str, case: Case) -> str:
    """Put in the dtype's constants. `format` would trip over braces in a layer's name."""
    dtypes = {dump.dtype for dump in case.dumps[-2:]}
    constants = next((_CONSTANTS[dtype] for dtype in _CONSTANTS if dtype in dtypes), _USUAL)
    for name, constant in constants.items():
        text = text.replace(f"{{{name}}}", constant)
    return text


def _what_to_look_at(case: Case) -> str:
    op = case.source.op_type
    if "Collective" in op:
        return "look at the runs of the other workers"
    if "PyFunc" in op:
        return "call that Python function on the op's inputs, which the inspector shows"
    if op == "MatrixDeterminant":
        return "look for dependent rows in the matrix. If it has none, use slogdet for its log"
    if op in ("Cholesky", "MatrixInverse", "MatrixSolve", "LogMatrixDeterminant"):
        return (
            "look for repeated or dependent rows in the matrix. If it is a covariance or a kernel "
            "matrix, add a small multiple of the identity to it"
        )
    if case.source.node.is_given or case.source.phase == "weights":
        return "look at the values that the step started from"
    return f"look at the inputs of {words.op_of(case.source)}{words.place_of(case.source)}"
