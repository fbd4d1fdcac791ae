"""The Layers tab: one statistic for all layers over the steps, and one layer's histograms.

A call may have statistics for thousands of steps. They are binned here, into as many columns as a
chart can show, so an answer has the same size however long the training was.
"""

import base64
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.inspector.overview import call_names
from tfinspect.inspector.text import Json
from tfinspect.record import Array, Call, Finding, layer_name
from tfinspect.record.layers import BINS, STATISTICS, LayerStep
from tfinspect.record.printing import number
from tfinspect.run import Run

_MOST_COLUMNS = 64
_VALUE_BINS = 40
_FRACTIONS = ("zero", "non_finite")
_SIGNED = ("mean", "min", "max")
_DECADES = (2, 6)
"""How far a size is from the typical one when it gets the fullest colour: at least, and at most."""
_MIN, _MAX, _NON_FINITE = map(STATISTICS.index, ("min", "max", "non_finite"))


class LayersTab:
    """Whether the tab is in front, and which call, statistic and layer it shows."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open, self._statistic = False, "std"
        self._call: Call | None = None
        self._layer: str | None = None
        self._step: int | None = None
        """The step of the warning whose link was followed last."""
        self._links_followed = 0

    @property
    def call(self) -> Call | None:
        """The call that the user chose or else the latest, by preference one that trained."""
        calls = self._calls()
        if self._call in calls:
            return self._call
        trained = [call for call in calls if call.kind in ("fit", "function")]
        return next(reversed(trained or calls), None)

    def choose(
        self,
        open: bool | None = None,
        call: int | None = None,
        statistic: str | None = None,
        layer: str | None = None,
    ) -> None:
        if open is not None:
            self._open = open
        if call is not None:
            self._call = self._run.calls[call]
        self._statistic, self._layer = statistic or self._statistic, layer or self._layer

    def go_to(self, finding: Finding) -> None:
        """Show a finding's layer: in this tab or, after a comparison, among the differences."""
        alike = (c for c in self._calls() if (c.model, c.kind) == (finding.model, finding.call))
        owners = sorted(alike, key=lambda c: any(x.kind == finding.kind for x in c.concerns))
        self._call = finding.recorded.owner if finding.recorded else next(reversed(owners), None)
        self._open = finding.kind != "difference"
        self._layer, self._step = finding.layer_path, finding.step
        if finding.kind == "no_gradient":
            self._statistic = "gradient_norm"
        self._links_followed += 1

    def describe(self) -> Json | None:
        if (call := self.call) is None:
            return None
        run, numbers = self._run, list(call.layer_steps)
        names, calls = call_names(run.calls), self._calls()
        recorded = {step.number for step in run.source.steps if step.owner is call}
        return {
            "open": self._open,
            "calls": [
                {"call": place, "label": f"{name.rstrip(',')} of {each.model}"}
                for place, (each, name) in enumerate(names.items())
                if each in calls
            ],
            "call": list(names).index(call),
            "statistic": self._statistic,
            "layer": self._layer,
            "step": self._step,
            "visit": self._links_followed,
            "unmeasured": len(recorded.difference(numbers)),
            "revision": f"{len(numbers)} {max(numbers, default=0)}",
        }

    def measure(self) -> None:
        """Add the call's recorded steps to its statistics. Each is run again for that, once."""
        call = self.call
        for step in self._run.steps:
            if step.owner is call:
                self._run.source.measure_layers(step)

    def _calls(self) -> list[Call]:
        recorded = {step.owner for step in self._run.source.steps}
        return [call for call in self._run.calls if call.layer_steps or call in recorded]


class _Steps(NamedTuple):
    """A call's measured steps in order, as they were at one moment of its training."""

    numbers: list[int]
    steps: list[LayerStep]

    @classmethod
    def of(cls, call: Call) -> "_Steps":
        measured = call.layer_steps.copy()
        return cls(numbers := sorted(measured), [measured[n] for n in numbers])

    @property
    def columns(self) -> list[range]:
        """The positions of the steps that share each column."""
        count = len(self.steps)
        width = max(1, math.ceil(count / _MOST_COLUMNS))
        return [range(start, min(start + width, count)) for start in range(0, count, width)]

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The first and the last step of each column."""
        return [(self.numbers[column[0]], self.numbers[column[-1]]) for column in self.columns]

    def table(self, statistic: str) -> tuple[list[str], Array]:
        """All layers, and a statistic by step and layer. It is NaN where a layer has none, and
        infinite where the statistic or the layer's output was not finite."""
        wanted, rows = [STATISTICS.index(statistic), _NON_FINITE], dict[str, int]()
        # A branch in the user's code may leave layers out of some steps.
        blocks = []
        for paths, alike in itertools.groupby(self.steps, key=lambda step: step.paths):
            places = [rows.setdefault(path, len(rows)) for path in paths]
            blocks.append((places, np.stack([step.statistics[:, wanted].T for step in alike])))
        values, start = np.full((len(self.steps), len(rows)), np.nan, np.float32), 0
        for places, block in blocks:
            marked = _marked(block[:, 0], block[:, 1], statistic)
            values[start : start + len(block), places] = marked
            start += len(block)
        return list(rows), values


def grid(call: Call, statistic: str) -> Json | None:
    """The heatmap of layers by steps. `None` if no step has been measured."""
    measured = _Steps.of(call)
    paths, values = measured.table(statistic)
    if not paths:
        return None
    chosen = _most_unusual(values, statistic, measured.columns)
    cells = np.take_along_axis(values, chosen, axis=0).T.astype(np.float64)
    shades, scale = _shades(cells, statistic)
    return {
        "statistic": statistic,
        "paths": paths,
        "names": unique_names(paths),
        "spans": measured.spans,
        "values": _packed(cells),
        "shades": _packed(shades),
        "scale": scale,
    }


def history(call: Call, path: str, statistic: str) -> Json:
    """One layer over the columns of `grid`: its histograms, and all statistics of each cell."""
    measured = _Steps.of(call)
    statistics = np.full((len(measured.steps), len(STATISTICS)), np.nan)
    counts = np.zeros((len(measured.steps), BINS))
    row = 0
    for position, step in enumerate(measured.steps):
        if step.paths[row : row + 1] != (path,):
            if path not in step.paths:
                continue
            row = step.paths.index(path)
        statistics[position], counts[position] = step.statistics[row], step.histograms[row]
    values = _marked(
        statistics[:, STATISTICS.index(statistic)], statistics[:, _NON_FINITE], statistic
    )
    chosen = _most_unusual(values[:, None], statistic, measured.columns)[:, 0].tolist()
    return {
        "path": path,
        "spans": measured.spans,
        "cells": [
            {"step": measured.numbers[position], "statistics": _statistics(statistics[position])}
            for position in chosen
        ],
        "histograms": _histograms(statistics, counts, measured.columns),
    }


def unique_names(paths: Sequence[str]) -> list[str]:
    """Each layer's name, or its path if another has that name too."""
    names = [layer_name(path) or path for path in paths]
    counts = Counter(names)
    return [name if counts[name] == 1 else path for name, path in zip(names, paths, strict=True)]


def _marked(values: Array, non_finite: Array, statistic: str) -> Array:
    """Infinite where the output was not finite: the statistic of the rest would look sound."""
    return values if statistic == "non_finite" else np.where(non_finite > 0, np.inf, values)


def _most_unusual(values: Array, statistic: str, columns: list[range]) -> Array:
    """For each column and layer, the position of the step furthest from that layer's mean.

    So a spike or a collapse of one step stays in the picture. Sizes are compared by their logs.
    """
    finite = np.isfinite(values)
    scaled = np.where(finite, values, 0)
    if statistic not in (*_FRACTIONS, *_SIGNED):
        scaled = np.log10(np.maximum(scaled, 1e-37))
    usual = scaled.sum(axis=0, dtype=np.float64, where=finite) / np.maximum(finite.sum(axis=0), 1)
    distance = np.abs(scaled - usual)
    distance[np.isnan(values)], distance[np.isinf(values)] = -1, np.inf
    chosen = [c.start + distance[c.start : c.stop].argmax(axis=0) for c in columns]
    return np.array(chosen, np.intp).reshape(len(columns), values.shape[1])


def _shades(cells: Array, statistic: str) -> tuple[Array, list[str | None]]:
    """A shade from -1 to 1 for each finite cell, and the values that -1, 0 and 1 stand for."""
    if statistic in _FRACTIONS:
        return cells, [None, "0", "100%"]
    sizes = np.abs(cells[np.isfinite(cells) & (cells != 0)])
    if not sizes.size:
        return (
            (cells, [None, "0", None]) if statistic in _SIGNED else (cells - 1, ["0", None, None])
        )
    typical, peak = float(np.median(sizes)), float(sizes.max())
    if statistic in _SIGNED:
        shades = np.arcsinh(cells / typical) / math.asinh(peak / typical)
        return shades, [number(-peak, 2), "0", number(peak, 2)]
    reach = float(np.clip(np.abs(np.log10(sizes / typical)).max(), *_DECADES))
    with np.errstate(divide="ignore", invalid="ignore"):
        shades = np.clip(np.log10(cells / typical) / reach, -1, 1)
    low, high = (number(typical * 10 ** (side * reach), 2) for side in (-1, 1))
    return shades, [f"≤ {low}", number(typical, 2), f"≥ {high}"]


def _statistics(row: Array) -> list[Json]:
    """Those that the layer has, as the tensor pane prints its own."""
    return [
        {
            "name": name.replace("_", " ").replace("non ", "non-"),
            "value": _value_text(name, value),
            "bad": math.isinf(value) or name == "non_finite",
        }
        for name, value in zip(STATISTICS, row.tolist(), strict=True)
        if not math.isnan(value) and (name != "non_finite" or value)
    ]


def _value_text(statistic: str, value: float) -> str:
    if statistic in _FRACTIONS:
        return f"{number(100 * value)}%"
    return "NaN or ∞" if math.isinf(value) else number(value)


def _histograms(statistics: Array, counts: Array, columns: list[range]) -> Json | None:
    """The steps' histograms, each over its own range, moved onto one axis and joined by column."""
    totals = counts.sum(axis=1, keepdims=True)
    has_values = np.isfinite(statistics[:, [_MIN, _MAX]]).all(axis=1) & (totals[:, 0] > 0)
    if not has_values.any():
        return None
    low, high = (statistics[has_values][:, [column]] for column in (_MIN, _MAX))
    edges, is_log = _edges(low, high)
    # The place of each edge among a step's own bins. A constant output is in just one bin.
    with np.errstate(divide="ignore", invalid="ignore"):
        places = BINS * np.where(
            high > low, np.clip((edges - low) / (high - low), 0, 1), edges > low
        )
    places[:, 0], places[:, -1] = 0, BINS
    own = counts[has_values] / totals[has_values]
    bins = np.minimum(places.astype(np.intp), BINS - 1)
    before, within = (np.take_along_axis(part, bins, 1) for part in (own.cumsum(1) - own, own))
    fractions = np.zeros((len(counts), _VALUE_BINS))
    fractions[has_values] = np.diff(before + within * (places - bins), axis=1)
    starts = [column.start for column in columns]
    steps = np.maximum(np.add.reduceat(has_values.astype(int), starts), 1)
    joined = np.add.reduceat(fractions, starts).clip(0) / steps[:, None]
    return {
        "edges": [number(edge) for edge in edges.tolist()],
        "log": is_log,
        "fractions": joined.T.round(5).tolist(),
    }


def _edges(low: Array, high: Array) -> tuple[Array, bool]:
    """Bins over all the steps' ranges, and whether they grow with the distance from 0.

    They do if the output's size changes a hundredfold, or its small steps would share one bin.
    """
    least, most = float(low.min()), float(high.max())
    if least == most:
        spare = abs(least) or 1.0
        return np.linspace(least - spare, most + spare, _VALUE_BINS + 1), False
    sizes = np.maximum(np.abs(low), np.abs(high))
    unit = float(sizes[sizes > 0].min())
    if sizes.max() < 100 * unit:
        return np.linspace(least, most, _VALUE_BINS + 1), False
    ends = math.asinh(least / unit), math.asinh(most / unit)
    return unit * np.sinh(np.linspace(*ends, _VALUE_BINS + 1)), True


def _packed(values: Array) -> str:
    """Little-endian float32 in base64: far quicker than JSON's numbers, which also lack NaN."""
    return base64.b64encode(np.ascontiguousarray(values, "<f4").tobytes()).decode()
