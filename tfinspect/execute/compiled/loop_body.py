"""The body of a function's loop over a dataset, as a step of its own that runs only on copies."""

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.job import Job
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State
from tfinspect.graph import tracing
from tfinspect.graph.body import Op, parse
from tfinspect.graph.program import Program
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Harm
from tfinspect.replay import kernels
from tfinspect.replay.interpreter import Interpreter
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.step import InterpreterClass


class _NotKnownError(Exception):
    """Only running the step would give this tensor."""


class _Iteration(Compiled):
    note = ""
    """Tells which iteration was replayed."""

    def replay(
        self,
        snapshot: Snapshot,
        known: dict[Hashable, Tensor],
        recorder: Recorder,
        interpreter: InterpreterClass = Interpreter,
    ) -> list[Harm]:
        recorder.note(self.note)
        return super().replay(snapshot, known, recorder, interpreter)


class LoopBody:
    """One iteration of a loop over a dataset.

    It takes the loop's state, an element and what it has captured, and gives the next state.
    """

    def __init__(self, step: Job, loop: Op, inputs: Sequence[Tensor], variables: State) -> None:
        """`inputs` are those of the `loop` op, and `variables` are as it finds them."""
        self.first_variables = variables
        assert step.concrete is not None
        name, count = loop.attrs["f"], len(loop.attrs["Tstate"])
        self.dataset, self.first_state = inputs[0], list(inputs[1 : 1 + count])
        self._captured, self._concrete = list(inputs[1 + count :]), step.concrete
        definition, labels = tf_private.function_def(name), tracing.lines_of(step.concrete)
        taken = definition.signature.input_arg[count : -len(self._captured) or None]
        self.spec = tuple(tf.TensorSpec(None, argument.type) for argument in taken)
        self._may_break = any(
            op.type == "TakeWhileDataset" and loop.outputs[0] in op.inputs
            for op in step.executable.program.top.ops
        )
        program = Program(parse(definition, labels[name]), labels, "function", None)
        if (graph := tf_private.called_graph(step.concrete.graph, name)) is None:
            raise _NotKnownError
        like = [*self.first_state, *[self.dataset] * len(taken), *self._captured]
        self.executable = _Iteration(step.concrete, program, like, name, graph.outputs)
        self._variables = self.executable.variables_among(like)

    def job(self, state: Sequence[Tensor], element: Sequence[Tensor]) -> Job:
        data = element[0] if len(element) == 1 else tuple(element)
        held = batch.Batch(data, {"batch": data}, [*state, *element, *self._captured])
        rows = batch.row_count(held.parts)
        return Job(self.executable, self._variables, rows, 0, lambda: held, self._concrete)

    def is_last(self, outputs: Sequence[Tensor]) -> bool:
        """For a loop with a `break`, AutoGraph makes the last result say whether to go on."""
        return self._may_break and outputs[-1].dtype == tf.bool and not outputs[-1]


def first_of(step: Job, snapshot: Snapshot) -> LoopBody | None:
    """The step's first loop over a dataset, if what that begins with follows from `snapshot`."""
    top = step.executable.program.top
    loop = next((op for op in top.ops if op.facts.control == "dataset_loop"), None)
    if step.concrete is None or loop is None:
        return None
    values: dict[str, Any] = dict(zip(top.arguments, step.batch().inputs, strict=True))
    given = zip(top.arguments, snapshot.inputs, strict=True)
    paths, state = (
        {ref: path for ref, path in given if isinstance(path, str)},
        dict(snapshot.variables),
    )

    def value_of(ref: str) -> Tensor:
        if ref not in values:
            op = top.makers[ref]
            values.update(zip(op.outputs, _run(op, [*map(value_of, op.inputs)]), strict=True))
        return values[ref]

    try:
        for op in top.ops[: top.ops.index(loop)]:
            if paths.keys().isdisjoint(op.inputs):
                continue
            if op.type == "ReadVariableOp":
                values[op.outputs[0]] = state[paths[op.inputs[0]]]
            elif op.type == "AssignVariableOp":  # As when a metric is reset.
                state[paths[op.inputs[0]]] = value_of(op.inputs[1])
            else:
                return None
        return LoopBody(step, loop, [*map(value_of, loop.inputs)], state)
    except _NotKnownError:
        return None


def _run(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run an op that comes before the loop, if it has no state and uses none of the user's."""
    is_stateful = tf_private.op_def(op.type).is_stateful and not op.type.endswith("Dataset")
    if is_stateful or op.functions or any(tensor.dtype == tf.resource for tensor in inputs):
        raise _NotKnownError
    return [kernels.constant(op)] if op.type == "Const" else kernels.run(op, inputs)
