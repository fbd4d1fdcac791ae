"""Name a record of a file by its path and its line or number.

All counting is done by the TensorFlow reader that the pipeline uses, so that both agree on what
a record is, whatever the line ends, quotes or damage in the file.
"""

import gzip
import io
import os
import tempfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.private.data_private import Stage
from tfinspect.record import Array
from tfinspect.samples.lots import Name

_RECORDS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 20
_SETTINGS = {
    "text": ("compression_type",),
    "tfrecord": ("compression_type",),
    "fixed": ("compression_type", "record_bytes", "header_bytes", "footer_bytes"),
    "csv": ("compression_type", "header", "field_delim", "use_quote_delim"),
}
"""For each kind of reader, the arguments that decide where its records begin."""


class Format(NamedTuple):
    """How a reader of the pipeline cuts a file into records."""

    kind: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, reader: Stage) -> "Format | None":
        """`None` if the pipeline computes one of the reader's settings as it runs."""
        given = (name for name in _SETTINGS[reader.kind] if reader.setting(name) is not None)
        settings = {name: np.asarray(reader.number(name)).item() for name in given}
        return None if None in settings.values() else cls(reader.kind, settings)

    def records(self, path: str) -> tf.data.Dataset:
        """The file's records as strings. Of a CSV record, only the first cell."""
        if self.kind == "csv":
            cells = tf.data.experimental.CsvDataset(path, [""], select_cols=[0], **self.settings)
            return cells.map(tf.identity)
        readers = {
            "text": tf.data.TextLineDataset,
            "tfrecord": tf.data.TFRecordDataset,
            "fixed": tf.data.FixedLengthRecordDataset,
        }
        return readers[self.kind](path, **self.settings)


class Files:
    """Names the records that one reader takes from its files."""

    def __init__(
        self,
        layout: Format,
        find_paths: Callable[[], Mapping[Hashable, Sequence[bytes]]],
        ignores_errors: bool,
    ) -> None:
        """Inside an `interleave`, the reader is opened once for each element that goes into it.

        `find_paths` gives the files of each such opening, in the order in which they are listed.
        """
        self._format, self._find_paths, self._ignores_errors = layout, find_paths, ignores_errors
        self._count, self._first_lines = cache(self._count_records), cache(self._find_first_lines)

    @cached_property
    def _paths(self) -> dict[Hashable, list[str]]:
        return {key: list(map(os.fsdecode, paths)) for key, paths in self._find_paths().items()}

    def name(self, opening: Hashable, position: int) -> Name:
        """The record at that position of those that the reader gave in one opening."""
        source = f"record {position} of the pipeline's reader"
        try:
            path, *later = self._paths[opening]
            while later and position >= self._count(path):
                position -= self._count(path)
                path, *later = later
            source = f"{path}, record {position}"
            if self._format.kind == "text":
                source = f"{path}, line {position + 1}"
            elif self._format.kind == "csv":
                source = f"{path}, line {self._csv_line(path, position)}"
            # Samples are counted on from one file to the next.
            listed = list(dict.fromkeys(one for paths in self._paths.values() for one in paths))
            return Name(sum(map(self._count, listed[: listed.index(path)])) + position, source)
        except (tf.errors.OpError, OSError, EOFError, zlib.error, LookupError) as error:
            reason = getattr(error, "message", repr(error)).rpartition("}} ")[2].partition("\n")[0]
            return Name(None, source, f"The records of the files could not be counted: {reason}")

    def _count_records(self, path: str) -> int:
        """A record that cannot be read has a position too, so it is counted."""
        ended = self._format.records(path).concatenate(tf.data.Dataset.from_tensors(""))
        positions = ended.enumerate().map(lambda position, _: position)
        if self._ignores_errors:
            positions = positions.ignore_errors()
        return int(max(chunk.numpy()[-1] for chunk in positions.batch(_RECORDS_AT_ONCE)))

    def _csv_line(self, path: str, position: int) -> int:
        if (first_lines := self._first_lines(path)) is None:
            return position + 1 + bool(self._format.settings["header"])
        positions, lines = first_lines
        return int(lines[np.flatnonzero(positions == position)[0]])

    def _find_first_lines(self, path: str) -> tuple[Array, Array] | None:
        """The positions of a CSV file's readable records, and the line on which each begins.

        Only a quoted cell can span lines, so this is `None` where no quote counts. Otherwise the
        reader gets a copy of the file with each line's number in front, as one more cell. Inside
        a quoted cell that number is mere text, so a record's first cell is its first line.
        """
        settings = self._format.settings
        compression = tf.compat.as_bytes(settings["compression_type"])
        if not settings["use_quote_delim"]:
            return None
        if not any(b'"' in chunk for chunk in _chunks(path, compression)):
            return None
        delimiter = tf.compat.as_bytes(settings["field_delim"])
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "numbered.csv")
            with copy.open("wb") as file:
                lines = enumerate(_lines(_chunks(path, compression)), 1)
                file.writelines(b"%d%b%b" % (number, delimiter, line) for number, line in lines)
            cells = Format("csv", settings | {"compression_type": ""}).records(str(copy))
            chunks = cells.enumerate().ignore_errors().batch(_RECORDS_AT_ONCE)
            pairs = [(at.numpy(), cell.numpy().astype(np.int64)) for at, cell in chunks]
        positions, numbers = zip(*pairs, strict=True)
        return np.concatenate(positions), np.concatenate(numbers)


def _chunks(path: str, compression: bytes) -> Iterator[bytes]:
    """The bytes of a file, unpacked."""
    with tf.io.gfile.GFile(path, "rb") as stored:
        file: Any = stored
        if compression == b"GZIP":
            file = gzip.GzipFile(fileobj=file, mode="rb")
        elif compression == b"ZLIB":
            file = io.BytesIO(zlib.decompress(file.read()))
        yield from iter(lambda: file.read(_BYTES_AT_ONCE), b"")


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Each line with its end, which is LF, CR or both, as for `CsvDataset` and for an editor."""
    last = b""
    for chunk in chunks:
        *whole, last = (last + chunk).splitlines(keepends=True)
        yield from whole
    yield last
