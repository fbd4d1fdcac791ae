"""Every private name of `tf.data` and of Keras's data adapters that tfinspect relies on."""

import copy
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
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


def unshuffled_images(dataset: Any) -> Any:
    """If it is an iterator of `ImageDataGenerator`, a copy that gives its images in their order.

    Reading the iterator itself would move its seed on, and write to its `save_to_dir`.
    """
    if not all(hasattr(dataset, name) for name in ("index_array", "total_batches_seen", "n")):
        return None
    own = copy.copy(dataset)
    own.index_array, own.save_to_dir = np.arange(dataset.n), None
    return own


def holds_a_split(images: Any) -> bool:
    """Whether an iterator of `ImageDataGenerator` may have been given only a part of the array."""
    return bool(getattr(getattr(images, "image_data_generator", None), "_validation_split", 0))


READERS = ("text", "tfrecord", "fixed", "csv")
"""The kinds of the stages that read records from files."""
_SERIALISED_ELEMENTS_MOST = 1 << 22
_KINDS = {
    "_TensorSliceDataset": "slices",
    "_TensorDataset": "constant",
    "_RangeDataset": "range",
    **dict.fromkeys(("_TextLineDataset", "TextLineDatasetV2"), "text"),
    **dict.fromkeys(("_TFRecordDataset", "TFRecordDatasetV2"), "tfrecord"),
    **dict.fromkeys(("_FixedLengthRecordDataset", "FixedLengthRecordDatasetV2"), "fixed"),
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
    """The traced function that a stage such as `map` or `filter` calls for each element."""

    def __init__(self, wrapper: Any) -> None:
        self.concrete, self.python = wrapper.function, wrapper._func
        self.takes, self.gives = wrapper._input_structure, wrapper.output_structure

    @cached_property
    def op_types(self) -> frozenset[str]:
        """The types of all its ops, with those of the functions that it calls."""
        return frozenset(node.op for node in self.nodes)

    @cached_property
    def nodes(self) -> list[Any]:
        """The `NodeDef` of each of those ops."""
        graph = self.concrete.graph.as_graph_def()
        return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]

    def call(self, element: Any, captured: Sequence[Any]) -> Any:
        """Call the trace, with `captured` for the tensors that it captured. No Python runs."""
        structure = _tensorflow("data.util.structure")
        flat = structure.to_tensor_list(self.takes, element)
        results = self.concrete._call_flat(flat, list(captured))
        return structure.from_tensor_list(self.gives, tf.nest.flatten(results))

    def call_python(self, element: Any) -> Any:
        """Call its Python function under AutoGraph, as the stage did when it traced it."""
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
        """The stages that it reads from."""
        if self.kind in ("generator", *READERS):
            return []
        stages = [Stage(dataset) for dataset in self.dataset._inputs()]
        if self.kind == "unbatch" and stages[0].kind == "restructure":
            return (
                stages[0].inputs[0].inputs
            )  # It flattens its elements first, in a map of its own.
        return stages

    @cached_property
    def functions(self) -> list[Function]:
        """All that the stage calls. `group_by_window` has three, and most stages none."""
        return [Function(wrapper) for wrapper in self.dataset._functions()]

    @property
    def function(self) -> Function:
        """The one function of a `map`, a `filter`, an `interleave` or the like."""
        return self.functions[0]

    def setting(self, name: str) -> Any:
        """An argument that the stage was made with, mostly as a tensor. `None` if it has none."""
        return getattr(self.dataset, f"_{name}", None)

    def number(self, name: str) -> Any:
        """Such an argument as a plain value. `None` also if only a running graph would know it."""
        return tf.get_static_value(self.setting(name))

    @property
    def paths(self) -> Any:
        """The names of a reader's files, as one tensor."""
        given = self.dataset._filenames
        return tf.reshape(given if tf.is_tensor(given) else given._tensors[0], [-1])

    @property
    def is_counter(self) -> bool:
        """Whether it is a source without an end, such as what `enumerate` counts with."""
        if self.inputs:
            return False
        if tf.executing_eagerly():
            return bool(self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
        # Inside a function there is no cardinality, but `enumerate` wraps its range in this op.
        variant = self.dataset._variant_tensor
        return bool(tf.is_symbolic_tensor(variant) and variant.op.type == "RewriteDataset")

    @property
    def reads_in_order(self) -> bool:
        """Whether a reader of files finishes each before it begins the next."""
        if not hasattr(self.dataset, "_impl") or self.paths.shape[0] == 1:
            return True
        return Stage(self.dataset._impl).kind == "flat_map"

    @cached_property
    def is_sloppy(self) -> bool:
        """Whether it runs in parallel and may have been told `deterministic=False`."""
        if self.setting("deterministic") is not None:
            return bool(self.setting("deterministic") == "false")
        if self.kind != "interleave" or self.setting("num_parallel_calls") is None:
            return False
        # `interleave` keeps that argument only in its op, which only the pipeline's graph shows.
        if not tf.executing_eagerly() or self._held_elements() > _SERIALISED_ELEMENTS_MOST:
            return True
        try:
            nodes = graph_of(self.dataset).node
        except tf.errors.OpError:
            return True
        return any(n.attr["deterministic"].s == b"false" for n in nodes if "Interleave" in n.op)

    def _held_elements(self) -> int:
        """How many numbers and strings the pipeline holds in memory, up to this stage."""
        captured = (t for function in self.functions for t in function.concrete.captured_inputs)
        own = sum(
            t.shape.num_elements() or 0 for t in (*(self.setting("tensors") or ()), *captured)
        )
        return int(own + sum(stage._held_elements() for stage in self.inputs))

    @property
    def stored_copy(self) -> str | None:
        """The path of a `cache` or a `snapshot` that has been written, if the stage is one."""
        if self.kind == "cache" and (path := self.number("filename")):
            pattern = "{}.index"
        elif self.kind == "snapshot":
            path, pattern = self.setting("path"), "{}/*/snapshot.metadata"
        else:
            return None
        path = os.fsdecode(np.asarray(path).item())
        return path if tf.io.gfile.glob(pattern.format(path)) else None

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
    """The dataset in the order of a shuffle that is the same in every epoch. No seed is drawn."""
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=dataset._variant_tensor,
        **{name: shuffle.setting(name) for name in ("buffer_size", "seed", "seed2")},
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=False,
        **dataset._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def graph_of(dataset: tf.data.Dataset) -> Any:
    """The whole pipeline as a `GraphDef`."""
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialised = dataset._as_serialized_graph(external_state_policy=policy)
    return tf.compat.v1.GraphDef.FromString(serialised.numpy())


def edited_copy(dataset: tf.data.Dataset, edit: Callable[[Any], None]) -> tf.data.Dataset:
    """A pipeline that shares no state with this one. `edit` changes its `GraphDef` first."""
    graph = graph_of(dataset)
    edit(graph)
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
