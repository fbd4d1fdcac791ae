"""What the user's own data says about the rows in which a fault was born."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfinspect.execute import batch
from tfinspect.experiment.bench import Bench
from tfinspect.experiment.changes import Cells
from tfinspect.experiment.swaps import Swaps
from tfinspect.record import Array, Birth, Check, Evidence, IndexFault, Trace, Trail, is_numeric
from tfinspect.samples.tables import CHUNK_CELLS, Data, Samples, Table, table_of

Fault = TypeVar("Fault", Birth, IndexFault)

_EXPLAINED_MOST = 16
_OUTLIER_SPREADS = 30.0
_REFERENCE_CELLS = 1 << 20
_COLUMNS_MOST = 4096


class Offence(NamedTuple):
    """A value to blame, and how to spot others like it."""

    value: float
    condition: str
    test: Callable[[Array], Array]


def attach(
    trace: Trace,
    parts: dict[str, Any],
    data: Data | None,
    first_row: int,
    bench: Bench | None = None,
) -> Trace:
    """The same trace, with evidence on whatever did harm.

    Rows are blamed only if the bench bears that out. Without one, the caller has tried them.
    """
    tables = [table_of(leaf, data) for leaf in batch.leaves(parts)]
    if data is not None and data.parts.get("sample_weight") is None and tables and tables[0]:
        tables = [_as_class_weight(table, tables[0]) for table in tables]
    samples = Samples(tables, first_row + (data.offset if data else 0))
    swaps = Swaps(bench) if bench else None

    def with_evidence(fault: Fault) -> Fault:
        found, rows = _suspicion(trace, fault, tables, samples)
        if swaps is None or found == Evidence():
            return replace(fault, evidence=found)
        if (check := _cure(fault, found, rows, tables, swaps)) is None:
            return fault
        return replace(fault, evidence=found, checks=(check,))

    births, faults = list(trace.births), list(trace.index_faults)
    for number, birth in enumerate(births):
        if birth.trail and birth.source != "variable":
            births[number] = with_evidence(birth)
    faults[:_EXPLAINED_MOST] = map(with_evidence, faults[:_EXPLAINED_MOST])
    return replace(trace, births=tuple(births), index_faults=tuple(faults))


def _as_class_weight(table: Table | None, first: Table) -> Table | None:
    """The table renamed, if it is the weight for each row that Keras makes of `class_weight`."""
    if table is None or first.whole is None or table.leaf.path != ("sample_weight",):
        return table
    return replace(table, leaf=table.leaf._replace(path=("class_weight",)))


def _suspicion(
    trace: Trace, fault: Birth | IndexFault, tables: Sequence[Table | None], samples: Samples
) -> tuple[Evidence, Sequence[int]]:
    """What would be said of the data, and the rows of the batch that this blames."""
    found, rows, trail = samples.of(fault.rows), fault.rows or (), fault.trail
    if trail and trail.cause in ("weight", "constant", "draw", "empty"):
        return found, rows
    if rows and fault.cells:
        judge = partial(_offence, fault) if isinstance(fault, Birth) else partial(_stray, fault)
        return _in_cells(found, tables, rows, fault.cells, judge), rows
    if trail and trail.ending in ("batch", "unscaled"):
        name = trace.dumps[trail.hops[0].dump].node_name
        for table in tables:
            if table and table.leaf.name == name:
                return _at_source(table, trail, samples, rows)
    phase = trace.dumps[fault.dump].phase
    if isinstance(fault, Birth) and phase != "metric":
        targets = [t for t in tables if t and phase == "loss" and t.leaf.path[0] == "y"]
        suspects = (_outlier(some, samples, rows) for some in (targets, tables))
        return next(filter(None, suspects), (found, rows))
    return found, rows


def _cure(
    fault: Birth | IndexFault,
    found: Evidence,
    rows: Sequence[int],
    tables: Sequence[Table | None],
    swaps: Swaps,
) -> Check | None:
    """The experiment in which healthy data in the place of these rows cured the fault."""
    bench = swaps.bench
    if not rows:
        return None
    if len(rows) < bench.row_count and (check := swaps.without(fault, rows)):
        return check
    if fault.trail is None or fault.trail.cause in ("weight", "constant", "draw"):
        return None
    # The batch may have no healthy row to offer.
    stand_ins = {}
    if len(rows) >= bench.row_count:
        stand_ins["with another sample in its place"] = _other_sample(tables, found)
    if fault.trail.cause == "data":
        stand_ins["with an ordinary value in its place"] = _mended(tables, found, rows)
    for words, arrays in stand_ins.items():
        if arrays and (result := bench.run(Cells(arrays))).cures(fault):
            return Check("sample", words, cured=True, sound=result.is_sound)
    return None


def _other_sample(tables: Sequence[Table | None], found: Evidence) -> dict[int, Array]:
    """A batch that is filled with one sample from elsewhere in the data."""
    known = {leaf: (t, t.whole) for leaf, t in enumerate(tables) if t and t.whole is not None}
    if not known or not found.samples:
        return {}
    count = min(len(whole) for _, whole in known.values())
    other = (max(found.samples) + count // 2) % count
    return {
        leaf: np.broadcast_to(whole[other].reshape(table.batch.shape[1:]), table.batch.shape)
        for leaf, (table, whole) in known.items()
    }


def _mended(
    tables: Sequence[Table | None], found: Evidence, rows: Sequence[int]
) -> dict[int, Array]:
    """The batch with an ordinary value in the suspect columns of these rows."""
    for leaf, table in enumerate(tables):
        if table and table.leaf.name == found.part and found.value is not None:
            cells = table.batch.reshape(len(table.batch), -1, table.width).copy()
            names = map(table.column_name, range(table.width))
            chosen = [at for at, name in enumerate(names) if name in (found.columns or [name])]
            cells[np.ix_(rows, range(cells.shape[1]), chosen)] = 0.5  # As an id, that is 0.
            return {leaf: cells.reshape(table.batch.shape)}
    return {}


def _at_source(
    table: Table, trail: Trail, samples: Samples, rows: Sequence[int]
) -> tuple[Evidence, Sequence[int]]:
    """Evidence on the cell of the batch at which a trail ends, and the rows that it blames."""
    source = trail.hops[0]
    column = source.element[-1] if table.batch.ndim > 1 else 0
    offence, name = _extreme(source.value), table.column_name(column)
    if trail.unfit == "huge" and not rows:
        rows = np.flatnonzero(offence.test(table.columns(table.batch, [column])).any(1)).tolist()
    if source.element[0] not in rows:  # It reached them from a row of its own.
        rows = source.element[:1]
    distances = _distances(table, source.element[:1])
    found = replace(
        samples.of(rows),
        columns=None if name is None else (name,),
        outlier=distances is not None and bool(distances[..., column].max() > _OUTLIER_SPREADS),
    )
    if trail.ending != "unscaled" and (trail.unfit == "huge" or found.outlier):
        return _counted(found, table, [column], offence), rows
    return _in_part(found, table, source.value), rows


def _in_cells(
    found: Evidence,
    tables: Sequence[Table | None],
    rows: Sequence[int],
    cells: Sequence[tuple[int, int]],
    judge: Callable[[Array], Offence | None],
) -> Evidence:
    """Evidence on the columns from which the faulty elements were computed directly."""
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
            found = _in_part(found, table, values[0])
    return found


def _offence(birth: Birth, values: Array) -> Offence | None:
    """What is wrong with these values of the batch, if other samples can be tested for it."""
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
    tables: Sequence[Table | None], samples: Samples, rows: Sequence[int]
) -> tuple[Evidence, Sequence[int]] | None:
    """The value in these rows, or else in the batch, that lies farthest from its column."""
    farthest, found = _OUTLIER_SPREADS, None
    for table in filter(None, tables):
        chosen = list(rows or range(len(table.batch)))
        distances = _distances(table, chosen)
        if distances is not None and distances.max() > farthest:
            row, inner, column = map(int, np.unravel_index(np.argmax(distances), distances.shape))
            value = table.batch[chosen[row]].reshape(-1, table.width)[inner, column]
            farthest, found = distances.max(), (table, chosen[row], column, float(value))
    if found is None:
        return None
    table, row, column, value = found
    name, rows = table.column_name(column), rows or [row]
    seen = replace(samples.of(rows), columns=None if name is None else (name,), outlier=True)
    return _counted(seen, table, [column], _extreme(value)), rows


def _distances(table: Table, rows: Sequence[int]) -> Array | None:
    """How many spreads each value of these rows lies from the median of its column."""
    reference = table.batch if table.whole is None else table.whole
    if table.batch.dtype.kind != "f" or table.width > _COLUMNS_MOST or len(reference) < 8:
        return None
    reference = reference[:: max(1, reference.size // _REFERENCE_CELLS)]
    usual = reference.astype(np.float64).reshape(-1, table.width)
    low, middle, high = np.percentile(np.nan_to_num(usual), [10, 50, 90], axis=0)
    values = table.batch[list(rows)].astype(np.float64).reshape(len(rows), -1, table.width)
    spread = np.where(high == low, 1.0, (high - low) / 2)
    return np.where(np.isfinite(values), np.abs(values - middle) / spread, 0.0)


def _in_part(found: Evidence, table: Table, value: float) -> Evidence:
    return replace(found, part=table.leaf.name, value=float(value), of_image=table.batch.ndim >= 4)


def _counted(found: Evidence, table: Table, columns: Sequence[int], offence: Offence) -> Evidence:
    found = _in_part(found, table, offence.value)
    if table.whole is None:
        return found
    stride = max(1, CHUNK_CELLS // max(table.whole[0].size, 1))
    chunks = (table.whole[start : start + stride] for start in range(0, len(table.whole), stride))
    affected = sum(int(offence.test(table.columns(c, columns)).any(axis=1).sum()) for c in chunks)
    return replace(found, condition=offence.condition, affected=affected, total=len(table.whole))
