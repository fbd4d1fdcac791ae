"""From the arguments of a `tf.function` to the job that runs it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.batch import Batch
from tfinspect.execute.compiled import Compiled, compiled
from tfinspect.execute.executable import Executable
from tfinspect.execute.job import Job, NotWatchableError
from tfinspect.execute.variables import Variable
from tfinspect.graph import tracing
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import CallKind

_ROUTES_MOST = 256


def trace(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete:
    """The trace that the user's call would run."""
    if (concrete := tracing.trace(function, args, kwargs)) is None:
        raise NotWatchableError(
            "A step that computes the first values of its variables has no state to start from."
        )
    return concrete


class _Route(NamedTuple):
    """What the jobs for batches of one shape have in common."""

    executable: Executable
    variables: Mapping[int, Variable]
    rows: int
    size: int
    concrete: Concrete
    order: list[int]
    """Which of the batch's tensors each argument is."""
    has_strings: bool


class Router:
    """Makes the jobs of one function."""

    def __init__(self, function: Any, kind: CallKind, model: str | None) -> None:
        self.function, self._kind, self._model = function, kind, model
        self._routes: dict[Hashable, _Route] = {}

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
        """For a function of one batch. By default it gets the trace that Keras would run."""
        data = batch.without_optionals(data)
        args = self.keras_arguments(data)
        concrete = concrete or trace(self.function, args, {})
        return self.job(concrete, args, {}, data, batch.keras_parts(data))

    def trace_aside(self, data: Any) -> Concrete:
        """For a batch or its spec, without making it a trace that the user's call asked for."""
        arguments = self.keras_arguments(batch.without_optionals(data))
        return tracing.trace_aside(self.function, arguments, {})

    def keras_arguments(self, data: Any) -> tuple[Any]:
        return ([data] if self._kind == "predict" else data,)

    def dataset_job(self, data: Any, concrete: Concrete | None = None) -> Job:
        """The same for a dataset's batches, which differ only in shape.

        A shape that has come before skips `tf.function`'s dispatch, and that pays for most of
        the watching.
        """
        tensors = batch.tensors_in(data)
        shapes = tuple(map(tf_private.shape_of, tensors))
        if (route := self._routes.get(shapes)) is not None:
            inputs = [tensors[i] for i in route.order] + route.concrete.captured_inputs
            held = Batch(data, batch.keras_parts(data), inputs)
            size = sum(map(batch.size_of, tensors)) if route.has_strings else route.size
            executable, variables = route.executable, route.variables
            return Job(executable, variables, route.rows, size, lambda: held, route.concrete)
        job = self.keras_job(data, concrete)
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        assert job.concrete is not None
        arguments = job.batch().inputs[: -len(job.concrete.captured_inputs) or None]
        order = [positions.get(id(tensor), -1) for tensor in arguments]
        if -1 not in order and len(positions) == len(tensors) and len(self._routes) < _ROUTES_MOST:
            has_strings = any(tensor.dtype == tf.string for tensor in tensors)
            self._routes[shapes] = _Route(*job[:4], job.concrete, order, has_strings)
        return job
