"""Try any batch on a bench, always from the same weights."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.job import Job
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, Variables
from tfinspect.experiment.bench import Bench, BenchRun
from tfinspect.experiment.changes import OtherBatch
from tfinspect.experiment.model_step import ModelStep
from tfinspect.graph.program import Place
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Trace, as_real
from tfinspect.record.ops import facts_of

_PROBES_MOST = 256


class Trial(NamedTuple):
    """One batch, and what the step gave for it."""

    job: Job
    outcome: BenchRun

    @property
    def loss(self) -> float | None:
        position = self.job.executable.outline.loss
        if position is None or self.outcome.symptom is not None:
            return None
        return float(tf_private.view(self.outcome.outputs[position]))


class Trials:
    """The benches of one scan: one for each trace of the model's step."""

    def __init__(self, step: ModelStep, of_model: Iterable[Any], start: State) -> None:
        """`of_model` are the model's variables. `start` has values to use in place of theirs."""
        self._step, self._start = step, start
        self.variables = Variables(of_model=lambda: of_model)
        self.state: State = {}
        self._benches: dict[Executable, Bench] = {}
        self._probes = cache(_risky_tensors)

    def job(self, data: Any) -> Job:
        return self._step.job(data)

    def run(self, data: Any) -> Trial:
        job = self.job(data)
        return Trial(job, self._bench(job).run(OtherBatch(job.batch().inputs)).outcome)

    def probe(self, job: Job) -> Hashable:
        """Which ops give what kind of non-finite value. It tells faults apart without a replay."""
        if (tapped := self._tapped(job, self._probes(job.executable, True))) is None:
            return object()  # Like no other, so that the batch is replayed.
        kinds = {tap: _kinds(tensor) for tap, tensor in tapped.items()}
        return job.executable, frozenset((tap, kind) for tap, kind in kinds.items() if kind)

    def forward_values(self, job: Job, more: Sequence[Tap]) -> Tapped | None:
        """What those ops give before the gradients, and some more tensors."""
        return self._tapped(job, [*more, *self._probes(job.executable, False)])

    def _tapped(self, job: Job, taps: Sequence[Tap]) -> Tapped | None:
        try:
            return self._bench(job).run(OtherBatch(job.batch().inputs)).tapped(taps)
        except tf.errors.OpError:
            guard.logger.info("The step could not give out its values.", exc_info=True)
            return None

    def snapshot(self, trial: Trial) -> Snapshot:
        return trial.job.snapshot(self.variables, self.state, trial.outcome.tapped)

    def _bench(self, job: Job) -> Bench:
        if job.executable not in self._benches:
            new = self.variables.read(self.variables.add(job.variables.values()))
            self.state = self.state | {path: self._start.get(path, new[path]) for path in new}
            # With the metrics at 0, a trial's loss is that of its own batch.
            totals = (path for path in new if self.variables[path].use.role == "metric")
            self.state |= {path: tf.zeros_like(new[path]) for path in totals}
            snapshot = job.snapshot(self.variables, self.state, {})
            self._benches[job.executable] = Bench(job.executable, snapshot)
        return self._benches[job.executable]


def terms_of(executable: Executable, trace: Trace) -> Tap | None:
    """The tensor that carried a replayed fault into a result: the one that is summed up for it,
    as the rows' losses are, or else the result itself."""
    harms = (harm for harm in trace.harms if harm.role in ("loss", "prediction", "output"))
    if (index := next((harm.dump for harm in harms), None)) is None:
        return None
    dump, is_summed = trace.dumps[index], True
    while math.prod(dump.shape) == 1:
        read = (trace.dumps[index] for index in dump.input_indexes)
        if (source := next((each for each in read if each.summary.non_finite), None)) is None:
            return None
        facts = facts_of(dump.op_type)
        dump, is_summed = source, (facts.flow, facts.passes) == ("reduce", "sum")

    def makes_it(place: Place) -> bool:
        return "/".join((*place.path, place.op.name)) == dump.node_name and place.can_be_tapped

    place = next(filter(makes_it, executable.program.places), None) if is_summed else None
    return None if place is None else Tap(place.path, place.op.outputs[dump.output_slot])


def _risky_tensors(executable: Executable, with_gradients: bool) -> list[Tap]:
    """The outputs of the ops that can make or drop a NaN."""
    places = [
        place
        for place in executable.program.places
        if place.can_be_tapped and place.label.phase != "update" and place.op.outputs
        if with_gradients or place.label.phase != "backward"
        if tf.as_dtype(place.op.dtypes[0]).is_floating
        if facts_of(place.op.type).causes or facts_of(place.op.type).flow in ("mix", "select")
    ]
    # The user's own lines come first, then the forward pass.
    places.sort(key=lambda place: (place.label.site is None, place.label.phase == "backward"))
    return [Tap(place.path, place.op.outputs[0]) for place in places[:_PROBES_MOST]]


def _kinds(tensor: Tensor) -> tuple[bool, bool] | None:
    """Whether it holds a NaN, and an infinity. `None` if it is finite."""
    array = as_real(tf_private.view(tensor))
    if np.isfinite(array).all():
        return None
    return bool(np.isnan(array).any()), bool(np.isinf(array).any())
