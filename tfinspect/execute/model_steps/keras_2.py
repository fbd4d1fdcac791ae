"""The steps of a `tf_keras` model, whose functions take their batches from an iterator themselves.

The batch is taken first, so that it is known even if the step raises. It then goes into a copy of
Keras's own trace, since a second trace would give a seeded layer other seeds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, variables
from tfinspect.execute.compiled import router
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.eager.steps import Eager, EagerSteps
from tfinspect.execute.executable import Executable
from tfinspect.execute.job import Execution, Grouped, Job, NotWatchableError, Single, Turn
from tfinspect.execute.model_steps.keras_3 import joined
from tfinspect.execute.model_steps.keras_loop import KerasLoop
from tfinspect.execute.model_steps.requeue import Requeue
from tfinspect.graph import tracing
from tfinspect.graph.body import Body, Label, Op, parse
from tfinspect.graph.program import Program
from tfinspect.graph.variants import Tap, Variant
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import CallKind
from tfinspect.replay import kernels

_STRATEGY = "A tf_keras model ran unwatched, because it has a strategy."
_RAN_OUT = "The last steps before the data ran out ran unwatched, as they made no whole execution."


class Keras2Steps:
    """Splits each call of a Keras 2 model's step function into turns, for one Keras call."""

    def __init__(
        self, model: Any, function: Any, kind: CallKind, eager: Callable[[], EagerSteps]
    ) -> None:
        self.function, self._model, self._kind, self._eager = function, model, kind, eager
        self._router = Router(function, kind, model.name)
        self._is_compiled = isinstance(function, tf.types.experimental.PolymorphicFunction)
        self._latest: tuple[Any, Job] | None = None
        self._of_one_step: Router | None = None
        self._loops: dict[int, KerasLoop] = {}
        self._requeue: Requeue | None = None

    def turns(self, source: Any, from_dataset: bool) -> Sequence[Turn]:
        count = keras_private.steps_per_execution_of_keras_2(self._model)
        if not isinstance(source, tf.data.Iterator):
            return [Turn(partial(_refuse, _STRATEGY), partial(self.function, source), count)]
        if not self._is_compiled or tf.config.functions_run_eagerly():
            return self._eager_turns(source)
        try:
            job = self._job_on(source)
        except NotWatchableError as error:
            return [Turn(partial(_refuse, str(error)), partial(self.function, source), count)]
        if _fetch_of(job.executable.program) is None:
            return self._through_loop(source, count)
        if job.executable not in _given_batch:
            _given_batch[job.executable] = _GivenBatch(job)
        with guard.users_errors():
            data = next(source)
        plain = partial(self._plain, source.element_spec, data)
        return [Turn(partial(self._execution, job, source.element_spec, data, plain), plain)]

    def result(self, results: Sequence[Any]) -> Any:
        if self._kind != "predict" or len(results) == 1:
            return results[-1]
        return keras.tree.map_structure(joined, *results)

    def _eager_turns(self, source: Any) -> list[Turn]:
        """Keras refuses to run several steps per execution eagerly."""
        with guard.users_errors():
            data = next(source)

        def step() -> Any:
            return self.function(iter([data]))

        known = partial(variables.of_model, self._model)
        return [
            Turn(lambda: Eager(self._eager(), step, data, batch.keras_parts(data), known), step)
        ]

    def _job_on(self, iterator: Any) -> Job:
        if self._latest is None or self._latest[0] is not iterator:
            concrete = router.trace(self.function, (iterator,), {})
            self._latest = iterator, self._router.job(concrete, (iterator,), {}, None, {})
        return self._latest[1]

    def _execution(self, job: Job, spec: Any, data: Any, plain: Callable[[], Any]) -> Execution:
        executable, tensors = _given_batch[job.executable], tf_private.to_flat(spec, data)
        held = batch.Batch(data, batch.keras_parts(data), job.batch().inputs + tensors)
        rows, size = batch.row_count(held.parts), sum(map(batch.size_of, tensors))
        job = Job(executable, job.variables, rows, size, lambda: held, job.concrete)
        # A seeded kernel that has run holds its place in the stream, which a copy would lose.
        has_run = executable.seeded and not tracing.was_labelled(job.concrete)
        return Grouped(job.variables, plain, lambda: [job]) if has_run else Single(job)

    def _plain(self, spec: Any, data: Any) -> Any:
        """Keras's function itself, on a batch that has been taken already."""
        self._requeue = self._requeue or Requeue(spec, 1)
        return self.function(self._requeue.iterator([data]))

    def _through_loop(self, iterator: Any, count: int) -> list[Turn]:
        """The turns under `steps_per_execution`, with a function for one step made for replays."""
        if self._of_one_step is None:
            step = keras_private.step_on_batch(self._model, self._kind)
            self._of_one_step = Router(step, self._kind, self._model.name)
        if count not in self._loops:
            self._loops[count] = KerasLoop(self.function, self._of_one_step, iterator, count)
        loop = self._loops[count]
        batches = batch.take(iterator, count)
        if not batches:
            return []
        together = loop.together(batches)
        if len(batches) < count:  # Keras's loop then raises, after the steps that it could run.
            return [together._replace(watched=partial(_refuse, _RAN_OUT))]
        if not loop.runs_singly:
            return [together]
        step, arguments = self._of_one_step.function, self._of_one_step.keras_arguments
        return [Turn(partial(loop.single, d), partial(step, *arguments(d))) for d in batches]


class _GivenBatch(Compiled):
    """A trace with further inputs in the place of what it takes from its iterator."""

    def __init__(self, job: Job) -> None:
        real, name = job.executable.program, tf_private.function_name(job.concrete)
        fetch = _fetch_of(real)
        assert fetch is not None
        self._fetch = fetch
        self._variant = Variant(real, name, feeds=[Tap((), ref) for ref in fetch.outputs])
        labels = {name: _labels(name, body) for name, body in real.bodies.items()}
        top = parse(tf_private.function_def(self._variant.name), _labels(name, real.top))
        program = Program(top, labels, real.kind, real.model)
        super().__init__(job.concrete, program, job.batch().inputs, self._variant.name)

    def _completion(self) -> Callable[[list[Tensor]], list[Tensor]]:
        fetch = self._fetch
        return lambda inputs: [*inputs, *kernels.run(fetch, inputs[:1])]


_given_batch: WeakKeyDictionary[Executable, _GivenBatch] = WeakKeyDictionary()


def _fetch_of(program: Program) -> Op | None:
    """The op that takes the batch, if the function runs one step and no loop of them."""
    if any("IteratorGetNext" in p.op.type for p in program.places if not p.direct):
        return None
    return next((op for op in program.top.ops if op.type == "IteratorGetNext"), None)


def _labels(function: str, body: Body) -> list[Label]:
    by_name = {op.name: op.label for op in body.ops}
    return [by_name[node.name] for node in tf_private.function_def(function).node_def]


def _refuse(reason: str) -> Execution:
    raise NotWatchableError(reason)
