"""A fault with its trail, and the cause that the trail suggests. Experiments then test that."""

import re
from dataclasses import dataclass, replace

from tfinspect.diagnose import words
from tfinspect.diagnose.origin import Blame
from tfinspect.diagnose.roles import upstream
from tfinspect.diagnose.words import number
from tfinspect.record import Birth, Cause, Check, Dump, Hop, IndexFault, Trace, Trail, Writer
from tfinspect.record.ops import Accepts, facts_of
from tfinspect.record.trail import Claim

_WRITTEN_MASK = re.compile(r"\b(where|select|boolean_mask|\w+_no_nan|xlogy|xdivy)\s*\(")


@dataclass(frozen=True)
class Case:
    """One fault of a replayed step, with all that the Why and Fix lines are made from."""

    trace: Trace
    trail: Trail
    fault: Birth | IndexFault
    dropper: Dump | None = None
    """The op, such as a `where`, that keeps the value out of the results but not the gradient."""
    writer: Writer | None = None
    """What wrote the variable at the trail's source between steps."""

    @property
    def suspect(self) -> Cause | None:
        """The cause that the trail suggests."""
        if self.dropper is not None:
            return "slope"
        return "callback" if self.writer is not None else self.trail.cause

    def proof(self, claim: Claim) -> Check | None:
        """The experiment that bore out a claim, if one did."""
        return next((c for c in self.fault.checks or () if c.claim == claim and c.cured), None)

    @property
    def dumps(self) -> tuple[Dump, ...]:
        """The trail's tensors, from the source to the output of the op that failed."""
        return tuple(self.trace.dumps[hop.dump] for hop in self.trail.hops)

    @property
    def source(self) -> Dump:
        return self.dumps[0]

    @property
    def failing(self) -> Dump:
        return self.dumps[-1]

    @property
    def value(self) -> float:
        """The unfit element of the source."""
        return self.trail.hops[0].value

    @property
    def operand(self) -> float:
        """What the failing op got."""
        return self.trail.hops[-2:][0].value

    @property
    def is_unchanged(self) -> bool:
        """Whether the failing op got the source's value as it was."""
        if self.last("test"):
            return False
        return all(number(hop.value) == number(self.value) for hop in self.trail.hops[:-1])

    @property
    def accepts(self) -> Accepts:
        """The range that the failing op takes."""
        return facts_of(self.failing.op_type).accepts or Accepts()

    @property
    def is_index(self) -> bool:
        """Whether the operand is an index or a label that is out of range."""
        takes_indices = facts_of(self.failing.op_type).indexing is not None
        return takes_indices and self.trail.unfit in ("low", "high")

    @property
    def part(self) -> str:
        """For a source in the batch, its name. A column is named only if a swap bore it out."""
        evidence, name = self.fault.evidence, self.source.node_name.partition("/")[0]
        if evidence and evidence.part == "class_weight" and name == "sample_weight":
            return evidence.part
        if evidence and evidence.part == name and evidence.value == self.value:
            is_one = self.is_unchanged or len(evidence.columns or ()) == 1
            return words.in_columns(evidence) if is_one else name
        if name != "record":
            return name
        within = self.source.node_name.partition("/")[2]
        is_argument = within and self.source.op_type == "Placeholder"
        return f"the record's {within}" if is_argument else "the record"

    def last(self, *passes: str) -> Dump | None:
        """The op of these kinds that is nearest to the failing one."""
        kinds = (d for d in self.dumps[-2::-1] if facts_of(d.op_type).passes in passes)
        return next(kinds, None)


def case_of(trace: Trace, fault: Birth | IndexFault, blame: Blame | None = None) -> Case:
    """The case of a bad index, or of the birth that `blame` is about."""
    trail = (blame and _trail_of_masked_row(trace, blame)) or _trail_of(trace, fault)
    case = Case(trace, trail, fault)
    if blame and (dropper := _dropper(trace, blame)) is not None:
        return replace(case, dropper=dropper)
    if (writer := _writer_of_source(case)) is not None:
        return replace(case, writer=writer)
    if trail.ending == "variable" and case.source.phase == "metric":
        return replace(case, trail=replace(trail, ending="lost", cause=None))
    return case


def is_linear(dump: Dump) -> bool:
    """Whether it is what a layer such as `Dense` gives before its activation."""
    return dump.op_type == "BiasAdd" or facts_of(dump.op_type).passes == "weighted"


def _trail_of(trace: Trace, fault: Birth | IndexFault) -> Trail:
    """A run of an earlier release has none, and an edited file may have one that leads nowhere."""
    trail = fault.trail
    if trail and trail.hops and all(0 <= hop.dump < len(trace.dumps) for hop in trail.hops):
        return trail
    if isinstance(fault, Birth) and fault.source == "input":
        return Trail((Hop(fault.dump, fault.element, fault.result),), "batch", "data")
    element = fault.element if isinstance(fault, Birth) else ()
    return Trail((Hop(fault.dump, element, 0.0),), "lost")


def _trail_of_masked_row(trace: Trace, blame: Blame) -> Trail | None:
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
    if not own or born.phase == "weights" or _harms_directly(trace, own):
        return None
    for dump in trace.dumps:
        is_clean = dump.phase in ("forward", "loss") and own.isdisjoint(dump.births)
        reads = [read for read in dump.inputs if not own.isdisjoint(read.births)]
        if is_clean and reads and _is_meant_to_drop(dump, reads[0], born):
            return dump
    return None


def _is_meant_to_drop(dump: Dump, read: Dump, born: Dump) -> bool:
    """Whether the op is the user's mask. A ReLU, or Keras's `where`, loses a NaN by chance."""
    facts, site = facts_of(dump.op_type), dump.node.site
    if facts.passes == "bound":
        return facts.flow == "each" and not read.summary.nan and not born.node.is_given
    if facts.indexing and facts.flow == "move":  # As in `boolean_mask`, after some arithmetic.
        indices = (earlier for ids in dump.inputs[1:2] for earlier in (ids, *ids.inputs))
        return bool(site) and dump.phase == "loss" and any(d.op_type == "Where" for d in indices)
    is_written = site is not None and (_WRITTEN_MASK.search(site.text) or not site.text)
    return facts.drops and bool(is_written)


def _harms_directly(trace: Trace, births: set[int]) -> bool:
    """Whether these births reach a harm in the replay without going through the backward pass.

    The real step's loss may have been finite all the same, if a fused kernel made a number of them.
    """
    starts = {trace.births[number].dump for number in births}
    harmed = (trace.dumps[harm.dump] for harm in trace.harms if harm.dump is not None)
    on_the_way = upstream(
        harmed, lambda dump: dump.phase != "backward" and not births.isdisjoint(dump.births)
    )
    return any(dump.index in starts for dump in on_the_way)
