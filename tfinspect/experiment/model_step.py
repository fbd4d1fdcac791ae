"""A model's own step for one batch, traced anew so that a bench can run it."""

from collections.abc import Hashable
from typing import Any

import keras
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.job import Job
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Concrete
from tfinspect.record import CallKind

_SHAPES_MOST = 256


class ModelStep:
    """The step of a model's fit, evaluate or predict. Keras's own function gets no new trace."""

    def __init__(self, model: keras.Model, kind: CallKind, like: Any = None) -> None:
        """By default it sees the code as it is now. With a batch in `like`, it may reuse the
        traces of an earlier scan for batches of those ranks, as a fit would reuse its own."""
        self._router = Router(_twin_of_step(model, kind, like), kind, model.name)
        self._traces: dict[Hashable, Concrete] = {}

    def job(self, data: Any) -> Job:
        shapes = tuple(map(tf_private.shape_of, batch.tensors_in(data)))
        if shapes not in self._traces:
            if len(self._traces) >= _SHAPES_MOST:
                self._traces.clear()
            self._traces[shapes] = self._router.trace_aside(data)
        return self._router.dataset_job(data, self._traces[shapes])

    def expect_any_size(self, data: Any) -> None:
        """Trace once for all batch sizes, if the step allows it, so that a last batch is free."""
        try:
            self._router.trace_aside(tf.nest.map_structure(_of_any_size, data))
        except Exception:  # If the size was not at fault, the next trace raises it again.
            guard.logger.info("The step cannot be traced for any batch size.", exc_info=True)


def _twin_of_step(model: keras.Model, kind: CallKind, like: Any) -> Any:
    if kind != "predict" and not keras_private.is_compiled(model):
        raise ValueError(
            f'A step of {kind} needs a compiled model. Call compile() on "{model.name}".'
        )
    function = keras_private.step_on_batch(model, kind)
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        return tf.function(function, autograph=False, reduce_retracing=True)
    twin = tf_private.fresh_twin(function)
    # Until Keras has traced the step, it would see any later edit of the model. So must a scan.
    if like is None or not function.experimental_get_tracing_count():
        return twin
    # A twin that met two ranks would be traced for an unknown one, which Keras cannot take.
    ranks = repr(
        [(path, len(t.shape)) for path, t in tf_private.flatten_with_paths(like) if tf.is_tensor(t)]
    )
    return vars(function).setdefault("_tfinspect_scanning_twins", {}).setdefault(ranks, twin)


def _of_any_size(value: Any) -> Any:
    is_dense = isinstance(value, tf.Tensor) and value.shape.rank
    return tf.TensorSpec([None, *value.shape[1:]], value.dtype) if is_dense else value
