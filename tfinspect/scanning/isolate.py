"""Find the rows and columns that make a batch fail, by trying them among healthy ones.

Every batch that is tried has the shape of the real one, so nothing is compiled again.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tfinspect.samples.grid import Column, Grid

Item = TypeVar("Item")
Fails = Callable[[Grid], bool]

_OTHER_PLACES = 2


def healthy_like(bad: Grid, known: Grid | None, fails: Fails, tries: int | None) -> Grid | None:
    """A sound batch of the same shape: from one `known` to be sound, or from its own rows."""
    if known is not None and known.size == bad.size and known.fits(bad):
        return known
    candidates = itertools.islice(_candidates(bad, known), tries)
    return next((grid for grid in candidates if not fails(grid)), None)


def invented(bad: Grid, fails: Fails) -> Grid | None:
    """A sound batch with ordinary numbers in one tensor, for when no healthy row is at hand."""
    filled = (bad.filled(leaf) for leaf in dict.fromkeys(column.leaf for column in bad.columns))
    return next((grid for grid in filled if not fails(grid)), None)


def _candidates(bad: Grid, known: Grid | None) -> Iterator[Grid]:
    if known is not None and known.fits(bad):
        yield known.tiled(range(known.size), bad.size)
    if bad.dirty_rows:
        bad = bad.patched()
        yield bad
    length = bad.size
    while (length := length // 2) > 0:
        for start in range(0, bad.size, length):
            yield bad.tiled(range(start, min(start + length, bad.size)), bad.size)


def bad_rows(bad: Grid, healthy: Grid, fails: Fails) -> list[int]:
    """The rows that make a healthy batch fail, each by itself."""

    def fail_together(rows: Sequence[int]) -> bool:
        return fails(healthy.with_rows(bad, rows))

    def fails_elsewhere(row: int) -> bool:
        """Whether the row fails in other places too, and did not just oust a needed one."""
        places = [(row + shift) % bad.size for shift in range(1, _OTHER_PLACES + 1)]
        return any(fails(healthy.with_rows(bad, [row], at=[place])) for place in places)

    clean = [row for row in range(bad.size) if row not in bad.dirty_rows]
    suspects = [*_culprits(bad.dirty_rows, fail_together), *_culprits(clean, fail_together)]
    return sorted(row for row in suspects if row in bad.dirty_rows or fails_elsewhere(row))


def bad_columns(
    bad: Grid, row: int, healthy: Grid, fails: Fails, likely: Sequence[Column] = ()
) -> list[Column]:
    """The columns that each make a healthy row fail, if the bad row is sound without them."""
    alone = healthy.with_rows(bad, [row])

    def fail_together(columns: Sequence[Column]) -> bool:
        return fails(healthy.with_cells(bad, row, columns))

    for suspects in bad.dirty_columns(row), likely, bad.columns:
        found = _culprits(suspects, fail_together)
        if found and not fails(alone.with_cells(healthy, row, found)):
            return found
    return []


def _culprits(
    items: Sequence[Item], fail: Callable[[Sequence[Item]], bool], surely: bool = False
) -> list[Item]:
    """The items that fail alone, found by halving. `surely` spares a group its own trial."""
    if len(items) == 1:
        return list(items) if fail(items) else []
    if not items or not (surely or fail(items)):
        return []
    half = len(items) // 2
    first = _culprits(items[:half], fail)
    return first + _culprits(items[half:], fail, surely=not first)
