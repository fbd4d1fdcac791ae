"""The steps of a `tf_keras` model, whose functions take their batch from the iterator themselves.

Keras's own trace runs, since a second one would give its dropout other seeds. The batch leaves it
as a draw.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, router, variables
from tfinspect.execute.eager import Eager, EagerSteps
from tfinspect.execute.job import Execution, Job, NotWatchableError, Outcome, Single
from tfinspect.execute.keras_steps import Turn
from tfinspect.execute.router import Router
from tfinspect.private import keras_private, tf_private
from tfinspect.record import CallKind


class Keras2Steps:
    """For one function of one model, during one Keras call."""

    def __init__(
        self, model: Any, function: Any, kind: CallKind, eager: Callable[[], EagerSteps]
    ) -> None:
        self.function, self._model, self._eager = function, model, eager
        self._router = Router(function, kind, model.name)
        self._is_compiled = isinstance(function, tf.types.experimental.PolymorphicFunction)
        self._count = keras_private.steps_per_execution_of_keras_2(model)
        self._latest: tuple[Any, Job] | None = None

    def turns(self, source: Any, from_dataset: bool) -> Sequence[Turn]:
        plain = partial(self.function, source)
        if self._count > 1 or not isinstance(source, tf.data.Iterator):
            return [Turn(_refuse, plain, self._count)]
        if self._is_compiled and not tf.config.functions_run_eagerly():
            return [Turn(partial(self._compiled, source), plain)]
        with guard.users_errors():
            data = next(source)

        def step() -> Any:
            return self.function(iter([data]))

        known = partial(variables.of_model, self._model)
        return [
            Turn(lambda: Eager(self._eager(), step, data, batch.keras_parts(data), known), step)
        ]

    def result(self, results: Sequence[Any]) -> Any:
        return results[-1]

    def _compiled(self, iterator: Any) -> Execution:
        if self._latest is None or self._latest[0] is not iterator:
            concrete = router.trace(self.function, (iterator,), {})
            self._latest = iterator, self._router.job(concrete, (iterator,), {}, None, {})
        return _FromIterator(self._latest[1], iterator.element_spec)


class _FromIterator(Single):
    """A step whose batch is known once it has run."""

    def __init__(self, job: Job, spec: Any) -> None:
        super().__init__(job)
        self._spec = spec

    def outcome(self, raised: bool) -> Outcome:
        outcome, job = super().outcome(raised), self._job
        top = job.executable.program.top
        fetch = next(op for op in top.ops if op.type == "IteratorGetNext")
        drawn = {tap.ref: tensor for tap, tensor in outcome.tapped.items() if not tap.path}
        if not drawn.keys() >= set(fetch.outputs):
            return outcome
        data = tf_private.from_flat(self._spec, [drawn[ref] for ref in fetch.outputs])
        held = batch.Batch(data, batch.keras_parts(data), job.batch().inputs)
        job = job._replace(rows=batch.row_count(held.parts), batch=lambda: held)
        return outcome._replace(jobs=(job,))


def _refuse() -> Execution:
    raise NotWatchableError(
        "A tf_keras model ran unwatched, because it has a strategy or steps_per_execution above 1."
    )
