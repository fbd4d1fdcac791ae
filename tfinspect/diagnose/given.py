"""A faulty row as the user gave it: a frame's cells, a text or an image."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.diagnose import samples, words
from tfinspect.record import Array, Dump, Evidence, Finding, NotKeptError, as_real
from tfinspect.record.scan import CELLS_MOST, TEXT_MOST, GivenRow

_CHANNELS = (1, 3, 4)
_SIDE_LEAST = 4
_RECORD = "record"
"""How the names begin of the tensors that go into a pipeline's maps."""


class _Cell(NamedTuple):
    name: str
    value: str
    at_fault: bool


def given_row(finding: Finding) -> GivenRow | None:
    """The first row of a finding's step that is at fault. `None` if it has no row.

    It works on a saved run too, where the file holds the step's inputs.
    """
    evidence = samples.evidence_of(finding) or Evidence()
    if finding.recorded is None or not finding.rows:
        return None
    inputs = [dump for dump in finding.recorded.dumps if dump.node.is_given]
    records = [dump for dump in inputs if dump.node_name.startswith(_RECORD)]
    batch = [dump for dump in inputs if dump not in records]
    image = next((one for one in map(_image_in_record, records) if one is not None), None)
    text, unmatched = None, list(evidence.given)
    if len(unmatched) == 1 and not unmatched[0][0] and evidence.sources:  # A line of a file.
        text = unmatched.pop()[1]
    cells: list[_Cell] = []
    columns = set(map(str, evidence.columns or ()))
    for name, row in _faulty_rows(finding, batch).items():
        if row.dtype.hasobject:
            text = text or " ".join(word.decode(errors="replace") for word in row.flat)[:TEXT_MOST]
        elif _is_image(row):
            image = np.atleast_3d(row) if image is None else image
        else:
            values = as_real(row)
            own = _take_matching(unmatched, values)
            at_fault = _at_fault(finding, evidence, name, values)
            if own and finding.phase != "input" and not columns.isdisjoint(dict(own)):
                at_fault = np.zeros(values.shape, bool)
                at_fault.flat[: len(own)] = [column in columns for column, _ in own]
            cells += _cells(name, values, own, at_fault)
    cells[:0] = (_Cell(name or "unnamed", value, name in columns) for name, value in unmatched)
    cells = [cells[position] for position in _to_keep([cell.at_fault for cell in cells])]
    sources = evidence.sources or evidence.labels
    return GivenRow(
        sample=evidence.samples[0] if evidence.samples else None,
        source=sources[0] if sources else None,
        cells=tuple((cell.name, cell.value) for cell in cells),
        text=text,
        image=image,
        at_fault=frozenset(position for position, cell in enumerate(cells) if cell.at_fault),
    )


def _take_matching(given: list[tuple[str, str]], values: Array) -> list[tuple[str, str]]:
    """Remove and return the first cells of `given`, if they hold these values.

    `given` has the cells of the user's frames and series, but not which part of the batch each
    became. A part that was passed as a plain array has none.
    """
    cells = given[: values.size]
    if len(cells) < min(values.size, CELLS_MOST):
        return []
    numbers = [_as_number(text) for _, text in cells]
    wanted = values.ravel()[: len(cells)].astype(np.float64)
    if not np.allclose(numbers, wanted, rtol=1e-2, atol=1e-7, equal_nan=True):
        return []
    del given[: len(cells)]
    return cells


def _as_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return {"True": 1.0, "False": 0.0}.get(text, np.nan)


def _at_fault(finding: Finding, evidence: Evidence, part: str, values: Array) -> Array:
    """A mask of the values, in one part of the row, that the error is put down to."""
    origin = finding.dump
    if origin is not None and finding.phase == "input":
        is_other_part = origin.node.is_given and origin.node_name.split("/")[0] != part
        is_other_part = is_other_part and not origin.node_name.startswith(_RECORD)
        return np.asarray(~np.isfinite(values) & (not is_other_part))
    source = finding.trail[0].node_name if finding.trail else None
    if evidence.part is None and source == part and finding.cause in ("data", "empty"):
        # No single cell is to blame, as in a mask of all zeros. The trail ends at one of them.
        return np.asarray(values == values[finding.elements[0][1:]])
    mask, columns = np.zeros(values.shape, bool), evidence.columns or ()
    # A dict's key counts as a column's name, and one error may be put down to several keys.
    if part != evidence.part and not any(part.endswith(f'["{key}"]') for key in columns):
        return mask
    positions = [column for column in columns if isinstance(column, int)]
    if positions and values.ndim and max(positions) < values.shape[-1]:
        mask[..., positions] = True
    else:
        mask[...] = True
    if values.ndim == 1 and positions:
        return mask
    # Of a sequence, or of a part with several columns to its name, only where the value lies.
    holds_it = mask & np.isclose(values.astype(np.float64), evidence.value or 0, atol=0)
    return np.asarray(holds_it) if evidence.value is not None and holds_it.any() else mask


def _cells(part: str, values: Array, own: list[tuple[str, str]], at_fault: Array) -> list[_Cell]:
    """One part of the row. `own` has the names and texts that the user's frame gives its cells."""
    if not values.size:
        return [_Cell(part, "empty", at_fault=False)]
    cells = []
    for position in _to_keep(at_fault.ravel()):
        place = [int(index) for index in np.unravel_index(position, values.shape or (1,))]
        name, text = own[position] if position < len(own) else ("", "")
        name = name or (f"{part}{place}" if values.size > 1 else part)
        text = text or words.number(float(values.flat[position]))
        cells.append(_Cell(name, text, bool(at_fault.flat[position])))
    return cells


def _to_keep(at_fault: Sequence[bool] | Array) -> list[int]:
    """The positions of as many cells as a row may have: those at fault, then the first ones."""
    faulty_first = np.argsort(~np.asarray(at_fault, bool), kind="stable")
    return sorted(faulty_first[:CELLS_MOST].tolist())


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
    """The tensors of a batch whose rows can be shown: dense ones, and ragged with one axis."""
    named, parts = {dump.node_name: dump for dump in batch if dump.shape}, []
    for name, dump in named.items():
        whole = name.removesuffix("/part_0")
        if "/" not in name:
            parts.append(_Part(name, dump))
        elif "/" not in whole and f"{whole}/part_1" in named and f"{whole}/part_2" not in named:
            parts.append(_Part(whole, dump, named[f"{whole}/part_1"]))
    return parts


def _image_in_record(dump: Dump) -> Array | None:
    """The faulty record's picture. Maps on a whole batch are replayed with it in front."""
    with contextlib.suppress(NotKeptError):
        if len(dump.shape) in (3, 4) and dump.summary.size and dump.dtype != "string":
            picture = dump.get_tensor()[0] if len(dump.shape) == 4 else dump.get_tensor()
            return picture if _is_image(picture) else None
    return None


def _is_image(row: Array) -> bool:
    """Whether a row is drawn as a picture. A matrix with too many cells to list is, in grey."""
    has_channels = row.ndim == 3 and row.shape[-1] in _CHANNELS
    is_large_matrix = row.ndim == 2 and row.size > CELLS_MOST
    return (has_channels or is_large_matrix) and min(row.shape[:2]) >= _SIDE_LEAST
