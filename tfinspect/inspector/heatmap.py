"""A window on one two-dimensional slice of a tensor: its numbers, or the whole slice in blocks."""

import math

import numpy as np

from tfinspect.inspector.text import Json
from tfinspect.record import Array, Summary, as_real, is_numeric
from tfinspect.record.printing import cell_text, number

_CHUNK = 1 << 18
_MOST_ROWS, _MOST_COLUMNS = 8, 24
_MOST_BLOCKS = (48, 96)


def heatmap(
    array: Array,
    summary: Summary,
    columns: int,
    at: list[int] | None = None,
    axes: list[int] | None = None,
    next_bad: bool = False,
    whole: bool = False,
) -> Json | None:
    """The window that holds the element `at`, by default the first non-finite one."""
    if array.size == 0:
        return None
    if at is None or next_bad:
        after = -1 if at is None else _flat(_clamp(at, array.shape), array.shape)
        found = _next_bad(array, after) if summary.non_finite else 0
        at = [int(index) for index in np.unravel_index(found, array.shape)]
    at = _clamp(at, array.shape)
    axes = axes or list(range(array.ndim))[-2:]
    plane = array[(*(slice(None) if n in axes else i for n, i in enumerate(at)), ...)]
    plane = np.atleast_2d(plane.T if axes != sorted(axes) else plane)
    row, column = [0, 0, *(at[axis] for axis in axes)][-2:]
    size = (_MOST_ROWS, max(1, min(columns, _MOST_COLUMNS)))
    partial = plane.shape[0] > size[0] or plane.shape[1] > size[1]
    whole = whole and partial and is_numeric(array)
    grid = _blocks(plane, summary) if whole else _window(plane, (row, column), size, summary)
    return {
        **grid,
        "at": at,
        "axes": axes,
        "cell": [row, column],
        "value": cell_text(array[tuple(at)], 9),
        "partial": partial,
        "whole": whole,
        "numeric": is_numeric(array),
    }


def _window(plane: Array, cell: tuple[int, int], size: tuple[int, int], summary: Summary) -> Json:
    top, left = (
        max(0, min(index // count * count, length - count))
        for index, count, length in zip(cell, size, plane.shape, strict=True)
    )
    window = plane[top : top + size[0], left : left + size[1]]
    values = as_real(window) if is_numeric(window) else np.zeros(window.shape)
    return {
        "rows": list(range(top, top + window.shape[0])),
        "columns": list(range(left, left + window.shape[1])),
        "shades": _shades(values, summary),
        "texts": [[cell_text(value) for value in row] for row in window],
    }


def _blocks(plane: Array, summary: Summary) -> Json:
    """Each block shows its most extreme value, so a single NaN cannot get lost."""
    height, width = (-(-n // most) for n, most in zip(plane.shape, _MOST_BLOCKS, strict=True))
    rows, columns = range(0, plane.shape[0], height), range(0, plane.shape[1], width)
    values = np.empty((len(rows), len(columns)))
    with np.errstate(invalid="ignore"):
        for n, top in enumerate(rows):
            band = as_real(plane[top : top + height])
            # Reduce along the longer side first, which is where NumPy is fast.
            if width > height:
                high = np.maximum.reduceat(band, columns, axis=1).max(axis=0)
                low = np.minimum.reduceat(band, columns, axis=1).min(axis=0)
            else:
                high = np.maximum.reduceat(band.max(axis=0), columns)
                low = np.minimum.reduceat(band.min(axis=0), columns)
            values[n] = np.where(-low > high, low, high)
    return {
        "rows": list(rows),
        "columns": list(columns),
        "shades": _shades(values, summary),
        "texts": [[number(value) for value in row] for row in values.tolist()],
    }


def _shades(values: Array, summary: Summary) -> list[list[float | None]]:
    """From -1 to 1 on the whole tensor's scale, and `None` where the value is not finite."""
    peak = summary.peak or 1.0
    return [
        [round(value / peak, 3) if math.isfinite(value) else None for value in row]
        for row in values.tolist()
    ]


def _next_bad(array: Array, after: int) -> int:
    """The flat position of the next non-finite element, going round at the end."""
    flat = array.reshape(-1)
    for begin, end in ((after + 1, flat.size), (0, after + 1)):
        for start in range(begin, end, _CHUNK):
            finite = np.isfinite(as_real(flat[start : min(end, start + _CHUNK)]))
            if not finite.all():
                return start + int(finite.argmin())
    return max(after, 0)


def _clamp(at: list[int], shape: tuple[int, ...]) -> list[int]:
    return [max(0, min(index, length - 1)) for index, length in zip(at, shape, strict=True)]


def _flat(at: list[int], shape: tuple[int, ...]) -> int:
    return int(np.ravel_multi_index(at, shape)) if shape else 0
