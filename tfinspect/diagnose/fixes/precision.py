"""Fixes for what a dtype cannot hold: a stable formula or a wider dtype, never an epsilon."""

import math

from tfinspect.diagnose.case import Case
from tfinspect.diagnose.fixes import data
from tfinspect.record import Dump

_UNSATURATED = {
    "Exp": "use expm1(x) in place of exp(x) - 1",
    "Elu": "use softplus(x) in place of elu(x) + 1, and work with its log where it gets small",
    "Erf": "use erfc(x) in place of 1 - erf(x)",
    "Tanh": (
        "work from what goes into the tanh: 1 - tanh(x) is 2 * sigmoid(-2 * x), and 1 + tanh(x) "
        "is 2 * sigmoid(2 * x), so their logs follow from log_sigmoid"
    ),
}
"""By the op whose result is rounded to its limit."""


def of(case: Case) -> str:
    ending = case.trail.ending
    if ending == "wraparound":
        return "cast to a wider dtype, such as int32 or float32, before that op"
    if case.is_index:
        return 'give the ids an input of their own with dtype="int32", and keep them integers'
    if case.trail.unfit == "huge":
        return _overflow(case)
    if ending in ("rounding", "cancellation"):
        return _rounding(case)
    return _underflow(case)


def _overflow(case: Case) -> str:
    failing = case.failing
    if failing.op_type == "Cast" and case.source.node.is_given:
        return data.scaling(case)  # In float32, this layer would hand the value to the next one.
    fix = _in_float32(failing)
    if _leaves_its_layer(failing):
        fix += ", and the next layer too, which would cast it back. Or scale down what goes in"
    if failing.op_type in ("Prod", "Cumprod"):
        fix = "add up logs in place of multiplying"
    elif failing.op_type == "Exp":
        stable = "use the stable form of the formula: logsumexp, softmax, softplus or sigmoid"
        fix = f"{stable}; or {fix}" if failing.dtype == "float16" else stable
    return f"{fix}. Also {data.scaling(case)}" if case.trail.ending == "unscaled" else fix


def _leaves_its_layer(dump: Dump) -> bool:
    readers = (reader for reader in dump.consumers if reader.phase == "forward")
    others = (reader for reader in readers if reader.layer_path != dump.layer_path)
    return dump.layer is not None and any(reader.dtype == dump.dtype for reader in others)


def _rounding(case: Case) -> str:
    is_at_the_edge = abs(case.trail.exact or 0) < abs(case.operand) / 1e6
    if math.isfinite(case.accepts.high) or (is_at_the_edge and case.failing.op_type == "Sqrt"):
        return f"take off the rounding error with {case.accepts.guard}"
    wider = "float64" if case.source.dtype == "float32" else "a wider dtype"
    return (
        f"compute this in {wider}, or rearrange it so that no large terms cancel. "
        "A variance, for example, is mean(square(x - mean(x)))"
    )


def _underflow(case: Case) -> str:
    """The source's result was rounded to 0, or to a limit such as 1."""
    source, failing = case.source, case.failing
    is_saturated = case.trail.ending == "saturation"
    is_log = "log" in (failing.node.forward_op or failing.op_type).lower()
    warning = "An epsilon would hide this"
    if failing.phase != "metric" and any(dump.phase == "backward" for dump in case.trace.dumps):
        warning += ", and leave the sample without a gradient"
    if source.op_type == "Sigmoid" and is_log:
        stable = "log_sigmoid(-z)" if is_saturated else "log_sigmoid(z)"
        return f"work from the logits z, with {stable} or from_logits=True. {warning}"
    if source.op_type == "Softmax" and is_log:
        stable = "logsumexp of the other logits" if is_saturated else "log_softmax"
        return f"work from the logits, with {stable} or from_logits=True. {warning}"
    if is_saturated:
        general = f"rewrite the formula in terms of what goes into the {source.op_type}"
        return _UNSATURATED.get(source.op_type, general)
    if source.op_type == "Cast" or (source.dtype == "float16" and source.op_type != "Exp"):
        return _in_float32(source)
    if source.op_type == "Softplus":
        return f"work with the log of the softplus, which is x itself below -15. {warning}"
    if is_log:
        how = "with logsumexp" if case.last("sum") else "by adding up logs in place of multiplying"
        return f"stay in log space {how}. {warning}"
    if source.op_type == "Exp" and case.last("sum"):
        return f"use softmax on the exponents, or subtract their maximum first. {warning}"
    return f"stay in log space, and subtract logs in place of dividing. {warning}"


def _in_float32(dump: Dump) -> str:
    if dump.layer and dump.phase == "forward":
        return f'run layer "{dump.layer_label}" in float32, with dtype="float32"'
    return "cast to float32 before this op"
