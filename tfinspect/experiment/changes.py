"""The things that an experiment can change about a step. Each is one small, immutable class."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.stages import RECORD
from tfinspect.execute.variables import State
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor as Value
from tfinspect.record import Array, Dump
from tfinspect.replay import kernels

Rewrite = Callable[[Array], Array]
"""Gives new numbers for a tensor's, which it gets as float64."""
WideType = Literal["float32", "float64", "int64"]

_WIDENED: dict[WideType, tuple[tf.DType, ...]] = {
    "float32": (tf.float16, tf.bfloat16),
    "float64": (tf.float16, tf.bfloat16, tf.float32),
    "int64": (tf.int8, tf.uint8, tf.int16, tf.uint16, tf.int32),
}
WIDEST = {dtype: tf.as_dtype(wide) for wide in ("float64", "int64") for dtype in _WIDENED[wide]}


@dataclass(frozen=True)
class Setup:
    """All that one run on the bench starts from: a snapshot, and what to change inside the step."""

    snapshot: Snapshot
    leaves: Sequence[batch.Leaf] = ()
    """The tensors of the batch, as the snapshot first held them."""
    outputs: Mapping[tuple[str, int], Rewrite] = field(default_factory=dict)
    """By the op's name and the number of its output."""
    operands: Mapping[tuple[str, int], Rewrite] = field(default_factory=dict)
    """By the op's name and the number of its input."""
    wider: Mapping[tf.DType, tf.DType] = field(default_factory=dict)
    wider_ops: Collection[str] | None = None
    """The names of the ops that run in the wider dtypes. `None` is all."""

    @property
    def changes_ops(self) -> bool:
        """Whether the compiled step cannot run it, so that it has to run op by op."""
        return bool(self.outputs or self.operands or self.wider)

    def with_snapshot(self, **fields: Any) -> "Setup":
        return replace(self, snapshot=replace(self.snapshot, **fields))


class Change(Protocol):
    def apply(self, setup: Setup) -> Setup: ...


@dataclass(frozen=True)
class Rows:
    """Other rows of the same batch in the place of some: row `i` becomes row `order[i]`."""

    order: Sequence[int]
    dense_only: bool = False
    """Leave text and ragged rows as they are, so that no tensor in the step changes its shape."""

    def apply(self, setup: Setup) -> Setup:
        pieces = {}
        for number, leaf in enumerate(setup.leaves):
            if not self.dense_only or keeps_shapes(leaf.value):
                pieces[number] = _reordered(leaf.value, np.asarray(self.order))
        return _with_pieces(setup, pieces)


@dataclass(frozen=True)
class Cells:
    """Other values in some dense tensors of the batch, which go by their place among its leaves."""

    arrays: Mapping[int, Array]

    def apply(self, setup: Setup) -> Setup:
        pieces = {at: _cut_like(setup.leaves[at].value, new) for at, new in self.arrays.items()}
        return _with_pieces(setup, pieces)


@dataclass(frozen=True)
class OtherBatch:
    """Another batch of the same shapes, as the flat inputs of the step."""

    inputs: Sequence[Value]

    def apply(self, setup: Setup) -> Setup:
        pairs = zip(setup.snapshot.inputs, self.inputs, strict=True)
        kept = (old if old is None or isinstance(old, str) else new for old, new in pairs)
        return setup.with_snapshot(inputs=tuple(kept))


@dataclass(frozen=True)
class Variables:
    """Other values of some variables, by path."""

    values: State

    def apply(self, setup: Setup) -> Setup:
        return setup.with_snapshot(variables=setup.snapshot.variables | self.values)


@dataclass(frozen=True)
class WithoutTotals:
    """The metrics at 0, so that the step's results are those of its own batch."""

    executable: Executable

    def apply(self, setup: Setup) -> Setup:
        snapshot, uses = setup.snapshot, self.executable.uses
        paths = (str(snapshot.inputs[at]) for at, use in uses.items() if use.role == "metric")
        return Variables({p: tf.zeros_like(snapshot.variables[p]) for p in paths}).apply(setup)


@dataclass(frozen=True)
class Draws:
    """Other results of the step's random and other stateful ops."""

    values: Tapped

    def apply(self, setup: Setup) -> Setup:
        return setup.with_snapshot(draws={**setup.snapshot.draws, **self.values})


@dataclass(frozen=True)
class Tensor:
    """Other values in one tensor: a part of the batch, a variable, a constant or an op's output.

    With `readers`, only those ops get the new values, as when a guard is put in front of one op.
    """

    dump: Dump
    rewrite: Rewrite
    readers: Sequence[Dump] = ()

    def apply(self, setup: Setup) -> Setup:
        dump, snapshot = self.dump, setup.snapshot
        if self.readers:
            read = {
                (reader.node_name, position): self.rewrite
                for reader in self.readers
                for position, index in enumerate(reader.input_indexes)
                if index == dump.index
            }
            return replace(setup, operands={**setup.operands, **read})
        if dump.node.variable in snapshot.variables and not dump.input_indexes:
            value = rewritten(snapshot.variables[dump.node.variable], self.rewrite)
            return Variables({dump.node.variable: value}).apply(setup)
        for position, feed in snapshot.feeds.items():
            if feed.name == dump.node_name:
                inputs = list(snapshot.inputs)
                inputs[position] = rewritten(inputs[position], self.rewrite)
                return setup.with_snapshot(inputs=tuple(inputs))
        # What a pipeline's parser gives is recorded as a part of the record.
        own = dump.node_name.removeprefix(f"{RECORD}/"), dump.output_slot
        return replace(setup, outputs={**setup.outputs, own: self.rewrite})


@dataclass(frozen=True)
class Wider:
    """The same ops in a wider dtype, wherever they have a narrower one of its kind."""

    dtype: WideType
    ops: Collection[str] | None = None
    """Their names. By default it is the whole step, with its batch and its variables."""

    def apply(self, setup: Setup) -> Setup:
        wider = dict.fromkeys(_WIDENED[self.dtype], tf.as_dtype(self.dtype))
        if self.ops is None:
            variables = setup.snapshot.variables.items()
            setup = Variables({path: widened(v, wider) for path, v in variables}).apply(setup)
        return replace(setup, wider=wider, wider_ops=self.ops)


def rewritten(tensor: Value, rewrite: Rewrite) -> Value:
    exact = np.complex128 if tensor.dtype.is_complex else np.float64
    with np.errstate(all="ignore"):
        new = rewrite(tf_private.view(tensor).astype(exact))
        array = np.broadcast_to(new, tensor.shape).astype(tensor.dtype.as_numpy_dtype)
    return _on_device_of(tensor, tf.constant(array, tensor.dtype))


def _on_device_of(old: Value, new: Value) -> Value:
    """A tensor where the one that it replaces was. A replay runs each op where its inputs are."""
    if new.backing_device == old.backing_device:
        return new
    with kernels.on_device_of(old):
        return tf.identity(new)


def widened(tensor: Value, wider: Mapping[tf.DType, tf.DType]) -> Value:
    return tf.cast(tensor, wider[tensor.dtype]) if tensor.dtype in wider else tensor


def keeps_shapes(leaf: Any) -> bool:
    """Whether other rows in this tensor of the batch leave the shapes in a step as they are."""
    piece = batch.per_replica(leaf)[0]
    return isinstance(piece, tf.Tensor) and piece.dtype != tf.string


def take_rows(leaf: Any, rows: Array) -> Any:
    """These rows of an array, or of a dense, ragged or sparse tensor."""
    if not isinstance(leaf, tf.SparseTensor):
        return leaf[rows] if isinstance(leaf, np.ndarray) else tf.gather(leaf, rows)
    indices = leaf.indices.numpy()
    new_rows, entries = np.nonzero(rows[:, None] == indices[:, 0])
    indices = np.column_stack([new_rows, indices[entries, 1:]])
    return tf.SparseTensor(indices, tf.gather(leaf.values, entries), [len(rows), *leaf.shape[1:]])


def _reordered(leaf: Any, order: Array) -> Sequence[Any]:
    """Each replica's piece of a tensor of the batch, with the rows taken in this order."""
    pieces = batch.per_replica(leaf)
    if sum(piece.shape[0] or 0 for piece in pieces if piece.shape.rank) != len(order):
        return pieces
    if all(isinstance(piece, tf.Tensor) for piece in pieces):
        return _cut_like(leaf, np.concatenate([tf_private.view(piece) for piece in pieces])[order])
    return [take_rows(leaf, order)] if len(pieces) == 1 else pieces


def _cut_like(leaf: Any, array: Array) -> Sequence[Value]:
    """An array, cut into one piece for each replica as that tensor of the batch is."""
    pieces = batch.per_replica(leaf)
    ends = np.cumsum([piece.shape[0] for piece in pieces])
    return [
        tf.constant(cut.astype(piece.dtype.as_numpy_dtype), piece.dtype)
        for cut, piece in zip(np.split(array, ends[:-1]), pieces, strict=True)
    ]


def _with_pieces(setup: Setup, pieces: Mapping[int, Sequence[Any]]) -> Setup:
    exchanged = {
        id(old): _on_device_of(old, new)
        for number, own in pieces.items()
        for old, new in zip(
            batch.tensors_in(list(batch.per_replica(setup.leaves[number].value))),
            batch.tensors_in(list(own)),
            strict=True,
        )
    }
    snapshot = setup.snapshot
    inputs = tuple(exchanged.get(id(given), given) for given in snapshot.inputs)
    # A batch that the step takes from an iterator is among its draws.
    draws = {tap: exchanged.get(id(given), given) for tap, given in snapshot.draws.items()}
    return setup.with_snapshot(inputs=inputs, draws=draws)
