"""Hold a snapshot where it is least in the way: on the device, on the host, or in a file."""

import tempfile
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch, variables
from tfinspect.execute.snapshot import Snapshot
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.replay.recorder import trim_heap_for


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

    def spill(self) -> None:
        """Move it to a temporary file. Raises `OSError`, and leaves none, if it does not fit."""
        if isinstance(self._own, Snapshot):
            self._own = _Spilled(self._own)
            trim_heap_for(self.size)

    def thaw(self) -> None:
        """Count the frozen variables too, since the model may change or go."""
        if self._frozen:
            frozen_size = sum(map(batch.size_of, self._frozen.values()))
            self._own, self._frozen, self._is_on_host = self.snapshot, {}, False
            self.size += frozen_size


class _Stored(NamedTuple):
    """Where one tensor lies in a spilled snapshot's file."""

    offset: int
    size: int
    dtype: tf.DType
    shape: tuple[int, ...]


class _Spilled:
    """A snapshot in a file without a name. Only the tensors' bytes go there."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives on)
        close = weakref.finalize(self, self._file.close)
        try:
            self._stored = [self._write(tensor) for tensor in _tensors(snapshot)]
        except BaseException:
            close()
            raise
        places = {id(tensor): place for place, tensor in enumerate(_tensors(snapshot))}
        self._layout = _Layout(snapshot, places)

    def read(self) -> Snapshot:
        return self._layout.filled([self._read(stored) for stored in self._stored])

    def _write(self, tensor: Tensor) -> _Stored:
        offset = self._file.tell()
        if tensor.dtype == tf.string:
            data = np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)
        else:
            data = np.ascontiguousarray(tf_private.view(tensor)).reshape(-1).view(np.uint8)
        data.tofile(self._file)
        return _Stored(offset, data.size, tensor.dtype, tf_private.shape_of(tensor))

    def _read(self, stored: _Stored) -> Tensor:
        self._file.seek(stored.offset)
        data = np.fromfile(self._file, np.uint8, stored.size)
        with tf.device("CPU"):
            if stored.dtype == tf.string:
                return tf.io.parse_tensor(data.tobytes(), tf.string)
            return tf.constant(data.view(stored.dtype.as_numpy_dtype).reshape(stored.shape))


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
