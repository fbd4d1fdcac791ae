"""An error's first faulty row as it was given: a frame's cells, a text, or an image."""

import base64

import numpy as np

from tfinspect import diagnose
from tfinspect.inspector import text
from tfinspect.inspector.text import Json
from tfinspect.record import Array, Finding, as_real
from tfinspect.record.printing import number

_LONGEST_SIDE = 256
_MAGENTA = (255, 0, 255)


def would_recompute(finding: Finding) -> bool:
    dumps = finding.recorded.dumps if finding.recorded else ()
    return any(dump.step.source.would_recompute(dump) for dump in dumps if dump.phase == "input")


def given(finding: Finding) -> Json | None:
    row = diagnose.given_row(finding)
    if row is None or not finding.rows or not (row.cells or row.text or row.image is not None):
        return None
    cells = [
        {"name": name, "value": value, "bad": position in row.at_fault}
        for position, (name, value) in enumerate(row.cells)
    ]
    batch_row = f"Row {finding.rows[0]} of the batch"
    return {
        "title": batch_row if row.sample is None else f"Sample {row.sample}",
        "source": row.source,
        "cells": sorted(cells, key=lambda cell: not cell["bad"]),
        "text": row.text,
        "image": None if row.image is None else picture(row.image),
    }


def picture(image: Array) -> Json:
    """RGB bytes for a canvas. A large image is thinned, but loses no non-finite pixel."""
    values = as_real(image).astype(np.float64)
    finite = np.isfinite(values)
    good = values[finite]
    least, greatest = (good.min(), good.max()) if good.size else (0.0, 0.0)
    low, high = _black_and_white(least, greatest)
    stride = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    bad = ~finite.all(axis=2)
    count = int(bad.sum())
    for axis in (0, 1):
        bad = np.logical_or.reduceat(bad, range(0, bad.shape[axis], stride), axis=axis)
    shades = (np.where(finite, values, low)[::stride, ::stride, :3] - low) / (high - low)
    pixels = np.broadcast_to(np.rint(255 * shades), (*bad.shape, 3)).astype(np.uint8)
    pixels[bad] = _MAGENTA
    facts = [
        text.shape(image.shape),
        f"from {number(least)} to {number(greatest)}" if good.size else "",
        f"{text.plural(count, 'non-finite pixel')}, in magenta" if count else "",
    ]
    return {
        "height": bad.shape[0],
        "width": bad.shape[1],
        "rgb": base64.b64encode(pixels.tobytes()).decode(),
        "caption": ", ".join(filter(None, facts)),
    }


def _black_and_white(least: float, greatest: float) -> tuple[float, float]:
    """The usual range that the values fit, or else their own."""
    if least >= 0 and greatest <= 1:
        return 0, 1
    # Values that stay this low would all be black on the scale of bytes.
    if least >= 0 and 16 < greatest <= 255:
        return 0, 255
    return min(least, 0), max(greatest, 0)
