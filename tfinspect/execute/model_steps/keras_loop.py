"""The steps inside Keras's compiled loop over an iterator. Only that loop gives Keras's numbers."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.batch import Batch
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.job import Execution, Grouped, Job, Single, Turn
from tfinspect.execute.model_steps.requeue import Requeue
from tfinspect.execute.model_steps.tee import Taken, Tee


class KerasLoop:
    """Runs several batches through the loop of one train or test function, and keeps them."""

    def __init__(self, function: Any, of_step: Router, iterator: Any, count: int) -> None:
        self._function, self._router, self._count = function, of_step, count
        self._spec = iterator.element_spec
        self._concrete = concrete = of_step.trace_aside(self._spec)
        arguments = len(concrete.inputs) - len(concrete.captured_inputs)
        inputs = concrete.inputs[:arguments] + concrete.captured_inputs
        executable = of_step.executable(concrete, inputs)
        self._variables = executable.variables_among(inputs)
        is_distributed = not isinstance(iterator, tf.data.Iterator)
        self.runs_singly = is_distributed or executable.runs_singly(count)
        self.seeded = executable.seeded
        self._like: Job | None = None

    def single(self, data: Any) -> Execution:
        return Single(self._job(data))

    def together(self, batches: Sequence[Any]) -> Turn:
        """One execution of Keras's own function, on batches that have been taken already."""
        return Turn(partial(self._requeued, batches), self._on(batches), len(batches))

    def teed(self, tee: Tee, iterator: Any) -> Turn:
        """One execution that takes its batches as it goes."""
        tee.clear()
        plain = partial(self._function, iterator)
        return Turn(partial(self._teed, tee, iterator), plain, self._count)

    def _job(self, data: Any) -> Job:
        return self._router.dataset_job(data, self._concrete)

    def _teed(self, tee: Tee, iterator: Any) -> Execution:
        if tee.has_run and (taken := tee.taken()).rows:  # It ran out of memory, and runs again.
            batches = list(map(taken.batch, range(len(taken.rows))))
            return self._requeued(batches + batch.take(iterator, self._count - len(batches)))
        run, users_errors = partial(tee.run, iterator), (tf.errors.OpError, StopIteration)
        return Grouped(self._variables, run, lambda: self._jobs(tee.taken()), users_errors)

    def _jobs(self, taken: Taken) -> Sequence[Job]:
        if not taken.rows:
            return ()
        like = self._like = self._like or self._job(taken.batch(0))
        executable, known, size, concrete = (
            like.executable,
            like.variables,
            like.size,
            like.concrete,
        )
        return [
            Job(executable, known, rows, size, _Packed(self._job, taken, at), concrete, nan)
            for at, (rows, nan) in enumerate(zip(taken.rows, taken.hold_nan, strict=True))
        ]

    def _requeued(self, batches: Sequence[Any]) -> Execution:
        jobs = list(map(self._job, batches))
        return Grouped(self._variables, self._on(batches), lambda: jobs)

    def _on(self, batches: Sequence[Any]) -> Callable[[], Any]:
        return lambda: self._function(self._requeue.iterator(batches))

    @cached_property
    def _requeue(self) -> Requeue:
        return Requeue(self._spec, self._count)


class _Packed:
    """One batch of an execution, which is unpacked only if something asks for it."""

    def __init__(self, job_for: Callable[[Any], Job], taken: Taken, position: int) -> None:
        self._job_for, self._taken, self._position = job_for, taken, position
        self._batch: Batch | None = None

    def __call__(self) -> Batch:
        self._batch = self._batch or self._job_for(self._taken.batch(self._position)).batch()
        return self._batch
