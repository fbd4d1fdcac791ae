"""The ops that a layer runs on its input, and the first at which two layers part."""

import itertools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect import guard, stack
from tfinspect.comparing.reference import arrays_in, difference, non_finite_in, sample_of
from tfinspect.comparing.side import Arguments, Side, is_draw, listening, tensors_in
from tfinspect.graph import sites
from tfinspect.private import tf_private
from tfinspect.record import Array, Site, is_numeric
from tfinspect.record.ops import facts_of


class RanOp(NamedTuple):
    """An op that ran in a layer, on something that comes from the layer's input."""

    op_type: str
    site: Site | None
    sources: tuple[int, ...]
    """The positions of the ops that gave its operands."""
    shape: tuple[int, ...]
    sample: Array
    is_finite: bool


def ops_of(side: Side, layer: Any, arguments: Arguments) -> tuple[list[RanOp], bool]:
    """The ops on the way from a layer's input, and whether random numbers reach its output."""
    ran: list[RanOp] = []
    noisy: dict[int, Any] = {}
    makers = {id(tensor): (weakref.ref(tensor), -1) for tensor in tensors_in(arguments)}
    outermost = sys._getframe()

    def on_op(op_type: str, inputs: Any, outputs: Any) -> None:
        if is_draw(op_type) or any(id(tensor) in noisy for tensor in tf.nest.flatten(inputs)):
            noisy.update((id(output), output) for output in outputs or ())
        known = ((tensor, makers.get(id(tensor))) for tensor in tf.nest.flatten(inputs))
        sources = tuple(maker[1] for tensor, maker in known if maker and maker[0]() is tensor)
        if not sources or facts_of(op_type).shape_only:
            return
        frames = itertools.takewhile(lambda f: f is not outermost, stack.frames(sys._getframe()))
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        site = next((sites.site_at(*line) for line in lines if sites.is_users(line[0])), None)
        for slot, output in enumerate(outputs or ()):
            is_raw = slot and facts_of(op_type).unwritten
            if tf.is_symbolic_tensor(output) or is_raw or not output.dtype.is_numpy_compatible:
                continue
            if is_numeric(array := tf_private.view(output)):
                makers[id(output)] = weakref.ref(output), len(ran)
                is_finite = not non_finite_in([array])
                ran.append(RanOp(op_type, site, sources, array.shape, sample_of(array), is_finite))

    with listening(on_op):
        output = side.call(layer, arguments)
    return ran, any(id(tensor) in noisy for tensor in tensors_in(output))


def first_non_finite_op(side: Side, layer: Any, arguments: Arguments) -> RanOp | None:
    ran = guard.optional(lambda: ops_of(side, layer, arguments)[0], list[RanOp]())
    return next((op for op in ran if not op.is_finite), None)


def first_apart(
    ops: Sequence[RanOp], others: Sequence[RanOp], arguments: Arguments, rounding: float
) -> RanOp | None:
    """The first op that the output comes from, and whose values the others never have."""
    known = defaultdict(list)
    for array in arrays_in(arguments):
        known[array.size].append(sample_of(array))
    for op in others:
        known[math.prod(op.shape)].append(op.sample)
    apart, pending = set(), [len(ops) - 1]
    while pending:
        if (at := pending.pop()) >= 0 and at not in apart:
            op = ops[at]
            if all(difference([op.sample], [s]) > rounding / 4 for s in known[math.prod(op.shape)]):
                apart.add(at)
                pending += op.sources
    computing = (ops[at] for at in sorted(apart) if not _only_moves(ops[at].op_type))
    return next(computing, ops[min(apart)] if apart else None)


def _only_moves(op_type: str) -> bool:
    return facts_of(op_type).same_values or op_type == "Cast"
