"""The few numbers that are kept about every tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Small enough to stay in the processor's cache, so a large tensor is read from memory once.
_CHUNK = 1 << 16
# The squares of numbers beyond these would leave float32's range.
_LEAST_IN_FLOAT32, _MOST_IN_FLOAT32 = 1e-12, 1e15


@dataclass(frozen=True, slots=True)
class Summary:
    """Counts over all elements, and statistics over the finite ones (`None` if there are none).

    Complex numbers are described by their magnitude. Strings have only a size.
    """

    size: int
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    zero: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def inf(self) -> int:
        return self.posinf + self.neginf

    @property
    def non_finite(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max(abs(self.min or 0.0), abs(self.max or 0.0))


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biufc" or array.dtype.name == "bfloat16"


def as_real(array: Array) -> Array:
    """A numeric array as float32 or float64, non-finite in exactly the same places."""
    if array.dtype.kind == "c":
        # The magnitude of inf + NaN j is inf, but a NaN in either part spreads like any other.
        return np.where(np.isnan(array), np.nan, np.abs(array.astype(np.complex128)))
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float32 if array.dtype.itemsize <= 2 else np.float64)


def summarise(array: Array) -> Summary:
    """Count and describe an array's elements in one pass through memory."""
    if array.size == 0 or not is_numeric(array):
        return Summary(array.size)
    flat = array.reshape(-1)
    if flat.size == 1:
        return _of_one(as_real(flat).item())
    nan = posinf = neginf = zero = count = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            chunk = as_real(flat[start : start + _CHUNK])
            least, most = float(chunk.min()), float(chunk.max())
            if not (math.isfinite(least) and math.isfinite(most)):
                nan_here = int(np.count_nonzero(np.isnan(chunk)))
                nan += nan_here
                if nan_here == chunk.size:
                    continue
                posinf += int(np.count_nonzero(chunk == np.inf))
                neginf += int(np.count_nonzero(chunk == -np.inf))
                chunk = chunk[np.isfinite(chunk)]
                if chunk.size == 0:
                    continue
                least, most = float(chunk.min()), float(chunk.max())
            if least <= 0.0 <= most:
                zero += int(np.count_nonzero(chunk == 0))
            low, high = min(low, least), max(high, most)
            chunk_mean, chunk_squares = _moments(chunk, least, most)
            shift, total = chunk_mean - mean, count + chunk.size
            squares += chunk_squares + shift * (shift * (count * chunk.size / total))
            mean += shift * (chunk.size / total)
            count = total
    if count == 0:
        return Summary(flat.size, nan, posinf, neginf)
    std = math.sqrt(squares / count)
    return Summary(flat.size, nan, posinf, neginf, zero, low, high, mean, std)


def summarise_each(stack: Array) -> list[Summary]:
    """The summaries of many small arrays, stacked along the first axis, for the price of a few.

    All of them must have their NaNs and infinities in the same places.
    """
    first = summarise(stack[0, ...])
    if first.min is None:
        return [first] * len(stack)
    if first.size > _CHUNK:
        return [summarise(array) for array in stack]
    rows = as_real(stack).reshape(len(stack), -1)
    if first.non_finite:
        rows = np.compress(np.isfinite(rows[0]), rows, axis=1)
    low, high = rows.min(axis=1), rows.max(axis=1)
    peak = np.maximum(-low, high)
    means, squares = low.astype(np.float64), np.zeros(len(rows))
    is_ordinary, varies = (peak > _LEAST_IN_FLOAT32) & (peak < _MOST_IN_FLOAT32), low != high
    for chosen, dtype in ((varies & is_ordinary, rows.dtype), (varies & ~is_ordinary, np.float64)):
        if chosen.any():
            part = rows[chosen].astype(dtype, copy=False)
            means[chosen] = mean = part.sum(axis=1) / part.shape[1]
            part -= mean[:, None]
            squares[chosen] = np.square(part, out=part).sum(axis=1)
    is_zero, deviations = rows == 0, np.sqrt(squares / rows.shape[1])
    zeros = np.count_nonzero(is_zero, axis=1) if is_zero.any() else np.zeros(len(rows), int)
    counts = first.size, first.nan, first.posinf, first.neginf
    columns = (column.tolist() for column in (zeros, low, high, means, deviations))
    return [Summary(*counts, *own) for own in zip(*columns, strict=True)]


def _moments(chunk: Array, least: float, most: float) -> tuple[float, float]:
    """The mean, and the sum of squared distances from it."""
    if least == most:
        return least, 0.0
    if not _LEAST_IN_FLOAT32 < max(-least, most) < _MOST_IN_FLOAT32:
        chunk = chunk.astype(np.float64)
    mean = chunk.sum() / chunk.size
    centred = chunk - mean
    return float(mean), float(np.square(centred, out=centred).sum())


def _of_one(value: float) -> Summary:
    if math.isfinite(value):
        return Summary(1, 0, 0, 0, int(value == 0), value, value, value, 0.0)
    return Summary(1, int(math.isnan(value)), int(value > 0), int(value < 0))
