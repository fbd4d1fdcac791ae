"""A recorded step, and the source that can replay it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tfinspect.record.call import Call, CallKind, Writer
from tfinspect.record.dump import Dump
from tfinspect.record.scan import OnProgress
from tfinspect.record.summary import Array
from tfinspect.record.trace import Harm, Trace


class NotKeptError(LookupError):
    """A value or a snapshot that the run does not hold and cannot recompute."""


@dataclass(frozen=True, slots=True)
class Symptom:
    """What went wrong in the real step, as opposed to its replay."""

    harms: tuple[Harm, ...] = ()
    bad_index: bool = False
    raised: bool = False
    drifted: bool = False
    """The run forward to this step gave other results than the real steps had."""
    writers: tuple[Writer, ...] = ()
    """What last wrote each of the step's variables between steps, where anything did."""
    decided: bool = False
    """An op such as an argmax met a NaN. Only a replay can tell whether its result was used."""
    nan_in_batch: bool = False
    """The batch held a NaN. Only a replay can tell whether the step dropped it."""

    @property
    def may_be_harmless(self) -> bool:
        """Whether the results were sound, so that there is a fault only if a replay finds one."""
        return not (self.harms or self.bad_index or self.raised)

    @property
    def is_only_in_batch(self) -> bool:
        """Whether a NaN in the batch is all that was seen."""
        return self.nan_in_batch and self.may_be_harmless and not self.decided


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One batch of one call. It is replayed when its dumps are first looked at."""

    source: Source
    owner: Call
    number: int
    epoch: int | None = None
    """From 1, as Keras prints it."""
    symptom: Symptom | None = None
    order: int = field(default=0, kw_only=True)
    """Sorts steps of different calls by time."""
    finite: bool = field(default=True, kw_only=True)
    """Whether the real step's results and the variables that it started from were finite."""
    repeat_of: int | None = field(default=None, kw_only=True)
    """The number of an earlier step of its call whose symptom it showed again."""

    @property
    def call(self) -> CallKind:
        return self.owner.kind

    @property
    def trace(self) -> Trace:
        return self.source.trace(self)

    @property
    def dumps(self) -> tuple[Dump, ...]:
        """Every op output of the step, in order of execution."""
        return self.trace.dumps

    @property
    def batch(self) -> Any:
        """The step's data as NumPy arrays, nested as the model received it."""
        return self.source.batch(self)

    def __repr__(self) -> str:
        return f"<Step {self.number} of {self.call}>"


@dataclass(frozen=True)
class Start:
    """What a step started from, apart from its batch."""

    variables: dict[str, Array]
    """By path."""
    random_draws: list[Array]
    """What its `tf.random` ops gave, in order."""

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.variables.values(), *self.random_draws))


class Source(Protocol):
    """Where a run's record comes from: a watcher, or a saved file."""

    @property
    def memory(self) -> int:
        """The budget, in bytes, for tensor values."""

    @property
    def calls(self) -> Sequence[Call]: ...

    @property
    def steps(self) -> Sequence[Step]:
        """The recorded steps, in order of time."""

    @property
    def active(self) -> bool:
        """Whether a call is running now, or a loop of `..._on_batch` calls is open."""

    def refresh(self) -> None:
        """Check the steps that ran since the last check, if this thread may."""

    def resume(self) -> None:
        """Finish the search for a faulty step, if the user interrupted it."""

    def is_replayed(self, step: Step) -> bool:
        """Whether `trace` answers without a replay."""

    def trace(self, step: Step) -> Trace:
        """Raises `NotKeptError` if that takes a replay while another thread runs a call."""

    def would_recompute(self, dump: Dump) -> bool:
        """Whether `tensor` would begin a replay now."""

    def tensor(self, dump: Dump) -> Array:
        """Raises `NotKeptError` if the value is neither kept nor can be recomputed now."""

    def batch(self, step: Step) -> Any: ...

    def start(self, step: Step) -> Start:
        """Raises `NotKeptError` if a saved run does not have it."""

    def can_scan(self, step: Step) -> bool:
        """Whether the user still holds the model and the data of the step's call."""

    def scan(self, step: Step, on_progress: OnProgress) -> Any:
        """The `Run` of a scan of that data, on the current weights. It prints nothing.

        It blocks, and any thread may call it. `on_progress` can cancel it. Raises `NotKeptError`,
        with the reason and what to do, if `can_scan` is false or another thread runs a call.
        """

    def can_restore(self, step: Step) -> bool: ...

    def has_trained_since(self, step: Step) -> bool:
        """Whether restoring the step would throw away sound weights that came after it."""

    def are_weights_ruined(self, step: Step) -> bool:
        """Whether the step's model now has non-finite weights or optimizer state."""

    def restore(self, step: Step) -> None:
        """Put back the weights and optimizer state from before the step."""

    def retire(self) -> None:
        """Give back memory: a newer run has begun. Everything stays readable."""
