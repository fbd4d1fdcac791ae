"""A recorded step, the trace of its replay, and the dumps in that trace.

Each of the three refers to the others, so they are defined together.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tfinspect.record.call import Call, CallKind
from tfinspect.record.faults import Birth, Harm, IndexFault, Symptom
from tfinspect.record.histogram import figure
from tfinspect.record.node import Node, Phase, layer_name
from tfinspect.record.ops import facts_of
from tfinspect.record.printing import printable
from tfinspect.record.scan import OnProgress
from tfinspect.record.summary import Array, Summary, as_real, is_numeric

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class NotKeptError(LookupError):
    """A value or a snapshot that the run does not hold and cannot recompute."""


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One batch of one call. It is replayed when its dumps are first looked at."""

    source: Source
    owner: Call
    number: int
    epoch: int | None = None
    """From 1, as Keras prints it."""
    symptom: Symptom | None = None
    order: int = field(default=0, kw_only=True)
    """Sorts steps of different calls by time."""
    finite: bool = field(default=True, kw_only=True)
    """Whether the real step's results and the variables that it started from were finite."""
    repeat_of: int | None = field(default=None, kw_only=True)
    """The number of an earlier step of its call whose symptom it showed again."""

    @property
    def call(self) -> CallKind:
        return self.owner.kind

    @property
    def trace(self) -> Trace:
        return self.source.trace(self)

    @property
    def dumps(self) -> tuple[Dump, ...]:
        """Every op output of the step, in order of execution."""
        return self.trace.dumps

    @property
    def batch(self) -> Any:
        """The step's data as NumPy arrays, nested as the model received it."""
        return self.source.batch(self)

    def __repr__(self) -> str:
        return f"<Step {self.number} of {self.call}>"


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

    def reproduces(self, symptom: Symptom) -> bool:
        """Whether the replay did the gravest kind of harm that the real step did."""
        gravest = [harm for harm in symptom.harms if harm.role != "metric"] or symptom.harms
        return not {h.name for h in self.harms}.isdisjoint(harm.name for harm in gravest)

    def births_of(self, harm: Harm) -> tuple[int, ...]:
        held = () if harm.dump is None else self.dumps[harm.dump].births
        return tuple(birth for birth in held if harm.births is None or birth in harm.births)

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

    def consumers_of(self, index: int) -> list[int]:
        """The indexes of the dumps whose ops read this one, in order of execution."""
        edges, first = self._edges, index * len(self.dumps)
        own = edges[bisect_left(edges, first) : bisect_left(edges, first + len(self.dumps))]
        return [edge - first for edge in own]

    @cached_property
    def _edges(self) -> list[int]:
        """Each reading of a dump as one number. A list for each dump would be so many objects that
        Python's garbage collector took longer than making them."""
        count = len(self.dumps)
        return sorted({read * count + d.index for d in self.dumps for read in d.input_indexes})


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Dump:
    """One output of one execution of an op. The summary is at hand; the value is fetched."""

    step: Step
    index: int
    """The position in `step.dumps`, which is the order of execution."""
    node: Node
    output_slot: int
    iterations: tuple[int, ...]
    """One count for each loop around the op, outermost first."""
    shape: tuple[int, ...]
    dtype: str
    summary: Summary
    input_indexes: tuple[int, ...] = ()
    births: tuple[int, ...] = ()
    """Positions in `Trace.births` of the non-finite values that this tensor holds."""

    @property
    def node_name(self) -> str:
        return self.node.name

    @property
    def tensor_name(self) -> str:
        return f"{self.node.name}:{self.output_slot}"

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def layer(self) -> str | None:
        return self.node.layer

    @property
    def layer_path(self) -> str | None:
        return self.node.layer_path

    @property
    def layer_label(self) -> str | None:
        """The layer as a message names it: by its path, if another layer has the same name."""
        namesakes = sum(layer_name(path) == self.layer for path in self.step.owner.layers)
        return self.layer_path if namesakes > 1 else self.layer

    @property
    def phase(self) -> Phase:
        return self.node.phase

    @property
    def iteration(self) -> int | None:
        """The count of the innermost loop, from 0, or `None` outside loops."""
        return self.iterations[-1] if self.iterations else None

    @property
    def file(self) -> str | None:
        return self.node.site.file if self.node.site else None

    @property
    def line(self) -> int | None:
        return self.node.site.line if self.node.site else None

    @property
    def inputs(self) -> tuple[Dump, ...]:
        """The dumps that the op read."""
        dumps = self.step.dumps
        return tuple(dumps[index] for index in self.input_indexes)

    @property
    def consumers(self) -> tuple[Dump, ...]:
        """The dumps of the ops that read this one."""
        trace = self.step.trace
        return tuple(trace.dumps[index] for index in trace.consumers_of(self.index))

    def get_tensor(self) -> Array:
        """The value as a read-only NumPy array, recomputed if it was not kept."""
        return self.step.source.tensor(self)

    def histogram(self) -> Figure:
        """The inspector's histogram of the value, as a Plotly figure."""
        return figure(self.get_tensor(), self.summary, self.tensor_name)

    def __repr__(self) -> str:
        loop = "" if self.iteration is None else f" iteration {self.iteration}"
        name = printable(f"{self.tensor_name}{loop} {self.op_type} {self.dtype}")
        return f"<Dump {name}{list(self.shape)}>"


def has_inf_or_nan(dump: Dump | None, tensor: Array) -> bool:
    """A predicate for `Run.find`: whether the tensor holds a NaN or an infinity."""
    if dump is not None:
        return dump.summary.non_finite > 0
    array = np.asarray(tensor)
    return is_numeric(array) and not np.isfinite(as_real(array)).all()


@dataclass(frozen=True)
class Start:
    """What a step started from, apart from its batch."""

    variables: dict[str, Array]
    """By path."""
    random_draws: list[Array]
    """What its `tf.random` ops gave, in order."""

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.variables.values(), *self.random_draws))


class Source(Protocol):
    """Where a run's record comes from: a watcher, or a saved file."""

    @property
    def memory(self) -> int:
        """The budget, in bytes, for tensor values."""

    @property
    def calls(self) -> Sequence[Call]: ...

    @property
    def steps(self) -> Sequence[Step]:
        """The recorded steps, in order of time."""

    @property
    def active(self) -> bool:
        """Whether a call is running now, or a loop of `..._on_batch` calls is open."""

    def refresh(self) -> None:
        """Check the steps that ran since the last check, if this thread may."""

    def resume(self) -> None:
        """Finish the search for a faulty step, if the user interrupted it."""

    def is_replayed(self, step: Step) -> bool:
        """Whether `trace` answers without a replay."""

    def trace(self, step: Step) -> Trace:
        """Raises `NotKeptError` if that takes a replay while another thread runs a call."""

    def would_recompute(self, dump: Dump) -> bool:
        """Whether `tensor` would begin a replay now."""

    def tensor(self, dump: Dump) -> Array:
        """Raises `NotKeptError` if the value is neither kept nor can be recomputed now."""

    def batch(self, step: Step) -> Any: ...

    def measure_layers(self, step: Step) -> None:
        """Put the step's statistics into its call's `layer_steps`, if they can be had now."""

    def start(self, step: Step) -> Start:
        """Raises `NotKeptError` if a saved run does not have it."""

    def can_scan(self, step: Step) -> bool:
        """Whether the user still holds the model and the data of the step's call."""

    def scan(self, step: Step, on_progress: OnProgress) -> Any:
        """The `Run` of a scan of that data, on the last good weights kept. It prints nothing.

        It blocks, and any thread may call it. `on_progress` can cancel it. Raises `NotKeptError`,
        with the reason and what to do, if `can_scan` is false or another thread runs a call.
        """

    def can_restore(self, step: Step) -> bool: ...

    def has_trained_since(self, step: Step) -> bool:
        """Whether restoring the step would throw away sound weights that came after it."""

    def are_weights_ruined(self, step: Step) -> bool:
        """Whether the step's model now has non-finite weights or optimizer state."""

    def restore(self, step: Step) -> None:
        """Put back the weights and optimizer state from before the step."""

    def retire(self) -> None:
        """Give back memory: a newer run has begun. Everything stays readable."""
