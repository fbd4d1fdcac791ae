"""Walk back from the harm, along the non-finite values that really flowed, to their birth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tfinspect.diagnose.roles import upstream
from tfinspect.record import Harm, Step, Symptom, Trace

IsIgnored = Callable[[str | None], bool]


@dataclass(frozen=True)
class Blame:
    """A birth that is held to be an origin, with the harms that its value reached."""

    birth: int
    harms: tuple[Harm, ...]
    became_nan: int | None = None
    """The birth of the NaN that this infinity was turned into."""
    intended: bool = False
    """It is an ignored layer's infinity, and nothing else is to blame."""


def is_intended(trace: Trace, birth: int, is_ignored: IsIgnored) -> bool:
    """Whether a birth is an infinity in a layer that the user has marked as ignored."""
    born = trace.births[birth]
    return not born.nan and is_ignored(trace.dumps[born.dump].layer_path)


def real_harms(step: Step) -> list[Harm]:
    """The harms of the replay that the real step did too, whether or not its results show them."""
    trace, symptom = step.trace, step.symptom or Symptom()
    names = {harm.name for harm in symptom.harms} if trace.reproduces(symptom) else set()
    # A step's results cannot show a decision, so there the replay has the last word.
    trusted = step.finite or symptom.decided or symptom.raised or symptom.nan_in_batch
    shown = {"check": symptom.raised, "decision": trusted}
    harms = [harm for harm in trace.harms if shown.get(harm.role, harm.name in names)]
    if not trusted or symptom.raised:
        return harms
    told = {birth for harm in harms for birth in trace.births_of(harm)}
    return harms + [harm for harm in trace.swallowed if told.isdisjoint(harm.births or ())]


def blames(trace: Trace, harms: Sequence[Harm], is_ignored: IsIgnored) -> list[Blame]:
    """The origins of a step's harms.

    There is one for the loss, the weights and the results together, and then one for each other
    fault.
    """
    grave = [harm for harm in harms if harm.role not in ("metric", "decision")]
    groups = [(grave, False), ([harm for harm in harms if harm.role == "decision"], False)]
    groups += [([harm], True) for harm in grave if harm.nan and harm.role == "prediction"]
    groups += [([harm], False) for harm in harms if harm.role == "metric"]
    found, explained = [], set[int]()
    for group, infinities in groups:
        suspects = list(_suspects(trace, group, infinities, is_ignored))
        if suspects and explained.isdisjoint(suspect.birth for suspect in suspects):
            first = min(suspects, key=lambda s: (s.intended, s.birth, s.became_nan is None))
            reached = tuple(dict.fromkeys(s.harms[0] for s in suspects if s.birth == first.birth))
            found.append(Blame(first.birth, reached, first.became_nan, first.intended))
        explained.update(suspect.birth for suspect in suspects)
    found = [blame for blame in found if not any(_follows(trace, blame, other) for other in found)]
    found += _other_missing_values(trace, harms, found)
    return sorted(found, key=lambda blame: (blame.harms[0].role == "metric", blame.birth))


def _follows(trace: Trace, blame: Blame, earlier: Blame) -> bool:
    """Whether a fault lies in the rows of a NaN that an op made a number of, and after that op.

    XLA's max pooling, for one, gives -inf for a window of NaNs. That is no fault of its own.
    """
    birth, first, ended = trace.births[blame.birth], trace.births[earlier.birth], earlier.harms[0]
    if ended.role != "decision" or ended.dump is None or birth.dump <= ended.dump:
        return False
    if not (birth.rows and set(birth.rows) <= set(first.rows or ())):
        return False
    later = {ended.dump}
    for dump in trace.dumps[ended.dump : birth.dump + 1]:
        if not later.isdisjoint(dump.input_indexes):
            later.add(dump.index)
    return birth.dump in later


def _other_missing_values(
    trace: Trace, harms: Sequence[Harm], blamed: Sequence[Blame]
) -> Iterator[Blame]:
    """A blame for each further NaN of the batch that did harm, in a row that none is about yet."""
    births = [trace.births[blame.birth] for blame in blamed]
    places = {trace.dumps[birth.dump].node.place for birth in births}
    rows = {row for birth in births for row in birth.rows or ()}
    for number, birth in enumerate(trace.births):
        node = trace.dumps[birth.dump].node
        if birth.source != "input" or not birth.nan or node.place in places:
            continue
        reached = tuple(harm for harm in harms if number in trace.births_of(harm))
        if reached and not (birth.rows and rows.issuperset(birth.rows)):
            places.add(node.place)
            rows.update(birth.rows or ())
            yield Blame(number, reached)


def _suspects(
    trace: Trace, harms: Sequence[Harm], infinities: bool, is_ignored: IsIgnored
) -> Iterator[Blame]:
    """The births that reached these harms. With `infinities`, those that a NaN would hide."""
    for harm in harms:
        for number in trace.births_of(harm):
            birth = trace.births[number]
            if birth.nan != (harm.nan and not infinities):
                continue
            if is_intended(trace, number, is_ignored):
                if harm.role not in ("prediction", "output") and not harm.is_buffer:
                    yield Blame(number, (harm,), intended=True)
                continue
            parents = [p for p in birth.parents if not is_intended(trace, p, is_ignored)]
            yield from (Blame(parent, (harm,), became_nan=number) for parent in parents)
            if not parents:
                yield Blame(number, (harm,))


def carriers(trace: Trace, blame: Blame) -> frozenset[int]:
    """The dumps that carried the value from its birth to the harm."""
    carried = {
        n for n, b in enumerate(trace.births) if n == blame.birth or blame.birth in b.parents
    }
    harmed = (trace.dumps[harm.dump] for harm in blame.harms if harm.dump is not None)
    on_the_way = upstream(harmed, lambda dump: not carried.isdisjoint(dump.births))
    return frozenset(dump.index for dump in on_the_way) | {trace.births[blame.birth].dump}
