"""What can be told of a pipeline from its stages, without running it."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfinspect.private.data_private import READERS, Function, Stage
from tfinspect.samples import maps

PICKS = ("take", "skip", "shard")
"""The stages that choose elements by their number."""
UNCHANGING = ("prefetch", "cache", "snapshot", "with_options", "assert_cardinality")
"""The stages that hand on every element as it is, in order."""
_SAME_TENSORS = (
    *UNCHANGING,
    *PICKS,
    *("filter", "take_while", "ignore_errors", "repeat", "shuffle"),
    *("batch", "padded_batch", "to_ragged", "unbatch"),
)
"""The stages whose elements are made of the tensors that they got, with no function applied."""


def upstream(stage: Stage) -> Iterator[Stage]:
    """The stage and all that it reads from."""
    yield stage
    for earlier in stage.inputs:
        yield from upstream(earlier)


def sources(stage: Stage) -> list[Stage]:
    return [earlier for earlier in upstream(stage) if not earlier.inputs]


def has(stage: Stage, *kinds: str) -> bool:
    """Whether the stage, or one that it reads from, is of one of these kinds."""
    return any(earlier.kind in kinds for earlier in upstream(stage))


def functions(stage: Stage) -> list[Function]:
    """The functions of the stage and of all that it reads from."""
    return [function for earlier in upstream(stage) for function in earlier.functions]


def has_op(stage: Stage, *beginnings: str) -> bool:
    """Whether one of those functions holds such an op, as for a stage inside an `interleave`."""
    return any(kind.startswith(beginnings) for one in functions(stage) for kind in one.op_types)


def can_make_nan(stage: Stage) -> bool:
    """Whether any stage up to this one computes floats. What a generator gives counts as stored."""
    computing = (earlier for earlier in upstream(stage) if earlier.kind != "generator")
    return any(maps.can_make_nan(function) for one in computing for function in one.functions)


def length(dataset: tf.data.Dataset) -> int | None:
    """How many elements a dataset has, if it ends and that is known without reading it."""
    count = int(dataset.cardinality()) if tf.executing_eagerly() else -1
    return count if count >= 0 else None


def is_fixed_shuffle(stage: Stage) -> bool:
    """Whether it is a shuffle whose order follows from its seed, and is the same in every epoch."""
    if stage.kind != "shuffle" or stage.setting("reshuffle_each_iteration") is not False:
        return False
    return bool(stage.number("seed") or stage.number("seed2"))


def is_scrambled(stage: Stage) -> bool:
    """Whether a shuffle or a race of threads gives the elements in an order that is not known."""
    shuffles = (earlier for earlier in upstream(stage) if "shuffle" in earlier.kind)
    # `list_files` shuffles even a single file.
    shuffles = (one for one in shuffles if length(one.dataset) != 1)
    if not all(map(is_fixed_shuffle, shuffles)) or has_op(stage, "ShuffleDataset"):
        return True
    return any(earlier.is_sloppy for earlier in upstream(stage))


def is_parallel(stage: Stage) -> bool:
    return any(one.setting("num_parallel_calls") is not None for one in upstream(stage))


def allows_races(stage: Stage) -> bool:
    """Whether the pipeline's options let its parallel stages give their elements in any order."""
    return is_parallel(stage) and stage.dataset.options().deterministic is False


def keeps_order(stage: Stage) -> bool:
    """Whether the rebuilt pipeline surely gives its rows in the order of training's first epoch."""

    def keeps(one: Stage) -> bool:
        if one.kind in ("filter", "take_while"):
            return not maps.is_random(one.function)
        if one.kind in PICKS:
            return not is_endless(one)  # Otherwise it is left out, with the `repeat`.
        others = (
            "slices",
            "constant",
            "range",
            *READERS,
            "map",
            "zip",
            "flat_map",
            "interleave",
            "window",
        )
        return one.kind != "shuffle" and one.kind in (*_SAME_TENSORS, *others)

    has_inner_order = has_op(stage, "Shuffle", "Repeat", "ParallelInterleave", "RandomDataset")
    if has_inner_order or is_scrambled(stage) or allows_races(stage):
        return False
    return all(map(keeps, upstream(stage)))


def is_endless(stage: Stage) -> bool:
    if stage.kind == "repeat" and (stage.number("count") or 0) < 0:
        return True
    if stage.kind == "take" and (stage.number("count") or 0) >= 0:
        return False
    if stage.is_counter or stage.kind in ("random", "shuffle_and_repeat"):
        return True
    if stage.kind == "zip":
        return all(map(is_endless, stage.inputs))
    return any(map(is_endless, stage.inputs))


def is_constant(stage: Stage) -> bool:
    """Whether all its elements come from one `from_tensors`."""
    return all(source.kind == "constant" for source in sources(stage))


def random_tensors(stage: Stage) -> list[bool]:
    """For each tensor of the stage's elements, whether a random map has a part in its values."""
    if stage.kind == "map":
        return maps.results_reached(stage.function, random_tensors(stage.inputs[0]), by_draws=True)
    if stage.kind == "zip":
        return [flag for branch in stage.inputs for flag in random_tensors(branch)]
    if stage.kind in _SAME_TENSORS:
        return random_tensors(stage.inputs[0])
    count = len(tf.nest.flatten(stage.dataset.element_spec))
    return [any(map(maps.is_random, functions(stage)))] * count


def padding(stage: Stage) -> list[Any]:
    """The values that its batches are padded with."""
    padded = (earlier for earlier in upstream(stage) if earlier.kind == "padded_batch")
    return [
        value.numpy() for one in padded for value in tf.nest.flatten(one.setting("padding_values"))
    ]
