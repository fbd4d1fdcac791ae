"""Statistics of each layer at one step, and the table that `Run.layers()` makes of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tfinspect.record.node import layer_name
from tfinspect.record.summary import Array

if TYPE_CHECKING:
    import pandas as pd

STATISTICS = (
    *("mean", "std", "min", "max", "zero", "non_finite"),
    *("weight_norm", "gradient_norm", "update_ratio"),
)
"""The first six are of the layer's output. `zero` and `non_finite` are fractions of its elements,
and the others leave out the non-finite ones. What a layer does not have is NaN."""
BINS = 32
WIDTH = len(STATISTICS) + BINS


@dataclass(frozen=True, slots=True)
class LayerStep:
    """The statistics of all layers at one step. They are packed, as a run may keep thousands."""

    paths: tuple[str, ...]
    """The layers, in order of execution."""
    packed: bytes
    """For each layer, its statistics and then its histogram, as little-endian float32."""

    def __post_init__(self) -> None:
        if len(self.packed) != 4 * WIDTH * len(self.paths):
            raise ValueError("the statistics of a step do not fit its layers")

    @classmethod
    def of(cls, paths: Sequence[str], rows: Array) -> LayerStep:
        with np.errstate(over="ignore"):
            return cls(tuple(paths), np.asarray(rows, "<f4").tobytes())

    @property
    def statistics(self) -> Array:
        """A row for each of `paths`, and a column for each of `STATISTICS`."""
        return self._rows[:, : len(STATISTICS)]

    @property
    def histograms(self) -> Array:
        """For each layer, how many outputs fell into each of `BINS` equal bins from min to max."""
        return self._rows[:, len(STATISTICS) :]

    @property
    def size(self) -> int:
        return len(self.packed) + 8 * len(self.paths)

    @property
    def _rows(self) -> Array:
        return np.frombuffer(self.packed, "<f4").reshape(-1, WIDTH)


def to_frame(steps: Iterable[tuple[str, str, int, LayerStep]]) -> pd.DataFrame:
    """A row for each layer of each step. A step comes with its call's kind and model."""
    import pandas as pd

    steps = list(steps)
    rows = [
        (kind, number, layer_name(path), path, model)
        for kind, model, number, step in steps
        for path in step.paths
    ]
    frame = pd.DataFrame(rows, columns=["call", "step", "layer", "layer_path", "model"])
    empty = np.full((0, len(STATISTICS)), math.nan)
    values = np.concatenate([empty, *(step.statistics for *_, step in steps)])
    return frame.assign(**dict(zip(STATISTICS, values.T, strict=True)))
