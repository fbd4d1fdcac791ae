"""The errors and notices of one replayed step."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tfinspect.diagnose import causes, divergence, explain, origin, roles, words
from tfinspect.diagnose.case import case_of
from tfinspect.diagnose.origin import Blame, IsIgnored
from tfinspect.record import Birth, Call, Dump, Evidence, Finding, Phase, Step, Symptom, Trace
from tfinspect.record.ops import facts_of

SKIPPED = "Skipped update"


def errors(step: Step, is_ignored: IsIgnored) -> list[tuple[Finding, Blame | None]]:
    """The errors of one step, each with the blame that it comes from, if it has an origin."""
    trace, symptom = step.trace, step.symptom or Symptom()
    harms = origin.real_harms(step)
    blames = origin.blames(trace, harms, is_ignored)
    # A NaN that is plainly in the batch does its harm whatever the weights and the kernels were.
    arrivals = [b for b in blames if trace.births[b.birth].source == "input"]
    if symptom.drifted and (arrivals or symptom.is_only_in_batch):
        return [(_origin(step, trace, blame), blame) for blame in arrivals]
    if symptom.drifted:
        return [(_not_reproduced(step, trace, symptom), None)]
    found: list[tuple[Finding, Blame | None]] = []
    for fault in trace.index_faults:
        dump = trace.dumps[fault.dump]
        finding = _finding(
            step,
            dump,
            fault.rows,
            fault.evidence,
            kind="index_out_of_range",
            severity="error",
            title=words.title("Index out of range", step, dump.phase),
            message=explain.stray_index(trace, fault, symptom.raised),
            **causes.account_of(case_of(trace, fault))._asdict(),
        )
        found.append((finding, None))
    found += [(_origin(step, trace, blame), blame) for blame in blames]
    if symptom.harms:
        is_explained = trace.reproduces(symptom) or any(harm.role == "check" for harm in harms)
        is_explained = is_explained or any(_passed_on_instead(step, blame) for blame in blames)
    elif symptom.bad_index:
        is_explained = bool(trace.index_faults)
    else:
        was_dropped = any(birth.nan for birth in trace.births) and not trace.notes
        is_explained = not symptom.decided or bool(harms) or was_dropped
    return found if is_explained else [*found, (_not_reproduced(step, trace, symptom), None)]


def _passed_on_instead(step: Step, blame: Blame) -> bool:
    """Whether the real step's kernel handed on a NaN that the replay's made a number of."""
    symptom, harm = step.symptom or Symptom(), blame.harms[0]
    facts = facts_of(harm.name)
    may_differ = harm.role == "decision" and facts.swallows and facts.passes != "test"
    shows_nan = any(real.nan for real in symptom.harms)
    return bool(may_differ and shows_nan and not step.trace.reproduces(symptom))


def notices(step: Step, is_ignored: IsIgnored) -> Iterator[Finding]:
    """Non-finite values that were masked, clipped or discarded before they did harm."""
    trace = step.trace
    if not step.finite and (step.symptom is None or step.symptom.drifted):
        return  # It follows from an error in another step.
    if step.symptom and step.symptom.raised:
        return  # The step did not get far enough to show what is harmless.
    did_harm = (step.symptom and step.symptom.harms) or origin.real_harms(step)
    harmful = trace.harmful_births if did_harm else frozenset()
    unintended = (n for n in harmful if not origin.is_intended(trace, n, is_ignored))
    first_fault = min(unintended, default=len(trace.births))
    scales_loss = roles.loss_scale(step) is not None
    places = set()
    # A pipeline's maps are replayed for one faulty record, and not as far as its other values go.
    last_in_map = max((dump.index for dump in trace.dumps if dump.node.in_map), default=-1)
    for number, birth in enumerate(trace.births[:first_fault]):
        dump = trace.dumps[birth.dump]
        parents = [p for p in birth.parents if not origin.is_intended(trace, p, is_ignored)]
        skipped = scales_loss and dump.phase in ("backward", "update")
        place = "loss scaling" if skipped else dump.node.place
        if parents or place in places or origin.is_intended(trace, number, is_ignored):
            continue
        if (dump.node.bookkeeping and not dump.consumers) or dump.index <= last_in_map:
            continue
        places.add(place)
        fix = "none is needed"
        if skipped:
            fate = "Loss scaling skips this update, as it is designed to."
        elif birth.source == "input" and birth.nan:
            if any(note.startswith("The replay ends") for note in trace.notes):
                yield _unaccounted(step, birth)
                continue
            fate, fix = explain.dropped(trace, number), "none is needed while that holds"
        elif number in trace.harmful_births and not harmful:
            fate = "That shows only op by op: the compiled step gave finite results."
            fix = "look at this op's inputs before you run the model eagerly or with XLA"
        else:
            fate = "It is masked, clipped or discarded before it does any harm."
            fix = "none is needed while that holds"
            if dump.layer and not birth.nan:
                fix += "; if the infinity is intended, ignore this layer"
        yield _finding(
            step,
            dump,
            birth.rows,
            birth.evidence,
            birth,
            kind="non_finite",
            severity="notice",
            title=words.title(
                SKIPPED if skipped else f"Harmless {_kind(birth.nan)}", step, _phase(dump, birth)
            ),
            message=f"{explain.what_happened(trace, birth)} {fate}",
            fix=f"{fix}.",
        )


def _unaccounted(step: Step, birth: Birth) -> Finding:
    """A NaN of the batch in a step that could not be replayed to its end."""
    trace = step.trace
    return _finding(
        step,
        trace.dumps[birth.dump],
        birth.rows,
        birth.evidence,
        birth,
        kind="non_finite",
        severity="warning",
        title=words.title("NaN", step, "input"),
        message=f"{explain.what_happened(trace, birth)} The step's results were finite, but "
        f"whether it changed them is not known. {trace.notes[-1]}",
        fix="fill in or drop the missing value, unless the step masks it.",
    )


def _origin(step: Step, trace: Trace, blame: Blame) -> Finding:
    """The error for the birth that a blame is about."""
    birth = _across_replicas(trace, trace.births[blame.birth])
    dump = trace.dumps[birth.dump]
    message, case = explain.what_happened(trace, birth), case_of(trace, birth, blame)
    account = causes.account_of(case)
    if dump.iterations and birth.source != "variable":
        message += f" That is in iteration {dump.iterations[-1]} of its loop, counted from 0."
    clauses = [explain.data_clause(birth)]
    may_have_diverged = birth.checks is None or case.proof("divergence")
    began = divergence.onset(step, birth) if may_have_diverged and not blame.intended else None
    if began is not None:
        birth = replace(birth, evidence=birth.evidence and Evidence(birth.evidence.samples))
        clauses[0], account = None, causes.account_of_divergence(case, began)
    if blame.became_nan is not None and began is None:
        clauses.append(explain.became_nan(trace, trace.births[blame.became_nan]))
    if blame.intended:
        clauses.append(f"the harm to {words.harmed(blame.harms)} comes from this ignored layer")
    elif birth.nan and birth.parents:
        source = trace.dumps[trace.births[birth.parents[0]].dump].layer_label
        clauses.append(f'the infinities come from the ignored layer "{source}"')
    if trace.rewritten:
        clauses.append("as written the value is finite, but the graph optimiser regroups the sums")
    carriers, symptom = origin.carriers(trace, blame), step.symptom or Symptom()
    if _passed_on_instead(step, blame):
        clauses.append(f"it reaches {words.harmed(symptom.harms)}")
    elif blame.harms[0].role in ("decision", "check"):
        clauses.append(explain.where_it_ended(trace, blame.harms[0]))
    elif blame.harms[0] in trace.swallowed:
        clauses.append(explain.swallowed(trace, blame.harms, carriers))
    if not any(clauses):
        clauses.append(f"it reaches {words.harmed(blame.harms)}")
    if birth.trail is None:  # As in a run that was saved without trails.
        account = account._replace(cause=None)
    nan = any(harm.nan for harm in blame.harms)
    return _finding(
        step,
        dump,
        birth.rows,
        birth.evidence,
        birth,
        kind="non_finite",
        severity="error",
        title=words.title(_kind(nan), step, _phase(dump, birth)),
        message=f"{message} {words.sentence(*clauses)}",
        carriers=carriers,
        diverged_at=began,
        **account._asdict(),
    )


def _across_replicas(trace: Trace, birth: Birth) -> Birth:
    """The same birth, with the rows in which that op failed on the other replicas too."""
    first = trace.dumps[birth.dump]
    if birth.rows is None or (first.node.replica is None and "/replica_" not in first.node_name):
        return birth
    twins = [
        other
        for number, other in enumerate(trace.births)
        if number in trace.harmful_births and other.rows
        if (dump := trace.dumps[other.dump]).node.place == first.node.place
        if dump.iterations == first.iterations
    ]
    rows = tuple(sorted({row for twin in twins for row in twin.rows or ()}))
    pairs = {
        row: sample
        for twin in twins
        if twin.evidence and twin.evidence.samples
        for row, sample in zip(twin.rows or (), twin.evidence.samples, strict=False)
    }
    evidence = birth.evidence
    if evidence is not None and rows != birth.rows:
        samples = tuple(pairs[row] for row in rows) if len(pairs) == len(rows) else None
        evidence = replace(evidence, samples=samples, labels=None)
    return replace(birth, rows=rows, evidence=evidence)


def _not_reproduced(step: Step, trace: Trace, symptom: Symptom) -> Finding:
    """The error for a step whose harm did not come back in its replay."""
    nan = any(harm.nan for harm in symptom.harms)
    what, seen = "Index out of range", "This step used an index that is out of range"
    if symptom.harms:
        what = _kind(nan)
        seen = f"This step left {words.harmed(symptom.harms)} {'NaN' if nan else 'infinite'}"
    elif symptom.decided:
        what, seen = "NaN", "A NaN reached an op that can make a number of it, such as an argmax"
    reason, fix = _why_not_reproduced(trace, symptom)
    return Finding(
        kind="non_finite" if symptom.harms or symptom.decided else "index_out_of_range",
        severity="error",
        title=words.title(what, step, None),
        message=f"{seen}, but the origin was not reproduced in a replay. {reason}",
        fix=fix,
        model=step.owner.model,
        call=step.call,
        step=step.number,
        epoch=step.epoch,
        recorded=step,
    )


def _why_not_reproduced(trace: Trace, symptom: Symptom) -> tuple[str, str]:
    """A reason that this run has shown, and what to do about it."""
    if symptom.drifted:
        return (
            "Run again from the last snapshot, the steps before it gave other results than they "
            "really had, so the harm may also have begun in one of them.",
            "call tf.config.experimental.enable_op_determinism() and train again, "
            "or name this step in `steps=`, which takes a snapshot just before it.",
        )
    if any("ran afresh" in note and "Random" in note for note in trace.notes):
        return trace.notes[0], "draw with keras.random, which a replay always repeats."
    if trace.notes and re.search("ends at (ScanDataset|ReduceDataset|Iterator)", trace.notes[0]):
        fix = "loop over the data in Python, and call a tf.function for each batch."
        return trace.notes[0], fix
    if trace.notes:
        return trace.notes[0], "look at the step's dumps up to there, and at its batch."
    return "Why is not known.", "look at the step's batch, and at its largest values."


def written_from_outside(call: Call) -> Finding:
    """The error for variables that a call left non-finite, though no step made them so."""
    first, last = call.spoilt_by[0], call.step_count - 1
    names = words.listed("variable", [f'"{writer.variable}"' for writer in call.spoilt_by])
    return Finding(
        kind="non_finite",
        severity="error",
        title=f"Non-finite weights after {call.kind}, step {last}",
        message=f"No step did harm, but code outside the steps left the {names} non-finite.",
        **causes.account_of_writer(first)._asdict(),
        model=call.model,
        call=call.kind,
        step=last,
        phase="weights",
        site=first.site,
    )


def bad_variable(trace: Trace, blame: Blame | None) -> str | None:
    """The variable that was non-finite before the step, if an error only shows that."""
    birth = blame and trace.births[blame.birth]
    return trace.dumps[birth.dump].node.variable if birth and birth.source == "variable" else None


def _kind(nan: bool) -> str:
    return "NaN" if nan else "Inf"


def _phase(dump: Dump, birth: Birth | None) -> Phase:
    return "weights" if birth and birth.source == "variable" else dump.phase


def _finding(
    step: Step,
    dump: Dump,
    rows: tuple[int, ...] | None,
    evidence: Evidence | None,
    birth: Birth | None = None,
    **fields: Any,
) -> Finding:
    node, phase = dump.node, _phase(dump, birth)
    has_op = node.in_map or phase not in ("input", "weights")
    rows = None if phase == "weights" else rows
    return Finding(
        model=step.owner.model,
        call=step.call,
        step=step.number,
        epoch=step.epoch,
        phase=phase,
        layer_path=None if phase == "input" else node.layer_path,
        op_type=(node.forward_op or node.op_type) if has_op else None,
        site=node.site if has_op else None,
        rows=rows,
        samples=evidence.samples if evidence and rows else None,
        columns=evidence.columns if evidence else None,
        replica=node.replica,
        recorded=step,
        dump=dump,
        **fields,
    )
