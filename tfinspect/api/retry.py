"""Give a recorded step's state to another model: to try the step again, or to train on from it."""

import math
import warnings
from array import array
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tfinspect import history
from tfinspect.execute import batch, variables
from tfinspect.execute.job import Job
from tfinspect.execute.variables import State, Variables
from tfinspect.experiment import pairing
from tfinspect.experiment.bench import Bench, Result
from tfinspect.experiment.changes import WithoutTotals
from tfinspect.experiment.draws import on_the_same_draws
from tfinspect.experiment.model_step import ModelStep
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Fault, Moment, Position, Report
from tfinspect.options import Options
from tfinspect.private import keras_private
from tfinspect.record import Array, Start, Step
from tfinspect.run import Run

_NAMED_MOST = 5


def retry(step: Step, model: keras.Model, ignore: Collection[str]) -> Run:
    """Run a recorded step through another model, on a bench, and record that as a new run."""
    _require_model(model, "retry")
    if step.call == "function":
        raise ValueError(
            "retry() takes a step of fit, evaluate or predict, but this one is of a watched "
            "function. Use restore(into=model), and call your mended function on step.batch."
        )
    start = step.source.start(step)
    job = ModelStep(model, step.call).job(batch.from_arrays(step.batch))
    known = Variables(job.variables.values(), lambda: variables.of_model(model))
    state = known.read(known) | values_for(known, start, step, model)
    for weight in model.trainable_weights:  # The mended model could hold no other value.
        for path in _paths_of([weight], known) if weight.constraint else ():
            state[path] = weight.constraint(state[path])
    bench = Bench(job.executable, job.snapshot(known, state, {}))
    result = on_the_same_draws(bench, start.random_draws, WithoutTotals(job.executable))
    run = recorded(result, job, known, step, model.name, ignore)
    history.come_forward(run)
    return run


def recorded(
    result: Result,
    job: Job,
    known: Variables,
    step: Step,
    name: str,
    ignore: Collection[str],
) -> Run:
    """A run of one call, whose one step has the number of the step that was retried."""
    outcome, loss, earlier = result.outcome, job.executable.outline.loss, step.owner
    symptom, draws = outcome.symptom, job.executable.draws
    drawn = {tap: outcome.tapped[tap] for tap in draws if tap in outcome.tapped}
    moment = Moment(
        job,
        Position(step.number, step.epoch, 0, 0),
        replace(result.setup.snapshot, draws=drawn),
        finite=symptom is None or symptom.is_only_in_batch,
    )
    losses = {} if loss is None or outcome.error else {step.number: float(outcome.outputs[loss])}
    options = Options.of(ignore=ignore, memory=step.source.memory)
    recording = Recording(options, quiet=True, listed=False)
    fields = {"validation": earlier.validation, "losses": array("f", earlier.losses[: step.number])}
    with recording.call_on_copies(step.call, name, is_retry=True, **fields) as call:
        recording.note(call, Report(1, [job.executable], losses, moments=[moment]), known)
        judgement = symptom and recording.enter(call, Fault(moment, symptom, None), known, None)
    if outcome.error is not None and not (judgement and judgement.is_error):
        raise outcome.error  # It is no fault of the numbers, such as shapes that do not fit.
    recording.run.replay(recording.run.steps)  # A finite step may still deserve a warning.
    return recording.run


def restore_into(step: Step, model: keras.Model) -> None:
    """Write the weights and optimizer state from before a recorded step into another model."""
    _require_model(model, "restore(into=...)")
    start = step.source.start(step)
    if not model.built:
        _build(model, step)
    if getattr(model, "optimizer", None) is not None:
        keras_private.build_optimizer(model)
    own = [*model.variables, *keras_private.optimizer_variables(model)]
    known = Variables(variables.described(own).values())
    known.write(values_for(known, start, step, model))


def _build(model: keras.Model, step: Step) -> None:
    """Give a new model its variables, without running a step on them."""
    data = batch.from_arrays(step.batch)
    try:
        model(keras.utils.unpack_x_y_sample_weight(data)[0])
    except NotImplementedError:  # It has a train_step and no call(), as a GAN has.
        if step.call != "function" and keras_private.is_compiled(model):
            ModelStep(model, step.call).job(data)


def _require_model(model: object, what: str) -> None:
    if not keras_private.is_model(model):
        raise TypeError(f"{what} needs a Keras model, but received {model!r}.")


def values_for(known: Variables, start: Start, step: Step, model: keras.Model) -> State:
    """The recorded values, under the model's own paths and in its dtypes."""
    own = known.read(path for path in known if not known[path].use.by_metric)
    weights = _paths_of(model.weights, known)
    owners = [*keras_private.layers_of(model), getattr(model, "optimizer", None)]
    pairs = pairing.pair_variables(
        {path: value.shape for path, value in start.variables.items()},
        {path: tuple(value.shape) for path, value in own.items()},
        {type(owner).__name__ for owner in owners},
        set(weights),
    )
    if weights and pairs.keys().isdisjoint(weights):
        raise ValueError(f'This model does not fit: the run has nothing like "{weights[0]}".')
    if unmatched := [path for path in own if path not in pairs]:
        names = ", ".join(f'"{path}"' for path in unmatched[:_NAMED_MOST])
        more = f" and {len(unmatched) - _NAMED_MOST} more" if unmatched[_NAMED_MOST:] else ""
        message = f"tfinspect: the run has no match for {names}{more}, which keep their values."
        warnings.warn(message, stacklevel=4)
    return {
        path: _like(own[path], start.variables[theirs])
        for path, theirs in pairs.items()
        if path in weights or not _is_mended_rate(path, own[path], step)
    }


def _paths_of(weights: list[Any], known: Variables) -> list[str]:
    handles = (variable.handle for variable in variables.described(weights).values())
    return list(filter(None, map(known.path_of, handles)))


def _like(own: Any, value: Array) -> Any:
    return tf.constant(value.astype(own.dtype.as_numpy_dtype))


def _is_mended_rate(path: str, own: Any, step: Step) -> bool:
    """A learning rate other than the one that the call began with is part of the fix."""
    first = step.owner.learning_rate
    is_rate = path.rpartition("/")[2].startswith("learning_rate") and first is not None
    return is_rate and not math.isclose(float(own), first or 0.0, rel_tol=1e-6)
