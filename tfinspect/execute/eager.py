"""An eager step has no graph, so its ops are written down as they run.

Tracing it instead would fail on the very code for which people choose `run_eagerly`.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, variables
from tfinspect.execute.batch import Batch
from tfinspect.execute.executable import Executable, Tapped, tables_of, uses_of
from tfinspect.execute.job import Job, Outcome
from tfinspect.execute.outline import Outline, outline
from tfinspect.execute.variables import Variable
from tfinspect.graph.body import Body, Label, Op
from tfinspect.graph.labeller import Labeller
from tfinspect.graph.program import READS, Program, Use, writes_variable
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import CallKind
from tfinspect.replay import kernels

_LAYOUTS_MOST = 64


class _Entry(NamedTuple):
    """One op that ran. Tensors go by their serial numbers."""

    op_type: str
    inputs: list[int]
    attrs: Sequence[Any]
    outputs: list[int]
    label: Label


class _Layout(NamedTuple):
    """What is the same for all steps that run the same ops on the same resources."""

    outline: Outline
    uses: Mapping[int, Use]
    tables: Mapping[int, kernels.Table]


class Logged(Executable):
    """One eager step. Its log becomes a program only if that is looked at."""

    def __init__(self, build: Callable[[], Program], layout: _Layout, draws: Sequence[Tap]) -> None:
        super().__init__(layout.uses, layout.tables)
        self._build, self.outline, self.draws = build, layout.outline, draws

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        return self._build()


class EagerSteps:
    """What the eager steps of one call have in common."""

    def __init__(self, kind: CallKind, model: str | None) -> None:
        self.kind, self.model = kind, model
        self.labeller = Labeller(Eager.run.__code__)
        self._layouts: dict[Hashable, _Layout] = {}
        tf_private.add_op_callback(print)  # After a step, it would be too late for these to fail.
        tf_private.remove_op_callback(print)

    def layout(self, key: Hashable, work_out: Callable[[], _Layout]) -> _Layout:
        if key not in self._layouts:
            if len(self._layouts) >= _LAYOUTS_MOST:
                self._layouts.clear()
            self._layouts[key] = work_out()
        return self._layouts[key]


class Eager:
    """The execution of one eager step."""

    def __init__(
        self,
        steps: EagerSteps,
        step: Callable[[], Any],
        data: Any,
        parts: dict[str, Any],
        known: Callable[[], Iterable[Any]] = tuple,
        traced: Callable[[], Job] | None = None,
    ) -> None:
        """`known` lists the model's variables; others are found as the step touches them.

        `traced` gives the same step compiled. The log lacks an op that raised, but that has it.
        """
        self._steps, self._step, self._known, self._traced = steps, step, known, traced
        self._data, self._parts = data, parts
        tensors = batch.tensors_in([leaf.value for leaf in batch.leaves(parts)])
        self._inputs = list({id(tensor): tensor for tensor in tensors}.values())
        self._size = sum(map(batch.size_of, self._inputs))
        self._seen = set(map(tf_private.serial_of, self._inputs))
        self._before = variables.described(known())
        self.variables = self._before.values()
        self._log: list[_Entry] = []
        self._drawn: Tapped = {}
        self._met: dict[int, Tensor] = {}
        self._failures: list[Exception] = []
        self._results: list[Any] = []

    def run(self, with_shares: bool) -> Any:
        tf_private.add_op_callback(self._note)
        try:
            with guard.users_errors():
                self._results.append(self._step())
        finally:
            tf_private.remove_op_callback(self._note)
            self._steps.labeller.forget_tapes()
        return self._results[0]

    def outcome(self, raised: bool) -> Outcome:
        job = self._job(self._results[0] if self._results else None)
        if raised and self._traced:
            try:
                job = self._traced()
            except Exception:
                guard.logger.info("An eager step raised, and cannot be traced.", exc_info=True)
        outputs = batch.tensors_in(self._results[0]) if self._results else None
        return Outcome((job,), outputs, self._drawn, self._met)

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
            if op_type in READS or writes_variable(op_type):
                self._meet(inputs[0], attrs or ())
            elif definition is not None and definition.is_stateful:
                drawn = zip(made, outputs or (), strict=True)
                self._drawn.update(
                    (Tap((), _ref(n)), t) for n, t in drawn if t.dtype != tf.resource
                )
            self._log.append(_Entry(op_type, serials, attrs or (), made, label))
        except Exception as error:  # It must not surface inside the user's op.
            self._failures.append(error)

    def _serial(self, tensor: Tensor) -> int:
        if not isinstance(tensor, tf.Tensor):
            tensor = tf.constant(tensor)
        serial = tf_private.serial_of(tensor)
        if serial not in self._seen:
            self._seen.add(serial)
            self._inputs.append(tensor)
        return serial

    def _meet(self, handle: Tensor, attrs: Sequence[Any]) -> None:
        """A variable that the step makes, or that is not the model's, is read on first sight."""
        if id(handle) not in self._before and id(handle) not in self._met:
            dtype = _attributes(attrs).get("dtype")
            with contextlib.suppress(tf.errors.OpError, TypeError):
                self._met[id(handle)] = kernels.read(handle, tf.as_dtype(dtype).as_datatype_enum)

    def _job(self, result: Any) -> Job:
        if self._failures:
            raise self._failures[0]
        returns = [self._serial(tensor) for tensor in batch.tensors_in(result)]
        steps, inputs, known = self._steps, self._inputs, variables.described(self._known())
        arguments = list(map(tf_private.serial_of, inputs))
        build = partial(_program, self._log, arguments, returns, steps.kind, steps.model)

        def work_out() -> _Layout:
            program = build()
            uses = uses_of(program, inputs, known)
            return _Layout(outline(program, result), uses, tables_of(program, inputs))

        resources = tuple(t.dtype == tf.resource and tf_private.serial_of(t) for t in inputs)
        ops = tuple(entry.op_type for entry in self._log)
        layout = steps.layout((ops, resources, len(returns)), work_out)
        names = {key: variable.name for key, variable in known.items()}
        used = {
            i: Variable(inputs[i], names.get(id(inputs[i]), f"variable {i}"), use)
            for i, use in layout.uses.items()
        }
        held = Batch(self._data, self._parts, inputs)
        executable = Logged(build, layout, list(self._drawn))
        return Job(executable, used, batch.row_count(self._parts), self._size, lambda: held)


def _ref(serial: int) -> str:
    return f"eager_{serial}"


def _attributes(flat: Sequence[Any]) -> dict[str, Any]:
    return {k: v for k, v in zip(flat[::2], flat[1::2], strict=True) if v is not None}


def _program(
    log: list[_Entry], arguments: list[int], returns: list[int], kind: CallKind, model: str | None
) -> Program:
    ops, counts = [], Counter[str]()
    for op_type, inputs, flat_attrs, outputs, label in log:
        attrs = _attributes(flat_attrs)
        if tf_private.op_def(op_type) is None:
            op_type, attrs = "PartitionedCall", {"f": op_type}
        scope = ["gradient_tape"] if label.phase == "backward" else []
        name = "/".join([*scope, *(layer.name for layer in label.layers), op_type])
        counts[name] += 1
        name = f"{name}_{counts[name] - 1}" if counts[name] > 1 else name
        ops.append(
            Op(name, op_type, tuple(map(_ref, inputs)), tuple(map(_ref, outputs)), attrs, label)
        )
    every = frozenset(op.name for op in ops)
    top = Body(tuple(map(_ref, arguments)), ops, tuple(map(_ref, returns)), every)
    return Program(top, {}, kind, model)
