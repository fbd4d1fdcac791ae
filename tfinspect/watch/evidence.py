"""Tie the rows of a batch to the samples and columns of the user's own arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfinspect.record import Array, Evidence, Trace, as_real, is_numeric
from tfinspect.watch import batch
from tfinspect.watch.batch import Leaf

_OUTLIER_SPREADS = 30.0
_REFERENCE_CELLS = 1 << 22
_CHUNK_CELLS = 1 << 22


@dataclass(frozen=True)
class Data:
    """What the user passed to a call: `x`, `y` and `sample_weight`."""

    parts: dict[str, Any]
    offset: int = 0
    """Where the call's first row lies in them, after a `validation_split`."""


@dataclass(frozen=True)
class _Table:
    """One tensor of the batch, beside the array that it was cut from if that is known."""

    leaf: Leaf
    batch: Array
    whole: Array | None
    frame: Any

    @property
    def width(self) -> int:
        return int(self.batch.shape[-1]) if self.batch.ndim > 1 else 1

    def columns(self, array: Array, chosen: Sequence[int]) -> Array:
        """Shaped (samples, cells), in the batch's own precision."""
        cells = array.reshape(len(array), -1, self.width)[:, :, chosen]
        with np.errstate(all="ignore"):
            return as_real(cells.astype(self.batch.dtype)).reshape(len(array), -1)

    def column_name(self, column: int) -> int | str | None:
        if hasattr(self.frame, "columns"):
            name = self.frame.columns[column]
            return int(name) if isinstance(name, int | np.integer) else str(name)
        keys = [key for key in self.leaf.path[1:] if isinstance(key, str)]
        if keys:
            return keys[-1]
        if isinstance(getattr(self.frame, "name", None), str) and hasattr(self.frame, "index"):
            return str(self.frame.name)
        is_target = self.leaf.path[0] in batch.KERAS_PARTS[1:]
        return None if self.batch.ndim < 2 or (is_target and self.width == 1) else column


def attach(trace: Trace, parts: dict[str, Any], data: Data | None, first_row: int) -> Trace:
    """The same trace, with evidence on whatever did harm."""
    tables = [_table(leaf, data) for leaf in batch.leaves(parts)]
    finder = _Finder(tables, first_row + (data.offset if data else 0))
    births = list(trace.births)
    for number in sorted(trace.harmful_births)[:16]:
        birth = births[number]
        if birth.source != "variable":
            phase = trace.dumps[birth.dump].phase
            found = finder.evidence(
                birth.rows, birth.cells, birth.source == "input", phase != "metric"
            )
            births[number] = replace(birth, evidence=found)
    faults = [
        replace(fault, evidence=finder.evidence(fault.rows, fault.cells, False, False, fault.bound))
        for fault in trace.index_faults[:16]
    ]
    return replace(trace, births=tuple(births), index_faults=(*faults, *trace.index_faults[16:]))


def _table(leaf: Leaf, data: Data | None) -> _Table | None:
    values = batch.as_arrays(leaf.value)
    if not isinstance(values, np.ndarray) or values.ndim == 0 or values.size == 0:
        return None
    source: Any = data and data.parts
    for key in leaf.path:
        is_nest = isinstance(source, dict | list | tuple)
        source = (
            source[key] if is_nest and (not isinstance(source, dict) or key in source) else None
        )
    whole = np.asarray(source) if hasattr(source, "__array__") else None
    if whole is not None and (not whole.ndim or whole[:1].size != values[0].size):
        whole = None
    return _Table(leaf, values, whole, source if whole is not None else None)


class _Finder:
    def __init__(self, tables: list[_Table | None], first_sample: int) -> None:
        self._tables, self._first_sample = tables, first_sample
        self._known = [t for t in tables if t is not None and t.whole is not None]
        self._samples: dict[int, int | None] = {}

    def evidence(
        self,
        rows: Sequence[int] | None,
        cells: Sequence[tuple[int, int]],
        is_input: bool,
        seek_outlier: bool,
        bound: int | None = None,
    ) -> Evidence:
        found = self._locate(rows)
        if rows and cells and (table := self._tables[cells[0][0]]) and is_numeric(table.batch):
            columns = [column for leaf, column in cells if leaf == cells[0][0]]
            values = table.columns(table.batch[list(rows)], columns).reshape(-1)
            value, condition, test = _offence(values, is_input, bound)
            names = (t.column_name(c) for leaf, c in cells if (t := self._tables[leaf]))
            found = replace(
                found,
                part=table.leaf.name,
                columns=tuple(dict.fromkeys(name for name in names if name is not None)) or None,
                value=value,
            )
            return _counted(found, table, columns, condition, test)
        return (self._outlier(rows) if seek_outlier else None) or found

    def _locate(self, rows: Sequence[int] | None) -> Evidence:
        samples = [self._sample(row) for row in rows or ()]
        found = tuple(sample for sample in samples if sample is not None)
        if not found or len(found) < len(samples):
            return Evidence()
        index = next((t.frame.index for t in self._known if hasattr(t.frame, "iloc")), None)
        labels = None if index is None else tuple(str(index[sample]) for sample in found)
        return Evidence(found, None if labels == tuple(map(str, found)) else labels)

    def _sample(self, row: int) -> int | None:
        """Rows are matched by content, since Keras shuffles out of sight."""
        if not self._known:
            return None
        if row not in self._samples:
            total = len(self._known[0].whole)  # type: ignore[arg-type]
            expected = np.arange(total)[self._first_sample + row :][:1]
            matches = self._matching(row, expected)
            if not matches.size:
                matches = self._matching(row, np.arange(total))
            taken = set(self._samples.values())
            free = (int(match) for match in matches if match not in taken)
            self._samples[row] = next(free, int(matches[0]) if matches.size else None)
        return self._samples[row]

    def _matching(self, row: int, candidates: Array) -> Array:
        for table in self._known:
            assert table.whole is not None
            wanted = table.batch[row].reshape(-1)
            whole = table.whole.reshape(len(table.whole), -1)
            start = 0
            while start < wanted.size and candidates.size:
                # Take more columns at a time as the candidates thin out.
                stop = start + max(1, min(_CHUNK_CELLS // candidates.size, 8 + start * 8))
                candidates = candidates[_same(whole[candidates, start:stop], wanted[start:stop])]
                start = stop
        return candidates

    def _outlier(self, rows: Sequence[int] | None) -> Evidence | None:
        best: tuple[float, _Table, int, int, float] | None = None
        for table in self._tables:
            if table is None or table.batch.dtype.kind != "f" or table.width > 4096:
                continue
            reference = table.batch if table.whole is None else table.whole
            if len(reference) < 8:
                continue
            reference = reference[:: max(1, reference.size // _REFERENCE_CELLS)]
            usual = reference.astype(np.float64).reshape(-1, table.width)
            usual = np.where(np.isfinite(usual), usual, 0.0)
            low, middle, high = np.percentile(usual, [10, 50, 90], axis=0)
            chosen = list(rows) if rows else list(range(len(table.batch)))
            values = table.batch[chosen].astype(np.float64).reshape(len(chosen), -1, table.width)
            spread = np.maximum((high - low) / 2, np.where(high == low, 1.0, 0.0))
            distance = np.where(np.isfinite(values), np.abs(values - middle) / spread, 0.0)
            row, inner, column = np.unravel_index(np.argmax(distance), distance.shape)
            if distance.max() > (best[0] if best else _OUTLIER_SPREADS):
                value = float(values[row, inner, column])
                best = float(distance.max()), table, chosen[row], int(column), value
        if best is None:
            return None
        _, table, worst, place, value = best
        name = table.column_name(place)
        found = replace(
            self._locate(rows or [worst]),
            part=table.leaf.name,
            columns=None if name is None else (name,),
            value=value,
            outlier=True,
        )
        return _counted(found, table, [place], *_offence(np.array([value]), False, None)[1:])


def _same(cells: Array, wanted: Array) -> Array:
    if not is_numeric(wanted):
        encoded = np.vectorize(lambda v: v.encode() if isinstance(v, str) else v, otypes=[object])
        return np.asarray((encoded(cells) == wanted).all(axis=1))
    with np.errstate(all="ignore"):
        cells = cells.astype(wanted.dtype)
    return np.asarray(((cells == wanted) | ((cells != cells) & (wanted != wanted))).all(axis=1))


Test = Callable[[Array], Array]


def _offence(values: Array, is_input: bool, bound: int | None) -> tuple[float, str, Test]:
    """The value to blame among those of the faulty cells, and how to spot others like it."""
    if bound is not None:
        outside = values[(values >= bound) | (values < 0)]
        value = float(outside[0] if outside.size else values[0])
        return value, f"an index outside 0 to {bound - 1}", lambda v: (v >= bound) | (v < 0)
    if is_input:
        if np.isnan(values).any():
            return math.nan, "a NaN", np.isnan
        return float(values[np.isinf(values)][0]), "an infinity", np.isinf
    extreme = float(values[np.argmax(np.abs(np.nan_to_num(values)))])
    if abs(extreme) < 80 and (values == 0).any():
        return 0.0, "a 0", lambda v: v == 0
    if abs(extreme) < 80 and (values < 0).any():
        return float(values.min()), "a negative value", lambda v: v < 0
    if extreme < 0:
        return extreme, f"a value of {extreme:.4g} or less", lambda v: v <= extreme
    return extreme, f"a value of {extreme:.4g} or more", lambda v: v >= extreme


def _counted(
    found: Evidence, table: _Table, columns: Sequence[int], condition: str, test: Test
) -> Evidence:
    if table.whole is None:
        return found
    stride = max(1, _CHUNK_CELLS // max(table.whole[0].size, 1))
    affected = sum(
        int(test(table.columns(table.whole[start : start + stride], columns)).any(axis=1).sum())
        for start in range(0, len(table.whole), stride)
    )
    return replace(found, condition=condition, affected=affected, total=len(table.whole))
