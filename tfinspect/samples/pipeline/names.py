"""From the position that an element carries to its sample and the name that its owner knows."""

import csv
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.private import tf_private
from tfinspect.private.data_private import Stage
from tfinspect.record import Array
from tfinspect.samples.lots import Name

Namer = Callable[[int], Name]

INNER_MOST = 1 << 32
"""Inside a `flat_map`, a position is the outer one times this, plus the inner one."""
_COUNTED_AT_ONCE = 256


def of_slices(stage: Stage) -> Namer:
    """A string that is the path of a file names its sample."""
    tensors = (tensor for tensor in stage.setting("tensors") if tensor.dtype == tf.string)
    columns = [tf_private.view(tensor) for tensor in tensors if tensor.shape.rank == 1]

    def name(position: int) -> Name:
        texts = (os.fsdecode(column[position]) for column in columns)
        return Name(position, next(filter(_is_path, texts), None))

    return name


def _is_path(text: str) -> bool:
    return os.path.isfile(text) or text.startswith(("gs://", "s3://", "hdfs://"))


def of_windows(starts: Array) -> Namer:
    """Keras shuffles the starts themselves, so a window's number is the rank of its start."""
    ordered = np.sort(starts)

    def name(position: int) -> Name:
        start = int(starts[position])
        return Name(int(np.searchsorted(ordered, start)), f"window at start_index + {start}")

    return name


def after(stage: Stage) -> Namer:
    return lambda position: Name(None, f"element {position} after {stage.kind}")


def of_items(outer: Namer, is_numbered: bool, length: int | None) -> Namer:
    """For what is made of one element. With `length`, each is a block of so many samples."""

    def name(position: int) -> Name:
        element, item = divmod(position, INNER_MOST)
        sample, source = outer(element)
        numbered = f"{source or f'element {element}'}, item {item}"
        sample = sample * length + item if length and sample is not None else sample
        return Name(sample, numbered if is_numbered else source)

    return name


class Format(NamedTuple):
    """How the records lie in a file."""

    kind: str
    compression: bytes
    header: bool = False
    delimiter: str = ","

    @classmethod
    def of(cls, reader: Stage) -> "Format":
        compression = tf.compat.as_bytes(
            np.asarray(reader.number("compression_type") or b"").item()
        )
        if reader.kind != "csv":
            return cls(reader.kind, compression)
        delimiter = tf.compat.as_str(np.asarray(reader.number("field_delim")).item())
        return cls("csv", compression, bool(reader.number("header")), delimiter)

    def records(self, path: str) -> tf.data.Dataset:
        reader = tf.data.TFRecordDataset if self.kind == "tfrecord" else tf.data.TextLineDataset
        return reader(path, self.compression)


class Files:
    """Names the records of files. Their samples are counted on from one file to the next."""

    def __init__(self, layout: Format, paths: Callable[[], Mapping[int, Sequence[bytes]]]) -> None:
        """`paths` gives the files of each element of the pipeline that lists them."""
        self._format, self._find_paths = layout, paths
        self._count, self._csv_lines = cache(self._count_records), cache(self._read_csv_lines)

    @cached_property
    def _paths(self) -> dict[int, list[str]]:
        return {outer: list(map(os.fsdecode, own)) for outer, own in self._find_paths().items()}

    def __call__(self, position: int) -> Name:
        outer, inner = divmod(position, INNER_MOST)
        earlier = (path for other, own in self._paths.items() if other < outer for path in own)
        sample = sum(map(self._count, earlier)) + inner
        paths = list(self._paths[outer])
        while len(paths) > 1 and inner >= self._count(paths[0]):
            inner -= self._count(paths.pop(0))
        if self._format.kind == "tfrecord":
            return Name(sample, f"{paths[0]}, record {inner}")
        line = self._csv_lines(paths[0])[inner] if self._format.kind == "csv" else inner + 1
        return Name(sample, f"{paths[0]}, line {line}")

    def _count_records(self, path: str) -> int:
        if self._format.kind == "csv":
            return len(self._csv_lines(path))
        return sum(len(chunk) for chunk in self._format.records(path).batch(_COUNTED_AT_ONCE))

    def _read_csv_lines(self, path: str) -> Any:
        """The line on which each record begins. A quoted cell may span several."""
        chunks = self._format.records(path).batch(_COUNTED_AT_ONCE).as_numpy_iterator()
        lines = (line.decode("latin-1") + "\n" for chunk in chunks for line in chunk)
        reader = csv.reader(lines, delimiter=self._format.delimiter)
        ends = np.fromiter((reader.line_num for _ in reader), np.int64)
        starts = np.concatenate([[0], ends[:-1]]) + 1
        is_one_range = len(ends) == reader.line_num
        return (range(1, len(ends) + 1) if is_one_range else starts)[self._format.header :]
