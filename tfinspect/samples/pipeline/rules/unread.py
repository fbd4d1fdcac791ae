"""Whether training may meet records that one reading of the rebuilt pipeline does not give."""

from tfinspect.private.data_private import Stage
from tfinspect.samples import maps
from tfinspect.samples.pipeline import facts
from tfinspect.samples.pipeline.tagged import Tagged

BY_CHANCE = (
    "Which records get through the pipeline's {} differs from one epoch to the next, so some of "
    "those that training meets may not have been read."
)


def may_lose_records(stage: Stage, keeps_repeats: bool) -> bool:
    """Whether a stage may let fewer records through in a copy of the pipeline with no shuffles."""
    if stage.kind in ("filter", "take_while") and filters_by_chance(stage):
        return True
    if stage.kind == "zip":
        lengths = {facts.length(branch.dataset) for branch in stage.inputs if has_records(branch)}
        drops = sum(map(has_records, stage.inputs)) > 1 and (len(lengths) > 1 or None in lengths)
    else:
        drops = stage.kind in (*facts.PICKS, "take_while", "window")
        drops = drops or stage.setting("stop_on_empty_dataset") or stage.number("drop_remainder")
    varies = facts.has(stage, "shuffle", "shuffle_and_repeat") or facts.is_scrambled(stage)
    varies = varies or (not keeps_repeats and facts.has(stage, "repeat"))
    return bool(drops and varies) or (bool(stage.functions) and picks_inside(stage))


def picks_inside(stage: Stage) -> bool:
    """Whether a stage's function makes a dataset that drops records by their place in a shuffle."""
    nodes = [node for function in stage.functions for node in function.nodes]
    picks = any(node.op in ("TakeDataset", "SkipDataset", "ShardDataset") for node in nodes)
    if picks and any(node.op.startswith("ShuffleDataset") for node in nodes):
        return True
    values = (node.attr["value"].tensor for node in nodes if "drop_remainder" in node.name)
    return facts.is_scrambled(stage) and any(any(value.bool_val) for value in values)


def filters_by_chance(stage: Stage) -> bool:
    """Whether a filter draws at random, or can see a number that a record gets by chance.

    `shuffle(...).enumerate().filter(...)` drops other records in each epoch.
    """

    def numbers_by_chance(zipped: Stage) -> bool:
        numbers = [
            branch
            for branch in zipped.inputs
            if not has_records(branch)
            and (branch.is_counter or facts.has(branch, "range", "scan", "random"))
        ]
        is_reordered = facts.is_scrambled(zipped) or facts.is_endless(zipped)
        return any(is_reordered or facts.has(branch, "random") for branch in numbers)

    zips = (earlier for earlier in facts.upstream(stage) if earlier.kind == "zip")
    return maps.draws(stage.function) or any(map(numbers_by_chance, zips))


def has_records(branch: Stage) -> bool:
    """Whether a branch of a `zip` brings data, and not a constant, a count or a random number."""
    sources = facts.sources(branch)
    if all(one.kind in ("constant", "random") or one.is_counter for one in sources):
        return False
    is_range = all(one.kind == "range" for one in sources)
    return not is_range or facts.has(branch, "map", "flat_map", "interleave")


def noting_stored_copy(tagged: Tagged, stage: Stage) -> Tagged:
    """Once a `cache` or a `snapshot` has written its files, training no longer reads the source."""
    if (path := stage.stored_copy) is None:
        return tagged
    return tagged.missing(
        f"Training reads the {stage.kind} at {path}, but its source was read instead. If the two "
        f"may differ, delete the {stage.kind}."
    )
