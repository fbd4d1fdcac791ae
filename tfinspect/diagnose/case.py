"""A fault with its trail: what the "Why" and "Fix" lines are written from."""

from dataclasses import dataclass

from tfinspect.diagnose import words
from tfinspect.diagnose.words import number
from tfinspect.record import Birth, Dump, IndexFault, Trace, Trail
from tfinspect.record.ops import Accepts, facts_of


@dataclass(frozen=True)
class Case:
    trace: Trace
    trail: Trail
    fault: Birth | IndexFault

    @property
    def dumps(self) -> tuple[Dump, ...]:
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

    def batch_part(self, name: str) -> Dump | None:
        """The tensor of the batch with this name, such as `y`."""
        return next((d for d in self.trace.dumps if d.node.is_given and d.node_name == name), None)

    def last(self, *passes: str) -> Dump | None:
        """The op of these kinds that is nearest to the failing one."""
        kinds = (d for d in self.dumps[-2::-1] if facts_of(d.op_type).passes in passes)
        return next(kinds, None)


def is_linear(dump: Dump) -> bool:
    """Whether it is what a layer such as `Dense` gives before its activation."""
    return dump.op_type == "BiasAdd" or facts_of(dump.op_type).passes == "weighted"
