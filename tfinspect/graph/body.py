"""A traced function as plain data: bodies of ops in an order in which they can run."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.private import tf_private
from tfinspect.private.tf_private import FunctionDef, NodeDef
from tfinspect.record import Phase, Site
from tfinspect.record.ops import OpFacts, facts_of


class Layer(NamedTuple):
    """A Keras layer as a label knows it. It keeps no reference to the layer."""

    name: str
    class_name: str
    id: int


@dataclass(frozen=True, slots=True)
class Label:
    """Where an op was made: in which layers, in which phase of the step, and on which line.

    For an op inside a called function, it tells only what lies inside that function.
    """

    layers: tuple[Layer, ...] = ()
    """The layers being called, outermost first."""
    in_model: bool = False
    """Whether the outermost of them is a whole model."""
    phase: Phase | None = None
    site: Site | None = None
    forward_op: str | None = None
    replica: int | None = None
    adapted: bool = False
    """The layer holds statistics from `adapt`, which reach the graph as constants."""

    def inside(self, caller: "Label") -> "Label":
        """This label, completed by that of the op which calls its function."""
        if caller is NO_LABEL:
            return self
        # A `call` that is itself a `tf.function` shows its layer on both sides.
        repeated = bool(caller.layers) and caller.layers[-1:] == self.layers[:1]
        return Label(
            caller.layers + self.layers[repeated:],
            caller.in_model if caller.layers else self.in_model,
            self.phase if caller.phase is None or self.phase == "backward" else caller.phase,
            self.site or caller.site,
            self.forward_op,
            caller.replica if self.replica is None else self.replica,
            self.adapted,
        )


NO_LABEL = Label()


@dataclass(slots=True, eq=False)
class Op:
    """One op of a traced function.

    Its tensors are named by refs, as in a `FunctionDef`: `argument`, or `node:output:0`.
    """

    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    label: Label = NO_LABEL
    dtypes: tuple[int, ...] = ()
    after: tuple[str, ...] = ()
    """Names of ops that must run first, though it reads nothing from them."""
    proto: NodeDef | None = None
    peers: tuple[str, ...] = ()
    """For an all-reduce, what each replica of this process puts in."""
    facts: OpFacts = field(init=False)

    def __post_init__(self) -> None:
        self.facts = facts_of(self.type)

    @property
    def functions(self) -> list[str]:
        """The names of the bodies that a call, a loop or a branch runs."""
        if self.facts.control in (None, "dataset_loop"):
            return []
        return list(tf.nest.flatten([self.attrs[name] for name in self.facts.functions]))


@dataclass(eq=False)
class Body:
    """One traced function: its arguments, its ops in running order, and its results."""

    arguments: tuple[str, ...]
    ops: list[Op]
    returns: tuple[str, ...]
    effects: frozenset[str] = field(default_factory=frozenset)
    """Names of the ops that run though no result depends on them."""
    xla: bool = False

    @cached_property
    def makers(self) -> dict[str, Op]:
        """For each tensor, the op that computes it."""
        return {ref: op for op in self.ops for ref in op.outputs}

    @cached_property
    def live(self) -> frozenset[Op]:
        """The ops that TensorFlow does not prune."""
        needed, names, live = set(self.returns), set(self.effects), set()
        for op in reversed(self.ops):
            if op.name in names or not needed.isdisjoint(op.outputs):
                live.add(op)
                needed.update(op.inputs)
                names.update(op.after)
        return frozenset(live)

    @cached_property
    def readers(self) -> Counter[str]:
        """How often each tensor is used by a live op or returned."""
        return Counter(ref for op in self.live for ref in op.inputs) + Counter(self.returns)

    @cached_property
    def last_uses(self) -> dict[Op, list[str]]:
        """The tensors that can be freed after each op."""
        last = {ref: op for op in self.ops for ref in (*op.outputs, *op.inputs, *op.peers)}
        freed, returned = defaultdict(list), set(self.returns)
        for ref, op in last.items():
            if ref not in returned:
                freed[op].append(ref)
        return freed

    def before_identities(self, ref: str) -> str:
        """The tensor or argument that a chain of identities hands on as `ref`."""
        while (op := self.makers.get(ref)) is not None and op.type == "Identity":
            ref = op.inputs[0]
        return ref

    def maker(self, ref: str) -> Op | None:
        """The op that computes a tensor, looking through identities."""
        return self.makers.get(self.before_identities(ref))

    def constant(self, ref: str) -> Any:
        """The value of a tensor that is a constant, else `None`."""
        op = self.maker(ref)
        return tf.make_ndarray(op.attrs["value"]) if op and op.type == "Const" else None


def parse(definition: FunctionDef, labels: Sequence[Label]) -> Body:
    """Read a `FunctionDef`. `labels` follows the order of its nodes, and may be shorter."""
    ops = [_parse_node(node) for node in definition.node_def]
    for op, label in zip(ops, labels, strict=False):
        op.label = label
    _join_all_reduces(ops)
    signature = definition.signature
    return Body(
        tuple(argument.name for argument in signature.input_arg),
        _sorted(ops),
        tuple(definition.ret[output.name] for output in signature.output_arg),
        frozenset(definition.control_ret.values()),
        "_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b,
    )


def _parse_node(node: NodeDef) -> Op:
    attrs = {key: _attr(value) for key, value in node.attr.items() if key[0] != "_"}
    refs, op_type = list(node.input), node.op
    signature = tf_private.op_def(op_type)
    if signature is None:  # An old-style call, whose type is the function's name.
        signature = tf_private.function_def(op_type).signature
        op_type, attrs = "PartitionedCall", {"f": op_type}
    outputs = list(_outputs(node.name, signature, attrs))
    return Op(
        node.name,
        op_type,
        tuple(ref for ref in refs if ref[0] != "^"),
        tuple(ref for ref, _ in outputs),
        attrs,
        dtypes=tuple(dtype for _, dtype in outputs),
        after=tuple(ref[1:] for ref in refs if ref[0] == "^"),
        proto=node,
    )


def _outputs(name: str, signature: Any, attrs: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for output in signature.output_arg:
        if output.type_list_attr:
            dtypes = attrs[output.type_list_attr]
        else:
            count = attrs[output.number_attr] if output.number_attr else 1
            dtypes = [attrs[output.type_attr] if output.type_attr else output.type] * count
        for position, dtype in enumerate(dtypes):
            yield f"{name}:{output.name}:{position}", dtype


def _attr(value: Any) -> Any:
    """An attribute in the form that eager execution takes."""
    kind = value.WhichOneof("value")
    if kind != "list":
        return _plain(kind, getattr(value, kind))
    filled = value.list.ListFields()
    return [_plain(described.name, item) for described, items in filled for item in items]


def _plain(kind: str, value: Any) -> Any:
    if kind == "shape":
        return tf.TensorShape(value)
    return value.name if kind == "func" else value


def _join_all_reduces(ops: Iterable[Op]) -> None:
    """Give each all-reduce its `peers`. The n-th ones of all devices belong together."""
    made: Counter[str] = Counter()
    groups = defaultdict(list)
    for op in ops:
        if op.facts.all_reduce and op.proto is not None:
            groups[made[op.proto.device]].append(op)
            made[op.proto.device] += 1
    for group in groups.values():
        for op in group:
            op.peers = tuple(peer.inputs[0] for peer in group)


def _sorted(ops: list[Op]) -> list[Op]:
    """The ops in a stable topological order.

    The graph's own order is not one: the gradient of a loop adds ops that the loop itself needs.
    """
    position = {op.name: index for index, op in enumerate(ops)}
    waiting, followers = [], defaultdict(list)
    for index, op in enumerate(ops):
        names = {ref.partition(":")[0] for ref in op.inputs + op.peers if ":" in ref}
        before = [position[name] for name in names.union(op.after) if name in position]
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(index)
    ready, order = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        index = heapq.heappop(ready)
        order.append(ops[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return order
