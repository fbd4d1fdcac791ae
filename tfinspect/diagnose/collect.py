"""All the findings of a run: each fault once, with a count, errors first."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from tfinspect.diagnose import faults, patterns, samples
from tfinspect.diagnose.difference import differences
from tfinspect.diagnose.health import health_findings
from tfinspect.diagnose.origin import Blame, IsIgnored
from tfinspect.record import Call, Dump, Finding, Interruption, Step, Symptom, Writer

_NOTICES_MOST = 50


def findings(calls: Sequence[Call], steps: Sequence[Step], is_ignored: IsIgnored) -> list[Finding]:
    """Errors first, then warnings and notices. `steps` are the replayed ones, in order."""
    steps = [step for step in steps if not _is_unjudged(step)]
    aftermath = _Aftermath()
    errors = _merged(e for s in steps if not s.owner.scan for e in aftermath.errors(s, is_ignored))
    errors = [*map(samples.with_sources, errors), *samples.scan_errors(steps, is_ignored)]
    for call in calls:
        errors += differences(call)
        if call.interrupted and not any(_is_among(e, call, call.interrupted) for e in errors):
            errors.append(_interrupted(call, call.interrupted))
        if not all(aftermath.explains(call, writer) for writer in call.spoilt_by):
            errors.append(faults.written_from_outside(call))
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
    strict = {kind for call in calls for kind in call.strict}
    others = [
        replace(each, severity="error")
        if each.severity == "warning" and each.kind in strict
        else each
        for each in sorted(unique.values(), key=_place_in_list)
    ]
    return errors + sorted(others, key=lambda each: each.severity != "error")


def _place_in_list(finding: Finding) -> tuple[bool, int]:
    """In order of time, but `not_learning` last, since any other warning may be its reason."""
    return finding.kind == "not_learning", finding.recorded.order if finding.recorded else -1


def _is_unjudged(step: Step) -> bool:
    """Whether it may be the faulty step that an interrupted search did not get to."""
    doubt = step.owner.interrupted
    return doubt is not None and step.symptom is None and doubt.first <= step.number <= doubt.last


def _is_among(error: Finding, call: Call, steps: Interruption) -> bool:
    step = error.recorded
    return step is not None and step.owner is call and steps.first <= step.number <= steps.last


def _interrupted(call: Call, known: Interruption) -> Finding:
    """The error that stands for a fault until the search for it has been finished."""
    value = "NaN" if known.nan else "infinite"
    where, subject = f"step {known.first}", "This step"
    if known.last > known.first:
        where, subject = f"steps {known.first} to {known.last}", "One of these steps"
    harm = f"made the weights {value}" if known.ruined else f"gave {value} results"
    fix = "read run.origin to finish the search"
    if known.ruined and call.restored is None:
        fix += ", and call run.restore() for the last good weights"
    return Finding(
        kind="non_finite",
        severity="error",
        title=f"{'NaN' if known.nan else 'Inf'} in {call.kind}, {where}",
        message=f"{subject} {harm}. The search for the op was interrupted.",
        fix=f"{fix}.",
        model=call.model,
        call=call.kind,
        step=known.first,
    )


class _Aftermath:
    """Tells a new error from one that follows from an earlier error, and counts as that again.

    Give it the steps in order of time. Within a fit, an error follows if it comes from a variable
    that an earlier step ruined, or after divergence. A custom loop's calls take turns, so what
    one of them ruins counts in the others too.
    """

    def __init__(self) -> None:
        self._current: dict[str, Call] = {}
        """Each model's latest call, not counting validation. The next three are about that."""
        self._ruined: dict[str, set[str]] = defaultdict(set)
        self._cause: dict[str, Finding] = {}
        self._latest: dict[str, Finding] = {}
        self._by_loops: dict[str, Finding] = {}
        """The variables that custom loops have ruined, each with its error."""
        self._failed: set[Call] = set()
        self._bad_gradients: dict[int, Finding] = {}
        """The errors of steps that returned gradients, by the order of the step after them."""

    def errors(self, step: Step, is_ignored: IsIgnored) -> Iterator[Finding]:
        call, model, symptom = step.owner, step.owner.model, step.symptom or Symptom()
        if not call.validation and self._current.get(model) is not call:
            self._current[model], self._ruined[model] = call, set()
            self._cause.pop(model, None)
            self._latest.pop(model, None)
        count = 1 + call.repeats.get(step.number, 0)
        ruins = {harm.name for harm in symptom.harms if harm.ruins}
        passed_on = {writer.variable for writer in symptom.writers if writer.passes_on}
        # The turns of a loop and the replicas each report the same fault.
        once = {_place(pair[0]): pair for pair in reversed(faults.errors(step, is_ignored))}
        for finding, blame in sorted(once.values(), key=_when):
            self._failed.add(call)
            variable = faults.bad_variable(step.trace, blame)
            earlier = self._source(call, finding, variable, variable in passed_on)
            if finding.phase == "input" and call.kind == "function":
                earlier = earlier or self._bad_gradients.get(step.order)
            error = earlier or finding
            if not ruins and any(dump.phase == "backward" for dump in _carriers(finding)):
                self._bad_gradients[step.order + 1] = error
            if call.kind == "function" and error.kind == "non_finite":
                for name in ruins | (passed_on if earlier else set()):
                    if self._by_loop(call, name) is None:
                        self._by_loops[name] = error
            if error.kind == "non_finite" and earlier is None:
                self._latest[model] = error
                if ruins or error.diverged_at is not None:
                    self._cause.setdefault(model, error)
            yield replace(error, count=count)
            if earlier is not None:
                break
        self._ruined[model] |= ruins

    def explains(self, call: Call, writer: Writer) -> bool:
        """Whether a variable that outside code left non-finite only shows an earlier error."""
        is_passed_on = writer.passes_on and call in self._failed
        return is_passed_on or self._by_loop(call, writer.variable) is not None

    def _source(
        self, call: Call, error: Finding, variable: str | None, is_passed_on: bool
    ) -> Finding | None:
        """The earlier error that this one follows from. `variable` is the one it comes from."""
        if (first := self._by_loop(call, variable)) is not None:
            return first
        if error.kind != "non_finite":
            return None
        cause = self._cause.get(call.model)
        if is_passed_on:
            return cause or self._latest.get(call.model)
        diverged = cause is not None and cause.diverged_at is not None and error.phase != "input"
        return cause if diverged or variable in self._ruined[call.model] else None

    def _by_loop(self, call: Call, variable: str | None) -> Finding | None:
        """Another trial's model has variables of the same names, but none of the same layers."""
        error = self._by_loops.get(variable or "")
        if error is None or error.recorded is None:
            return None
        earlier = error.recorded.owner
        if earlier.name == call.name and earlier.model != call.model:
            return None
        ours, theirs = set(call.layer_ids.values()), set(earlier.layer_ids.values())
        return None if ours and theirs and ours.isdisjoint(theirs) else error


def _carriers(error: Finding) -> Iterator[Dump]:
    """The dumps through which a function's error reached its results."""
    if error.recorded is not None and error.call == "function":
        yield from (error.recorded.dumps[index] for index in error.carriers)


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
    """The same for two findings that are about the same thing in the same model."""
    if finding.title.startswith(faults.SKIPPED):  # Which gradient overflows first is chance.
        return faults.SKIPPED, finding.model
    where = finding.dump.node.place if finding.dump else (finding.layer_path, finding.site)
    formula = finding.title if finding.kind == "unstable_pattern" else None
    what = None if finding.dump else (finding.cause, finding.columns)
    return finding.kind, finding.model, where, formula, what
