"""What the replay of one step found out."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from tfinspect.record.dump import Dump
from tfinspect.record.ops import facts_of
from tfinspect.record.trail import Check, Trail

if TYPE_CHECKING:
    from tfinspect.record.step import Symptom

Role = Literal["loss", "metric", "prediction", "output", "weight", "optimizer", "decision", "check"]


@dataclass(frozen=True, slots=True)
class Harm:
    """A result or a variable that a step left non-finite.

    Or the operand of an op, named by its type, at which a non-finite value ended: a "decision",
    such as an argmax, whose result was used, or a "check" of the user's that raised.
    """

    role: Role
    name: str
    nan: bool
    """Whether it holds a NaN, and not only infinities."""
    dump: int | None = None
    """Its dump in a replay. `None` in a symptom, which describes the real step."""
    is_buffer: bool = False
    """A variable that no optimizer trains. An ignored layer may keep infinities there."""
    births: tuple[int, ...] | None = None
    """Those of the dump's births that did the harm, if not all of them did."""
    times_zero: tuple[int, ...] = ()
    """Those of the dump's births that reach it only through a product with 0."""

    @property
    def ruins(self) -> bool:
        return self.role in ("weight", "optimizer")


@dataclass(frozen=True, slots=True)
class Evidence:
    """What the user's own data says about some rows of a batch."""

    samples: tuple[int, ...] | None = None
    """Positions in the arrays that the user passed."""
    labels: tuple[str, ...] | None = None
    """A frame's index labels for those samples, where they differ from the positions."""
    part: str | None = None
    """The argument concerned: `x`, `y`, `sample_weight`, `x[1]`, `x["age"]`."""
    columns: tuple[int | str, ...] | None = None
    value: float | None = None
    """The offending value in the first such sample and column."""
    outlier: bool = False
    """The value does not reach the op directly, but stands far from the rest of its column."""
    condition: str | None = None
    """What `affected` counts, to follow the verb "have": `a 0`, `a negative value`."""
    affected: int | None = None
    total: int | None = None
    sources: tuple[str, ...] | None = None
    """For samples that are not in a frame, the names by which their owner knows them."""
    given: tuple[tuple[str, str], ...] = ()
    """The first sample's columns and values as text. A line of a file is one unnamed column."""
    untraced: str | None = None
    """A sentence on why the rows could not be followed all the way back to their records."""
    may_be_computed: bool = False
    """A value that arrived with the batch may have been stored, or made by the pipeline."""
    of_image: bool = False
    """The part holds images, so its columns are channels."""


@dataclass(frozen=True, slots=True)
class Birth:
    """Non-finite elements of an op's output that no input handed to it as they are."""

    dump: int
    result: float
    """The value of the first such element: NaN or an infinity."""
    source: Literal["op", "input", "variable", "constant"] = "op"
    parents: tuple[int, ...] = ()
    """For a NaN made out of infinities, the births of those infinities."""
    count: int = 1
    element: tuple[int, ...] = ()
    operands: tuple[float, ...] = ()
    """For an elementwise op, its inputs at `element`. For a softmax or a reduction, the least
    and the greatest of the values that went into `element`. Otherwise empty."""
    rows: tuple[int, ...] | None = None
    cells: tuple[tuple[int, int], ...] = ()
    """The (batch tensor, column) pairs that the elements were computed from directly."""
    evidence: Evidence | None = None
    dropped: int = 0
    """How many more elements were born here, and did no harm. The other fields leave them out."""
    trail: Trail | None = None
    checks: tuple[Check, ...] | None = None
    """The experiments on it. `None` if it has no trail, or was saved by a release without any."""

    @property
    def nan(self) -> bool:
        return self.result != self.result


@dataclass(frozen=True, slots=True)
class IndexFault:
    """Indices of one op that lie outside `0 .. bound - 1`."""

    dump: int
    """The op's output or, where the kernel raised, an empty dump that stands for it."""
    value: int
    bound: int
    count: int
    rows: tuple[int, ...] | None = None
    cells: tuple[tuple[int, int], ...] = ()
    evidence: Evidence | None = None
    of_segments: bool = False
    """Whether the indices are segment ids, for an op that takes both kinds."""
    trail: Trail | None = None
    checks: tuple[Check, ...] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The record of one replayed step."""

    dumps: tuple[Dump, ...]
    births: tuple[Birth, ...] = ()
    """In order of execution."""
    harms: tuple[Harm, ...] = ()
    index_faults: tuple[IndexFault, ...] = ()
    rewritten: bool = False
    """The harm came back only with values from the compiled step: a rewrite changed the sums."""
    notes: tuple[str, ...] = ()
    """Sentences on what the record lacks, such as skipped iterations or an op that failed."""

    def reproduces(self, symptom: "Symptom") -> bool:
        """Whether the replay did the gravest kind of harm that the real step did."""
        gravest = [harm for harm in symptom.harms if harm.role != "metric"] or symptom.harms
        return not {h.name for h in self.harms}.isdisjoint(harm.name for harm in gravest)

    def births_of(self, harm: Harm) -> tuple[int, ...]:
        held = () if harm.dump is None else self.dumps[harm.dump].births
        return tuple(birth for birth in held if harm.births is None or birth in harm.births)

    @cached_property
    def decides_on_nan(self) -> bool:
        """Whether an op such as an argmax met a NaN, whatever became of its result."""
        return any(
            self.dumps[dump.input_indexes[0]].summary.nan
            for dump in self.dumps
            if facts_of(dump.op_type).decision and dump.input_indexes and "int" in dump.dtype
        )

    @cached_property
    def swallowed(self) -> tuple[Harm, ...]:
        """The harms that count even if the real step's results were finite.

        Op by op a NaN reaches them, so the compiled step must have made a number of it, as a fused
        ReLU does. That holds for a NaN of the batch, and for one that passed through such an op.
        It does not hold where a product with 0, as with a sample's weight, takes the number away.
        """
        suspects = {n for n, birth in enumerate(self.births) if birth.source == "input"}
        for dump in self.dumps:
            if dump.births and facts_of(dump.op_type).swallows and dump.phase == "forward":
                suspects.update(dump.births)
        harms = [harm for harm in self.harms if harm.role not in ("decision", "check")]
        found, in_results = [], set[int]()
        for harm in sorted(harms, key=lambda harm: harm.ruins):
            held = {n for n in self.births_of(harm) if n in suspects and self.births[n].nan}
            if harm.ruins:  # The gradients of a loss with finite terms would be finite too.
                held -= in_results
            else:
                in_results |= held
            if births := tuple(sorted(held.difference(harm.times_zero))):
                found.append(replace(harm, births=births))
        return tuple(found)

    @cached_property
    def harmful_births(self) -> frozenset[int]:
        """The births whose values reached a harm, as they were or turned into NaN."""
        reached = {birth for harm in self.harms for birth in self.births_of(harm)}
        return frozenset(reached.union(*(self.births[birth].parents for birth in reached)))

    @property
    def faults(self) -> list[Birth | IndexFault]:
        """The harmful births, then the bad indices."""
        return [*(self.births[number] for number in self.harmful_births), *self.index_faults]

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        readers = defaultdict(list)
        for dump in self.dumps:
            for index in dict.fromkeys(dump.input_indexes):
                readers[index].append(dump.index)
        return dict(readers)
