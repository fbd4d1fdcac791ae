"""`odd_input`: a column repeats one value far from all its others, as a marker for a gap does."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.diagnose import roles
from tfinspect.diagnose.words import number
from tfinspect.execute import batch
from tfinspect.record import Array, Concern, Dump, Step
from tfinspect.record.ops import facts_of
from tfinspect.samples.tables import Data, Table, table_of

FEWEST_REPEATS = 3
FAR = 3.0
"""How far a marker lies from the nearest other value, in widths of the other values' range."""
FAR_FROM_FEW = 50.0
"""The same where there are under `MANY_VALUES` other values, as in a column of prices."""
MANY_VALUES = 8

_CELLS_MOST = 200_000
_COLUMNS_MOST = 1024
_REPORTED_MOST = 5


class Marker(NamedTuple):
    """One value that a column repeats."""

    part: str
    column: int | str | None
    value: float
    others: Array
    """The column's other values."""
    cells: int
    """How many of the column's cells were looked at."""


def markers(batches: Sequence[dict[str, object]], data: Data | None) -> list[Marker]:
    """Look in the user's arrays or, where there are none, in these batches by argument."""
    found: list[Marker] = []
    for at, leaf in enumerate(batch.leaves(batches[0])):
        table = None if leaf.path[0] in batch.KERAS_PARTS[1:] else table_of(leaf, data)
        if table is None or not _holds_measurements(table):
            continue
        rows = table.whole
        if rows is None:
            arrays = (batch.as_arrays(batch.leaves(parts)[at].value) for parts in batches)
            alike = [a for a in arrays if a.shape[1:] == table.batch.shape[1:]]
            rows = np.concatenate(alike[: 1 + _CELLS_MOST // table.batch.size])
        rows = rows[:: 1 + rows.size // _CELLS_MOST]
        cells = rows.astype(np.float64).reshape(-1, table.width)
        for column, value, others in _far_repeats(cells, may_repeat_rows=table.whole is None):
            found.append(Marker(leaf.name, table.column_name(column), value, others, len(cells)))
    return found[:_REPORTED_MOST]


def _holds_measurements(table: Table) -> bool:
    """Images have no such columns, and integers outside a frame are ids or tokens."""
    kinds = "fi" if hasattr(table.frame, "columns") else "f"
    is_table = table.batch.ndim <= 3 and table.width <= _COLUMNS_MOST
    return is_table and table.batch.dtype.kind in kinds


def _far_repeats(cells: Array, may_repeat_rows: bool) -> Iterator[tuple[int, float, Array]]:
    """Each column that has a marker, with the marker and the other values."""
    for sign in (1.0, -1.0):
        signed = sign * cells
        top, bottom = signed.max(axis=0), signed.min(axis=0)
        is_top = signed == top
        second = np.where(is_top, bottom, signed).max(axis=0)
        with np.errstate(invalid="ignore"):
            is_far = (second > bottom) & (top - second > FAR * (second - bottom))
        repeats = is_top.sum(axis=0) >= FEWEST_REPEATS
        for column in np.flatnonzero(is_far & repeats & (top != 0) & np.isfinite(top)).tolist():
            others = cells[~is_top[:, column], column]
            gap = (top - second)[column] / (second - bottom)[column]
            if gap < FAR_FROM_FEW and len(np.unique(others)) < MANY_VALUES:
                continue
            # Batches from several epochs may hold one odd sample again and again.
            different = len(np.unique(cells[is_top[:, column]], axis=0))
            if not may_repeat_rows or different >= FEWEST_REPEATS:
                yield column, sign * float(top[column]), others


def odd_inputs(found: Iterable[Marker], step: Step) -> Iterator[Concern]:
    """A warning for each marker that the model does not know of. `step` is any healthy one."""
    for marker in found:
        parts = [d for d in step.dumps if d.node.is_given and d.node_name == marker.part]
        if any(roles.role_of(part) != "input" or _is_tested(part) for part in parts):
            continue
        others, value = marker.others, number(marker.value)
        name = f'"{marker.column}"' if isinstance(marker.column, str) else marker.column
        subject = marker.part if name is None else f"Column {name} of {marker.part}"
        fraction = 1 - len(others) / marker.cells
        spread = np.sqrt(
            (1 - fraction) * (others.var() + fraction * (marker.value - others.mean()) ** 2)
        )
        yield Concern(
            "odd_input",
            "A value that looks like a marker",
            f"{subject} is {value} in {marker.cells - len(others):,} of the {marker.cells:,} rows "
            f"looked at. Its other values run from {others.min():.4g} to {others.max():.4g}.",
            f"the model takes {value} for a measurement. It raises the column's standard "
            f"deviation from {others.std():.3g} to {spread:.3g}, which drowns the other values.",
            f"look at what {value} means there. If it marks a missing value, fill that in before "
            f"any scaling; the other values' median is {np.median(others):.4g}.",
            cause="data",
            phase="input",
            columns=None if marker.column is None else (marker.column,),
        )


def _is_tested(part: Dump) -> bool:
    """Whether the model compares, clips or looks up these values before any weight meets them."""

    def is_unweighted(dump: Dump) -> bool:
        return dump.phase == "forward" and not (
            facts_of(dump.op_type).passes == "weighted" or facts_of(dump.op_type).shape_only
        )

    early = (facts_of(dump.op_type) for dump in roles.downstream(part, is_unweighted))
    return any(facts.passes in ("test", "lookup", "bound") or facts.indexing for facts in early)
