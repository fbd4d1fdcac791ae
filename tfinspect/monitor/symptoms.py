"""Read each real step's results: its loss, and whether anything in them is wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.execute import missing, symptoms
from tfinspect.execute.executable import Tapped
from tfinspect.execute.job import Job
from tfinspect.execute.variables import is_finite
from tfinspect.monitor.window import Ran, Sign
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import as_real


class Reading(NamedTuple):
    """What the results say after a step.

    Keras's logs are running means: once NaN they stay so, and they blur each step's loss. So each
    reading is made from the one before it.
    """

    loss: float | None = None
    """Of the step's own batch."""
    sign: Sign | None = None
    stuck: frozenset[str] = frozenset()
    """The running results that are non-finite."""
    mean: float = 0.0
    rows: int = 0
    """The running loss, and the rows that it covers."""


def read(
    group: Sequence[Ran], previous: Reading, dropped: missing.DroppedNans | None = None
) -> Reading:
    """Read the steps of one execution. A NaN that is known to be `dropped` is no sign."""
    if group[0].metrics_reset:
        previous = Reading()
    job, outputs, tapped = group[-1].job, group[-1].outputs, group[-1].tapped
    if outputs is None:
        return previous._replace(loss=None, sign=None)
    outline = job.executable.outline
    rows = sum(ran.job.rows for ran in group)
    loss = mean = None if outline.loss is None else float(tf_private.view(outputs[outline.loss]))
    if mean is not None and outline.loss in outline.running and rows:
        increments = [tapped[tap] for tap in outline.loss_increments if tap in tapped]
        if math.isfinite(previous.mean):
            loss = mean + (mean - previous.mean) * previous.rows / rows
        elif increments:
            loss = sum(float(tf_private.view(increment)) for increment in increments) / rows

    bad = symptoms.non_finite_results(job.executable, outputs)
    fresh = {i: outputs[i] for i in bad if outline.results[i].name not in previous.stuck}
    for i in set(bad).difference(fresh):  # Only what the step added can show a new fault there.
        added = (tapped[tap] for tap in outline.running.get(i, ()) if tap in tapped)
        fresh.update((i, increment) for increment in added if not is_finite(increment))
    stuck = frozenset(outline.results[i].name for i in bad if i in outline.running)
    dirty = [ran.job for ran in group if missing.in_batch(ran.job, tapped)]
    sign = _sign(job, fresh, tapped, bool(dirty))
    is_doubtful = sign and dropped and sign.symptom.is_only_in_batch
    if is_doubtful and dropped and all(dropped.covers(each, tapped) for each in dirty):
        sign = None
    return Reading(loss, sign, stuck, mean or 0.0, previous.rows + rows)


def sign_in(job: Job, outputs: Sequence[Tensor], tapped: Tapped | None = None) -> Sign | None:
    """What a rerun's results, taps and batch show. Its running means start clean."""
    bad = symptoms.non_finite_results(job.executable, outputs)
    return _sign(job, bad, tapped or {}, missing.in_batch(job, tapped or {}))


def _sign(job: Job, bad: Mapping[int, Tensor], tapped: Tapped, nan_in_batch: bool) -> Sign | None:
    alarms = symptoms.alarms_in(job.executable, tapped)
    if (symptom := symptoms.of_results(job.executable, bad, alarms, nan_in_batch)) is None:
        return None
    kinds = {i: _kinds(tensor) for i, tensor in sorted(bad.items())}
    no_weight = nan_in_batch and missing.has_no_weight(job)
    return Sign(symptom, (tuple(kinds.items()), alarms, dirty_inputs(job), no_weight))


def _kinds(tensor: Tensor) -> tuple[bool, bool, bool]:
    """Whether it holds NaN, +inf and -inf."""
    array = as_real(tf_private.view(tensor))
    return bool(np.isnan(array).any()), bool(np.inf in array), bool(-np.inf in array)


def input_kinds(job: Job) -> tuple[tuple[bool, bool, bool], ...]:
    """For each float tensor of the batch, whether it holds NaN, +inf and -inf."""
    return tuple(map(_kinds, _float_inputs(job)))


def dirty_inputs(job: Job) -> tuple[bool, ...]:
    """Tells a bad input from another fault with the same symptom, at little cost."""
    return tuple(not is_finite(tensor) for tensor in _float_inputs(job))


def peak(job: Job) -> float:
    """The size of the largest float in the batch. A NaN counts as infinite."""
    arrays = (as_real(tf_private.view(tensor)) for tensor in _float_inputs(job))
    ends = [float(end) for a in arrays for end in (a.max(initial=0), -a.min(initial=0))]
    return math.inf if any(map(math.isnan, ends)) else max(ends, default=0.0)


def _float_inputs(job: Job) -> list[Tensor]:
    return [tensor for tensor in missing.tensors_of(job, {}) if tensor.dtype.is_floating]
