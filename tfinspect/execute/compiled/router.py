"""From the arguments of a `tf.function` to the job that runs it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tfinspect.execute import batch
from tfinspect.execute.batch import Batch
from tfinspect.execute.compiled.routes import Routes
from tfinspect.execute.compiled.step import Compiled, compiled
from tfinspect.execute.job import Job, NotWatchableError
from tfinspect.graph import tracing
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import CallKind


def trace(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete:
    """The trace that the user's call would run."""
    if (concrete := tracing.trace(function, args, kwargs)) is None:
        raise NotWatchableError(
            "A step that computes the first values of its variables has no state to start from."
        )
    return concrete


class Router:
    """Finds the trace that a batch would run in one `tf.function`, and makes a job of the two."""

    def __init__(self, function: Any, kind: CallKind, model: str | None) -> None:
        self.function, self._kind, self._model = function, kind, model
        self._routes = Routes()

    def job(
        self,
        concrete: Concrete,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        data: Any,
        parts: dict[str, Any],
    ) -> Job:
        inputs = tf_private.flat_arguments(self.function, concrete, args, kwargs)
        size = sum(map(batch.size_of, inputs))
        held = Batch(data, parts, inputs + concrete.captured_inputs)
        executable = self.executable(concrete, held.inputs)
        variables = executable.variables_among(held.inputs)
        return Job(executable, variables, batch.row_count(parts), size, lambda: held, concrete)

    def executable(self, concrete: Concrete, inputs: Sequence[Tensor]) -> Compiled:
        return compiled(self.function, concrete, inputs, self._kind, self._model)

    def keras_job(self, data: Any, concrete: Concrete | None = None) -> Job:
        """The job of a Keras step on one batch. By default it has the trace that Keras runs."""
        data = batch.without_optionals(data)
        args = self.keras_arguments(data)
        concrete = concrete or trace(self.function, args, {})
        return self.job(concrete, args, {}, data, batch.keras_parts(data))

    def trace_aside(self, data: Any) -> Concrete:
        """Trace the step for a batch or its spec, and leave the user's random state alone."""
        arguments = self.keras_arguments(batch.without_optionals(data))
        return tracing.trace_aside(self.function, arguments, {})

    def keras_arguments(self, data: Any) -> tuple[Any]:
        return ([data] if self._kind == "predict" else data,)

    def dataset_job(self, data: Any, concrete: Concrete | None = None) -> Job:
        """As `keras_job`, but quicker, since a dataset's batches differ only in shape."""
        tensors, dispatch = batch.tensors_in(data), partial(self.keras_job, data, concrete)
        shapes = tuple(map(tf_private.shape_of, tensors))
        return self._routes.job(shapes, tensors, data, batch.keras_parts(data), dispatch)
