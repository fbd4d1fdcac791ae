"""Writes a run's record to a file."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from tfinspect.record import Dump, Node, NotKeptError, Source, Step
from tfinspect.record.archive import budget
from tfinspect.record.archive.arrays import ArrayWriter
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
        chosen = budget.choose(traces, origins, source.memory)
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
