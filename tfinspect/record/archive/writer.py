"""Writes a run's record to a file."""

from collections.abc import Collection
from contextlib import suppress

from tfinspect.record import Dump, Node, NotKeptError, Source
from tfinspect.record.archive import budget
from tfinspect.record.archive.arrays import ArrayWriter
from tfinspect.record.archive.container import PathLike, write_json, writing
from tfinspect.record.archive.layout import RUN, STEP, RunFile, StepFile, encode


def save(
    source: Source, ignored: tuple[str, ...], path: PathLike, origins: Collection[Dump] = ()
) -> None:
    """Replays every recorded step, and keeps the values nearest `origins` within the budget."""
    with writing(path) as archive:
        steps, calls = list(source.steps), list(source.calls)
        traces = {}
        for step in steps:
            with suppress(NotKeptError):
                traces[step] = step.trace
        chosen = budget.choose(traces, origins, source.memory)
        write_json(archive, RUN, encode(RunFile(ignored, source.memory, calls, len(steps))))
        arrays = ArrayWriter(archive)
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
            saved = StepFile(calls.index(step.owner), step, trace, [*nodes], dumps, values, batch)
            write_json(archive, STEP.format(position), encode(saved))
