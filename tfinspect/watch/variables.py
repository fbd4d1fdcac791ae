"""The variables that a step touches: read them, check them, and notice who else writes them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.record import Role, as_real
from tfinspect.replay import kernels, tf_private
from tfinspect.replay.program import READS
from tfinspect.replay.tf_private import Tensor

State = dict[int, Tensor]
"""Values of variables, by the `id` of their handles."""

_CHECKED_ON_HOST = 1 << 14


@dataclass(frozen=True, slots=True)
class Variable:
    handle: Tensor
    dtype: int
    name: str
    role: Role
    written: bool


def read(variables: Mapping[int, Variable], keys: Iterable[int] | None = None) -> State:
    """Costs no copy now: TensorFlow copies a variable that is written while its value is held."""
    return {
        key: kernels.read(variables[key].handle, variables[key].dtype)
        for key in (variables if keys is None else keys)
    }


def non_finite(state: State) -> dict[int, bool]:
    """The values that are not all finite, each with whether it holds a NaN."""
    floats = {k: t for k, t in state.items() if t.dtype.is_floating or t.dtype.is_complex}
    # A sum is finite only if its terms are, and only the sum has to leave the device.
    probes = {key: _probe(tensor) for key, tensor in floats.items()}
    found = {}
    for key, probe in probes.items():
        if not is_finite(probe):
            array = as_real(tf_private.view(floats[key]))
            if not np.isfinite(array).all():
                found[key] = bool(np.isnan(array).any())
    return found


def _probe(tensor: Tensor) -> Tensor:
    if tf_private.count_of(tensor) <= _CHECKED_ON_HOST and is_on_host(tensor):
        return tensor
    return tf.reduce_sum(tensor)


def is_finite(tensor: Tensor) -> bool:
    array = tf_private.view(tensor)
    if array.ndim == 0 and array.dtype.kind == "f":
        return math.isfinite(array)
    return bool(np.isfinite(array).all())


def is_on_host(tensor: Tensor) -> bool:
    return "CPU" in tensor.backing_device


def names_by_handle(variables: Iterable[Any]) -> dict[int, str]:
    """For TensorFlow or Keras variables; a distributed one has a handle on each replica."""
    names = {}
    for variable in variables:
        name = getattr(variable, "path", None) or variable.name.removesuffix(":0")
        for handle in handles_of(variable):
            names[id(handle)] = name
    return names


def handles_of(variable: Any) -> list[Tensor]:
    inner = variable if isinstance(variable, tf.Variable) else variable.value
    return [copy.handle for copy in getattr(inner, "values", [inner])]


class Edits:
    """Notes which variables are written between steps, by callbacks or by anything else.

    It listens to the eager ops of one thread. A function that gets a variable counts as a write.
    """

    def __init__(self, variables: Mapping[int, Variable]) -> None:
        self.written: set[int] = set()
        self.muted = self.retired = False
        self._variables = variables
        for other in tuple(tf_private.op_callbacks_of_this_thread()):
            if isinstance(other, Edits) and other.retired:
                other.close()
        tf_private.add_op_callback(self)

    def __call__(self, op_type: Any, inputs: Sequence[Any], *details: Any, **more: Any) -> None:
        if not self.muted and tf.compat.as_str(op_type) not in READS:
            for value in inputs:
                if id(value) in self._variables:
                    self.written.add(id(value))

    def retire(self) -> None:
        """Safe from any thread and from a finaliser. The next listener takes this one off."""
        self.muted, self.retired, self._variables = True, True, {}

    def close(self) -> None:
        self.retire()
        tf_private.remove_op_callback(self)
