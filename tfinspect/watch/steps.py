"""Stand-ins for a model's train, test and predict functions that run each batch watched."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.replay.tf_private import Concrete
from tfinspect.watch import batch, keras_private, tracing
from tfinspect.watch.eager import EagerJob, EagerSteps
from tfinspect.watch.job import GraphJob, Route, signature
from tfinspect.watch.keras_private import Model
from tfinspect.watch.monitor import Monitor
from tfinspect.watch.requeue import Requeue

_ROUTES_MOST = 256


class Steps:
    """Holds each batch, and runs on it exactly the compiled code that Keras would have run."""

    def __init__(self, model: Model, original: Any, monitor: Monitor) -> None:
        self.original, self._model, self._monitor = original, model, monitor
        self._predicts = monitor.call.kind == "predict"
        self._step = original if self._predicts else keras_private.one_step(original)
        self._count = model.steps_per_execution
        self._routes: dict[Hashable, tuple[Route, list[int]]] = {}
        self._twin: Any = None
        self._requeue: Requeue | None = None
        self._eager: EagerSteps | None = None
        compiled = isinstance(self._step, tf.types.experimental.PolymorphicFunction)
        if not compiled or tf.config.functions_run_eagerly():
            monitor.call.mode = "eager"
            self._eager = EagerSteps(monitor.call.kind, model.name, self._variables)
        self._in_graph = not self._predicts and (
            self._count > 1 or keras_private.compiles_its_iterator(original)
        )

    def _variables(self) -> list[Any]:
        model, optimizer = self._model, getattr(self._model, "optimizer", None)
        return [
            *model.variables,
            *model.metrics_variables,
            *(optimizer.variables if optimizer else ()),
        ]

    def __call__(self, source: Any) -> Any:
        if self._predicts:
            return self._predict(source)
        if not isinstance(source, tf.data.Iterator | tf.distribute.DistributedIterator):
            batches = itertools.islice(source, self._count)
            return [self._one(self._converted(data), cached=False) for data in batches][-1]
        if self._in_graph and self._eager is None:
            return self._from_graph_iterator(source)
        results = [self._one(data) for data in _take(source, self._count)]
        if not results:
            raise StopIteration
        return results[-1]

    def _converted(self, data: Any) -> Any:
        return data if self._eager else batch.as_tensors(data)

    def _arguments(self, data: Any) -> tuple[Any]:
        return ([data] if self._predicts else data,)

    def _one(self, data: Any, cached: bool = True) -> Any:
        monitor = self._monitor
        if self._eager is not None:
            return self._one_eagerly(data, self._eager)
        job = self._job(self._step, data, cached)
        return self.original([data]) if job is None else monitor.run([job])

    def _one_eagerly(self, data: Any, steps: EagerSteps) -> Any:
        def traced() -> GraphJob:
            step = getattr(self._step, "python_function", self._step)
            job = self._job(tf.function(step, autograph=False), batch.as_tensors(data), False, True)
            assert job is not None
            return job

        job = None
        with self._monitor.guard:
            job = EagerJob(steps, lambda: self.original([data]), data, batch.keras_parts(data))
        if job is None or self._monitor.guard.failed:
            return self.original([data])
        return self._monitor.run([job], traced=traced)

    def _job(
        self, function: Any, data: Any, cached: bool, aside: bool = False, spec: Any = None
    ) -> GraphJob | None:
        """`None` if watching has failed. With `spec`, the trace is the one for any such batch."""
        guard = self._monitor.guard
        if guard.failed:
            return None
        flat = tf.nest.flatten(data, expand_composites=True)
        tensors = [t for t in flat if isinstance(t, tf.Tensor)]
        key = (aside, signature(tensors))
        if cached and key in self._routes:
            route, order = self._routes[key]
            return GraphJob(route, [tensors[i] for i in order], data, batch.keras_parts(data))
        data = _without_optionals(data)
        args = self._arguments(data)
        traced_with = args if spec is None else self._arguments(_without_optionals(spec))
        concrete: Concrete = None if aside else tracing.trace(function, traced_with, {})
        with guard:
            concrete = concrete or tracing.trace_aside(function, traced_with, {})
            arguments, parts = (
                tf_private.flat_arguments(function, concrete, args, {}),
                batch.keras_parts(data),
            )
            call = self._monitor.call
            route = self._route(concrete, arguments) or Route(
                function, concrete, arguments, parts, call.kind, call.model
            )
            positions = {id(tensor): i for i, tensor in enumerate(tensors)}
            if len(self._routes) >= _ROUTES_MOST:
                self._routes.clear()
            self._routes[concrete, signature(arguments)] = route, []
            distinct = len(positions) == len(tensors)
            if cached and distinct and all(id(tensor) in positions for tensor in arguments):
                self._routes[key] = route, [positions[id(tensor)] for tensor in arguments]
            return GraphJob(route, arguments, data, parts)
        return None

    def _route(self, concrete: Concrete, arguments: list[Any]) -> Route | None:
        return self._routes.get((concrete, signature(arguments)), (None,))[0]

    def _aside(self, batches: Iterable[Any], spec: Any = None) -> list[GraphJob] | None:
        """Jobs for steps that really run inside another function."""
        self._twin = self._twin or tf_private.fresh_twin(self._step)
        jobs = [self._job(self._twin, data, True, True, spec) for data in batches]
        return None if None in jobs else [job for job in jobs if job]

    def _from_graph_iterator(self, iterator: Any) -> Any:
        """Keras's loop over an iterator is compiled, and only it gives Keras's exact numbers."""
        many, spec = keras_private.many_steps(self.original), iterator.element_spec
        if self._requeue is None:
            tracing.trace(many, (iterator,), {})  # The first trace builds the model's variables.
        batches = list(_take(iterator, self._count))
        if not batches:
            raise StopIteration
        jobs = self._aside(batches, spec)
        if not isinstance(iterator, tf.data.Iterator):
            self._requeue = Requeue(None)
            return [self._monitor.run([j]) for j in jobs][-1] if jobs else self.original(batches)
        requeue = self._requeue = self._requeue or Requeue(spec)
        if jobs and _run_singly(jobs[0], self._count):
            return [self._monitor.run([job]) for job in jobs][-1]

        def together() -> Any:
            return self.original(requeue.iterator(batches, len(batches) == self._count))

        return self._monitor.run(jobs, together) if jobs else together()

    def _predict(self, batches: list[Any]) -> Any:
        if len(batches) == 1:
            arrays = not all(map(tf.is_tensor, tf.nest.flatten(batches[0])))
            return self._one(self._converted(batches[0]) if arrays else batches[0], not arrays)
        if self._eager is not None:
            return _joined([self._one(data) for data in batches])
        if self._twin is None:
            tracing.trace(self.original, (batches,), {})
        jobs = self._aside(batches)
        if jobs and _run_singly(jobs[0], self._count):
            return _joined([self._monitor.run([job]) for job in jobs])
        together: Callable[[], Any] = lambda: self.original(batches)  # noqa: E731
        return self._monitor.run(jobs, together) if jobs else together()


def _run_singly(job: GraphJob, count: int) -> bool:
    """Draws and indices cannot be tapped inside Keras's loop, so such steps run one by one.

    Not with seeded kernels, though: their streams live in the function that Keras runs.
    """
    plan = job.route.plan
    return (plan.needs_taps or count == 1) and not plan.seeded


def _take(iterator: Any, count: int) -> Iterator[Any]:
    for _ in range(count):
        optional = iterator.get_next_as_optional()
        if not optional.has_value():
            return
        yield optional.get_value()


def _without_optionals(data: Any) -> Any:
    """A dataset gives a missing input as an empty optional, which Keras turns back into `None`."""
    optional = tf.experimental.Optional | tf.OptionalSpec
    if not any(isinstance(leaf, optional) for leaf in tf.nest.flatten(data)):
        return data
    return keras.tree.map_structure(lambda leaf: None if isinstance(leaf, optional) else leaf, data)


def _joined(results: list[Any]) -> Any:
    def join(*pieces: Any) -> Any:
        if isinstance(pieces[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(pieces))
        return tf.concat(pieces, 0) if pieces[0].shape.rank else tf.stack(pieces)

    return keras.tree.map_structure(join, *results)
