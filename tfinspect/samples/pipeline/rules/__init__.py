"""One rule for each kind of stage. A rule builds its stage again, on elements that carry tags."""

from tfinspect.private.data_private import READERS, Stage
from tfinspect.samples.pipeline import facts
from tfinspect.samples.pipeline.rules import batches, elements, nested, sources, unread, zips
from tfinspect.samples.pipeline.rules.need import Need
from tfinspect.samples.pipeline.tagged import Tagged


def rebuild(last: Stage) -> Tagged:
    """A pipeline that gives the user's elements with tags, and shares no state with the user's."""
    tagged = Need(_by_its_rule).rebuilt(last)
    if facts.allows_races(last):
        for stage in facts.upstream(last):
            if stage.kind in facts.PICKS and facts.is_parallel(stage):
                tagged = tagged.missing(unread.BY_CHANCE.format(stage.kind))
    return tagged


def _by_its_rule(stage: Stage, need: Need) -> Tagged:
    return _RULES.get(stage.kind, sources.read_as_it_is)(stage, need)


_RULES = {
    **dict.fromkeys(("slices", "constant", "range", "generator", *READERS), sources.rebuild_source),
    **dict.fromkeys(facts.UNCHANGING, elements.leave_out),
    **dict.fromkeys(facts.PICKS, elements.rebuild_pick),
    **dict.fromkeys(("filter", "take_while"), elements.rebuild_filter),
    **dict.fromkeys(("batch", "padded_batch"), batches.rebuild_batch),
    **dict.fromkeys(("flat_map", "interleave"), nested.rebuild_nested),
    "shuffle": elements.rebuild_shuffle,
    "repeat": elements.rebuild_repeat,
    "ignore_errors": elements.rebuild_ignore_errors,
    "map": elements.rebuild_map,
    "unbatch": batches.rebuild_unbatch,
    "window": batches.rebuild_window,
    "zip": zips.rebuild_zip,
}
