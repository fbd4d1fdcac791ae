"""A recorded step with all that it takes to replay it, or to go back to before it."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tfinspect.record import Array, Harm, NotKeptError, Step, Trace
from tfinspect.replay import kernels, recipe
from tfinspect.replay.draws import Position
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.tf_private import Tensor
from tfinspect.watch.job import Job
from tfinspect.watch.stash import Stash
from tfinspect.watch.variables import State, Variable


@dataclass(frozen=True, slots=True)
class _Input:
    position: int


@dataclass(frozen=True, slots=True)
class _Value:
    key: int


@dataclass(eq=False)
class Replayed:
    trace: Trace
    serials: list[int]
    """For each dump, its place among all that ran, some of which a long loop leaves out."""
    values: dict[int, Array] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.values.values())


class Kept:
    """It refers to the user's variables weakly, and to their model not at all."""

    def __init__(self, step: Step, job: Job, before: State, known: Mapping[int, Variable]) -> None:
        self.step = step
        self.replayed: Replayed | None = None
        self.pinned = False
        self.fault: Hashable = None
        """The same for two steps that failed in the same way."""
        self._recipe = job.recipe()
        self._inputs = [
            _Value(id(tensor)) if id(tensor) in job.binding.variables else _Input(position)
            for position, tensor in enumerate(job.inputs)
        ]
        tensors: dict[Hashable, Tensor] = {_Value(key): value for key, value in before.items()}
        tensors.update((k, job.inputs[k.position]) for k in self._inputs if isinstance(k, _Input))
        drawn = job.tapped if job.plan is None else job.plan.draws
        self._drawn = [tap for tap in drawn if tap in job.tapped]
        self._untapped = [tap for tap in drawn if tap not in job.tapped]
        tensors.update((tap, job.tapped[tap]) for tap in self._drawn)
        self.stash = Stash(tensors, job.batch)
        self.known: dict[Hashable, Tensor] = {}
        """Values, beyond the real step's draws, that every replay must use again."""
        self._handles = {
            key: weakref.ref(known[key].handle) for key in before if known[key].role != "metric"
        }

    def draw_from(self, position: Position) -> None:
        self.known.update(dict.fromkeys(self._untapped, position))

    def replay(self, budget: int, rewritten: bool = False) -> Replayed:
        recorder = Recorder(budget)
        harms = self._run(recorder)
        trace = recorder.trace(self.step, harms, rewritten)
        return Replayed(trace, list(recorder.drafts), dict(recorder.values))

    def recompute(self, serial: int, budget: int) -> dict[int, Array]:
        """That value and, since they tend to be asked for next, those after it."""
        recorder = Recorder(budget, wanted=serial)
        self._run(recorder)
        if serial not in recorder.values:
            raise NotKeptError("This value was not kept, and a second replay did not reach it.")
        return dict(recorder.values)

    def _run(self, recorder: Recorder) -> list[Harm]:
        tensors = self.stash.tensors()
        known = self.known | {tap: tensors[tap] for tap in self._drawn}
        harms = recipe.replay(self._recipe(), [tensors[k] for k in self._inputs], known, recorder)
        self.known = {key: value for key, value in known.items() if key not in tensors}
        return harms

    @property
    def can_restore(self) -> bool:
        return any(handle() is not None for handle in self._handles.values())

    def restore(self) -> set[int]:
        """Gives the keys of the variables that were put back."""
        tensors = self.stash.tensors()
        for key, reference in self._handles.items():
            if (handle := reference()) is not None:
                kernels.assign(handle, tensors[_Value(key)])
        return set(self._handles)
