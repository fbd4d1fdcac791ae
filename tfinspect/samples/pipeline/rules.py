"""One rule for each kind of stage. It builds the stage again, on elements that carry tags."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect import guard
from tfinspect.private import data_private
from tfinspect.private.data_private import Stage
from tfinspect.private.tf_private import Tensor
from tfinspect.samples.lots import Name
from tfinspect.samples.pipeline import facts, names, stateless
from tfinspect.samples.pipeline.tagged import (
    FILLER,
    Chain,
    Tagged,
    as_tags,
    can_be_carried,
    on_copies,
    unconverted,
)

_READERS = ("text", "tfrecord", "csv")


class Need(NamedTuple):
    """What the stages further on ask of this one."""

    counted: bool = False
    """They pick elements by their number, so each must come as often as it does in training."""
    rows: bool = False
    """They make batches, so each element here is one row."""
    first: Any = 0
    """The position of the source's first element."""


def rebuilt(stage: Stage, need: Need) -> Tagged:
    return _RULES.get(stage.kind, _no_rule)(stage, need)


def _input(stage: Stage, need: Need, **changes: Any) -> Tagged:
    return rebuilt(stage.inputs[0], need._replace(**changes))


def _numbered(stage: Stage, dataset: tf.data.Dataset, need: Need, namer: names.Namer) -> Tagged:
    positions = tf.data.Dataset.range(need.first, tf.int64.max)
    return Tagged(tf.data.Dataset.zip(((positions,), dataset)), ((0, namer),), source=stage)


def _source(stage: Stage, need: Need) -> Tagged:
    namer: names.Namer = Name
    if stage.kind == "slices" and tf.executing_eagerly():
        namer = names.of_slices(stage)
    elif stage.kind in _READERS and tf.executing_eagerly():
        namer = names.Files(names.Format.of(stage), lambda: {0: stage.paths.numpy()})
    return _numbered(stage, stage.dataset, need, namer)


def _no_rule(stage: Stage, need: Need) -> Tagged:
    if not stage.inputs:
        return _source(stage, need)
    dataset = stateless.copy_of(stage, keeps_repeats=need.counted)
    sentence = f"The trace ends at the pipeline's {stage.kind} stage, which cannot be followed."
    numbered = _numbered(stage, dataset, need, names.after(stage))
    is_complete = not any(map(facts.can_make_nan, facts.functions(stage)))
    return replace(numbered, is_complete=is_complete).noting(sentence)


def _left_out(stage: Stage, need: Need) -> Tagged:
    """For a stage that changes no element."""
    return _input(stage, need)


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
    bounds_generator = stage.kind == "take" and facts.has(earlier, "generator")
    if facts.is_scrambled(earlier) and not bounds_generator:
        return _input(stage, need, counted=need.counted and facts.is_endless(stage)).noting(
            f"The pipeline's {stage.kind} follows a shuffle whose order is not fixed by a seed "
            "and reshuffle_each_iteration=False, so all the records that it could pick were read."
        )
    if facts.is_endless(stage) and not need.counted:
        return _input(stage, need)  # What it leaves out comes round again.
    settings = ("num_shards", "index") if stage.kind == "shard" else ("count",)
    arguments = [stage.setting(name) for name in settings]
    return _input(stage, need, counted=True).then(lambda d: getattr(d, stage.kind)(*arguments))


def _filter(stage: Stage, need: Need) -> Tagged:
    """`filter` and `take_while`."""
    function, captured = stage.function, on_copies(stage.function)
    keeps = unconverted(lambda tags, element: function.call(element, captured))
    return _input(stage, need).then(lambda dataset: getattr(dataset, stage.kind)(keeps))


def _ignore_errors(stage: Stage, need: Need) -> Tagged:
    return _input(stage, need).then(lambda dataset: dataset.ignore_errors())


def _map(stage: Stage, need: Need) -> Tagged:
    tagged, function, captured = _input(stage, need), stage.function, on_copies(stage.function)
    if (starts := stage.window_starts) is not None:
        tagged = replace(tagged, namers=((tagged.namers[0][0], names.of_windows(starts)),))
    is_risky, specs = facts.can_make_nan(function), tf.nest.flatten(function.takes)
    # A whole array that is zipped to each element is too large to travel with it.
    is_bulky = stage.inputs[0].kind == "zip" and any(map(facts.is_constant, stage.inputs[0].inputs))
    can_open = can_be_carried(function) and not is_bulky
    tells = can_open and (any(spec.dtype == tf.string for spec in specs) or not need.rows)
    chains, opens = tagged.chains, False
    if tagged.ends_in_chain and not any(map(tf.is_symbolic_tensor, captured)):
        chains = (*chains[:-1], chains[-1]._replace(functions=(*chains[-1].functions, function)))
    elif opens := can_open and (is_risky or (tells and not facts.only_repacks(function))):
        slots = range(tagged.slot_count, tagged.slot_count + len(specs))
        chains = (*chains, Chain((function,), slots))

    def apply(tags: Sequence[Tensor], element: Any) -> Any:
        carried = as_tags(element, function.takes) if opens else ()
        return (*tags, *carried), function.call(element, captured)

    calls, is_followed = stage.setting("num_parallel_calls"), chains is not tagged.chains
    return replace(
        tagged.map(apply, num_parallel_calls=calls),
        chains=chains,
        ends_in_chain=is_followed,
        is_complete=tagged.is_complete and (is_followed or not is_risky),
    )


def _batch(stage: Stage, need: Need) -> Tagged:
    """`batch`, `padded_batch` and `ragged_batch`."""
    is_ragged = stage.inputs[0].kind == "to_ragged"
    earlier = stage.inputs[0].inputs[0] if is_ragged else stage.inputs[0]
    tagged = rebuilt(earlier, need._replace(rows=True))
    size, drops = stage.setting("batch_size"), stage.setting("drop_remainder")
    if tagged.is_batched:  # A row is a batch of records, and goes by the first of them.
        tagged = tagged.without_chains(lambda positions, _: positions[0])
    is_lossy = facts.is_scrambled(earlier) or facts.has(earlier, "repeat")
    if stage.number("drop_remainder") and is_lossy and not need.counted:
        tagged = tagged if facts.has(earlier, "generator") else _filled_up(tagged, size - 1)
    if stage.kind == "padded_batch":
        shapes = tuple(spec.shape for spec in tagged.dataset.element_spec[0])
        padding = (None,) * len(shapes), stage.setting("padding_values")
        arguments = (shapes, stage.setting("padded_shapes")), padding, drops
        tagged = tagged.then(lambda dataset: dataset.padded_batch(size, *arguments))
    else:
        tagged = tagged.then(lambda d: (d.ragged_batch if is_ragged else d.batch)(size, drops))
    chains = tuple(chain._replace(is_batched=True) for chain in tagged.chains)
    return replace(tagged, chains=chains, ends_in_chain=False)


def _filled_up(tagged: Tagged, count: Tensor) -> Tagged:
    """Training drops other records in each epoch, so none may be dropped here."""
    first = tagged.namers[0][0]

    def as_filler(tags: Sequence[Tensor], element: Any) -> Any:
        return (*tags[:first], tf.constant(FILLER, tf.int64), *tags[first + 1 :]), element

    fillers = tagged.then(lambda dataset: dataset.repeat().take(count)).map(as_filler)
    return tagged.then(lambda dataset: dataset.concatenate(fillers.dataset))


def _unbatch(stage: Stage, need: Need) -> Tagged:
    tagged = _input(stage, need, rows=False)
    if not all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(stage.dataset.element_spec)):
        return _no_rule(stage, need)
    if not tagged.is_batched:
        length = tf.nest.flatten(tagged.dataset.element_spec[1])[0].shape[0]
        slot, namer = tagged.namers[0]
        tagged = replace(tagged, namers=((slot, names.of_items(namer, True, length)),))

    def of_rows(positions: Tensor, element: Any) -> Tensor:
        count = tf.shape(tf.nest.flatten(element)[0], tf.int64)[0]
        return positions if positions.shape.rank else positions * names.INNER_MOST + tf.range(count)

    if tagged.is_batched and tagged.ends_in_chain and not _keeps_rows(tagged.chains[-1]):
        return _no_rule(stage, need)
    return tagged.without_chains(of_rows).then(lambda dataset: dataset.unbatch())


def _keeps_rows(chain: Chain) -> bool:
    resizers = {"Where", "Tile", "Unique", "DynamicPartition"}
    return not any(facts.reorders_rows(f) or f.op_types & resizers for f in chain.functions)


def _window(stage: Stage, need: Need) -> Tagged:
    """A window goes by its first record."""
    arguments = [stage.setting(name) for name in ("size", "shift", "stride", "drop_remainder")]

    def by_first(tags: Sequence[tf.data.Dataset], window: Any) -> Any:
        return tuple(positions.take(1).get_single_element() for positions in tags), window

    tagged = _input(stage, need, rows=True).without_chains()
    return tagged.then(lambda dataset: dataset.window(*arguments)).map(by_first)


def _zip(stage: Stage, need: Need) -> Tagged:
    def rank(branch: Stage) -> tuple[bool, ...]:
        """A branch of records says more than a counter, and that more than a constant."""
        sources = (one for one in facts.upstream(branch) if not one.inputs)
        counts = all(one.kind == "range" or facts.is_counter(one) for one in sources)
        return facts.is_constant(branch), facts.has(branch, "random", "scan"), counts

    lead = min(stage.inputs, key=rank)
    is_read_once = facts.is_endless(stage) and not need.counted
    branches = [
        rebuilt(one, need._replace(counted=not (is_read_once and one is lead)))
        for one in stage.inputs
    ]
    namers: list[tuple[int, names.Namer]] = []
    notes: list[str] = []
    chains, first = [], 0
    for one, branch in zip(stage.inputs, branches, strict=True):
        own = [(first + slot, namer) for slot, namer in branch.namers]
        if one is lead:
            namers[:0], source = own, branch.source
        elif not any(rank(one)):
            namers += own
        for chain in branch.chains:
            slots = range(chain.slots.start + first, chain.slots.stop + first)
            chains.append(chain._replace(slots=slots))
        notes += branch.notes if one is lead or not any(rank(one)) else ()
        first += branch.slot_count

    def repack(*pairs: Any) -> Any:
        element = tf.nest.pack_sequence_as(stage.setting("datasets"), [own for _, own in pairs])
        return tuple(tag for tags, _ in pairs for tag in tags), element

    dataset = tf.data.Dataset.zip(tuple(b.dataset for b in branches)).map(unconverted(repack))
    is_complete = all(branch.is_complete for branch in branches)
    return Tagged(dataset, tuple(namers), tuple(chains), False, is_complete, source, tuple(notes))


def _flatten(stage: Stage, need: Need) -> Tagged:
    """`flat_map` and `interleave`. Only their Python shows the stages inside, so it runs again."""
    outer, function, inners = _input(stage, need, rows=False), stage.function, []
    slot, outer_namer = outer.namers[0]
    is_nested = facts.has(stage.inputs[0], "flat_map", "interleave", "unbatch")
    if outer.is_batched or not tf.executing_eagerly():
        return _no_rule(stage, need)
    if is_nested or not guard.optional(lambda: stateless.traces_alike(stage), False):
        return _flatten_unseen(stage, outer, need)

    def inner(tags: Sequence[Tensor], element: Any) -> tf.data.Dataset:
        own = need._replace(first=tags[slot] * names.INNER_MOST)
        inners.append(rebuilt(Stage(function.call_python(element)), own))
        return inners[-1].dataset

    dataset, tagged = _flattened(stage, outer.dataset, inner), inners[-1]
    assert tagged.source is not None
    if tagged.source.kind in _READERS:
        namer = _files(tagged.source, outer, function)
    else:
        namer = _items(tagged, outer_namer, is_window=stage.inputs[0].kind == "window")
    return replace(
        tagged,
        dataset=dataset,
        namers=((tagged.namers[0][0], namer),),
        is_complete=tagged.is_complete and outer.is_complete and not _is_risky(outer),
        source=outer.source,
        notes=outer.notes + tagged.notes,
    )


def _items(inner: Tagged, outer: names.Namer, is_window: bool) -> names.Namer:
    """Names what a `flat_map` gives that it does not read from files."""
    assert inner.source is not None
    sliced = inner.source.setting("tensors")[0] if inner.source.kind == "slices" else None
    if sliced is not None and (not tf.is_symbolic_tensor(sliced) or sliced.op.type == "Const"):
        return lambda position: Name(position % names.INNER_MOST)  # Each picks from one array.
    is_block = sliced is not None and sliced.op.type == "Placeholder"
    length = sliced.shape[0] if sliced is not None and is_block else None
    return names.of_items(outer, not (inner.is_batched or is_window), length)


def _flatten_unseen(stage: Stage, outer: Tagged, need: Need) -> Tagged:
    """All that comes of one outer element goes by that element's name."""
    function, captured = stage.function, on_copies(stage.function)
    if function.op_types & {"RepeatDataset", "CacheDataset", "CacheDatasetV2"}:
        return _no_rule(stage, need)
    outer = outer.without_chains()

    def inner(tags: Sequence[Tensor], element: Any) -> tf.data.Dataset:
        same = tf.data.Dataset.from_tensors(tags).repeat()
        return tf.data.Dataset.zip((same, function.call(element, captured)))

    tagged = replace(outer, dataset=_flattened(stage, outer.dataset, inner), is_complete=False)
    return tagged.noting(f"A record is traced only to the element that went into {stage.kind}.")


def _flattened(stage: Stage, dataset: tf.data.Dataset, inner: Callable[..., Any]) -> Any:
    if stage.kind == "flat_map":
        return dataset.flat_map(unconverted(inner))
    lengths = stage.setting("cycle_length"), stage.setting("block_length")
    calls = stage.setting("num_parallel_calls")
    return dataset.interleave(unconverted(inner), *lengths, num_parallel_calls=calls)


def _is_risky(tagged: Tagged) -> bool:
    return any(facts.can_make_nan(f) for chain in tagged.chains for f in chain.functions)


def _files(reader: Stage, outer: Tagged, function: data_private.Function) -> names.Namer:
    slot = outer.namers[0][0]

    def paths_of(tags: Sequence[Tensor], element: Any) -> Any:
        stages = facts.upstream(Stage(function.call_python(element)))
        return tags[slot], next(one for one in stages if one.kind == reader.kind).paths

    def paths() -> dict[int, Sequence[bytes]]:
        found: dict[int, Sequence[bytes]] = {}
        for position, own in outer.map(paths_of).dataset.as_numpy_iterator():
            if int(position) in found:  # The list of files has begun to repeat.
                break
            found[int(position)] = own
        return found

    return names.Files(names.Format.of(reader), paths)


_RULES: dict[str, Callable[[Stage, Need], Tagged]] = {
    **dict.fromkeys(("slices", "constant", "range", "generator", *_READERS), _source),
    **dict.fromkeys(("prefetch", "cache", "snapshot", "with_options"), _left_out),
    **dict.fromkeys(("assert_cardinality", "restructure"), _left_out),
    **dict.fromkeys(("take", "skip", "shard"), _pick),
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
