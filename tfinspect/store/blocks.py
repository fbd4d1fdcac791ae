"""Write bytes to a file, without the blocks that an earlier version has too, or that are all 0.

A fresh optimizer's slots are 0, and training touches few rows of a large embedding.
"""

import itertools
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfinspect.record import Array

_BLOCK = 512
_PIECE = _BLOCK << 13
"""So many bytes are compared at a time."""


class File:
    """A temporary file without a name. It goes when the last piece in it does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives on)
        self.close = weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def append(self, data: Array) -> int:
        """Gives where it begins. Nothing reads the file until all of it is written."""
        offset, rest = self._file.seek(0, 2), data.reshape(-1).data
        while rest:
            rest = rest[self._file.write(rest) :]
        return offset

    def read(self, offset: int, size: int) -> Array:
        with self._lock:
            self._file.seek(offset)
            return np.fromfile(self._file, np.uint8, size)


class Piece(NamedTuple):
    """Where some bytes lie."""

    file: File
    offset: int
    size: int
    written: Array | None = None
    """A bit for each block, if not all of them are in the file."""
    base: "Piece | None" = None
    """What has the other blocks. Without it they are 0."""

    def read(self) -> Array:
        if self.written is None:
            return self.file.read(self.offset, self.size)
        data = self.base.read() if self.base else np.zeros(self.size, np.uint8)
        written = np.unpackbits(self.written, count=self.size // _BLOCK).view(bool)
        own = self.file.read(self.offset, int(written.sum()) * _BLOCK)
        data.reshape(-1, _BLOCK)[written] = own.reshape(-1, _BLOCK)
        return data


def write(file: File, data: Array, earlier: Sequence[Piece] = ()) -> list[Piece]:
    """`earlier` is what this gave for an earlier version of the bytes."""
    pieces, compares = list[Piece](), True
    for start, stop in _cuts(data.size):
        part = data[start:stop]
        base = next((each for each in earlier[len(pieces) :][:1] if each.size == part.size), None)
        if compares and part.size >= _BLOCK:
            blocks = part.view(np.uint64).reshape(-1, _BLOCK // 8)
            old = base.read().view(np.uint64).reshape(blocks.shape) if base else 0
            differs = (blocks != old).any(axis=1)
            if not differs.all():
                offset = file.append(part.reshape(-1, _BLOCK)[differs])
                pieces.append(Piece(file, offset, part.size, np.packbits(differs), base))
                continue
            # An embedding's commonest words come first, so only the second piece tells.
            compares = not pieces or pieces[-1].written is not None
        pieces.append(Piece(file, file.append(part), part.size))
    return pieces


def read(pieces: Sequence[Piece]) -> Array:
    data, start = np.empty(sum(piece.size for piece in pieces), np.uint8), 0
    for piece in pieces:
        data[start : start + piece.size] = piece.read()
        start += piece.size
    return data


def _cuts(size: int) -> list[tuple[int, int]]:
    """Pieces of whole blocks, and then what is left over."""
    whole = size - size % _BLOCK
    ends = sorted({*range(0, whole, _PIECE), whole, size})
    return list(itertools.pairwise(ends))
