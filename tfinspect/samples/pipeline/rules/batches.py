"""The rules for stages that join rows or split them."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfinspect.private.data_private import Stage
from tfinspect.private.tf_private import Tensor
from tfinspect.samples.pipeline import facts, names
from tfinspect.samples.pipeline.rules.need import Need
from tfinspect.samples.pipeline.rules.sources import read_as_it_is
from tfinspect.samples.pipeline.rules.unread import BY_CHANCE
from tfinspect.samples.pipeline.tagged import (
    LOST,
    MIXED,
    Chain,
    Dataset,
    Parcel,
    Tagged,
    Tags,
    new_key,
    unconverted,
)


def rebuild_batch(stage: Stage, need: Need) -> Tagged:
    """`batch`, `padded_batch` and `ragged_batch`."""
    is_ragged = stage.inputs[0].kind == "to_ragged"
    earlier = stage.inputs[0].inputs[0] if is_ragged else stage.inputs[0]
    tagged = need.rebuilt(earlier, rows=True)
    size, drops = stage.setting("batch_size"), stage.setting("drop_remainder")
    if tagged.is_batched:
        tagged = _by_first_record(tagged)
    # Without the shuffles and repeats, other records would be dropped than in training.
    is_reordered = facts.has(earlier, "shuffle", "repeat") or facts.is_scrambled(earlier)
    if stage.number("drop_remainder") and is_reordered and not need.counted:
        if facts.has(earlier, "generator"):
            tagged = tagged.missing(BY_CHANCE.format("drop_remainder"))
        else:
            tagged = _filled_up(tagged, size - 1)
    if stage.kind == "padded_batch":
        specs = tagged.dataset.element_spec[0]
        shapes = {key: spec.shape for key, spec in specs.items()}, stage.setting("padded_shapes")
        padding = dict.fromkeys(specs), stage.setting("padding_values")
        tagged = tagged.then(lambda dataset: dataset.padded_batch(size, shapes, padding, drops))
    else:
        tagged = tagged.then(lambda d: (d.ragged_batch if is_ragged else d.batch)(size, drops))
    chains = tuple(chain._replace(per_row=True) for chain in tagged.chains)
    return replace(tagged, chains=chains, ends_in_chain=False, block_length=None)


def _by_first_record(batches: Tagged) -> Tagged:
    """For batches that are to be rows of another batch. Each keeps its first record's positions."""

    def first(tags: Tags, element: Any) -> Any:
        return {key: tag[0] if tag.shape.rank else tag for key, tag in tags.items()}, element

    namer = batches.group_namer or names.of_several(batches.namer, "the batch from")
    return replace(batches.without_chains().map(first), namer=namer, group_namer=None)


def _filled_up(tagged: Tagged, count: Tensor) -> Tagged:
    """With its first records again at the end, so that `drop_remainder` drops only those."""
    key = new_key()
    own = tagged.map(lambda tags, element: ({**tags, key: False}, element))
    again = tagged.then(lambda dataset: dataset.repeat().take(count))
    fillers = again.map(lambda tags, element: ({**tags, key: True}, element))
    return replace(own, dataset=own.dataset.concatenate(fillers.dataset), filler=key)


def rebuild_unbatch(stage: Stage, need: Need) -> Tagged:
    if not all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(stage.dataset.element_spec)):
        return read_as_it_is(stage, need)
    tagged = need.input_of(stage, rows=False)
    return _split_batches(tagged) if tagged.is_batched else _split_records(tagged)


def _split_records(tagged: Tagged) -> Tagged:
    """`unbatch` on elements that no `batch` made. Each piece gets a position in its record."""
    key = new_key()

    def with_items(tags: Tags, element: Any) -> Any:
        count = _row_count(element)
        spread = {name: tf.fill([count], tag) for name, tag in tags.items()}
        return {**spread, key: tf.range(count)}, element

    return replace(
        tagged.without_chains().map(with_items).then(Dataset.unbatch),
        positions=(key, *tagged.positions),
        namer=names.of_items(key, tagged.namer, tagged.block_length),
        block_length=None,
    )


def _split_batches(tagged: Tagged) -> Tagged:
    """`unbatch` after a `batch`. If maps ran between, each row takes along its own part of what
    went into them and of what came out, so that it can be read back."""
    kept = [chain for chain in tagged.chains if chain.per_row]
    on_batches = [chain for chain in tagged.chains if not chain.per_row]
    last = on_batches[-1] if on_batches and tagged.ends_in_chain else None
    if last and all(spec.shape.rank for spec in tf.nest.flatten(last.given.spec)):
        kept.append(on_batches.pop())
    else:
        last = None
    if any(chain.maps.can_mix_rows for chain in on_batches):
        tagged = replace(tagged, doubt=MIXED)
    tagged = tagged.without_chains(kept)
    row_keys = [key for key in tagged.dataset.element_spec[0] if not (last and key in last.keys)]

    def spread(tags: Tags, element: Any) -> Any:
        count = _row_count(element)
        own = {key: _with_rows(tags[key], count) for key in row_keys}
        first = tagged.positions[0]
        own[first] = tf.where(_row_count(tags[first]) == count, own[first], LOST)
        given = last.given.unpack(tags) if last else ()
        return own, tf.nest.map_structure(lambda t: _with_rows(t, count), given), element

    rows = tagged.map(spread).dataset.unbatch()
    if last is None:
        return replace(tagged, dataset=rows.map(unconverted(lambda tags, _, row: (tags, row))))
    given, result = map(Parcel.of, rows.element_spec[1:])

    def packed(tags: Tags, went_in: Any, row: Any) -> Any:
        return {**tags, **given.pack(went_in), **result.pack(row)}, row

    chains = (*kept[:-1], Chain(last.functions, given, result=result))
    return replace(tagged, dataset=rows.map(unconverted(packed)), chains=chains)


def _row_count(element: Any) -> Tensor:
    return tf.shape(tf.nest.flatten(element)[0], tf.int64)[0]


def _with_rows(tensor: Tensor, count: Tensor) -> Tensor:
    """The tensor with so many rows. If it has fewer or none, the last or itself is repeated."""
    tensor = tensor if tensor.shape.rank else tensor[None]
    return tf.gather(tensor, tf.minimum(tf.range(count), _row_count(tensor) - 1))


def rebuild_window(stage: Stage, need: Need) -> Tagged:
    """A window keeps the positions of its first record."""
    arguments = [stage.setting(name) for name in ("size", "shift", "stride", "drop_remainder")]

    def by_first(tags: Tags, window: Any) -> Any:
        return {key: tag.take(1).get_single_element() for key, tag in tags.items()}, window

    tagged = need.input_of(stage, rows=True, counted=need.counted or not facts.is_endless(stage))
    tagged = _by_first_record(tagged) if tagged.is_batched else tagged.without_chains()
    size, shift, stride, drops = map(tf.get_static_value, arguments)
    is_reordered = facts.is_scrambled(stage) or (facts.is_endless(stage) and not need.counted)
    if is_reordered and not (stride == 1 and (shift == 1 or (shift == size and not drops))):
        tagged = tagged.missing(BY_CHANCE.format("window"))
    tagged = tagged.then(lambda dataset: dataset.window(*arguments)).map(by_first)
    return replace(tagged, namer=names.of_windows(tagged.namer), block_length=None)
