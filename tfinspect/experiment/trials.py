"""Run a model's own step on any batch, always from the same state and never on its variables."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch
from tfinspect.execute.compiled.router import Router
from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.executable import Tapped, tables_of
from tfinspect.execute.job import Job
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State, Variables, non_finite, worsened
from tfinspect.graph import tracing
from tfinspect.graph.variants import Tap, Variant
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import CallKind, as_real
from tfinspect.record.ops import facts_of
from tfinspect.replay import kernels, step

_SHAPES_MOST = 256
_PROBES_MOST = 256


class Trial(NamedTuple):
    """What the step gave for one batch."""

    job: Job
    outputs: Sequence[Tensor]
    tapped: Tapped
    ruined: dict[str, bool]
    """The variables that it left non-finite, each with whether it holds a NaN."""
    error: tf.errors.InvalidArgumentError | None = None


class Trials:
    """A rerun makes new variables each time. This keeps one set of copies, and so is faster."""

    def __init__(self, model: keras.Model, kind: CallKind, like: Any) -> None:
        """All batches must be `like` this one in their nesting and their ranks."""
        self.variables = Variables()
        self._state: State = {}
        self._router = Router(_own_step(model, kind, like), kind, model.name)
        self._traces: dict[Hashable, Concrete] = {}
        self._benches: dict[Any, _Bench] = {}

    def job(self, data: Any) -> Job:
        shapes = tuple(map(tf_private.shape_of, batch.tensors_in(data)))
        if shapes not in self._traces:
            if len(self._traces) >= _SHAPES_MOST:
                self._traces.clear()
            self._traces[shapes] = self._trace(data)
        return self._router.dataset_job(data, self._traces[shapes])

    def expect_any_size(self, data: Any) -> None:
        """Trace once for all batch sizes, if the step allows it, so that a last batch is free."""
        specs = tf.nest.map_structure(_of_any_size, batch.without_optionals(data))
        try:
            self._trace(specs)
        except Exception:  # If the size was not at fault, the next trace raises it again.
            guard.logger.info("The step cannot be traced for any batch size.", exc_info=True)

    def _trace(self, data: Any) -> Concrete:
        arguments = self._router.keras_arguments(batch.without_optionals(data))
        return tracing.trace_aside(self._router.function, arguments, {})

    def run(self, data: Any) -> Trial:
        job = self.job(data)
        return self._bench(job).run(job)

    def probe(self, job: Job) -> Hashable:
        """Which ops give what kind of non-finite value. It tells faults apart without a replay."""
        return self._bench(job).probe(job)

    def snapshot(self, trial: Trial) -> Snapshot:
        return trial.job.snapshot(self.variables, self._state, trial.tapped)

    def _bench(self, job: Job) -> "_Bench":
        if job.executable not in self._benches:
            new = self.variables.add(job.variables.values())
            self._state = self._state | self.variables.read(new)
            self._benches[job.executable] = _Bench(job, self.variables, self._state)
        return self._benches[job.executable]


def _own_step(model: keras.Model, kind: CallKind, like: Any) -> Any:
    """A twin of the function that Keras runs for a batch, so that Keras's own gets no new trace."""
    if kind != "predict" and not keras_private.is_compiled(model):
        raise ValueError(
            f'A step of {kind} needs a compiled model. Call compile() on "{model.name}".'
        )
    function = keras_private.step_on_batch(model, kind)
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        return tf.function(function, autograph=False, reduce_retracing=True)
    # Until Keras has traced the step, it would see any later edit of the model. So must a scan.
    twin = tf_private.fresh_twin(function)
    if not function.experimental_get_tracing_count():
        return twin
    # A twin that met two ranks would be traced for an unknown one, which Keras cannot take.
    ranks = repr(
        [(path, len(t.shape)) for path, t in tf_private.flatten_with_paths(like) if tf.is_tensor(t)]
    )
    return vars(function).setdefault("_tfinspect_scanning_twins", {}).setdefault(ranks, twin)


def _of_any_size(value: Any) -> Any:
    is_dense = isinstance(value, tf.Tensor) and value.shape.rank
    return tf.TensorSpec([None, *value.shape[1:]], value.dtype) if is_dense else value


class _Bench:
    """One trace without its side effects, and copies of all the resources that it takes."""

    def __init__(self, job: Job, variables: Variables, state: State) -> None:
        executable, inputs = job.executable, job.batch().inputs
        assert isinstance(executable, Compiled)
        self._executable, self._name = executable, tf_private.function_name(job.concrete)
        self._variant = Variant(executable.program, self._name, executable.needed_taps, muted=True)
        tables = tables_of(executable.program, inputs)
        self._copies: dict[int, Tensor] = {}
        self._written: dict[str, _Copy] = {}
        for position, tensor in enumerate(inputs):
            if position in job.variables:
                path, use = str(variables.path_of(tensor)), job.variables[position].use
                value = step.cleared(state[path]) if use.role == "metric" else state[path]
                self._copies[position] = handle = kernels.new_variable(value)
                if use.written:
                    self._written[path] = _Copy(handle, value, use.role != "metric")
            elif position in tables:
                self._copies[position] = tables[position].copy()
            elif tensor.dtype == tf.resource:
                self._copies[position] = kernels.new_variable(tf.constant(False))
        self._bad_before = non_finite({path: copy.start for path, copy in self._written.items()})
        self._check = _compiled(self._sum_up)
        self._reset = _compiled(self._start_over)

    def run(self, job: Job) -> Trial:
        try:
            outputs, tapped = self._run(self._variant, job)
            return Trial(job, outputs, tapped, self._ruined())
        except tf.errors.InvalidArgumentError as error:
            return Trial(job, (), {}, {}, error)
        finally:
            self._reset()

    def probe(self, job: Job) -> Hashable:
        try:
            tapped = self._run(self._probing, job)[1]
        except tf.errors.OpError:
            guard.logger.info("The step could not give out its values.", exc_info=True)
            return object()  # Like no other, so that the batch is replayed.
        finally:
            self._reset()
        kinds = {tap: _kinds(tensor) for tap, tensor in tapped.items()}
        return self._name, frozenset((tap, kind) for tap, kind in kinds.items() if kind)

    @cached_property
    def _probing(self) -> Variant:
        places = [
            place
            for place in self._executable.program.places
            if place.can_be_tapped and place.label.phase != "update" and place.op.outputs
            if tf.as_dtype(place.op.dtypes[0]).is_floating
            if facts_of(place.op.type).causes or facts_of(place.op.type).flow in ("mix", "select")
        ]
        # The user's own lines come first, then the forward pass.
        places.sort(key=lambda place: (place.label.site is None, place.label.phase == "backward"))
        taps = [Tap(place.path, place.op.outputs[0]) for place in places[:_PROBES_MOST]]
        return Variant(self._executable.program, self._name, taps, muted=True)

    def _run(self, variant: Variant, job: Job) -> tuple[Sequence[Tensor], Tapped]:
        inputs = list(job.batch().inputs)
        for position, copy in self._copies.items():
            inputs[position] = copy
        count = len(self._executable.outline.results)
        flat = tf_private.run_function(variant.name, count + len(variant.taps), inputs)
        return flat[:count], dict(zip(variant.taps, flat[count:], strict=True))

    def _ruined(self) -> dict[str, bool]:
        """A sum is finite only if its terms are, so the values are read only if it is not."""
        is_finite = np.isfinite(tf_private.view(self._check()[0]))
        paths = self._bad_before if is_finite else self._written
        after = {path: self._written[path].read() for path in paths if self._written[path].matters}
        return worsened(self._bad_before, non_finite(after)) if after else {}

    def _sum_up(self) -> Tensor:
        copies = (copy for path, copy in self._written.items() if path not in self._bad_before)
        floats = (copy for copy in copies if copy.matters and copy.start.dtype.is_floating)
        sums = [tf.cast(tf.reduce_sum(copy.read()), tf.float32) for copy in floats]
        return tf.add_n([tf.constant(0.0), *sums])

    def _start_over(self) -> None:
        for copy in self._written.values():
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=copy.start)


class _Copy(NamedTuple):
    """Of a variable that the step writes."""

    handle: Tensor
    start: Tensor
    matters: bool
    """A metric's total does not: the step's results show it."""

    def read(self) -> Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.start.dtype)


def _compiled(body: Callable[[], Any]) -> Callable[[], list[Tensor]]:
    """A function of no arguments, without the cost of `tf.function`'s dispatch."""
    concrete = tf.function(body, autograph=False).get_concrete_function()
    name, count = tf_private.function_name(concrete), len(concrete.outputs)
    inputs = concrete.captured_inputs

    def call(keep_alive: Concrete = concrete) -> list[Tensor]:
        return tf_private.run_function(name, count, inputs)

    return call


def _kinds(tensor: Tensor) -> tuple[bool, bool] | None:
    """Whether it holds a NaN, and an infinity. `None` if it is finite."""
    array = as_real(tf_private.view(tensor))
    if np.isfinite(array).all():
        return None
    return bool(np.isnan(array).any()), bool(np.isinf(array).any())
