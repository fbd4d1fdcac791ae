"""A run of `tfinspect.compare` in the view: the difference by layer, and one layer's outputs."""

import math
from dataclasses import replace

import numpy as np

from tfinspect.inspector import text
from tfinspect.inspector.layers import unique_names
from tfinspect.inspector.tensor import heatmap
from tfinspect.inspector.text import Json
from tfinspect.record import Array
from tfinspect.record.comparison import LayerDifference
from tfinspect.record.histogram import histogram
from tfinspect.record.printing import cell_text, number
from tfinspect.record.summary import summarise
from tfinspect.run import Run


def is_comparison(run: Run) -> bool:
    return any(call.comparison for call in run.calls)


def differences(run: Run) -> Json | None:
    """The chart of all layers. It opens at the one to blame, or else the one that adds most."""
    for call in run.calls:
        if (comparison := call.comparison) is None:
            continue
        layers, culprit = comparison.layers, comparison.culprit
        names = unique_names([layer.path for layer in layers])
        blamed = culprit and culprit.layer_path
        first = max(layers, key=lambda d: (d.path == blamed, d.own_difference), default=None)
        return {
            "ours": f'"{call.model}"',
            "theirs": comparison.other,
            "tolerance": comparison.tolerance,
            "blamed": blamed,
            "first": first and first.path,
            "layers": list(map(_bar, layers, names)),
        }
    return None


def _bar(layer: LayerDifference, name: str) -> Json:
    def size(value: float) -> Json:
        return {"size": value if math.isfinite(value) else None, "text": number(value)}

    return {
        "path": layer.path,
        "name": name,
        "partner": layer.partner,
        "whole": size(layer.difference),
        "own": size(layer.own_difference),
    }


def outputs(run: Run, path: str, window: Json) -> Json | None:
    """Both histograms of a layer, and a heatmap of their difference. `None` if it was not kept."""
    layers = (layer for call in run.calls if call.comparison for layer in call.comparison.layers)
    kept = next((layer.outputs for layer in layers if layer.path == path), None)
    if kept is None or not kept.ours:
        return None
    ours, theirs = (array if kept.row is None else array[0, ...] for array in kept.arrays)
    with np.errstate(all="ignore"):
        # Where both sides have the same NaN or infinity, they agree.
        agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        difference = np.where(agree, np.float32(0), ours - theirs)
    summary = summarise(difference)
    if window.get("at") is None:
        largest = np.unravel_index(np.abs(difference).argmax(), difference.shape)
        window = {**window, "at": [int(index) for index in largest]}
    drawn = heatmap(difference, summary, **window)
    assert drawn is not None
    return {
        "path": path,
        "type": text.shape(difference.shape),
        "shape": difference.shape,
        "non_finite": summary.non_finite > 0,
        "row": kept.row,
        "histograms": _on_one_axis(ours, theirs),
        "heatmap": drawn,
        "values": [cell_text(side[tuple(drawn["at"])], 9) for side in (ours, theirs)],
    }


def _on_one_axis(*sides: Array) -> list[Json]:
    """A histogram of each side, with the same bins and the same bars for non-finite values."""
    summaries = [summarise(side) for side in sides]
    low = min((each.min for each in summaries if each.min is not None), default=None)
    high = max((each.max for each in summaries if each.max is not None), default=None)
    drawn = [
        histogram(side, replace(summary, min=low, max=high))
        for side, summary in zip(sides, summaries, strict=True)
    ]
    labels = dict.fromkeys(bar["label"] for each in drawn for bar in each["special"])
    for each in drawn:
        counts = {bar["label"]: bar["count"] for bar in each["special"]}
        each["special"] = [{"label": label, "count": counts.get(label, 0)} for label in labels]
    return drawn
