"""The tensor pane: what is known of the selected dump, and a heatmap of its value."""

import math
from collections.abc import Iterable

import numpy as np

from tfinspect.inspector import text
from tfinspect.inspector.inspection import Inspection
from tfinspect.inspector.text import Json
from tfinspect.inspector.tree import Tree
from tfinspect.inspector.verdict import source
from tfinspect.record import Array, Dump, Summary, as_real, is_numeric
from tfinspect.record.printing import cell_text, number
from tfinspect.run import Run

_MOST_LINKS = 12
_CHUNK = 1 << 18
_MOST_ROWS, _MOST_COLUMNS = 8, 24
_MOST_BLOCKS = (48, 96)


def tensor(inspection: Inspection, tree: Tree, dump: Dump) -> Json:
    """All of the pane that needs only the summary, and so is ready at once."""
    run, carriers = inspection.run, tree.carriers
    element = tree.trail.get(dump.index)
    siblings = tree.outline.item_of[dump.index].dumps
    position = siblings.index(dump)
    # The way to the harm comes first, so that it is never among those left out.
    consumers = sorted(dump.consumers, key=lambda consumer: consumer.index not in carriers)
    return {
        "dump": dump.index,
        "visit": inspection.links_followed,
        "name": dump.tensor_name,
        "op": dump.op_type,
        "layer": dump.layer_path,
        "shape": dump.shape,
        "element": element if element and len(element) == len(dump.shape) else None,
        "type": f"{text.shape(dump.shape)} {dump.dtype}",
        "statistics": _statistics(dump),
        "non_finite": dump.summary.non_finite > 0,
        "source": source(dump.node.site),
        "inputs": _links(run, dump, dump.inputs, carriers),
        "consumers": _links(run, dump, consumers, carriers),
        "loop": _loop(siblings, position) if len(siblings) > 1 else None,
        "python": _expression(inspection, dump),
    }


def _statistics(dump: Dump) -> list[Json]:
    summary = dump.summary
    if dump.dtype == "string" or summary.size == 0:
        return [{"name": "elements", "value": f"{summary.size:,}", "bad": False}]

    def counted(name: str, count: int) -> Json:
        percent = 100 * count / summary.size
        shown = "<0.1" if percent < 0.1 else ">99.9" if 99.9 < percent < 100 else f"{percent:.3g}"
        value = f"{count:,} ({shown}%)" if count else "0"
        return {"name": name, "value": value, "bad": count > 0 and name != "zero"}

    counts = [counted("NaN", summary.nan)]
    if summary.inf:
        signed = (("+∞", summary.posinf), ("−∞", summary.neginf))
        counts += [counted(name, count) for name, count in signed if count]
    else:
        counts.append(counted("±∞", 0))
    moments = {"min": summary.min, "max": summary.max, "mean": summary.mean, "std": summary.std}
    of = " |z|" if "complex" in dump.dtype else ""
    return [
        *counts,
        counted("zero", summary.zero),
        *({"name": k + of, "value": number(v), "bad": False} for k, v in moments.items()),
    ]


def _links(run: Run, beside: Dump, dumps: Iterable[Dump], carriers: frozenset[int]) -> Json:
    distinct = list(dict.fromkeys(dumps))
    return {
        "links": [
            {
                "dump": dump.index,
                "label": text.link_label(dump, beside),
                "name": dump.tensor_name,
                "badges": text.badges([dump]),
                "ignored": run.is_ignored(dump.layer_path),
                "carrier": dump.index in carriers,
            }
            for dump in distinct[:_MOST_LINKS]
        ],
        "more": max(0, len(distinct) - _MOST_LINKS),
    }


def _loop(dumps: list[Dump], position: int) -> Json:
    bad = next((dump.index for dump in dumps if dump.summary.non_finite), None)
    counts = dumps[position].iterations or (position,)
    return {
        "label": ", ".join(map(str, counts)),
        "count": len(dumps),
        "previous": dumps[position - 1].index if position else None,
        "next": dumps[position + 1].index if position + 1 < len(dumps) else None,
        "first_bad": None if bad == dumps[position].index else bad,
    }


def _expression(inspection: Inspection, dump: Dump) -> str | None:
    """Python that gives the dump's value, for Copy as Python."""
    steps = inspection.run.steps
    if dump.step not in steps:
        return None
    return f"{inspection.python}.steps[{steps.index(dump.step)}].dumps[{dump.index}].get_tensor()"


def heatmap(
    array: Array,
    summary: Summary,
    columns: int,
    at: list[int] | None = None,
    axes: list[int] | None = None,
    next_bad: bool = False,
    whole: bool = False,
) -> Json | None:
    """A window of `columns` columns on the slice along `axes` that holds the element `at`.

    By default that is the first non-finite element, and with `next_bad` the next one after `at`.
    With `whole`, the whole slice is drawn in blocks. An empty tensor gives `None`.
    """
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
    """A whole slice as a small grid. Each block has its most extreme value, so no NaN is lost."""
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
