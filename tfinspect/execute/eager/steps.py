"""An eager step has no graph, so its ops are written down as they run.

Tracing it instead would fail on the very code for which people choose `run_eagerly`.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, variables
from tfinspect.execute.batch import Batch
from tfinspect.execute.eager.logged import Entry, Layout, Logged, attributes, program_of, ref_of
from tfinspect.execute.executable import Tapped, tables_of, uses_of
from tfinspect.execute.job import Job, Outcome
from tfinspect.execute.outline import outline
from tfinspect.execute.variables import Variable
from tfinspect.graph.body import Op
from tfinspect.graph.labeller import Labeller
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import CallKind
from tfinspect.record.ops import facts_of
from tfinspect.replay import decisions, kernels

_LAYOUTS_MOST = 64
_OPS_MOST = 200_000
_TOO_LONG = f"Only the first {_OPS_MOST:,} ops of an eager step were watched."


class EagerSteps:
    """What the eager steps of one call have in common."""

    def __init__(self, kind: CallKind, model: str | None) -> None:
        self.kind, self.model = kind, model
        self.labeller = Labeller(Eager.run.__code__)
        self._layouts: dict[Hashable, Layout] = {}
        tf_private.add_op_callback(print)  # After a step, it would be too late for these to fail.
        tf_private.remove_op_callback(print)

    def layout(self, key: Hashable, work_out: Callable[[], Layout]) -> Layout:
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
        self.variables = variables.described(known())
        self._log: list[Entry] = []
        self._drawn: Tapped = {}
        self._tests: Tapped = {}
        self._met: dict[int, Tensor] = {}
        self._failures: list[Exception] = []
        self._results: list[Any] = []
        self._names: dict[int, str] = {}
        self._functions: list[object] = []
        """Those that the step called. `jacobian`, for one, drops its own at once."""
        self._listening = contextlib.ExitStack()

    def run(self, with_increments: bool) -> Any:
        __tracebackhide__ = True
        try:
            self.start()
            with guard.users_errors():
                self._results.append(self._step())
        finally:
            self._listening.close()
        return self._results[0]

    def start(self) -> None:
        self._listening.callback(self._steps.labeller.forget_step)
        self._listening.callback(tf_private.remove_op_callback, self._note)
        tf_private.add_op_callback(self._note)
        if self._known is tuple:
            self._listening.enter_context(tf_private.observing_handles(self._expect))

    def stop_listening(self) -> None:
        """Take the op callback off, also if an interrupt came while that was being done."""
        self._listening.close()
        tf_private.remove_op_callback(self._note)

    def _expect(self, variable: Any, handle: Tensor) -> None:
        """Take note of a variable that an op is about to use, before the op can write it."""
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
        return Outcome((job,), outputs, self._drawn | self._tests, self._met)

    def _note(
        self,
        op_type: Any,
        inputs: Sequence[Tensor],
        attrs: Sequence[Any] | None,
        outputs: Sequence[Tensor] | None,
        op_name: str | None = None,
        graph: Any = None,
    ) -> None:
        """The op callback: it runs after each of the user's eager ops."""
        if graph is not None or len(self._log) >= _OPS_MOST:
            return
        try:
            op_type, doing = _doing(op_type)
            if doing is not _Doing.NOTHING:
                self._write_down(op_type, doing, inputs, attrs or (), outputs or ())
        except Exception as error:  # It must not surface inside the user's op.
            self._failures.append(error)

    def _write_down(
        self,
        op_type: str,
        doing: "_Doing",
        inputs: Sequence[Tensor],
        attrs: Sequence[Any],
        outputs: Sequence[Tensor],
    ) -> None:
        label = self._steps.labeller.label(sys._getframe(2))
        self._steps.labeller.remember(attrs, op_type, label)
        serials, made = self._serials(inputs), tuple(map(tf_private.serial_of, outputs))
        self._seen.update(made)
        self._log.append(Entry(op_type, serials, attrs, made, label))
        if doing is _Doing.COMPUTES:
            return
        if doing is _Doing.USES_VARIABLE:
            self._meet(inputs[0], attrs)
            return
        if doing is _Doing.CALLS:
            self._functions.append(tf_private.running_function(sys._getframe()))
        elif doing is _Doing.DRAWS:
            drawn = zip(made, outputs, strict=True)
            self._drawn.update((Tap((), ref_of(n)), t) for n, t in drawn if t.dtype != tf.resource)
        if doing is not _Doing.CALLS and label.phase not in ("backward", "metric"):
            self._test_for_nan(Op("", op_type, (), (), attributes(attrs)), inputs, serials)

    def _test_for_nan(self, op: Op, inputs: Sequence[Tensor], serials: Sequence[int]) -> None:
        """Test the operand of an argmax or the like, which leaves no sign of a NaN later."""
        if decisions.decides(op) and (operand := tf.convert_to_tensor(inputs[0])).dtype.is_floating:
            with kernels.on_device_of(operand):
                attrs = "T", operand.dtype.as_datatype_enum
                (test,) = tf_private.run_op("IsNan", 1, [operand], attrs)
            self._tests[Tap((), ref_of(serials[0]), "any_nan")] = test

    @property
    def _is_full(self) -> bool:
        return len(self._log) >= _OPS_MOST

    def _serials(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """The numbers of an op's inputs. It is quick if the step has met them all."""
        try:
            serials = tuple(map(tf_private.serial_of, tensors))
            if self._seen.issuperset(serials):
                return serials
        except AttributeError:  # One is a Python number or an array.
            pass
        return tuple(map(self._serial, tensors))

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
        if id(handle) not in self.variables and id(handle) not in self._met:
            dtype = attributes(attrs).get("dtype")
            with contextlib.suppress(tf.errors.OpError, TypeError):
                self._met[id(handle)] = kernels.read(handle, tf.as_dtype(dtype).as_datatype_enum)

    def _job(self, result: Any) -> Job:
        """The step that has run, as a job that can be replayed."""
        if self._failures:
            raise self._failures[0]
        returns = [self._serial(tensor) for tensor in batch.tensors_in(result)]
        steps, inputs, known = self._steps, self._inputs, variables.described(self._known())
        arguments = list(map(tf_private.serial_of, inputs))
        build = cache(partial(program_of, self._log, arguments, returns, steps.kind, steps.model))

        def work_out() -> Layout:
            program = build()
            uses = uses_of(program, inputs, known)
            return Layout(outline(program, result), uses, tables_of(program, inputs))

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
        """The batch as the step received it, and by part."""
        leaves = tf.nest.flatten((self._data, self._parts))
        arrays = {id(leaf): leaf for leaf in leaves if is_array(leaf)}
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


class _Doing(Enum):
    """What a type of op does, as far as the log must know."""

    NOTHING = auto()
    COMPUTES = auto()
    USES_VARIABLE = auto()
    CALLS = auto()
    DRAWS = auto()
    MAY_DECIDE = auto()


@lru_cache(maxsize=4096)
def _doing(op_type: str | bytes) -> tuple[str, _Doing]:
    """An op's type as text, and what that type does."""
    name = tf.compat.as_str(op_type)
    if name in ("VarHandleOp", "DestroyResourceOp"):
        return name, _Doing.NOTHING
    if (definition := tf_private.op_def(name)) is None:
        return name, _Doing.CALLS
    if facts_of(name).variable:
        return name, _Doing.USES_VARIABLE
    if definition.is_stateful:
        return name, _Doing.DRAWS
    return name, _Doing.MAY_DECIDE if facts_of(name).decision else _Doing.COMPUTES


def is_array(value: Any) -> bool:
    """Whether a value is a NumPy array, or a frame or series of pandas."""
    kind = type(value)
    return isinstance(value, np.ndarray) or (hasattr(kind, "iloc") and hasattr(kind, "__array__"))


def _dense_leaves(parts: dict[str, Any]) -> list[batch.Leaf]:
    return [leaf for leaf in batch.leaves(parts) if isinstance(leaf.value, tf.Tensor)]
