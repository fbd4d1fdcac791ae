"""What the user's own data says about the rows in which a fault was born."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfinspect.execute import batch
from tfinspect.record import Array, Birth, Evidence, IndexFault, Trace, is_numeric
from tfinspect.samples.tables import CHUNK_CELLS, Data, Samples, Table, table_of

_EXPLAINED_MOST = 16
_OUTLIER_SPREADS = 30.0
_REFERENCE_CELLS = 1 << 20
_COLUMNS_MOST = 4096


class Offence(NamedTuple):
    """A value to blame, and how to spot others like it."""

    value: float
    condition: str
    test: Callable[[Array], Array]


def attach(trace: Trace, parts: dict[str, Any], data: Data | None, first_row: int) -> Trace:
    """The same trace, with evidence on whatever did harm."""
    tables = [table_of(leaf, data) for leaf in batch.leaves(parts)]
    samples = Samples(tables, first_row + (data.offset if data else 0))
    births, faults = list(trace.births), list(trace.index_faults)
    for number in sorted(trace.harmful_births)[:_EXPLAINED_MOST]:
        birth = births[number]
        if birth.source == "variable":
            continue
        found = samples.of(birth.rows)
        if birth.rows and birth.cells:
            found = _in_cells(found, tables, birth.rows, birth.cells, partial(_offence, birth))
        elif (phase := trace.dumps[birth.dump].phase) != "metric":
            targets = [t for t in tables if t and phase == "loss" and t.leaf.path[0] == "y"]
            suspects = (_outlier(some, samples, birth.rows) for some in (targets, tables))
            found = next(filter(None, suspects), found)
        births[number] = replace(birth, evidence=found)
    for number, fault in enumerate(faults[:_EXPLAINED_MOST]):
        found = samples.of(fault.rows)
        if fault.rows and fault.cells:
            found = _in_cells(found, tables, fault.rows, fault.cells, partial(_stray, fault))
        faults[number] = replace(fault, evidence=found)
    return replace(trace, births=tuple(births), index_faults=tuple(faults))


def _in_cells(
    found: Evidence,
    tables: Sequence[Table | None],
    rows: Sequence[int],
    cells: Sequence[tuple[int, int]],
    judge: Callable[[Array], Offence | None],
) -> Evidence:
    names = (table.column_name(column) for leaf, column in cells if (table := tables[leaf]))
    found = replace(found, columns=tuple(dict.fromkeys(n for n in names if n is not None)) or None)
    for leaf in dict.fromkeys(leaf for leaf, _ in cells):
        table = tables[leaf]
        if table is None or not is_numeric(table.batch):
            continue
        columns = [column for other, column in cells if other == leaf]
        values = table.columns(table.batch[list(rows)], columns).reshape(-1)
        if offence := judge(values):
            return _counted(found, table, columns, offence)
        if found.part is None:
            found = replace(found, part=table.leaf.name, value=float(values[0]))
    return found


def _offence(birth: Birth, values: Array) -> Offence | None:
    if birth.source == "input":
        if birth.nan:
            return Offence(math.nan, "a NaN", np.isnan)
        return Offence(birth.result, "an infinity", np.isinf)
    # Other samples can be judged by their own values only if the op got these unchanged.
    unchanged = [operand for operand in birth.operands if (values == operand).any()]
    if 0 in unchanged:
        return Offence(0.0, "a 0", lambda v: v == 0)
    if unchanged and birth.nan and -100 < unchanged[0] < 0:
        return Offence(unchanged[0], "a negative value", lambda v: v < 0)
    return _extreme(unchanged[0]) if unchanged else None


def _stray(fault: IndexFault, values: Array) -> Offence:
    def outside(indices: Array) -> Array:
        return np.asarray((indices >= fault.bound) | (indices < 0))

    return Offence(fault.value, f"an index outside 0 to {fault.bound - 1}", outside)


def _extreme(value: float) -> Offence:
    if value < 0:
        return Offence(value, f"a value of {value:.4g} or less", lambda v: v <= value)
    return Offence(value, f"a value of {value:.4g} or more", lambda v: v >= value)


def _outlier(
    tables: Sequence[Table | None], samples: Samples, rows: Sequence[int] | None
) -> Evidence | None:
    """The value in these rows, or else in the batch, that lies farthest from its column."""
    farthest, found = _OUTLIER_SPREADS, None
    for table in tables:
        if table is None or table.batch.dtype.kind != "f" or table.width > _COLUMNS_MOST:
            continue
        reference = table.batch if table.whole is None else table.whole
        if len(reference) < 8:
            continue
        reference = reference[:: max(1, reference.size // _REFERENCE_CELLS)]
        usual = reference.astype(np.float64).reshape(-1, table.width)
        low, middle, high = np.percentile(np.nan_to_num(usual), [10, 50, 90], axis=0)
        chosen = list(rows or range(len(table.batch)))
        values = table.batch[chosen].astype(np.float64).reshape(len(chosen), -1, table.width)
        spread = np.where(high == low, 1.0, (high - low) / 2)
        distance = np.where(np.isfinite(values), np.abs(values - middle) / spread, 0.0)
        if distance.max() > farthest:
            row, inner, column = map(int, np.unravel_index(np.argmax(distance), distance.shape))
            farthest, found = (
                distance.max(),
                (table, chosen[row], column, values[row, inner, column]),
            )
    if found is None:
        return None
    table, row, column, value = found
    name = table.column_name(column)
    seen = replace(
        samples.of(rows or [row]), columns=None if name is None else (name,), outlier=True
    )
    return _counted(seen, table, [column], _extreme(float(value)))


def _counted(found: Evidence, table: Table, columns: Sequence[int], offence: Offence) -> Evidence:
    found = replace(found, part=table.leaf.name, value=float(offence.value))
    if table.whole is None:
        return found
    stride = max(1, CHUNK_CELLS // max(table.whole[0].size, 1))
    chunks = (table.whole[start : start + stride] for start in range(0, len(table.whole), stride))
    affected = sum(int(offence.test(table.columns(c, columns)).any(axis=1).sum()) for c in chunks)
    return replace(found, condition=offence.condition, affected=affected, total=len(table.whole))
