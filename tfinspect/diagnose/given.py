"""A faulty row as the user gave it: a frame's cells, a text or an image."""

import contextlib

import numpy as np

from tfinspect.diagnose import samples, words
from tfinspect.record import Array, Dump, Finding, NotKeptError, as_real
from tfinspect.record.scan import CELLS_MOST, TEXT_MOST, GivenRow

_CHANNELS = (1, 3, 4)
_SIDE_LEAST = 4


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
    for dump in finding.recorded.dumps:
        if dump.node_name.startswith("record") and dump.phase == "input" and image is None:
            image = _image_in_record(dump)
        if not dump.node.is_given or (row := _row_of(dump, finding.rows[0])) is None:
            continue
        if row.dtype.hasobject:
            words_of_row = (word.decode(errors="replace") for word in row.flat)
            text = text or " ".join(words_of_row)[:TEXT_MOST]
        elif _is_image(row):
            image = np.atleast_3d(row) if image is None else image
        elif row.ndim < 2:
            names = [f"{dump.node_name}[{at}]" for at in range(row.size)]
            values = map(words.number, as_real(row).ravel()[:CELLS_MOST].tolist())
            numbers += zip(names if row.size > 1 else [dump.node_name], values, strict=False)
    sample = evidence.samples[0] if evidence and evidence.samples else None
    sources = evidence and (evidence.sources or evidence.labels)
    shown = cells or tuple(numbers[:CELLS_MOST])
    return GivenRow(sample, sources[0] if sources else None, shown, text, image)


def _row_of(dump: Dump, row: int) -> Array | None:
    is_of_batch = "/" not in dump.node_name and not dump.node_name.startswith("record")
    if dump.shape and row < dump.shape[0] and is_of_batch:
        with contextlib.suppress(NotKeptError):
            return np.asarray(dump.get_tensor()[row : row + 1]).reshape(dump.shape[1:])
    return None


def _image_in_record(dump: Dump) -> Array | None:
    """Where maps ran on a whole batch, they are replayed with the faulty row in front."""
    with contextlib.suppress(NotKeptError):
        if len(dump.shape) in (3, 4) and dump.summary.size and dump.dtype != "string":
            picture = dump.get_tensor()[0] if len(dump.shape) == 4 else dump.get_tensor()
            return picture if _is_image(picture) else None
    return None


def _is_image(row: Array) -> bool:
    return row.ndim == 3 and row.shape[-1] in _CHANNELS and min(row.shape[:2]) >= _SIDE_LEAST
