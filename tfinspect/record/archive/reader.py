"""Reads a saved run. All of it is checked and held in memory, so the file may change later."""

from typing import Any

from tfinspect.record import Array, Call, Dump, NotKeptError, Source, Start, Step, Trace
from tfinspect.record.archive.arrays import ArrayReader
from tfinspect.record.archive.checks import at, check_trace
from tfinspect.record.archive.container import MAX_BYTES, PathLike, reading
from tfinspect.record.archive.layout import RUN, STEP, RunFile, StepFile, decode


def load(path: PathLike, max_bytes: int = MAX_BYTES) -> tuple[Source, tuple[str, ...]]:
    """The record and the ignored layers. Raises `ArchiveError` for a file that it refuses."""
    with reading(path, max_bytes) as reader:
        run = decode(RunFile, reader.read_json(RUN))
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
        step = decode(Step, saved.step, source=self, owner=at(self.calls, saved.call))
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
            decode(Dump, fields, step=step, index=index, node=at(saved.nodes, node))
            for index, (node, fields) in enumerate(saved.dumps)
        )
        self._traces[step] = decode(Trace, saved.trace, dumps=dumps)
        check_trace(self._traces[step])
        for index, stored in saved.values.items():
            dump, value = at(dumps, index), arrays.get(stored)
            # A value that was recomputed for the file may have come out in another shape.
            if (value.shape, value.dtype.hasobject) == (dump.shape, dump.dtype == "string"):
                self._values[dump] = value

    def refresh(self) -> None:
        """A saved run does not grow."""

    def resume(self) -> None:
        """It has no search to finish."""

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
