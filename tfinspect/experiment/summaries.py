"""Boil tensors down to the numbers that a `LayerStep` keeps, where the tensors lie.

On the host NumPy does it, which is several times faster there and compiles nothing. On an
accelerator TensorFlow does, so that only the numbers travel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.execute.variables import is_on_host
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Concrete, Tensor
from tfinspect.record import Array, as_real
from tfinspect.record.layers import BINS

Changes = Sequence[Sequence[Tensor]]
"""Pairs of a variable's value before a step and after it."""

_CHUNK = 1 << 16
"""So many elements stay in the processor's cache from one pass over them to the next."""
_SAFE = 1e-12, 1e15
"""The squares of magnitudes between these can be summed in float32."""


class Summariser:
    """Summarises the tensors of one step. `often` says that compiling for its like pays."""

    def __init__(self) -> None:
        self._compiled: dict[object, Concrete] = {}

    def run(
        self, outputs: Sequence[Tensor], tensors: Sequence[Tensor], changes: Changes, often: bool
    ) -> tuple[Array, list[float]]:
        """A summary of each output, and the sum of squares of each tensor and of each change."""
        if all(map(is_on_host, (*outputs, *tensors))):
            with np.errstate(all="ignore"):
                squares = [_sum_of_squares(_flat(tensor)) for tensor in tensors]
                squares += [_sum_of_squares(_flat(new), _flat(old)) for old, new in changes]
            return np.array([output_summary(output) for output in outputs]), squares
        run = self._run_compiled if often else _on_device
        summaries, sums = map(tf_private.view, run(outputs, tensors, changes))
        return summaries, sums.tolist()

    def _run_compiled(self, *arguments: Any) -> Sequence[Tensor]:
        flat = tf.nest.flatten(arguments)
        key = *map(len, arguments), *(tensor.dtype for tensor in flat)
        if key not in self._compiled:
            specs = tf.nest.map_structure(lambda t: tf.TensorSpec(None, t.dtype), arguments)
            function = tf.function(partial(_on_device, wrap=_traced_once), autograph=False)
            self._compiled[key] = function.get_concrete_function(*specs)
        concrete = self._compiled[key]
        name = tf_private.function_name(concrete)
        return tf_private.run_function(name, 2, [*flat, *concrete.captured_inputs])


def output_summary(output: Tensor) -> Array:
    """The first six of `STATISTICS`, and then the histogram."""
    if not is_on_host(output):
        return tf_private.view(_summary_on_device(output))
    flat = finite = _flat(output)
    low, high = float(flat.min(initial=math.inf)), float(flat.max(initial=-math.inf))
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = flat[np.isfinite(flat)]
        if not finite.size:
            fractions = (0.0, 1.0) if flat.size else (math.nan, math.nan)
            return np.array([*[math.nan] * 4, *fractions, *[0.0] * BINS])
        low, high = float(finite.min()), float(finite.max())
    # In units of the range, and from its lower end, no square overflows and no digit is lost.
    width = (high / BINS - low / BINS) or 1.0
    dtype = finite.dtype if _SAFE[0] < width < _SAFE[1] else np.float64
    counts, zeros, moments = np.zeros(BINS + 1), 0, []
    for chunk in _chunks(finite):
        zeros += int(np.count_nonzero(chunk == 0))
        place = np.subtract(chunk, low, dtype=dtype)
        place /= width
        counts += np.bincount(place.astype(np.uint8), minlength=BINS + 1)
        place -= (middle := float(place.sum()) / chunk.size)
        moments.append((chunk.size, middle, float(np.einsum("i,i->", place, place))))
    counts[-2] += counts[-1]  # The largest value is on the last bin's upper edge.
    mean = sum(size * middle for size, middle, _ in moments) / finite.size
    spread = sum(squares + size * (middle - mean) ** 2 for size, middle, squares in moments)
    statistics = low + mean * width, math.sqrt(spread / finite.size) * width, low, high
    return np.array([*statistics, zeros / flat.size, 1 - finite.size / flat.size, *counts[:-1]])


def _flat(tensor: Tensor) -> Array:
    return as_real(tf_private.view(tensor)).reshape(-1)


def _chunks(flat: Array) -> Iterator[Array]:
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _sum_of_squares(flat: Array, less: Array | None = None) -> float:
    """Not by `np.dot`, whose threads would go on spinning beside the user's training."""
    total = 0.0
    for chunk in _chunks(flat) if less is None else map(np.subtract, _chunks(flat), _chunks(less)):
        own = float(np.einsum("i,i->", chunk, chunk))
        if not _SAFE[0] ** 2 < own < math.inf:
            own = float(np.einsum("i,i->", chunk, chunk, dtype=np.float64))
        total += own
    return total


def _on_device(
    outputs: Sequence[Tensor],
    tensors: Sequence[Tensor],
    changes: Changes,
    wrap: Callable[[Any, tf.DType], Any] = lambda function, dtype: function,
) -> tuple[Tensor, Tensor]:
    tensors = [*tensors, *(after - before for before, after in changes)]
    squares = [wrap(_squares_on_device, tensor.dtype)(tensor) for tensor in tensors]
    summaries = [wrap(_summary_on_device, output.dtype)(output) for output in outputs]
    return tf.stack(summaries), tf.convert_to_tensor(squares, tf.float64)


@cache
def _traced_once(function: Any, dtype: tf.DType) -> Any:
    return tf.function(function, input_signature=[tf.TensorSpec(None, dtype)], autograph=False)


def _squares_on_device(tensor: Tensor) -> Tensor:
    return 2 * tf.nn.l2_loss(tf.cast(tensor, tf.float64))


def _summary_on_device(output: Tensor) -> Tensor:
    flat = tf.cast(tf.reshape(output, [-1]), tf.float32)
    finite = tf.math.is_finite(flat)
    size, count = (tf.cast(n, tf.float32) for n in (tf.size(flat), tf.math.count_nonzero(finite)))
    low = tf.reduce_min(tf.where(finite, flat, math.inf))
    high = tf.reduce_max(tf.where(finite, flat, -math.inf))
    # In units of the largest magnitude, no square and no range overflows.
    unit = tf.maximum(tf.maximum(-low, high), 1e-30)
    scaled, ones = tf.where(finite, flat / unit, 0.0), tf.cast(finite, tf.float32)
    mean = tf.reduce_sum(scaled) / count
    std = tf.sqrt(tf.reduce_sum(tf.square(scaled - mean) * ones) / count)
    zeros = tf.cast(tf.math.count_nonzero(tf.equal(flat, 0.0)), tf.float32)
    position = tf.math.divide_no_nan(scaled - low / unit, high / unit - low / unit) * BINS
    bins = tf.clip_by_value(tf.cast(position, tf.int32), 0, BINS - 1)
    counts = tf.math.unsorted_segment_sum(tf.cast(finite, tf.int32), bins, BINS)
    moments = tf.where(count > 0, tf.stack([mean * unit, std * unit, low, high]), math.nan)
    return tf.concat([moments, [zeros / size, 1 - count / size], tf.cast(counts, tf.float32)], 0)
