"""The finding of a comparison whose two sides do not agree."""

from tfinspect.record import Call, Finding

_WHAT = {"forward": "outputs differ", "loss": "loss differs", "backward": "gradients differ"}


def differences(call: Call) -> list[Finding]:
    """One error, or none if the call is no comparison or its sides agree."""
    if call.comparison is None or (culprit := call.comparison.culprit) is None:
        return []
    what = _WHAT.get(culprit.phase, "results differ")
    return [
        Finding(
            kind="difference",
            severity="error",
            title=f'The {what} between "{call.model}" and {call.comparison.other}',
            message=culprit.message,
            why=culprit.why,
            fix=culprit.fix,
            cause=culprit.cause,
            checks=culprit.checks,
            model=call.model,
            call=call.kind,
            step=0,
            phase=culprit.phase,
            layer_path=culprit.layer_path,
            op_type=culprit.op_type,
            site=culprit.site,
        )
    ]
