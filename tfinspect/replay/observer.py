"""Turn the outputs of ops into values for the interpreter and dumps for the record."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import NO_LABEL, Body, Label, Op
from tfinspect.graph.program import Program
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import IndexFault, Node, Summary, summarise
from tfinspect.replay import decisions, indices, lineage, lists, portions, rows
from tfinspect.replay.recorder import Draft, Heap, Recorder
from tfinspect.replay.value import Decision, RowLayout, Slot, Value

_PLUMBING = re.compile(r"(^|/)Identity(_\d+)?$")


@dataclass(frozen=True, slots=True)
class Frame:
    """One run of a function's body: where it was called from, and in which iteration of a loop."""

    body: Body
    path: tuple[str, ...] = ()
    prefix: str = ""
    caller: Label = NO_LABEL
    loop: str | None = None
    iterations: tuple[int, ...] = ()
    xla: bool = False


class Observer:
    """Looks at each op's outputs: summarises them, follows rows and births, and records dumps."""

    def __init__(self, program: Program, recorder: Recorder) -> None:
        self._program, self._recorder = program, recorder
        self._names: dict[Hashable, str] = {}
        self._rows: list[RowLayout] = []
        self._heap = Heap()
        self._taken: set[str] = set()
        self._nodes: dict[Hashable, Node] = {}
        self.decisive: list[Value] = []
        """The losses that a NaN decided, and such inputs of an op that raised."""
        self.masks: set[Decision] = set()
        """The comparisons by which the user's code dropped the NaN that they met."""

    def name(self, op: Op, frame: Frame) -> str:
        """The op's name in the record. Two bodies may use the same one for different ops."""
        name = self._names.get((frame.path, op))
        if name is None:
            name = frame.prefix + op.name
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[frame.path, op] = name
        return name

    def _node(self, op: Op, frame: Frame, data: bool, variable: str | None = None) -> Node:
        key = frame.path, op, data, variable
        node = self._nodes.get(key)
        if node is None:
            hidden = not data or (op.type == "Identity" and bool(_PLUMBING.search(op.name)))
            node = self._nodes[key] = self._program.node(
                self.name(op, frame),
                op.type,
                op.label.inside(frame.caller),
                loop=frame.loop,
                variable=variable,
                bookkeeping=hidden,
            )
        return node

    def _input_node(self, op: Op, frame: Frame) -> Node:
        return replace(self._node(op, frame, True), phase="input")

    def batch(self, name: str, tensor: Tensor, layout: RowLayout | None, leaf: int | None) -> Value:
        """Record one tensor of the batch. `leaf` is its position in the batch, if it is dense."""
        if tensor is None or tensor.dtype == tf.variant:
            return Value(tensor, rows=RowLayout(None, None), data=True)
        if leaf is not None and layout is not None and layout not in self._rows:
            self._rows.append(layout)
        columns = () if leaf is None else lineage.first_cells(leaf, tf_private.shape_of(tensor))
        value = Value(tensor, rows=layout, cells=columns, data=True)
        op = Op(name, "Placeholder", (), (name,), {})
        return self._dump(op, self._input_node(op, Frame(self._program.top)), value)

    def captured(self, name: str, tensor: Tensor) -> Value:
        """Record a tensor that the step takes from outside, other than the batch."""
        op = Op(name, "Const", (), (name,), {})
        return self.outputs(op, Frame(self._program.top), [], [tensor])[0]

    def outputs(
        self,
        op: Op,
        frame: Frame,
        inputs: Sequence[Value],
        tensors: Sequence[Tensor],
        drawn: bool = False,
        variable: str | None = None,
    ) -> list[Value]:
        """Record an op's outputs, and give them as values for later ops."""
        if op.type == "IdentityN" and all(value.summary for value in inputs):
            return self._side_by_side(op, frame, inputs, tensors)
        data = drawn or (not op.facts.shape_only and any(value.data for value in inputs))
        # What comes out of an optional that came with the batch, or from an iterator, is input.
        is_input = op.facts.takes_batch or (
            bool(inputs) and op.type == "OptionalGetValue" and _is_unopened(inputs[0])
        )
        values, unwritten = [], op.facts.unwritten
        for slot, tensor in enumerate(tensors):
            # A handle that an op makes may name one of the user's resources, so it is dropped.
            dtype = tensor.dtype
            value = Value(None if dtype is tf.resource else tensor, data=data)
            values.append(value)
            if dtype is tf.resource or (unwritten and unwritten(slot, op.attrs)):
                continue
            shape = tf_private.shape_of(tensor)
            if dtype is tf.variant:
                value.items = lists.contents(op, inputs, slot, self._recorder.births)
                value.rows = (
                    RowLayout(None, None) if is_input else lists.rows_of(op, inputs, tensors, slot)
                )
            elif is_input:
                value.rows = RowLayout(0, shape[0]) if shape else None
                self._dump(op, self._input_node(op, frame), value, (), slot, frame)
            elif inputs and inputs[0].items is not None:
                self._take_out(op, frame, lists.taken_out(op, inputs, tensors, slot), value, slot)
            else:
                value.rows = rows.rows_of(op, inputs, tensors, slot) if data else None
                if data and value.rows is None:
                    replica = op.label.inside(frame.caller).replica if self._rows[1:] else 0
                    own = self._rows[replica or 0 :][:1]
                    value.rows = rows.rows_of_noise(op, shape, own[0] if own else None)
                node = self._node(op, frame, data, variable=variable)
                self._dump(op, node, value, inputs, slot, frame)
        return values

    def _side_by_side(
        self, op: Op, frame: Frame, inputs: Sequence[Value], tensors: Sequence[Tensor]
    ) -> list[Value]:
        """Record tensors that one op hands on, each as if by an identity of its own.

        An optimizer passes all its gradients through such an op, and none depends on another.
        """
        identity, values = replace(op, type="Identity"), []
        for slot, (read, tensor) in enumerate(zip(inputs, tensors, strict=True)):
            value = Value(tensor, rows=read.rows, data=read.data)
            node = self._node(op, frame, read.data)
            values.append(self._dump(identity, node, value, [read], slot, frame))
        return values

    def _take_out(self, op: Op, frame: Frame, entry: Value | None, value: Value, slot: int) -> None:
        """Record a tensor that is read from a container, as if an identity had handed it on."""
        if entry is not None:
            if not entry.serials:
                return  # It is raw memory, such as a reserve output.
            entry.summary, value.rows = summarise(tf_private.view(value.tensor)), entry.rows
        node, inputs = self._node(op, frame, value.data), [entry] if entry else []
        self._dump(replace(op, type="Identity"), node, value, inputs, slot, frame)

    def read(self, op: Op, frame: Frame, slot: Slot) -> Value:
        """Record the reading of a variable. If it is non-finite from the start, that is a birth."""
        if slot.value is not None:
            return self.outputs(op, frame, [slot.value], [slot.tensor], variable=slot.name)[0]
        summary = summarise(tf_private.view(slot.tensor))
        slot.before = summary
        node = self._node(op, frame, True, variable=slot.name)
        if summary.non_finite:
            owner = node.layer_path if slot.role == "weight" else None
            node = replace(node, phase="weights", layer_path=owner, site=None, forward_op=None)
        value = Value(slot.tensor, summary=summary, data=True)
        slot.value = self._dump(op, node, value, frame=frame)
        return slot.value

    def check_indices(self, op: Op, frame: Frame, inputs: Sequence[Value]) -> IndexFault | None:
        """An op's indices that are out of range. Call it just before the output is recorded."""
        if op.label.inside(frame.caller).phase in ("backward", "update"):
            return None

        def operand(slot: int, shape_only: bool) -> Any:
            value = inputs[slot]
            return np.array(value.shape) if shape_only else tf_private.view(value.tensor)

        for indexing in indices.indexings(op):
            if (stray := indices.strays(op, indexing, operand)) is not None:
                index = inputs[indexing.indices]
                return IndexFault(
                    self._recorder.serial,
                    stray.value,
                    stray.bound,
                    int(stray.where.sum()),
                    rows.batch_rows(stray.where, index.rows),
                    lineage.cells_under(stray.where, index.cells),
                    of_segments=indexing.kind == "segments",
                )
        return None

    def failed(self, op: Op, frame: Frame, inputs: Sequence[Value]) -> None:
        """Record an empty dump that stands for an op whose kernel raised."""
        serials = tuple(serial for value in inputs for serial in value.serials)
        node = self._node(op, frame, True)
        self.decisive += [value for value in inputs if value.decided]
        draft = Draft(node, 0, frame.iterations, (0,), "float32", Summary(0), serials, ())
        self._recorder.add(draft, np.zeros(0, np.float32))

    def _dump(
        self,
        op: Op,
        node: Node,
        value: Value,
        inputs: Sequence[Value] = (),
        slot: int = 0,
        frame: Frame | None = None,
    ) -> Value:
        """Fill in all that is followed about a value, and record it."""
        recorder, array = self._recorder, tf_private.view(value.tensor)
        value.serials, value.shape = (recorder.serial,), array.shape
        unchanged = op.facts.same_values
        if unchanged and inputs:
            value.summary = value.summary or inputs[0].summary
        elif any(read.tensor is value.tensor and read.is_all_nan for read in inputs):
            value.summary, unchanged = Summary(array.size, nan=array.size), True
        value.summary = value.summary or summarise(array)
        if inputs and value.data:
            value.cells = lineage.cells_of(op, inputs, slot, value)
        output = lineage.OpOutput(op, inputs, slot, value, array)
        if value.summary.non_finite and op.type != "Const":
            if op.type == "ReadVariableOp" and inputs:
                value.taint = inputs[0].taint
            else:
                source = {"input": "input", "weights": "variable"}.get(node.phase)
                source = source or ("adapted" if op.label.adapted else None)
                value.taint = lineage.trace_back(output, recorder.births, source)
        # A gradient depends on a decision only if the loss does, and that is noted here.
        may_be_decided = node.phase != "backward" and not op.facts.shape_only
        if may_be_decided and any(read.taint or read.decided for read in inputs):
            value.decided = decisions.marks(output, recorder.births, node.phase)
            if node.site is not None:  # A `where` inside a stock layer is not the user's mask.
                self.masks.update(decisions.used_as_masks(output))
            is_whole = array.ndim == 0 and node.loop is None and value.rows is None
            if value.decided and node.phase == "loss" and is_whole:
                self.decisive.append(value)
        if value.taint:
            value.times_zero = decisions.times_zero(output, recorder.births)
        if value.taint or any(read.portions for read in inputs):
            value.portions = portions.carried(output, recorder.births)
        draft = Draft(
            node,
            slot,
            frame.iterations if frame else (),
            array.shape,
            value.tensor.dtype.name,
            value.summary,
            tuple(serial for read in inputs for serial in read.serials),
            tuple(value.taint),
        )
        recorder.add(draft, array)
        if not unchanged:
            self._heap.note(array.nbytes)
        return value


def _is_unopened(optional: Value) -> bool:
    """Whether an optional holds a batch that no op has taken out yet."""
    return optional.rows is not None and optional.rows.size is None
