"""A program: one traced step with the functions that it calls, and what it does to variables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tfinspect.graph.body import NO_LABEL, Body, Label, Layer, Op, parse
from tfinspect.private import tf_private
from tfinspect.record import CallKind, Node, Phase, Role

_RESOURCE = 20  # DT_RESOURCE
_INT64 = 9  # DT_INT64, the state of a random generator

Effect = Literal["draw", "side_effect"]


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

    @property
    def can_be_tapped(self) -> bool:
        """Whether its results can be extra outputs of the step. Handles and raw memory cannot."""
        has_reserves = self.op.facts.unwritten is not None
        return self.direct and _RESOURCE not in self.op.dtypes and not has_reserves

    @property
    def has_seeded_kernel(self) -> bool:
        """Whether it draws from a seeded stream. XLA ignores the seeds of stateful ops."""
        return not self.xla and bool(self.op.attrs.get("seed") or self.op.attrs.get("seed2"))


class Use(NamedTuple):
    """What a step does with one of its resource inputs."""

    dtype: int = 0
    """Of a variable, if an op says it."""
    read_forward: bool = False
    written: bool = False
    by_optimizer: bool = False
    by_metric: bool = False
    opaque: bool = False
    """It is handed to an op whose doings cannot be followed, such as a dataset's `reduce`."""
    table: tuple[int, int] | None = None
    """For a lookup table, the dtypes of its keys and values."""

    @property
    def role(self) -> Role:
        if self.by_metric:
            return "metric"
        return "weight" if self.read_forward or self.opaque else "optimizer"

    @property
    def is_buffer(self) -> bool:
        """A layer's own state, which no optimizer trains."""
        return self.read_forward and not self.by_optimizer

    def joined(self, other: "Use") -> "Use":
        """What two ops do with the resource, together."""
        return Use._make(mine or theirs for mine, theirs in zip(self, other, strict=True))


class Program:
    """The bodies of one step: `top`, and those that its calls, loops and branches run."""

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
                    self.bodies[name] = parse(definition, labels.get(name, ()))
                    pending.append(self.bodies[name])
        steps = [top]
        for body in steps:  # A `train_step` may be a `tf.function` of its own.
            calls = (op for op in body.ops if op.facts.control == "call")
            bare = (op for op in calls if not op.label.layers and op.label.phase is None)
            steps.extend(self.bodies[op.functions[0]] for op in bare)
            _settle_phases(body, kind)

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
                    once = direct and op.facts.control == "call"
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
    def layers(self) -> dict[str, Layer]:
        """The step's layers by path, in order of execution."""
        found: dict[str, Layer] = {}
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

    def node(self, name: str, op_type: str, label: Label, **more: Any) -> Node:
        """What the record keeps about an op with this label. `more` has further fields of it."""
        return Node(
            name,
            op_type,
            label.phase or "forward",
            self._path(label),
            label.site,
            label.forward_op,
            replica=label.replica if self.replicas > 1 else None,
            **more,
        )

    def effect(self, op: Op, body: Body) -> Effect | None:
        """Why an op must not simply run again: it draws a fresh value, or acts on the world."""
        facts = op.facts
        if op.functions or facts.variable:
            return None
        if facts.repeatable:  # cuDNN's recurrent layers are, unless they have dropout.
            return "draw" if op.attrs.get("dropout") and "Backprop" not in op.type else None
        if facts.table == "find":
            return "draw" if self._writes_tables else None
        if facts.all_reduce:
            return "draw" if self.crosses_workers(op, body) else None
        if not tf_private.op_def(op.type).is_stateful:
            return None
        return "draw" if op.outputs else "side_effect"

    def crosses_workers(self, all_reduce: Op, body: Body) -> bool:
        """Whether an all-reduce may include replicas of other processes."""
        if all_reduce.type == "NcclAllReduce":
            return False
        group_size = body.constant(all_reduce.inputs[1])
        return group_size is None or int(group_size) > self.replicas

    @cached_property
    def _writes_tables(self) -> bool:
        return any(place.op.facts.table == "write" for place in self.places)

    @cached_property
    def uses(self) -> dict[int, Use]:
        """What it does with the resources among its inputs, by position."""
        uses: dict[int, Use] = {}
        self._follow(self.top, list(range(len(self.top.arguments))), NO_LABEL, uses)
        return dict(sorted(uses.items()))

    def _follow(
        self, body: Body, positions: Sequence[int | None], caller: Label, uses: dict[int, Use]
    ) -> list[int | None]:
        """Follow input handles through a body. Gives the handles among its results."""
        handles = dict(zip(body.arguments, positions, strict=True))
        for op in body.ops:
            inputs = [handles.get(ref) for ref in op.inputs]
            if op.type in ("Identity", "IdentityN"):
                handles.update(zip(op.outputs, inputs, strict=True))
            elif op.functions:
                passed = inputs[1:] if op.facts.control == "branch" else inputs
                for name in op.functions:
                    results = self._follow(self.bodies[name], passed, op.label.inside(caller), uses)
                handles.update(
                    zip(op.outputs, inputs if op.facts.control == "loop" else results, strict=True)
                )
            elif _may_use_variables(op.type):
                for position in _resources_among(op, inputs):
                    use = _use_by(op, op.label.inside(caller).phase)
                    uses[position] = uses.get(position, Use()).joined(use)
        return [handles.get(ref) for ref in body.returns]


def _may_use_variables(op_type: str) -> bool:
    """Whether an op may read or write a resource that it is given.

    A collective's handle only orders it, whereas a dataset's function can do anything.
    """
    is_stateful = tf_private.op_def(op_type).is_stateful and "Collective" not in op_type
    return is_stateful or "Dataset" in op_type


def _resources_among(op: Op, inputs: Sequence[int | None]) -> list[int]:
    """The step's inputs that an op takes as resources. For an unknown op, any may be one."""
    if op.facts.variable or op.facts.table:
        declared = zip(tf_private.op_def(op.type).input_arg, inputs, strict=False)
        inputs = [position for argument, position in declared if argument.type == _RESOURCE]
    return [position for position in inputs if position is not None]


def _use_by(op: Op, phase: Phase | None) -> Use:
    if op.facts.table:
        finds = op.facts.table == "find"
        return Use(table=(op.attrs["Tin"], op.attrs["Tout"]) if finds else None)
    if not op.facts.variable:
        return Use(written=True, opaque=True)
    written = op.facts.variable == "write"
    return Use(
        dtype=_INT64 if op.type.startswith("Rng") else op.attrs.get("dtype", op.attrs.get("T", 0)),
        read_forward=phase in ("forward", "loss", None),
        written=written,
        by_optimizer=written and phase == "update",
        by_metric=written and phase == "metric",
    )


def _settle_phases(body: Body, kind: CallKind) -> None:
    """Give a phase to what a custom step computes outside any layer, loss, optimizer or metric.

    The Python stack says nothing about such ops, so the phase follows from what they read: a
    gradient, a metric, or the output of the last layer.
    """
    before_layer: set[str] = set()
    for op in reversed(body.ops):
        in_layer = op.label.layers and op.label.phase is None
        if op.label.phase != "backward" and (in_layer or not before_layer.isdisjoint(op.outputs)):
            before_layer.update(op.inputs)
    trains = any(op.label.phase == "backward" for op in body.ops)
    has_loss = trains or kind in ("fit", "evaluate")
    after_layer: set[str] = set()
    after_gradient: set[str] = set()
    after_metric: set[str] = set()
    for op in body.ops:
        label = op.label
        if label.phase is None and not label.layers and before_layer.isdisjoint(op.outputs):
            if not after_gradient.isdisjoint(op.inputs):
                op.label = label = replace(label, phase="update")
            elif not after_metric.isdisjoint(op.inputs):
                op.label = label = replace(label, phase="metric")
            elif has_loss and not after_layer.isdisjoint(op.inputs):
                op.label = label = replace(label, phase="loss")
        if label.phase in ("backward", "update"):
            if label.phase == "backward" or not after_gradient.isdisjoint(op.inputs):
                after_gradient.update(op.outputs)
        elif label.phase == "metric":
            after_metric.update(op.outputs)
        elif label.layers or label.phase == "loss" or not after_layer.isdisjoint(op.inputs):
            after_layer.update(op.outputs)
