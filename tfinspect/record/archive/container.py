"""The zip file itself: its header, its atomic write, and the refusal of a bad one."""

import json
import os
import secrets
import shutil
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

PathLike = str | os.PathLike[str]

VERSION = 1
MAX_BYTES = 2 << 30

_HEADER = "tfinspect.json"
_HEADER_LIMIT = 1 << 12
# Tensors of floats barely shrink, and deflating them takes many times as long as writing them.
_LARGEST_DEFLATED_ARRAY = 1 << 12
# What zipfile, json and NumPy raise on bytes that are not what they should be.
_DAMAGE = (
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class ArchiveError(ValueError):
    """A file that `load` refuses. The message names the cause."""


class Container:
    """The members of an open file, by name."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def write(self, name: str, data: bytes) -> None:
        large = name.endswith(".npy") and len(data) > _LARGEST_DEFLATED_ARRAY
        member = zipfile.ZipInfo(name)
        member.external_attr = 0o644 << 16
        method = zipfile.ZIP_STORED if large else zipfile.ZIP_DEFLATED
        self._archive.writestr(member, data, method, compresslevel=3)

    def write_json(self, name: str, data: Any) -> None:
        self.write(name, json.dumps(data, allow_nan=False, separators=(",", ":")).encode())

    def read(self, name: str) -> bytes:
        member = self._archive.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is packed by an unknown method")
        with self._archive.open(member) as stream:
            # Without a length, zipfile inflates whatever is there before it looks at the size.
            return stream.read(member.file_size + 1)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))


@contextmanager
def writing(path: PathLike) -> Iterator[Container]:
    """The file appears at `path` only once it is whole."""
    target = _expand(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save a run to {target}: it is a folder. Name a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save a run to {target}: it is not a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".tfinspect-{secrets.token_hex(8)}.part")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                container = Container(archive)
                container.write_json(_HEADER, {"format": "tfinspect", "version": VERSION})
                yield container
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def reading(path: PathLike, max_bytes: int) -> Iterator[Container]:
    """Whatever goes wrong in the block because of the file's content becomes an `ArchiveError`."""
    source = _expand(path)
    with source.open("rb") as file:
        try:
            with _open_zip(file) as archive:
                _check_header(archive)
                _check_size(archive, max_bytes)
                yield Container(archive)
        except ArchiveError as refusal:
            raise ArchiveError(f"Cannot load {source}: {refusal}") from None
        except _DAMAGE as error:
            raise ArchiveError(f"Cannot load {source}: the file is damaged ({error}).") from error


def _expand(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of a file, but received {path!r}.")
    return Path(path).expanduser()


def _open_zip(file: BinaryIO) -> zipfile.ZipFile:
    start = file.read(4)
    if not start:
        raise ArchiveError("the file is empty.")
    if not (b"PK\x03\x04".startswith(start) or start == b"PK\x05\x06"):
        raise ArchiveError("it is not a saved tfinspect run, nor any other zip file.")
    if not zipfile.is_zipfile(file):
        raise ArchiveError("the file is truncated. Was its copy or download cut short?")
    return zipfile.ZipFile(file)


def _check_header(archive: zipfile.ZipFile) -> None:
    found = _HEADER in archive.namelist() and archive.getinfo(_HEADER).file_size <= _HEADER_LIMIT
    header = Container(archive).read_json(_HEADER) if found else None
    if not isinstance(header, dict) or header.get("format") != "tfinspect":
        raise ArchiveError("it is a zip file, but not a saved tfinspect run.")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > VERSION:
        raise ArchiveError(
            f"it has format version {version}, which is newer than version {VERSION}, "
            "the latest that this tfinspect reads. Upgrade tfinspect."
        )


def _check_size(archive: zipfile.ZipFile, max_bytes: int) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > max_bytes:
        raise ArchiveError(
            f"it is too large: {size:,} bytes when unpacked, and the limit is {max_bytes:,}. "
            "If you trust the file, pass a larger max_bytes to load()."
        )
