"""A faulty row as the user gave it: a frame's cells, a text or an image."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.diagnose import samples, words
from tfinspect.record import Array, Dump, Finding, NotKeptError, as_real
from tfinspect.record.scan import CELLS_MOST, TEXT_MOST, GivenRow

_CHANNELS = (1, 3, 4)
_SIDE_LEAST = 4
_RECORD = "record"
"""How the names begin of the tensors that go into a pipeline's maps."""


def given_row(finding: Finding) -> GivenRow | None:
    """The first row of a finding's step that is at fault. `None` if it has no row.

    It works on a saved run too, where the file holds the step's inputs.
    """
    evidence = samples.evidence_of(finding)
    if finding.recorded is None or not finding.rows:
        return None
    cells = evidence.given if evidence else ()
    text = cells[0][1] if len(cells) == 1 and not cells[0][0] else None
    cells, image = () if text else cells, None
    numbers: list[tuple[str, str]] = []
    inputs = [dump for dump in finding.recorded.dumps if dump.node.is_given]
    for dump in inputs:
        if dump.node_name.startswith(_RECORD) and image is None:
            image = _image_in_record(dump)
    batch = [dump for dump in inputs if not dump.node_name.startswith(_RECORD)]
    for name, row in _faulty_rows(finding, batch).items():
        if row.dtype.hasobject:
            words_of_row = (word.decode(errors="replace") for word in row.flat)
            text = text or " ".join(words_of_row)[:TEXT_MOST]
        elif _is_image(row):
            image = np.atleast_3d(row) if image is None else image
        else:
            numbers += _cells(name, row)
    sample = evidence.samples[0] if evidence and evidence.samples else None
    sources = evidence and (evidence.sources or evidence.labels)
    shown = cells or tuple(numbers[:CELLS_MOST])
    return GivenRow(sample, sources[0] if sources else None, shown, text, image)


def _faulty_rows(finding: Finding, batch: Sequence[Dump]) -> dict[str, Array]:
    """By name, the first faulty row of each part of the batch that is known to have it."""
    assert finding.rows
    parts, row = _parts(batch), finding.rows[0]
    counts = {part.row_count for part in parts}
    source = finding.trail[0] if finding.trail else None
    if source is not None and source in batch and source.shape and "/" not in source.node_name:
        if finding.elements[0][:1] not in [(each,) for each in finding.rows]:
            return {}  # The value came from another row, or its tensor has no batch axis.
        counts = {source.shape[0]}
    if len(counts) != 1:
        return {}  # Which of the first axes is the batch's is not known.
    rows = {}
    for part in parts:
        if row < part.row_count and part.row_count in counts:
            with contextlib.suppress(NotKeptError):
                rows[part.name] = part.row(row)
    return rows


class _Part(NamedTuple):
    """A dense tensor of the batch, or a ragged one with the splits between its rows."""

    name: str
    values: Dump
    splits: Dump | None = None

    @property
    def row_count(self) -> int:
        return self.splits.shape[0] - 1 if self.splits else self.values.shape[0]

    def row(self, number: int) -> Array:
        values = self.values.get_tensor()
        if self.splits is None:
            return values[number : number + 1].reshape(values.shape[1:])
        start, end = self.splits.get_tensor()[number : number + 2]
        return values[start:end]


def _parts(batch: Sequence[Dump]) -> list[_Part]:
    """Sparse tensors, those with two ragged axes and replicas' shares are left out."""
    named, parts = {dump.node_name: dump for dump in batch if dump.shape}, []
    for name, dump in named.items():
        whole = name.removesuffix("/part_0")
        if "/" not in name:
            parts.append(_Part(name, dump))
        elif "/" not in whole and f"{whole}/part_1" in named and f"{whole}/part_2" not in named:
            parts.append(_Part(whole, dump, named[f"{whole}/part_1"]))
    return parts


def _cells(name: str, row: Array) -> list[tuple[str, str]]:
    if not row.size:
        return [(name, "empty")]
    places = itertools.islice(np.ndindex(row.shape), CELLS_MOST)
    names = (f"{name}{list(place)}" if row.size > 1 else name for place in places)
    values = map(words.number, as_real(row).ravel()[:CELLS_MOST].tolist())
    return list(zip(names, values, strict=True))


def _image_in_record(dump: Dump) -> Array | None:
    """Where maps ran on a whole batch, they are replayed with the faulty row in front."""
    with contextlib.suppress(NotKeptError):
        if len(dump.shape) in (3, 4) and dump.summary.size and dump.dtype != "string":
            picture = dump.get_tensor()[0] if len(dump.shape) == 4 else dump.get_tensor()
            return picture if _is_image(picture) else None
    return None


def _is_image(row: Array) -> bool:
    """A matrix with too many cells to list is drawn too, in grey."""
    has_channels = row.ndim == 3 and row.shape[-1] in _CHANNELS
    is_large_matrix = row.ndim == 2 and row.size > CELLS_MOST
    return (has_channels or is_large_matrix) and min(row.shape[:2]) >= _SIDE_LEAST
