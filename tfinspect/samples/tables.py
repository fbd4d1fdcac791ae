"""Find the rows of a batch again in the arrays and frames that the user passed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfinspect.execute import batch
from tfinspect.execute.batch import Leaf
from tfinspect.record import Array, Evidence, as_real, is_numeric
from tfinspect.record.scan import CELLS_MOST, TEXT_MOST

CHUNK_CELLS = 1 << 22


@dataclass(frozen=True)
class Data:
    """What the user passed to a call: `x`, `y` and `sample_weight`."""

    parts: dict[str, Any]
    offset: int = 0
    """Where the call's first row lies in them, after a `validation_split`."""
    batch_size: Any = None
    """As the user gave it."""
    finder: Callable[[Sequence[int]], Evidence] | None = None
    """Names the samples in some rows of the batch, where no array can be searched for them."""


@dataclass(frozen=True)
class Table:
    """One tensor of the batch, beside the array that it was cut from if that is known."""

    leaf: Leaf
    batch: Array
    whole: Array | None
    """All the samples, as an array."""
    frame: Any
    """The same as the user passed them, which may be a frame or a series."""
    data: Data | None = None

    @property
    def width(self) -> int:
        """How many columns it has. They are the positions on the last axis."""
        return int(self.batch.shape[-1]) if self.batch.ndim > 1 else 1

    def columns(self, array: Array, chosen: Sequence[int]) -> Array:
        """Some columns of the batch or of `whole`, as (samples, cells) in the batch's precision."""
        cells = array.reshape(len(array), -1, self.width)[:, :, chosen]
        with np.errstate(all="ignore"):
            return as_real(cells.astype(self.batch.dtype)).reshape(len(array), -1)

    def column_name(self, column: int) -> int | str | None:
        """A frame's header, a dict's key or else the position. `None` for a lone target."""
        if hasattr(self.frame, "columns"):
            name = self.frame.columns[column]
            return int(name) if isinstance(name, int | np.integer) else str(name)
        keys = [key for key in self.leaf.path[1:] if isinstance(key, str)]
        if keys:
            return keys[-1]
        if hasattr(self.frame, "iloc") and self.frame.name is not None:
            return str(self.frame.name)
        is_target = self.leaf.path[0] in batch.KERAS_PARTS[1:]
        return None if self.batch.ndim < 2 or (is_target and self.width == 1) else column


def table_of(leaf: Leaf, data: Data | None) -> Table | None:
    """Pair a tensor of the batch with the user's array at the same path. `None` unless dense."""
    values = batch.as_arrays(leaf.value)
    if not isinstance(values, np.ndarray) or values.ndim == 0 or values.size == 0:
        return None
    source: Any = data and data.parts
    for key in leaf.path:
        if isinstance(source, dict):
            source = source.get(key)
        else:
            source = source[key] if isinstance(source, list | tuple) else None
    whole = np.asarray(source) if hasattr(source, "__array__") else None
    if (
        hasattr(source, "iloc")
        and whole is not None
        and whole.dtype.hasobject
        and is_numeric(values)
    ):
        whole = source.astype(np.float64).to_numpy()  # Nullable columns mark gaps with `pd.NA`.
    if whole is None or not whole.ndim or whole[:1].size != values[:1].size:
        return Table(leaf, values, None, None, data)
    return Table(leaf, values, whole, source, data)


class Samples:
    """Finds the rows of one batch in the user's arrays.

    Keras shuffles out of sight, so a sample is known by its content: it must equal the row in
    every array.
    """

    def __init__(self, tables: Sequence[Table | None], first_sample: int) -> None:
        """`first_sample` is where the batch begins if nothing was shuffled."""
        self._known = [(t, t.whole) for t in tables if t is not None and t.whole is not None]
        self._first_sample = first_sample
        self._found: dict[int, int | None] = {}
        self._finder = next((t.data.finder for t in tables if t and t.data), None)

    def of(self, rows: Sequence[int] | None) -> Evidence:
        """The samples and index labels of these rows. Empty unless all of them are found."""
        if rows and self._finder:
            return self._finder(rows)
        samples = [self._sample(row) for row in rows or ()] if self._known else []
        found = tuple(sample for sample in samples if sample is not None)
        if not found or len(found) < len(samples):
            return Evidence()
        index = next((t.frame.index for t, _ in self._known if hasattr(t.frame, "iloc")), None)
        labels = None if index is None else tuple(str(index[sample]) for sample in found)
        cells = cells_of([table.frame for table, _ in self._known], found[0])
        return Evidence(found, None if labels == tuple(map(str, found)) else labels, given=cells)

    def _sample(self, row: int) -> int | None:
        """Of identical samples, the one in the unshuffled place, else the first not yet taken."""
        if row not in self._found:
            everyone = np.arange(len(self._known[0][1]))
            matches = self._matching(row, everyone[self._first_sample + row :][:1])
            matches = matches if matches.size else self._matching(row, everyone)
            taken = set(self._found.values())
            free = (int(match) for match in matches if match not in taken)
            self._found[row] = next(free, int(matches[0]) if matches.size else None)
        return self._found[row]

    def _matching(self, row: int, candidates: Array) -> Array:
        """Those of the candidate samples that equal the row."""
        for table, whole in self._known:
            wanted, cells = table.batch[row : row + 1].reshape(-1), whole.reshape(len(whole), -1)
            start = 0
            while start < wanted.size and candidates.size:
                # Take more columns at a time as the candidates thin out.
                stop = start + max(1, min(CHUNK_CELLS // candidates.size, 1 + start * 8))
                candidates = candidates[_same(cells[candidates, start:stop], wanted[start:stop])]
                start = stop
        return candidates


def cells_of(parts: Sequence[Any], position: int) -> tuple[tuple[str, str], ...]:
    """One row of the frames and series among `parts`: each column's name and value, as text."""
    frames = (part for part in parts if hasattr(part, "iloc"))
    rows = (frame.iloc[position : position + 1] for frame in frames)
    named = (row.items() if hasattr(row, "columns") else [(row.name or "", row)] for row in rows)
    cells = itertools.islice(itertools.chain.from_iterable(named), CELLS_MOST)
    return tuple((str(name), str(cell.iloc[0])[:TEXT_MOST]) for name, cell in cells)


def _same(cells: Array, wanted: Array) -> Array:
    """For each row of `cells`, whether it equals `wanted` once Keras has converted it."""
    if not is_numeric(wanted):
        encoded = np.vectorize(lambda v: v.encode() if isinstance(v, str) else v, otypes=[object])
        return np.asarray((encoded(cells) == wanted).all(axis=1))
    with np.errstate(all="ignore"):
        cells = cells.astype(wanted.dtype)
    return np.asarray(((cells == wanted) | ((cells != cells) & (wanted != wanted))).all(axis=1))
