"""From the arguments of a `tf.function` to the job that runs it."""

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.replay.tf_private import Concrete, Tensor
from tfinspect.watch import batch, tracing
from tfinspect.watch.job import GraphJob, Route
from tfinspect.watch.monitor import Monitor

_ROUTES_MOST = 256


class Router:
    def __init__(self, function: Any, monitor: Monitor, model: str | None) -> None:
        self._function, self._monitor, self._model = function, monitor, model
        self._routes: dict[Hashable, Route] = {}

    def job(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        data: Any,
        parts: dict[str, Any],
        concrete: Concrete = None,
    ) -> GraphJob | None:
        """`None` if the step must run unwatched. An exception is the user's own, from tracing."""
        guard, function = self._monitor.guard, self._function
        if guard.failed:
            return None
        concrete = concrete or tracing.trace(function, args, kwargs)
        if concrete is None:
            self._monitor.skip(batch.row_count(parts))
            return None
        with guard:
            arguments = tf_private.flat_arguments(function, concrete, args, kwargs)
            key = concrete, _signature(arguments)
            if key not in self._routes:
                if len(self._routes) >= _ROUTES_MOST:
                    self._routes.clear()
                kind = self._monitor.call.kind
                self._routes[key] = Route(function, concrete, arguments, parts, kind, self._model)
            return GraphJob(self._routes[key], arguments, data, parts)
        return None


class BatchRouter:
    """For a Keras step. Skipping `tf.function`'s dispatch pays for most of the watching."""

    def __init__(self, function: Any, monitor: Monitor, aside: bool = False, spec: Any = None):
        """With `aside`, the step really runs inside another function, and traces are our own.

        With `spec`, there is one trace for all batches of that spec.
        """
        self._function = tf_private.lasting_twin(function) if aside else function
        self._router = Router(self._function, monitor, monitor.call.model)
        self._monitor, self._aside, self._spec = monitor, aside, spec
        self._known: dict[Hashable, tuple[Route, list[int]]] = {}

    def job(self, data: Any, uniform: bool = True) -> GraphJob | None:
        """`uniform` says that it comes from a dataset, whose batches differ only in shape."""
        tensors = batch.tensors_in(data)
        key = tuple(map(tf_private.shape_of, tensors))
        if uniform and key in self._known and not self._monitor.guard.failed:
            route, order = self._known[key]
            return GraphJob(route, [tensors[i] for i in order], data, batch.keras_parts(data))
        data, concrete = batch.without_optionals(data), None
        if self._aside:
            with self._monitor.guard:
                like = data if self._spec is None else batch.without_optionals(self._spec)
                concrete = tracing.trace_aside(self._function, self._arguments(like), {})
        job = self._router.job(self._arguments(data), {}, data, batch.keras_parts(data), concrete)
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        if job and uniform and len(positions) == len(tensors) and len(self._known) < _ROUTES_MOST:
            order = [positions.get(id(tensor), -1) for tensor in job.arguments]
            if -1 not in order:
                self._known[key] = job.route, order
        return job

    def _arguments(self, data: Any) -> tuple[Any]:
        return ([data] if self._monitor.call.kind == "predict" else data,)


def _signature(tensors: Sequence[Tensor]) -> Hashable:
    """Resources go by identity: a function may be given one variable now and another later."""
    return tuple(
        id(tensor) if tensor.dtype == tf.resource else tf_private.shape_of(tensor)
        for tensor in tensors
    )
