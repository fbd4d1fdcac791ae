"""Find the places at which two sides should have the same values, and see whether they do."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from tfinspect.comparing.reference import (
    Recorded,
    Reference,
    are_alike,
    arrays_in,
    difference,
    sample_of,
)
from tfinspect.comparing.side import Arguments, LayerCall, Side
from tfinspect.experiment.pairing import Part, pair_layers

Calls = Mapping[str, LayerCall]
"""By key, in the order in which they ended."""


@dataclass(frozen=True)
class Link:
    """A call of ours, and the call of the other side whose output it should give."""

    call: LayerCall
    other: Recorded
    gap: float
    """Their difference when all earlier links have the other side's values."""
    own: float
    """The same when it also has the other side's input, so that no code between layers counts."""


def pair_calls(ours: Calls, theirs: Calls) -> dict[str, str]:
    """For each of our calls that has a counterpart by its name or its looks, that one's key."""
    *inner, root = ours.values()
    *their_inner, their_root = theirs.values()
    classes = {type(call.layer).__name__ for call in (*ours.values(), *theirs.values())}
    pairs = {root.key: their_root.key}
    ways: list[Callable[[LayerCall], Hashable]] = [
        lambda call: (type(call.layer).__name__, call.shapes),
        # A layer that was written anew has another class, and perhaps another layout of weights.
        lambda call: (call.is_leaf, call.shapes) if call.layer.weights else object(),
    ]
    for looks in ways:
        taken = set(pairs.values())
        their_parts = [Part(c.key, looks(c), False) for c in their_inner if c.key not in taken]
        parts = [Part(c.key, looks(c), False) for c in inner if c.key not in pairs]
        pairs |= pair_layers(their_parts, parts, classes)
    # What is left is paired by its place, where as many layers follow a pair on both sides.
    their_runs = _unpaired_runs(theirs, set(pairs.values()))
    for key, run in _unpaired_runs(ours, pairs).items():
        other = their_runs.get(pairs.get(key, ""), [])
        if [call.shapes for call in run] == [call.shapes for call in other]:
            pairs |= {own.key: partner.key for own, partner in zip(run, other, strict=True)}
    return pairs


def _unpaired_runs(calls: Calls, paired: Collection[str]) -> dict[str, list[LayerCall]]:
    """The unpaired calls, by the key of the paired one before them. The first go under ""."""
    runs, latest = defaultdict(list), ""
    for key, call in calls.items():
        if key in paired:
            latest = key
        else:
            runs[latest].append(call)
    return runs


def targets_of(
    ours: Calls, theirs: Calls, pairs: Mapping[str, str], strict: bool
) -> dict[str, str]:
    """For each of our calls that must give what one of theirs gives, that one's key.

    Layers without a counterpart count with the paired layer before them, so a convolution that
    has a normalisation folded into it is held against that normalisation's output. Unless
    `strict`, two outputs may differ in length or width, as they do for another padding.
    """
    after, their_after = _followers(ours, pairs), _followers(theirs, set(pairs.values()))
    targets = {}
    for key, partner in pairs.items():
        ends = (
            (ours[own], theirs[other])
            for own in reversed(_chain(key, after))
            for other in reversed(_chain(partner, their_after))
        )
        end = next((pair for pair in ends if pair[0].shapes == pair[1].shapes), None)
        if end is not None:
            targets[end[0].key] = end[1].key
        elif not strict and are_alike(ours[key].shapes, theirs[partner].shapes):
            targets[key] = partner
    return targets


def _followers(calls: Calls, paired: Collection[str]) -> dict[str, str]:
    """For a call whose output goes to one unpaired layer alone, that layer's call."""
    readers = defaultdict(list)
    for call in calls.values():
        for source in set(call.sources) if call.is_leaf else ():
            readers[source].append(call)
    return {
        key: only.key
        for key, (only, *others) in readers.items()
        if not others and len(only.sources) == 1 and only.key not in paired
    }


def _chain(key: str, followers: Mapping[str, str]) -> list[str]:
    chain = [key]
    while chain[-1] in followers:
        chain.append(followers[chain[-1]])
    return chain


def find_links(
    side: Side,
    x: Any,
    reference: Reference,
    pairs: Mapping[str, str],
    targets: Mapping[str, str],
    rounding: float,
) -> dict[str, Link]:
    """Run our side, and go on from the other side's values after each layer that has any.

    A layer with no target is linked too if its output is one that the other side has.
    """
    links: dict[str, Link] = {}
    by_shapes = defaultdict(list)
    for recorded in reference.calls.values():
        by_shapes[recorded.call.shapes].append(recorded)

    def twin_of(call: LayerCall, output: Any) -> Recorded | None:
        samples = [sample_of(array) for array in arrays_in(output)]
        alike = sorted(by_shapes[call.shapes], key=lambda r: r.call.key != pairs.get(call.key))
        for recorded in alike:
            is_near = difference(samples, [kept.sample for kept in recorded.outputs]) < 8 * rounding
            if is_near and recorded.distance_to(output) <= rounding:
                return recorded
        return None

    def visit(call: LayerCall, arguments: Arguments, output: Any) -> Any:
        target = reference.calls.get(targets.get(call.key, "")) or twin_of(call, output)
        if target is None or not call.shapes:
            return output
        own = gap = target.distance_to(output)
        is_partner = pairs.get(call.key) == target.call.key
        if gap > rounding and call.is_leaf and is_partner and (fed := target.fed_to(arguments)):
            own = target.distance_to(side.call(call.layer, fed))
        links[call.key] = Link(call, target, gap, own)
        return target.in_place_of(output) if gap else output

    side.run(x, visit)
    return links


def stretch_before(key: str, calls: Calls, linked: Collection[str]) -> list[LayerCall]:
    """A call, after the unlinked ones through which its input came."""
    keys = [key]
    for each in keys:
        sources = (source for source in calls[each].sources if source in calls)
        keys += [source for source in sources if source not in linked and source not in keys]
    return [call for call in calls.values() if call.key in keys]
