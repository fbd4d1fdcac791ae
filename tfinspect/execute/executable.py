"""What every step has, whether it is compiled or eager."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import tensorflow as tf

from tfinspect.execute.outline import IndexCheck, Outline
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, Variable
from tfinspect.graph.program import Program, Use
from tfinspect.graph.variants import Tap
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Harm
from tfinspect.replay import kernels, step
from tfinspect.replay.interpreter import Interpreter
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.value import Slot

Tapped = dict[Tap, Tensor]


class Rerun(NamedTuple):
    """What a step gave when it ran again on a snapshot."""

    state: State
    outputs: Sequence[Tensor]
    tapped: Tapped


class Executable:
    """One trace or one eager step: its program, what its results are, and how it uses variables."""

    program: Program
    outline: Outline
    index_checks: Sequence[IndexCheck] = ()
    draws: Sequence[Tap] = ()
    """The results of its stateful ops, where they can be tapped."""
    iterator_draws: Sequence[Tap] = ()
    """Those of its draws that are a batch, which the step takes from an iterator itself."""
    gaps: Sequence[str] = ()
    """A sentence for each thing in it that is not watched at every step."""
    is_compiled = False
    can_rerun = False
    reruns_exactly = False
    """Whether `rerun` gives what the real step gave, once its draws are known."""

    def __init__(self, uses: Mapping[int, Use], tables: Mapping[int, kernels.LookupTable]) -> None:
        """Both go by position among the inputs."""
        self.uses, self._tables = uses, tables
        self._devices: Mapping[int, str] = {}
        """Where its variables live. A snapshot may be on the host, but XLA needs them there."""

    @cached_property
    def writes(self) -> bool:
        return any(use.written for use in self.uses.values())

    @cached_property
    def trains(self) -> bool:
        return any(use.written and use.role != "metric" for use in self.uses.values())

    @property
    def random_draws(self) -> list[Tap]:
        """Those of its draws that are random numbers, and not the results of Python or a table."""
        places = (place for place in self.program.places if place.op.facts.random)
        made = {Tap(place.path, ref) for place in places for ref in place.op.outputs}
        return [tap for tap in self.draws if tap in made]

    def rerun(self, snapshot: Snapshot, taps: Sequence[Tap] = ()) -> Rerun:
        """Run the whole step again, at full speed, on copies of the variables."""
        raise NotImplementedError

    def stand_in(self, snapshot: Snapshot, position: int) -> Tensor:
        """One input of a rerun. No handle that it gives is the user's."""
        given = snapshot.inputs[position]
        if isinstance(given, str):
            value = snapshot.variables[given]
            is_metric = self.uses[position].role == "metric"
            return kernels.new_variable(
                step.cleared(value) if is_metric else value, self._devices.get(position)
            )
        if position in self._tables:
            return self._tables[position].copy()
        return kernels.new_variable(tf.constant(False)) if given is None else given

    def replay(
        self,
        snapshot: Snapshot,
        known: dict[Hashable, Tensor],
        recorder: Recorder,
        interpreter: step.InterpreterClass = Interpreter,
    ) -> list[Harm]:
        """Run the step op by op, into `recorder`. `known` has values to use as they are."""

        def argument(position: int, given: Tensor | str | None) -> step.Argument:
            if isinstance(given, str):
                use = self.uses[position]
                return Slot(given, use.role, snapshot.variables[given], use.is_buffer)
            return self._tables.get(position, given)

        arguments = [argument(*pair) for pair in enumerate(snapshot.inputs)]
        results = self.outline.results
        return step.replay(
            self.program, arguments, snapshot.feeds, results, known, recorder, interpreter
        )


def uses_of(
    program: Program, inputs: Sequence[Tensor], known: Mapping[int, Variable]
) -> dict[int, Use]:
    """How a program uses the variables among its inputs, by position."""
    uses = {}
    for position, use in program.uses.items():
        variable = known.get(id(inputs[position]))
        if dtype := use.dtype or (variable and variable.use.dtype):
            uses[position] = use._replace(dtype=dtype)
    return uses


def tables_of(program: Program, inputs: Sequence[Tensor]) -> dict[int, kernels.LookupTable]:
    return {
        position: kernels.LookupTable(inputs[position], *use.table)
        for position, use in program.uses.items()
        if use.table and inputs[position].dtype == tf.resource
    }
