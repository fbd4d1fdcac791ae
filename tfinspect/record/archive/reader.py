"""Reads a saved run. All of it is checked and held in memory, so the file may change later."""

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from tfinspect.record import (
    Array,
    Birth,
    Call,
    Dump,
    Harm,
    IndexFault,
    NotKeptError,
    Source,
    Start,
    Step,
    Trace,
)
from tfinspect.record.archive.arrays import ArrayReader
from tfinspect.record.archive.container import MAX_BYTES, PathLike, reading
from tfinspect.record.archive.layout import RUN, STEP, RunFile, StepFile, decode

T = TypeVar("T")

_DTYPE = re.compile(r"b?float16|float32|float64|float[468]_e\w+|(?!b?float)\w+")

_BYTES_PER_CALL = 1000
"""About what a call takes with its empty lists and dicts, which a file may leave out."""


def load(path: PathLike, max_bytes: int = MAX_BYTES) -> tuple[Source, tuple[str, ...]]:
    """The record and the ignored layers. Raises `ArchiveError` for a file that it refuses."""
    with reading(path, max_bytes) as reader:
        run = decode(RunFile, reader.read_json(RUN))
        reader.spend(_BYTES_PER_CALL * len(run.calls))
        source = SavedSource([decode(Call, call) for call in run.calls], int(run.memory))
        arrays = ArrayReader(reader)
        for position in range(run.step_count):
            source.add(decode(StepFile, reader.read_json(STEP.format(position))), arrays)
    return source, run.ignored


class SavedSource:
    """The `Source` of a loaded run. It has no model, so it neither replays nor restores."""

    active = False

    def __init__(self, calls: list[Call], memory: int) -> None:
        self.calls = calls
        self.memory = memory
        self.steps: list[Step] = []
        self._traces: dict[Step, Trace] = {}
        self._batches: dict[Step, Any] = {}
        self._values: dict[Dump, Array] = {}
        self._starts: dict[Step, Start] = {}
        self._too_large: dict[Step, int] = {}

    def add(self, saved: StepFile, arrays: ArrayReader) -> None:
        step = decode(Step, saved.step, source=self, owner=_at(self.calls, saved.call))
        self.steps.append(step)
        if saved.batch is not None:
            self._batches[step] = arrays.get_nest(saved.batch)
        if saved.start_size is not None and saved.start_size > self.memory:
            self._too_large[step] = saved.start_size
        elif saved.start_size is not None:
            variables = {path: arrays.get(stored) for path, stored in saved.variables.items()}
            self._starts[step] = Start(variables, list(map(arrays.get, saved.random_draws)))
        if saved.trace is None:
            return
        dumps = tuple(
            decode(Dump, fields, step=step, index=index, node=_at(saved.nodes, node))
            for index, (node, fields) in enumerate(saved.dumps)
        )
        self._traces[step] = decode(Trace, saved.trace, dumps=dumps)
        _check_trace(self._traces[step])
        for index, stored in saved.values.items():
            dump, value = _at(dumps, index), arrays.get(stored)
            # A value that was recomputed for the file may have come out in another shape.
            if (value.shape, value.dtype.hasobject) == (dump.shape, dump.dtype == "string"):
                self._values[dump] = value

    def refresh(self) -> None:
        """A saved run does not grow."""

    def resume(self) -> None:
        """It has no search to finish."""

    def measure_layers(self, step: Step) -> None:
        """That was done when the run was saved."""

    def has_trained_since(self, step: Step) -> bool:
        return False

    def are_weights_ruined(self, step: Step) -> bool:
        return False

    def retire(self) -> None:
        """Nothing here could be recomputed, so nothing is given back."""

    def is_replayed(self, step: Step) -> bool:
        return step in self._traces

    def trace(self, step: Step) -> Trace:
        if step not in self._traces:
            raise NotKeptError(f"Step {step.number} could not be replayed when the run was saved.")
        return self._traces[step]

    def would_recompute(self, dump: Dump) -> bool:
        return False

    def tensor(self, dump: Dump) -> Array:
        if dump not in self._values:
            raise NotKeptError(
                f"The value of {dump.tensor_name} was not kept in this saved run, only its "
                "summary. A run that is recorded with a larger `memory` saves more values."
            )
        return self._values[dump]

    def batch(self, step: Step) -> Any:
        if step not in self._batches:
            raise NotKeptError(f"The batch of step {step.number} was not kept in this saved run.")
        return self._batches[step]

    def start(self, step: Step) -> Start:
        missing = f"This saved run does not hold the weights from before step {step.number}"
        if step in self._too_large:
            mebibytes = -(-self._too_large[step] // 2**20)
            raise NotKeptError(
                f"{missing}: they did not fit into its `memory`. They are kept with "
                f"memory={mebibytes} * 2**20 (--memory {mebibytes}MiB) or more."
            )
        if step not in self._starts:
            kept = sorted(other.number for other in self._starts)
            raise NotKeptError(f"{missing}. It has those of these steps: {kept}.")
        return self._starts[step]

    def can_scan(self, step: Step) -> bool:
        return False

    def scan(self, step: Step, on_progress: object) -> Any:
        raise NotKeptError("A saved run has neither the model nor its data.")

    def can_restore(self, step: Step) -> bool:
        return False

    def restore(self, step: Step) -> None:
        raise NotKeptError(
            "A saved run has no model of its own. Pass one, as in run.restore(into=model)."
        )


def _at(items: Sequence[T], position: int | None) -> T:
    """The entry at a position that the file gives, which may be out of range."""
    if position is None or not 0 <= position < len(items):
        raise ValueError(f"it refers to entry {position} of a list of {len(items)}")
    return items[position]


def _check_trace(trace: Trace) -> None:
    """Refuse a trace that has the right types but makes no sense. It would fail much later."""
    for dump in trace.dumps:
        summary, node = dump.summary, dump.node
        counts = (summary.nan, summary.posinf, summary.neginf, summary.zero)
        fits = min(counts + dump.shape) >= 0 and sum(counts) <= summary.size
        if not fits or summary.size != math.prod(dump.shape) or not _DTYPE.fullmatch(dump.dtype):
            raise ValueError(f"{dump!r} does not fit its summary")
        if not math.isfinite(summary.min or 0) or not math.isfinite(summary.max or 0):
            raise ValueError(f"the finite values of {dump!r} have no finite range")
        if re.search("[{}]", f"{node.op_type}{node.forward_op}"):  # They go into format strings.
            raise ValueError(f"{dump!r} has no op's name")
        for index in dump.input_indexes:
            _at(range(dump.index), index)
        for birth in dump.births:
            _at(trace.births, birth)
    for number, born in enumerate(trace.births):
        for parent in born.parents:
            _at(range(number), parent)
    faults: list[Birth | Harm | IndexFault] = [*trace.births, *trace.harms, *trace.index_faults]
    for fault in faults:
        _at(trace.dumps, fault.dump)
