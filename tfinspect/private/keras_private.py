"""Every private name of Keras that tfinspect relies on, and where Keras 2 differs from Keras 3.

Keras 2 is the package `tf_keras`. It is used only if the user has imported it.
"""

import contextlib
import copy
import functools
import inspect
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfinspect.record import CallKind

AFTER_LAST_BATCH = "_get_metrics_result_or_logs"
"""The model's method that `fit` calls after an epoch's last batch, before validation."""
VALIDATION_FLAG = "_use_cached_eval_dataset"
"""The keyword with which `fit` calls `evaluate`."""
MAKES_STEP_FUNCTION = re.compile(r"\b_?make_(train_|test_|predict_)?function\b")
"""Matches the qualified names of the compiled functions that run a model's steps."""
NAMES: dict[CallKind, str] = {"fit": "train", "evaluate": "test", "predict": "predict"}


class Classes(NamedTuple):
    """The base classes of each Keras that is in use."""

    layer: tuple[Any, ...]
    model: tuple[Any, ...]
    loss: tuple[Any, ...]
    metric: tuple[Any, ...]
    optimizer: tuple[Any, ...]
    callback: tuple[Any, ...]
    py_dataset: tuple[Any, ...]


def _keras_2() -> Any:
    """`None` until it has been imported in full."""
    module = sys.modules.get("tf_keras")
    return module if hasattr(module, "Model") else None


def classes() -> Classes:
    return _classes(_keras_2())


@functools.cache
def _classes(old: Any) -> Classes:
    packages = [keras] if old is None else [keras, old]
    legacy = () if old is None else (old.optimizers.legacy.Optimizer,)
    return Classes(
        tuple(package.layers.Layer for package in packages),
        tuple(package.Model for package in packages),
        tuple(package.losses.Loss for package in packages),
        tuple(package.metrics.Metric for package in packages),
        (*(package.optimizers.Optimizer for package in packages), *legacy),
        tuple(package.callbacks.Callback for package in packages),
        tuple(package.utils.Sequence for package in packages),
    )


def is_model(value: object) -> bool:
    return isinstance(value, classes().model)


def is_keras_2(layer: object) -> bool:
    return isinstance(layer, classes().layer[1:])


def are_symbolic(arguments: Any) -> bool:
    """Whether a model that gets them only adds itself to a functional model."""
    return any("KerasTensor" in type(leaf).__name__ for leaf in tf.nest.flatten(arguments))


@functools.cache
def _layer_files(layers: tuple[type, ...]) -> frozenset[str]:
    return frozenset(inspect.getfile(layer) for layer in layers)


def is_layer_file(file: str) -> bool:
    """Whether it is the source file through which every call of a layer passes."""
    return file in _layer_files(classes().layer)


def update_methods() -> list[tuple[type, str]]:
    """The methods through which an optimizer applies gradients, each with its class."""
    scaling = keras.optimizers.LossScaleOptimizer
    older = ((optimizer, "apply_gradients") for optimizer in classes().optimizer[1:])
    return [(keras.Optimizer, "apply"), (scaling, "apply"), *older]


def checkpoint_writers() -> list[tuple[Any, str]]:
    """The functions that read the variables for a file, each with its class or module.

    Between them they serve `.keras` and `.h5` files, pickling, `tf.train.Checkpoint` and
    SavedModel.
    """
    checkpoint = sys.modules["tensorflow.python.checkpoint.checkpoint"]
    writers = [
        (checkpoint.Checkpoint, "_write"),
        (checkpoint.TrackableSaver, "save"),
        (sys.modules["keras.src.saving.saving_lib"], "_save_state"),
        (sys.modules["keras.src.legacy.saving.legacy_h5_format"], "save_weights_to_hdf5_group"),
        (keras.Model, "export"),
    ]
    if _keras_2() is not None:
        writers += [
            (sys.modules["tf_keras.src.saving.saving_lib"], "_save_state"),
            (sys.modules["tf_keras.src.saving.legacy.hdf5_format"], "save_weights_to_hdf5_group"),
        ]
    return writers


def loss_scale(model: Any) -> tuple[Any, float] | None:
    """The variable by which the model's optimizer scales the loss, and its first value."""
    optimizer: Any = getattr(model, "optimizer", None)
    if is_keras_2(model):
        scale = getattr(getattr(optimizer, "_loss_scale", None), "current_loss_scale", None)
    else:
        scale = getattr(optimizer, "dynamic_scale", None)
    return None if scale is None else (scale, float(optimizer.initial_scale))


def rate_schedule(optimizer: Any) -> Any:
    """An optimizer's schedule of learning rates, or `None` if it has a plain rate."""
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if callable(rate) and hasattr(rate, "get_config") else None


def after_last_batch(model: type) -> str:
    return AFTER_LAST_BATCH if model is keras.Model else "_validate_and_get_metrics_result"


def variables_of(model: Any) -> list[Any]:
    """Those of a model, its metrics and its optimizer."""
    if not is_keras_2(model):
        return [*model.variables, *model.metrics_variables, *optimizer_variables(model)]
    return [*(model.variables if model.built else ()), *optimizer_variables(model)]


def layers_of(model: Any) -> list[Any]:
    """The model and every layer in it, however deep."""
    return list(model._flatten_layers())


def optimizer_variables(model: Any) -> list[Any]:
    """Keras 2 does not list the learning rate or the loss scale among them."""
    optimizer: Any = getattr(model, "optimizer", None)
    own = getattr(optimizer, "variables", ())
    if not is_keras_2(model) or optimizer is None:
        return list(own)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    scaling = getattr(getattr(optimizer, "_loss_scale", None), "_weights", {}).values()
    rate = getattr(inner, "_hyper", {}).get("learning_rate", getattr(inner, "_learning_rate", None))
    unlisted = (value for value in (rate, *scaling) if isinstance(value, tf.Variable))
    return [*(own() if callable(own) else own), *unlisted]


def is_compiled(model: Any) -> bool:
    return bool(model._is_compiled if is_keras_2(model) else model.compiled)


def has_stock_step(model: Any) -> bool:
    """Whether its training step and its loss are Keras's own."""
    base = next(base for base in classes().model if isinstance(model, base))
    names = "train_step", "compute_loss"
    return all(getattr(type(model), name) is getattr(base, name) for name in names)


def found_no_loss(error: Exception) -> bool:
    return any(words in str(error) for words in ("No loss to compute", "No loss found"))


def build_optimizer(model: Any) -> None:
    """Give it its variables, under the names that they get in a first step."""
    optimizer = model.optimizer
    with model.distribute_strategy.scope():
        if not is_keras_2(model):
            if not optimizer.built:
                optimizer.build(model.trainable_variables)
        elif hasattr(optimizer, "_create_all_weights"):  # One of `optimizers.legacy`.
            with tf.name_scope(optimizer._name):
                optimizer._create_all_weights(model.trainable_variables)
        else:
            optimizer = getattr(optimizer, "inner_optimizer", optimizer)
            with tf.name_scope(optimizer.name):
                optimizer.build(model.trainable_variables)


def step_on_batch(model: Any, kind: CallKind) -> Any:
    """The function that runs one batch of a fit or an evaluation, or a list of them to predict."""
    if not is_keras_2(model):
        name = f"{NAMES[kind]}_function"
        getattr(model, f"make_{name}")()
        return vars(model)[name] if kind == "predict" else one_step(vars(model)[name])

    # Keras 2 has none, since its functions take an iterator.
    def step(data: Any) -> Any:
        result = getattr(model, f"{NAMES[kind]}_step")(data[0] if kind == "predict" else data)
        getattr(model, f"_{NAMES[kind]}_counter").assign_add(1)
        return result

    return tf.function(step, jit_compile=model.jit_compile or None, reduce_retracing=True)


def steps_per_execution_of_keras_2(model: Any) -> int:
    """It is lowered for an epoch's last execution."""
    count = model._steps_per_execution
    return 1 if count is None else int(count.numpy())


def call_frame(caller: FrameType) -> FrameType:
    """The frame of the call whose step `caller` runs. Keras 2's `evaluate` has a go-between."""
    is_between = caller.f_code.co_qualname == "_TestFunction.run_step"
    return caller.f_back or caller if is_between else caller


def look_up_test_function_again(call: FrameType, model: Any) -> None:
    """Keras 2's `evaluate` takes the function off the model before it tells the callbacks."""
    if is_keras_2(model) and (runner := call.f_locals.get("test_function_runner")):
        runner._function = model.test_function


class FitsKeras2:
    """What Keras 2 asks of a callback that has no hooks for batches."""

    _chief_worker_only = None
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


def one_step(function: Any) -> Any:
    """What a model's train or test function calls for each batch: compiled, unless it is eager."""
    step = inspect.getclosurevars(function).nonlocals["one_step_on_data"]
    compiled = tf.types.experimental.PolymorphicFunction
    return inspect.unwrap(step, stop=lambda wrapped: isinstance(wrapped, compiled))


def many_steps(function: Any) -> Any:
    """What a model's train or test function calls to run several batches from an iterator."""
    return inspect.getclosurevars(function).nonlocals["multi_step_on_iterator"]


def compiles_its_iterator(function: Any) -> bool:
    """Older Keras takes even a single batch from the iterator inside a compiled function."""
    return "get_next_as_optional" not in function.__code__.co_names


def state_of(fit: FrameType) -> tuple[int | None, list[keras.callbacks.Callback]]:
    """The running epoch, from 1, and the callbacks."""
    names = fit.f_locals
    epoch, callbacks = names.get("epoch"), getattr(names.get("callbacks"), "callbacks", [])
    if isinstance(names, dict):
        names.clear()  # Before Python 3.13 it is a copy, which would keep the epoch's data alive.
    return epoch + 1 if isinstance(epoch, int) else None, callbacks


def is_inner_model(layer: Any, caller: Any) -> bool:
    """Whether `layer` is the functional model in which a `Sequential` keeps its layers."""
    return isinstance(caller, keras.Sequential) and caller._functional is layer


@contextlib.contextmanager
def name_counters_kept() -> Iterator[None]:
    """Undo the counting behind automatic names such as `dense_3`. Each thread has its own."""
    global_state = sys.modules["keras.src.backend.common.global_state"]
    before = copy.copy(global_state.get_global_attribute("object_name_uids"))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", before)


@contextlib.contextmanager
def layer_seeds_kept() -> Iterator[None]:
    """Undo this thread's counting in Keras 2's seeded layers, which take a seed for each trace.

    A function that makes variables is traced twice. The first count stands, since the user's own
    function, which finds them made, is then traced once less.
    """
    if _keras_2() is None:
        yield
        return
    generators, thread = sys.modules["tf_keras.src.backend"].RandomGenerator, threading.get_ident()
    next_seed, seeds_before = generators.make_legacy_seed, dict[Any, dict[Any, Any]]()

    def noting(generator: Any) -> Any:
        if threading.get_ident() == thread:
            seeds_before.setdefault(_outermost_trace(), {}).setdefault(generator, generator._seed)
        return next_seed(generator)

    generators.make_legacy_seed = noting
    try:
        yield
    finally:
        generators.make_legacy_seed = next_seed
        for generator, seed in next(reversed(seeds_before.values()), {}).items():
            generator._seed = seed


def _outermost_trace() -> Any:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def is_stock(layer: Any) -> bool:
    """Whether it is one of Keras's own layers, whose sublayers the user does not know."""
    is_container = is_model(layer) or type(layer).__name__ == "Pipeline"
    return type(layer).__module__.startswith(("keras.", "tf_keras.")) and not is_container


def is_graph(layer: Any) -> bool:
    """Whether it is a functional or a sequential model, which has no `call` of the user's."""
    return is_model(layer) and type(layer).call.__module__.startswith(("keras.", "tf_keras."))


def is_op_layer(layer: Any) -> bool:
    """Keras 2 makes a layer of each op in a functional model, which Keras 3 does not."""
    return is_stock(layer) and type(layer).__name__ in ("TFOpLambda", "SlicingOpLambda")


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def has_logits(tensor: Any) -> bool:
    """Whether it is a softmax's or a sigmoid's output, behind which a loss finds the logits."""
    return hasattr(tensor, "_keras_logits")


def twin_of(layer: Any, policy: str | None, values: Sequence[tuple[Any, Any]]) -> Any:
    """A shallow copy of a layer, to be called in its place, perhaps under another dtype policy.

    It shares the variables of Keras 3, which a `StatelessScope` shields. In place of a
    `tf.Variable` it has its entry in `values` or, if a call may write it, a copy.
    """
    twin = object.__new__(type(layer))
    own = vars(twin)
    own.update(vars(layer))
    casts = is_keras_2(layer) and policy and "Normalization" not in type(layer).__name__
    if policy and is_keras_2(layer):
        own["_dtype_policy"] = _keras_2().mixed_precision.Policy(policy)
        own["_compute_dtype_object"] = tf.as_dtype(twin.compute_dtype)
    elif policy:
        own["_dtype_policy"] = keras.DTypePolicy(policy)
        own["_dtype_policy"]._variable_dtype = layer.variable_dtype  # So they are cast when read.

    def stand_in(variable: Any) -> Any:
        if not isinstance(variable, tf.Variable):
            return variable
        given = next((value for each, value in values if each is variable), None)
        if given is not None or not variable.trainable:
            value = variable if given is None else tf.cast(given, variable.dtype)
            with tf.init_scope():
                return tf.Variable(value, trainable=False)
        if variable.dtype.is_floating and (casts or policy == "float64"):
            return tf.cast(variable, twin.compute_dtype)
        return variable

    for name, value in vars(layer).items():
        if isinstance(value, tf.Variable):
            own[name] = stand_in(value)
        elif policy and name == "cell":  # An RNN asks it for the first state, in its dtype.
            own[name] = twin_of(value, policy, values)
        elif name in ("_states", "states") and is_keras_2(layer):
            own[name] = tf.nest.map_structure(stand_in, value)
        elif name == "_nodes_by_depth" and not is_keras_2(layer):
            own[name] = _forgetful_nodes(value, layer.outputs)
        elif name == "_functional" and value is not None:  # A Sequential goes straight to `call`.
            own[name] = twin_of(value, policy, values)
    if values and is_stock(layer) and type(layer).__name__ == "Normalization":
        twin.finalize_state()  # It computes with copies of its variables.
    return twin


def _forgetful_nodes(by_depth: dict[int, list[Any]], outputs: Sequence[Any]) -> dict[int, Any]:
    """A functional model's nodes, made to drop each tensor once the last of them has read it.

    Keras 3 would keep all the layers' outputs until an eager call ends.
    """

    def fill_in(arguments: Any, spent: set[int], tensors: dict[int, Any]) -> Any:
        filled = arguments.fill_in(tensors)
        for key in spent:
            tensors.pop(key, None)
        return filled

    copies, read_later = {}, set(map(id, outputs))
    for depth in sorted(by_depth):  # From the outputs back.
        copies[depth] = [copy.copy(node) for node in by_depth[depth]]
        for node in reversed(copies[depth]):
            spent, arguments = set(map(id, node.input_tensors)) - read_later, node.arguments
            read_later |= spent
            node.arguments = copy.copy(arguments)
            node.arguments.fill_in = functools.partial(fill_in, arguments, spent)
    return copies


def layers_with_own_policy(model: Any) -> list[Any]:
    """The layers that were given a dtype. The others share the global policy's very object."""
    inner = {
        id(part) for layer in layers_of(model) if is_stock(layer) for part in layers_of(layer)[1:]
    }
    layers = [layer for layer in layers_of(model) if not (is_model(layer) or id(layer) in inner)]
    layers = [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]
    own = [layer for layer in layers if layer.dtype_policy is not keras.config.dtype_policy()]
    # Loading gives each layer a policy of its own, which then says nothing.
    return own if 2 * len(own) <= len(layers) else []


def new_loss(model: Any) -> Any:
    """The loss that a model was compiled with, as a function that updates none of its metrics."""
    if is_keras_2(model):
        old = model.compiled_loss
        return type(old)(old._user_losses, old._user_loss_weights, model.output_names)
    old = model._compile_loss
    loss = type(old)(old._user_loss, old._user_loss_weights, output_names=old.output_names)

    def unscoped(y: Any, predicted: Any) -> Any:
        if not loss.built:  # Its metrics' variables cannot be made in a stateless scope.
            global_state = sys.modules["keras.src.backend.common.global_state"]
            scope = global_state.get_global_attribute("stateless_scope")
            global_state.set_global_attribute("stateless_scope", None)
            try:
                loss.build(y, predicted)
            finally:
                global_state.set_global_attribute("stateless_scope", scope)
        return loss(y, predicted)

    return unscoped
