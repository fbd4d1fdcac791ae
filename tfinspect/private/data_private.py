"""Every private name of `tf.data` and of Keras's data adapters that tfinspect relies on."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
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


_KINDS = {
    "_TensorSliceDataset": "slices",
    "_TensorDataset": "constant",
    "_RangeDataset": "range",
    **dict.fromkeys(("_TextLineDataset", "TextLineDatasetV2"), "text"),
    **dict.fromkeys(("_TFRecordDataset", "TFRecordDatasetV2"), "tfrecord"),
    "CsvDatasetV2": "csv",
    **dict.fromkeys(("_MapDataset", "_ParallelMapDataset"), "map"),
    **dict.fromkeys(("_BatchDataset", "_ParallelBatchDataset"), "batch"),
    **dict.fromkeys(
        ("_InterleaveDataset", "_ParallelInterleaveDataset", "ParallelInterleaveDataset"),
        "interleave",
    ),
    "_OptionsDataset": "with_options",
    "_RestructuredDataset": "restructure",
    "_DenseToRaggedDataset": "to_ragged",
    "_DirectedInterleaveDataset": "sample_from_datasets",
}


def _tensorflow(name: str) -> Any:
    return sys.modules[f"tensorflow.python.{name}"]


class Function:
    """What a stage such as `map` or `filter` calls for each element."""

    def __init__(self, wrapper: Any) -> None:
        self.concrete, self.python = wrapper.function, wrapper._func
        self.takes, self.gives = wrapper._input_structure, wrapper.output_structure

    @cached_property
    def op_types(self) -> frozenset[str]:
        """Those of the functions that it calls are among them."""
        return frozenset(node.op for node in self.nodes)

    @cached_property
    def nodes(self) -> list[Any]:
        graph = self.concrete.graph.as_graph_def()
        return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]

    def call(self, element: Any, captured: Sequence[Any]) -> Any:
        """With these in the place of the tensors that it captured. None of its Python runs."""
        structure = _tensorflow("data.util.structure")
        flat = structure.to_tensor_list(self.takes, element)
        results = self.concrete._call_flat(flat, list(captured))
        return structure.from_tensor_list(self.gives, tf.nest.flatten(results))

    def call_python(self, element: Any) -> Any:
        """Trace its Python again, as the stage did."""
        contexts = _tensorflow("autograph.core.ag_ctx")
        switched_on = contexts.ControlStatusCtx(contexts.Status.ENABLED)
        converted = tf.__internal__.autograph.tf_convert(self.python, switched_on)
        return converted(*element) if type(element) is tuple else converted(element)


class Stage:
    """One stage of a `tf.data` pipeline. Its kind is mostly the name of the method that made it."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        while isinstance(dataset, _tensorflow("data.ops.dataset_ops").DatasetV1Adapter):
            dataset = dataset._dataset
        name = type(dataset).__name__
        # A reader of files is a `flat_map` over their names, which may be a pipeline themselves.
        if hasattr(dataset, "_impl") and tf.executing_eagerly():
            dataset, name = dataset._impl, type(dataset._impl).__name__
        self.dataset = dataset
        words = re.findall("[A-Z][a-z]*", name.partition("Dataset")[0])
        self.kind = _KINDS.get(name) or "_".join(words).lower()
        if self.kind == "flat_map" and "GeneratorDataset" in self.function.op_types:
            is_own = self.function.python.__module__.endswith("from_generator_op")
            self.kind = "generator" if is_own else self.kind

    @cached_property
    def inputs(self) -> list["Stage"]:
        is_source = self.kind in ("generator", "text", "tfrecord")
        return [] if is_source else [Stage(dataset) for dataset in self.dataset._inputs()]

    @cached_property
    def function(self) -> Function:
        return Function(getattr(self.dataset, "_predicate", None) or self.dataset._map_func)

    @property
    def has_function(self) -> bool:
        return hasattr(self.dataset, "_predicate") or hasattr(self.dataset, "_map_func")

    def setting(self, name: str, otherwise: Any = None) -> Any:
        """An argument of the stage as it keeps it, mostly as a tensor."""
        return getattr(self.dataset, f"_{name}", otherwise)

    def number(self, name: str) -> Any:
        """The same as a plain value. `None` if only running a graph would give it."""
        return tf.get_static_value(self.setting(name))

    @property
    def paths(self) -> Any:
        """The names of a reader's files, as one tensor."""
        given = self.dataset._filenames
        return tf.reshape(given if tf.is_tensor(given) else given._tensors[0], [-1])

    @property
    def generator(self) -> Any:
        """The function that `from_generator` was given."""
        step = inspect.getclosurevars(self.function.python).nonlocals["generator_next_fn"]
        return inspect.getclosurevars(step).nonlocals["generator_state"]._generator

    @property
    def window_starts(self) -> Any:
        """If `timeseries_dataset_from_array` made this map, where each of its windows begins."""
        if not getattr(self.function.python, "__module__", "").endswith("timeseries_dataset_utils"):
            return None
        counter, table = self.inputs[0].inputs
        return table.inputs[0].setting("tensors")[0].numpy() if counter.kind == "range" else None


def shuffled_like(dataset: tf.data.Dataset, shuffle: Stage) -> tf.data.Dataset:
    """In the order of a shuffle that is the same in every epoch. It draws no new seed."""
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=dataset._variant_tensor,
        **{name: shuffle.setting(name) for name in ("buffer_size", "seed", "seed2")},
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=False,
        **dataset._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def graph_of(dataset: tf.data.Dataset) -> Any:
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialised = dataset._as_serialized_graph(external_state_policy=policy)
    return tf.compat.v1.GraphDef.FromString(serialised.numpy())


def edited_copy(dataset: tf.data.Dataset, edit: Callable[[Any], None]) -> tf.data.Dataset:
    """A pipeline that shares no state with this one. `edit` changes its `GraphDef` first."""
    graph = graph_of(dataset)
    edit(graph)
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
