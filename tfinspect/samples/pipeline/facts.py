"""What can be told of a pipeline without running it."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfinspect.private.data_private import Function, Stage
from tfinspect.record.ops import facts_of

_PLUMBING = frozenset({"Placeholder", "Identity", "NoOp", "Const"})
_IS_RANDOM = re.compile("(?<!Stateless)(Random|TruncatedNormal|Multinomial)|SampleDistorted|Rng")
_REORDERS = re.compile("Shuffle|Roll|TopK")


def upstream(stage: Stage) -> Iterator[Stage]:
    """The stage and all that it reads from."""
    yield stage
    for earlier in stage.inputs:
        yield from upstream(earlier)


def has(stage: Stage, *kinds: str) -> bool:
    return any(earlier.kind in kinds for earlier in upstream(stage))


def functions(stage: Stage) -> list[Function]:
    return [earlier.function for earlier in upstream(stage) if earlier.has_function]


def is_fixed_shuffle(stage: Stage) -> bool:
    """Whether its order is the same in every epoch, and follows from its seeds."""
    is_seeded = stage.number("seed") or stage.number("seed2")
    return bool(is_seeded) and stage.setting("reshuffle_each_iteration") is False


def is_scrambled(stage: Stage) -> bool:
    """Whether the order of its elements in training cannot be known."""
    shuffles = (earlier for earlier in upstream(stage) if "shuffle" in earlier.kind)
    return any(one.kind != "shuffle" or not is_fixed_shuffle(one) for one in shuffles)


def keeps_order(stage: Stage) -> bool:
    """Whether the rebuilt pipeline surely gives its records in the order of the first epoch."""
    draws = (earlier.function for earlier in upstream(stage) if earlier.kind == "filter")
    inner = (kind for function in functions(stage) for kind in function.op_types)
    return not (
        any(
            "shuffle" in one.kind or one.setting("deterministic") == "false"
            for one in upstream(stage)
        )
        or stage.dataset.options().deterministic is False
        or any(map(may_differ, draws))
        or any("ShuffleDataset" in kind for kind in inner)
    )


def is_endless(stage: Stage) -> bool:
    if stage.kind == "repeat" and (stage.number("count") or 0) < 0:
        return True
    if stage.kind == "take" and (stage.number("count") or 0) >= 0:
        return False
    if is_counter(stage):
        return True
    if stage.kind in ("random", "shuffle_and_repeat"):
        return True
    return (all if stage.kind == "zip" else any)(map(is_endless, stage.inputs))


def is_counter(stage: Stage) -> bool:
    """Whether it is a source without an end, such as what `enumerate` counts with."""
    is_source = tf.executing_eagerly() and not stage.inputs
    return is_source and bool(stage.dataset.cardinality() == tf.data.INFINITE_CARDINALITY)


def is_constant(stage: Stage) -> bool:
    """Whether all its elements come from one `from_tensors`."""
    return all(earlier.kind == "constant" for earlier in upstream(stage) if not earlier.inputs)


def runs_python(function: Function) -> bool:
    return any("PyFunc" in kind for kind in function.op_types)


def may_differ(function: Function) -> bool:
    """Whether two calls on one element can give different results."""
    draws = any(_IS_RANDOM.search(kind) for kind in function.op_types)
    return draws or runs_python(function) or "AssignVariableOp" in function.op_types


def reorders_rows(function: Function) -> bool:
    return any(_REORDERS.search(kind) for kind in function.op_types)


def only_repacks(function: Function) -> bool:
    return function.op_types <= _PLUMBING


def can_make_nan(function: Function) -> bool:
    """Whether it computes any float, and does not only move values about."""
    ops = (op for op in function.concrete.graph.get_operations() if op.type not in _PLUMBING)
    floats = (op for op in ops if any(tensor.dtype.is_floating for tensor in op.outputs))
    return any(facts_of(op.type).flow != "move" for op in floats)


def padding(stage: Stage) -> list[Any]:
    """The values that its batches are padded with."""
    padded = (earlier for earlier in upstream(stage) if earlier.kind == "padded_batch")
    return [
        value.numpy() for one in padded for value in tf.nest.flatten(one.setting("padding_values"))
    ]
