"""Writes a run's record to a file."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from tfinspect.record.archive import budget, codec
from tfinspect.record.archive.arrays import ArrayWriter
from tfinspect.record.archive.container import PathLike, writing
from tfinspect.record.archive.layout import RUN, RunFile, StepFile, step_member
from tfinspect.record.dump import Dump
from tfinspect.record.node import Node
from tfinspect.record.step import NotKeptError, Source
from tfinspect.record.trace import Trace


def save(
    source: Source, ignored: tuple[str, ...], path: PathLike, origins: Collection[Dump] = ()
) -> None:
    """Replays every recorded step, and keeps the values nearest `origins` within the budget."""
    with writing(path) as container:
        steps, calls = list(source.steps), list(source.calls)
        traces = {}
        for step in steps:
            with suppress(NotKeptError):
                traces[step] = step.trace
        chosen = budget.choose(traces, origins, source.memory)
        container.write_json(RUN, codec.encode(RunFile(ignored, source.memory, calls, len(steps))))
        arrays = ArrayWriter(container)
        for position, step in enumerate(steps):
            saved = StepFile(calls.index(step.owner), codec.encode(step, ("source", "owner")))
            with suppress(NotKeptError):
                saved = replace(saved, batch=arrays.add_nest(step.batch))
            if step in traces:
                saved = _with_trace(saved, traces[step], chosen, arrays)
            container.write_json(step_member(position), codec.encode(saved))


def _with_trace(saved: StepFile, trace: Trace, chosen: set[Dump], arrays: ArrayWriter) -> StepFile:
    nodes: dict[Node, int] = {}
    dumps, values = [], {}
    # In order of execution, because a source recomputes a value together with those after it.
    for dump in trace.dumps:
        node = nodes.setdefault(dump.node, len(nodes))
        dumps.append((node, codec.encode(dump, ("step", "index", "node"))))
        if dump in chosen:
            with suppress(NotKeptError):
                values[dump.index] = arrays.add(dump.get_tensor())
    rest = codec.encode(trace, ("dumps",))
    return replace(saved, trace=rest, nodes=list(nodes), dumps=dumps, values=values)
