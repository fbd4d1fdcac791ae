"""Prove many rows of a batch bad in one run, where each fails as an earlier row did alone.

A loss is a sum of one term for each row. Where a bad row spoils no term but its own, the terms show
which rows did harm, and one more run shows that the batch is sound without their bad cells.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfinspect.execute import batch
from tfinspect.execute.executable import Executable
from tfinspect.execute.job import Job
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, as_real
from tfinspect.samples.grid import Column, Grid
from tfinspect.scanning.catalogue import Verdict
from tfinspect.scanning.trials import Trials

_SPARE_SUSPECTS = 4
"""Each suspect column of a row takes a run. With many more than the example's, halving wins."""


class Match(NamedTuple):
    """A bad row, with its fault and its bad columns."""

    row: int
    verdict: Verdict
    columns: Sequence[Column]


class _Example(NamedTuple):
    """A row that failed alone among healthy ones."""

    verdict: Verdict
    columns: Sequence[Column]
    value: float | None
    """What the first of those columns held."""


@dataclass
class _Known:
    """What has been learnt about one trace of the step."""

    terms: list[Tap] = field(default_factory=list)
    examples: dict[bytes, _Example] = field(default_factory=dict)
    """By their marks."""


class Lookalikes:
    """Remembers rows that were tried alone, and finds more of their kind in later batches."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._known: dict[Executable, _Known] = {}
        self._spreading: set[Verdict] = set()
        """Faults that spoil other rows too, as through a batch norm."""

    def learn(self, alone: Grid, row: int, columns: Sequence[Column], verdict: Verdict) -> None:
        """`alone` is a batch that fails by these cells of this row, and by nothing else."""
        if not columns or verdict.terms is None or verdict in self._spreading:
            return
        job = self._trials.job(alone.data)
        known = self._known.setdefault(job.executable, _Known())
        if verdict.terms not in known.terms:
            known.terms.append(verdict.terms)
            known.examples.clear()
        marks = self._marks(job, alone.size)
        if list(marks) == [row]:
            known.examples[marks[row]] = _Example(verdict, columns, alone.value(row, columns[0]))
        else:
            self._spreading.add(verdict)

    def find(
        self, job: Job, bad: Grid, healthy: Grid, fails: Callable[[Grid], bool]
    ) -> list[Match]:
        """All the bad rows of a job's batch. Empty unless they account for its failing."""
        known = self._known.get(job.executable)
        marks = self._marks(job, bad.size) if known and known.examples else {}
        if not (known and marks) or not all(each in known.examples for each in marks.values()):
            return []
        examples = {row: known.examples[each] for row, each in marks.items()}
        cells = {row: _suspects(bad, row, example) for row, example in examples.items()}
        cells |= self._harmful_among(bad, healthy, {r: c for r, c in cells.items() if c[1:]})
        if not all(cells.values()) or fails(_mended(bad, healthy, cells)):
            return []
        return [Match(row, examples[row].verdict, columns) for row, columns in cells.items()]

    def _harmful_among(
        self, bad: Grid, healthy: Grid, cells: Mapping[int, Sequence[Column]]
    ) -> dict[int, Sequence[Column]]:
        """Which of each row's cells spoil its term alone. A run tries one cell of every row."""
        harmful: dict[int, list[Column]] = {row: [] for row in cells}
        mended = _mended(bad, healthy, cells)
        for turn in range(max(map(len, cells.values()), default=0)):
            tried = {row: columns[turn : turn + 1] for row, columns in cells.items()}
            marks = self._marks(self._trials.job(_mended(mended, bad, tried).data), bad.size)
            for row in marks.keys() & tried.keys():
                harmful[row] += tried[row]
        return dict(harmful)

    def _marks(self, job: Job, size: int) -> dict[int, bytes]:
        """The rows whose terms are not finite, each with which tensors hold what in that row."""
        terms = self._known[job.executable].terms if job.executable in self._known else []
        tapped = self._trials.forward_values(job, terms) if terms else None
        if tapped is None or any(tf_private.shape_of(tapped[t])[:1] != (size,) for t in terms):
            return {}
        others = (tensor for tap, tensor in tapped.items() if tap not in terms)
        tensors = (*(tapped[tap] for tap in terms), *others, *batch.tensors_in(job.batch().data))
        kinds = np.stack([_kinds_by_row(tensor, size) for tensor in tensors], axis=1)
        rows = np.flatnonzero(kinds[:, : len(terms)].any(axis=1))
        return {int(row): kinds[row].tobytes() for row in rows}


def _kinds_by_row(tensor: Tensor, size: int) -> Array:
    """For each row: 1 if it holds a NaN, plus 2 for +inf, plus 4 for -inf."""
    kinds = np.zeros(size, np.uint8)
    if tf_private.shape_of(tensor)[:1] == (size,) and tensor.dtype.is_floating:
        rows = as_real(tf_private.view(tensor)).reshape(size, -1)
        if not np.isfinite(rows).all():
            kinds[np.isnan(rows).any(axis=1)] = 1
            if np.isinf(rows).any():
                kinds[(rows == np.inf).any(axis=1)] += 2
                kinds[(rows == -np.inf).any(axis=1)] += 4
    return kinds


def _suspects(bad: Grid, row: int, example: _Example) -> Sequence[Column]:
    """The columns that hold what the example's did, or else the very same columns."""
    value, leaf = example.value, example.columns[0].leaf
    if value is None:
        return example.columns
    if math.isfinite(value):
        places = np.nonzero(np.atleast_1d(bad.leaves[leaf][row] == value))[-1]
        alike = [Column(leaf, int(place)) for place in np.unique(places)]
    else:
        alike = bad.dirty_columns(row)
    return alike if 0 < len(alike) <= len(example.columns) + _SPARE_SUSPECTS else example.columns


def _mended(grid: Grid, donor: Grid, cells: Mapping[int, Sequence[Column]]) -> Grid:
    for row, columns in cells.items():
        grid = grid.with_cells(donor, row, columns)
    return grid
