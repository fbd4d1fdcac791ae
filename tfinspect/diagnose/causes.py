"""Settle a fault's cause, from its trail and from what else the run has seen."""

from dataclasses import replace
from typing import NamedTuple

from tfinspect.diagnose import fixes, why
from tfinspect.diagnose.case import Case
from tfinspect.diagnose.origin import Blame
from tfinspect.record import Birth, Cause, Dump, Hop, IndexFault, Trace, Trail, Writer
from tfinspect.record.ops import facts_of

_DROPPING = frozenset({"MulNoNan", "DivNoNan", "Xlogy", "Xdivy"})


class Account(NamedTuple):
    """The fields of a finding that say why, and what to do."""

    cause: Cause | None
    why: str
    fix: str
    trail: tuple[Dump, ...] = ()
    elements: tuple[tuple[int, ...], ...] = ()


def of_birth(trace: Trace, birth: Birth, blame: Blame) -> Account:
    case = Case(trace, _of_masked_row(trace, blame) or _trail_of(trace, birth), birth)
    if (dropper := _dropper(trace, blame)) is not None:
        return _account(case, "slope", why.dropped(case, dropper), fixes.dropped(case, dropper))
    return _by_trail(case)


def of_index(trace: Trace, fault: IndexFault) -> Account:
    return _by_trail(Case(trace, _trail_of(trace, fault), fault))


def of_writer(writer: Writer) -> Account:
    return Account("callback", f"{why.written(writer)}.", f"{fixes.written(writer)}.")


def _by_trail(case: Case) -> Account:
    if (writer := _writer_of_source(case)) is not None:
        return _account(case, "callback", why.written(writer, case), fixes.written(writer, case))
    if case.trail.ending == "variable" and case.source.phase == "metric":
        case = Case(case.trace, replace(case.trail, ending="lost", cause=None), case.fault)
    return _account(case, case.trail.cause, why.of(case), fixes.of(case))


def _account(case: Case, cause: Cause | None, reason: str, fix: str) -> Account:
    elements = tuple(hop.element for hop in case.trail.hops)
    return Account(cause, reason and f"{reason}.", f"{fix}.", case.dumps, elements)


def _trail_of(trace: Trace, fault: Birth | IndexFault) -> Trail:
    """A run of an earlier release has none, and an edited file may have one that leads nowhere."""
    trail = fault.trail
    if trail and trail.hops and all(0 <= hop.dump < len(trace.dumps) for hop in trail.hops):
        return trail
    if isinstance(fault, Birth) and fault.source == "input":
        return Trail((Hop(fault.dump, fault.element, fault.result),), "batch", "data")
    element = fault.element if isinstance(fault, Birth) else ()
    return Trail((Hop(fault.dump, element, 0.0),), "lost")


def _of_masked_row(trace: Trace, blame: Blame) -> Trail | None:
    """A mask's -inf is not at fault if it fails only where there is nothing left to attend to."""
    birth = trace.births[blame.birth]
    is_log_of_mask = trace.dumps[birth.dump].op_type == "Log" and birth.operands == (0,)
    if blame.became_nan is None or not (birth.source == "constant" or is_log_of_mask):
        return None
    trail = _trail_of(trace, trace.births[blame.became_nan])
    hops = tuple(hop for hop in trail.hops if hop.dump <= birth.dump)
    if trail.ending == "all_masked" and hops and hops[-1].dump == birth.dump:
        return replace(trail, hops=hops)
    return None


def _writer_of_source(case: Case) -> Writer | None:
    """What wrote the variable at the source, unless training may have changed it since."""
    source, symptom = case.source, case.source.step.symptom
    if case.trail.ending not in ("variable", "counter") or symptom is None:
        return None
    name = source.node.variable
    writes = (d for d in case.trace.dumps if d.node.variable == name and "Assign" in d.op_type)
    if not source.summary.non_finite and any(writes):
        return None
    return next((writer for writer in symptom.writers if writer.variable == name), None)


def _dropper(trace: Trace, blame: Blame) -> Dump | None:
    """The op that keeps a value out of the results, if it does harm only through the gradient."""
    born = trace.dumps[trace.births[blame.birth].dump]
    if born.phase == "backward":  # The same op may have failed on the way forward too.
        place = (born.node.forward_op, born.layer_path, born.node.site)
        made = ((n, trace.dumps[birth.dump]) for n, birth in enumerate(trace.births))
        own = {n for n, d in made if (d.op_type, d.layer_path, d.node.site) == place}
        own = {n for n in own if trace.dumps[trace.births[n].dump].phase != "backward"}
    else:
        own = {blame.birth}
    own |= {n for n, birth in enumerate(trace.births) if not own.isdisjoint(birth.parents)}
    if not own or born.phase == "weights" or _harms_directly(trace, blame, own):
        return None
    for dump in trace.dumps:
        is_clean = dump.phase in ("forward", "loss") and own.isdisjoint(dump.births)
        reads = [read for read in dump.inputs if not own.isdisjoint(read.births)]
        if is_clean and reads and _is_meant_to_drop(dump, reads[0], born):
            return dump
    return None


def _is_meant_to_drop(dump: Dump, read: Dump, born: Dump) -> bool:
    """A pooling or a ReLU can lose a NaN too, but by accident: the NaN is still the fault."""
    facts = facts_of(dump.op_type)
    if facts.passes == "bound":
        return facts.flow == "each" and not read.summary.nan and not born.node.is_given
    if facts.indexing and facts.flow == "move":  # As in `boolean_mask`, after some arithmetic.
        return dump.phase == "loss" and any(d.op_type == "Where" for d in _index_sources(dump))
    return facts.flow == "select" or dump.op_type in _DROPPING


def _index_sources(gather: Dump) -> list[Dump]:
    return [earlier for indices in gather.inputs[1:2] for earlier in (indices, *indices.inputs)]


def _harms_directly(trace: Trace, blame: Blame, births: set[int]) -> bool:
    """Whether these births reach a harm without going through the backward pass."""
    starts = {trace.births[number].dump for number in births}
    pending, seen = [harm.dump for harm in blame.harms if harm.dump is not None], set()
    while pending:
        dump = trace.dumps[pending.pop()]
        if dump in seen or dump.phase == "backward" or births.isdisjoint(dump.births):
            continue
        if dump.index in starts:
            return True
        seen.add(dump)
        pending.extend(dump.input_indexes)
    return False
