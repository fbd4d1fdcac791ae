"""Saved runs: one versioned zip of JSON and `.npy` files, as `docs/format.md` describes."""

from tfinspect.record.archive.container import MAX_BYTES, ArchiveError, PathLike
from tfinspect.record.archive.reader import load
from tfinspect.record.archive.writer import save

__all__ = ["MAX_BYTES", "ArchiveError", "PathLike", "load", "save"]
