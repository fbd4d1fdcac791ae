"""Replay a step op by op with changes inside it, which a compiled function cannot take."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.experiment.changes import Setup, rewritten, widened
from tfinspect.graph.body import Op
from tfinspect.graph.program import Program
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Dump, Summary, is_numeric
from tfinspect.replay import kernels
from tfinspect.replay.interpreter import Interpreter
from tfinspect.replay.iteration import Seen
from tfinspect.replay.observer import Frame, Observer
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.value import RowLayout, Slot, Value

_FINITE = Summary(0)


class Skim(Recorder):
    """Takes the place of a recorder in a quick replay, which makes no dumps.

    It looks only for the first tensor that is not finite, or for one wanted value, and ends there.
    """

    def __init__(self, tolerated: Collection[str] = (), wanted: Dump | None = None) -> None:
        """The ops in `tolerated` may give what is not finite, as an attention mask does."""
        super().__init__(budget=0)
        self._tolerated, self.wanted = tolerated, wanted
        self.first_bad: str | None = None
        """The name of the op at which it ended."""
        self.value: Tensor | None = None
        self.results: Sequence[Tensor] | None = None
        """Those of the step, if the replay got to its end."""

    def look(self, name: str, slot: int, frame: Frame | None, tensor: Tensor) -> None:
        if (dump := self.wanted) is not None:
            where = name, slot, frame.iterations if frame else ()
            if where == (dump.node_name, dump.output_slot, dump.iterations):
                self.value, self.done = tensor, True
        elif not self.done and name not in self._tolerated:
            array = tf_private.view(tensor)
            if is_numeric(array) and not np.isfinite(array).all():
                self.first_bad, self.done = name, True


class Altered(Interpreter):
    """An interpreter that makes the changes of a `Setup` as it goes."""

    def __init__(
        self, setup: Setup, program: Program, known: dict[Hashable, Tensor], recorder: Recorder
    ) -> None:
        super().__init__(program, known, recorder)
        self._setup, self._top = setup, program.top
        self._skim = recorder if isinstance(recorder, Skim) else None
        self.observer = (_Skimming if self._skim else _Altering)(setup, program, recorder)

    def run(
        self, frame: Frame, arguments: Sequence[Value], seen: Seen | None = None
    ) -> list[Value]:
        results = super().run(frame, arguments, seen)
        if self._skim and frame.body is self._top:
            self._skim.results = [value.tensor for value in results]
        return results

    def may_hurry(self, test: Frame, body: Frame) -> bool:
        """Not if anything in the loop is changed or looked for."""
        setup, wanted = self._setup, self._skim and self._skim.wanted
        names = {name for name, _ in (*setup.outputs, *setup.operands)}
        names.update([wanted.node_name] if wanted else ())
        own = {(f.prefix + op.name).rstrip("_") for f in (test, body) for op in f.body.ops}
        is_touched = setup.wider or not own.isdisjoint(name.rstrip("_") for name in names)
        return not is_touched and super().may_hurry(test, body)

    def flood_among(self, operands: Sequence[Value]) -> Value | None:
        """A changed operand is no longer what its summary says, nor a widened result its like."""
        is_as_summarised = not (self._setup.operands or self._setup.wider)
        return super().flood_among(operands) if is_as_summarised else None

    def run_plain(self, op: Op, frame: Frame, inputs: list[Value]) -> list[Value]:
        if operands := self._setup.operands:
            name, inputs = self.observer.name(op, frame), list(inputs)
            for position, value in enumerate(inputs):
                if (rewrite := operands.get((name, position))) is not None:
                    inputs[position] = replace(value, tensor=rewritten(value.tensor, rewrite))
        return super().run_plain(op, frame, inputs)

    def run_kernel(
        self, op: Op, frame: Frame, inputs: Sequence[Value], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        if not self._setup.wider:
            return super().run_kernel(op, frame, inputs, tensors)
        if fault := self.observer.check_indices(op, frame, inputs):
            self._recorder.index_faults.append(fault)
        names = self._setup.wider_ops
        is_wide = names is None or self.observer.name(op, frame) in names
        return run_wider(op, tensors, self._setup.wider if is_wide else {})


def run_wider(
    op: Op, tensors: Sequence[Tensor], wider: Mapping[tf.DType, tf.DType]
) -> list[Tensor]:
    """Run one op in wider dtypes. One that has no such kernel, or draws numbers, keeps its own."""
    types = _type_attributes(op)
    if op.facts.passes != "draw" and op.type != "Bitcast":
        wide = tf.nest.map_structure(lambda dtype: wider.get(dtype, dtype), types)
        enums = tf.nest.map_structure(lambda dtype: dtype.as_datatype_enum, wide)
        try:
            return kernels.run(op, _cast_for(op, tensors, wide), **enums)
        except tf.errors.OpError:
            pass
    return kernels.run(op, _cast_for(op, tensors, types))


def _type_attributes(op: Op) -> dict[str, Any]:
    """The attributes of an op that are a dtype or a list of them."""
    found: dict[str, Any] = {}
    for attribute in tf_private.op_def(op.type).attr:
        if attribute.type == "type":
            given = op.attrs.get(attribute.name) or attribute.default_value.type
            found[attribute.name] = tf.as_dtype(given)
        elif attribute.type == "list(type)":
            found[attribute.name] = list(map(tf.as_dtype, op.attrs.get(attribute.name, ())))
    return found


def _cast_for(op: Op, tensors: Sequence[Tensor], types: Mapping[str, Any]) -> list[Tensor]:
    """The inputs of an op, in the dtypes that it takes when it has these attributes."""
    taken: list[tf.DType] = []
    for argument in tf_private.op_def(op.type).input_arg:
        if argument.type_list_attr:
            taken += types[argument.type_list_attr]
        else:
            dtype = types[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type)
            taken += [dtype] * (op.attrs[argument.number_attr] if argument.number_attr else 1)
    pairs = zip(tensors, taken, strict=True)
    return [tensor if tensor.dtype == dtype else tf.cast(tensor, dtype) for tensor, dtype in pairs]


class _Altering(Observer):
    """Changes the outputs of ops before they are recorded and handed on."""

    def __init__(self, setup: Setup, program: Program, recorder: Recorder) -> None:
        super().__init__(program, recorder)
        self._setup = setup

    def batch(self, name: str, tensor: Tensor, layout: RowLayout | None, leaf: int | None) -> Value:
        return super().batch(name, self._changed(name, 0, tensor), layout, leaf)

    def outputs(
        self,
        op: Op,
        frame: Frame,
        inputs: Sequence[Value],
        tensors: Sequence[Tensor],
        drawn: bool = False,
        variable: str | None = None,
    ) -> list[Value]:
        name = self.name(op, frame)
        changed = [self._changed(name, slot, tensor) for slot, tensor in enumerate(tensors)]
        return super().outputs(op, frame, inputs, changed, drawn, variable)

    def _changed(self, name: str, slot: int, tensor: Tensor) -> Tensor:
        if (rewrite := self._setup.outputs.get((name, slot))) is not None:
            tensor = rewritten(tensor, rewrite)
        is_all_wide = tensor is not None and self._setup.wider_ops is None
        return widened(tensor, self._setup.wider) if is_all_wide else tensor


class _Skimming(_Altering):
    """Makes the same changes, but keeps no summaries and no lineage, and so is much faster."""

    def __init__(self, setup: Setup, program: Program, recorder: Recorder) -> None:
        super().__init__(setup, program, recorder)
        assert isinstance(recorder, Skim)
        self._skim = recorder

    def batch(self, name: str, tensor: Tensor, layout: RowLayout | None, leaf: int | None) -> Value:
        return Value(None) if tensor is None else self._value(name, 0, None, tensor)

    def outputs(
        self,
        op: Op,
        frame: Frame,
        inputs: Sequence[Value],
        tensors: Sequence[Tensor],
        drawn: bool = False,
        variable: str | None = None,
    ) -> list[Value]:
        name, unwritten = self.name(op, frame), op.facts.unwritten
        return [
            Value(tensor)
            if unwritten and unwritten(slot, op.attrs)
            else self._value(name, slot, frame, tensor)
            for slot, tensor in enumerate(tensors)
        ]

    def read(self, op: Op, frame: Frame, slot: Slot) -> Value:
        value = self._value(self.name(op, frame), 0, frame, slot.tensor)
        slot.value = slot.value or value
        return value

    def _value(self, name: str, slot: int, frame: Frame | None, tensor: Tensor) -> Value:
        if tensor.dtype is tf.resource:
            return Value(None)
        if tensor.dtype is tf.variant:
            return Value(tensor)
        tensor = self._changed(name, slot, tensor)
        self._skim.look(name, slot, frame, tensor)
        return Value(tensor, summary=_FINITE, shape=tf_private.shape_of(tensor))
