"""`loss_spike`: one step's loss leaps. Find out whether its batch or an update is to blame."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfinspect.diagnose import words
from tfinspect.execute import batch
from tfinspect.execute.variables import State
from tfinspect.experiment.bench import Bench
from tfinspect.experiment.changes import Cells, Variables
from tfinspect.learning.lab import Arrays, arrays_of, numbers, own_loss, rate_paths, rows_from
from tfinspect.monitor import locate
from tfinspect.monitor.window import Moment, Ran, Spike
from tfinspect.record import Check, Concern
from tfinspect.samples import search
from tfinspect.samples.tables import Data, Samples, table_of

_RUNS_MOST = 96
"""How many runs the search for the rows may take."""
_SEARCH_SECONDS = 5.0


class SpikeCause(NamedTuple):
    """The part of a batch that its high loss comes from."""

    rows: tuple[int, ...]
    loss_without: float
    """The batch's loss with ordinary rows in their place."""
    cell: tuple[int, int, float] | None = None
    """The leaf, the column and the value, if one column of those rows is enough to blame."""


def examined(
    spike: Spike, ordinary: Ran | None, earlier: Callable[[int], State | None], data: Data | None
) -> tuple[Moment, Concern] | None:
    """The step that spiked, and what is known about it. `None` if no rerun shows the spike,
    or if it is a mild one that no update caused.

    `ordinary` is an earlier step of the call, and `earlier` gives variables from before a step.
    """
    leap = spike.leap
    limit, before = math.sqrt(leap.loss * max(leap.usual, 1e-4 * leap.loss)), None
    for visit in locate.visits(spike.window):
        moment = visit.moment
        if moment.position.number in spike.steps:
            bench = Bench(moment.job.executable, moment.snapshot, moment.job.batch().parts)
            if visit.agreement and (loss := own_loss(bench)) > leap.loss / 2:
                break
        if moment.position.number >= spike.steps[-1]:
            return None
        ordinary, before = visit.ran, visit.before
    number, epoch = moment.position.number, moment.position.epoch
    concern = Concern(
        "loss_spike",
        "Loss spike",
        f"This batch's loss is {loss:.3g}, where those just before it were at most "
        f"{leap.usual:.3g}.",
        "not known: neither other rows nor earlier weights were seen to bring the loss down.",
        "look at this step's batch, and at the learning rate just before it.",
        step=number,
        epoch=epoch,
        phase="loss",
    )
    healthy = arrays_of(batch.leaves(ordinary.job.batch().parts)) if ordinary else {}
    if blame := blamed_rows(bench, healthy, limit):
        if leap.is_mild:
            return None
        return moment, _of_batch(concern, blame, bench, moment, data)
    before = before or earlier(number - 1)
    old = {p: v for p, v in (before or {}).items() if p in moment.snapshot.variables}
    if old and (then := own_loss(bench, Variables(old))) < limit:
        paths = rate_paths(visit.ran, spike.window.variables)
        rate = f", which was {float(numbers(old[paths[0]])):.3g} then" if paths else ""
        concern = replace(
            concern,
            cause="divergence",
            why=f"an update threw the weights off. On those from before it, this batch's loss is "
            f"{then:.3g}.",
            fix=f"look at the learning rate{rate}, and at global_clipnorm for the optimizer.",
            checks=(Check("divergence", "on the weights from before", cured=True, sound=True),),
        )
    return None if leap.is_mild and concern.cause is None else (moment, concern)


def blamed_rows(bench: Bench, healthy: Arrays, limit: float) -> SpikeCause | None:
    """The rows without which the loss is under `limit`. `None` if the batch is not to blame.

    `healthy` is an ordinary batch, whose rows stand in for the suspects. The rows are empty if it
    takes too many runs to tell them.
    """
    own = arrays_of(bench.leaves)
    fitting = {at: rows_from(healthy[at], own[at]) for at in own if at in healthy}
    usual = {at: array for at, array in fitting.items() if array is not None}
    if not own or len(usual) < len(own):
        return None
    count = bench.row_count

    def loss_with(kept: Sequence[int]) -> float:
        """With only these of the batch's own rows."""
        is_kept = np.isin(np.arange(count), kept)
        mixed = {at: np.where(is_kept, own[at].T, usual[at].T).T for at in own}
        return own_loss(bench, Cells(mixed))

    if not (without_any := loss_with([])) < limit:
        return None
    found, pending = [], [list(range(count))]
    for _ in range(_RUNS_MOST // 2):
        while pending and len(pending[-1]) == 1:
            found += pending.pop()
        if pending:
            rows = pending.pop()
            halves = rows[len(rows) // 2 :], rows[: len(rows) // 2]
            pending += [half for half in halves if not loss_with(half) < limit]
    loss = loss_with([row for row in range(count) if row not in found])
    if pending or not found or not loss < limit:
        return SpikeCause((), without_any)
    return SpikeCause(
        tuple(sorted(found)), loss, _blamed_cell(bench, own, usual, sorted(found), limit)
    )


def _blamed_cell(
    bench: Bench, own: Arrays, usual: Arrays, rows: list[int], limit: float
) -> tuple[int, int, float] | None:
    """The column in which these rows are most unusual, if ordinary values there cure the loss."""
    suspects = []
    for at, array in own.items():
        width = array.shape[-1] if array.ndim > 1 else 1
        cells, others = (a.astype(np.float64).reshape(-1, width) for a in (array[rows], usual[at]))
        distances = np.abs(cells - others.mean(axis=0)) / (others.std(axis=0) + 1e-6)
        row, column = map(int, np.unravel_index(np.argmax(distances), distances.shape))
        suspects.append((distances.max(), at, column, float(cells[row, column])))
    for _, at, column, value in sorted(suspects, reverse=True)[:2]:
        mended = own[at].copy()
        cells_at = (rows, ..., column) if mended.ndim > 1 else (rows,)
        mended[cells_at] = usual[at][cells_at]
        if own_loss(bench, Cells({at: mended})) < limit:
            return at, column, value
    return None


def _of_batch(
    concern: Concern, blame: SpikeCause, bench: Bench, moment: Moment, data: Data | None
) -> Concern:
    if not blame.rows:
        return replace(
            concern,
            cause="data",
            why=f"the batch is to blame. On the same weights, an earlier one has a loss of "
            f"{blame.loss_without:.3g}.",
            fix="look at where this batch comes from, and at its scale and its targets.",
            checks=(Check("cause", "with another batch in its place", cured=True, sound=True),),
        )
    _, epoch, first_row, _ = moment.position
    if data is not None and search.is_needed(data):
        start = first_row if epoch in (None, 1) else None
        looking = search.Search(data, moment.job.batch().parts, start, _SEARCH_SECONDS)
        data = replace(data, finder=looking.evidence)
    tables = [table_of(leaf, data) for leaf in bench.leaves]
    evidence = Samples(tables, first_row + (data.offset if data else 0)).of(blame.rows)
    where = words.in_rows(blame.rows, evidence, None)
    why, fix, columns = (
        f"it comes from the data{where}.",
        "look at the inputs and targets there.",
        None,
    )
    if blame.cell and (table := tables[blame.cell[0]]):
        name, value = table.column_name(blame.cell[1]), words.number(blame.cell[2])
        columns = None if name is None else (name,)
        part = words.in_columns(replace(evidence, part=table.leaf.name, columns=columns))
        why = f"{part} is {value}{where}."
        fix = f"look at that {value}: if it is a marker or a mistake, mend it or drop the sample."
    return replace(
        concern,
        cause="data",
        why=f"{why} With ordinary rows there, the loss is {blame.loss_without:.3g}.",
        fix=f"{fix} tfinspect.scan(model, x, y) lists all such samples.",
        rows=blame.rows,
        samples=evidence.samples,
        sources=evidence.sources or evidence.labels,
        columns=columns,
        checks=(Check("sample", "with other rows in their place", cured=True, sound=True),),
    )
