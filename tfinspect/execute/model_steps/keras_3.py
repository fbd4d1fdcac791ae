"""Take the batches of one call of a model's train, test or predict function, and say how each runs.

Each runs on exactly the compiled code that Keras would have run.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from tfinspect.execute import batch, variables
from tfinspect.execute.compiled import router
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.eager.steps import Eager, EagerSteps
from tfinspect.execute.job import Execution, Grouped, Job, NotWatchableError, Single, Turn
from tfinspect.execute.model_steps.keras_loop import KerasLoop
from tfinspect.execute.model_steps.tee import Tee
from tfinspect.private import keras_private, tf_private
from tfinspect.record import CallKind


class KerasSteps:
    """Splits each call of a Keras 3 model's step function into turns, for one Keras call."""

    def __init__(
        self, model: keras.Model, function: Any, kind: CallKind, eager: Callable[[], EagerSteps]
    ) -> None:
        self.function, self._model, self._kind, self._eager = function, model, kind, eager
        self._step = function if kind == "predict" else keras_private.one_step(function)
        self._count = model.steps_per_execution
        self._router = Router(self._step, kind, model.name)
        self._is_compiled = isinstance(self._step, tf.types.experimental.PolymorphicFunction)
        self._loops_in_graph = kind != "predict" and (
            self._count > 1 or keras_private.compiles_its_iterator(function)
        )
        self._loop: KerasLoop | None = None
        self._tee: Tee | None = None

    def turns(self, source: Any, from_dataset: bool) -> Sequence[Turn]:
        """Take the batches from what Keras passed. There are no turns once the data has ended."""
        is_eager = not self._is_compiled or tf.config.functions_run_eagerly()
        try:
            if self._kind == "predict":
                if len(source) > 1 and not is_eager:
                    return self._predictions(source)
                batches = source
            elif not from_dataset:
                batches = list(itertools.islice(source, self._count))
            elif self._loops_in_graph and not is_eager:
                return self._through_loop(source)
            else:
                batches = batch.take(source, self._count)
        except NotWatchableError as error:
            return [Turn(partial(_raise, error), partial(self.function, source), self._count)]
        if is_eager:
            return self._singly(batches, self._eager_execution)
        if from_dataset:
            return self._singly(batches, lambda data: Single(self._router.dataset_job(data)))
        return self._singly(batches, lambda d: Single(self._router.keras_job(batch.as_tensors(d))))

    def result(self, results: Sequence[Any]) -> Any:
        """What the function would have given for all the turns together."""
        if self._kind != "predict" or len(results) == 1:
            return results[-1]
        return keras.tree.map_structure(joined, *results)

    def _singly(self, batches: Sequence[Any], execution: Callable[[Any], Execution]) -> list[Turn]:
        return [Turn(partial(execution, data), partial(self.function, [data])) for data in batches]

    def _eager_execution(self, data: Any) -> Execution:
        def traced() -> Job:
            step = tf.function(getattr(self._step, "python_function", self._step), autograph=False)
            aside, tensors = Router(step, self._kind, self._model.name), batch.as_tensors(data)
            return aside.keras_job(tensors, aside.trace_aside(tensors))

        step = partial(self.function, [data])
        known = partial(variables.of_model, self._model)
        return Eager(self._eager(), step, data, batch.keras_parts(data), known, traced)

    @cached_property
    def _aside(self) -> Router:
        """A copy of the step for single batches, where Keras predicts several at a time."""
        twin = tf_private.kept_with(self._step, partial(tf_private.fresh_twin, self._step))
        return Router(twin, self._kind, self._model.name)

    def _predictions(self, batches: list[Any]) -> list[Turn]:
        router.trace(self.function, (batches,), {})  # Keras's own trace builds the variables.
        jobs = [self._aside.dataset_job(data, self._aside.trace_aside(data)) for data in batches]
        executable = jobs[0].executable
        assert isinstance(executable, Compiled)
        if executable.runs_singly(len(jobs)):
            pairs = zip(jobs, batches, strict=True)
            return [Turn(partial(Single, job), partial(self.function, [d])) for job, d in pairs]
        together = partial(self.function, batches)
        grouped = partial(Grouped, jobs[0].variables, together, lambda: jobs)
        return [Turn(grouped, together, len(jobs))]

    def _through_loop(self, iterator: Any) -> list[Turn]:
        loop = self._loop = self._loop or self._new_loop(iterator)
        if self._tee is not None:
            return [loop.teed(self._tee, iterator)]
        batches = batch.take(iterator, self._count)
        if loop.runs_singly:
            return self._singly(batches, loop.single)
        return [loop.together(batches)] if batches else []

    def _new_loop(self, iterator: Any) -> KerasLoop:
        # Keras's own trace comes first, since it builds the variables.
        many_steps = keras_private.many_steps(self.function)
        of_keras = router.trace(many_steps, (iterator,), {})
        loop = KerasLoop(self.function, self._router, iterator, self._count)
        # The streams of seeded kernels live in Keras's own trace, so no other may run.
        if not (loop.runs_singly or loop.seeded):
            self._tee = Tee(many_steps, of_keras, iterator.element_spec)
        return loop


def _raise(error: Exception) -> Execution:
    raise error


def joined(*pieces: Any) -> Any:
    if isinstance(pieces[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(pieces))
    return tf.concat(pieces, 0) if pieces[0].shape.rank else tf.stack(pieces)
