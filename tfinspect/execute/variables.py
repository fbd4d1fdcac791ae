"""The user's variables by path: read them, write them back, and test them for NaN."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.graph.program import Use
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import as_real
from tfinspect.replay import kernels

State = dict[str, Tensor]
"""Values of variables, by path."""

_CHECKED_ON_HOST = 1 << 22
_SUMMED_FROM = 1 << 14
_FINGERPRINTED_MOST = 16


class Variable(NamedTuple):
    """One of the user's variables, and what a step does with it."""

    handle: Tensor
    name: str
    use: Use


class Variables(Mapping[str, Variable]):
    """The variables that one call has touched, by path. Namesakes get `name (2)` and so on."""

    def __init__(
        self, inherited: Iterable[Variable] = (), of_model: Callable[[], Iterable[Any]] = tuple
    ) -> None:
        """`of_model` lists a Keras model's variables, whose paths say more than their names."""
        self._of_model = of_model
        self._by_path: dict[str, Variable] = {}
        self._paths: dict[int, str] = {}
        self._names: Counter[str] = Counter()
        self.add(inherited)

    def __getitem__(self, path: str) -> Variable:
        return self._by_path[path]

    def __iter__(self) -> Any:
        return iter(self._by_path)

    def __len__(self) -> int:
        return len(self._by_path)

    def add(self, variables: Iterable[Variable]) -> list[str]:
        """Take in a step's variables, and give the paths of the new ones.

        For one that is known already, what this step does with it is added to its `use`.
        """
        new, named = [], cache(lambda: described(self._of_model()))
        for variable in variables:
            path = self._paths.get(id(variable.handle))
            if path is None:
                variable = variable._replace(name=named().get(id(variable.handle), variable).name)
                self._names[variable.name] += 1
                count = self._names[variable.name]
                path = variable.name if count == 1 else f"{variable.name} ({count})"
                self._by_path[path], self._paths[id(variable.handle)] = variable, path
                new.append(path)
            elif variable.use != (known := self._by_path[path]).use:
                self._by_path[path] = known._replace(use=known.use.joined(variable.use))
        return new

    def path_of(self, handle: object) -> str | None:
        return self._paths.get(id(handle))

    def read(self, paths: Iterable[str]) -> State:
        """The current values. TensorFlow makes the copy only when a variable is next written."""
        known = self._by_path
        return kernels.read_all({p: (known[p].handle, known[p].use.dtype) for p in paths})

    def write(self, state: State) -> None:
        _write([(self[path].handle, value) for path, value in state.items()])

    def weakly(self) -> "Weights":
        return Weights({path: v for path, v in self.items() if v.use.role != "metric"})


class Weights:
    """A way back to a model's weights and optimizer state that does not keep them alive."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._handles = {path: weakref.ref(v.handle) for path, v in variables.items()}
        self._uses = {path: variable.use for path, variable in variables.items()}

    @property
    def frozen(self) -> set[str]:
        """The paths of the variables that the call does not write."""
        return {path for path, use in self._uses.items() if not use.written}

    def _alive(self) -> dict[str, Tensor]:
        handles = {path: reference() for path, reference in self._handles.items()}
        return {path: handle for path, handle in handles.items() if handle is not None}

    @property
    def exist(self) -> bool:
        return bool(self._alive())

    @property
    def all_exist(self) -> bool:
        return len(self._alive()) == len(self._handles)

    def read(self) -> State:
        alive = self._alive()
        return kernels.read_all({p: (handle, self._uses[p].dtype) for p, handle in alive.items()})

    def write(self, state: State) -> None:
        _write([(handle, state[path]) for path, handle in self._alive().items() if path in state])

    def ruined(self, state: State) -> list[str]:
        """The paths whose values are of no use. A buffer, such as a mask, may be infinite."""
        bad = non_finite({path: state[path] for path in self._uses if path in state})
        return [path for path, nan in bad.items() if nan or not self._uses[path].is_buffer]

    def are_sound(self, state: State) -> bool:
        """Whether training could go on from `state`."""
        return not self.ruined(state)

    def fingerprint(self) -> tuple[bytes, ...]:
        """A few sums and counters that change when the model trains or gets other weights."""
        written = [value for path, value in self.read().items() if self._uses[path].written]
        floats = list(filter(_is_float, written))
        sums = map(tf.reduce_sum, floats[:: max(len(floats) // _FINGERPRINTED_MOST, 1)])
        counters = (value for value in written if value.dtype.is_integer and not value.shape)
        return tuple(tf_private.view(value).tobytes() for value in (*sums, *counters))

    def have_trained_since(self, earlier: State) -> bool:
        """Whether going back to `earlier` would lose work: more are sound and new than ruined."""
        now = {path: v for path, v in self.read().items() if path in earlier and _is_float(v)}
        ruined = non_finite(now)
        changed = [path for path, value in now.items() if differ(value, earlier[path])]
        lost = [path for path in changed if path not in ruined and now[path].shape.rank]
        return len(lost) > len(ruined) or bool(changed and not ruined)


def differ(one: Tensor, other: Tensor) -> bool:
    """Whether two values of one variable differ in any bit."""
    first, second = tf_private.view(one), tf_private.view(other)
    if first.dtype.hasobject or not first.size:
        return not np.array_equal(first, second)
    return not np.array_equal(first.ravel().view(np.uint8), second.ravel().view(np.uint8))


def _write(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Assign each value to its handle. An interrupt waits until the last one is written."""
    try:
        for handle, value in pairs:
            # Through the public op, so that every open call hears of it.
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    except KeyboardInterrupt:
        _write(pairs)
        raise


def non_finite(state: State) -> dict[str, bool]:
    """The values that are not all finite, each with whether it holds a NaN."""
    # A sum is finite only if its terms are, and only the sum has to leave the device.
    probes = {path: _probe(tensor) for path, tensor in state.items() if _is_float(tensor)}
    found = {}
    for path, probe in probes.items():
        if not is_finite(probe):
            array = as_real(tf_private.view(state[path]))
            if not np.isfinite(array).all():
                found[path] = bool(np.isnan(array).any())
    return found


def worsened(before: Mapping[str, bool], after: Mapping[str, bool]) -> dict[str, bool]:
    """Compare two results of `non_finite`: what is newly non-finite, or newly holds a NaN."""
    return {path: nan for path, nan in after.items() if path not in before or nan > before[path]}


def _probe(tensor: Tensor) -> Tensor:
    if tf_private.count_of(tensor) <= _CHECKED_ON_HOST and is_on_host(tensor):
        return tensor
    with kernels.on_device_of(tensor):
        return tf.reduce_sum(tensor)


def _is_float(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def is_finite(tensor: Tensor) -> bool:
    array = tf_private.view(tensor)
    if array.ndim == 0 and array.dtype.kind == "f":
        return math.isfinite(array)
    is_large = array.size >= _SUMMED_FROM and array.dtype == np.float32
    # `einsum` sums in one pass, with no mask and no threads.
    if is_large and math.isfinite(np.einsum("i->", array.reshape(-1))):
        return True
    return bool(np.isfinite(array).all())


def is_on_host(tensor: Tensor) -> bool:
    return "CPU" in tensor.backing_device


def to_host(tensor: Tensor) -> Tensor:
    if is_on_host(tensor):
        return tensor
    with tf.device("CPU"):
        return tf.identity(tensor)


def of_model(model: Any) -> list[Any]:
    """All the variables of a Keras model, its metrics and its optimizer."""
    return [] if model is None else keras_private.variables_of(model)


@cache
def _plain_use(dtype: Any) -> Use:
    return Use(tf.as_dtype(dtype).as_datatype_enum)


def described(variables: Iterable[Any]) -> dict[int, Variable]:
    """A `Variable` for each replica of these TensorFlow or Keras variables, by its handle's id."""
    found = {}
    for variable in variables:
        name = getattr(variable, "path", None) or variable.name.removesuffix(":0")
        inner = variable if isinstance(variable, tf.Variable) else variable.value
        use = _plain_use(variable.dtype)
        for replica, copy in enumerate(getattr(inner, "values", [inner])):
            own = f"{name}/replica_{replica}" if replica else name
            found[id(copy.handle)] = Variable(copy.handle, own, use)
    return found
