"""The distribution of a tensor's values, in a few dozen numbers however large it is."""

from __future__ import annotations

from collections import Counter
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from tfinspect.record.printing import cell_text, number
from tfinspect.record.summary import Array, Summary, as_real, is_numeric

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_BINS = 40
_CHUNK = 1 << 16
_MOST_STRINGS = 12


def histogram(array: Array, summary: Summary) -> dict[str, Any]:
    """The bars of a tensor's histogram, as plain data for the view.

    Bars sit at 0, 1, 2 and so on, and `ticks` name some of them, so no value is too large to draw.
    """
    if not is_numeric(array):
        common = Counter(array.reshape(-1).tolist()).most_common(_MOST_STRINGS)
        return _named([cell_text(value) for value, _ in common], [n for _, n in common], summary)
    low, high = summary.min, summary.max
    if low is None or high is None:
        return _named([], [], summary)
    if array.dtype.kind == "b":
        return _named(["False", "True"], [summary.zero, summary.size - summary.zero], summary)
    if low >= high:
        return _named([number(low)], [summary.size - summary.non_finite], summary)
    if array.dtype.kind in "iu" and high - low < _BINS:
        bins = int(high - low) + 1
        labels = [number(low + offset, 12) for offset in range(bins)]
        return _named(labels, _count(array, low, high, bins, summary), summary)
    fractions = np.linspace(0, 1, _BINS + 1)
    edges = (low * (1 - fractions) + high * fractions).tolist()
    digits = next((d for d in range(3, 17) if number(low, d) != number(edges[4], d)), 17)
    names = [number(edge, digits) for edge in edges]
    return {
        "counts": _count(array, low, high, _BINS, summary),
        "labels": [f"{names[n]} to {names[n + 1]}" for n in range(_BINS)],
        "ticks": [{"at": n - 0.5, "text": names[n]} for n in (0, _BINS // 2, _BINS)],
        "special": _special(summary),
    }


def figure(array: Array, summary: Summary, title: str) -> Figure:
    """The histogram as a Plotly figure, with the non-finite values' bars to its right."""
    from plotly.graph_objects import Figure

    bars = histogram(array, summary)
    counts, special = bars["counts"], bars["special"]
    places = [len(counts) + 2 * n + 1 for n in range(len(special))]
    names = [bar["label"] for bar in special]
    drawn = Figure()
    drawn.add_bar(
        name="finite",
        x=list(range(len(counts))),
        y=counts,
        hovertext=[_plain(label) for label in bars["labels"]],
        marker_color="#5b9bd9",
    )
    if special:
        drawn.add_bar(
            name="non-finite",
            x=places,
            y=[bar["count"] for bar in special],
            hovertext=names,
            # The outline keeps one NaN among millions in sight.
            marker={"color": "#d32f2f", "line": {"color": "#d32f2f", "width": 2}},
        )
    drawn.update_traces(width=0.9, hovertemplate="%{hovertext}: %{y:,}<extra></extra>")
    drawn.update_xaxes(
        tickvals=[tick["at"] for tick in bars["ticks"]] + places,
        ticktext=[_plain(tick["text"]) for tick in bars["ticks"]] + names,
    )
    drawn.update_layout(title=_plain(title), yaxis_title="elements", showlegend=False)
    return drawn


def _plain(text: str) -> str:
    """Escape a label. Plotly reads a few HTML tags, but a user's strings must stay text."""
    return escape(text, quote=False)


def _named(labels: list[str], counts: list[int], summary: Summary) -> dict[str, Any]:
    """A histogram with one bar for each label."""
    every = max(1, -(-len(labels) // 6))
    ticks = [{"at": n, "text": labels[n]} for n in range(0, len(labels), every)]
    return {"counts": counts, "labels": labels, "ticks": ticks, "special": _special(summary)}


def _special(summary: Summary) -> list[dict[str, Any]]:
    counts = (("−∞", summary.neginf), ("+∞", summary.posinf), ("NaN", summary.nan))
    return [{"label": label, "count": count} for label, count in counts if count]


def _count(array: Array, low: float, high: float, bins: int, summary: Summary) -> list[int]:
    """How many finite values fall into each bin.

    This is several times faster than `np.histogram`, which also overflows on the widest ranges.
    """
    flat = array.reshape(-1)
    counts = np.zeros(bins + 1, np.int64)
    unit = max(abs(low), abs(high))
    scale = bins / (high / unit - low / unit)
    for start in range(0, flat.size, _CHUNK):
        chunk = as_real(flat[start : start + _CHUNK])
        if summary.non_finite and not (finite := np.isfinite(chunk)).all():
            chunk = chunk[finite]
        if chunk.dtype == np.float32 and 1e-30 < high - low < 1e30:
            position: Array = chunk - np.float32(low)
            position *= np.float32(bins / (high - low))
        else:
            position = (np.divide(chunk, unit, dtype=np.float64) - low / unit) * scale
        # A value that was recomputed, or read from a file, may stray from its summary.
        places = np.clip(position.astype(np.intp), 0, bins)
        counts += np.bincount(places, minlength=bins + 1)
    counts[bins - 1] += counts[bins]  # The maximum belongs to the last bin.
    return [int(count) for count in counts[:bins]]
