"""An eager step has no graph, so its ops are written down as they run.

Tracing it instead would fail on the very code for which people choose `run_eagerly`.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, variables
from tfinspect.execute.batch import Batch
from tfinspect.execute.executable import Executable, Tapped, tables_of, uses_of
from tfinspect.execute.job import Job, Outcome
from tfinspect.execute.outline import Outline, outline
from tfinspect.execute.variables import Variable
from tfinspect.graph.body import Body, Label, Op
from tfinspect.graph.labeller import Labeller
from tfinspect.graph.program import READS, Program, Use, writes_variable
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import CallKind
from tfinspect.replay import kernels

_LAYOUTS_MOST = 64
_OPS_MOST = 200_000
_TOO_LONG = f"Only the first {_OPS_MOST:,} ops of an eager step were watched."
_NAMED_ITEMS_MOST = 32


class _Entry(NamedTuple):
    """One op that ran. Tensors go by their serial numbers."""

    op_type: str
    inputs: list[int]
    attrs: Sequence[Any]
    outputs: list[int]
    label: Label


class _Layout(NamedTuple):
    """What is the same for all steps that run the same ops on the same resources."""

    outline: Outline
    uses: Mapping[int, Use]
    tables: Mapping[int, kernels.Table]


class Logged(Executable):
    """One eager step. Its log becomes a program only if that is looked at."""

    def __init__(self, build: Callable[[], Program], layout: _Layout, draws: Sequence[Tap]) -> None:
        super().__init__(layout.uses, layout.tables)
        self._build, self.outline, self.draws = build, layout.outline, draws

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        return self._build()


class EagerSteps:
    """What the eager steps of one call have in common."""

    def __init__(self, kind: CallKind, model: str | None) -> None:
        self.kind, self.model = kind, model
        self.labeller = Labeller(Eager.run.__code__)
        self._layouts: dict[Hashable, _Layout] = {}
        tf_private.add_op_callback(print)  # After a step, it would be too late for these to fail.
        tf_private.remove_op_callback(print)

    def layout(self, key: Hashable, work_out: Callable[[], _Layout]) -> _Layout:
        if key not in self._layouts:
            if len(self._layouts) >= _LAYOUTS_MOST:
                self._layouts.clear()
            self._layouts[key] = work_out()
        return self._layouts[key]


class Eager:
    """The execution of one eager step."""

    def __init__(
        self,
        steps: EagerSteps,
        step: Callable[[], Any],
        data: Any,
        parts: dict[str, Any],
        known: Callable[[], Iterable[Any]] = tuple,
        traced: Callable[[], Job] | None = None,
    ) -> None:
        """`known` lists the model's variables; others are found as the step touches them.

        `traced` gives the same step compiled. The log lacks an op that raised, but that has it.
        """
        self._steps, self._step, self._known, self._traced = steps, step, known, traced
        self._data, self._parts = data, parts
        tensors = batch.tensors_in([leaf.value for leaf in batch.leaves(parts)])
        self._inputs = list({id(tensor): tensor for tensor in tensors}.values())
        self._size = sum(map(batch.size_of, self._inputs))
        self._seen = set(map(tf_private.serial_of, self._inputs))
        self._before = variables.described(known())
        self.variables = self._before.values()
        self._log: list[_Entry] = []
        self._drawn: Tapped = {}
        self._met: dict[int, Tensor] = {}
        self._failures: list[Exception] = []
        self._results: list[Any] = []
        self._names: dict[int, str] = {}
        self._functions: list[object] = []
        """Those that the step called. `jacobian`, for one, drops its own at once."""
        self._listening = contextlib.ExitStack()

    def run(self, with_shares: bool) -> Any:
        __tracebackhide__ = True
        try:
            self.start()
            with guard.users_errors():
                self._results.append(self._step())
        finally:
            self._listening.close()
        return self._results[0]

    def start(self) -> None:
        self._listening.callback(self._steps.labeller.forget_tapes)
        self._listening.callback(tf_private.remove_op_callback, self._note)
        tf_private.add_op_callback(self._note)
        if self._known is tuple:
            self._listening.enter_context(tf_private.observing_handles(self._expect))

    def _expect(self, variable: Any, handle: Tensor) -> None:
        if id(handle) not in self._names and not tf.is_symbolic_tensor(handle):
            self._names[id(handle)] = variable.name.removesuffix(":0")
            self._meet(handle, ("dtype", variable.dtype))

    def outcome(self, raised: bool) -> Outcome:
        job = self._job(self._results[0] if self._results else None)
        if raised and self._traced:
            try:
                job = self._traced()
            except Exception:
                guard.logger.info("An eager step raised, and cannot be traced.", exc_info=True)
        outputs = batch.tensors_in(self._results[0]) if self._results else None
        return Outcome((job,), outputs, self._drawn, self._met)

    def _note(
        self,
        op_type: Any,
        inputs: Sequence[Tensor],
        attrs: Sequence[Any] | None,
        outputs: Sequence[Tensor] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> None:
        op_type = tf.compat.as_str(op_type)
        if graph is not None or op_type in ("VarHandleOp", "DestroyResourceOp") or self._is_full:
            return
        try:
            label = self._steps.labeller.label(sys._getframe(1))
            self._steps.labeller.remember(attrs, op_type, label)
            serials = [self._serial(tensor) for tensor in inputs]
            made = [tf_private.serial_of(tensor) for tensor in outputs or ()]
            self._seen.update(made)
            definition = tf_private.op_def(op_type)
            if definition is None:
                self._functions.append(tf_private.running_function(sys._getframe()))
            if op_type in READS or writes_variable(op_type):
                self._meet(inputs[0], attrs or ())
            elif definition is not None and definition.is_stateful:
                drawn = zip(made, outputs or (), strict=True)
                self._drawn.update(
                    (Tap((), _ref(n)), t) for n, t in drawn if t.dtype != tf.resource
                )
            self._log.append(_Entry(op_type, serials, attrs or (), made, label))
        except Exception as error:  # It must not surface inside the user's op.
            self._failures.append(error)

    @property
    def _is_full(self) -> bool:
        return len(self._log) >= _OPS_MOST

    def _serial(self, tensor: Tensor) -> int:
        if not isinstance(tensor, tf.Tensor):
            tensor = tf.constant(tensor)
        serial = tf_private.serial_of(tensor)
        if serial not in self._seen:
            self._seen.add(serial)
            self._inputs.append(tensor)
        return serial

    def _meet(self, handle: Tensor, attrs: Sequence[Any]) -> None:
        """A variable that the step makes, or that is not the model's, is read on first sight."""
        if id(handle) not in self._before and id(handle) not in self._met:
            dtype = _attributes(attrs).get("dtype")
            with contextlib.suppress(tf.errors.OpError, TypeError):
                self._met[id(handle)] = kernels.read(handle, tf.as_dtype(dtype).as_datatype_enum)

    def _job(self, result: Any) -> Job:
        if self._failures:
            raise self._failures[0]
        returns = [self._serial(tensor) for tensor in batch.tensors_in(result)]
        steps, inputs, known = self._steps, self._inputs, variables.described(self._known())
        arguments = list(map(tf_private.serial_of, inputs))
        build = cache(partial(_program, self._log, arguments, returns, steps.kind, steps.model))

        def work_out() -> _Layout:
            program = build()
            uses = uses_of(program, inputs, known)
            return _Layout(outline(program, result), uses, tables_of(program, inputs))

        resources = tuple(t.dtype == tf.resource and tf_private.serial_of(t) for t in inputs)
        ops = tuple(entry.op_type for entry in self._log)
        layout = steps.layout((ops, resources, len(returns)), work_out)
        names = self._names | {key: variable.name for key, variable in known.items()}
        used = {
            i: Variable(inputs[i], names.get(id(inputs[i]), f"variable {i}"), use)
            for i, use in layout.uses.items()
        }
        data, parts = self._batch()
        held = Batch(data, parts, inputs)
        executable = Logged(build, layout, list(self._drawn))
        executable.gaps = [_TOO_LONG] if self._is_full else []
        size = self._size or sum(batch.size_of(leaf.value) for leaf in _dense_leaves(parts))
        return Job(executable, used, batch.row_count(parts), size, lambda: held)

    def _batch(self) -> tuple[Any, dict[str, Any]]:
        """As the step received it, and by part."""
        leaves = tf.nest.flatten((self._data, self._parts))
        arrays = {id(leaf): leaf for leaf in leaves if _is_array(leaf)}
        if not arrays:
            return self._data, self._parts
        met = {key: self._as_tensor(array) for key, array in arrays.items()}
        data, parts = tf.nest.map_structure(
            lambda leaf: met.get(id(leaf), leaf), (self._data, list(self._parts.values()))
        )
        return data, dict(zip(self._parts, parts, strict=True))

    def _as_tensor(self, array: Any) -> Tensor | None:
        """The input that TensorFlow made of an array. No op shows that, so it is told by value."""
        shape = tuple(array.shape)
        for tensor in self._inputs:
            is_number = tensor.dtype.is_floating or tensor.dtype.is_integer
            if is_number and tf_private.shape_of(tensor) == shape:
                with np.errstate(all="ignore"), contextlib.suppress(ValueError, TypeError):
                    own = tf_private.view(tensor)
                    if np.array_equal(own, np.asarray(array, own.dtype), equal_nan=True):
                        return tensor
        return None


class Taped(Eager):
    """An eager step that the user's own code runs, between `start` and `finish`."""

    def __init__(self, steps: EagerSteps, names: Mapping[str, Any]) -> None:
        """`names` are the user's Python variables as the step begins."""
        super().__init__(steps, lambda: None, None, {})
        self.is_updating = False
        self._candidates = {n: v for n, v in names.items() if n[:1] != "_" and _may_be_data(v)}
        self._x: Any = None
        self._targets: list[Any] = []
        self._gradients: list[Any] = []
        self._updates = self._awaited = 0

    def note_input(self, x: Any) -> None:
        """The first model's input tells how many rows the batch has."""
        if self._x is None:
            self._x = x

    def note_gradients(self, target: Any, gradients: Any, is_inner: bool) -> None:
        """No update need follow an inner gradient, which a tape records."""
        if not is_inner:
            self._awaited += 1
        if not is_inner or not self._awaited:
            self._targets.append(batch.tensors_in(target))
            self._gradients.append(gradients)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self.is_updating = True
        try:
            yield
        finally:
            self.is_updating = False
        self._updates += 1

    @property
    def is_done(self) -> bool:
        """Whether each gradient has had its update. A GAN's step has two of each."""
        return self._updates >= max(self._awaited, 1)

    def finish(self, is_whole: bool) -> None:
        self._listening.close()
        targets = [target for some in self._targets for target in some]
        target = targets[0] if len(targets) == 1 else targets
        gradients = batch.tensors_in(self._gradients)
        result = {"loss": target} if self._updates else {"target": target, "gradients": gradients}
        if is_whole:
            self._results.append(result)
        # Without an update, the log runs on into whatever the program did next.
        needed = set(map(tf_private.serial_of, (*targets, *gradients)))
        while needed and self._log and not self._is_full and not _matters(self._log[-1], needed):
            self._log.pop()

    def _batch(self) -> tuple[Any, dict[str, Any]]:
        """The model's input, and whatever else with as many rows the step took from a variable."""
        shapes = (getattr(leaf, "shape", ()) for leaf in tf.nest.flatten(self._x))
        rows = next((size for shape in shapes for size in shape), None)
        taken, parts = {id(tensor) for tensor in self._inputs}, {}

        def as_input(leaf: Any) -> Tensor | None:
            if not (_is_array(leaf) or isinstance(leaf, tf.Tensor)) or leaf.shape[:1] != (rows,):
                return None
            tensor = self._as_tensor(leaf) if _is_array(leaf) else leaf
            if id(tensor) not in taken:
                return None
            taken.remove(id(tensor))
            return tensor

        unnamed = "x" if "x" not in self._candidates else "input"
        # A tensor's own name is better than its place in a tuple.
        named = sorted(self._candidates.items(), key=lambda item: tf.nest.is_nested(item[1]))
        for name, value in (*named, (unnamed, self._x)):
            if batch.tensors_in(part := tf.nest.map_structure(as_input, value)):
                parts[name] = part
        return tuple(parts.values()), parts


def _matters(entry: _Entry, results: set[int]) -> bool:
    is_call = tf_private.op_def(entry.op_type) is None
    return is_call or writes_variable(entry.op_type) or not results.isdisjoint(entry.outputs)


def _is_array(value: Any) -> bool:
    """NumPy's, or a frame or series of pandas."""
    kind = type(value)
    return isinstance(value, np.ndarray) or (hasattr(kind, "iloc") and hasattr(kind, "__array__"))


def _may_be_data(value: Any) -> bool:
    if type(value) in (dict, tuple) and 0 < len(value) <= _NAMED_ITEMS_MOST:
        if isinstance(value, dict):
            return all(type(key) is str and _may_be_data(item) for key, item in value.items())
        return all(map(_may_be_data, value))
    return _is_array(value) or issubclass(type(value), tf.Tensor)


def _dense_leaves(parts: dict[str, Any]) -> list[batch.Leaf]:
    return [leaf for leaf in batch.leaves(parts) if isinstance(leaf.value, tf.Tensor)]


def _ref(serial: int) -> str:
    return f"eager_{serial}"


def _attributes(flat: Sequence[Any]) -> dict[str, Any]:
    return {k: v for k, v in zip(flat[::2], flat[1::2], strict=True) if v is not None}


def _program(
    log: list[_Entry], arguments: list[int], returns: list[int], kind: CallKind, model: str | None
) -> Program:
    ops, counts = [], Counter[str]()
    for op_type, inputs, flat_attrs, outputs, label in log:
        attrs = _attributes(flat_attrs)
        if tf_private.op_def(op_type) is None:
            op_type, attrs = "PartitionedCall", {"f": op_type}
        scope = ["gradient_tape"] if label.phase == "backward" else []
        name = "/".join([*scope, *(layer.name for layer in label.layers), op_type])
        counts[name] += 1
        name = f"{name}_{counts[name] - 1}" if counts[name] > 1 else name
        ops.append(
            Op(name, op_type, tuple(map(_ref, inputs)), tuple(map(_ref, outputs)), attrs, label)
        )
    every = frozenset(op.name for op in ops)
    top = Body(tuple(map(_ref, arguments)), ops, tuple(map(_ref, returns)), every)
    return Program(top, {}, kind, model)
