"""The stand-ins for the user's variables and lookup tables on which a bench runs a step."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tfinspect.execute.executable import Executable
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, non_finite, worsened
from tfinspect.graph.program import Use
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Harm
from tfinspect.replay import kernels, step


class _Copy(NamedTuple):
    handle: Tensor
    start: Tensor
    use: Use


class Copies:
    """One set of copies for all the runs of a bench. Each run finds them as the snapshot has them.

    A copy shares its memory with the snapshot until a run writes it, and again after that run.
    """

    def __init__(self, executable: Executable, snapshot: Snapshot) -> None:
        self._state = snapshot.variables
        self._handles = {
            position: executable.stand_in(snapshot, position)
            for position, given in enumerate(snapshot.inputs)
            if given is None or isinstance(given, str)
        }
        self._variables: dict[str, _Copy] = {}
        for position, use in executable.uses.items():
            path = str(snapshot.inputs[position])
            start = step.cleared(self._state[path]) if use.role == "metric" else self._state[path]
            self._variables[path] = _Copy(self._handles[position], start, use)
        self._written = {path: copy for path, copy in self._variables.items() if copy.use.written}
        # A metric's total does not count: the step's results show it.
        self._watched = {p: copy for p, copy in self._written.items() if copy.use.role != "metric"}
        self._bad_at_start = non_finite({path: copy.start for path, copy in self._watched.items()})
        self._changed: State = {}

    @contextlib.contextmanager
    def lent(self, snapshot: Snapshot) -> Iterator[list[Tensor]]:
        """The step's flat inputs for one run. The snapshot may differ from the bench's own."""
        self._changed = {}
        if (values := snapshot.variables) is not self._state:
            paths = (path for path in self._variables if values[path] is not self._state[path])
            self._changed = {path: values[path] for path in paths}
        try:
            for path, value in self._changed.items():
                kernels.write(self._variables[path].handle, value)
            yield [self._handles.get(at, given) for at, given in enumerate(snapshot.inputs)]
        finally:
            for path in self._changed:
                kernels.write(self._variables[path].handle, self._variables[path].start)
            for copy in self._written.values():
                kernels.write(copy.handle, copy.start)

    def read(self) -> State:
        """The variables that the step writes, as the run has left them."""
        return _read(self._written)

    def ruined(self) -> list[Harm]:
        """The variables that the run has left non-finite, though it did not find them so."""
        before = self._bad_at_start
        if self._changed:
            before = {path: nan for path, nan in before.items() if path not in self._changed}
            before |= non_finite(self._changed)
        after = worsened(before, non_finite(_read(self._watched)))
        uses = {path: self._watched[path].use for path in after}
        return [Harm(use.role, p, after[p], None, use.is_buffer) for p, use in uses.items()]


def _read(copies: Mapping[str, _Copy]) -> State:
    return kernels.read_all({path: (copy.handle, copy.use.dtype) for path, copy in copies.items()})
