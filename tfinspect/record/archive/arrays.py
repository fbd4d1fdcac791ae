"""Arrays of every dtype, and nests of them, as `.npy` members without pickle."""

import hashlib
import io
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tfinspect.record.archive import codec
from tfinspect.record.archive.container import Container
from tfinspect.record.step import NotKeptError
from tfinspect.record.summary import Array


@dataclass(frozen=True, slots=True)
class Stored:
    """Where an array lies: `data` and `lengths` are numbers of members."""

    data: int
    dtype: str | None = None
    """The name of an ml_dtypes type, whose bits `data` holds."""
    lengths: int | None = None
    """For strings: each one's length, in the array's shape. `data` holds their bytes in a row."""


@cache
def _extended() -> dict[str, np.dtype[Any]]:
    """The dtypes that `.npy` forgets, such as bfloat16. Their bits are stored as integers."""
    import ml_dtypes  # It takes over a second to import.

    kinds = (kind for kind in vars(ml_dtypes).values() if isinstance(kind, type))
    return {kind.__name__: np.dtype(kind) for kind in kinds if issubclass(kind, np.generic)}


@cache
def item_size(dtype: str) -> int | None:
    """The bytes in one element, or `None` where that depends on the value."""
    try:
        return np.dtype(_extended().get(dtype, dtype)).itemsize or None
    except TypeError:
        return None


class ArrayWriter:
    """Writes equal arrays once: a step holds many copies of constants and weights."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._numbers: dict[bytes, int] = {}

    def add(self, array: Array) -> Stored:
        """Raises `NotKeptError` for objects other than strings, which would take pickle."""
        if array.dtype.name in _extended():
            return Stored(self._write(array.view(f"u{array.itemsize}")), dtype=array.dtype.name)
        if not array.dtype.hasobject:
            return Stored(self._write(array))
        strings = list(array.flat)
        if not all(isinstance(string, bytes) for string in strings):
            raise NotKeptError("Only numbers and byte strings can be saved.")
        lengths = np.array([len(string) for string in strings], np.int64).reshape(array.shape)
        data = np.frombuffer(b"".join(strings), np.uint8)
        return Stored(self._write(data), lengths=self._write(lengths))

    def add_nest(self, nest: Any) -> Any:
        """The nest as JSON, in which each container says what kind it is."""
        if nest is None:
            return None
        if isinstance(nest, Mapping):
            keys = [key if isinstance(key, int) else str(key) for key in nest]
            return {"keys": keys, "dict": [self.add_nest(part) for part in nest.values()]}
        if isinstance(nest, tuple | list):
            kind = "tuple" if isinstance(nest, tuple) else "list"
            return {kind: [self.add_nest(part) for part in nest]}
        return {"array": codec.encode(self.add(np.asarray(nest)))}

    def _write(self, array: Array) -> int:
        buffer = io.BytesIO()
        np.save(buffer, np.asarray(array, order="C"), allow_pickle=False)
        data = buffer.getvalue()
        digest = hashlib.sha256(data).digest()
        if digest not in self._numbers:
            self._numbers[digest] = len(self._numbers)
            self._container.write(_member(self._numbers[digest]), data)
        return self._numbers[digest]


class ArrayReader:
    """Unpacks each member once, so that memory stays within the file's stated size."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._members: dict[int, Array] = {}
        self._strings: dict[Stored, Array] = {}

    def get(self, stored: Stored) -> Array:
        """A read-only array."""
        data = self._read(stored.data)
        if stored.lengths is not None:
            if stored not in self._strings:
                self._strings[stored] = _split(data.tobytes(), self._read(stored.lengths))
            return self._strings[stored]
        return data if stored.dtype is None else data.view(_extended()[stored.dtype])

    def get_nest(self, data: Any) -> Any:
        match data:
            case None:
                return None
            case {"array": stored}:
                return self.get(codec.decode(Stored, stored))
            case {"tuple": list(parts)}:
                return tuple(map(self.get_nest, parts))
            case {"list": list(parts)}:
                return list(map(self.get_nest, parts))
            case {"keys": list(keys), "dict": list(parts)}:
                return dict(zip(keys, map(self.get_nest, parts), strict=True))
        raise ValueError(f"found {data!r:.40} in place of a batch")

    def _read(self, number: int) -> Array:
        if number not in self._members:
            self._members[number] = _parse(self._container.read(_member(number)))
        return self._members[number]


def _member(number: int) -> str:
    return f"arrays/{number}.npy"


def _parse(data: bytes) -> Array:
    # `np.load` would allocate whatever the header claims, and copy the data.
    stream = io.BytesIO(data)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("an array has an unknown .npy version")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.hasobject:
        raise ValueError("an array holds pickled objects, which are never loaded")
    flat = np.frombuffer(data, dtype, offset=stream.tell())
    return flat.reshape(shape, order="F" if fortran_order else "C")


def _split(data: bytes, lengths: Array) -> Array:
    sizes = lengths.ravel().tolist()
    if sum(sizes) != len(data) or min(sizes, default=0) < 0:
        raise ValueError("the lengths of some strings do not add up")
    strings = np.empty(lengths.shape, object)
    for position, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        strings.flat[position] = data[start:end]
    strings.flags.writeable = False
    return strings
