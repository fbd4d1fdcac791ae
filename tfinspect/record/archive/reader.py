"""Reads a saved run. All of it is checked and held in memory, so the file may change later."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tfinspect.record.archive import codec
from tfinspect.record.archive.arrays import ArrayReader
from tfinspect.record.archive.container import MAX_BYTES, PathLike, reading
from tfinspect.record.archive.layout import RUN, RunFile, StepFile, step_member
from tfinspect.record.call import Call
from tfinspect.record.dump import Dump
from tfinspect.record.step import NotKeptError, Source, Step
from tfinspect.record.summary import Array
from tfinspect.record.trace import Trace

T = TypeVar("T")


def load(path: PathLike, max_bytes: int = MAX_BYTES) -> tuple[Source, tuple[str, ...]]:
    """The record and the ignored layers. Raises `ArchiveError` for a file that it refuses."""
    with reading(path, max_bytes) as container:
        run = codec.decode(RunFile, container.read_json(RUN))
        source = SavedSource(run.calls, run.memory)
        arrays = ArrayReader(container)
        for position in range(run.step_count):
            source.add(codec.decode(StepFile, container.read_json(step_member(position))), arrays)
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

    def add(self, saved: StepFile, arrays: ArrayReader) -> None:
        step = codec.decode(Step, saved.step, source=self, owner=_at(self.calls, saved.call))
        self.steps.append(step)
        if saved.batch is not None:
            self._batches[step] = arrays.get_nest(saved.batch)
        if saved.trace is None:
            return
        dumps = tuple(
            codec.decode(Dump, fields, step=step, index=index, node=_at(saved.nodes, node))
            for index, (node, fields) in enumerate(saved.dumps)
        )
        self._traces[step] = codec.decode(Trace, saved.trace, dumps=dumps)
        _check_links(self._traces[step])
        for index, stored in saved.values.items():
            self._values[_at(dumps, index)] = arrays.get(stored)

    def refresh(self) -> None:
        """A saved run does not grow."""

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

    def can_restore(self, step: Step) -> bool:
        return False

    def restore(self, step: Step) -> None:
        raise NotKeptError("A saved run has no model, so there are no weights to restore.")


def _at(items: Sequence[T], position: int) -> T:
    if not 0 <= position < len(items):
        raise ValueError(f"it refers to entry {position} of a list of {len(items)}")
    return items[position]


def _check_links(trace: Trace) -> None:
    """A link to nowhere would otherwise fail much later, far from the file that caused it."""

    def check(items: Sequence[object], positions: Iterable[int]) -> None:
        for position in positions:
            _at(items, position)

    for dump in trace.dumps:
        check(trace.dumps, dump.input_indexes)
        check(trace.births, dump.births)
    for birth in trace.births:
        check(trace.dumps, [birth.dump])
        check(trace.births, birth.parents)
    check(trace.dumps, (harm.dump for harm in trace.harms if harm.dump is not None))
    check(trace.dumps, (fault.dump for fault in trace.index_faults))
