"""The JSON members of a saved run. Writer and reader share these, so they cannot drift apart."""

from dataclasses import dataclass, field
from typing import Any

from tfinspect.record.archive.arrays import Stored
from tfinspect.record.call import Call
from tfinspect.record.node import Node

RUN = "run.json"


def step_member(position: int) -> str:
    return f"steps/{position}.json"


@dataclass(frozen=True)
class RunFile:
    ignored: tuple[str, ...]
    memory: int
    calls: list[Call]
    step_count: int


@dataclass(frozen=True)
class StepFile:
    """`step`, `trace` and each of `dumps` hold a record's fields, less its links to others."""

    call: int
    """A position in `RunFile.calls`."""
    step: Any
    trace: Any = None
    """`None` if the step could not be replayed."""
    nodes: list[Node] = field(default_factory=list)
    dumps: list[tuple[int, Any]] = field(default_factory=list)
    """Each with its position in `nodes`."""
    values: dict[int, Stored] = field(default_factory=dict)
    """By the dump's index."""
    batch: Any = None
