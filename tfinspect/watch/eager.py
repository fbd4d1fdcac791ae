"""An eager step has no graph, so its ops are written down as they run.

Tracing it instead would fail on the very code for which people choose `run_eagerly`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfinspect.record import CallKind
from tfinspect.replay import kernels, tf_private
from tfinspect.replay.graph import Body, Label, Op
from tfinspect.replay.program import Program, writes_variable
from tfinspect.replay.recipe import Feed, Named, Recipe
from tfinspect.replay.rewrite import Tap
from tfinspect.replay.tf_private import Tensor
from tfinspect.watch import batch, variables
from tfinspect.watch.binding import Binding
from tfinspect.watch.labeller import Labeller
from tfinspect.watch.outline import outline
from tfinspect.watch.plan import Plan
from tfinspect.watch.variables import State, Variable

Entry = tuple[str, list[int], Sequence[Any], list[int], Label]
"""An op's type, the serials of its inputs, its attributes, those of its outputs, its label."""


class EagerSteps:
    """What the eager steps of one call have in common."""

    def __init__(self, kind: CallKind, model: str | None, known: Callable[[], Iterable[Any]]):
        """`known` lists the model's variables. Others are found as the step touches them."""
        self.kind, self.model, self.known = kind, model, known
        self.labeller = Labeller(EagerJob.execute.__code__)
        self.bindings: dict[tuple[int, int], Binding] = {}
        self.variables: dict[int, Variable] = {
            id(handle): Variable(handle, tf.as_dtype(v.dtype).as_datatype_enum, "", "weight", False)
            for v in known()
            for handle in variables.handles_of(v)
        }


class EagerJob:
    binding: Binding
    plan: Plan | None = None

    def __init__(self, steps: EagerSteps, run: Callable[[], Any], data: Any, parts: dict[str, Any]):
        self._steps, self._run = steps, run
        self.batch, self.parts, self.rows = data, parts, batch.row_count(parts)
        tensors = tf.nest.flatten([leaf.value for leaf in batch.leaves(parts)], True)
        self.inputs: list[Tensor] = list({id(tensor): tensor for tensor in tensors}.values())
        self.size = sum(map(batch.size_of, self.inputs))
        self.outputs: Sequence[Tensor] | None = None
        self.tapped: dict[Any, Tensor] = {}
        self._seen = set(map(tf_private.serial_of, self.inputs))
        self._log: list[Entry] = []
        self._met: State = {}
        self._result: Any = None
        self._failure: Exception | None = None

    def variables_before(self) -> Mapping[int, Variable]:
        return self._steps.variables

    def prepare(self, stuck: bool) -> None:
        return None

    def execute(self) -> Any:
        tf_private.add_op_callback(self._note)
        try:
            self._result = self._run()
        finally:
            tf_private.remove_op_callback(self._note)
            self._steps.labeller.forget_tapes()
        return self._result

    def _note(
        self,
        op_type: Any,
        inputs: Sequence[Tensor],
        attrs: Sequence[Any] | None,
        outputs: Sequence[Tensor] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> None:
        op_type = tf.compat.as_str(op_type)
        if graph is not None or op_type in ("VarHandleOp", "DestroyResourceOp"):
            return
        try:
            label = self._steps.labeller.label(sys._getframe(1))
            self._steps.labeller.remember(attrs, op_type, label)
            serials = [self._serial(tensor) for tensor in inputs]
            made = [tf_private.serial_of(tensor) for tensor in outputs or ()]
            self._seen.update(made)
            definition = tf_private.op_def(op_type)
            if op_type == "ReadVariableOp" or writes_variable(op_type):
                self._meet(inputs[0], attrs or ())
            elif definition is not None and definition.is_stateful:
                taps = (Tap((), _ref(serial)) for serial in made)
                self.tapped.update(zip(taps, outputs or (), strict=True))
            self._log.append((op_type, serials, attrs or (), made, label))
        except Exception as error:  # It must not surface inside the user's op.
            self._failure = error

    def _serial(self, tensor: Tensor) -> int:
        if not isinstance(tensor, tf.Tensor):
            tensor = tf.constant(tensor)
        serial = tf_private.serial_of(tensor)
        if serial not in self._seen:
            self._seen.add(serial)
            self.inputs.append(tensor)
        return serial

    def _meet(self, handle: Tensor, attrs: Sequence[Any]) -> None:
        """A variable that the step makes, or that is not the model's, is read on first sight."""
        if id(handle) not in self._steps.variables and id(handle) not in self._met:
            dtype = _attributes(attrs).get("dtype")
            with contextlib.suppress(tf.errors.OpError, TypeError):
                self._met[id(handle)] = kernels.read(handle, tf.as_dtype(dtype).as_datatype_enum)

    def met(self) -> State:
        """Also settles `outputs` and `binding`, which are known only once the step has run."""
        if self._failure is not None:
            raise self._failure
        steps = self._steps
        self.outputs = batch.tensors_in(self._result)
        returns = [self._serial(tensor) for tensor in self.outputs]
        arguments = list(map(tf_private.serial_of, self.inputs))
        self._program = functools.cache(
            functools.partial(_program, self._log, arguments, returns, steps.kind, steps.model)
        )
        key = len(self._log), len(self.inputs)
        if key not in steps.bindings:
            program = self._program()
            names = variables.names_by_handle(steps.known())
            steps.bindings[key] = Binding(
                program, outline(program, self._result), self.inputs, names
            )
            steps.variables = steps.variables | steps.bindings[key].variables
        self.binding, self._result = steps.bindings[key], None
        return self._met

    def recipe(self) -> Callable[[], Recipe]:
        known = self.binding.variables
        named = {
            position: Named(known[id(tensor)].role, known[id(tensor)].name)
            for position, tensor in enumerate(self.inputs)
            if id(tensor) in known
        }
        feeds = batch.feeds(self.parts, self.inputs)
        return functools.partial(_recipe, self._program, feeds, named, self.binding.outline.results)


def _recipe(
    program: Callable[[], Program],
    feeds: Mapping[int, Feed],
    named: Mapping[int, Named],
    results: Sequence[Named],
) -> Recipe:
    return Recipe(program(), feeds, named, results)


def _ref(serial: int) -> str:
    return f"eager_{serial}"


def _attributes(flat: Sequence[Any]) -> dict[str, Any]:
    return {k: v for k, v in zip(flat[::2], flat[1::2], strict=True) if v is not None}


def _program(
    log: list[Entry], arguments: list[int], returns: list[int], kind: CallKind, model: str | None
) -> Program:
    ops, counts = [], dict[str, int]()
    for op_type, inputs, flat_attrs, outputs, label in log:
        attrs = _attributes(flat_attrs)
        if tf_private.op_def(op_type) is None:
            op_type, attrs = "PartitionedCall", {"f": op_type}
        scope = ["gradient_tape"] * (label.phase == "backward") + [
            layer.name for layer in label.layers
        ]
        name = "/".join([*scope, op_type])
        counts[name] = counts.get(name, -1) + 1
        name = f"{name}_{counts[name]}" if counts[name] else name
        ops.append(
            Op(name, op_type, tuple(map(_ref, inputs)), tuple(map(_ref, outputs)), attrs, label)
        )
    every = frozenset(op.name for op in ops)
    top = Body(tuple(map(_ref, arguments)), ops, tuple(map(_ref, returns)), every)
    return Program(top, {}, kind, model)
