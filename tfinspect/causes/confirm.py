"""Put each fault's suspected cause, and then the advice for it, to the test on the bench."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tfinspect.causes import divergence, remedies, suspects
from tfinspect.causes.suspects import Attempt
from tfinspect.diagnose import origin
from tfinspect.diagnose.case import Case, case_of
from tfinspect.diagnose.origin import Blame
from tfinspect.experiment.bench import Bench, Result
from tfinspect.record import Check, Trace
from tfinspect.record.trail import Claim

_ATTEMPTS_MOST = 4
"""For one claim."""
_NEEDED_OPS = 250_000
"""How many ops may run one by one for the causes and the first fixes of one step."""
_SPARE_OPS = 12_000
"""How many ops may run for what is only nice to know: a second fix, a source further back, or an
origin that shows only once a layer is ignored. It counts work and not seconds, so that a verdict
does not depend on how busy the machine is."""
_UNUSUAL = 1e4
"""A fix that leaves results this many times their usual size has only hidden the fault."""


def with_checks(bench: Bench, earlier: divergence.EarlierWeights) -> Trace:
    """The bench's trace, with the experiments on each fault that has a trail."""
    trace, tester = bench.trace, _Tester(bench)
    births, strays = list(trace.births), list(trace.index_faults)
    blamed = {b.birth: b for b in origin.blames(trace, trace.harms, lambda layer: False)}
    for number, fault in enumerate(strays):
        if fault.trail:
            checks = tester.checks(case_of(trace, fault), is_needed=number == 0)
            strays[number] = replace(fault, checks=checks)
    with_trails = (number for number, birth in enumerate(births) if birth.trail)
    for number in sorted(with_trails, key=lambda number: number not in blamed):
        birth, blame = births[number], blamed.get(number) or Blame(number, trace.harms)
        climb = list(divergence.checks(bench, birth, earlier)) if number in blamed else []
        if not any(check.cured for check in climb):
            climb += tester.checks(case_of(trace, birth, blame), is_needed=number in blamed)
        births[number] = replace(birth, checks=tuple(climb))
    return replace(trace, births=tuple(births), index_faults=tuple(strays))


class _Tester:
    """Runs the experiments of one step, within one budget."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._ops_left = bench, {True: _NEEDED_OPS, False: _SPARE_OPS}

    def checks(self, case: Case, is_needed: bool) -> tuple[Check, ...]:
        """All of one fault's. With `is_needed`, its cause and one fix get the larger budget."""
        found = list(case.fault.checks or ())
        found += self._of_cause(case, is_needed)
        case = replace(case, fault=replace(case.fault, checks=tuple(found)))
        if (proof := case.proof("cause")) is None:
            return tuple(found)
        is_overflow = case.suspect == "precision" and case.trail.unfit == "huge"
        if (
            case.dropper is None
            and case.trail.hops[1:]
            and (case.suspect == "slope" or is_overflow)
        ):
            found += self._of_source(case, "source", is_needed=False)
        return (*found, *self._of_fixes(case, proof, is_needed))

    def _of_cause(self, case: Case, is_needed: bool) -> Iterable[Check]:
        if self._bench.trace.rewritten and case.suspect in ("precision", "constant"):
            # The first replay ran the ops as they are written, and did no harm.
            return [Check("cause", "computed op by op as written", cured=True, sound=True)]
        if case.suspect in ("data", "empty"):
            return self._of_source(case, "cause", is_needed)
        return self._until_cured(case, "cause", suspects.attempts_at_cause(case), is_needed)

    def _of_source(self, case: Case, claim: Claim, is_needed: bool) -> Iterable[Check]:
        is_in_rows = case.source.node.is_given or case.suspect in ("data", "empty")
        if is_in_rows and (swap := case.proof("sample")):
            return [replace(swap, claim=claim)]
        return self._until_cured(case, claim, suspects.attempts_at_source(case), is_needed)

    def _until_cured(
        self, case: Case, claim: Claim, attempts: Iterable[Attempt], is_needed: bool
    ) -> Iterator[Check]:
        for words, changes in itertools.islice(attempts, _ATTEMPTS_MOST):
            if not self._may_run(result := self._bench.run(*changes), is_needed):
                return
            cured = result.cures(case.fault)
            yield Check(claim, words, cured, cured and result.is_sound)
            if cured:
                return

    def _of_fixes(self, case: Case, proof: Check, is_needed: bool) -> Iterator[Check]:
        """Up to the first that works by changing the step. Before it may come one on the data."""
        has_one = False
        for advice, changes in itertools.islice(remedies.remedies(case), _ATTEMPTS_MOST):
            if not changes:
                check = replace(proof, claim="fix", change=advice)
            elif self._may_run(result := self._bench.run(*changes), is_needed and not has_one):
                # Where the cause's own experiment left no fault, a fix must leave none either.
                works = result.is_sound or (not proof.sound and result.cures(case.fault))
                works = works and result.largest_result <= _UNUSUAL * _usual_size(case.trace)
                check = Check("fix", advice, works, works and result.is_sound)
            else:
                continue
            yield check
            if check.cured and (changes or has_one):
                return
            has_one = has_one or check.cured

    def _may_run(self, result: Result, is_needed: bool) -> bool:
        """Count a run against its budget. One that is needed and runs at full speed is free."""
        if is_needed and not result.setup.changes_ops:
            return True
        self._ops_left[is_needed] -= len(self._bench.trace.dumps)
        return self._ops_left[is_needed] >= 0


def _usual_size(trace: Trace) -> float:
    """How large the step's results may be expected to be: as its losses so far, or its data."""
    step = trace.dumps[0].step
    losses = np.abs(np.array(step.owner.losses[: step.number], np.float64))
    finite = losses[np.isfinite(losses)]
    sizes = [float(np.median(finite))] if finite.size else []
    sizes += (min(dump.summary.peak, 1e15) ** 2 for dump in trace.dumps if dump.node.is_given)
    results = (harm.dump for harm in trace.harms if harm.dump is not None and not harm.ruins)
    sizes += (trace.dumps[index].summary.peak for index in results)
    return max([1.0, *sizes])
