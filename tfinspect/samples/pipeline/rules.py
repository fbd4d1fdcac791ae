"""One rule for each kind of stage. A rule builds its stage again, on elements that carry tags."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tfinspect import guard
from tfinspect.private import data_private
from tfinspect.private.data_private import READERS, Function, Stage
from tfinspect.private.tf_private import Tensor
from tfinspect.samples import maps
from tfinspect.samples.lots import Name
from tfinspect.samples.pipeline import facts, names, stateless
from tfinspect.samples.pipeline.files import Files, Format
from tfinspect.samples.pipeline.tagged import (
    LOST,
    MIXED,
    Chain,
    Parcel,
    Tagged,
    Tags,
    can_be_carried,
    captures_element,
    new_key,
    unconverted,
)

Dataset: TypeAlias = tf.data.Dataset

_BY_CHANCE = (
    "Which records get through the pipeline's {} differs from one epoch to the next, so some of "
    "those that training meets may not have been read."
)


class Enclosing(NamedTuple):
    """The `flat_map` or `interleave` whose function is being rebuilt."""

    stage: Stage
    outer: Tagged
    """What goes into it."""
    tags: Tags
    """The positions of the one element that the function is called with."""
    inner: Stage
    """What the function returns."""


class Need(NamedTuple):
    """What the stages further on ask of the one that is being rebuilt."""

    counted: bool = False
    """They pick elements by their number, so each must come when and as often as in training."""
    rows: bool = False
    """They make batches, so each element here is one row."""
    ignores_errors: bool = False
    """They go on after a record that cannot be read."""
    within: Enclosing | None = None


def rebuild(last: Stage) -> Tagged:
    """A pipeline that gives the user's elements with tags, and shares no state with the user's."""
    tagged = _rebuilt(last, Need())
    if facts.allows_races(last):
        for stage in facts.upstream(last):
            if stage.kind in facts.PICKS and facts.is_parallel(stage):
                tagged = tagged.missing(_BY_CHANCE.format(stage.kind))
    return tagged


def _rebuilt(stage: Stage, need: Need) -> Tagged:
    return _RULES.get(stage.kind, _no_rule)(stage, need)


def _input(stage: Stage, need: Need, **changes: Any) -> Tagged:
    return _rebuilt(stage.inputs[0], need._replace(**changes))


# Sources


def _numbered(dataset: Dataset, key: str, namer: names.Namer, need: Need) -> Tagged:
    """Tag each element with its position. `zip` counts those that fail to be read as well."""
    tags = {key: Dataset.range(tf.int64.max)}
    if need.within is not None:
        tags |= {k: Dataset.from_tensors(tag).repeat() for k, tag in need.within.tags.items()}
    return Tagged(Dataset.zip((tags, dataset)), tuple(tags), namer)


def _source(stage: Stage, need: Need) -> Tagged:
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
        length = _leading_length(stage.dataset.element_spec)
    tagged = _numbered(stage.dataset, key, namer, need)
    return replace(tagged, group_namer=group_namer, block_length=length)


def _leading_length(spec: Any) -> int | None:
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


def _no_rule(stage: Stage, need: Need) -> Tagged:
    """Read the stage's own elements, which are then known only by their place in its stream."""
    if not stage.inputs:
        return _source(stage, need)
    keeps_repeats = need.counted or not facts.is_endless(stage)
    key, dataset = new_key(), stateless.copy_of(stage, keeps_repeats)
    tagged = _numbered(dataset, key, names.after(key, stage), need)
    tagged = replace(tagged, is_complete=not facts.can_make_nan(stage))
    for earlier in facts.upstream(stage):
        if _may_lose_records(earlier, keeps_repeats):
            tagged = tagged.missing(_BY_CHANCE.format(earlier.kind))
        tagged = _noting_stored_copy(tagged, earlier)
    return tagged


def _may_lose_records(stage: Stage, keeps_repeats: bool) -> bool:
    """Whether a stage may let fewer records through in a copy of the pipeline with no shuffles."""
    if stage.kind in ("filter", "take_while") and _filters_by_chance(stage):
        return True
    if stage.kind == "zip":
        lengths = {facts.length(branch.dataset) for branch in stage.inputs if _has_records(branch)}
        drops = sum(map(_has_records, stage.inputs)) > 1 and (len(lengths) > 1 or None in lengths)
    else:
        drops = stage.kind in (*facts.PICKS, "take_while", "window")
        drops = drops or stage.setting("stop_on_empty_dataset") or stage.number("drop_remainder")
    varies = facts.has(stage, "shuffle", "shuffle_and_repeat") or facts.is_scrambled(stage)
    varies = varies or (not keeps_repeats and facts.has(stage, "repeat"))
    return bool(drops and varies) or (bool(stage.functions) and _picks_inside(stage))


def _picks_inside(stage: Stage) -> bool:
    """Whether a stage's function makes a dataset that drops records by their place in a shuffle."""
    nodes = [node for function in stage.functions for node in function.nodes]
    picks = any(node.op in ("TakeDataset", "SkipDataset", "ShardDataset") for node in nodes)
    if picks and any(node.op.startswith("ShuffleDataset") for node in nodes):
        return True
    values = (node.attr["value"].tensor for node in nodes if "drop_remainder" in node.name)
    return facts.is_scrambled(stage) and any(any(value.bool_val) for value in values)


# Stages that choose or repeat elements


def _left_out(stage: Stage, need: Need) -> Tagged:
    """For a stage that changes no element."""
    return _noting_stored_copy(_input(stage, need), stage)


def _noting_stored_copy(tagged: Tagged, stage: Stage) -> Tagged:
    """Once a `cache` or a `snapshot` has written its files, training no longer reads the source."""
    if (path := stage.stored_copy) is None:
        return tagged
    return tagged.missing(
        f"Training reads the {stage.kind} at {path}, but its source was read instead. If the two "
        f"may differ, delete the {stage.kind}."
    )


def _shuffle(stage: Stage, need: Need) -> Tagged:
    tagged = _input(stage, need)
    if need.counted and facts.is_fixed_shuffle(stage):
        return tagged.then(lambda dataset: data_private.shuffled_like(dataset, stage))
    return tagged


def _repeat(stage: Stage, need: Need) -> Tagged:
    if need.counted or stage.number("count") == 0:
        return _input(stage, need).then(lambda dataset: dataset.repeat(stage.setting("count")))
    return _input(stage, need)


def _pick(stage: Stage, need: Need) -> Tagged:
    """`take`, `skip` and `shard`."""
    earlier = stage.inputs[0]
    is_scrambled = facts.is_scrambled(earlier)
    if is_scrambled and not (stage.kind == "take" and facts.has(earlier, "generator")):
        tagged = _input(stage, need, counted=need.counted and facts.is_endless(stage))
        is_bound = stage.kind == "take" and tf.executing_eagerly()
        if not (is_bound and tagged.dataset.cardinality() == tf.data.INFINITE_CARDINALITY):
            return tagged.noting(
                f"The order of the records before the pipeline's {stage.kind} is not fixed, as it "
                "is after a shuffle with a seed and reshuffle_each_iteration=False. So all the "
                "records that it could pick were read."
            )
    if facts.is_endless(stage) and not need.counted:
        return _input(stage, need)  # What it leaves out comes round again.
    settings = ("num_shards", "index") if stage.kind == "shard" else ("count",)
    arguments = [stage.setting(name) for name in settings]
    tagged = _input(stage, need, counted=True).then(lambda d: getattr(d, stage.kind)(*arguments))
    return tagged.missing(_BY_CHANCE.format(stage.kind)) if is_scrambled else tagged


def _filter(stage: Stage, need: Need) -> Tagged:
    """`filter` and `take_while`."""
    function, captured = stage.function, maps.captures_on_copies(stage.function)
    ends_early = stage.kind == "take_while"
    needs_order = ends_early and not facts.is_endless(stage)
    tagged = _input(stage, need, counted=need.counted or needs_order)
    keeps = unconverted(lambda tags, element: function.call(element, captured))
    tagged = tagged.then(lambda dataset: getattr(dataset, stage.kind)(keeps))
    if _filters_by_chance(stage) or (ends_early and facts.is_scrambled(stage)):
        return tagged.missing(_BY_CHANCE.format(stage.kind))
    return tagged


def _filters_by_chance(stage: Stage) -> bool:
    """Whether a filter draws at random, or can see a number that a record gets by chance.

    `shuffle(...).enumerate().filter(...)` drops other records in each epoch.
    """

    def numbers_by_chance(zipped: Stage) -> bool:
        numbers = [
            branch
            for branch in zipped.inputs
            if not _has_records(branch)
            and (branch.is_counter or facts.has(branch, "range", "scan", "random"))
        ]
        is_reordered = facts.is_scrambled(zipped) or facts.is_endless(zipped)
        return any(is_reordered or facts.has(branch, "random") for branch in numbers)

    zips = (earlier for earlier in facts.upstream(stage) if earlier.kind == "zip")
    return maps.draws(stage.function) or any(map(numbers_by_chance, zips))


def _ignore_errors(stage: Stage, need: Need) -> Tagged:
    return _input(stage, need, ignores_errors=True).then(lambda dataset: dataset.ignore_errors())


# Maps


def _map(stage: Stage, need: Need) -> Tagged:
    """The map joins the chain of the one before it, or opens a chain if one may be needed."""
    tagged, function = _input(stage, need), stage.function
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
        _leading_length(function.gives) != tagged.block_length or maps.can_mix_rows(function)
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


# Stages that join rows or split them


def _batch(stage: Stage, need: Need) -> Tagged:
    """`batch`, `padded_batch` and `ragged_batch`."""
    is_ragged = stage.inputs[0].kind == "to_ragged"
    earlier = stage.inputs[0].inputs[0] if is_ragged else stage.inputs[0]
    tagged = _rebuilt(earlier, need._replace(rows=True))
    size, drops = stage.setting("batch_size"), stage.setting("drop_remainder")
    if tagged.is_batched:
        tagged = _by_first_record(tagged)
    # Without the shuffles and repeats, other records would be dropped than in training.
    is_reordered = facts.has(earlier, "shuffle", "repeat") or facts.is_scrambled(earlier)
    if stage.number("drop_remainder") and is_reordered and not need.counted:
        if facts.has(earlier, "generator"):
            tagged = tagged.missing(_BY_CHANCE.format("drop_remainder"))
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


def _unbatch(stage: Stage, need: Need) -> Tagged:
    if not all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(stage.dataset.element_spec)):
        return _no_rule(stage, need)
    tagged = _input(stage, need, rows=False)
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


def _window(stage: Stage, need: Need) -> Tagged:
    """A window keeps the positions of its first record."""
    arguments = [stage.setting(name) for name in ("size", "shift", "stride", "drop_remainder")]

    def by_first(tags: Tags, window: Any) -> Any:
        return {key: tag.take(1).get_single_element() for key, tag in tags.items()}, window

    tagged = _input(stage, need, rows=True, counted=need.counted or not facts.is_endless(stage))
    tagged = _by_first_record(tagged) if tagged.is_batched else tagged.without_chains()
    size, shift, stride, drops = map(tf.get_static_value, arguments)
    is_reordered = facts.is_scrambled(stage) or (facts.is_endless(stage) and not need.counted)
    if is_reordered and not (stride == 1 and (shift == 1 or (shift == size and not drops))):
        tagged = tagged.missing(_BY_CHANCE.format("window"))
    tagged = tagged.then(lambda dataset: dataset.window(*arguments)).map(by_first)
    return replace(tagged, namer=names.of_windows(tagged.namer), block_length=None)


# zip


def _has_records(branch: Stage) -> bool:
    """Whether a branch of a `zip` brings data, and not a constant, a count or a random number."""
    sources = facts.sources(branch)
    if all(one.kind in ("constant", "random") or one.is_counter for one in sources):
        return False
    is_range = all(one.kind == "range" for one in sources)
    return not is_range or facts.has(branch, "map", "flat_map", "interleave")


def _zip(stage: Stage, need: Need) -> Tagged:
    inputs = stage.inputs
    named = [at for at, branch in enumerate(inputs) if _has_records(branch)] or [
        min(range(len(inputs)), key=lambda at: _tells_least(inputs[at]))
    ]
    # In training, a branch that is shuffled or goes round and round can bring any of its records.
    is_read_once = facts.is_endless(stage) and not need.counted
    whole = [at for at in named if is_read_once or facts.is_scrambled(inputs[at])]
    branches = [
        _rebuilt(one, need._replace(counted=need.counted or at not in whole))
        for at, one in enumerate(inputs)
    ]
    datasets, own = [branch.dataset for branch in branches], [branches[at] for at in named]
    # Those that end, so that a plain zip could stop before the branches in `whole` are through.
    ending = [
        at
        for at, one in enumerate(inputs)
        if (at in whole and not need.counted) or not facts.is_endless(one)
    ]
    lengths = {facts.length(datasets[at]) for at in ending}
    is_uneven = whole and len(ending) > 1 and (len(lengths) > 1 or None in lengths)
    unread = [sentence for branch in own for sentence in branch.unread]
    if is_uneven and not facts.has(stage, "generator") and set(whole) <= set(ending):
        # If one of those ends in training too, no other branch is read any further there.
        go_round = all(facts.is_endless(inputs[at]) for at in whole)
        others = [at for at in ending if at not in whole] if go_round else []
        zipped = _zip_to_the_end(datasets, whole, others)
    else:
        zipped = Dataset.zip(tuple(datasets))
        unread += [_BY_CHANCE.format("zip")] if is_uneven else []

    def repack(*pairs: Any) -> Any:
        element = tf.nest.pack_sequence_as(stage.setting("datasets"), [pair[1] for pair in pairs])
        tags = {key: tag for own_tags, _ in pairs for key, tag in own_tags.items()}
        return tags | pairs[named[0]][0], element

    chains = tuple(chain for branch in branches for chain in branch.chains)
    return replace(
        own[0],
        dataset=zipped.map(unconverted(repack)),
        positions=tuple(dict.fromkeys(key for branch in own for key in branch.positions)),
        namer=names.of_zip([branch.namer for branch in own]) if own[1:] else own[0].namer,
        chains=chains,
        ends_in_chain=False,
        is_complete=all(branch.is_complete for branch in branches),
        filler=None if is_uneven else own[0].filler,
        doubt=next((branch.doubt for branch in own if branch.doubt), None),
        notes=tuple(sentence for branch in own for sentence in branch.notes),
        unread=tuple(unread),
    )


def _tells_least(branch: Stage) -> tuple[bool, bool]:
    """Orders branches without records: a range names a row best, and a constant worst."""
    return facts.is_constant(branch), facts.has(branch, "random") or branch.is_counter


def _zip_to_the_end(datasets: list[Dataset], whole: list[int], others: list[int]) -> Dataset:
    """Zip until every branch in `whole` is through, and the shortest of `others`.

    A branch that ends before then begins again.
    """

    def with_first_pass(dataset: Dataset) -> Dataset:
        first = Dataset.zip((Dataset.from_tensors(True).repeat(), dataset))
        later = Dataset.zip((Dataset.from_tensors(False).repeat(), dataset.repeat()))
        return first.concatenate(later)

    def goes_on(*pairs: Any) -> Tensor:
        waiting = [pairs[at][0] for at in whole]
        if others:
            waiting.append(tf.reduce_all([pairs[at][0] for at in others]))
        return tf.reduce_any(waiting)

    zipped = Dataset.zip(tuple(map(with_first_pass, datasets))).take_while(unconverted(goes_on))
    return zipped.map(unconverted(lambda *pairs: tuple(pair[1] for pair in pairs)))


# flat_map and interleave


def _flatten(stage: Stage, need: Need) -> Tagged:
    """Only the function's Python shows the stages inside it, so it is traced again."""
    if not tf.executing_eagerly():
        return _no_rule(stage, need)
    outer = _input(stage, need, rows=False)
    if outer.is_batched:
        return _no_rule(stage, need)
    is_complete = outer.is_complete and not any(
        maps.can_make_nan(function) for chain in outer.chains for function in chain.functions
    )
    outer = outer.without_chains()
    if not guard.optional(lambda: stateless.traces_alike(stage), False):
        return _flatten_unseen(stage, outer, need)
    traced = []

    def rebuild_inner(tags: Tags, element: Any) -> Dataset:
        inner = Stage(stage.function.call_python(element))
        traced.append(_rebuilt(inner, need._replace(within=Enclosing(stage, outer, tags, inner))))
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
        return _no_rule(stage, need)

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
    return tagged.missing(_BY_CHANCE.format(stage.kind)) if _picks_inside(stage) else tagged


def _flattened(stage: Stage, dataset: Dataset, function: Callable[..., Dataset]) -> Dataset:
    if stage.kind == "flat_map":
        return dataset.flat_map(unconverted(function))
    lengths = stage.setting("cycle_length"), stage.setting("block_length")
    calls = stage.setting("num_parallel_calls")
    return dataset.interleave(unconverted(function), *lengths, num_parallel_calls=calls)


_RULES: dict[str, Callable[[Stage, Need], Tagged]] = {
    **dict.fromkeys(("slices", "constant", "range", "generator", *READERS), _source),
    **dict.fromkeys(facts.UNCHANGING, _left_out),
    **dict.fromkeys(facts.PICKS, _pick),
    **dict.fromkeys(("filter", "take_while"), _filter),
    **dict.fromkeys(("batch", "padded_batch"), _batch),
    **dict.fromkeys(("flat_map", "interleave"), _flatten),
    "shuffle": _shuffle,
    "repeat": _repeat,
    "ignore_errors": _ignore_errors,
    "map": _map,
    "unbatch": _unbatch,
    "window": _window,
    "zip": _zip,
}
