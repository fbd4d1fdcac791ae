"""What went wrong in a step: what the real step showed, and what its replay found."""

from dataclasses import dataclass
from typing import Literal

from tfinspect.record.call import Writer
from tfinspect.record.trail import Check, Trail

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


@dataclass(frozen=True, slots=True)
class Symptom:
    """What went wrong in the real step, as opposed to its replay."""

    harms: tuple[Harm, ...] = ()
    bad_index: bool = False
    raised: bool = False
    drifted: bool = False
    """The run forward to this step gave other results than the real steps had."""
    writers: tuple[Writer, ...] = ()
    """What last wrote each of the step's variables between steps, where anything did."""
    decided: bool = False
    """An op such as an argmax met a NaN. Only a replay can tell whether its result was used."""
    nan_in_batch: bool = False
    """The batch held a NaN. Only a replay can tell whether the step dropped it."""

    @property
    def may_be_harmless(self) -> bool:
        """Whether the results were sound, so that there is a fault only if a replay finds one."""
        return not (self.harms or self.bad_index or self.raised)

    @property
    def is_only_in_batch(self) -> bool:
        """Whether a NaN in the batch is all that was seen."""
        return self.nan_in_batch and self.may_be_harmless and not self.decided
