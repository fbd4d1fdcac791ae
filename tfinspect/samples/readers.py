"""Read arrays, frames, a `PyDataset` or a generator batch by batch, as Keras would."""

import dis
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.private import data_private, keras_private
from tfinspect.record import Array, is_numeric
from tfinspect.samples import readback
from tfinspect.samples.lots import Lot, Name, Reader
from tfinspect.samples.tables import Data

GENERATED_MOST = 20_000
"""How many batches a generator may give before it is taken to be endless."""
_CHUNK_CELLS = 1 << 18


class Arrays(Reader):
    """Reads arrays and frames, a chunk at a time, so that a memory map is never read whole."""

    def __init__(self, data: Data, batch_size: int) -> None:
        super().__init__()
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
    """`leaf[start:stop]`, for every kind of array that Keras takes."""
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
    """Reads a `PyDataset`. Its epoch hooks are not called, so its order stays as it is."""

    sizes_differ = runs_python = True

    def __init__(self, dataset: keras.utils.PyDataset) -> None:
        super().__init__()
        self._images = data_private.unshuffled_images(dataset)
        self._dataset = dataset if self._images is None else self._images
        self.total = dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)
        if self.total is None:
            raise ValueError(
                "This PyDataset is endless: its `num_batches` is None. Give it a length, or scan "
                "a part of it: tfinspect.scan(model, (dataset[i] for i in range(1000)))."
            )

    def _read(self) -> Iterator[Lot]:
        start = 0
        for index in range(self.total or 0):
            given = self._dataset[index]
            lot = _lot(given, partial(self._name, given, index, start))
            start += lot.size
            yield lot

    def _name(self, given: Any, index: int, start: int, row: int) -> Name:
        if self._images is not None:
            return self._noted(self._image_name(start + row))
        source = f"index {index}, row {row}"
        if (sample := self._sample(keras.tree.flatten(given)[0], row, start + row)) is not None:
            return Name(sample, source)
        doubt = (
            "The PyDataset reorders its samples, so a row is known only by its place in the order "
            "that it had when it was read."
        )
        return self._noted(Name(None, source, doubt))

    def _image_name(self, position: int) -> Name:
        if hasattr(self._images, "filepaths"):
            return Name(position, str(self._images.filepaths[position]))
        if data_private.holds_a_split(self._images):
            doubt = "The iterator may hold only one side of a validation_split of the images."
            return Name(None, f"image {position} of the iterator's x", doubt)
        return Name(position)

    def _sample(self, inputs: Any, row: int, position: int) -> int | None:
        """Where a row of the batch's first tensor lies in the data, if that can be told.

        `position` is its place in the stream. That is its place in the data too, unless the
        dataset shuffles, which it does by a list of indices or by shuffling its arrays.
        """
        orders = [array for array in self._held if _is_permutation(array, position)]
        hooks = ("on_epoch_begin", "on_epoch_end")
        has_hook = any(_is_overridden(self._dataset, name) for name in hooks)
        if not orders and getattr(self._dataset, "shuffle", has_hook):
            return None
        places = list(dict.fromkeys(int(order[position]) for order in orders)) or [position]
        if hasattr(inputs, "__array__"):
            wanted = np.asarray(inputs)[row]
            arrays = [array for array in self._held if array.shape[1:] == wanted.shape]
            holding = [at for array in arrays for at in readback.places_of(wanted, array)]
            if holding := [at for at in places if at in holding] or list(set(holding)):
                return holding[0] if len(holding) == 1 else None
        return position if places == [position] else None

    @cached_property
    def _held(self) -> list[Array]:
        """The numeric arrays, and the lists of whole numbers, among the dataset's attributes."""
        values = getattr(self._dataset, "__dict__", {}).values()
        arrays = (
            np.asarray(value)
            for value in values
            if isinstance(value, np.ndarray)
            or (isinstance(value, list) and all(isinstance(v, int | np.integer) for v in value))
        )
        return [array for array in arrays if array.ndim and array.size and is_numeric(array)]


def _is_permutation(array: Array, position: int) -> bool:
    """Whether it may be an order of the samples: distinct whole numbers, one for `position` too."""
    is_index = array.ndim == 1 and array.dtype.kind in "iu" and len(array) > position
    return is_index and len(np.unique(array)) == len(array)


def _is_overridden(dataset: Any, method: str) -> bool:
    owner = next((kind for kind in type(dataset).__mro__ if method in vars(kind)), None)
    return owner is not None and owner not in keras_private.classes().py_dataset


class Generated(Reader):
    """Reads a generator or any other iterator of batches, which uses it up."""

    sizes_differ = runs_python = True

    def __init__(self, generator: Iterator[Any]) -> None:
        super().__init__()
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
            lot = _lot(given, partial(self._name, number, start))
            start += lot.size
            yield lot

    def _name(self, number: int, start: int, row: int) -> Name:
        return Name(start + row, f"batch {number}, row {row}")


def loops_for_ever(generator: Any) -> bool:
    """Whether a generator, or its function, has no way to return, as with a bare `while True`."""
    code = getattr(generator, "gi_code", None) or getattr(generator, "__code__", None)
    if code is None:
        return isinstance(generator, itertools.cycle)
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return "YIELD_VALUE" in names and {"RETURN_VALUE", "RETURN_CONST"}.isdisjoint(names)


def _lot(given: Any, name: Callable[[int], Name]) -> Lot:
    """A batch as the user's Python gave it, converted as `fit` converts it."""
    parts = batch.keras_parts(tuple(given) if isinstance(given, list) else given)
    data = tf.nest.map_structure(_tensor, _converted(parts))
    size = batch.row_count(batch.keras_parts(data))
    return Lot(data, size, name, lambda: Data(parts))
