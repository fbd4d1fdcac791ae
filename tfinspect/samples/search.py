"""Find the rows of a faulty batch again in the data of an ordinary call, by reading it anew.

This is for data that cannot be indexed by row: a pipeline, a `PyDataset`, sparse or ragged arrays.
"""

import contextlib
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.private import keras_private
from tfinspect.private.data_private import Stage
from tfinspect.record import Evidence
from tfinspect.samples import readback, readers
from tfinspect.samples.lots import Lot, Reader, evidence_of
from tfinspect.samples.origins import Unknown
from tfinspect.samples.pipeline import facts
from tfinspect.samples.pipeline.reader import Pipeline
from tfinspect.samples.tables import Data

_USE_SCAN = "tfinspect.scan(model, data) lists every bad sample."
_ARRAY_BATCH_SIZE = 256


def is_needed(data: Data) -> bool:
    """Whether the rows of this data can be found only by a `Search`."""
    if isinstance(data.parts["x"], (tf.data.Dataset, *keras_private.classes().py_dataset)):
        return True
    return any(
        isinstance(leaf, tf.SparseTensor | tf.RaggedTensor) or hasattr(leaf, "tocsr")
        for leaf in keras.tree.flatten(data.parts)
    )


class Search:
    """Looks for the records that give some rows of one batch, and remembers what it has found.

    The data was shuffled out of sight, so a record is known by its content: it must read back as
    the row. A random map gives other content each time. Then a record is taken only if the order
    is certain, it comes at the row's place, and all that is not random reads back.
    """

    def __init__(
        self, data: Data, parts: dict[str, Any], first_row: int | None, seconds: float
    ) -> None:
        """`parts` is the batch. `first_row` is how many rows the call took before it, if known."""
        self._data, self._parts, self._first_row, self._seconds = data, parts, first_row, seconds
        self._rows = readback.WantedRows(parts)
        self._stage = Stage(x) if isinstance(x := data.parts["x"], tf.data.Dataset) else None
        self._found: dict[int, tuple[Lot, int]] = {}
        self._failure: str | None = None
        self.spent = 0.0
        """How many seconds it has taken so far."""

    def evidence(self, rows: Sequence[int]) -> Evidence:
        """The names of the records in these rows, or why they are not known."""
        if (places := self.places(rows)) is None:
            return Evidence(untraced=f"{self._failure} {_USE_SCAN}")
        doubts = dict.fromkeys(lot.name(row).doubt for lot, row in places)
        return replace(evidence_of(places), untraced=" ".join(filter(None, doubts)) or None)

    def doubt(self) -> Unknown | None:
        """For a NaN whose record was not found: `None` if no stage can have computed it."""
        if self._stage is None or not facts.can_make_nan(self._stage):
            return None
        return Unknown(f"{self._failure or 'Its record is not known.'} {_USE_SCAN}")

    def places(self, rows: Sequence[int]) -> list[tuple[Lot, int]] | None:
        """For each of these rows, a lot and the same row in it. `None` unless all are found."""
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
        """Read the data until these rows are found. Gives the reason if some are not."""
        stage, reader = self._stage, self._reader()
        if reader is None:
            return "The sample is not known, as a generator cannot be read twice."
        padding = facts.padding(stage) if stage else []
        random = readback.random_paths(self._parts, facts.random_tensors(stage)) if stage else set()
        # A first pass looks only at each row's own place, so that of equal rows the right one is
        # named. It finds nothing once the call has gone round a `repeat`.
        is_ordered = stage is not None and self._first_row is not None and facts.keeps_order(stage)
        for first_row in (self._first_row, None) if is_ordered else (None,):
            start = 0
            with contextlib.closing(reader.lots()) as lots:
                for lot in lots:
                    shift = None if first_row is None else first_row - start
                    self._look_in(lot, rows, shift, padding, random)
                    start += lot.size
                    if self._found.keys() >= set(rows):
                        return None
                    if time.perf_counter() > deadline:
                        return (
                            f"The sample is not among the {start:,} records read in the time "
                            "allowed."
                        )
                    if first_row is not None and start > first_row + max(rows):
                        break
        if random or isinstance(reader, readers.Batches):
            return "No record gave this row again, as happens with random augmentation."
        return "No record gave this row again, so it may depend on the others in its batch."

    def _reader(self) -> Reader | None:
        """`None` for a pipeline that reads from a generator."""
        x = self._data.parts["x"]
        if self._stage is not None:
            return None if facts.has_op(self._stage, "GeneratorDataset") else Pipeline(x)
        if isinstance(x, keras_private.classes().py_dataset):
            return readers.Batches(x)
        return readers.Arrays(self._data, _ARRAY_BATCH_SIZE)

    def _look_in(
        self,
        lot: Lot,
        rows: Sequence[int],
        shift: int | None,
        padding: Sequence[Any],
        random: set[Hashable],
    ) -> None:
        """Note which of the rows are in this lot. With `shift`, each can be only so far on."""
        missing = [row for row in rows if row not in self._found]
        if shift is not None:
            missing = [row for row in missing if 0 <= row + shift < lot.size]
        if not missing:
            return
        given = readback.WantedRows(batch.keras_parts(lot.data))
        for row in missing:
            wanted = self._rows.row(row)
            if shift is None:
                same = given.find(wanted, padding)
            else:
                is_same = readback.is_same_row(given.row(row + shift), wanted, padding, random)
                same = [row + shift] if is_same else []
            taken = [own for other, own in self._found.values() if other is lot]
            if free := [own for own in same if own not in taken]:
                self._found[row] = lot, free[0]
                lot.name(free[0])  # Now, while the user's Python draws from streams of its own.
