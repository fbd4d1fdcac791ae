"""The zip file itself: its header, its atomic write, and the refusal of a bad one."""

import io
import json
import os
import secrets
import shutil
import stat
import sys
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]

VERSION = 1
MAX_BYTES = 2 << 30

_HEADER = "tfinspect.json"
_DRAFT = ".tfinspect-{}.part"
_LOCKED_AFTER = 60
_ABANDONED_AFTER = 24 * 3600
"""Seconds without a write after which a draft is removed even where no lock can be had."""
_FOREIGN = "it is a zip file, but not a saved tfinspect run."
# Tensors of floats barely shrink, and deflating them takes many times as long as writing them.
_LARGEST_DEFLATED_ARRAY = 1 << 12
# About how many bytes Python takes for the value that each mark of JSON begins.
_COSTS = {b"{": 200, b"[": 48, b",": 32}
_BYTES_PER_TABLE_BYTE = 10


class ArchiveError(ValueError):
    """A file that `load` refuses. The message names the cause."""


def write(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    large = name.endswith(".npy") and len(data) > _LARGEST_DEFLATED_ARRAY
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    archive.writestr(member, data, zipfile.ZIP_STORED if large else zipfile.ZIP_DEFLATED, 3)


def write_json(archive: zipfile.ZipFile, name: str, data: Any) -> None:
    write(archive, name, json.dumps(data, allow_nan=False, separators=(",", ":")).encode())


@contextmanager
def writing(path: PathLike) -> Iterator[zipfile.ZipFile]:
    """Give a zip file to write to. It is a hidden draft until it is whole, then goes to `path`."""
    target = _expand(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save a run to {target}: it is a folder. Name a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save a run to {target}: it is not a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(_DRAFT.format(secrets.token_hex(8)))
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    try:
        with file:
            is_locked = _lock(file)
            if target.exists():
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                write_json(archive, _HEADER, {"format": "tfinspect", "version": VERSION})
                file.flush()  # From now on, a later save can tell whether this one died.
                yield archive
            file.flush()
            os.fsync(file.fileno())
            if not is_locked:  # Windows cannot rename an open file.
                file.close()
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _lock(file: IO[bytes]) -> bool:
    """Try to take a lock that lasts until the file is closed or its process dies."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:  # Another save holds it, or this file system has no locks.
        return False
    return True


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove what saves have left whose process was killed. It holds batches and weights."""
    for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            status = draft.lstat()
            age = time.time() - status.st_mtime
            # An empty one may have been made a moment ago, and not be locked yet.
            if stat.S_ISREG(status.st_mode) and (status.st_size or age > _LOCKED_AFTER):
                with draft.open("r+b") as file:
                    is_free = _lock(file)
                if is_free or age > _ABANDONED_AFTER:
                    draft.unlink()


class ZipReader:
    """Reads the members of an open zip file, and refuses it once they take over `max_bytes`."""

    def __init__(self, file: io.BufferedReader, max_bytes: int) -> None:
        self._max_bytes, self._spent = max_bytes, 0
        start = file.read(4)
        if not start:
            raise ArchiveError("the file is empty.")
        if not (b"PK\x03\x04".startswith(start) or start == b"PK\x05\x06"):
            raise ArchiveError("it is not a saved tfinspect run, nor any other zip file.")
        # Only this private function tells the size of the table of contents before it is read.
        if not (end := zipfile._EndRecData(file)):  # type: ignore[attr-defined]
            raise ArchiveError("the file is truncated. Was its copy or download cut short?")
        self.spend(_BYTES_PER_TABLE_BYTE * end[zipfile._ECD_SIZE])  # type: ignore[attr-defined]
        self._archive = zipfile.ZipFile(file)
        if _HEADER not in self._archive.namelist():
            raise ArchiveError(_FOREIGN)
        self.spend(sum(member.file_size for member in self._archive.infolist()))
        _check_header(self.read_json(_HEADER))

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._max_bytes:
            raise ArchiveError(
                f"it is too large: at least {self._spent:,} bytes in memory, and the limit is "
                f"{self._max_bytes:,}. If you trust the file, pass a larger max_bytes to load()."
            )

    def read(self, name: str) -> bytes:
        member = self._archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is packed by an unknown method")
        with self._archive.open(member) as stream:
            # Without a length, zipfile inflates whatever is there before it looks at the size.
            return stream.read(member.file_size + 1)

    def read_json(self, name: str) -> Any:
        data = self.read(name)
        self.spend(2 * len(data) + sum(data.count(mark) * size for mark, size in _COSTS.items()))
        return json.loads(data)


@contextmanager
def reading(path: PathLike, max_bytes: int) -> Iterator[ZipReader]:
    """Whatever goes wrong in the block because of the file's content becomes an `ArchiveError`."""
    source = _expand(path)
    with source.open("rb") as file:
        try:
            yield ZipReader(file, max_bytes)
        except ArchiveError as refusal:
            raise ArchiveError(f"Cannot load {source}: {refusal}") from None
        except MemoryError:
            raise
        except Exception as error:  # zipfile, json and NumPy raise a dozen kinds on bad bytes.
            raise ArchiveError(f"Cannot load {source}: the file is damaged ({error}).") from error


def _expand(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of a file, but received {path!r}.")
    return Path(path).expanduser()


def _check_header(header: Any) -> None:
    if not isinstance(header, dict) or header.get("format") != "tfinspect":
        raise ArchiveError(_FOREIGN)
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > VERSION:
        raise ArchiveError(
            f"it has format version {version}, which is newer than version {VERSION}, "
            "the latest that this tfinspect reads. Upgrade tfinspect."
        )
