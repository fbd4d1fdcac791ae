"""What a monitor and its call hand each other, as plain data: steps, windows and faults."""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.job import Job, Outcome
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, Variables
from tfinspect.monitor.spikes import Leap
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Symptom

_orders = itertools.count()


class Position(NamedTuple):
    """Where a step stands in its call."""

    number: int
    epoch: int | None
    first_row: int
    """How many rows of the epoch came before it."""
    order: int
    """Sorts the steps of different calls by time."""


class Ran(NamedTuple):
    """One real step."""

    job: Job
    position: Position
    edits: State
    """The variables that were written from outside just before it."""
    metrics_reset: bool
    group: range
    """The numbers of the steps that ran in one execution with it, itself included."""
    outputs: Sequence[Tensor] | None
    """Only the last step of a group has results, and only if it finished."""
    tapped: Tapped

    @property
    def reruns_exactly(self) -> bool:
        """Otherwise only a snapshot taken just before it can stand for it."""
        executable = self.job.executable
        return executable.reruns_exactly and bool(self.tapped or not executable.draws)


def steps_of(outcome: Outcome, first: Position, edits: State, metrics_reset: bool) -> list[Ran]:
    """The steps of one execution."""
    group, row, steps = range(first.number, first.number + len(outcome.jobs)), first.first_row, []
    for number, job in zip(group, outcome.jobs, strict=True):
        position = Position(number, first.epoch, row, next(_orders))
        outputs = outcome.outputs if number == group[-1] else None
        steps.append(Ran(job, position, edits, metrics_reset, group, outputs, outcome.tapped))
        row, edits, metrics_reset = row + job.rows, {}, False
    return steps


class Sign(NamedTuple):
    """What is wrong with a step's results."""

    symptom: Symptom
    signature: Hashable
    """The same for steps that seem to fail in the same way."""


@dataclass(frozen=True)
class Window:
    """Steps that have been checked, with the variables as they were before and after."""

    variables: Variables
    start: State
    steps: Sequence[Ran]
    signs: Mapping[int, Sign]
    """By step number."""
    spoilt: Mapping[str, bool]
    """The variables that became non-finite, each with whether it holds a NaN."""
    edited_since: frozenset[str] = frozenset()
    """The variables that may have been written from outside after the last step."""

    def snapshot(self, ran: Ran, before: State) -> Snapshot:
        return ran.job.snapshot(self.variables, before, ran.tapped)


@dataclass(frozen=True)
class Moment:
    """A step with all that it started from."""

    job: Job
    position: Position
    snapshot: Snapshot
    exact: bool = True
    """Whether the variables are known to be the very ones that the real step had."""
    finite: bool = True
    """Whether they and the step's results were finite."""


@dataclass(frozen=True)
class Fault:
    """A step that went wrong."""

    moment: Moment
    symptom: Symptom
    signature: Hashable


class Spike(NamedTuple):
    """An execution whose loss was finite, but far above those just before it."""

    window: Window
    steps: range
    leap: Leap


class Plan(NamedTuple):
    """What a call asks of its monitor."""

    wanted: frozenset[int]
    """The numbers of further steps to record."""
    memory: int
    is_familiar: Callable[[Hashable], bool]
    """Whether a step with this signature may be counted as a repeat without a closer look."""
    every: int | None = None
    """The layers are measured at the steps whose numbers are multiples of this."""
    reads_at_once: bool = False
    """Whether to read each step's results even on an accelerator, where the host then waits."""
    steps_before: int = 0
    """How many steps the model has trained before this call."""
    skips: bool = False
    """Whether faulty steps will be undone, so that no other code may copy their weights first."""
    counts_idle_steps: bool = False
    """Whether to find out if steps with a non-finite loss still change the weights."""
    finds_spikes: bool = False
    loss_scale: Callable[[], Collection[int]] = tuple
    """Gives the ids of the loss scale's handles, once the optimizer is built."""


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
    to_measure: list[Moment] = field(default_factory=list)
    """Steps whose layers are to be measured."""
    skipped: list[int] = field(default_factory=list)
    redone: list[Ran] = field(default_factory=list)
    """The steps after a skipped one, with their new results."""
    gaps: list[str] = field(default_factory=list)
    """A sentence for each check that could not be made."""
    checked: Sequence[Ran] = ()
    """The steps of a window that has been closed with nothing wrong in it."""
    start: State = field(default_factory=dict)
    """The variables from before those steps."""
    spikes: list[Spike] = field(default_factory=list)
