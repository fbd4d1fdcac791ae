"""Decide whether a record, read again through the user's own stages, gives a certain row.

A record is named only if it does. `fit` asks this of each record that it meets in its search for
a faulty row, and both `fit` and `scan` ask it wherever a map has run on a whole batch.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.record import Array, as_real, is_numeric
from tfinspect.samples import maps
from tfinspect.samples.maps import MapFunctions

Row = dict[Hashable, Array]
"""One row of a batch: its part of each tensor, by that tensor's path."""

_FIRST_LOOK_CELLS = 16


class WantedRows:
    """The tensors of a batch as arrays, from which single rows can be taken or searched for."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.size = batch.row_count(parts)
        self._dense: dict[Hashable, Array] = {}
        self._sparse: dict[Hashable, dict[str, Array]] = {}
        for leaf in batch.leaves(parts):
            is_ragged = isinstance(leaf.value, tf.RaggedTensor)
            array = batch.as_arrays(leaf.value.to_tensor() if is_ragged else leaf.value)
            if isinstance(array, np.ndarray) and array.shape[:1] == (self.size,):
                self._dense[leaf.path] = array
            elif isinstance(leaf.value, tf.SparseTensor):
                self._sparse[leaf.path] = array

    def row(self, number: int) -> Row:
        row = {path: np.asarray(array[number], array.dtype) for path, array in self._dense.items()}
        for path, sparse in self._sparse.items():
            is_own = sparse["indices"][:, 0] == number
            row[path], row[path, "indices"] = (
                sparse["values"][is_own],
                sparse["indices"][is_own, 1:],
            )
        return row

    def find(self, wanted: Row, padding: Sequence[Any] = ()) -> list[int]:
        """The numbers of the rows that equal `wanted`."""
        candidates = set(range(self.size))
        for path, array in self._dense.items():
            if candidates and path in wanted and array.shape[1:] == wanted[path].shape:
                candidates.intersection_update(places_of(wanted[path], array))
        return [at for at in sorted(candidates) if is_same_row(self.row(at), wanted, padding)]


def is_same_row(
    one: Row, other: Row, padding: Sequence[Any] = (), random: Collection[Hashable] = ()
) -> bool:
    """Whether two rows are equal, but for how far each is padded with 0, "" or one of `padding`.

    The tensors at the paths in `random` come out anew each time. Of those it is asked only that
    both are finite, or neither.
    """
    paths = one.keys() & other.keys()
    return bool(paths) and all(
        _is_finite(one[path]) == _is_finite(other[path])
        if path in random
        else _equal_but_for_padding(one[path], other[path], padding)
        for path in paths
    )


def places_of(wanted: Array, array: Array) -> list[int]:
    """The positions at which an array has the row `wanted`."""
    cells, own = array.reshape(len(array), wanted.size), np.ravel(wanted)
    # A few cells rule out nearly all the rows at once.
    stride = max(own.size // _FIRST_LOOK_CELLS, 1)
    likely = np.flatnonzero(_equal(cells[:, ::stride], own[::stride]).all(axis=1))
    return [int(at) for at in likely if _equal(cells[at], own).all()]


def random_paths(parts: dict[str, Any], is_random: Sequence[bool]) -> set[Hashable]:
    """The paths of the tensors for which `is_random`, in the order of `tf.nest`, holds."""
    paths = [leaf.path for leaf in batch.leaves(parts)]
    if len(paths) != len(is_random):
        return set(paths) if any(is_random) else set()
    return {path for path, flag in zip(paths, is_random, strict=True) if flag}


def maps_give(chain: MapFunctions, alone: Any, row: Row) -> bool:
    """Whether maps that ran on a whole batch made `row` out of one record, and out of no other.

    `alone` is a batch that holds nothing but copies of that record. So whatever the maps do to
    the order of rows, as `tf.reverse` or mixup does, all that they give is the record's own.
    """
    try:
        parts = as_parts(chain.apply(alone))
    except tf.errors.OpError:
        return False
    if not (made := WantedRows(parts)).size:
        return False
    again, random = made.row(0), random_paths(parts, chain.random_results)
    is_bad_record = not _is_finite(*WantedRows(as_parts(alone)).row(0).values())
    is_bad_row = not _is_finite(*row.values())
    if is_same_row(again, row):
        # Copies of a sound record can give NaN too: their spread over the batch is 0.
        return is_bad_record or not (is_bad_row and chain.can_mix_rows)
    if is_bad_record and is_bad_row:  # Its neighbours had a part in the row, but not in its NaNs.
        return is_same_row(_non_finite(again, random), _non_finite(row, random))
    if chain.can_mix_rows or any(map(maps.runs_python, chain.functions)):
        return False
    return is_same_row(_without(again, random), _without(row, random)) or random >= row.keys()


def as_parts(element: Any) -> dict[str, Any]:
    """Any element of a pipeline in the form that `WantedRows` takes."""
    return {"element": element}


def _without(row: Row, paths: Collection[Hashable]) -> Row:
    return {path: array for path, array in row.items() if path not in paths}


def _non_finite(row: Row, random: Collection[Hashable]) -> Row:
    """Where a row is not finite. A random tensor may have been flipped, so it only says whether."""
    masks = {path: ~np.isfinite(as_real(cells)) for path, cells in row.items() if is_numeric(cells)}
    return {
        path: np.asarray(mask.any() if path in random else mask) for path, mask in masks.items()
    }


def _is_finite(*arrays: Array) -> bool:
    return all(np.isfinite(as_real(array)).all() for array in arrays if is_numeric(array))


def _equal_but_for_padding(one: Array, other: Array, padding: Sequence[Any]) -> bool:
    if one.ndim != other.ndim:
        return False
    common: Any = (*(slice(min(pair)) for pair in zip(one.shape, other.shape, strict=True)), ...)
    if not _equal(one[common], other[common]).all():
        return False
    for array in one, other:
        is_beyond = np.ones(array.shape, bool)
        is_beyond[common] = False
        if any(value not in (0, b"", *padding) for value in np.unique(array[is_beyond])):
            return False
    return True


def _equal(cells: Array, wanted: Array) -> Array:
    """Floats may differ in the last digit, as a kernel rounds by a row's place in its batch."""
    if not (is_numeric(cells) and is_numeric(wanted)) or wanted.dtype.kind in "iub":
        return np.asarray(cells == wanted)
    return np.isclose(as_real(cells), as_real(wanted), rtol=1e-6, atol=0, equal_nan=True)
