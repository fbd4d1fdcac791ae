"""Give a recorded step's state to another model: to try the step again, or to train on from it."""

import math
import warnings
from array import array
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from tfinspect.execute import batch, variables
from tfinspect.execute.variables import State, Variables
from tfinspect.experiment import pairing
from tfinspect.experiment.trials import Trials
from tfinspect.monitor import retried
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Position
from tfinspect.options import Options
from tfinspect.private import keras_private
from tfinspect.record import Array, Start, Step
from tfinspect.run import Run

_NAMED_MOST = 5


def retry(step: Step, model: keras.Model, ignore: Collection[str]) -> Run:
    """The step runs on copies of the variables, so the model keeps its own values."""
    _require_model(model, "retry")
    if step.call == "function":
        raise ValueError(
            "retry() takes a step of fit, evaluate or predict, but this one is of a watched "
            "function. Use restore(into=model), and call your mended function on step.batch."
        )
    start = step.source.start(step)
    data = batch.from_arrays(step.batch)
    job = Trials(model, step.call, data).job(data)
    known = Variables(job.variables.values(), lambda: variables.of_model(model))
    state = known.read(known) | _values_for(known, start, step, model)
    for weight in model.trainable_weights:  # The mended model could hold no other value.
        for path in _paths_of([weight], known) if weight.constraint else ():
            state[path] = weight.constraint(state[path])
    recording = Recording(Options.of(ignore=ignore, memory=step.source.memory), quiet=True)
    earlier = step.owner
    losses = array("f", earlier.losses[: step.number])  # They tell divergence from a bad batch.
    with recording.call_on_copies(
        step.call, model.name, validation=earlier.validation, losses=losses
    ) as call:
        position = Position(step.number, step.epoch, 0, 0)
        retried.run(recording, call, job, known, state, start.random_draws, position)
    return recording.run


def restore_into(step: Step, model: keras.Model) -> None:
    _require_model(model, "restore(into=...)")
    start = step.source.start(step)
    if not model.built:
        model(keras.utils.unpack_x_y_sample_weight(batch.from_arrays(step.batch))[0])
    if getattr(model, "optimizer", None) is not None:
        keras_private.build_optimizer(model)
    own = [*model.variables, *keras_private.optimizer_variables(model)]
    known = Variables(variables.described(own).values())
    known.write(_values_for(known, start, step, model))


def _require_model(model: object, what: str) -> None:
    if not keras_private.is_model(model):
        raise TypeError(f"{what} needs a Keras model, but received {model!r}.")


def _values_for(known: Variables, start: Start, step: Step, model: keras.Model) -> State:
    """The recorded values, under the model's own paths and in its dtypes."""
    own = known.read(known)
    recorded = {path: value.shape for path, value in start.variables.items()}
    pairs = pairing.matched(recorded, {path: tuple(value.shape) for path, value in own.items()})
    unmatched = [path for path in own if path not in pairs and not known[path].use.by_metric]
    if (used := _paths_of(model.weights, known)) and pairs.keys().isdisjoint(used):
        raise ValueError(f'This model does not fit: the run has nothing like "{used[0]}".')
    if unmatched:
        names = ", ".join(f'"{path}"' for path in unmatched[:_NAMED_MOST])
        more = f" and {len(unmatched) - _NAMED_MOST} more" if unmatched[_NAMED_MOST:] else ""
        message = f"tfinspect: the run has no match for {names}{more}, which keep their values."
        warnings.warn(message, stacklevel=4)
    return {
        path: _like(own[path], start.variables[theirs])
        for path, theirs in pairs.items()
        if not _is_mended_rate(path, own[path], step)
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
