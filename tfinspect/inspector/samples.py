"""The user's data in the view: an error's faulty row, and the table of all bad samples."""

import base64
from collections.abc import Hashable

import numpy as np

from tfinspect import diagnose, history
from tfinspect.diagnose.samples import in_order
from tfinspect.diagnose.words import counted
from tfinspect.inspector import kernel, text
from tfinspect.inspector.text import Json
from tfinspect.inspector.verdict import describe, may_blame_samples, place
from tfinspect.record import Array, Finding, Step, as_real
from tfinspect.record.printing import number
from tfinspect.record.scan import BadSample, ScanProgress
from tfinspect.run import Run

_MOST_ROWS = 500
_LONGEST_SIDE = 256
_MAGENTA = (255, 0, 255)


class SampleSearch:
    """The "Find all bad samples" button of one run, which scans the data of its faulty call.

    One thread scans, while others read how far it has got, or cancel it.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.progress: ScanProgress | None = None
        """`None` unless a scan is running."""
        self._scans = 0
        """How many have given a table."""
        self._table: Json | None = None
        self._cancelled = False
        self.offered: Step | None = None
        """The step whose call's data the views were last told they can scan."""

    @property
    def revision(self) -> Hashable:
        step = self.offered
        return self.progress, self._scans, step and self._run.source.can_scan(step)

    def describe(self) -> Json:
        self.offered = self._faulty_step()
        has_own_table, progress = is_scan(self._run) and not self._run.source.active, self.progress
        return {
            "possible": self.offered is not None,
            "progress": progress
            and {"batches": progress.batches, "total": progress.total, "bad": progress.bad_samples},
            # It changes whenever the table does.
            "table": f"{self._run.ignored}" if has_own_table else self._scans,
        }

    def table(self) -> Json | None:
        """What the latest scan found. A run that is itself a scan needs no other."""
        return _table(self._run, None) if is_scan(self._run) else self._table

    def scan(self) -> None:
        """Scan from the last good weights, since on ruined ones every sample fails alike."""
        run, step, latest = self._run, self._faulty_step(), history.last()
        if step is None:
            raise RuntimeError(
                "The model or its data is no longer at hand. Call tfinspect.scan(model, x, y)."
            )
        self._cancelled, self.progress = False, ScanProgress(0, None, 0)
        try:
            scan = run.source.scan(step, self._note)
            self._table = _table(scan, step.owner.last_good.get(step.number))
            self._scans += 1
        finally:
            # The scan is a run too, but a click must not change what `last()` means.
            if latest is not None and latest is not history.last():
                history.add(latest)
            self.progress = None

    def cancel(self) -> None:
        self._cancelled = True

    def _note(self, progress: ScanProgress) -> bool:
        self.progress = progress
        return not self._cancelled

    def _faulty_step(self) -> Step | None:
        """The step whose call's data can be scanned, if a sample may be to blame."""
        source, lead = self._run.source, self._run.lead
        if lead is None or lead.recorded is None or source.active:
            return None
        return lead.recorded if may_blame_samples(lead) and source.can_scan(lead.recorded) else None


def is_scan(run: Run) -> bool:
    return any(call.scan for call in run.calls)


def _table(scan: Run, start: int | None) -> Json:
    """A scan's bad samples. It ran on the weights from before step `start`, or the model's own."""
    errors = scan.known_errors
    found = in_order(errors)
    places = {id(error): _place(error, scan) for error in errors}
    return {
        "summary": _summary(scan, start, len({(one.sample, one.source) for one, _ in found})),
        "unwatched": " ".join(scan.unwatched),
        "rows": [_row(one, places[id(error)]) for one, error in found[:_MOST_ROWS]],
        "more": max(0, len(found) - _MOST_ROWS),
        "python": f"{kernel.python_for(scan)}.bad_samples()",
    }


def _summary(scan: Run, start: int | None, bad: int) -> str:
    results = [call.scan for call in scan.calls if call.scan]
    rows = sum(result.rows for result in results)
    count = counted(bad, "bad sample") if bad else "No bad sample"
    weights = "that the model had at the scan" if start is None else f"from before step {start}"
    sentences = [f"{count} among {rows:,}, on the weights {weights}."]
    if whole := sum(tally.whole_batches for result in results for tally in result.tallies):
        batches = "1 batch" if whole == 1 else f"{whole:,} batches"
        sentences.append(f"{batches} failed with no single sample to blame.")
    return " ".join(filter(None, [*sentences, *map(diagnose.outcome, scan.calls)]))


def _place(error: Finding, scan: Run) -> str:
    """Where an error was born, for the table. Its title would name the first sample's step."""
    otherwise = "Arrives with the batch" if error.phase == "input" else "Origin unknown"
    return place(describe(error, scan)) or otherwise


def _row(one: BadSample, error: str) -> Json:
    return {
        "sample": one.sample,
        "source": one.source,
        "column": ", ".join(map(str, one.columns)) or None,
        "value": None if one.value is None else number(one.value),
        "error": error,
    }


def row_needs_replay(finding: Finding) -> bool:
    """Whether the batch's values were let go, so that `faulty_row` has to recompute them."""
    dumps = finding.recorded.dumps if finding.recorded else ()
    return any(dump.step.source.would_recompute(dump) for dump in dumps if dump.phase == "input")


def faulty_row(finding: Finding) -> Json | None:
    """An error's first faulty row as it was given: its cells, a text, or an image."""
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
        f"{counted(count, 'non-finite pixel')}, in magenta" if count else "",
    ]
    return {
        "height": bad.shape[0],
        "width": bad.shape[1],
        "rgb": base64.b64encode(pixels.tobytes()).decode(),
        "caption": ", ".join(filter(None, facts)),
    }


def _black_and_white(least: float, greatest: float) -> tuple[float, float]:
    """The values to draw as black and as white: 0 and 1, 0 and 255, or the image's own range."""
    if least >= 0 and greatest <= 1:
        return 0, 1
    # Values that stay this low would all be black on the scale of bytes.
    if least >= 0 and 16 < greatest <= 255:
        return 0, 255
    return min(least, 0), max(greatest, 0)
