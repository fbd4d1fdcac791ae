"""Find each layer's output, weights and gradients in a step's graph, from its ops' labels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from tfinspect.graph.body import Body, Op
from tfinspect.graph.program import Place, Program
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private


class LayerOutput(NamedTuple):
    """A tensor that leaves a layer."""

    tap: Tap
    activation: Op | None
    """The layer's last op, if the step leaves it out because its loss takes the logits."""


class Gradient(NamedTuple):
    """The gradient of one weight on one replica."""

    values: Tap
    indices: Tap | None
    """The rows of the weight that the values belong to, if it is sparse, as an embedding's is."""


@dataclass
class LayerTaps:
    """Where one layer's tensors are. Those of its sublayers' weights are among them."""

    outputs: list[LayerOutput] = field(default_factory=list)
    weights: set[int] = field(default_factory=set)
    """Positions among the step's inputs."""
    gradients: dict[int, list[Gradient]] = field(default_factory=lambda: defaultdict(list))
    """By replica."""


def find_layer_taps(program: Program) -> dict[str, LayerTaps]:
    """By path, in order of execution. A layer that runs no op, or only in a loop, has none."""
    layers = {path: LayerTaps() for path in program.layers}
    by_call: dict[tuple[str, ...], list[Place]] = defaultdict(list)
    for place in program.places:
        if place.direct:
            by_call[place.path].append(place)
    # For each function that is called, which of its arguments are the step's variables.
    handles: dict[tuple[str, ...], dict[str, int]] = {}
    handles[()] = {program.top.arguments[position]: position for position in program.uses}
    callers: dict[tuple[str, ...], Sequence[str]] = {}
    for path, places in by_call.items():
        graph = _Function(program, places)
        for place in places:
            op, owners = place.op, graph.owners(place)
            if op.facts.control == "call":
                passed = zip(program.bodies[op.functions[0]].arguments, op.inputs, strict=True)
                known = handles[path]
                handles[(*path, op.name)] = {new: known[old] for new, old in passed if old in known}
                callers[(*path, op.name)] = owners
            if place.label.phase in (None, "forward"):
                weights = [handles[path][ref] for ref in op.inputs if ref in handles[path]]
                for owner in owners:
                    layers[owner].weights.update(weights)
                    if owner not in callers.get(path, ()):
                        layers[owner].outputs += graph.outputs(place, owner)
        for source, gradient in graph.gradients():
            for owner in graph.owners(source):
                layers[owner].gradients[source.label.replica or 0].append(gradient)
    return {path: taps for path, taps in layers.items() if taps.outputs}


class _Function:
    """The live ops of one function of a step, with the ops that read each tensor."""

    def __init__(self, program: Program, places: Sequence[Place]) -> None:
        self._program, self._places = program, places
        self._body: Body = places[0].body
        self._makers = {ref: place for place in places for ref in place.op.outputs}
        self._readers: Mapping[str, list[Place]] = defaultdict(list)
        for place in places:
            for ref in place.op.inputs:
                self._readers[ref].append(place)
        self._owners: dict[object, list[str]] = {}
        unused = (op for op in self._body.ops if op.outputs and not self._readers[op.outputs[0]])
        self._activations = {op.inputs[0]: op for op in unused if op.facts.gives and op.inputs}

    def owners(self, place: Place) -> list[str]:
        """The paths of the op's layer and of the layers around that."""
        label = place.label
        if (key := (label.layers, label.in_model)) not in self._owners:
            names = (self._program.node("", "", label).layer_path or "").split("/")
            paths = ("/".join(names[:count]) for count in range(1, len(names) + 1))
            self._owners[key] = [path for path in paths if path in self._program.layers]
        return self._owners[key]

    def outputs(self, place: Place, layer: str) -> Iterator[LayerOutput]:
        """The op's results that leave the layer, other than for the backward pass."""
        op = place.op
        for slot, ref in enumerate(op.outputs):
            is_raw = op.facts.unwritten and op.facts.unwritten(slot, op.attrs)
            if is_raw or op.facts.variable or not _gives_floats(op, slot):
                continue
            readers = (r for r in self._readers[ref] if r.label.phase != "backward")
            if ref in self._body.returns or any(layer not in self.owners(r) for r in readers):
                activation = self._activations.get(ref)
                is_own = activation is not None and activation.label.layers == op.label.layers
                yield LayerOutput(Tap(place.path, ref), activation if is_own else None)

    def gradients(self) -> Iterator[tuple[Place, Gradient]]:
        """The tensors that the backward pass hands on, each with an op of its weight's layer."""
        handed: dict[bool, list[tuple[Place, Place, str]]] = {True: [], False: []}
        for place in self._places:
            if place.label.phase == "backward":
                for slot, ref in enumerate(place.op.outputs):
                    if self._is_handed_on(ref) and (source := self._nearest_in_layer(place)):
                        handed[_gives_floats(place.op, slot)].append((source, place, ref))
        indices = defaultdict(list)
        for source, place, ref in handed[False]:
            if place.op.inputs:
                indices[source.label, place.op.type].append(Tap(place.path, ref))
        for source, place, ref in handed[True]:
            rows = indices[source.label, place.op.type]
            yield source, Gradient(Tap(place.path, ref), rows.pop(0) if rows else None)

    def _is_handed_on(self, ref: str) -> bool:
        is_result = ref in self._body.returns and not self._places[0].path
        return is_result or any(reader.label.phase == "update" for reader in self._readers[ref])

    def _nearest_in_layer(self, place: Place) -> Place | None:
        """A sum of gradients, as for a shared or regularised weight, is itself in no layer."""
        pending = [place]
        for each in pending:
            if each.label.layers:
                return each
            makers = (self._makers.get(ref) for ref in each.op.inputs)
            pending += [m for m in makers if m and m.label.phase == "backward" and m not in pending]
        return None


def _gives_floats(op: Op, slot: int) -> bool:
    """An eager op does not list its dtypes, so they follow from its definition."""
    if op.dtypes:
        return bool(tf.as_dtype(op.dtypes[slot]).is_floating)
    declared = tf_private.op_def(op.type).output_arg
    argument = declared[min(slot, len(declared) - 1)]
    dtype = argument.type or op.attrs.get(argument.type_attr)
    return bool(dtype and tf.as_dtype(dtype).is_floating)
