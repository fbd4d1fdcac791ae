"""Variants of a compiled step: with extra outputs, with extra inputs, or without side effects."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from tfinspect.graph.body import CALLS, Body, Op
from tfinspect.graph.program import Program
from tfinspect.private import tf_private
from tfinspect.private.tf_private import FunctionDef, NodeDef

_numbers = itertools.count()
_BOOL = tf.bool.as_datatype_enum
_INT32 = tf.int32.as_datatype_enum
_INT64 = tf.int64.as_datatype_enum
_RESOURCE = tf.resource.as_datatype_enum


class Tap(NamedTuple):
    """A tensor inside a step, reached through plain calls only."""

    path: tuple[str, ...]
    ref: str
    form: Literal["value", "shape", "any_nan"] = "value"
    """What leaves the step: the tensor, its shape, or whether it holds a NaN."""


class Variant:
    """A renamed copy of a function. The new name gives it random kernels of its own.

    `taps` follow the results and `feeds` follow the inputs, each in the order of the
    attribute of that name. A fed tensor's op does not run.
    """

    def __init__(
        self,
        program: Program,
        function: str,
        taps: Sequence[Tap] = (),
        feeds: Sequence[Tap] = (),
        muted: bool = False,
    ) -> None:
        self._program, self._muted = program, muted
        self._wanted = (list(dict.fromkeys(taps)), list(feeds))
        self.name, tapped, fed = self._copy(function, program.top, ())
        self.taps = [tap for tap, _ in tapped]
        self.feeds = [feed for feed, _ in fed]

    def _copy(
        self, function: str, body: Body, path: tuple[str, ...]
    ) -> tuple[str, list[tuple[Tap, int]], list[tuple[Tap, int]]]:
        definition = tf_private.new_function_def()
        definition.CopyFrom(tf_private.function_def(function))
        definition.signature.name = f"{function}_watched{next(_numbers)}"
        nodes = {node.name: node for node in definition.node_def}
        taps: list[tuple[Tap, int]] = []
        feeds: list[tuple[Tap, int]] = []

        def take(feed: Tap, dtype: int) -> str:
            feeds.append((feed, dtype))
            return _add_input(definition, dtype)

        def give(tap: Tap, ref: str, dtype: int) -> None:
            form = tap.form if path == tap.path else "value"
            if form == "any_nan":
                ref, dtype = _add_nan_test(definition, ref, dtype), _BOOL
            taps.append((tap, _add_output(definition, ref, dtype, form == "shape")))

        for op in body.ops:
            node = nodes[op.name]
            for name in op.functions:
                inner = (*path, op.name)
                if not self._changes(inner):
                    continue
                copy, inner_taps, inner_feeds = self._copy(name, self._program.bodies[name], inner)
                _rename_function(node, name, copy)
                if op.type in CALLS:
                    _widen_call(node, op, [(take(*feed), feed[1]) for feed in inner_feeds])
                    for slot, (tap, dtype) in enumerate(inner_taps, len(op.outputs)):
                        node.attr["Tout"].list.type.append(dtype)
                        give(tap, f"{op.name}:output:{slot}", dtype)
            # An assertion stays, so that a rerun raises where the real step did.
            is_muted = self._muted and op.type != "Assert"
            if is_muted and self._program.effect(op, body) == "side_effect":
                _become_no_op(node, op)

        dtypes = {argument.name: argument.type for argument in definition.signature.input_arg}
        dtypes.update(pair for op in body.ops for pair in zip(op.outputs, op.dtypes, strict=True))
        for tap in self._wanted[0]:
            if tap.path == path:
                give(tap, tap.ref, dtypes[tap.ref])
        fed = {f.ref: take(f, dtypes[f.ref]) for f in self._wanted[1] if f.path == path}
        for ref in fed:
            _become_no_op(nodes[body.makers[ref].name], body.makers[ref])
        local = (op for op in body.ops if self._muted and op.peers and op.outputs[0] not in fed)
        sums = {op.outputs[0]: _become_sum(definition, nodes[op.name], op) for op in local}
        _replace_refs(definition, fed | sums)
        tf_private.register_function(definition, owner=self)
        return definition.signature.name, taps, feeds

    def _changes(self, path: tuple[str, ...]) -> bool:
        """Whether anything must change in the functions that the op at `path` runs."""
        wanted = itertools.chain(*self._wanted)
        return self._muted or any(tap.path[: len(path)] == path for tap in wanted)


def _add_input(definition: FunctionDef, dtype: int) -> str:
    name = f"tfinspect_feed_{len(definition.signature.input_arg)}"
    definition.signature.input_arg.add(name=name, type=dtype)
    if "_input_shapes" in definition.attr:
        definition.attr["_input_shapes"].list.shape.add(unknown_rank=True)
    return name


def _add_output(definition: FunctionDef, ref: str, dtype: int, shape_only: bool) -> int:
    name = f"tfinspect_tap_{len(definition.signature.output_arg)}"
    node = definition.node_def.add(name=name.title(), op="Identity", input=[ref])
    if shape_only:
        node.op = "VariableShape" if dtype == _RESOURCE else "Shape"
        node.attr["out_type"].type = _INT64
    if node.op != "VariableShape":
        node.attr["T"].type = dtype
    result = _INT64 if shape_only else dtype
    definition.signature.output_arg.add(name=name, type=result)
    definition.ret[name] = f"{node.name}:output:0"
    return int(result)


def _add_nan_test(definition: FunctionDef, ref: str, dtype: int) -> str:
    name = f"tfinspect_nan_{len(definition.signature.output_arg)}"

    def constant(part: str, value: object) -> str:
        node = definition.node_def.add(name=f"{name}/{part}", op="Const")
        node.attr["dtype"].type = _INT32
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int32))
        return f"{node.name}:output:0"

    each = definition.node_def.add(name=f"{name}/each", op="IsNan", input=[ref])
    inputs = [f"{each.name}:y:0", constant("shape", [-1])]
    flat = definition.node_def.add(name=f"{name}/flat", op="Reshape", input=inputs)
    inputs = [f"{flat.name}:output:0", constant("axis", 0)]
    test = definition.node_def.add(name=name, op="Any", input=inputs)
    each.attr["T"].type, flat.attr["T"].type = dtype, _BOOL
    flat.attr["Tshape"].type = test.attr["Tidx"].type = _INT32
    test.attr["keep_dims"].b = False
    return f"{name}:output:0"


def _widen_call(node: NodeDef, op: Op, inputs: list[tuple[str, int]]) -> None:
    node.input[:] = [*op.inputs, *(ref for ref, _ in inputs), *(f"^{name}" for name in op.after)]
    node.attr["Tin"].list.type.extend(dtype for _, dtype in inputs)
    node.attr.pop("_output_shapes", None)
    node.ClearField("experimental_type")


def _rename_function(node: NodeDef, old: str, new: str) -> None:
    for value in node.attr.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            if function.name == old:
                function.name = new


def _become_no_op(node: NodeDef, op: Op) -> None:
    node.op = "NoOp"
    node.input[:] = [f"^{name}" for name in op.after]
    node.attr.clear()
    node.ClearField("experimental_type")


def _become_sum(definition: FunctionDef, node: NodeDef, all_reduce: Op) -> str:
    """A collective that fails aborts all later ones of the process, so a rerun runs none."""
    dtype, count = all_reduce.dtypes[0], len(all_reduce.peers)
    _become_no_op(node, all_reduce)
    node.op, node.input[:] = "AddN", [*all_reduce.peers, *node.input]
    node.attr["T"].type, node.attr["N"].i = dtype, count
    if all_reduce.attrs.get("final_op") != b"Div":
        return f"{node.name}:sum:0"
    size = definition.node_def.add(name=f"{node.name}/size", op="Const")
    size.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(count, dtype))
    inputs = [f"{node.name}:sum:0", f"{size.name}:output:0"]
    mean = definition.node_def.add(name=f"{node.name}/mean", op="Div", input=inputs)
    size.attr["dtype"].type = mean.attr["T"].type = dtype
    return f"{mean.name}:z:0"


def _replace_refs(definition: FunctionDef, new: dict[str, str]) -> None:
    if not new:
        return
    for node in definition.node_def:
        node.input[:] = [new.get(ref, ref) for ref in node.input]
    for name, ref in list(definition.ret.items()):
        definition.ret[name] = new.get(ref, ref)
