"""Warnings for unstable formulas."""

from tfinspect.record import Call, Finding, Pattern, PatternName

_UNDERFLOW = "is -inf as soon as the {0} underflows to 0, which logits about 100 apart make it do"
_OVERFLOW = "is +inf as soon as x passes 88 (11 in float16), where exp overflows"
_FORMULAS: dict[PatternName, tuple[str, str, str]] = {
    "log_softmax": ("log(softmax(x))", _UNDERFLOW.format("softmax"), "log_softmax(x)"),
    "log_softmax_times": (
        "log(softmax(x) * y)",
        _UNDERFLOW.format("softmax"),
        "log_softmax(x) + log(y)",
    ),
    "log_softmax_over": (
        "log(softmax(x) / y)",
        _UNDERFLOW.format("softmax"),
        "log_softmax(x) - log(y)",
    ),
    "log_sigmoid": ("log(sigmoid(x))", "is -inf as soon as x is below about -88", "log_sigmoid(x)"),
    "softplus": ("log(1 + exp(x))", _OVERFLOW, "softplus(x)"),
    "logsumexp": ("log(sum(exp(x)))", _OVERFLOW, "logsumexp(x) (tf.reduce_logsumexp)"),
}


def warning(call: Call, pattern: Pattern) -> Finding:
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
