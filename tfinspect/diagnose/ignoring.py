"""Which layers an `ignore` list means."""

import difflib
import warnings
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tfinspect.record import Call, layer_name


class _LayerName(str):
    """The name of a `Layer` object, which also knows that layer from others of the same name."""

    layer_id: int


def ignore_entries(layers: Any) -> tuple[str, ...]:
    """The entries of an `ignore` option: names, paths, globs or layers; one or several.

    Commas separate the names in a string.
    """
    if layers is None:
        return ()
    if isinstance(layers, _LayerName):
        return (layers,)
    if isinstance(layers, str):
        return tuple(dict.fromkeys(filter(None, (e.strip().strip("/") for e in layers.split(",")))))
    if isinstance(getattr(layers, "name", None), str) and callable(layers):
        entry = _LayerName(layers.name)
        entry.layer_id = id(layers)
        return (entry,)
    if isinstance(layers, Iterable) and not isinstance(layers, bytes):
        entries = (entry for layer in layers for entry in ignore_entries(layer))
        return tuple({(entry, getattr(entry, "layer_id", 0)): entry for entry in entries}.values())
    raise TypeError(f"`ignore` takes layer names, paths, globs or Layer objects, not {layers!r}.")


def resolved(entries: Sequence[str], calls: Sequence[Call]) -> tuple[str, ...]:
    """The entries as plain strings. A `Layer` whose name is not unique is spelt by its paths."""
    spelt: list[str] = []
    for entry in entries:
        own: list[str] = []
        if isinstance(entry, _LayerName):
            ids = {path: number for call in calls for path, number in call.layer_ids.items()}
            namesakes = [path for path in ids if layer_name(path) == entry]
            own = [path for path in namesakes if ids[path] == entry.layer_id]
            own = own if own != namesakes else []
        spelt.extend(own or [entry[:]])
    return tuple(dict.fromkeys(map(str, spelt)))


def ignored_paths(entries: Sequence[str], calls: Sequence[Call]) -> frozenset[str]:
    """The layers that the entries match, and their sublayers."""
    paths = _paths(calls) if entries else []
    matched = [path for path in paths if any(_matches(entry, path) for entry in entries)]
    return frozenset(path for path in paths if any(_is_within(path, top) for top in matched))


def with_switch(
    entries: Sequence[str], calls: Sequence[Call], path: str, ignored: bool
) -> tuple[str, ...]:
    """The entries after one layer's switch is flipped. Other layers stay as they are."""
    before, paths = ignored_paths(entries, calls), _paths(calls)
    if ignored:
        if path in before:
            return tuple(entries)
        covered = {_shortest(other, paths) for other in paths if _is_within(other, path)}
        return (*(entry for entry in entries if entry not in covered), _shortest(path, paths))
    freed = {other for other in paths if _is_within(other, path) or _is_within(path, other)}
    kept = [entry for entry in entries if freed.isdisjoint(ignored_paths([entry], calls))]
    lost = before - freed - ignored_paths(kept, calls)
    tops = [other for other in paths if other in lost and other.rpartition("/")[0] not in lost]
    return (*kept, *(_shortest(top, paths) for top in tops))


def warn_of_unmatched(entries: Sequence[str], calls: Sequence[Call]) -> None:
    if not any(call.step_count for call in calls):
        return
    paths = _paths(calls)
    for entry in entries:
        if not any(_matches(entry, path) for path in paths):
            names = paths if "/" in entry else dict.fromkeys(p.rpartition("/")[2] for p in paths)
            closest = difflib.get_close_matches(entry, names, n=3, cutoff=0.0)
            hint = f" The closest are {', '.join(map(repr, closest))}." if closest else ""
            warnings.warn(f"tfinspect: no layer matches {entry!r} in `ignore`.{hint}", stacklevel=4)


def _paths(calls: Sequence[Call]) -> list[str]:
    return list(dict.fromkeys(path for call in calls for path in call.layers))


def _matches(entry: str, path: str) -> bool:
    """Whether an entry means a layer. `block/dense` means `net/block/dense` too."""
    names = path.split("/")
    depth = entry.count("/") + 1
    tail = "/".join(names[-depth:])
    return tail == entry or fnmatchcase(tail, entry)


def _is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(f"{top}/")


def _shortest(path: str, paths: Collection[str]) -> str:
    name = path.rpartition("/")[2]
    return name if sum(_matches(name, other) for other in paths) == 1 else path
