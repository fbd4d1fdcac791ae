"""A way back from a failed call to the model or the function that it ran, to try edits on it."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from tfinspect import stack
from tfinspect.execute import variables
from tfinspect.execute.job import Job
from tfinspect.graph import sites
from tfinspect.record import Call

_FAILED_STEPS = "_tfinspect_failed_steps"


class Subject(NamedTuple):
    """What a call ran."""

    runs: Any
    """The model or the function."""
    args: tuple[Any, ...] = ()
    """For a function, all that its failed step was given, also what is no tensor."""
    kwargs: Mapping[str, Any] = MappingProxyType({})


class Subjects:
    """Refers to each call's subject weakly, so that a run keeps no model alive."""

    def __init__(self) -> None:
        self._found: weakref.WeakKeyDictionary[Call, Callable[[], Subject | None]]
        self._found = weakref.WeakKeyDictionary()
        self.files: dict[str, None] = {}
        """The user's files and cells that were running when a step failed, innermost first."""
        self.held: list[Subject | None] | None = None
        """If it is a list, the subjects of failed calls are kept alive in it after all."""

    def of(self, call: Call) -> Subject | None:
        return self._found[call]() if call in self._found else None

    def note(self, call: Call, runs: Any) -> None:
        reference = weakref.ref(runs)
        self._found[call] = lambda: None if reference() is None else Subject(reference())

    def note_failure(self, call: Call, job: Job) -> None:
        """Let a function that failed live for as long as its variables do, and this run.

        Often nothing else holds it once its loop has ended. It may hold the model, so it is hung
        on one of the model's own variables, with which it is then collected.
        """
        names = (frame.f_code.co_filename for frame in stack.frames(sys._getframe()))
        self.files.update(dict.fromkeys(filter(sites.is_users, names)))
        subject = self.of(call)
        data, parts = job.batch().data, job.batch().parts
        # One turn of a loop over a dataset has no arguments with which to call the function again.
        is_whole_call = call.kind == "function" and isinstance(data, tuple | list)
        if subject and is_whole_call and job.concrete and not subject.args:
            last = data[-1] if data and isinstance(data[-1], dict) else {}
            kwargs = last if all(parts.get(key) is value for key, value in last.items()) else {}
            subject = Subject(subject.runs, tuple(data[:-1] if kwargs else data), kwargs)
            holder = _own_weight(job, job.concrete.variables, otherwise=subject.runs)
            held = vars(holder).setdefault(_FAILED_STEPS, weakref.WeakKeyDictionary())
            held[call], reference = subject, weakref.ref(held)
            key = weakref.ref(call)
            self._found[call] = lambda: (reference() or {}).get(key())
        if self.held is not None:
            self.held.append(subject)


def _own_weight(job: Job, candidates: Sequence[Any], otherwise: Any) -> Any:
    """A weight of the step, at best a trained one, since models may share those that are frozen."""
    uses = {id(each.handle): each.use for each in job.variables.values()}
    ranked = [
        (use.written, place)
        for place, variable in enumerate(candidates)
        for handle in variables.described([variable])
        if (use := uses.get(handle)) is not None and use.role == "weight"
    ]
    return candidates[max(ranked)[1]] if ranked else otherwise
