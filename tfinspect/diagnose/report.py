"""A run as text."""

from collections import Counter
from collections.abc import Sequence

from tfinspect.diagnose.words import counted
from tfinspect.record import Call, Finding

_SKIPS_TOLERABLE = 0.05
_MODES = {"graph": "", "xla": ", XLA", "eager": ", eager"}


def report(findings: Sequence[Finding], calls: Sequence[Call]) -> str:
    blocks = [str(finding) for finding in findings]
    faulty = (f.recorded for f in findings if f.severity == "error" and f.dump and f.recorded)
    blocks += dict.fromkeys(note for step in faulty for note in step.trace.notes)
    closing = [*dict.fromkeys(filter(None, map(outcome, calls))), watched(calls)]
    if gaps := unwatched(calls):
        blocks.append(" ".join(["Not fully watched.", *gaps]))
    elif any(c.step_count for c in calls) and not any(f.severity == "error" for f in findings):
        blocks.insert(0, "No errors: no NaN, infinity or bad index did any harm.")
    return "\n\n".join([*blocks, "\n".join(closing)])


def unwatched(calls: Sequence[Call]) -> tuple[str, ...]:
    sentences = (sentence for call in calls for sentence in (call.unwatched, *call.gaps))
    return tuple(dict.fromkeys(filter(None, sentences)))


def watched(calls: Sequence[Call]) -> str:
    steps: Counter[tuple[str, str, str]] = Counter()
    times: Counter[tuple[str, str, str]] = Counter()
    for call in calls:
        if call.step_count:
            kind = "validation" if call.validation else call.kind
            key = "scan" if call.scan else kind, call.model, call.mode
            steps[key] += call.step_count + call.folded_steps
            times[key] += 1 + call.folded_calls
    if not steps:
        return "Nothing was watched: no step of a Keras model or of a watched function has run."
    parts = [
        f'{kind} of "{model}" ('
        + f"{times[kind, model, mode]} calls, " * (times[kind, model, mode] > 1)
        + f"{counted(count, 'step')}{_MODES[mode]})"
        for (kind, model, mode), count in steps.items()
    ]
    shown = ", ".join(parts[:5]) + f" and {len(parts) - 5} more" * (len(parts) > 5)
    return f"Watched {shown}."


def skips_too_many(call: Call) -> bool:
    """Whether the call's outcome warns that skipping is no cure."""
    return len(call.skipped) > _SKIPS_TOLERABLE * call.step_count


def _skipped(call: Call) -> str:
    share = len(call.skipped) / call.step_count
    sentence = f"Skipped {len(call.skipped):,} of {counted(call.step_count, 'step')} ({share:.1%})."
    if skips_too_many(call):
        sentence += (
            f" Warning: that is over {_SKIPS_TOLERABLE:.0%}. The model never learns from the good "
            "samples in those batches either, so skipping is no cure: mend the cause."
        )
    return sentence


def outcome(call: Call) -> str:
    """What tfinspect, or an exception, did to a call. Empty if it ran its course."""
    parts = [_skipped(call)] if call.skipped else []
    if call.stopped:
        reason = f" after {call.stop_reason}" if call.stop_reason else ""
        parts.append(f"Training stopped{reason}.")
    parts += call.scan.notes if call.scan else ()
    if call.restored is not None:
        parts.append(f"The weights are back to what they were before step {call.restored}.")
    elif call.stopped and not call.stop_reason:
        parts.append("No good weights were kept, so none were put back.")
    if call.raised and not call.validation:
        parts.append(f"The {call.kind} ended with {call.raised}.")
    return " ".join(parts)
