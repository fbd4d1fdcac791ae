"""Run a faulty step again with healthy rows, to see whether the suspects were really at fault."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.executable import Executable
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import is_finite
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Birth, IndexFault, Trace
from tfinspect.replay import heap
from tfinspect.replay.draws import StreamPosition
from tfinspect.replay.recorder import Recorder


class Swaps:
    """The runs of one step with other rows. Faults in the same rows share their runs."""

    def __init__(
        self, executable: Executable, snapshot: Snapshot, parts: dict[str, Any], trace: Trace
    ) -> None:
        self._executable, self._snapshot, self._trace = executable, snapshot, trace
        self._leaves = batch.leaves(parts)
        self.size = batch.row_count(parts)
        self._left: dict[frozenset[int], Collection[Hashable]] = {}

    def is_sound_without(self, fault: Birth | IndexFault, rows: Iterable[int]) -> bool:
        """With another row of the batch in the place of each of these."""
        suspects = frozenset(rows)
        others = {row for other in self._trace.faults for row in other.rows or ()}
        if len(suspects | others) < self.size:  # The stand-in must not have a fault of its own.
            suspects |= others
        if suspects not in self._left:
            healthy = next(row for row in range(self.size) if row not in suspects)
            order = [healthy if row in suspects else row for row in range(self.size)]
            values = {at: _reordered(leaf.value, order) for at, leaf in enumerate(self._leaves)}
            left = set(self._faults_left(values))
            # An eager step was recorded with its shapes, which another text or ragged row changes.
            plain = {at: pieces for at, pieces in values.items() if _keeps_shapes(pieces[0])}
            if left and 0 < len(plain) < len(values):
                left &= set(self._faults_left(plain))
            if left and len(plain) < len(values) and self._cannot_take(values):
                left -= self._moving_with(suspects)
            self._left[suspects] = left
        return self._place(fault) not in self._left[suspects]

    def _cannot_take(self, pieces: Mapping[int, Sequence[Any]]) -> bool:
        if self._executable.is_compiled:
            return False
        return self._ended_early(self._replay(self._snapshot_with(pieces)))

    def _moving_with(self, suspects: frozenset[int]) -> set[Hashable]:
        """The places whose faults follow these rows in a rotated batch, which keeps its shapes."""
        order = [*range(1, self.size), 0]
        values = {at: _reordered(leaf.value, order) for at, leaf in enumerate(self._leaves)}
        after = _rows_by_place(self._replay(self._snapshot_with(values)))
        return {
            place
            for place, rows in _rows_by_place(self._trace).items()
            if rows and rows <= suspects and rows == {order[row] for row in after.get(place, ())}
        }

    def is_sound_with(self, fault: Birth | IndexFault, arrays: Mapping[int, Array]) -> bool:
        """With these arrays in the place of some tensors of the batch, by their numbers."""
        values = {at: _like(self._leaves[at].value, array) for at, array in arrays.items()}
        return self._place(fault) not in self._faults_left(values)

    def _place(self, fault: Birth | IndexFault) -> Hashable:
        return self._trace.dumps[fault.dump].node.place

    def _snapshot_with(self, pieces: Mapping[int, Sequence[Any]]) -> Snapshot:
        exchanged = {
            id(old): new
            for at, own in pieces.items()
            for old, new in zip(
                batch.tensors_in(list(batch.shares(self._leaves[at].value))),
                batch.tensors_in(list(own)),
                strict=True,
            )
        }
        inputs = tuple(exchanged.get(id(given), given) for given in self._snapshot.inputs)
        # A batch that the step takes from an iterator is among its draws.
        draws = {
            tap: exchanged.get(id(given), given) for tap, given in self._snapshot.draws.items()
        }
        return replace(self._snapshot, inputs=inputs, draws=draws)

    def _faults_left(self, pieces: Mapping[int, Sequence[Any]]) -> Collection[Hashable]:
        """The places that still do harm when leaves of the batch have these pieces instead."""
        snapshot, faults = self._snapshot_with(pieces), self._trace.faults
        every = set(map(self._place, faults))
        if self._shows_in_a_rerun():
            if self._reruns_soundly(snapshot):
                return ()
            firsts = {self._place(f) for f in faults if isinstance(f, Birth) and not f.parents}
            if len(firsts) == 1 and not any(self._may_be_intended(f) for f in faults):
                return every
        return every if self._trace.rewritten else self._replayed(snapshot, every)

    def _may_be_intended(self, fault: Birth | IndexFault) -> bool:
        return isinstance(fault, Birth) and fault.source == "constant"

    def _shows_in_a_rerun(self) -> bool:
        """A bad index, a decision and a failed check leave no trace in a step's results."""
        hidden = self._trace.index_faults or any(
            harm.role in ("decision", "check") for harm in self._trace.harms
        )
        streams = any(isinstance(draw, StreamPosition) for draw in self._snapshot.draws.values())
        return self._executable.reruns_exactly and not hidden and not streams

    def _reruns_soundly(self, snapshot: Snapshot) -> bool:
        heap.trim_for(sum(map(batch.size_of, snapshot.variables.values())))
        try:
            rerun = self._executable.rerun(snapshot)
        except tf.errors.OpError:
            return False
        results = zip(self._executable.outline.results, rerun.outputs, strict=True)
        ends = [*((result.name, tensor) for result, tensor in results), *rerun.state.items()]
        harmed = {harm.name for harm in self._trace.harms}
        return all(is_finite(t) for name, t in ends if name in harmed and _is_inexact(t))

    def _replay(self, snapshot: Snapshot) -> Trace:
        recorder = Recorder(budget=0)
        known: dict[Any, Tensor] = dict(snapshot.draws)
        harms = self._executable.replay(snapshot, known, recorder)
        return recorder.trace(self._trace.dumps[0].step, harms, rewritten=False)

    def _replayed(self, snapshot: Snapshot, every: Collection[Hashable]) -> Collection[Hashable]:
        again = self._replay(snapshot)
        return every if self._ended_early(again) else _rows_by_place(again).keys()

    def _ended_early(self, again: Trace) -> bool:
        """Whether a replay stopped before it got to the first fault."""
        return bool(again.notes) and len(again.dumps) <= min(f.dump for f in self._trace.faults)


def _rows_by_place(trace: Trace) -> dict[Hashable, set[int]]:
    found: dict[Hashable, set[int]] = {}
    for fault in trace.faults:
        found.setdefault(trace.dumps[fault.dump].node.place, set()).update(fault.rows or ())
    return found


def _keeps_shapes(piece: Any) -> bool:
    return isinstance(piece, tf.Tensor) and piece.dtype != tf.string


def _is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _reordered(value: Any, order: list[int]) -> Sequence[Any]:
    """Each replica's piece of a leaf, with its rows taken in this order."""
    pieces = batch.shares(value)
    if sum(piece.shape[0] or 0 for piece in pieces if piece.shape.rank) != len(order):
        return pieces
    if all(isinstance(piece, tf.Tensor) for piece in pieces):
        return _like(value, np.concatenate([tf_private.view(piece) for piece in pieces])[order])
    if len(pieces) == 1 and isinstance(value, tf.RaggedTensor):
        return [tf.gather(value, order)]
    if len(pieces) == 1 and isinstance(value, tf.SparseTensor):
        rows = tf.sparse.split(value, len(order), axis=0)
        return [tf.sparse.concat(0, [rows[row] for row in order])]
    return pieces


def _like(value: Any, array: Array) -> Sequence[Tensor]:
    """An array, cut into pieces like those of a leaf."""
    pieces = batch.shares(value)
    ends = np.cumsum([piece.shape[0] for piece in pieces])
    return [
        tf.constant(cut.astype(piece.dtype.as_numpy_dtype), piece.dtype)
        for cut, piece in zip(np.split(array, ends[:-1]), pieces, strict=True)
    ]
