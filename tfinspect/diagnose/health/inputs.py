"""Inputs that the model's first ops leave unscaled, or round away."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tfinspect.diagnose import words
from tfinspect.diagnose.health.checkup import Checkup, root_mean_square
from tfinspect.diagnose.health.sources import batch_values, source
from tfinspect.record import Array, Dump, Finding

UNIT_SCALE = (0.01, 10.0)
"""The sizes between which inputs count as scaled well enough."""
LOST_VARIANCE = 0.5
"""The fraction of a column's variance that the error of rounding must reach."""
FEWEST_ROWS = 8

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


def unadapted_normalization(checkup: Checkup) -> Iterator[Finding]:
    """A `Normalization` subtracts 0 and divides by 1, though its inputs need scaling."""
    for dump in checkup.latest.dumps:
        is_normalization = checkup.call.layers.get(dump.layer_path or "") == "Normalization"
        if not is_normalization or (dump.op_type, dump.phase) != ("RealDiv", "forward"):
            continue
        centred, spread = dump.inputs
        if centred.op_type != "Sub" or centred.inputs[1].summary.peak != 0:
            continue
        size = root_mean_square(dump.summary)
        is_far = size > UNIT_SCALE[1] or 0 < size < UNIT_SCALE[0]
        if spread.summary.min == spread.summary.max == 1 and is_far:
            yield checkup.warning(
                "odd_input",
                "Normalization that was never adapted",
                dump,
                f"Its inputs run from {dump.summary.min:.3g} to {dump.summary.max:.3g}, and it "
                "hands them on as they are.",
                "look at where this layer is made: it needs adapt(x) on the training data, or "
                "mean= and variance=.",
                why="its mean is still 0 and its variance 1. Training does not change them.",
            )


def rounded_inputs(checkup: Checkup) -> Iterator[Finding]:
    """A cast to 16 bits leaves little of what tells the samples in a column apart."""
    for cast in checkup.latest.dumps:
        if cast.op_type != "Cast" or cast.dtype not in _SIGNIFICANT_BITS or cast.phase != "forward":
            continue
        part = source(cast)
        if part.dtype in _SIGNIFICANT_BITS or (table := _rows_of(part, checkup)) is None:
            continue
        rounded = _rounded(table, _SIGNIFICANT_BITS[cast.dtype])
        variance = table.var(axis=0)
        is_lost = (variance > 0) & ((table - rounded).var(axis=0) > LOST_VARIANCE * variance)
        if columns := np.flatnonzero(is_lost).tolist():
            given, left = table[:, columns[0]], np.unique(rounded[:, columns[0]])
            gap = 2.0 ** (np.frexp(np.abs(given).max())[1] - _SIGNIFICANT_BITS[cast.dtype])
            warning = checkup.warning(
                "rounded_inputs",
                f"Inputs rounded away in {cast.dtype}",
                cast,
                f"The cast loses most of the variation in {words.listed('column', columns)} of "
                f"{part.node_name}. Column {columns[0]} runs from {given.min():.7g} to "
                f"{given.max():.7g}, and its {len(np.unique(given)):,} different values become "
                f"{len(left):,}.",
                'look at the dtype of this layer: the inputs need "float32" until they are '
                "centred and scaled.",
                why=f"at that size, the numbers of {cast.dtype} are {gap:g} apart.",
            )
            yield replace(warning, cause="precision", columns=tuple(columns))


def _rows_of(part: Dump, checkup: Checkup) -> Array | None:
    """A tensor of the batch from all recorded steps, with its last axis as the columns.

    One batch of ordered data, such as times, may vary far less than the data does.
    """
    if not part.node.is_given:
        return None
    twins = (d for s in checkup.steps for d in s.dumps if d.node_name == part.node_name)
    arrays = [array for array in map(batch_values, twins) if array is not None]
    width = part.shape[-1] if part.shape[1:] else 1
    tables = [a.reshape(-1, width) for a in arrays if a.ndim == 1 or a.shape[-1] == width]
    if sum(map(len, tables)) < FEWEST_ROWS:
        return None
    thinned = [table[:: 1 + table.size // 100_000] for table in tables]
    table = np.concatenate(thinned).astype(np.float64)
    return table if np.isfinite(table).all() else None


def _rounded(values: Array, bits: int) -> Array:
    """The values with only so many significant bits."""
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(mantissas * 2**bits), exponents - bits))
