"""Stand-ins for a model's train, test and predict functions that run each batch watched."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfinspect.replay import tf_private
from tfinspect.watch import batch, keras_private, tracing
from tfinspect.watch.eager import EagerJob, EagerSteps
from tfinspect.watch.job import GraphJob, HeldJob, Job
from tfinspect.watch.keras_private import Model
from tfinspect.watch.monitor import Monitor
from tfinspect.watch.requeue import Requeue
from tfinspect.watch.router import BatchRouter


class Steps:
    """Holds each batch, and runs on it exactly the compiled code that Keras would have run."""

    def __init__(self, model: Model, original: Any, monitor: Monitor) -> None:
        self.original, self._model, self._monitor = original, model, monitor
        self._predicts = monitor.call.kind == "predict"
        self._step = original if self._predicts else keras_private.one_step(original)
        self._count = model.steps_per_execution
        self._router = BatchRouter(self._step, monitor)
        self._aside: BatchRouter | None = None
        self._requeue: Requeue | None = None
        self._sample: GraphJob | None = None
        self._eager: EagerSteps | None = None
        compiled = isinstance(self._step, tf.types.experimental.PolymorphicFunction)
        if not compiled or tf.config.functions_run_eagerly():
            monitor.call.mode = "eager"
            self._eager = EagerSteps(monitor.call.kind, model.name, self._variables)
        self._loops_in_graph = not (self._predicts or self._eager) and (
            self._count > 1 or keras_private.compiles_its_iterator(original)
        )

    def _variables(self) -> list[Any]:
        model, optimizer = self._model, getattr(self._model, "optimizer", None)
        return [*model.variables, *model.metrics_variables, *getattr(optimizer, "variables", ())]

    def __call__(self, source: Any) -> Any:
        if self._predicts:
            return self._predict(source)
        if not isinstance(source, tf.data.Iterator | tf.distribute.DistributedIterator):
            return _last([self._loose(data) for data in itertools.islice(source, self._count)])
        if self._loops_in_graph:
            return self._loop_in_graph(source)
        return _last([self._one(data, self._router) for data in _take(source, self._count)])

    def _loose(self, data: Any) -> Any:
        """A batch that the user passed by itself, as to `train_on_batch`."""
        return self._one(data if self._eager else batch.as_tensors(data), self._router, False)

    def _one(self, data: Any, router: BatchRouter, uniform: bool = True) -> Any:
        monitor = self._monitor
        if self._eager is None:
            compiled = router.job(data, uniform)
            return self.original([data]) if compiled is None else monitor.run([compiled])

        def traced() -> Job | None:
            step = tf.function(getattr(self._step, "python_function", self._step), autograph=False)
            return BatchRouter(step, monitor, aside=True).job(batch.as_tensors(data))

        run = functools.partial(self.original, [data])
        with monitor.guard:
            job = EagerJob(self._eager, run, data, batch.keras_parts(data))
        return run() if monitor.guard.failed else monitor.run([job], traced=traced)

    def _loop_in_graph(self, iterator: Any) -> Any:
        """Keras's loop over an iterator is compiled, and only it gives Keras's exact numbers."""
        monitor = self._monitor
        if self._aside is None:
            # Keras's own trace comes first, since it builds the variables.
            loop = keras_private.many_steps(self.original)
            monitor.streams.begin_here = not tf_private.traces_of(loop)
            if tracing.trace(loop, (iterator,), {}) is None:
                monitor.skip(0, self._count)
                return self.original(iterator)
            self._aside = BatchRouter(self._step, monitor, True, iterator.element_spec)
        aside = self._aside
        if not isinstance(iterator, tf.data.Iterator) or self._runs_singly():
            results = [self._one(data, aside) for data in _take(iterator, self._count)]
            # Older Keras writes some variables before it notices that the data has ended.
            return results[-1] if results else self.original(iterator)
        with monitor.guard:
            self._requeue = requeue = self._requeue or Requeue(iterator.element_spec, self._count)
        if monitor.guard.failed:
            return self.original(iterator)
        batches, rows = requeue.take(iterator)
        if not rows:
            raise StopIteration

        def job_at(position: int) -> GraphJob | None:
            return aside.job(requeue.batch(batches, position))

        sample = self._sample = self._sample or job_at(0)
        together = functools.partial(self.original, requeue.iterator(batches, len(rows)))
        if sample is None:
            return together()
        if self._runs_singly():
            return _last([self._one(requeue.batch(batches, i), aside) for i in range(len(rows))])
        jobs = [HeldJob(sample, size, functools.partial(job_at, i)) for i, size in enumerate(rows)]
        return monitor.run(jobs, together)

    def _runs_singly(self) -> bool:
        """Draws and indices cannot be tapped inside Keras's loop, so such steps run one by one.

        Not with seeded kernels, though: their streams live in the function that Keras runs.
        """
        plan = self._sample.route.plan if self._sample else None
        return plan is not None and (plan.needs_taps or self._count == 1) and not plan.seeded

    def _predict(self, batches: list[Any]) -> Any:
        if len(batches) == 1 and not all(map(tf.is_tensor, tf.nest.flatten(batches))):
            return self._loose(batches[0])
        if len(batches) == 1:
            return self._one(batches[0], self._router, uniform=self._monitor.from_dataset)
        if self._eager is not None:
            return _joined([self._one(data, self._router) for data in batches])
        if self._aside is None:
            if tracing.trace(self.original, (batches,), {}) is None:
                self._monitor.skip(0, len(batches))
                return self.original(batches)
            self._aside = BatchRouter(self._step, self._monitor, aside=True)
        jobs = [job for data in batches if (job := self._aside.job(data))]
        if len(jobs) < len(batches):
            return self.original(batches)
        self._sample = jobs[0]
        if self._runs_singly():
            return _joined([self._monitor.run([job]) for job in jobs])
        return self._monitor.run(jobs, functools.partial(self.original, batches))


def _take(iterator: Any, count: int) -> Iterator[Any]:
    for _ in range(count):
        optional = iterator.get_next_as_optional()
        if not optional.has_value():
            return
        yield optional.get_value()


def _last(results: list[Any]) -> Any:
    if not results:
        raise StopIteration  # This is how Keras learns that the data has ended.
    return results[-1]


def _joined(results: list[Any]) -> Any:
    def join(*pieces: Any) -> Any:
        if isinstance(pieces[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(pieces))
        return tf.concat(pieces, 0) if pieces[0].shape.rank else tf.stack(pieces)

    return keras.tree.map_structure(join, *results)
