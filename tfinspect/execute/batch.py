"""The parts of a batch, under the names that the user knows them by."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.replay.step import Feed
from tfinspect.replay.value import RowLayout

KERAS_PARTS = ("x", "y", "sample_weight")


class Batch(NamedTuple):
    """The data of one step."""

    data: Any
    """As the model received it."""
    parts: dict[str, Any]
    """The data by argument: `x`, `y` and `sample_weight`, or a function's parameters."""
    inputs: list[Tensor]
    """All that the step takes, flat, variables included."""


class Leaf(NamedTuple):
    """One dense, sparse or ragged tensor of a batch."""

    path: tuple[Any, ...]
    """The argument's name, then the keys and positions inside it."""
    value: Any

    @property
    def name(self) -> str:
        keys = (json.dumps(key, ensure_ascii=False, default=str) for key in self.path[1:])
        return str(self.path[0]) + "".join(f"[{key}]" for key in keys)


def take(iterator: Any, count: int) -> list[Any]:
    """The next batches, in the way that Keras takes them. Fewer where the data ends."""
    batches: list[Any] = []
    with guard.users_errors():
        while len(batches) < count and (optional := iterator.get_next_as_optional()).has_value():
            batches.append(optional.get_value())
    return batches


def keras_parts(batch: Any) -> dict[str, Any]:
    """Split a batch into `x`, `y` and `sample_weight`, as Keras does."""
    return dict(zip(KERAS_PARTS, keras.utils.unpack_x_y_sample_weight(batch), strict=True))


def leaves(parts: dict[str, Any]) -> list[Leaf]:
    """The tensors of a batch, each with its place in the arguments."""
    return [
        Leaf((name, *path), value)
        for name, part in parts.items()
        for path, value in tf_private.flatten_with_paths(part)
        if tf.is_tensor(value) or isinstance(value, tf.distribute.DistributedValues)
        if not isinstance(value, tf.Variable | keras.Variable)
    ]


def per_replica(value: Any) -> Sequence[Any]:
    """The pieces of a distributed value, one for each replica. Any other value is one piece."""
    return value.values if isinstance(value, tf.distribute.DistributedValues) else [value]


def feeds(parts: dict[str, Any], inputs: Sequence[Tensor]) -> dict[int, Feed]:
    """Which of a function's flat inputs are the batch."""
    described: dict[int, Feed] = {}
    found = leaves(parts)
    sizes = [_rows(piece) for piece in per_replica(_first_with_rows(found))]
    for number, leaf in enumerate(found):
        pieces = per_replica(leaf.value)
        for replica, piece in enumerate(pieces):
            name = leaf.name if len(pieces) == 1 else f"{leaf.name}/replica_{replica}"
            has_rows = len(pieces) == len(sizes) and 0 < _rows(piece) == sizes[replica]
            dense = isinstance(piece, tf.Tensor)
            rows = RowLayout(0 if dense else None, _rows(piece), sum(sizes[:replica]))
            for part, tensor in enumerate(tf.nest.flatten(piece, expand_composites=True)):
                described.setdefault(
                    id(tensor),
                    Feed(
                        name if dense else f"{name}/part_{part}",
                        rows if has_rows else None,
                        number if dense else None,
                    ),
                )
    return {i: described[id(tensor)] for i, tensor in enumerate(inputs) if id(tensor) in described}


def row_count(parts: dict[str, Any]) -> int:
    return sum(_rows(piece) for piece in per_replica(_first_with_rows(leaves(parts))))


def _first_with_rows(found: list[Leaf]) -> Any:
    return next((leaf.value for leaf in found if any(map(_rows, per_replica(leaf.value)))), None)


def _rows(piece: Any) -> int:
    return 0 if piece is None or not piece.shape.rank else int(piece.shape[0] or 0)


def as_tensors(nest: Any, spec: Any = None) -> Any:
    """Arrays become tensors, as `tf.function` makes them, but never share the caller's memory.

    `spec` is this argument's part of an input signature, whose dtypes the arrays then get.
    """
    if isinstance(nest, tf.Tensor):
        return nest
    if tf.nest.is_nested(nest) and not isinstance(spec, tf.TensorSpec):
        values = tf.nest.flatten(nest)
        specs = [None] * len(values) if spec is None else tf.nest.flatten(spec)
        if len(specs) != len(values):
            return nest  # TensorFlow takes it as it is, or says what is wrong with it.
        return tf.nest.pack_sequence_as(nest, list(map(_as_tensor, values, specs)))
    return _as_tensor(nest, spec)


def _as_tensor(value: Any, spec: Any) -> Any:
    is_array = hasattr(value, "__array__") and not isinstance(value, tf.Variable | type)
    if not is_array or tf.is_tensor(value):
        return value
    if not isinstance(spec, tf.TensorSpec):
        return tf.constant(np.array(value))
    try:
        return tf.convert_to_tensor(np.array(value), spec.dtype)
    except (TypeError, ValueError):
        return value


def as_arrays(nest: Any) -> Any:
    """A batch in NumPy. Replicas are joined, and a sparse or ragged tensor becomes a dict."""

    def convert(value: Any) -> Any:
        if isinstance(value, tf.distribute.DistributedValues):
            pieces = [convert(piece) for piece in value.values]
            joinable = all(isinstance(piece, np.ndarray) and piece.ndim for piece in pieces)
            return np.concatenate(pieces) if joinable else pieces
        if isinstance(value, tf.SparseTensor):
            names = ("indices", "values", "dense_shape")
            return {name: convert(getattr(value, name)) for name in names}
        if isinstance(value, tf.RaggedTensor):
            return {"values": convert(value.values), "row_splits": convert(value.row_splits)}
        if isinstance(value, tf.Tensor):
            return None if value.dtype in (tf.resource, tf.variant) else tf_private.view(value)
        return np.asarray(value) if isinstance(value, bool | int | float | np.ndarray) else None

    return tf.nest.map_structure(convert, nest)


def from_arrays(nest: Any) -> Any:
    """Turn what `as_arrays` gave back into tensors."""
    if isinstance(nest, dict):
        parts = {key: from_arrays(value) for key, value in nest.items()}
        if parts.keys() == {"indices", "values", "dense_shape"}:
            return tf.SparseTensor(**parts)
        is_ragged = parts.keys() == {"values", "row_splits"}
        return tf.RaggedTensor.from_row_splits(**parts) if is_ragged else parts
    if isinstance(nest, tuple | list):
        items = map(from_arrays, nest)
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return None if nest is None else tf.constant(nest)


def tensors_in(nest: Any) -> list[Tensor]:
    """The plain tensors in a nest, in the order of a function's flat inputs or outputs."""
    flat = tf.nest.flatten(nest, expand_composites=True)
    return [tensor for tensor in flat if isinstance(tensor, tf.Tensor)]


def without_optionals(data: Any) -> Any:
    """A dataset gives a missing input as an empty optional, which Keras turns back into `None`."""
    optional = tf.experimental.Optional | tf.OptionalSpec
    if not any(isinstance(leaf, optional) for leaf in tf.nest.flatten(data)):
        return data
    return tf.nest.map_structure(lambda leaf: None if isinstance(leaf, optional) else leaf, data)


def without_handles(data: Any) -> Any:
    """Only a batch's values: a variable, an iterator or any other object becomes `None`."""

    def convert(leaf: Any) -> Any:
        is_tensor = tf.is_tensor(leaf) and not isinstance(leaf, tf.Variable | keras.Variable)
        if is_tensor or isinstance(leaf, tf.distribute.DistributedValues):
            return None if any(t.dtype == tf.resource for t in tensors_in(leaf)) else leaf
        return leaf if isinstance(leaf, bool | int | float | np.ndarray) else None

    return tf.nest.map_structure(convert, data)


def size_of(tensor: Tensor) -> int:
    """The bytes that a tensor takes."""
    if tensor.dtype == tf.string:
        return int(tf_private.view(tf.raw_ops.StringLength(input=tensor)).sum(dtype=np.int64))
    return int(tf_private.count_of(tensor) * tensor.dtype.size)
