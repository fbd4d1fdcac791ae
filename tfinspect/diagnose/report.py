"""A run's verdict as text, and the headline that the text and the view share."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

from tfinspect.diagnose.words import counted
from tfinspect.record import Call, Finding, finding
from tfinspect.record.printing import printable

_SKIPS_TOLERABLE = 0.05
_CALLS_NAMED_MOST = 5
_NOW_FINITE = "This step is now finite"
_MODES = {"graph": "", "xla": ", XLA", "eager": ", eager"}


class Coverage(NamedTuple):
    """What ran, and how much of it was watched to its end.

    A run without findings is called healthy only if this is complete.
    """

    steps: int
    gaps: tuple[str, ...]
    """A sentence for each thing that ran without being fully watched."""
    is_unfinished: bool
    """Whether steps have run after which the variables have not been checked yet."""
    was_cut_short: bool
    """Whether an exception ended a call."""

    @classmethod
    def of(cls, calls: Sequence[Call]) -> "Coverage":
        sentences = (sentence for call in calls for sentence in (call.unwatched, *call.gaps))
        return cls(
            sum(call.step_count for call in calls),
            tuple(dict.fromkeys(filter(None, sentences))),
            any(call.unchecked and not (call.unwatched or call.raised) for call in calls),
            any(call.raised for call in calls),
        )


class Headline(NamedTuple):
    """A run's state in one line. Only the status `healthy` has the words "No errors"."""

    status: Literal["error", "warning", "running", "unknown", "healthy"]
    title: str


def lead(findings: Sequence[Finding]) -> Finding | None:
    """The error to show first: the earliest NaN or infinity, or else the earliest of any kind."""
    errors = [each for each in findings if each.severity == "error"]
    return min(errors, key=lambda error: error.kind != "non_finite", default=None)


def headline(findings: Sequence[Finding], calls: Sequence[Call], active: bool = False) -> Headline:
    """`active` says that a call is running, or that more of its steps are expected."""
    coverage = Coverage.of(calls)
    if (error := lead(findings)) is not None:
        return Headline("error", finding.headline(error, calls))
    if active:
        return Headline("running", "Watching: no error so far")
    if coverage.gaps:
        return Headline("unknown", "Not fully watched")
    is_retry = any(call.is_retry for call in calls)
    if warnings := [each for each in findings if each.severity == "warning"]:
        title = f"{counted(len(warnings), 'warning')}: {warnings[0].title}"
        return Headline("warning", f"{_NOW_FINITE}, but has {title}" if is_retry else title)
    if is_retry:  # One step says little about a whole run.
        return Headline("healthy", _NOW_FINITE)
    if not coverage.steps:
        return Headline("unknown", "Nothing was watched")
    if coverage.is_unfinished:
        return Headline("running", "Watching: no error so far")
    if coverage.was_cut_short:
        return Headline("unknown", "No error in the steps that were watched")
    if any(call.comparison for call in calls):
        return Headline("healthy", "The two agree")
    return Headline("healthy", "No errors found")


def report(
    findings: Sequence[Finding], calls: Sequence[Call], head: Headline, told: Container[object] = ()
) -> str:
    """The findings, what was not watched, what was done to the calls, and what was watched.

    Outcomes that are in `told` are left out.
    """
    untold = [line for line in outcomes(calls) if line not in told]
    blocks, coverage = [str(each) for each in findings], Coverage.of(calls)
    faulty = (f.recorded for f in findings if f.severity == "error" and f.dump and f.recorded)
    blocks += dict.fromkeys(note for step in faulty for note in step.trace.notes)
    if coverage.gaps:
        blocks.append(" ".join(["Not fully watched.", *coverage.gaps]))
    elif head.status == "healthy" and not any(call.comparison for call in calls):
        blocks.insert(0, f"{head.title}: no NaN, infinity or bad index did any harm.")
    elif head.status != "error" and coverage.steps:
        blocks.insert(0, f"{head.title}.")
    return printable("\n\n".join([*blocks, "\n".join([*untold, watched(calls)])]))


def watched(calls: Sequence[Call]) -> str:
    """One sentence that counts the calls and steps of each model."""
    steps: Counter[tuple[str, str, str]] = Counter()
    times: Counter[tuple[str, str, str]] = Counter()
    for call in calls:
        if comparison := call.comparison:
            compared = f'Compared "{call.model}" with {comparison.other} on one batch.'
            return compared if comparison.culprit else f"{compared} {comparison.summary}"
        if call.step_count:
            kind: str = "validation" if call.validation else call.kind
            key = "scan" if call.scan else kind, call.model, call.mode
            steps[key] += call.step_count + call.folded_steps
            times[key] += 1 + call.folded_calls
    if not steps:
        return "Nothing was watched: no step of a Keras model or of a watched function has run."
    parts = []
    for (kind, model, mode), count in steps.items():
        size = counted(count, "step") + _MODES[mode]
        if times[kind, model, mode] > 1:
            size = f"{times[kind, model, mode]} calls, {size}"
        parts.append(f'{kind} of "{model}" ({size})')
    shown = ", ".join(parts[:_CALLS_NAMED_MOST])
    if len(parts) > _CALLS_NAMED_MOST:
        shown += f" and {len(parts) - _CALLS_NAMED_MOST} more"
    return f"Watched {shown} so far." if Coverage.of(calls).is_unfinished else f"Watched {shown}."


def skips_too_many(call: Call) -> bool:
    """Whether the call's outcome warns that skipping is no cure."""
    return not call.unchecked and len(call.skipped) > _SKIPS_TOLERABLE * call.step_count


def _skipped(call: Call) -> str:
    skipped, steps = len(call.skipped), call.step_count
    if call.unchecked:
        return f"Skipped {counted(skipped, 'step')} so far."
    sentence = f"Skipped {skipped:,} of {counted(steps, 'step')} ({skipped / steps:.1%})."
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
    if call.restored is not None and call.changed_by:
        parts.append(
            f"The weights were put back to what they were before step {call.restored}, "
            f"and {call.changed_by} has changed them since."
        )
    elif call.restored is not None:
        parts.append(f"The weights are back to what they were before step {call.restored}.")
    elif call.stopped and not call.stop_reason:
        parts.append("No good weights were kept, so none were put back.")
    if call.loss_scale_reset is not None:
        parts.append(f"The loss scale had collapsed, and is back at {call.loss_scale_reset:g}.")
    if call.raised and not call.validation:
        parts.append(f"The {call.kind} ended with {call.raised}.")
    return " ".join(parts)


def outcomes(calls: Sequence[Call]) -> list[str]:
    """Each call's outcome. In a run that trains several models, each is led by its model's name."""
    are_several = len({call.model for call in calls if call.kind in ("fit", "function")}) > 1
    told = ((call.model, outcome(call)) for call in calls)
    lines = (f'"{model}": {text}' if are_several else text for model, text in told if text)
    return list(dict.fromkeys(lines))
