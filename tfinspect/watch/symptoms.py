"""Read each real step's results: its loss, and whether anything in them is wrong."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tfinspect.record import Call, Harm, Symptom, as_real
from tfinspect.replay import tf_private
from tfinspect.replay.tf_private import Tensor
from tfinspect.watch.job import Job
from tfinspect.watch.outline import Outline
from tfinspect.watch.variables import State, is_finite


@dataclass(slots=True, eq=False)
class Tick:
    """One real step since the last snapshot."""

    job: Job
    number: int
    order: int
    epoch: int | None
    first_row: int
    """How many rows of the epoch came before it."""
    edits: State | None
    """The variables that were written from outside just before it."""
    metrics_reset: bool
    group: "list[Tick] | None" = None
    """The steps that ran in one execution with it. Only the last has results."""
    drawn_before: tuple[int, int] = (0, 0)
    """For untapped draws, the steps and rows that the same trace has run in this call."""
    examined: bool = False
    symptom: Symptom | None = None
    signature: Hashable = None


def harms_in(outline: Outline, outputs: Sequence[Tensor]) -> dict[int, Harm]:
    return {
        i: Harm(*outline.results[i], _kinds(outputs[i])[0])
        for i in outline.floats
        if not is_finite(outputs[i])
    }


def _kinds(tensor: Tensor) -> tuple[bool, bool, bool]:
    array = as_real(tf_private.view(tensor))
    return (
        bool(np.isnan(array).any()),
        bool((array == np.inf).any()),
        bool((array == -np.inf).any()),
    )


class Reader:
    """Keras's logs are running means: once NaN they stay so, and they blur each step's loss."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.stuck: set[str] = set()
        """The running results that an earlier step spoilt."""
        self._mean, self._rows = 0.0, 0

    def examine(self, tick: Tick) -> None:
        tick.examined = True
        job = tick.job
        if tick.metrics_reset:
            self.stuck, self._mean, self._rows = set(), 0.0, 0
        if job.outputs is None:
            return
        outline = job.binding.outline
        if outline.loss is not None:
            self._note_loss(tick, outline, job.outputs[outline.loss])
        bad = harms_in(outline, job.outputs)
        sites = job.plan.sites if job.plan and job.tapped else ()
        strays = tuple(site.op.name for site in sites if site.is_violated(job.tapped))
        if not bad and not strays:
            self.stuck = set()
            return
        fresh = {i: job.outputs[i] for i, harm in bad.items() if harm.name not in self.stuck}
        for i in bad.keys() - fresh.keys():
            added = (job.tapped[tap] for tap in outline.running.get(i, ()) if tap in job.tapped)
            if (spoilt := next((t for t in added if not is_finite(t)), None)) is not None:
                fresh[i] = spoilt
        self.stuck = {harm.name for i, harm in bad.items() if i in outline.running}
        if fresh or strays:
            kinds = {i: _kinds(tensor) for i, tensor in sorted(fresh.items())}
            harms = tuple(Harm(*outline.results[i], kind[0]) for i, kind in kinds.items())
            tick.symptom = Symptom(harms, bad_index=bool(strays))
            tick.signature = (tuple(kinds.items()), strays, _dirty_inputs(job))

    def _note_loss(self, tick: Tick, outline: Outline, tensor: Tensor) -> None:
        ticks = tick.group or (tick,)
        loss = mean = float(tf_private.view(tensor))
        if outline.loss is not None and outline.loss in outline.running:
            rows = sum(each.job.rows for each in ticks)
            added = outline.running[outline.loss][:1]
            if math.isfinite(self._mean):
                loss = mean + (mean - self._mean) * self._rows / rows if rows else mean
            elif added and added[0] in tick.job.tapped and rows:
                loss = float(tf_private.view(tick.job.tapped[added[0]])) / rows
            self._mean, self._rows = mean, self._rows + rows
        losses = self._call.losses
        losses.extend([loss] * (tick.number + 1 - len(losses)))


def _dirty_inputs(job: Job) -> tuple[bool, ...]:
    """Tells a bad input from another fault with the same symptom, at little cost."""
    feeds = job.recipe()().feeds if job.plan else {}
    return tuple(job.inputs[i].dtype.is_floating and not is_finite(job.inputs[i]) for i in feeds)
