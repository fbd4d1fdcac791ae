"""Find out which layer of one model is which layer of another, and so pair their variables."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of variables, by path."""

_REPLICA = re.compile(r"/replica_\d+$")
_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?( \(\d+\))?")
_NAMESAKE = re.compile(r"(.*?)( \(\d+\))?")
_ALWAYS_NUMBERED = ("variable", "seedgenerator")


class Part(NamedTuple):
    """A layer, as far as pairing needs to know it."""

    path: str
    looks: Hashable
    """Equal for layers that could be the same one: their class, or their variables' shapes."""
    matters: bool = True
    """False if it does no harm to leave it without a partner, as for a dropout's seed."""


def pair_layers(
    theirs: Sequence[Part], own: Sequence[Part], classes: Collection[str]
) -> dict[str, str]:
    """For each path of `own` that has a partner among `theirs`, the partner's path.

    A layer that the user has named is paired by its path. Keras names the others after their
    class, one of `classes`, and numbers them anew in each build, so those are paired in the order
    of their numbers. What is left, such as a renamed layer, is paired by its order and its looks.

    Raises `ValueError` if two pairings fit equally well.
    """
    stems = _stems(classes)
    pairs: dict[str, str] = {}

    def unpaired() -> tuple[list[Part], list[Part]]:
        taken = set(pairs.values())
        return [p for p in theirs if p.path not in taken], [p for p in own if p.path not in pairs]

    for skipped in (0, 1):  # The second time without the model's own name, which may have changed.

        def family(part: Part, skipped: int = skipped) -> Hashable:
            names = part.path.split("/")
            return tuple(_unnumbered(name, stems) for name in names[skipped:] or names)

        in_order = (sorted(parts, key=lambda part: _numbers(part.path)) for parts in unpaired())
        families, own_families = (_grouped(parts, family) for parts in in_order)
        for key, members in own_families.items():
            pairs |= _pair_family(families.get(key, []), members)
    return pairs | _pair_by_looks(*unpaired())


def _pair_family(theirs: Sequence[Part], own: Sequence[Part]) -> dict[str, str]:
    """Pair layers whose paths differ only in Keras's numbers."""
    their_paths, own_paths = [part.path for part in theirs], [part.path for part in own]
    if len(own) == len(theirs):
        return dict(zip(own_paths, their_paths, strict=True))
    # A new build leaves no gap in its numbers, so these are the very same layers.
    if set(own_paths) <= set(their_paths) and "|".join(own_paths) not in "|".join(their_paths):
        return {path: path for path in own_paths}
    return _pair_by_looks(theirs, own)


def _pair_by_looks(theirs: Sequence[Part], own: Sequence[Part]) -> dict[str, str]:
    """Pair as many layers that look alike as their order allows."""
    early, late = _aligned(theirs, own), _aligned(theirs[::-1], own[::-1])
    pairs = {}
    for part in own:
        partners = early.get(part), late.get(part)
        if partners[0] is not None and partners[0] == partners[1]:
            pairs[part.path] = partners[0].path
        elif any(partners) and part.matters:
            one, other = (f'"{p.path}"' if p else "a new layer" for p in partners)
            raise ValueError(
                f'The layers of the two models cannot be paired: "{part.path}" could be {one} or '
                f"{other}. Give the layers that the models share the same names, with name=."
            )
    return pairs


def _aligned(theirs: Sequence[Part], own: Sequence[Part]) -> dict[Part, Part]:
    """A longest common subsequence by looks, with each match as early as it can be."""
    longest = [[0] * (len(theirs) + 1) for _ in range(len(own) + 1)]
    for i in reversed(range(len(own))):
        for j in reversed(range(len(theirs))):
            matched = longest[i + 1][j + 1] + (own[i].looks == theirs[j].looks)
            longest[i][j] = max(matched, longest[i + 1][j], longest[i][j + 1])
    pairs, i, j = {}, 0, 0
    while longest[i][j]:
        if own[i].looks == theirs[j].looks:
            pairs[own[i]] = theirs[j]
            i, j = i + 1, j + 1
        elif longest[i][j + 1] == longest[i][j]:
            j += 1
        else:
            i += 1
    return pairs


def pair_variables(
    theirs: Shapes, own: Shapes, classes: Collection[str], weights: Collection[str]
) -> dict[str, str]:
    """For each path of `own` that has a partner among `theirs`, the partner's path.

    Variables go with their layer, and an optimizer's slots with their weight. `weights` are those
    of `own` that must not be paired by a guess.

    Raises `ValueError` if two pairings fit, or if two partners differ in shape.
    """
    stems = _stems(classes)
    (their_layers, their_slots), (own_layers, own_slots) = _by_owner(theirs), _by_owner(own)

    def name(path: str) -> str:
        return _unnumbered(_split_namesake(path)[0].rpartition("/")[2], stems)

    def parts(layers: Mapping[str, list[str]], shapes: Shapes) -> list[Part]:
        return [
            Part(layer, tuple(sorted((name(p), shapes[p]) for p in paths)), paths[0] in weights)
            for layer, paths in layers.items()
        ]

    pairs: dict[str, str] = {}
    layers = pair_layers(parts(their_layers, theirs), parts(own_layers, own), classes)
    for layer, partner in layers.items():
        pairs |= _pair_groups(their_layers[partner], own_layers[layer], name, name)
    moved = {
        path: slot._replace(weight=pairs.get(slot.weight, "")) for path, slot in own_slots.items()
    }
    pairs |= _pair_groups(their_slots, own_slots, their_slots.__getitem__, moved.__getitem__)
    for path in own:
        if path in pairs and own[path] != theirs[pairs[path]]:
            raise ValueError(
                f'This model does not fit: its variable "{path}" has the shape {own[path]}, '
                f'but "{pairs[path]}" in the run has {theirs[pairs[path]]}.'
            )
    return pairs | _pair_replicas(pairs, theirs, own)


class _Slot(NamedTuple):
    """An optimizer's state for one weight. Keras puts the weight's path into the slot's."""

    weight: str
    kind: str
    """The last word of the rest of its path, such as `momentum`. Any before are scopes."""


def _by_owner(shapes: Shapes) -> tuple[dict[str, list[str]], dict[str, _Slot]]:
    """The variables of each layer, and apart from them the optimizer's slots."""
    split = {path: _split_namesake(path) for path in shapes if not _REPLICA.search(path)}
    flat = {path: f"_{name.replace('/', '_')}_" for path, (name, _) in split.items()}
    in_layers = sorted((path for path in split if "/" in path), key=len, reverse=True)
    layers: dict[str, list[str]] = defaultdict(list)
    slots = {}
    for path, (name, namesake) in split.items():
        inside = (w for w in in_layers if flat[w] in flat[path][1:] and split[w][1] == namesake)
        if (weight := next(inside, None)) is None:
            layers[(name.rpartition("/")[0] or name) + namesake].append(path)
        else:
            rest = re.sub(r"_\d+", "", flat[path].replace(flat[weight], "_")).strip("_")
            slots[path] = _Slot(weight, rest.rpartition("_")[2])
    return layers, slots


def _pair_groups(
    theirs: Iterable[str],
    own: Iterable[str],
    their_key: Callable[[str], Hashable],
    own_key: Callable[[str], Hashable],
) -> dict[str, str]:
    """Pair the paths that have equal keys, in the order of their numbers."""
    groups = _grouped(sorted(theirs, key=_numbers), their_key)
    return {
        path: partner
        for key, paths in _grouped(sorted(own, key=_numbers), own_key).items()
        for path, partner in zip(paths, groups.get(key, ()), strict=False)
    }


def _pair_replicas(pairs: Mapping[str, str], theirs: Shapes, own: Shapes) -> dict[str, str]:
    """A further replica gets its own copy if the run had as many, and otherwise the first."""
    found = {}
    for path in own:
        if (suffix := _REPLICA.search(path)) and (first := pairs.get(path[: suffix.start()])):
            found[path] = first + suffix[0] if first + suffix[0] in theirs else first
    return found


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Hashable, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _stems(classes: Iterable[str]) -> set[str]:
    return {*_ALWAYS_NUMBERED, *(name.replace("_", "").lower() for name in classes)}


def _unnumbered(name: str, stems: Collection[str]) -> str:
    """`dense` for `dense_3`. A name that the user chose, such as `hidden_3`, stays whole."""
    match = _NUMBERED.fullmatch(name)
    assert match is not None
    return match[1] + (match[3] or "") if match[1].replace("_", "").lower() in stems else name


def _numbers(path: str) -> list[int]:
    """The number of each name in a path. Keras gives the first of a kind none."""
    matches = (_NUMBERED.fullmatch(name) for name in path.split("/"))
    return [int(match[2] or 0) for match in matches if match]


def _split_namesake(path: str) -> tuple[str, str]:
    """`Variables` tells variables of the same path apart by an ending such as ` (2)`."""
    match = _NAMESAKE.fullmatch(path)
    assert match is not None
    return match[1], match[2] or ""
