"""Find out which steps of a window went wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import tensorflow as tf

from tfinspect.execute import missing
from tfinspect.execute.executable import Rerun
from tfinspect.execute.variables import non_finite, worsened
from tfinspect.monitor import symptoms
from tfinspect.monitor.forward import Agreement, Visit, visits
from tfinspect.monitor.window import Fault, Sign, Window
from tfinspect.record import Harm, Symptom


def faults(window: Window) -> Iterator[Fault]:
    """The faulty steps, in order.

    Two things need a step: each sign in the results, and each variable that is spoilt at the
    window's end. The run forward goes only as far as it takes to account for them all.
    """
    unexplained = dict(window.spoilt)
    last_sign = max(window.signs, default=-1)
    answered: set[range] = set()
    for visit in visits(window):
        ran = visit.ran
        sign = _sign_of(visit, window.signs.get(ran.group[-1]), ran.group in answered)
        ruined = _ruined_by(visit, unexplained, window)
        if ruined or (sign and not sign.symptom.is_only_in_batch):
            answered.add(ran.group)
        if sign or ruined:
            unexplained = {path: nan for path, nan in unexplained.items() if path not in ruined}
            yield _fault(visit, sign, ruined, window)
        if not unexplained and ran.position.number >= last_sign:
            return
        if sign and sign.symptom.raised:
            return


def _sign_of(visit: Visit, of_group: Sign | None, is_answered: bool) -> Sign | None:
    """Only the last step of a group has results, so a sign there may be any member's."""
    ran = visit.ran
    if of_group is None or len(ran.group) == 1:
        return of_group
    is_last = ran.position.number == ran.group[-1]
    if of_group.symptom.raised:
        if isinstance(visit.rerun, tf.errors.InvalidArgumentError):
            return of_group
    elif visit.agreement and isinstance(visit.rerun, Rerun):
        own = symptoms.sign_in(ran.job, visit.rerun.outputs)
        if own is not None and (is_answered or not is_last or not own.symptom.is_only_in_batch):
            return own
    if of_group.symptom.is_only_in_batch:
        return of_group if missing.in_batch(ran.job, ran.tapped) else None
    # If no member shows the sign again, the last one answers for it.
    return of_group if is_last and (of_group.symptom.raised or not is_answered) else None


def _ruined_by(visit: Visit, unexplained: Mapping[str, bool], window: Window) -> dict[str, bool]:
    """Which of the spoilt variables this step spoilt, each with whether it holds a NaN."""
    if not unexplained:
        return {}
    is_last = visit.ran is window.steps[-1]
    if visit.agreement is Agreement.DRIFTED:
        # No step can be told from another. The first with a sign, or else the last, stands for it.
        return dict(unexplained) if is_last or visit.ran.position.number in window.signs else {}
    if is_last and window.edited_since.isdisjoint(unexplained):
        after = dict(unexplained)  # These are the real variables, so no rerun is needed.
    else:
        after = non_finite({path: visit.after[path] for path in unexplained})
    ruined = worsened(non_finite({path: visit.before[path] for path in after}), after)
    # A rerun can meet a NaN of its own. The real results of this step or the next one show that.
    if ruined and visit.next and visit.next.agreement_after is Agreement.DRIFTED:
        return {}
    return ruined


def _fault(visit: Visit, sign: Sign | None, ruined: Mapping[str, bool], window: Window) -> Fault:
    symptom, signature = sign or (Symptom(), symptoms.dirty_inputs(visit.ran.job))
    uses = {path: window.variables[path].use for path in ruined}
    harms = (Harm(use.role, path, ruined[path], None, use.is_buffer) for path, use in uses.items())
    drifted = visit.agreement is Agreement.DRIFTED
    symptom = replace(symptom, harms=(*symptom.harms, *harms), drifted=drifted)
    return Fault(replace(visit.moment, finite=symptom.is_only_in_batch), symptom, signature)
