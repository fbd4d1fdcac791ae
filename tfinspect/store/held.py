"""Hold a snapshot where it is least in the way: on the device, on the host, or in a file."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch, variables
from tfinspect.execute.snapshot import Snapshot
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array
from tfinspect.replay.recorder import trim_heap_for
from tfinspect.store import blocks


class Held:
    """Holds one snapshot, and can move it to the host or to a file.

    The values of frozen variables are the model's own memory, so they neither count nor move.
    """

    def __init__(self, snapshot: Snapshot, frozen: Collection[str]) -> None:
        values = snapshot.variables
        self._frozen = {path: value for path, value in values.items() if path in frozen}
        own = {path: value for path, value in values.items() if path not in frozen}
        self._own: Snapshot | _Spilled = replace(snapshot, variables=own)
        held = (
            *own.values(),
            *snapshot.inputs,
            *snapshot.draws.values(),
            *snapshot.earlier.values(),
        )
        tensors = [tensor for tensor in held if isinstance(tensor, tf.Tensor)]
        self.size = sum(map(batch.size_of, tensors))
        self._is_on_host = all(map(variables.is_on_host, tensors))

    @property
    def snapshot(self) -> Snapshot:
        own = self._own.read() if isinstance(self._own, _Spilled) else self._own
        return replace(own, variables=own.variables | self._frozen)

    @property
    def is_spilled(self) -> bool:
        return isinstance(self._own, _Spilled)

    def leave_accelerator(self) -> None:
        if not self._is_on_host and isinstance(self._own, Snapshot):
            moved = {id(tensor): variables.to_host(tensor) for tensor in _tensors(self._own)}
            self._own = _mapped(self._own, lambda leaf: moved.get(id(leaf), leaf))
            self._is_on_host = True

    def spill(self, earlier: "Held | None") -> None:
        """Move it to a temporary file. Raises `OSError`, and leaves none, if it does not fit.

        `earlier` is a spilled snapshot of the same variables.
        """
        if isinstance(self._own, Snapshot):
            base = earlier._own if earlier and isinstance(earlier._own, _Spilled) else None
            self._own = _Spilled(self._own, base)
            trim_heap_for(self.size)

    def thaw(self) -> None:
        """Count the frozen variables too, since the model may change or go."""
        if self._frozen:
            frozen_size = sum(map(batch.size_of, self._frozen.values()))
            self._own, self._frozen, self._is_on_host = self.snapshot, {}, False
            self.size += frozen_size


class _Stored(NamedTuple):
    """One tensor of a spilled snapshot."""

    pieces: Sequence[blocks.Piece]
    dtype: tf.DType
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        data = blocks.read(self.pieces)
        with tf.device("CPU"):
            if self.dtype == tf.string:
                return tf.io.parse_tensor(data.tobytes(), tf.string)
            return tf.constant(data.view(self.dtype.as_numpy_dtype).reshape(self.shape))


class _Spilled:
    """A snapshot in a temporary file. Only the tensors' bytes go there."""

    def __init__(self, snapshot: Snapshot, earlier: "_Spilled | None") -> None:
        """What its variables share with an `earlier` one's is not written again."""
        self._file, self._stored = blocks.File(), list[_Stored]()
        paths = {id(value): path for path, value in snapshot.variables.items()}
        self._firsts: dict[str, Sequence[blocks.Piece]] = dict(earlier._firsts) if earlier else {}
        """Each variable as it was first written. Later values rest on that, and on no chain."""
        tensors = _tensors(snapshot)
        try:
            for tensor in tensors:
                path = paths.get(id(tensor))
                first = self._firsts.get(path, ()) if path else ()
                pieces = blocks.write(self._file, _bytes_of(tensor), first)
                self._stored.append(_Stored(pieces, tensor.dtype, tf_private.shape_of(tensor)))
                if path:
                    self._firsts.setdefault(path, pieces)
        except BaseException:
            self._file.close()
            raise
        self._layout = _Layout(snapshot, {id(tensor): at for at, tensor in enumerate(tensors)})

    def read(self) -> Snapshot:
        return self._layout.filled([stored.read() for stored in self._stored])


def _bytes_of(tensor: Tensor) -> Array:
    if tensor.dtype == tf.string:
        return np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)
    return np.ascontiguousarray(tf_private.view(tensor)).reshape(-1).view(np.uint8)


class _Layout:
    """A snapshot without its tensors."""

    def __init__(self, snapshot: Snapshot, places: dict[int, int]) -> None:
        self._feeds, nest = snapshot.feeds, _nest(snapshot)
        leaves = tf.nest.flatten(nest, expand_composites=True)
        self._leaves = [
            (places.get(id(leaf)), None if id(leaf) in places else leaf) for leaf in leaves
        ]
        self._structure = tf.nest.map_structure(_spec, nest)

    def filled(self, tensors: list[Tensor]) -> Snapshot:
        leaves = [other if place is None else tensors[place] for place, other in self._leaves]
        nest = tf.nest.pack_sequence_as(self._structure, leaves, expand_composites=True)
        return _snapshot(nest, self._feeds)


def _spec(leaf: Any) -> Any:
    is_composite = tf.nest.flatten(leaf, expand_composites=True)[0] is not leaf
    return tf.type_spec_from_value(leaf) if is_composite else 0


def _nest(snapshot: Snapshot) -> Any:
    return (
        snapshot.batch,
        snapshot.inputs,
        snapshot.variables,
        dict(snapshot.draws),
        snapshot.earlier,
    )


def _snapshot(nest: Any, feeds: Any) -> Snapshot:
    data, inputs, values, draws, earlier = nest
    return Snapshot(data, inputs, feeds, values, draws, earlier)


def _mapped(snapshot: Snapshot, change: Callable[[Any], Any]) -> Snapshot:
    nest = tf.nest.map_structure(change, _nest(snapshot), expand_composites=True)
    return _snapshot(nest, snapshot.feeds)


def _tensors(snapshot: Snapshot) -> list[Tensor]:
    """A snapshot's tensors, each once, without the optionals and datasets, which cannot move."""
    tensors = batch.tensors_in(_nest(snapshot))
    return list({id(tensor): tensor for tensor in tensors if tensor.dtype != tf.variant}.values())
