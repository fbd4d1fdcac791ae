"""Pair a recorded step's variables with those of another model."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from difflib import SequenceMatcher

Shapes = Mapping[str, tuple[int, ...]]
"""By path."""

_REPLICA = re.compile(r"/replica_\d+$")
_NUMBER = re.compile(r"_\d+(?=[/_]|$)")


def matched(recorded: Shapes, wanted: Shapes) -> dict[str, str]:
    """For each wanted path that has a match, the recorded path.

    Keras numbers the layers of a rebuilt model anew, so `dense_1` there may be `dense` here. Layers
    that differ only in their numbers are therefore paired in the order of those numbers. What is
    left, such as a renamed layer, is paired by order and shape.

    Raises `ValueError` if two variables belong together but differ in shape.
    """
    left = {path: shape for path, shape in recorded.items() if not _REPLICA.search(path)}
    waiting = {path: shape for path, shape in wanted.items() if not _REPLICA.search(path)}
    pairs: dict[str, str] = {}
    families = _grouped(sorted(left, key=_numbers), _family)
    for family, own in _grouped(sorted(waiting, key=_numbers), _family).items():
        theirs = families.get(family, [])
        if len(own) == len(theirs):
            pairs.update(zip(own, theirs, strict=True))
        else:
            pairs.update(_aligned(own, theirs, wanted, recorded))
    for path in (path for path in waiting if path in pairs):
        if wanted[path] != recorded[pairs[path]]:
            raise ValueError(
                f'This model does not fit: its variable "{path}" has the shape {wanted[path]}, '
                f'but "{pairs[path]}" in the run has {recorded[pairs[path]]}.'
            )
    taken = set(pairs.values())
    kinds = _grouped((path for path in left if path not in taken), _kind)
    for kind, own in _grouped((path for path in waiting if path not in pairs), _kind).items():
        pairs.update(_aligned(own, kinds.get(kind, []), wanted, recorded))
    return pairs | _replicas(pairs, recorded, wanted)


def _aligned(own: list[str], theirs: list[str], wanted: Shapes, recorded: Shapes) -> dict[str, str]:
    """Pairs of equal shape, in order, passing over what only one side has."""
    shapes = [wanted[path] for path in own], [recorded[path] for path in theirs]
    blocks = SequenceMatcher(None, *shapes, autojunk=False).get_matching_blocks()
    return {own[a + n]: theirs[b + n] for a, b, size in blocks for n in range(size)}


def _replicas(pairs: Mapping[str, str], recorded: Shapes, wanted: Shapes) -> dict[str, str]:
    """A further replica gets its own copy if the run had as many, and otherwise the first."""
    found = {}
    for path in wanted:
        if (suffix := _REPLICA.search(path)) and (first := pairs.get(path[: suffix.start()])):
            found[path] = first + suffix[0] if first + suffix[0] in recorded else first
    return found


def _grouped(paths: Iterable[str], key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return groups


def _family(path: str) -> str:
    return _NUMBER.sub("", path)


def _numbers(path: str) -> list[int]:
    """The number after each word of a path. Keras gives the first of a kind none."""
    return [int(number or 0) for number in re.findall(r"[^\W\d_]+(?:_(\d+))?", path)]


def _kind(path: str) -> str:
    """`kernel` of `dense/kernel`, and `kernel_momentum` of `adam/dense_kernel_momentum`."""
    return "_".join(_family(path).rpartition("/")[2].split("_")[-2:])
