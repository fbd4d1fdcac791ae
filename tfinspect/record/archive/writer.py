"""Writes a run's record to a file."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tfinspect.record import Dump, Node, NotKeptError, Source, Step, Trace
from tfinspect.record.archive.arrays import ArrayWriter, extended_dtypes
from tfinspect.record.archive.container import PathLike, write_json, writing
from tfinspect.record.archive.layout import RUN, STEP, RunFile, StepFile, encode


def save(
    source: Source,
    ignored: tuple[str, ...],
    path: PathLike,
    origins: Collection[Dump] = (),
    starts: Sequence[Step] = (),
) -> None:
    """Replays every recorded step, and keeps the values nearest `origins` within the budget.

    It also keeps what the steps in `starts` began from, for as many as fit into the budget.
    """
    with writing(path) as archive:
        steps, calls = list(source.steps), list(source.calls)
        traces = {}
        for step in steps:
            with suppress(NotKeptError):
                traces[step] = step.trace
        chosen = _values_to_keep(traces, origins, source.memory)
        write_json(archive, RUN, encode(RunFile(ignored, source.memory, calls, len(steps))))
        arrays = ArrayWriter(archive)
        begun = _with_starts(source, starts, arrays)
        for position, step in enumerate(steps):
            trace, batch = traces.get(step), None
            with suppress(NotKeptError):
                batch = arrays.add_nest(step.batch)
            nodes: dict[Node, int] = {}
            dumps, values = [], {}
            # In order of execution: a source recomputes a value together with those after it.
            for dump in trace.dumps if trace else ():
                dumps.append((nodes.setdefault(dump.node, len(nodes)), dump))
                if dump in chosen:
                    with suppress(NotKeptError):
                        values[dump.index] = arrays.add(dump.get_tensor())
            call, start = calls.index(step.owner), begun.get(step, {})
            saved = StepFile(call, step, trace, [*nodes], dumps, values, batch, **start)
            write_json(archive, STEP.format(position), encode(saved))


def _with_starts(source: Source, steps: Sequence[Step], arrays: ArrayWriter) -> dict[Step, Any]:
    """For each step, the fields of its `StepFile` that say what it started from."""
    fields, needed = dict[Step, Any](), 0
    for step in dict.fromkeys(steps):
        with suppress(NotKeptError):
            start = source.start(step)
            needed += start.size
            fields[step] = {"start_size": needed}
            if needed <= source.memory:
                fields[step]["variables"] = {p: arrays.add(a) for p, a in start.variables.items()}
                fields[step]["random_draws"] = list(map(arrays.add, start.random_draws))
    return fields


def _values_to_keep(
    traces: Mapping[Step, Trace], origins: Collection[Dump], memory: int
) -> set[Dump]:
    """The dumps whose values go into the file: those nearest to a fault, within `memory`.

    Steps with an error come first. A value that does not fit is passed over for smaller ones.
    """
    chosen = set()
    for step in sorted(traces, key=lambda step: step.symptom is None):
        trace = traces[step]
        sizes = [_size(dump) for dump in trace.dumps]
        starts = [dump.index for dump in origins if dump.step is step]
        distances = _distances(trace, starts or [birth.dump for birth in trace.births])
        for _, size, index in sorted(zip(distances, sizes, range(len(sizes)), strict=True)):
            if size <= memory:
                memory -= size
                chosen.add(trace.dumps[index])
    return chosen


def _distances(trace: Trace, starts: list[int]) -> list[int]:
    """How many ops lie between each dump and the nearest start, upstream or downstream."""
    far = len(trace.dumps)
    distances = [far] * far
    for index in starts:
        distances[index] = 0
    queue = deque(starts)
    while queue:
        index = queue.popleft()
        for neighbour in (*trace.dumps[index].input_indexes, *trace.consumers_of(index)):
            if distances[neighbour] == far:
                distances[neighbour] = distances[index] + 1
                queue.append(neighbour)
    return distances


def _size(dump: Dump) -> int:
    try:
        if dump.dtype == "string":
            return sum(8 + len(string) for string in dump.get_tensor().flat)
        return dump.summary.size * np.dtype(extended_dtypes().get(dump.dtype, dump.dtype)).itemsize
    except (NotKeptError, TypeError):  # NumPy does not know TensorFlow's quantised types.
        return 8 * dump.summary.size
