"""What a scan can tell besides errors: markers, and samples with a loss far above the others'."""

import heapq
from functools import partial
from statistics import median
from typing import Any

from tfinspect import guard
from tfinspect.diagnose import words
from tfinspect.execute import batch
from tfinspect.execute.job import Job
from tfinspect.execute.variables import State, Variables
from tfinspect.experiment.bench import Bench
from tfinspect.learning import markers
from tfinspect.learning.lab import arrays_of
from tfinspect.learning.spikes import blamed_rows
from tfinspect.monitor.spikes import FAR_ABOVE
from tfinspect.record import Check, Concern, Step
from tfinspect.samples.lots import Lot, Name
from tfinspect.samples.tables import Data, table_of

_WORST_MOST = 64
_BATCHES_MOST = 64


class Survey:
    """Give it each healthy batch of a scan with its loss, and then ask for the `concerns`."""

    def __init__(self, memory: int) -> None:
        self._room = memory // 16
        self._losses: list[float] = []
        self._worst: list[tuple[float, int, Lot, Job]] = []
        """A heap of the batches with the highest losses."""
        self._best: tuple[float, Job] | None = None
        self._first: list[dict[str, Any]] = []

    def take(self, lot: Lot, job: Job, loss: float | None) -> None:
        most = max(self._room // max(job.size, 1), 2)
        if len(self._first) < min(most, _BATCHES_MOST):
            self._first.append(job.batch().parts)
        if loss is None:
            return
        self._losses.append(loss)
        heapq.heappush(self._worst, (loss, len(self._losses), lot, job))
        if len(self._worst) > min(most, _WORST_MOST):
            heapq.heappop(self._worst)
        if self._best is None or (-job.rows, loss) < (-self._best[1].rows, self._best[0]):
            self._best = loss, job

    def concerns(self, step: Step, data: Data, known: Variables, state: State) -> list[Concern]:
        """`step` is a healthy one of the scan, and `state` has the values that it ran on."""

        def odd() -> list[Concern]:
            return list(markers.odd_inputs(markers.markers(self._first, data), step))

        spike = guard.optional(partial(self._spike, known, state), None)
        return [*guard.optional(odd, list[Concern]()), *filter(None, [spike])]

    def _spike(self, known: Variables, state: State) -> Concern | None:
        losses = sorted(self._losses, reverse=True)
        counts = range(1, min(len(self._worst), len(losses) * 3 // 4) + 1)
        count = max((n for n in counts if losses[n - 1] > FAR_ABOVE * losses[n] > 0), default=0)
        if not count or self._best is None or losses[count - 1] < 1:
            return None
        usual, healthy = losses[count], arrays_of(batch.leaves(self._best[1].batch().parts))
        names, columns, whole = list[Name](), list[int | str](), 0
        for _, _, lot, job in sorted(heapq.nlargest(count, self._worst), key=lambda w: w[1]):
            bench = Bench(job.executable, job.snapshot(known, state, {}), job.batch().parts)
            blame = blamed_rows(bench, healthy, FAR_ABOVE / 2 * usual)
            rows = [row for row in blame.rows if row < lot.size - lot.fillers] if blame else []
            names += map(lot.name, rows)
            whole += not rows
            if (
                blame
                and blame.cell
                and (table := table_of(bench.leaves[blame.cell[0]], lot.given()))
            ):
                name = table.column_name(blame.cell[1])
                columns += [] if name is None or name in columns else [name]
        if not names:
            return None
        samples = tuple(name.sample for name in names if name.sample is not None)
        sources = tuple(name.source for name in names if name.source is not None)
        message = (
            f"{words.counted(len(names), 'sample')} of the data "
            f"({words.listed('', samples or sources or ['not traced'])}) can raise a batch's loss "
            f"to {losses[0]:.3g}. The other batches' is about {median(losses[count:]):.3g}."
        )
        if whole:
            message += f" In {whole:,} more of the batches no single sample is to blame."
        quoted = [f'"{name}"' if isinstance(name, str) else name for name in columns]
        where = (
            f", and so it is with ordinary values in {words.listed('column', quoted)}"
            if columns
            else ""
        )
        return Concern(
            "loss_spike",
            "Samples with a huge loss",
            message,
            f"with other samples in their place, the loss is ordinary{where}.",
            "look at these samples: if they hold a marker or a mistake, mend them or drop them.",
            cause="data",
            phase="loss",
            samples=samples or None,
            sources=sources if len(sources) == len(names) else None,
            columns=tuple(columns) or None,
            checks=(Check("sample", "with other rows in their place", cured=True, sound=True),),
        )
