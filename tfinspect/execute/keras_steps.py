"""Take the batches of one call of a model's train, test or predict function, and say how each runs.

Each runs on exactly the compiled code that Keras would have run.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, router, variables
from tfinspect.execute.compiled import Compiled
from tfinspect.execute.eager import Eager, EagerSteps
from tfinspect.execute.job import Execution, Grouped, Job, NotWatchableError, Single
from tfinspect.execute.requeue import Requeue
from tfinspect.execute.router import Router
from tfinspect.graph import tracing
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Concrete
from tfinspect.record import CallKind


class Turn(NamedTuple):
    """Batches that have been taken from the data, and so must run one way or the other."""

    watched: Callable[[], Execution]
    plain: Callable[[], Any]
    steps: int = 1


class KerasSteps:
    """For one function of one model, during one Keras call."""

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

    def turns(self, source: Any, from_dataset: bool) -> Sequence[Turn]:
        """`source` is what Keras passes to the function. No turn means that the data has ended."""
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
                batches = list(take(source, self._count))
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
            return aside.keras_job(tensors, _trace_aside(aside, tensors))

        step = partial(self.function, [data])
        known = partial(variables.of_model, self._model)
        return Eager(self._eager(), step, data, batch.keras_parts(data), known, traced)

    @cached_property
    def _aside(self) -> Router:
        """For predictions that really run several at a time. Its traces are tfinspect's own."""
        return Router(tf_private.lasting_twin(self._step), self._kind, self._model.name)

    def _predictions(self, batches: list[Any]) -> list[Turn]:
        router.trace(self.function, (batches,), {})  # Keras's own trace builds the variables.
        jobs = [self._aside.dataset_job(data, _trace_aside(self._aside, data)) for data in batches]
        if _runs_singly(jobs[0].executable, len(jobs)):
            pairs = zip(jobs, batches, strict=True)
            return [Turn(partial(Single, job), partial(self.function, [d])) for job, d in pairs]
        together = partial(self.function, batches)
        return [Turn(partial(Grouped, jobs, together), together, len(jobs))]

    def _through_loop(self, iterator: Any) -> list[Turn]:
        """Keras's loop over an iterator is compiled, and only it gives Keras's exact numbers."""
        if self._loop is None:
            # Keras's own trace comes first, since it builds the variables.
            router.trace(keras_private.many_steps(self.function), (iterator,), {})
            self._loop = KerasLoop(self._router, iterator, self._count)
        if self._loop.requeue is None:
            job = self._loop.job
            return self._singly(list(take(iterator, self._count)), lambda data: Single(job(data)))
        return self._loop.together(self.function, iterator)


class KerasLoop:
    """The step inside Keras's compiled loop, by the trace that the loop made for its iterator."""

    def __init__(self, of_step: Router, iterator: Any, count: int) -> None:
        self._router = of_step
        self._concrete = concrete = _trace_aside(of_step, iterator.element_spec)
        arguments = len(concrete.inputs) - len(concrete.captured_inputs)
        inputs = concrete.inputs[:arguments] + concrete.captured_inputs
        executable = of_step.executable(concrete, inputs)
        singly = not isinstance(iterator, tf.data.Iterator) or _runs_singly(executable, count)
        self.requeue = None if singly else Requeue(iterator.element_spec, count)
        self._like: Job | None = None

    def job(self, data: Any) -> Job:
        return self._router.dataset_job(data, self._concrete)

    def together(self, function: Any, iterator: Any) -> list[Turn]:
        """The next batches, as one execution of Keras's own `function`."""
        requeue = self.requeue
        assert requeue is not None
        with guard.users_errors(tf.errors.OpError):
            held, rows = requeue.take(iterator)

        def run() -> Any:
            return function(requeue.iterator(held, len(rows)))

        return [Turn(partial(self._grouped, held, rows, run), run, len(rows))] if rows else []

    def _grouped(self, held: Any, rows: list[int], together: Callable[[], Any]) -> Execution:
        def unpack(position: int) -> batch.Batch:
            assert self.requeue is not None
            return self.job(self.requeue.batch(held, position)).batch()

        if self._like is None:
            assert self.requeue is not None
            self._like = self.job(self.requeue.batch(held, 0))
        jobs = [
            self._like._replace(rows=size, batch=cache(partial(unpack, position)))
            for position, size in enumerate(rows)
        ]
        return Grouped(jobs, together)


def _runs_singly(executable: Any, count: int) -> bool:
    """Draws and indices cannot be tapped inside Keras's loop, so such steps run one by one.

    Not with seeded kernels, though: their streams live in the function that Keras runs.
    """
    assert isinstance(executable, Compiled)
    return bool(executable.needed_taps or count == 1) and not executable.seeded


def _trace_aside(aside: Router, data: Any) -> Concrete:
    arguments = aside.keras_arguments(batch.without_optionals(data))
    return tracing.trace_aside(aside.function, arguments, {})


def _raise(error: Exception) -> Execution:
    raise error


def take(iterator: Any, count: int) -> Iterator[Any]:
    with guard.users_errors():
        for _ in range(count):
            optional = iterator.get_next_as_optional()
            if not optional.has_value():
                return
            yield optional.get_value()


def joined(*pieces: Any) -> Any:
    if isinstance(pieces[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(pieces))
    return tf.concat(pieces, 0) if pieces[0].shape.rank else tf.stack(pieces)
