"""Follow a tensor back to where its values come from, and find those values in the batch."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tfinspect.diagnose.roles import downstream
from tfinspect.record import Array, Dump, NotKeptError, as_real, is_numeric, summarise
from tfinspect.record.ops import OPS, facts_of

MOVES = frozenset(
    {"Identity", "StopGradient", "EnsureShape", "Cast"}
    | {"Reshape", "Squeeze", "ExpandDims", "Transpose"}
)
"""Ops that hand on all the values of one operand."""
PICKS = frozenset({"StridedSlice", "Slice", "Split", "SplitV", "Unpack", "Select", "SelectV2"})
"""Ops that hand on some of them."""
CLIPS = frozenset(name for name, row in OPS.items() if row.clips)


def ancestry(dump: Dump, through: Collection[str] = MOVES) -> list[Dump]:
    """The dump, then its operand and so on, for as long as the ops are among `through`."""
    line = [dump]
    while dump.op_type in through:
        operands = list(filter(_is_data, dump.inputs))
        if facts_of(dump.op_type).flow == "select":
            # `Embedding` wraps negative ids around, and hands on the others in the last branch.
            operands = [each for each in operands if each.dtype != "bool"][-1:]
        if len(operands) != 1:
            break
        line.append(dump := operands[0])
    return line


def _is_data(dump: Dump) -> bool:
    """Whether a tensor depends on the batch or a weight, as a constant or a shape does not.

    The identities around a branch or a call are marked as bookkeeping whatever they hand on, so
    this looks behind them.
    """
    while dump.op_type == "Identity" and dump.input_indexes:
        dump = dump.inputs[0]
    return not dump.node.bookkeeping


def source(dump: Dump, through: Collection[str] = MOVES) -> Dump:
    """The tensor whose values this one hands on: the end of its `ancestry`."""
    return ancestry(dump, through)[-1]


def batch_values(part: Dump) -> Array | None:
    """The values of a numeric part of the batch. Unlike `get_tensor`, this never replays."""
    if part.phase != "input" or not part.shape or not part.summary.size:
        return None
    try:
        batch = part.step.batch
    except NotKeptError:
        return None
    for array in _arrays(batch):
        if array.ndim and array.shape[1:] == part.shape[1:] and is_numeric(array):
            own = array[: part.shape[0]]  # The first replica has the first rows.
            if summarise(own) == part.summary:
                return as_real(own)
    return None


def _arrays(nest: Any) -> Iterator[Array]:
    if isinstance(nest, np.ndarray):
        yield nest
    elif isinstance(nest, dict | tuple | list):
        for part in nest.values() if isinstance(nest, dict) else nest:
            yield from _arrays(part)


def masked_fraction(term: Dump) -> float:
    """The largest fraction of a term of the loss that masks and sample weights of 0 may drop."""
    later = {term, *downstream(term, lambda dump: dump.phase == "loss")}
    fraction = 0.0
    for dump in later - {term}:
        others = [d for d in dump.inputs if d not in later and d.summary.size]
        if dump.op_type in ("GatherV2", "GatherNd", "StridedSlice"):
            fraction += 1 - dump.summary.size / max(d.summary.size or 1 for d in dump.inputs)
        elif dump.op_type in ("Mul", "MulNoNan"):
            fraction += sum(weights.summary.zero / weights.summary.size for weights in others)
        elif facts_of(dump.op_type).flow == "select" and others and others[0] is dump.inputs[0]:
            false = others[0].summary.zero / others[0].summary.size
            fraction += 1 - false if dump.inputs[-1] in later else false
    return fraction
