"""The rules for stages that take one element at a time: they choose, repeat or map it."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfinspect.private import data_private
from tfinspect.private.data_private import Stage
from tfinspect.samples import maps
from tfinspect.samples.pipeline import facts, names
from tfinspect.samples.pipeline.rules.need import Need
from tfinspect.samples.pipeline.rules.sources import leading_length
from tfinspect.samples.pipeline.rules.unread import BY_CHANCE, filters_by_chance, noting_stored_copy
from tfinspect.samples.pipeline.tagged import (
    MIXED,
    Chain,
    Parcel,
    Tagged,
    Tags,
    can_be_carried,
    captures_element,
    unconverted,
)


def leave_out(stage: Stage, need: Need) -> Tagged:
    """For a stage that changes no element."""
    return noting_stored_copy(need.input_of(stage), stage)


def rebuild_shuffle(stage: Stage, need: Need) -> Tagged:
    tagged = need.input_of(stage)
    if need.counted and facts.is_fixed_shuffle(stage):
        return tagged.then(lambda dataset: data_private.shuffled_like(dataset, stage))
    return tagged


def rebuild_repeat(stage: Stage, need: Need) -> Tagged:
    if need.counted or stage.number("count") == 0:
        return need.input_of(stage).then(lambda dataset: dataset.repeat(stage.setting("count")))
    return need.input_of(stage)


def rebuild_pick(stage: Stage, need: Need) -> Tagged:
    """`take`, `skip` and `shard`."""
    earlier = stage.inputs[0]
    is_scrambled = facts.is_scrambled(earlier)
    if is_scrambled and not (stage.kind == "take" and facts.has(earlier, "generator")):
        tagged = need.input_of(stage, counted=need.counted and facts.is_endless(stage))
        is_bound = stage.kind == "take" and tf.executing_eagerly()
        if not (is_bound and tagged.dataset.cardinality() == tf.data.INFINITE_CARDINALITY):
            return tagged.noting(
                f"The order of the records before the pipeline's {stage.kind} is not fixed, as it "
                "is after a shuffle with a seed and reshuffle_each_iteration=False. So all the "
                "records that it could pick were read."
            )
    if facts.is_endless(stage) and not need.counted:
        return need.input_of(stage)  # What it leaves out comes round again.
    settings = ("num_shards", "index") if stage.kind == "shard" else ("count",)
    arguments = [stage.setting(name) for name in settings]
    tagged = need.input_of(stage, counted=True).then(lambda d: getattr(d, stage.kind)(*arguments))
    return tagged.missing(BY_CHANCE.format(stage.kind)) if is_scrambled else tagged


def rebuild_filter(stage: Stage, need: Need) -> Tagged:
    """`filter` and `take_while`."""
    function, captured = stage.function, maps.captures_on_copies(stage.function)
    ends_early = stage.kind == "take_while"
    needs_order = ends_early and not facts.is_endless(stage)
    tagged = need.input_of(stage, counted=need.counted or needs_order)
    keeps = unconverted(lambda tags, element: function.call(element, captured))
    tagged = tagged.then(lambda dataset: getattr(dataset, stage.kind)(keeps))
    if filters_by_chance(stage) or (ends_early and facts.is_scrambled(stage)):
        return tagged.missing(BY_CHANCE.format(stage.kind))
    return tagged


def rebuild_ignore_errors(stage: Stage, need: Need) -> Tagged:
    return need.input_of(stage, ignores_errors=True).then(lambda dataset: dataset.ignore_errors())


def rebuild_map(stage: Stage, need: Need) -> Tagged:
    """The map joins the chain of the one before it, or opens a chain if one may be needed."""
    tagged, function = need.input_of(stage), stage.function
    if (starts := stage.window_starts) is not None:
        tagged = replace(tagged, namer=names.of_time_series(tagged.positions[0], starts))
    chains, opened = tagged.chains, None
    if tagged.ends_in_chain and not captures_element(function):
        chains = (*chains[:-1], chains[-1]._replace(functions=(*chains[-1].functions, function)))
    elif _opens_chain(stage, need):
        opened = Parcel.of(function.takes)
        chains = (*chains, Chain((function,), opened))
    captured = maps.captures_on_copies(function)

    def apply(tags: Tags, element: Any) -> Any:
        carried = opened.pack(element) if opened else {}
        return {**tags, **carried}, function.call(element, captured)

    is_followed = chains is not tagged.chains
    if not (is_followed or need.rows) and maps.can_mix_rows(function):
        tagged = replace(tagged, doubt=MIXED)
    if tagged.block_length and (
        leading_length(function.gives) != tagged.block_length or maps.can_mix_rows(function)
    ):
        tagged = replace(tagged, block_length=None)
    return replace(
        tagged.map(apply, num_parallel_calls=stage.setting("num_parallel_calls")),
        chains=chains,
        ends_in_chain=is_followed,
        is_complete=tagged.is_complete and (is_followed or not maps.can_make_nan(function)),
    )


def _opens_chain(stage: Stage, need: Need) -> bool:
    """Whether what goes into a map is worth carrying: to replay it, show it or read a row back."""
    function, earlier = stage.function, stage.inputs[0]
    # A whole array that is zipped to each element is too large to travel with it.
    is_bulky = earlier.kind == "zip" and any(map(facts.is_constant, earlier.inputs))
    if is_bulky or not can_be_carried(function) or maps.only_repacks(function):
        return False
    takes_text = any(spec.dtype == tf.string for spec in tf.nest.flatten(function.takes))
    return takes_text or not need.rows or maps.can_make_nan(function)
