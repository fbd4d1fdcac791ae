"""Variants of a compiled step: with extra outputs, with extra inputs, or without side effects."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from tfinspect.graph.body import Body, Op
from tfinspect.graph.program import Program
from tfinspect.private import tf_private
from tfinspect.private.tf_private import FunctionDef, NodeDef

_numbers = itertools.count()
_BOOL = tf.bool.as_datatype_enum
_INT32 = tf.int32.as_datatype_enum
_INT64 = tf.int64.as_datatype_enum
_RESOURCE = tf.resource.as_datatype_enum


class Tap(NamedTuple):
    """A tensor inside a step that is to leave it as an extra output, or to be fed from outside.

    `path` names the calls that lead to it. Only a test for NaN can leave a loop or a branch.
    """

    path: tuple[str, ...]
    ref: str
    form: Literal["value", "shape", "any_nan"] = "value"
    """What leaves the step: the tensor, its shape, or whether it holds a NaN."""
    function: str = ""
    """Inside a loop or a branch, whose ops run several functions, the one that it is in."""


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
        self, function: str, body: Body, path: tuple[str, ...], caller: Op | None = None
    ) -> tuple[str, list[tuple[Tap, int]], list[tuple[Tap, int]]]:
        """Register a changed copy of one function. Gives its name, its taps and its feeds."""
        definition = tf_private.new_function_def()
        definition.CopyFrom(tf_private.function_def(function))
        definition.signature.name = f"{function}_watched{next(_numbers)}"
        nodes = {node.name: node for node in definition.node_def}
        given: dict[Tap, tuple[str, int]] = {}
        feeds: list[tuple[Tap, int]] = []

        def take(feed: Tap, dtype: int, shape: Any = None) -> str:
            feeds.append((feed, dtype))
            return _add_input(definition, dtype, shape)

        for op in body.ops:
            node, inner = nodes[op.name], (*path, op.name)
            if op.functions and self._changes(inner):
                for name in op.functions:
                    copy, inner_taps, inner_feeds = self._copy(
                        name, self._program.bodies[name], inner, op
                    )
                    _rename_function(node, name, copy)
                if op.facts.control == "call":
                    _widen_call(node, op, [(take(*feed), feed[1]) for feed in inner_feeds])
                    node.attr["Tout"].list.type.extend(dtype for _, dtype in inner_taps)
                elif inner_taps:
                    _widen_loop_or_branch(definition, node, op, len(inner_taps))
                for slot, (tap, dtype) in enumerate(inner_taps, len(op.outputs)):
                    given[tap] = f"{op.name}:output:{slot}", dtype
            # An assertion stays, so that a rerun raises where the real step did.
            is_muted = self._muted and op.type != "Assert"
            if is_muted and self._program.effect(op, body) == "side_effect":
                _become_no_op(node, op)

        dtypes = {argument.name: argument.type for argument in definition.signature.input_arg}
        dtypes.update(pair for op in body.ops for pair in zip(op.outputs, op.dtypes, strict=True))
        for tap in self._wanted[0]:
            if tap.path == path and tap.function in ("", function):
                given[tap] = _in_form(definition, tap, dtypes[tap.ref])
        if caller is None or caller.facts.control == "call":
            taps = [(tap, _add_output(definition, *tensor)) for tap, tensor in given.items()]
        else:
            taps = [(tap, _BOOL) for tap in self._wanted[0] if tap.path[: len(path)] == path]
            for tap, _ in taps:
                _hand_on_test(definition, given.get(tap), caller, function)
        fed = {
            f.ref: take(f, dtypes[f.ref], _declared_shape(body, f.ref))
            for f in self._wanted[1]
            if f.path == path
        }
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


def _declared_shape(body: Body, ref: str) -> Any:
    """The shape that an iterator declares for a tensor. Grappler's rewrites depend on it."""
    maker = body.makers[ref]
    shapes = maker.attrs.get("output_shapes")
    return shapes[maker.outputs.index(ref)].as_proto() if shapes else None


def _add_input(definition: FunctionDef, dtype: int, shape: Any = None) -> str:
    position = len(definition.signature.input_arg)
    name = f"tfinspect_feed_{position}"
    definition.signature.input_arg.add(name=name, type=dtype)
    if shape is not None:
        definition.arg_attr[position].attr["_output_shapes"].list.shape.append(shape)
    if "_input_shapes" in definition.attr:
        shape = tf.TensorShape(None).as_proto() if shape is None else shape
        definition.attr["_input_shapes"].list.shape.append(shape)
    return name


def _add_output(definition: FunctionDef, ref: str, dtype: int) -> int:
    name = f"tfinspect_tap_{len(definition.signature.output_arg)}"
    node = definition.node_def.add(name=name.title(), op="Identity", input=[ref])
    node.attr["T"].type = dtype
    definition.signature.output_arg.add(name=name, type=dtype)
    definition.ret[name] = f"{node.name}:output:0"
    return dtype


def new_node(definition: FunctionDef, op_type: str, *inputs: str) -> NodeDef:
    name = f"tfinspect_{len(definition.node_def)}"
    return definition.node_def.add(name=name, op=op_type, input=inputs)


def add_constant(definition: FunctionDef, value: object, dtype: int) -> str:
    node = new_node(definition, "Const")
    node.attr["dtype"].type = dtype
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    return f"{node.name}:output:0"


def _in_form(definition: FunctionDef, tap: Tap, dtype: int) -> tuple[str, int]:
    """The tensor that leaves the step for a tap, and its dtype."""
    if tap.form == "value":
        return tap.ref, dtype
    if tap.form == "any_nan":
        return _add_nan_test(definition, tap.ref, dtype), _BOOL
    node = new_node(definition, "VariableShape" if dtype == _RESOURCE else "Shape", tap.ref)
    node.attr["out_type"].type = _INT64
    if dtype != _RESOURCE:
        node.attr["T"].type = dtype
    return f"{node.name}:output:0", _INT64


def _add_nan_test(definition: FunctionDef, ref: str, dtype: int) -> str:
    each = new_node(definition, "IsNan", ref)
    flat = new_node(
        definition, "Reshape", f"{each.name}:y:0", add_constant(definition, [-1], _INT32)
    )
    test = new_node(definition, "Any", f"{flat.name}:output:0", add_constant(definition, 0, _INT32))
    each.attr["T"].type, flat.attr["T"].type = dtype, _BOOL
    flat.attr["Tshape"].type = test.attr["Tidx"].type = _INT32
    test.attr["keep_dims"].b = False
    return f"{test.name}:output:0"


def _hand_on_test(
    definition: FunctionDef, test: tuple[str, int] | None, caller: Op, function: str
) -> None:
    """Make a test for NaN an output of a branch or of a loop's function.

    A branch without the test gives false. A loop carries whether it has ever been true.
    """
    if caller.facts.control == "loop":
        so_far = _add_input(definition, _BOOL, tf.TensorShape([]).as_proto())
        if function == caller.attrs["body"]:
            either = test and f"{new_node(definition, 'LogicalOr', so_far, test[0]).name}:z:0"
            _add_output(definition, either or so_far, _BOOL)
    else:
        _add_output(definition, test[0] if test else add_constant(definition, False, _BOOL), _BOOL)


def _widen_loop_or_branch(definition: FunctionDef, node: NodeDef, op: Op, tests: int) -> None:
    """Give the op that many more boolean outputs."""
    is_loop = op.facts.control == "loop"
    if is_loop:
        starts = [add_constant(definition, False, _BOOL)] * tests
        node.input[:] = [*op.inputs, *starts, *(f"^{name}" for name in op.after)]
    node.attr["T" if is_loop else "Tout"].list.type.extend([_BOOL] * tests)
    if len(op.attrs.get("output_shapes", ())) == len(op.outputs):
        node.attr["output_shapes"].list.shape.extend([tf.TensorShape([]).as_proto()] * tests)
    node.attr.pop("_output_shapes", None)
    node.ClearField("experimental_type")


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
    """Replace an all-reduce with a plain sum over this process's replicas.

    A collective that fails aborts all later ones of the process, so a rerun must run none.
    """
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
