"""Every private name of `tf.data` and of Keras's data adapters that tfinspect relies on."""

import sys
from typing import Any

import keras
import tensorflow as tf


def are_arrays(x: Any, y: Any, sample_weight: Any) -> bool:
    """Whether `fit` would slice these into batches itself."""
    adapter = sys.modules["keras.src.trainers.data_adapters.array_data_adapter"]
    return bool(adapter.can_convert_arrays((x, y, sample_weight)))


def as_fit_converts(x: Any, y: Any, sample_weight: Any) -> Any:
    """Arrays and frames in the dtypes and the nesting that `fit` gives them."""
    slicing = sys.modules["keras.src.trainers.data_adapters.array_slicing"]
    if keras.tree.is_nested(y) and not (
        sample_weight is None or keras.tree.is_nested(sample_weight)
    ):
        sample_weight = keras.tree.map_structure(lambda _: sample_weight, y)

    def convert(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, tf.SparseTensor):
            return leaf
        converted = slicing.convert_to_sliceable(leaf, target_backend="tensorflow")
        converted = (
            getattr(converted, "sparse", converted) if isinstance(converted, tuple) else converted
        )
        if not tf.is_tensor(converted):
            converted = tf.convert_to_tensor(converted)
        return converted.numpy() if isinstance(converted, tf.Tensor) else converted

    packed = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
    return keras.tree.lists_to_tuples(keras.tree.map_structure(convert, packed))
