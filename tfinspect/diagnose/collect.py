"""All the findings of a run: each fault once, with a count, errors first."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from tfinspect.diagnose import faults, patterns, samples
from tfinspect.diagnose.health import health_findings
from tfinspect.diagnose.origin import Blame, IsIgnored
from tfinspect.record import Call, Finding, Step

_NOTICES_MOST = 50


def findings(calls: Sequence[Call], steps: Sequence[Step], is_ignored: IsIgnored) -> list[Finding]:
    """`steps` are the replayed ones, in order of time."""
    by_loops: dict[str, Finding] = {}
    errors = _merged(_errors([step for step in steps if not step.owner.scan], is_ignored, by_loops))
    errors = [*map(samples.with_sources, errors), *samples.scan_errors(steps, is_ignored)]
    spoilt = (c for c in calls if any(writer.variable not in by_loops for writer in c.spoilt_by))
    errors += map(faults.written_from_outside, spoilt)
    places = {_place(error) for error in errors}
    notices = _merged(notice for step in steps for notice in faults.notices(step, is_ignored))
    others = [notice for notice in notices if _place(notice) not in places][:_NOTICES_MOST]
    for call in calls:
        others += [patterns.warning(call, pattern) for pattern in call.patterns]
        others += health_findings(call, [s for s in steps if s.owner is call], is_ignored)
    explained = {f.dump for f in others if f.severity == "warning" and f.dump}
    others = [f for f in others if f.severity == "warning" or f.dump not in explained]
    if any(finding.kind == "loss_scale_collapse" for finding in others):
        others = [finding for finding in others if not finding.title.startswith(faults.SKIPPED)]
    unique: dict[Hashable, Finding] = {}
    for finding in others:
        unique.setdefault(_place(finding), finding)
    return errors + sorted(unique.values(), key=lambda f: f.recorded.order if f.recorded else -1)


def _errors(
    steps: Sequence[Step], is_ignored: IsIgnored, by_loops: dict[str, Finding]
) -> Iterator[Finding]:
    """What follows from an earlier error in the same fit is counted as that error again.

    A custom loop's calls take turns, so what it ruins counts in all calls. `by_loops` gets those
    variables, each with its error.
    """
    ruined: dict[str, set[str]] = defaultdict(set)
    cause: dict[str, Finding] = {}
    fits: dict[str, Call] = {}
    for step in steps:
        call, model = step.owner, step.owner.model
        if not call.validation and fits.get(model) is not call:
            fits[model], ruined[model] = call, set()
            cause.pop(model, None)
        count = 1 + call.repeats.get(step.number, 0)
        ruins = {harm.name for harm in step.symptom.harms if harm.ruins} if step.symptom else set()
        # The turns of a loop and the replicas each report the same fault.
        once = {_place(pair[0]): pair for pair in reversed(faults.errors(step, is_ignored))}
        for finding, blame in sorted(once.values(), key=_when):
            if (first := by_loops.get(faults.bad_variable(step.trace, blame) or "")) is not None:
                by_loops |= dict.fromkeys(ruins.difference(by_loops), first)
                yield replace(first, count=count)
                break
            if call.kind == "function" and finding.kind == "non_finite":
                by_loops |= dict.fromkeys(ruins.difference(by_loops), finding)
            earlier = cause.get(model)
            if earlier is not None and finding.kind == "non_finite":
                diverged = earlier.diverged_at is not None and finding.phase != "input"
                if diverged or faults.bad_variable(step.trace, blame) in ruined[model]:
                    yield replace(earlier, count=count)
                    break
            if finding.kind == "non_finite" and (ruins or finding.diverged_at is not None):
                cause.setdefault(model, finding)
            yield replace(finding, count=count)
        ruined[model] |= ruins


def _when(error: tuple[Finding, Blame | None]) -> tuple[bool, int]:
    finding, blame = error
    only_metric = blame is not None and blame.harms[0].role == "metric"
    return only_metric, finding.dump.index if finding.dump else 0


def _merged(found: Iterator[Finding]) -> list[Finding]:
    merged: dict[Hashable, Finding] = {}
    for finding in found:
        key = (_place(finding), finding.call)
        first = merged.setdefault(key, finding)
        if first is not finding:
            merged[key] = replace(first, count=first.count + finding.count)
    return list(merged.values())


def _place(finding: Finding) -> Hashable:
    if finding.title.startswith(faults.SKIPPED):  # Which gradient overflows first is chance.
        return faults.SKIPPED, finding.model
    where = finding.dump.node.place if finding.dump else (finding.layer_path, finding.site)
    formula = finding.title if finding.kind == "unstable_pattern" else None
    return finding.kind, finding.model, where, formula
