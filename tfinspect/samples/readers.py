"""Read arrays, frames, a `PyDataset` or a generator batch by batch, as Keras would."""

import dis
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.private import data_private
from tfinspect.samples.lots import Lot, Name, Reader
from tfinspect.samples.tables import Data

GENERATED_MOST = 20_000
"""How many batches a generator may give before it is taken to be endless."""
_CHUNK_CELLS = 1 << 18


class Arrays(Reader):
    """They are converted a chunk at a time, so a memory-mapped array is never read whole."""

    def __init__(self, data: Data, batch_size: int) -> None:
        self._parts, self._batch_size, self._first = data.parts, batch_size, data.offset
        leaves = [leaf for leaf in keras.tree.flatten(self._parts) if leaf is not None]
        lengths = {leaf.shape[0] if len(leaf.shape) else None for leaf in leaves}
        if len(lengths) != 1 or None in lengths:
            shapes = ", ".join(str(tuple(leaf.shape)) for leaf in leaves)
            raise ValueError(f"All arrays must have the same number of samples, but got {shapes}.")
        self._length = int(lengths.pop() or 0)
        self._index = next((leaf.index for leaf in leaves if hasattr(leaf, "iloc")), None)
        if self._index is not None and _is_positions(self._index):
            self._index = None  # The labels say no more than the positions.
        cells = sum(math.prod(length or 1 for length in leaf.shape[1:]) for leaf in leaves)
        self._chunk_size = batch_size * max(1, _CHUNK_CELLS // (cells * batch_size))
        self.total = math.ceil((self._length - self._first) / batch_size)
        self.sizes_differ = (self._length - self._first) % batch_size > 0

    def _read(self) -> Iterator[Lot]:
        for first in range(self._first, self._length, self._chunk_size):
            end = min(first + self._chunk_size, self._length)
            chunk = _converted(_cut(self._parts, first, end))
            leaves = tf.nest.flatten(chunk)
            for start in range(first, end, self._batch_size):
                stop = min(start + self._batch_size, end)
                rows = [_tensor(_rows(leaf, start - first, stop - first)) for leaf in leaves]
                data = tf.nest.pack_sequence_as(chunk, rows)
                given = partial(self._given, start, stop)
                yield Lot(data, stop - start, partial(self._name, start), given)

    def _name(self, start: int, row: int) -> Name:
        return Name(start + row, None if self._index is None else str(self._index[start + row]))

    def _given(self, start: int, stop: int) -> Data:
        return Data(_cut(self._parts, start, stop))


def _is_positions(index: Any) -> bool:
    """Whether a frame's labels are 0, 1, 2 and so on."""
    is_rising = index.dtype.kind in "iu" and index.is_monotonic_increasing and index.is_unique
    return bool(is_rising and len(index) and index[0] == 0 and index[-1] == len(index) - 1)


def _cut(parts: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    cut: dict[str, Any] = keras.tree.map_structure(lambda leaf: _rows(leaf, start, stop), parts)
    return cut


def _rows(leaf: Any, start: int, stop: int) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        rest = list(leaf.shape[1:])
        return tf.sparse.slice(leaf, [start] + [0] * len(rest), [stop - start, *rest])
    if hasattr(leaf, "tocsr"):  # Of SciPy's formats, not all can be sliced.
        return leaf.tocsr()[start:stop]
    return None if leaf is None else getattr(leaf, "iloc", leaf)[start:stop]


def _converted(parts: dict[str, Any]) -> Any:
    return data_private.as_fit_converts(**keras.tree.map_structure(_without_categories, parts))


def _without_categories(leaf: Any) -> Any:
    """Keras has no dtype for a categorical column, so it stands for its values."""
    if hasattr(leaf, "columns") and "category" in map(str, leaf.dtypes):
        return leaf.apply(_without_categories)
    return np.asarray(leaf) if hasattr(leaf, "iloc") and hasattr(leaf, "cat") else leaf


def _tensor(leaf: Any) -> Any:
    return tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf


class Batches(Reader):
    """A `PyDataset`. Its epoch hooks are not called, so its order stays as it is."""

    sizes_differ = runs_python = True

    def __init__(self, dataset: keras.utils.PyDataset) -> None:
        self._dataset = dataset
        self.total = dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)
        if self.total is None:
            raise ValueError(
                "This PyDataset is endless: its `num_batches` is None. Give it a length, or scan "
                "a part of it: tfinspect.scan(model, (dataset[i] for i in range(1000)))."
            )

    def _read(self) -> Iterator[Lot]:
        start = 0
        for index in range(self.total or 0):
            lot = _lot(self._dataset[index], start, f"index {index}")
            start += lot.size
            yield lot


class Generated(Reader):
    """A generator or any other iterator of batches. Reading it uses it up."""

    sizes_differ = runs_python = True

    def __init__(self, generator: Iterator[Any]) -> None:
        self._generator = generator
        if loops_for_ever(generator):
            raise ValueError(
                "This generator never ends, so it cannot be scanned whole. Bound it: "
                "tfinspect.scan(model, itertools.islice(generator, steps_per_epoch))."
            )

    def _read(self) -> Iterator[Lot]:
        start, is_bounded = 0, isinstance(self._generator, itertools.islice)
        for number, given in enumerate(self._generator):
            if number == GENERATED_MOST and not is_bounded:
                raise ValueError(
                    f"This generator has given {number:,} batches and seems endless. Bound it: "
                    "tfinspect.scan(model, itertools.islice(generator, steps_per_epoch))."
                )
            lot = _lot(given, start, f"batch {number}")
            start += lot.size
            yield lot


def loops_for_ever(generator: Any) -> bool:
    """Whether a generator, or its function, has no way to return, as with a bare `while True`."""
    code = getattr(generator, "gi_code", None) or getattr(generator, "__code__", None)
    if code is None:
        return isinstance(generator, itertools.cycle)
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return "YIELD_VALUE" in names and {"RETURN_VALUE", "RETURN_CONST"}.isdisjoint(names)


def _lot(given: Any, start: int, label: str) -> Lot:
    parts = batch.keras_parts(tuple(given) if isinstance(given, list) else given)
    data = tf.nest.map_structure(_tensor, _converted(parts))
    size = batch.row_count(batch.keras_parts(data))
    return Lot(
        data, size, lambda row: Name(start + row, f"{label}, row {row}"), lambda: Data(parts)
    )
