"""Find the rows of a faulty batch again in the pipeline or PyDataset of an ordinary call."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.private import keras_private
from tfinspect.private.data_private import Stage
from tfinspect.record import Array, Evidence, as_real, is_numeric
from tfinspect.samples import readers
from tfinspect.samples.lots import Lot, Reader, evidence_of
from tfinspect.samples.origins import Unknown
from tfinspect.samples.pipeline import facts
from tfinspect.samples.pipeline.reader import Pipeline

_USE_SCAN = "tfinspect.scan(model, data) lists every bad sample."
_GLANCE = 16


def can_search(x: Any) -> bool:
    return isinstance(x, (tf.data.Dataset, *keras_private.classes().py_dataset))


class Search:
    """Rows are matched by content, since the data was shuffled out of sight."""

    def __init__(
        self, x: Any, parts: dict[str, Any], first_row: int | None, seconds: float
    ) -> None:
        """`first_row` is where the batch begins if nothing was shuffled, where that is known."""
        self._x, self._first_row, self._seconds = x, first_row, seconds
        self._arrays = _arrays(parts)
        self._found: dict[int, tuple[Lot, int]] = {}
        self._failure: str | None = None
        self._notes: list[str] = []
        self.spent = 0.0

    def evidence(self, rows: Sequence[int]) -> Evidence:
        if (places := self.places(rows)) is None:
            return Evidence(untraced=f"{self._failure} {_USE_SCAN}")
        return replace(evidence_of(places), untraced=" ".join(self._notes) or None)

    def doubt(self) -> Unknown | None:
        """For a value whose record was not found: whether the pipeline can have made it."""
        functions = facts.functions(Stage(self._x)) if isinstance(self._x, tf.data.Dataset) else []
        if not any(map(facts.can_make_nan, functions)):
            return None
        return Unknown(f"{self._failure or 'Its record is not known.'} {_USE_SCAN}")

    def places(self, rows: Sequence[int]) -> list[tuple[Lot, int]] | None:
        """For each of these rows, a lot and the same row in it."""
        missing = [row for row in rows if row not in self._found]
        if missing and self._failure is None:
            began = time.perf_counter()
            try:
                self._failure = self._look_for(missing, began + self._seconds - self.spent)
            except (tf.errors.OpError, ValueError) as error:
                reason = getattr(error, "message", str(error)).partition("\n")[0]
                self._failure = f"The data could not be read again to find the sample: {reason}"
            self.spent += time.perf_counter() - began
        return [self._found[row] for row in rows] if self._found.keys() >= set(rows) else None

    def _look_for(self, rows: list[int], deadline: float) -> str | None:
        """Gives why some were not found."""
        reader: Reader
        is_ordered = is_random = False
        padding: list[Any] = []
        if isinstance(self._x, tf.data.Dataset):
            stage = Stage(self._x)
            functions = facts.functions(stage)
            if any("GeneratorDataset" in function.op_types for function in functions):
                return "The sample is not known, as a generator cannot be read twice."
            is_ordered = self._first_row is not None and facts.keeps_order(stage)
            is_random, padding = any(map(facts.may_differ, functions)), facts.padding(stage)
            reader = Pipeline(self._x)
            self._notes = [note for note in reader.notes if " trace" in note]
        else:
            reader = readers.Batches(self._x)
        start = 0
        with contextlib.closing(reader.lots()) as lots:
            for lot in lots:
                arrays = _arrays(batch.keras_parts(lot.data))
                for row in [row for row in rows if row not in self._found]:
                    at = (self._first_row or 0) + row - start
                    if is_ordered and not 0 <= at < lot.size:
                        continue
                    same = self._rows_like(row, arrays, lot.size, padding)
                    same = [at] if is_ordered and (is_random or at in same) else same
                    taken = [own for other, own in self._found.values() if other is lot]
                    for own in [own for own in same if own not in taken and lot.is_named(own)][:1]:
                        self._found[row] = lot, own
                start += lot.size
                if self._found.keys() >= set(rows):
                    return None
                if time.perf_counter() > deadline:
                    return (
                        f"The sample is not among the {start:,} records read in the time allowed."
                    )
        if is_ordered:  # The call has gone round a `repeat`.
            self._first_row = None
            return self._look_for(rows, deadline)
        if is_random or isinstance(reader, readers.Batches):
            return "No record gave this row again, as happens with random augmentation."
        return "No record gave this row again, so it may depend on the others in its batch."

    def _rows_like(
        self, row: int, arrays: dict[Any, Array], size: int, padding: Sequence[Any]
    ) -> list[int]:
        shared = [path for path in arrays if path in self._arrays and len(arrays[path]) == size]
        candidates = np.arange(size if shared else 0)
        for path in sorted(shared, key=lambda path: arrays[path].size):
            if candidates.size:
                wanted = np.asarray(self._arrays[path][row])
                candidates = _matching(arrays[path], candidates, wanted, padding)
        return list(map(int, candidates))


def _arrays(parts: dict[str, Any]) -> dict[Any, Array]:
    found = {}
    for leaf in batch.leaves(parts):
        value = leaf.value.to_tensor() if isinstance(leaf.value, tf.RaggedTensor) else leaf.value
        if isinstance(array := batch.as_arrays(value), np.ndarray) and array.ndim:
            found[leaf.path] = array
    return found


def _matching(array: Array, rows: Array, wanted: Array, padding: Sequence[Any]) -> Array:
    """Those of the rows that equal `wanted`. Either may have more padding than the other."""
    if array.ndim != wanted.ndim + 1:
        return rows[:0]
    shared = tuple(slice(min(pair)) for pair in zip(array.shape[1:], wanted.shape, strict=True))
    cells, own = array[(slice(None), *shared)].reshape(len(array), -1), wanted[shared]
    own = np.ravel(own)
    for stride in max(own.size // _GLANCE, 1), 1:
        rows = rows[_equal(cells[:, ::stride][rows], own[::stride]).all(axis=1)]
    if array.shape[1:] == wanted.shape:
        return rows

    def is_padding(values: Array) -> bool:
        outside = np.ones(values.shape, bool)
        outside[shared] = False
        return all(value in (0, b"", *padding) for value in np.unique(values[outside]))

    return (
        rows[[is_padding(wanted) and is_padding(array[row]) for row in rows]] if rows.size else rows
    )


def _equal(cells: Array, wanted: Array) -> Array:
    """A map on a whole batch may round a row differently in another place."""
    if not is_numeric(wanted) or wanted.dtype.kind in "iub":
        return np.asarray(cells == wanted)
    return np.isclose(as_real(cells), as_real(wanted), rtol=1e-6, atol=0, equal_nan=True)
