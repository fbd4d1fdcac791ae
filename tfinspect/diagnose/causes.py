"""The cause, the Why and the Fix of an error. Each is stated only if an experiment bore it out."""

from typing import NamedTuple

from tfinspect.diagnose import divergence, why, words
from tfinspect.diagnose.case import Case
from tfinspect.record import Cause, Check, Dump, Writer
from tfinspect.record.ops import facts_of


class Account(NamedTuple):
    """The fields of a finding that say why, and what to do."""

    cause: Cause | None
    why: str
    fix: str
    trail: tuple[Dump, ...] = ()
    elements: tuple[tuple[int, ...], ...] = ()
    checks: tuple[Check, ...] = ()


def account_of(case: Case) -> Account:
    """The cause, the Why and the Fix of a fault, from its trail and its experiments."""
    checks, cause = case.fault.checks, case.suspect
    if cause is None or checks is None:  # A release that made no experiments saved this run.
        reason = why.explain_cause(case)
        reason = reason and f"{reason}."
    elif proof := case.proof("cause"):
        reason = f"{why.explain_cause(case)}. {outcome(case, proof)}"
    else:
        cause, reason = None, f"{why.explain_doubt(case)}."
    elements = tuple(hop.element for hop in case.trail.hops)
    fix = tried_fixes(case) if cause else None
    return Account(
        cause, reason, fix or f"{_what_to_look_at(case)}.", case.dumps, elements, checks or ()
    )


def account_of_divergence(case: Case, began: int) -> Account:
    """The same for a fault whose loss had been climbing since the step `began`."""
    step, proof = case.failing.step, case.proof("divergence")
    reason = f"{divergence.explain_climb(step, began)}."
    fix = tried_fixes(case) or f"{divergence.what_to_look_at(step, began)}."
    why_line = f"{reason} {outcome(case, proof)}" if proof else reason
    return account_of(case)._replace(cause="divergence", why=why_line, fix=fix)


def account_of_writer(writer: Writer) -> Account:
    """The same for a variable that was written after the last step, so that none can be tried."""
    who = writer.callback or "that code"
    fix = f"look at how {who} computes what it writes, and then train from good weights."
    return Account("callback", f"{why.explain_write(writer)}.", fix)


def outcome(case: Case, check: Check) -> str:
    """A sentence on an experiment that cured the fault."""
    if case.is_index:
        result = "the indices are in range"
    elif case.failing.node.in_map:
        result = "the map's result is finite"
    else:
        result = "the step is finite" if check.sound else "this fault is gone"
    return words.sentence(f"{check.change}, {result}")


def tried_fixes(case: Case) -> str | None:
    """The Fix line from the advice that cured the step, if any did."""
    fixes = [c.change for c in case.fault.checks or () if c.claim == "fix" and c.cured]
    return f"{'. Or '.join(fixes)}." if fixes else None


def stable_form(case: Case) -> str | None:
    """Advice on a formula that gives in this dtype what the failing one gives in a wider one."""
    source, failing, ending = case.source, case.failing, case.trail.ending
    if case.trail.unfit == "huge":
        if facts_of(failing.op_type).is_long_product:
            return "add up logs in place of multiplying"
        if failing.op_type == "Exp":
            return "use the stable form of the formula: logsumexp, softmax, softplus or sigmoid"
        return None
    if ending not in ("underflow", "saturation") or source.op_type == "Cast":
        return None
    is_saturated = ending == "saturation"
    is_log = "log" in (failing.node.forward_op or failing.op_type).lower()
    if source.op_type == "Sigmoid" and is_log:
        stable = "log_sigmoid(-z)" if is_saturated else "log_sigmoid(z)"
        return f"work from the logits z, with {stable} or from_logits=True"
    if source.op_type == "Softmax" and is_log:
        stable = "logsumexp of the other logits" if is_saturated else "log_softmax"
        return f"work from the logits, with {stable} or from_logits=True"
    if is_saturated:
        return facts_of(source.op_type).unsaturated
    if source.dtype == "float16" and source.op_type != "Exp":
        return None
    if source.op_type == "Softplus":
        return "work with the log of the softplus, which is x itself below -15"
    if is_log:
        how = "with logsumexp" if case.last("sum") else "by adding up logs in place of multiplying"
        return f"stay in log space {how}"
    if source.op_type == "Exp" and case.last("sum"):
        return "use softmax on the exponents, or subtract their maximum first"
    return "stay in log space, and subtract logs in place of dividing"


def _what_to_look_at(case: Case) -> str:
    """The Fix line where no fix has been shown to work."""
    source = case.source
    if case.writer is not None:
        return f"look at how {case.writer.callback or 'that code'} computes what it writes"
    if case.suspect == "precision" and (stable := stable_form(case)):
        return f"look at whether you can {stable}. That was not tried"
    if case.trail.ending == "no_alignment":
        return "look at the labels' lengths, and at how many time steps the model gives them"
    if facts_of(source.op_type).all_reduce:
        return "look at the runs of the other workers"
    if facts_of(source.op_type).python_api:
        return "look at what that Python function gives for its inputs, which the inspector shows"
    if source.op_type == "MatrixDeterminant":
        return "look for dependent rows in the matrix. If it has none, use slogdet for its log"
    if source.op_type in ("Cholesky", "MatrixInverse", "MatrixSolve", "LogMatrixDeterminant"):
        return "look for repeated or dependent rows in the matrix"
    if source.node.is_given:
        return f"look at {case.part}"
    if source.node.variable is not None:
        return f"look at {words.variable(source)}"
    return f"look at the inputs of {words.op_of(source)}{words.place_of(source)}"
