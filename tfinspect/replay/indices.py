"""Indices that lie outside what they index."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfinspect.graph.body import Op
from tfinspect.record import Array
from tfinspect.record.ops import Indexing


class Stray(NamedTuple):
    """The indices of an op that are out of range, with the first of them and its bound."""

    where: Array
    """A mask over the index operand."""
    value: int
    bound: int


def indexings(op: Op) -> Iterator[Indexing]:
    """The inputs of an op whose indices must be in range."""
    indexing = op.facts.indexing
    while indexing and op.attrs.get("bad_indices_policy") not in ("IGNORE", b"IGNORE"):
        yield indexing
        indexing = indexing.also


def operands_needed(indexing: Indexing) -> list[tuple[int, bool]]:
    """The inputs that `strays` asks for, each with whether its shape is enough."""
    by_value = indexing.kind in ("segments", "nd_shape")
    axis = [(2, False)] if indexing.kind == "axis" else []
    return [(indexing.indices, False), (indexing.bound, not by_value), *axis]


def strays(op: Op, indexing: Indexing, operand: Callable[[int, bool], Array]) -> Stray | None:
    """Find an op's bad indices. `operand(slot, shape_only)` gives an input's value or its shape."""
    indices, sizes, *axis = (operand(*needed) for needed in operands_needed(indexing))
    if indices.size == 0:
        return None
    if indexing.kind in ("nd", "nd_shape"):
        bound = sizes[: indices.shape[-1]]
    elif indexing.kind == "segments":
        bound = sizes
    elif indexing.kind == "classes":
        bound = sizes[-1]
    else:
        bound = sizes[int(axis[0]) if axis else op.attrs.get("batch_dims", 0)]
    where = indices >= bound
    if indexing.kind != "segments":  # TensorFlow drops negative segment ids by design.
        where = where | (indices < 0)
    if not where.any():
        return None
    first = int(np.argmax(where))
    return Stray(
        np.asarray(where),
        int(indices.flat[first]),
        int(np.broadcast_to(bound, indices.shape).flat[first]),
    )
