"""The wording of the warnings for formulas that overflow, such as `log(softmax(x))`."""

from tfinspect.record import Call, Finding, Pattern, PatternName

_UNDERFLOW = (
    "is {0} as soon as the softmax underflows to 0, which logits about 100 apart make it do"
)
_OVERFLOW = "is +inf as soon as x passes 88 (11 in float16), where exp overflows"
_FORMULAS: dict[PatternName, tuple[str, str, str]] = {
    "log_softmax": ("log(softmax(x))", _UNDERFLOW.format("-inf"), "log_softmax(x)"),
    "log_softmax_times": (
        "log(softmax(x) * y)",
        _UNDERFLOW.format("-inf"),
        "log_softmax(x) + log(y)",
    ),
    "log_softmax_over": (
        "log(softmax(x) / y)",
        _UNDERFLOW.format("-inf"),
        "log_softmax(x) - log(y)",
    ),
    "log_over_softmax": (
        "log(y / softmax(x))",
        _UNDERFLOW.format("+inf"),
        "log(y) - log_softmax(x)",
    ),
    "log_one_minus_softmax": (
        "log(1 - softmax(x))",
        "is -inf as soon as one logit leads by about 17 (8 in float16), where the softmax rounds "
        "to 1",
        "logsumexp(the other logits) - logsumexp(x)",
    ),
    "log_one_minus_sigmoid": (
        "log(1 - sigmoid(x))",
        "is -inf as soon as x passes about 17 (8 in float16), where the sigmoid rounds to 1",
        "log_sigmoid(-x)",
    ),
    "log_sigmoid": ("log(sigmoid(x))", "is -inf as soon as x is below about -88", "log_sigmoid(x)"),
    "softplus": ("log(1 + exp(x))", _OVERFLOW, "softplus(x)"),
    "logsumexp": ("log(sum(exp(x)))", _OVERFLOW, "logsumexp(x) (tf.reduce_logsumexp)"),
    "logmeanexp": ("log(mean(exp(x)))", _OVERFLOW, "logsumexp(x) - log(n)"),
    "logaddexp": ("log(exp(x) + exp(y))", _OVERFLOW, "logaddexp(x, y) (keras.ops.logaddexp)"),
    "log_exp_minus_one": (
        "log(exp(x) - 1)",
        f"{_OVERFLOW}, and loses its digits as x nears 0, where exp rounds to 1",
        "x + log(-expm1(-x))",
    ),
    "log_one_minus_exp": (
        "log(1 - exp(x))",
        "loses its digits as x nears 0, and is -inf once exp rounds to 1",
        "log(-expm1(x))",
    ),
}


def warning(call: Call, pattern: Pattern) -> Finding:
    """The warning for one such formula in a call's graph, with its stable form as the fix."""
    formula, trouble, stable = _FORMULAS[pattern.name]
    message = f"{formula} {trouble}."
    if pattern.rewritten:
        message += (
            " Here only a graph rewrite keeps the result finite, and that stops when you train,"
            " run eagerly or use XLA."
        )
    node = pattern.node
    return Finding(
        kind="unstable_pattern",
        severity="warning",
        title=f"Unstable formula {formula}",
        message=message,
        fix=f"write {stable}.",
        model=call.model,
        call=call.kind,
        step=0,
        phase=node.phase,
        layer_path=node.layer_path,
        op_type=node.op_type,
        site=node.site,
        replica=node.replica,
    )
