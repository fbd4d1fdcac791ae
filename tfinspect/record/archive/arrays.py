"""Arrays of every dtype, and nests of them, as `.npy` members without pickle."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any
from zipfile import ZipFile

import numpy as np

from tfinspect.record import Array, NotKeptError
from tfinspect.record.archive.container import ZipReader, write

_MEMBER = "arrays/{}.npy"
_BYTES_PER_STRING = 56


@dataclass(frozen=True, slots=True)
class Stored:
    """Where an array lies: `data` and `lengths` are numbers of members."""

    data: int
    dtype: str | None = None
    """The name of an ml_dtypes type, whose bits `data` holds."""
    lengths: int | None = None
    """For strings: each one's length, in the array's shape. `data` holds their bytes in a row."""


@dataclass(frozen=True, slots=True)
class Nest:
    """A batch, or a part of one. The field that is set says what kind it is."""

    array: Stored | None = None
    tuple: Sequence["Nest | None"] | None = None
    list: Sequence["Nest | None"] | None = None
    keys: Sequence[int | str] | None = None
    dict: Sequence["Nest | None"] | None = None


@cache
def extended_dtypes() -> dict[str, np.dtype[Any]]:
    """The dtypes that `.npy` forgets, such as bfloat16. Their bits are stored as integers."""
    import ml_dtypes  # It takes over a second to import.

    kinds = (kind for kind in vars(ml_dtypes).values() if isinstance(kind, type))
    return {kind.__name__: np.dtype(kind) for kind in kinds if issubclass(kind, np.generic)}


class ArrayWriter:
    """Writes equal arrays once: a step holds many copies of constants and weights."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._numbers: dict[object, int] = {}

    def add(self, array: Array) -> Stored:
        """Raises `NotKeptError` for objects other than strings, which would take pickle."""
        if array.dtype.name in extended_dtypes():
            return Stored(self._write(array.view(f"u{array.itemsize}")), dtype=array.dtype.name)
        if not array.dtype.hasobject:
            return Stored(self._write(array))
        strings = list(array.flat)
        if not all(isinstance(string, bytes) for string in strings):
            raise NotKeptError("Only numbers and byte strings can be saved.")
        lengths = np.array([len(string) for string in strings], np.int64).reshape(array.shape)
        data = np.frombuffer(b"".join(strings), np.uint8)
        return Stored(self._write(data), lengths=self._write(lengths))

    def add_nest(self, nest: Any) -> Nest | None:
        if isinstance(nest, Mapping):
            keys = [key if isinstance(key, int) else str(key) for key in nest]
            return Nest(keys=keys, dict=[self.add_nest(part) for part in nest.values()])
        if isinstance(nest, tuple | list):
            parts = [self.add_nest(part) for part in nest]
            return Nest(tuple=parts) if isinstance(nest, tuple) else Nest(list=parts)
        return None if nest is None else Nest(self.add(np.asarray(nest)))

    def _write(self, array: Array) -> int:
        array = np.asarray(array, order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            np.save(buffer := io.BytesIO(), array, allow_pickle=False)
            write(self._archive, _MEMBER.format(self._numbers[key]), buffer.getvalue())
        return self._numbers[key]


class ArrayReader:
    """Unpacks each array once, however often the file names it. All of them are read-only."""

    def __init__(self, reader: ZipReader) -> None:
        self._member = member = cache(lambda number: _parse(reader.read(_MEMBER.format(number))))
        self._strings = cache(lambda data, lengths: _split(member(data), member(lengths), reader))

    def get(self, stored: Stored) -> Array:
        if stored.lengths is not None:
            return self._strings(stored.data, stored.lengths)
        data = self._member(stored.data)
        return data if stored.dtype is None else data.view(extended_dtypes()[stored.dtype])

    def get_nest(self, nest: Nest | None) -> Any:
        if nest is None:
            return None
        if nest.array is not None:
            return self.get(nest.array)
        parts = [self.get_nest(part) for part in nest.tuple or nest.list or nest.dict or ()]
        if nest.keys is not None:
            return dict(zip(nest.keys, parts, strict=True))
        return parts if nest.tuple is None else tuple(parts)


def _parse(data: bytes) -> Array:
    # `np.load` would allocate whatever the header claims, and copy the data.
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran_order, dtype = _header(data[:start])
    if dtype.hasobject:
        raise ValueError("an array holds pickled objects, which are never loaded")
    flat = np.frombuffer(data, dtype, offset=start)
    return flat.reshape(shape, order="F" if fortran_order else "C")


@lru_cache  # NumPy parses a header slowly, and most arrays of a step share theirs with others.
def _header(data: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream := io.BytesIO(data)) != (1, 0):
        raise ValueError("an array has an unknown .npy version")
    return np.lib.format.read_array_header_1_0(stream)


def _split(data: Array, lengths: Array, reader: ZipReader) -> Array:
    reader.spend(data.nbytes + _BYTES_PER_STRING * lengths.size)
    if lengths.sum() != data.nbytes or lengths.min(initial=0) < 0:
        raise ValueError("the lengths of some strings do not add up")
    strings = np.fromiter(map(io.BytesIO(data.data).read, lengths.flat), object, lengths.size)
    strings.flags.writeable = False
    return strings.reshape(lengths.shape)
