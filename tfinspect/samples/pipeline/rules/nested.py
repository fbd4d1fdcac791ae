"""The rule for `flat_map` and `interleave`, whose function makes a pipeline of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfinspect import guard
from tfinspect.private.data_private import Stage
from tfinspect.samples import maps
from tfinspect.samples.lots import Name
from tfinspect.samples.pipeline import names, stateless
from tfinspect.samples.pipeline.rules.need import Enclosing, Need
from tfinspect.samples.pipeline.rules.sources import read_as_it_is
from tfinspect.samples.pipeline.rules.unread import BY_CHANCE, picks_inside
from tfinspect.samples.pipeline.tagged import Dataset, Tagged, Tags, unconverted


def rebuild_nested(stage: Stage, need: Need) -> Tagged:
    """Only the function's Python shows the stages inside it, so it is traced again."""
    if not tf.executing_eagerly():
        return read_as_it_is(stage, need)
    outer = need.input_of(stage, rows=False)
    if outer.is_batched:
        return read_as_it_is(stage, need)
    is_complete = outer.is_complete and not any(
        maps.can_make_nan(function) for chain in outer.chains for function in chain.functions
    )
    outer = outer.without_chains()
    if not guard.optional(lambda: stateless.traces_alike(stage), False):
        return _flatten_unseen(stage, outer, need)
    traced = []

    def rebuild_inner(tags: Tags, element: Any) -> Dataset:
        inner = Stage(stage.function.call_python(element))
        traced.append(need.rebuilt(inner, within=Enclosing(stage, outer, tags, inner)))
        return traced[-1].dataset

    dataset, tagged = _flattened(stage, outer.dataset, rebuild_inner), traced[-1]
    return replace(
        tagged,
        dataset=dataset,
        is_complete=tagged.is_complete and is_complete,
        doubt=tagged.doubt or outer.doubt,
        notes=outer.notes + tagged.notes,
        unread=outer.unread + tagged.unread,
    )


def _flatten_unseen(stage: Stage, outer: Tagged, need: Need) -> Tagged:
    """For a function that would now do something else. Its old trace is called as it is."""
    function, captured = stage.function, maps.captures_on_copies(stage.function)
    if function.op_types & {"RepeatDataset", "CacheDataset", "CacheDatasetV2"}:
        return read_as_it_is(stage, need)

    def call(tags: Tags, element: Any) -> Dataset:
        return Dataset.zip((Dataset.from_tensors(tags).repeat(), function.call(element, captured)))

    doubt = f"A record is traced only to the element that went into {stage.kind}."
    tagged = replace(
        outer,
        dataset=_flattened(stage, outer.dataset, call),
        namer=lambda at: Name(None, names.described(outer.namer(at)), doubt),
        block_length=None,
        is_complete=False,
    )
    return tagged.missing(BY_CHANCE.format(stage.kind)) if picks_inside(stage) else tagged


def _flattened(stage: Stage, dataset: Dataset, function: Callable[..., Dataset]) -> Dataset:
    if stage.kind == "flat_map":
        return dataset.flat_map(unconverted(function))
    lengths = stage.setting("cycle_length"), stage.setting("block_length")
    calls = stage.setting("num_parallel_calls")
    return dataset.interleave(unconverted(function), *lengths, num_parallel_calls=calls)
