"""What passes between a call and its monitor, apart from steps and faults."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tfinspect.execute.executable import Executable
from tfinspect.monitor.window import Moment, Ran


class Plan(NamedTuple):
    """What a call asks of its monitor."""

    wanted: frozenset[int]
    """The numbers of further steps to record."""
    memory: int
    is_familiar: Callable[[Hashable], bool]
    """Whether a step with this signature may be counted as a repeat without a closer look."""
    reads_at_once: bool = False
    """Even on an accelerator, where that makes the host wait."""
    steps_before: int = 0
    """How many steps the model has trained before this call."""


@dataclass
class Report:
    """What a monitor has found out since its last report, apart from faults."""

    step_count: int
    executables: list[Executable] = field(default_factory=list)
    """Those that have run for the first time."""
    losses: dict[int, float] = field(default_factory=dict)
    repeats: list[Hashable] = field(default_factory=list)
    """The signatures of steps that were familiar."""
    moments: list[Moment] = field(default_factory=list)
    """Steps to record, that are not known to be faulty."""
    skipped: list[int] = field(default_factory=list)
    redone: list[Ran] = field(default_factory=list)
    """The steps after a skipped one, with their new results."""
