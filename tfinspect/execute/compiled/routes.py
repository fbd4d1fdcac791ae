"""Remember which trace a kind of batch went to.

The next batch of that kind skips `tf.function`'s dispatch, and that pays for most of the watching.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.batch import Batch
from tfinspect.execute.executable import Executable
from tfinspect.execute.job import Job
from tfinspect.execute.variables import Variable
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Concrete, Tensor

_ROUTES_MOST = 256


class _Route(NamedTuple):
    """What the jobs for batches of one kind have in common."""

    executable: Executable
    variables: Mapping[int, Variable]
    rows: int
    size: int
    concrete: Concrete
    order: list[int]
    """Which of the batch's tensors each argument is."""
    has_strings: bool


class Routes:
    """Remembers which trace of one `tf.function` each kind of batch went to."""

    def __init__(self) -> None:
        self._routes: dict[Hashable, _Route] = {}

    def job(
        self,
        kind: Hashable,
        tensors: Sequence[Tensor],
        data: Any,
        parts: dict[str, Any],
        dispatch: Callable[[], Job],
    ) -> Job:
        """The job for a batch, whose flat `tensors` are given. `dispatch` serves a new kind."""
        if (route := self._routes.get(kind)) is None:
            job = dispatch()
            self._remember(kind, tensors, job)
            return job
        inputs = [tensors[i] for i in route.order] + route.concrete.captured_inputs
        held = Batch(data, parts, inputs)
        size = sum(map(batch.size_of, tensors)) if route.has_strings else route.size
        executable, variables = route.executable, route.variables
        return Job(executable, variables, route.rows, size, lambda: held, route.concrete)

    def _remember(self, kind: Hashable, tensors: Sequence[Tensor], job: Job) -> None:
        assert job.concrete is not None
        positions = {id(tensor): i for i, tensor in enumerate(tensors)}
        arguments = job.batch().inputs[: -len(job.concrete.captured_inputs) or None]
        order = [positions.get(id(tensor), -1) for tensor in arguments]
        if -1 not in order and len(positions) == len(tensors) and len(self._routes) < _ROUTES_MOST:
            has_strings = any(tensor.dtype == tf.string for tensor in tensors)
            self._routes[kind] = _Route(*job[:4], job.concrete, order, has_strings)


def kind_of(arguments: Any) -> Hashable | None:
    """A key that is equal for arguments of one trace. `None` if only TensorFlow can tell."""
    own: Any = type(arguments)
    if isinstance(arguments, tf.Tensor):
        is_data = arguments.dtype not in (tf.resource, tf.variant)
        return (arguments.dtype, tf_private.shape_of(arguments)) if is_data else None
    if own in (tuple, list, dict):
        kinds = tuple(map(kind_of, arguments.items() if own is dict else arguments))
        return None if None in kinds else (own, kinds)
    if arguments is None or own in (bool, int, str):
        return own, arguments
    classes = keras_private.classes()
    is_keras = isinstance(arguments, (*classes.layer, *classes.optimizer, *classes.loss))
    return weakref.ref(arguments) if is_keras and own.__eq__ is object.__eq__ else None
