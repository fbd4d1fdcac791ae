"""The rules that give records their positions: for a source, and for a stage with no rule."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect.private.data_private import READERS, Function, Stage
from tfinspect.samples.pipeline import facts, names, stateless
from tfinspect.samples.pipeline.files import Files, Format
from tfinspect.samples.pipeline.rules.need import Need
from tfinspect.samples.pipeline.rules.unread import BY_CHANCE, may_lose_records, noting_stored_copy
from tfinspect.samples.pipeline.tagged import Dataset, Tagged, Tags, new_key


def rebuild_source(stage: Stage, need: Need) -> Tagged:
    key, within = new_key(), need.within
    namer, group_namer, length = names.by_position(key), None, None
    sliced = stage.setting("tensors")[0] if stage.kind == "slices" else None
    is_array = sliced is not None and (
        not tf.is_symbolic_tensor(sliced) or sliced.op.type == "Const"
    )
    if stage.kind in READERS and (layout := Format.of(stage)) and stage.reads_in_order:
        namer = _file_namer(key, stage, layout, need)
    elif stage.kind in READERS:
        namer = names.after(key, stage)
    elif is_array:
        namer = names.of_slices(key, stage)
    elif within is not None and facts.has(within.stage.inputs[0], "window"):
        group_namer = within.outer.namer
        namer = names.of_several(names.of_items(key, group_namer, None), "the")
    elif within is not None:
        is_whole_block = sliced is not None and sliced.op.type == "Placeholder"
        namer = names.of_items(
            key, within.outer.namer, within.outer.block_length if is_whole_block else None
        )
    if within is None and stage.kind in ("slices", "constant", "generator"):
        length = leading_length(stage.dataset.element_spec)
    tagged = _numbered(stage.dataset, key, namer, need)
    return replace(tagged, group_namer=group_namer, block_length=length)


def read_as_it_is(stage: Stage, need: Need) -> Tagged:
    """Read the stage's own elements, which are then known only by their place in its stream."""
    if not stage.inputs:
        return rebuild_source(stage, need)
    keeps_repeats = need.counted or not facts.is_endless(stage)
    key, dataset = new_key(), stateless.copy_of(stage, keeps_repeats)
    tagged = _numbered(dataset, key, names.after(key, stage), need)
    tagged = replace(tagged, is_complete=not facts.can_make_nan(stage))
    for earlier in facts.upstream(stage):
        if may_lose_records(earlier, keeps_repeats):
            tagged = tagged.missing(BY_CHANCE.format(earlier.kind))
        tagged = noting_stored_copy(tagged, earlier)
    return tagged


def _numbered(dataset: Dataset, key: str, namer: names.Namer, need: Need) -> Tagged:
    """Tag each element with its position. `zip` counts those that fail to be read as well."""
    tags = {key: Dataset.range(tf.int64.max)}
    if need.within is not None:
        tags |= {k: Dataset.from_tensors(tag).repeat() for k, tag in need.within.tags.items()}
    return Tagged(Dataset.zip((tags, dataset)), tuple(tags), namer)


def leading_length(spec: Any) -> int | None:
    shape = getattr(tf.nest.flatten(spec)[0], "shape", None)
    return shape[0] if shape is not None and shape.rank else None


def _file_namer(key: str, reader: Stage, layout: Format, need: Need) -> names.Namer:
    if (within := need.within) is None:
        files = Files(layout, lambda: {(): reader.paths.numpy()}, need.ignores_errors)
        return lambda at: files.name((), at[key])
    keys, place = within.outer.positions, list(facts.upstream(within.inner)).index(reader)
    find_paths = partial(_paths_of_each, within.outer, within.stage.function, place)
    files = Files(layout, find_paths, need.ignores_errors)
    return lambda at: files.name(tuple(at[outer] for outer in keys[::-1]), at[key])


def _paths_of_each(
    outer: Tagged, function: Function, place: int
) -> dict[Hashable, Sequence[bytes]]:
    """By the positions of each outer element, the files that the function's reader opens for it."""

    def paths_of(tags: Tags, element: Any) -> Any:
        reader = list(facts.upstream(Stage(function.call_python(element))))[place]
        return tf.stack([tags[key] for key in outer.positions[::-1]]), reader.paths

    found: dict[tuple[int, ...], Sequence[bytes]] = {}
    for positions, paths in outer.map(paths_of).dataset.as_numpy_iterator():
        if tuple(positions) in found:  # The list of files has begun to repeat.
            break
        found[tuple(positions)] = paths
    return {positions: found[positions] for positions in sorted(found)}
