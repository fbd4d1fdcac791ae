"""The stand-ins for the user's variables and lookup tables on which a bench runs a step."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.execute.executable import Executable
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, non_finite, worsened
from tfinspect.graph.program import Use
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import Harm
from tfinspect.replay import kernels, step

_RUNS_BEFORE_COMPILING = 8
"""After so many runs, as in a scan, it pays to compile the checking and resetting."""


class _Copy(NamedTuple):
    handle: Tensor
    start: Tensor
    use: Use

    def read(self) -> Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.start.dtype)


class Copies:
    """One set of copies for all the runs of a bench. Each run finds them as the snapshot has them.

    A copy shares its memory with the snapshot until a run writes it, and again after that run.
    """

    def __init__(self, executable: Executable, snapshot: Snapshot) -> None:
        self._state, self._runs = snapshot.variables, 0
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
        self._changed, self._runs = {}, self._runs + 1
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
            if self._runs > _RUNS_BEFORE_COMPILING:
                self._reset_compiled()
            else:
                for copy in self._written.values():
                    kernels.write(copy.handle, copy.start)

    def read(self) -> State:
        """The variables that the step writes, as the run has left them."""
        return {path: copy.read() for path, copy in self._written.items()}

    def ruined(self) -> list[Harm]:
        """The variables that the run has left non-finite, though it did not find them so."""
        before, suspects = self._bad_at_start, list(self._watched)
        if self._changed:
            before = {path: nan for path, nan in before.items() if path not in self._changed}
            before |= non_finite(self._changed)
        elif self._runs > _RUNS_BEFORE_COMPILING and np.isfinite(self._sum_compiled()[0]):
            suspects = list(before)  # A sum is finite only if its terms are.
        after = worsened(before, non_finite({p: self._watched[p].read() for p in suspects}))
        uses = {path: self._watched[path].use for path in after}
        return [Harm(use.role, p, after[p], None, use.is_buffer) for p, use in uses.items()]

    @cached_property
    def _sum_compiled(self) -> Callable[[], list[Tensor]]:
        sound = (copy for path, copy in self._watched.items() if path not in self._bad_at_start)
        floats = [copy for copy in sound if copy.start.dtype.is_floating]

        def total() -> Tensor:
            sums = [tf.cast(tf.reduce_sum(copy.read()), tf.float32) for copy in floats]
            return tf.add_n([tf.constant(0.0), *sums])

        return _compiled(total)

    @cached_property
    def _reset_compiled(self) -> Callable[[], list[Tensor]]:
        copies = list(self._written.values())

        def reset() -> None:
            for copy in copies:
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=copy.start)

        return _compiled(reset)


def _compiled(body: Callable[[], object]) -> Callable[[], list[Tensor]]:
    """A function of no arguments, without the cost of `tf.function`'s dispatch."""
    concrete = tf.function(body, autograph=False).get_concrete_function()
    name, count = tf_private.function_name(concrete), len(concrete.outputs)
    inputs = concrete.captured_inputs

    def call(keep_alive: Concrete = concrete) -> list[Tensor]:
        return tf_private.run_function(name, count, inputs)

    return call
