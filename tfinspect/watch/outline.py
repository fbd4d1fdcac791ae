"""What a step's results are, and which tensors inside it are worth a look at every step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.record import CallKind, Role
from tfinspect.record.ops import Indexing, facts_of
from tfinspect.replay import indices, tf_private
from tfinspect.replay.graph import CALLS, Body, Op
from tfinspect.replay.program import Program
from tfinspect.replay.recipe import Named
from tfinspect.replay.rewrite import Tap
from tfinspect.replay.tf_private import Tensor


@dataclass(frozen=True)
class IndexSite:
    """An op whose kernel lets a bad index pass."""

    op: Op
    indexing: Indexing
    taps: Mapping[int, Tap]

    def is_violated(self, tapped: Mapping[Tap, Tensor]) -> bool:
        def operand(slot: int, shape_only: bool) -> Any:
            return tf_private.view(tapped[self.taps[slot]])

        return indices.strays(self.op, self.indexing, operand) is not None


@dataclass(frozen=True)
class Outline:
    results: Sequence[Named]
    floats: Sequence[int]
    """The results that can be non-finite."""
    loss: int | None
    running: Mapping[int, Sequence[Tap]]
    """For each result that sums over steps, what one step adds to its totals."""
    totals: frozenset[int]
    """The inputs that are those totals."""


def outline(program: Program, structure: Any) -> Outline:
    """`structure` is what the step returns, with real or symbolic tensors."""
    flat = tf_private.flatten_with_paths(structure, expand_composites=True)
    flat = [(path, tensor) for path, tensor in flat if isinstance(tensor, tf.Tensor)]
    if len(flat) != len(program.top.returns):
        raise ValueError("The step's results do not match its graph.")
    results = [_named(program.kind, path) for path, _ in flat]
    floats = [i for i, (_, t) in enumerate(flat) if t.dtype.is_floating or t.dtype.is_complex]
    scalars = [i for i in floats if flat[i][1].shape.rank == 0 and flat[i][1].dtype.is_floating]
    losses = sorted(
        (i for i in scalars if "loss" in results[i].name), key=lambda i: results[i].name != "loss"
    )
    if program.kind == "function" and any(p.label.phase == "backward" for p in program.places):
        losses += scalars
    running, totals = _running(program, floats)
    return Outline(results, floats, next(iter(losses), None), running, totals)


def _named(kind: CallKind, path: tuple[Any, ...]) -> Named:
    name = "/".join(map(str, path))
    if kind == "predict":
        return Named("prediction", name)
    role: Role = "output" if kind == "function" else "loss" if "loss" in name else "metric"
    return Named(role, name)


def _running(
    program: Program, floats: Sequence[int]
) -> tuple[dict[int, list[Tap]], frozenset[int]]:
    positions = [i for i, use in program.uses.items() if use.role == "metric"]
    running, totals = {}, set[int]()
    for result in floats if positions else ():
        body, ref, path = program.top, program.top.returns[result], tuple[str, ...]()
        metrics = {body.arguments[position]: position for position in positions}
        while (call := body.maker(ref)) is not None and call.type in CALLS:
            slot = call.outputs.index(_source(body, ref))
            body, path = program.bodies[call.functions[0]], (*path, call.name)
            passed = zip(body.arguments, call.inputs, strict=True)
            metrics = {inner: metrics[outer] for inner, outer in passed if outer in metrics}
            ref = body.returns[slot]
        read = _variables_behind(body, ref).intersection(metrics)
        if read:
            totals.update(metrics[handle] for handle in read)
            added = (_increment(body, op) for op in body.ops if read.intersection(op.inputs[:1]))
            running[result] = [Tap(path, increment) for increment in added if increment]
    return running, frozenset(totals)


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


def _variables_behind(body: Body, ref: str) -> set[str]:
    seen, pending = set(), [ref]
    while pending:
        if (ref := pending.pop()) not in seen:
            seen.add(ref)
            pending.extend(body.makers[ref].inputs if ref in body.makers else ())
    return seen


def index_sites(program: Program) -> list[IndexSite]:
    """The CPU's plain kernels check their indices; XLA's and the GPU's do not."""
    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    sites = []
    for place in program.places:
        op, facts = place.op, facts_of(place.op.type)
        if facts.indexing is None or facts.causes or not place.direct:
            continue
        if not (place.xla or has_gpu) or place.label.phase in ("backward", "update"):
            continue
        if _is_fixed(place.body, op.inputs[facts.indexing.indices]) and _is_shape(place.body, op):
            continue
        needed = indices.operands_needed(facts.indexing)
        taps = {slot: Tap(place.path, op.inputs[slot], shape) for slot, shape in needed}
        sites.append(IndexSite(op, facts.indexing, taps))
    return sites


def _is_fixed(body: Body, ref: str) -> bool:
    return isinstance(body.constant(ref), np.ndarray)


def _is_shape(body: Body, gather: Op) -> bool:
    source = body.maker(gather.inputs[0])
    return source is not None and source.type == "Shape"
