"""One traced step with the functions that it calls, and what can be read off it unrun."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tfinspect.record import CallKind, Node, Phase, Role
from tfinspect.replay import graph, tf_private
from tfinspect.replay.graph import BRANCHES, CALLS, CONTROL_FLOW, LOOPS, NO_LABEL, Body, Label, Op
from tfinspect.replay.phases import settle_phases

READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
_WRITE_PREFIXES = (
    "Assign",
    "ResourceScatter",
    "ResourceApply",
    "ResourceSparseApply",
    "ResourceStridedSliceAssign",
    "RngReadAndSkip",
    "RngSkip",
)
_REPEATABLE = frozenset(
    {
        "VarIsInitializedOp",
        "LookupTableSizeV2",
        "EagerPyFunc",
        "PyFunc",
        "ResourceCountUpTo",
        "CollectiveAssignGroupV2",
    }
)
_TABLE_WRITES = frozenset({"LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2"})

Effect = Literal["draw", "side_effect"]


def writes_variable(op_type: str) -> bool:
    return op_type.startswith(_WRITE_PREFIXES)


@dataclass(frozen=True, slots=True)
class Place:
    """An op as it is reached from the top of the step."""

    op: Op
    body: Body
    label: Label
    path: tuple[str, ...]
    """The names of the ops that call its function."""
    direct: bool
    """Whether those are all plain calls, so that it runs exactly once in each step."""
    xla: bool


@dataclass(slots=True)
class Use:
    """What a step does with one variable."""

    dtype: int | None = None
    written: bool = False
    role: Role = "optimizer"


class Program:
    def __init__(
        self,
        top: Body,
        labels: Mapping[str, Sequence[Label]],
        kind: CallKind,
        model: str | None,
    ) -> None:
        """`model` is the name of the Keras model whose step this is, if it is one."""
        self.top, self.kind, self.model = top, kind, model
        self.bodies: dict[str, Body] = {}
        pending = [top]
        while pending:
            for name in (name for op in pending.pop().ops for name in op.functions):
                if name not in self.bodies:
                    definition = tf_private.function_def(name)
                    self.bodies[name] = graph.parse(definition, labels.get(name, ()))
                    pending.append(self.bodies[name])
        steps = [top]
        for body in steps:  # A `train_step` may be a `tf.function` of its own.
            calls = (op for op in body.ops if op.type in CALLS)
            bare = (op for op in calls if not op.label.layers and op.label.phase is None)
            steps.extend(self.bodies[op.functions[0]] for op in bare)
            settle_phases(body, kind)

    @cached_property
    def places(self) -> list[Place]:
        """The live ops of the whole step."""
        return list(self._walk(self.top, NO_LABEL, (), True, False))

    def _walk(
        self, body: Body, caller: Label, path: tuple[str, ...], direct: bool, xla: bool
    ) -> Iterator[Place]:
        xla = xla or body.xla
        for op in body.ops:
            if op in body.live:
                label = op.label.inside(caller)
                yield Place(op, body, label, path, direct, xla)
                for name in op.functions:
                    once = direct and op.type in CALLS
                    yield from self._walk(self.bodies[name], label, (*path, op.name), once, xla)

    @cached_property
    def unaliased(self) -> frozenset[str]:
        """The inputs that no op hands on under another name, so that their last use is known."""
        handing_on = (op for op in self.top.ops if op.functions or "Identity" in op.type)
        return frozenset(self.top.arguments).difference(*(op.inputs for op in handing_on))

    @cached_property
    def replicas(self) -> int:
        return 1 + max((place.label.replica or 0 for place in self.places), default=0)

    @cached_property
    def layers(self) -> dict[str, graph.Layer]:
        """By path, in order of execution."""
        found: dict[str, graph.Layer] = {}
        for label in {(p.label.layers, p.label.in_model): p.label for p in self.places}.values():
            for depth, layer in enumerate(label.layers, 1):
                if path := self._path(replace(label, layers=label.layers[:depth])):
                    found.setdefault(path, layer)
        return found

    def _path(self, label: Label) -> str | None:
        names = [layer.name for layer in label.layers]
        if self.model is None:
            return "/".join(names) if len(names) > label.in_model else None
        if not (label.in_model and names[:1] == [self.model]):
            names.insert(0, self.model)  # A custom step that calls the model's parts itself.
        return "/".join(names) if len(names) > 1 else None

    def node(self, name: str, op_type: str, label: Label, loop: str | None = None) -> Node:
        return Node(
            name,
            op_type,
            label.phase or "forward",
            self._path(label),
            label.site,
            label.forward_op,
            loop=loop,
            replica=label.replica if self.replicas > 1 else None,
        )

    def effect(self, op: Op, body: Body) -> Effect | None:
        """Why an op must not simply run again: it draws a fresh value, or acts on the world."""
        if op.type in CONTROL_FLOW or op.type in READS or op.type in _REPEATABLE:
            return None
        if writes_variable(op.type):
            return None
        if op.type == "LookupTableFindV2":
            return "draw" if self._writes_tables else None
        if op.type in graph.ALL_REDUCES:
            return "draw" if self.crosses_workers(op, body) else None
        if not tf_private.op_def(op.type).is_stateful:
            return None
        return "draw" if op.outputs else "side_effect"

    def crosses_workers(self, all_reduce: Op, body: Body) -> bool:
        if all_reduce.type == "NcclAllReduce":
            return False
        group_size = body.constant(all_reduce.inputs[1])
        return group_size is None or int(group_size) > self.replicas

    @cached_property
    def _writes_tables(self) -> bool:
        return any(place.op.type in _TABLE_WRITES for place in self.places)

    @cached_property
    def uses(self) -> dict[int, Use]:
        """The variables among the step's inputs, by position."""
        uses: dict[int, Use] = {}
        self._follow(self.top, list(range(len(self.top.arguments))), NO_LABEL, uses)
        return {position: use for position, use in uses.items() if use.dtype is not None}

    def _follow(
        self, body: Body, positions: Sequence[int | None], caller: Label, uses: dict[int, Use]
    ) -> list[int | None]:
        """Follow input handles through a body. Gives the handles among its results."""
        handles = dict(zip(body.arguments, positions, strict=True))
        for op in body.ops:
            inputs = [handles.get(ref) for ref in op.inputs]
            if op.type in ("Identity", "IdentityN"):
                handles.update(zip(op.outputs, inputs, strict=True))
            elif op.type in CONTROL_FLOW:
                passed = inputs[1:] if op.type in BRANCHES else inputs
                for name in op.functions:
                    results = self._follow(self.bodies[name], passed, op.label.inside(caller), uses)
                handles.update(
                    zip(op.outputs, inputs if op.type in LOOPS else results, strict=True)
                )
            elif op.type in READS or writes_variable(op.type):
                label = op.label.inside(caller)
                for position in variable_slots(op):
                    if (argument := inputs[position]) is not None:
                        _note_use(uses.setdefault(argument, Use()), op, label.phase)
        return [handles.get(ref) for ref in body.returns]


def variable_slots(op: Op) -> list[int]:
    """Which inputs of a variable op are handles."""
    arguments = tf_private.op_def(op.type).input_arg
    return [slot for slot, argument in enumerate(arguments) if argument.type == _RESOURCE]


_RESOURCE = 20  # DT_RESOURCE
_INT64 = 9  # DT_INT64, the state of a random generator


def _note_use(use: Use, op: Op, phase: Phase | None) -> None:
    if op.type.startswith("Rng"):
        use.dtype = _INT64
    elif op.type != "VariableShape":
        use.dtype = op.attrs.get("dtype", op.attrs.get("T"))
    if writes_variable(op.type):
        use.written = True
        if phase == "metric":
            use.role = "metric"
    if phase in ("forward", "loss", None) and use.role == "optimizer":
        use.role = "weight"
