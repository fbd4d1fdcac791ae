"""The maps of an input pipeline as a step, alone or in front of the model's."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.execute import batch, variables
from tfinspect.execute.executable import Executable, Rerun, tables_of, uses_of
from tfinspect.execute.outline import Outline
from tfinspect.execute.snapshot import Snapshot
from tfinspect.graph import tracing
from tfinspect.graph.body import Body, Op
from tfinspect.graph.program import Program
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import Harm
from tfinspect.replay import kernels
from tfinspect.replay.interpreter import Interpreter
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.step import Feed, InterpreterClass, Named
from tfinspect.replay.value import RowLayout

RECORD = "record"
"""What goes into the first map is called so, and its parts `record/x`, `record/y` and the like."""


class Maps(Executable):
    """Map functions that run one after the other. It holds none of their variables."""

    def __init__(self, functions: Sequence[Concrete]) -> None:
        self._count = len(functions[0].inputs) - len(functions[0].captured_inputs)
        captured = [tensor for function in functions for tensor in function.captured_inputs]
        self.program = _program(functions, self._count)
        for body in self.program.bodies.values():
            for op in body.ops:
                if op.facts.parses:  # What they give was stored, not computed.
                    op.label = replace(op.label, phase="input")
        inputs = [*functions[0].inputs[: self._count], *captured]
        known = variables.described(v for function in functions for v in function.variables)
        super().__init__(uses_of(self.program, inputs, known), tables_of(self.program, inputs))
        results = [Named("output", str(slot)) for slot in range(len(self.program.top.returns))]
        self.outline = Outline(results, (), None, {}, ())
        self._state: variables.State = {}
        self._captured: list[Tensor | str | None] = []
        for position, tensor in enumerate(captured, self._count):
            if position in self.uses:
                name = known[id(tensor)].name if id(tensor) in known else f"variable {position}"
                self._state[name] = kernels.read(tensor, self.uses[position].dtype)
                self._captured.append(name)
            else:
                self._captured.append(None if tensor.dtype == tf.resource else tensor)

    def snapshot(
        self, element: Any, spec: Any, names: Sequence[str] | None, is_batch: bool
    ) -> Snapshot:
        """`names` has a name for each part of the element, if that is a tuple."""
        if names is None:
            leaves = batch.leaves({f"{RECORD}/x" if isinstance(element, dict) else RECORD: element})
        else:
            leaves = batch.leaves(
                {f"{RECORD}/{n}": p for n, p in zip(names, element, strict=False)}
            )
        size = batch.row_count({RECORD: element}) if is_batch else None
        rows = [
            RowLayout(0, size) if size and leaf.value.shape[:1] == [size] else None
            for leaf in leaves
        ]
        feeds = {at: Feed(leaf.name, rows[at], at) for at, leaf in enumerate(leaves)}
        inputs = (*tf_private.to_flat(spec, element), *self._captured)
        return Snapshot(element, inputs, feeds, self._state, {})


def _program(functions: Sequence[Concrete], count: int) -> Program:
    arguments = [f"{RECORD}_{position}" for position in range(count)]
    flowing, ops, labels = tuple(arguments), [], tracing.Labels()
    for number, function in enumerate(functions):
        name = f"map_{number}" if number else "map"
        captured = [f"{name}_captured_{at}" for at in range(len(function.captured_inputs))]
        outputs = tuple(f"{name}:output:{slot}" for slot in range(len(function.outputs)))
        called = {"f": tf_private.function_name(function)}
        ops.append(Op(name, "PartitionedCall", (*flowing, *captured), outputs, called))
        arguments += captured
        flowing, labels = outputs, labels | tracing.lines_of(function)
    return Program(Body(tuple(arguments), ops, flowing), labels, "predict", None)


class MapsRun(NamedTuple):
    """A replay of some maps that can be repeated."""

    maps: Maps
    record: Snapshot
    draws: Mapping[Hashable, Tensor]
    result: int
    """The serial of the dump that goes on to the batch."""


class WithMaps(Executable):
    """A model's step, whose replay begins with the maps that made a bad value of its batch."""

    def __init__(self, step: Executable, before: MapsRun, arrival: int) -> None:
        """`arrival` is the number of that value's birth in a replay of the step alone."""
        vars(self).update(vars(step))
        self._step, self._before, self._arrival = step, before, arrival
        own, maps = step.program, before.maps.program
        self.program = copy.copy(own)
        self.program.places = own.places  # Only these can be tapped in a rerun.
        self.program.top = replace(own.top, ops=maps.top.ops + own.top.ops)
        self.program.bodies = own.bodies | maps.bodies

    def rerun(self, snapshot: Snapshot, taps: Sequence[Tap] = ()) -> Rerun:
        return self._step.rerun(snapshot, taps)

    def replay(
        self,
        snapshot: Snapshot,
        known: dict[Hashable, Tensor],
        recorder: Recorder,
        interpreter: InterpreterClass = Interpreter,
    ) -> list[Harm]:
        maps, record, draws, result = self._before
        maps.replay(record, dict(draws), recorder, interpreter)
        recorder.notes[:] = [note for note in recorder.notes if "ReadFile" not in note]
        if recorder.done:
            return []
        arrival = len(recorder.births) + self._arrival
        harms = self._step.replay(snapshot, known, recorder, interpreter)
        return (
            _joined(recorder, harms, result, arrival) if arrival < len(recorder.births) else harms
        )


def _joined(recorder: Recorder, harms: list[Harm], result: int, arrival: int) -> list[Harm]:
    """All that went back to the batch's arrival goes back to the maps' result instead."""
    births, drafts = recorder.births, recorder.drafts
    made = drafts[result].births
    same = {number for number in made if births[number].nan == births[arrival].nan} or set(made)

    def renumbered(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(same.union(numbers) - {arrival})) if arrival in numbers else numbers

    drafts[births[arrival].dump] = drafts[births[arrival].dump]._replace(inputs=(result,))
    for serial, draft in drafts.items():
        if arrival in draft.births:
            drafts[serial] = draft._replace(births=renumbered(draft.births))
    births[:] = [replace(birth, parents=renumbered(birth.parents)) for birth in births]
    return [replace(harm, births=harm.births and renumbered(harm.births)) for harm in harms]
