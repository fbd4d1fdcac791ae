"""What a step's results are, and which tensors inside it are worth a look at every step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfinspect.graph import operands
from tfinspect.graph.body import Body, Op
from tfinspect.graph.program import Place, Program
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import CallKind, Role
from tfinspect.record.ops import Indexing
from tfinspect.replay import decisions, indices
from tfinspect.replay.step import Named


@dataclass(frozen=True)
class IndexCheck:
    """A check at every step of the indices of an op whose kernel lets a bad one pass."""

    op: Op
    indexing: Indexing
    taps: Mapping[int, Tap]

    def is_violated(self, tapped: Mapping[Tap, Tensor]) -> bool:
        def operand(slot: int, shape_only: bool) -> Any:
            return tf_private.view(tapped[self.taps[slot]])

        return indices.strays(self.op, self.indexing, operand) is not None


@dataclass(frozen=True)
class Outline:
    """What the results of a step are. Numbers are positions among them."""

    results: Sequence[Named]
    floats: Sequence[int]
    """The results that can be non-finite."""
    loss: int | None
    running: Mapping[int, Sequence[Tap]]
    """For each result that sums over steps, what one step adds to its totals."""
    loss_increments: Sequence[Tap]
    """If the loss is a running mean, what one step adds to its numerator on each replica."""


def outline(program: Program, structure: Any) -> Outline:
    """Name a program's results. `structure` is what it returns, with real or symbolic tensors."""
    flat = tf_private.flatten_with_paths(structure, expand_composites=True)
    flat = [(path, tensor) for path, tensor in flat if isinstance(tensor, tf.Tensor)]
    if len(flat) != len(program.top.returns):
        raise ValueError("The step's results do not match its graph.")
    names = ["/".join(map(str, path)) for path, _ in flat]
    results = [Named(_role(program.kind, name, names), name) for name in names]
    floats = [i for i, (_, t) in enumerate(flat) if t.dtype.is_floating or t.dtype.is_complex]
    scalars = [i for i in floats if flat[i][1].shape.rank == 0 and flat[i][1].dtype.is_floating]
    losses = [i for i in scalars if _is_loss(names[i], names)]
    if program.kind == "function" and any(p.label.phase == "backward" for p in program.places):
        losses += scalars
    loss = next(iter(losses), None)
    running = {i: taps for i in floats if (taps := _increments(program, i)) is not None}
    loss_increments = None if loss is None else _increments(program, loss, numerator_only=True)
    return Outline(results, floats, loss, running, loss_increments or ())


def _role(kind: CallKind, name: str, names: Sequence[str]) -> Role:
    if kind in ("predict", "function"):
        return "prediction" if kind == "predict" else "output"
    return "loss" if _is_loss(name, names) else "metric"


def _is_loss(name: str, names: Sequence[str]) -> bool:
    """Whether a result is a loss: "loss" or, in a step without that, any with the word in it."""
    return name == "loss" if "loss" in names else "loss" in name


def _increments(program: Program, result: int, numerator_only: bool = False) -> list[Tap] | None:
    """What one step adds to the metric variables behind a result. `None` if there are none."""
    body, ref, path = program.top, program.top.returns[result], tuple[str, ...]()
    metrics = {body.arguments[i] for i, use in program.uses.items() if use.role == "metric"}
    while metrics and (call := body.maker(ref)) is not None and call.facts.control == "call":
        slot = call.outputs.index(_source(body, ref))
        body, path = program.bodies[call.functions[0]], (*path, call.name)
        passed = zip(body.arguments, call.inputs, strict=True)
        metrics = {inner for inner, outer in passed if outer in metrics}
        ref = body.returns[slot]
    read = metrics and _tensors_behind(body, ref, numerator_only) & metrics
    if not read:
        return None
    added = (_increment(body, op) for op in body.ops if read.intersection(op.inputs[:1]))
    return [Tap(path, increment) for increment in added if increment]


def _source(body: Body, ref: str) -> str:
    while body.makers[ref].type == "Identity":
        ref = body.makers[ref].inputs[0]
    return ref


def _increment(body: Body, op: Op) -> str | None:
    """What an op adds to a variable. Keras writes `total += x` as `total = total + x`."""
    if op.type == "AssignAddVariableOp":
        return op.inputs[1]
    total = body.maker(op.inputs[1]) if op.type == "AssignVariableOp" else None
    if total is None or total.type not in ("Add", "AddV2"):
        return None
    read = body.maker(total.inputs[0])
    return total.inputs[1] if read is not None and read.inputs == op.inputs[:1] else None


def _tensors_behind(body: Body, ref: str, numerator_only: bool) -> set[str]:
    """All the tensors that one is computed from, or only those of its quotients' numerators."""
    seen, pending = set(), [ref]
    while pending:
        if (ref := pending.pop()) not in seen:
            seen.add(ref)
            if (maker := body.makers.get(ref)) is not None:
                divides = numerator_only and maker.facts.passes == "quotient"
                pending.extend(maker.inputs[:1] if divides else maker.inputs)
    return seen


def index_checks(program: Program) -> tuple[list[IndexCheck], bool]:
    """The checks to make at every step, and whether some ops that need one cannot be reached."""
    checks, unreachable = [], False
    for place in program.places:
        op = place.op
        for indexing in indices.indexings(op):
            if op.facts.causes or place.label.phase in ("backward", "update"):
                continue
            is_fixed = _is_fixed(place.body, op.inputs[indexing.indices])
            if _raises_for_bad_index(place) or (is_fixed and _is_shape(place.body, op)):
                continue
            if place.direct:
                taps = {
                    slot: Tap(place.path, op.inputs[slot], "shape" if shape_only else "value")
                    for slot, shape_only in indices.operands_needed(indexing)
                }
                checks.append(IndexCheck(op, indexing, taps))
            else:
                unreachable = True
    return checks, unreachable


def _raises_for_bad_index(place: Place) -> bool:
    """The CPU's plain kernels check their indices; XLA's and the GPU's do not."""
    return not (place.xla or tf.config.list_logical_devices("GPU"))


def _is_fixed(body: Body, ref: str) -> bool:
    return isinstance(body.constant(ref), np.ndarray)


def _is_shape(body: Body, gather: Op) -> bool:
    source = body.maker(gather.inputs[0])
    return source is not None and source.type == "Shape"


def decision_taps(program: Program) -> tuple[list[Tap], bool]:
    """The tests for NaN to make at every step, and whether some that are needed cannot be made.

    They are for the ops that would make an ordinary number of a NaN, and so hide it.
    """
    taps, unreachable = [], False
    names = {body: name for name, body in program.bodies.items()}
    conditions = _loop_conditions(program)
    for place, ref in (*_decided_on(program), *_swallowed(program)):
        if place.direct:
            taps.append(Tap(place.path, ref, "any_nan"))
        elif names[place.body] in conditions:
            unreachable = True
        else:
            taps.append(Tap(place.path, ref, "any_nan", names[place.body]))
    return list(dict.fromkeys(taps)), unreachable


def _decided_on(program: Program) -> Iterator[tuple[Place, str]]:
    """The operands of argmaxes and the like that could hold a NaN."""
    for place in program.places:
        op, body = place.op, place.body
        if place.label.phase in ("backward", "metric") or not decisions.decides(op):
            continue
        if (
            op.type == "Cast"
            and _raises_for_bad_index(place)
            and operands.makes_bad_index(op, body)
        ):
            continue
        ref = op.inputs[0] if place.xla else operands.as_optimised(op, body)
        dtype = tf.as_dtype(op.attrs.get("SrcT") or op.attrs.get("T") or tf.float32)
        if dtype.is_floating and operands.may_be_nan(ref, body):
            yield place, ref


def _swallowed(program: Program) -> Iterator[tuple[Place, str]]:
    """The tensors through which a NaN from the user's own arithmetic could reach a ReLU or so.

    A step that trains needs no such test: there the NaN ruins the next layer's gradient.
    """
    if any(place.label.phase == "backward" for place in program.places):
        return
    forward = [place for place in program.places if place.label.phase in (None, "forward")]
    while forward and not forward[-1].op.facts.swallows:
        forward.pop()
    sources: dict[tuple[Body, tuple[str, ...]], list[Place]] = {}
    for place in forward[:-1]:
        layer = place.label.layers[-1].class_name if place.label.layers else ""
        is_stock = layer != "Lambda" and hasattr(keras.layers, layer)
        if not is_stock and operands.can_leave_its_domain(place.op, place.body):
            sources.setdefault((place.body, place.path), []).append(place)
    for (body, _), places in sources.items():
        for ref in operands.exposed_to_swallowing(body, {place.op for place in places}):
            yield places[0], ref


def _loop_conditions(program: Program) -> set[str]:
    """The functions that tell a loop whether to go on, and so can give out nothing else."""
    found = [p.op.attrs["cond"] for p in program.places if p.op.facts.control == "loop"]
    for name in found:
        found.extend(inner for op in program.bodies[name].ops for inner in op.functions)
    return set(found)
