"""Steps that are about to run: a job is one step, and an execution runs one or several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch
from tfinspect.execute.batch import Batch
from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, Variable, Variables
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor


class NotWatchableError(Exception):
    """A step that has to run unwatched. The message says why."""


class Job(NamedTuple):
    """An executable with the batch and the variables that one step gives it."""

    executable: Executable
    variables: Mapping[int, Variable]
    """By position among the inputs."""
    rows: int
    size: int
    """The bytes that holding the batch keeps alive."""
    batch: Callable[[], Batch]
    """A batch that went through Keras's compiled loop is unpacked only if it is needed."""
    concrete: Concrete | None = None
    """Held so that TensorFlow keeps the function for a rerun."""
    may_hold_nan: bool = True
    """False if the batch was tested on its way into the step, and so need not be unpacked."""

    def snapshot(self, paths: Variables, state: State, draws: Mapping[Any, Any]) -> Snapshot:
        """All that it takes to run this step again from `state`, with no handle in it."""
        held = self.batch()
        inputs = tuple(
            paths.path_of(tensor) if position in self.variables else _value(tensor)
            for position, tensor in enumerate(held.inputs)
        )
        drawn = {tap: draws[tap] for tap in self.executable.draws if tap in draws}
        feeds = batch.feeds(held.parts, held.inputs)
        return Snapshot(batch.without_handles(held.data), inputs, feeds, state, drawn)


def _value(tensor: Tensor) -> Tensor | None:
    return None if tensor.dtype == tf.resource else tensor


class Outcome(NamedTuple):
    """What an execution did."""

    jobs: Sequence[Job]
    """Empty if it got no batch."""
    outputs: Sequence[Tensor] | None
    """The flat results of the last job. `None` if it raised or was interrupted."""
    tapped: Tapped
    met: Mapping[int, Tensor] = {}
    """The earlier values of variables that only running it showed, by the `id` of the handle."""


class Execution(Protocol):
    """One trip into TensorFlow. It runs once."""

    @property
    def variables(self) -> Mapping[int, Variable]:
        """The variables that it is known to touch. Executions of one trace give the same dict."""

    def run(self, with_increments: bool) -> Any:
        """Run it, and give its result. `with_increments` taps what it adds to the metrics."""

    def outcome(self, raised: bool) -> Outcome:
        """What is known afterwards, whether it finished, `raised` in an op, or was interrupted."""


class Turn(NamedTuple):
    """Batches that have been taken from the user's data, and so must run, watched or plainly."""

    watched: Callable[[], Execution]
    plain: Callable[[], Any]
    steps: int = 1


class Single:
    """The execution of one compiled step."""

    def __init__(self, job: Job) -> None:
        self.job, self.variables = job, job.variables
        self._given: tuple[Sequence[Tensor] | None, Tapped] = None, {}

    def run(self, with_increments: bool) -> Any:
        job = self.job
        assert isinstance(job.executable, Compiled)
        self._given = outputs, _ = job.executable.run(
            job.concrete, job.batch().inputs, with_increments
        )
        return tf_private.results_packer(job.concrete)(outputs)

    def outcome(self, raised: bool) -> Outcome:
        return Outcome((self.job,), *self._given)


class Grouped:
    """The execution of several steps by a compiled loop of Keras's."""

    def __init__(
        self,
        variables: Mapping[int, Variable],
        loop: Callable[[], Any],
        jobs: Callable[[], Sequence[Job]],
        users_errors: guard.Errors = Exception,
    ) -> None:
        """`jobs` tells afterwards which steps the loop took.

        What the loop raises beyond `users_errors` is a fault of tfinspect's own.
        """
        self.variables, self._loop, self._jobs = variables, loop, jobs
        self._users_errors = users_errors
        self._outputs: Sequence[Tensor] | None = None

    def run(self, with_increments: bool) -> Any:
        with guard.users_errors(self._users_errors):
            result = self._loop()
        self._outputs = batch.tensors_in(result)
        return result

    def outcome(self, raised: bool) -> Outcome:
        return Outcome(self._jobs(), self._outputs, {})


def refuse_tpu(model: keras.Model | None) -> None:
    strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
    if isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy):
        raise RuntimeError(
            "tfinspect cannot watch a TPUStrategy: a TPU's steps cannot be replayed."
        )
