"""One iteration of a loop as the interpreter saw it, and whether another one is like it."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.graph.body import Body, Op
from tfinspect.graph.stacking import Loop
from tfinspect.private import tf_private
from tfinspect.record import Array, as_real, is_numeric
from tfinspect.replay import lists
from tfinspect.replay.recorder import Draft
from tfinspect.replay.value import Portion, Value

_IN_TEST = "test>"
"""Sets the refs of a loop's test apart from those of its body. No op's name has this character."""
_ELEMENTS_MOST = 1 << 24


class Seen(dict[str, Value]):
    """The values of one run of a loop's test or body, by ref, unless they take too much memory."""

    _elements = 0

    def keep(self, ref: str, value: Value) -> None:
        self._elements += math.prod(value.shape)
        if self.is_whole:
            self[ref] = value

    @property
    def is_whole(self) -> bool:
        return self._elements <= _ELEMENTS_MOST


@dataclass(frozen=True)
class Iteration:
    """All that one iteration computed, with the loop's test and its body taken as one function."""

    test: Body
    body: Body
    in_test: Mapping[str, Value]
    in_body: Mapping[str, Value]
    serials: range
    drafts: list[Draft]

    @cached_property
    def values(self) -> dict[str, Value]:
        return {**{self._renamed(ref): v for ref, v in self.in_test.items()}, **self.in_body}

    @cached_property
    def loop(self) -> Loop:
        """Those of its ops and variables that can change from one iteration to the next."""
        ends = zip(self.body.arguments, self.body.returns, strict=True)
        carried = {start: end for start, end in ends if self.body.before_identities(end) != start}
        changing, parts = set(carried), []
        tests = [
            replace(
                op,
                inputs=tuple(map(self._renamed, op.inputs)),
                outputs=tuple(map(self._renamed, op.outputs)),
            )
            for op in self.test.ops
        ]
        for ops in (tests, self.body.ops):
            part = []
            for op in ops:
                if not changing.isdisjoint(op.inputs) and op.outputs[0] in self.values:
                    changing.update(op.outputs)
                    part.append(op)
            parts.append(tuple(part))
        return Loop(parts[0], parts[1], self._renamed(self.test.returns[0]), carried)

    @property
    def ops(self) -> tuple[Op, ...]:
        """The ops whose outputs can change."""
        return *self.loop.test, *self.loop.body

    def _renamed(self, ref: str) -> str:
        if ref in self.test.arguments:
            return self.body.arguments[self.test.arguments.index(ref)]
        return _IN_TEST + ref

    def array(self, ref: str) -> Array:
        return tf_private.view(self.values[ref].tensor)

    def is_list(self, ref: str) -> bool:
        tensor = self.values[ref].tensor
        return tensor is not None and tensor.dtype == tf.variant

    def position(self, op: Op) -> int:
        """The entry of a list that an op read or wrote."""
        return lists.position(op, [self.values[ref] for ref in op.inputs])

    def entry_read(self, op: Op) -> Value | None:
        return (self.values[op.inputs[0]].items or {}).get(self.position(op))

    def repeats(self, earlier: "Iteration") -> bool:
        """Whether it differs from the iteration before in nothing but its finite numbers."""
        if self.values.keys() != earlier.values.keys() or len(self.drafts) != len(earlier.drafts):
            return False
        for ref, value in self.values.items():
            if not have_same_lineage(value, earlier.values[ref]):
                return False
            if value.summary is not None:
                stack = earlier.array(ref)[np.newaxis]
                if not has_same_faults(stack, self.array(ref))[0]:
                    return False
        return all(a.node is b.node for a, b in zip(self.drafts, earlier.drafts, strict=True))


def have_same_lineage(one: Value | None, other: Value | None) -> bool:
    """Whether two values hold the same rows, columns and births in the same places.

    What a NaN decided depends on finite values too, so such a value is like no other.
    """
    if one is None or other is None:
        return one is other
    if one.decided or other.decided:
        return False
    ours, theirs = _lineage(one), _lineage(other)
    return all(map(operator.is_, ours, theirs)) or _are_equal(ours, theirs)


def _lineage(value: Value) -> tuple[Any, ...]:
    marks = value.taint, value.times_zero, value.portions, value.cells
    return value.shape, value.data, len(value.serials), value.rows, *marks


def _are_equal(one: Any, other: Any) -> bool:
    """Equality, also for arrays inside tuples, dicts and portions."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return one.shape == other.shape and bool((one == other).all())
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(_are_equal, one.values(), other.values()))
    if isinstance(one, Portion):
        ours, theirs = ((p.held, p.labels, p.by_row) for p in (one, other))
        return one.born is other.born and _are_equal(ours, theirs)
    return bool(one == other)


def has_same_faults(stack: Array, model: Array) -> Array:
    """For each array in a stack, whether its NaNs and infinities are just those of `model`."""
    if stack.shape[1:] != model.shape:
        return np.zeros(len(stack), bool)
    if not is_numeric(model) or model.dtype.kind in "biu":
        return np.ones(len(stack), bool)
    rows, flat = as_real(stack).reshape(len(stack), -1), as_real(model).reshape(-1)
    is_finite = np.isfinite(flat)
    same = (np.isfinite(rows) == is_finite).all(axis=1)
    if not is_finite.all():
        theirs, own = np.compress(~is_finite, rows, axis=1), flat[~is_finite]
        same &= ((theirs == own) | (np.isnan(theirs) & np.isnan(own))).all(axis=1)
    return np.asarray(same)
