"""Run one step on copies of the variables, and record it as a call of its own."""

from collections.abc import Sequence

import tensorflow as tf

from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.executable import Rerun, Tapped
from tfinspect.execute.job import Job
from tfinspect.execute.variables import State, Variables, non_finite, worsened
from tfinspect.monitor import locate, symptoms
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Moment, Position, Ran, Report, Sign, Window
from tfinspect.record import Array, Call, Symptom


def run(
    recording: Recording,
    call: Call,
    job: Job,
    known: Variables,
    state: State,
    random_draws: Sequence[Array],
    position: Position,
) -> None:
    """`random_draws` take the place of the step's own, if they fit them."""
    group = range(position.number, position.number + 1)
    try:
        after, outputs, tapped = _rerun(job, known, state, random_draws)
        ran = Ran(job, position, {}, False, group, outputs, tapped)
        reading = symptoms.read([ran], symptoms.Reading())
        sign, losses = reading.sign, {} if reading.loss is None else {position.number: reading.loss}
    except tf.errors.InvalidArgumentError:
        after, ran = state, Ran(job, position, {}, False, group, None, {})
        sign, losses = Sign(Symptom(raised=True), "raised"), {}
    paths = [path for path, variable in known.items() if not variable.use.by_metric]
    spoilt = worsened(*(non_finite({p: each[p] for p in paths}) for each in (state, after)))
    window = Window(known, state, [ran], {position.number: sign} if sign else {}, spoilt)
    moment = Moment(job, position, window.snapshot(ran, state), finite=not (sign or spoilt))
    recording.note(call, Report(1, [job.executable], losses, moments=[moment]), known)
    judgements = [recording.enter(call, fault, known, None) for fault in locate.faults(window)]
    if ran.outputs is None and not any(judgement.is_error for judgement in judgements):
        _rerun(job, known, state, random_draws)  # It is no fault of the numbers, so let it raise.


def _rerun(job: Job, known: Variables, state: State, random_draws: Sequence[Array]) -> Rerun:
    executable = job.executable
    assert isinstance(executable, Compiled)
    afresh = executable.rerun(job.snapshot(known, state, {}), executable.needed_taps)
    own = {tap: afresh.tapped[tap] for tap in executable.random_draws if tap in afresh.tapped}
    if not own or [t.shape for t in own.values()] != [array.shape for array in random_draws]:
        return afresh
    recorded: Tapped = {
        tap: tf.constant(array.astype(tensor.dtype.as_numpy_dtype))
        for (tap, tensor), array in zip(own.items(), random_draws, strict=True)
    }
    snapshot = job.snapshot(known, state, afresh.tapped | recorded)
    return executable.rerun(snapshot, executable.needed_taps)
