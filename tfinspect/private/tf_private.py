"""Every private name of TensorFlow that tfinspect relies on, and nothing else."""

import contextlib
import functools
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfinspect.record import Array

Tensor: TypeAlias = tf.Tensor
Graph: TypeAlias = tf.Graph
NodeDef: TypeAlias = tf.compat.v1.NodeDef
Concrete: TypeAlias = tf.types.experimental.ConcreteFunction
FunctionDef = Any


def _module(name: str) -> Any:
    """One of TensorFlow's modules, which it has all loaded.

    If a release has moved it, that fails only when it is used, under the guard.
    """
    return sys.modules.get(f"tensorflow.{name}")


function_pb2 = _module("core.framework.function_pb2")
structure = _module("python.data.util.structure")
backprop = _module("python.eager.backprop")
context = _module("python.eager.context")
execute = _module("python.eager.execute")
imperative_grad = _module("python.eager.imperative_grad")
lift_to_graph = _module("python.eager.lift_to_graph")
record = _module("python.eager.record")
atomic_function = _module("python.eager.polymorphic_function.atomic_function")
concrete_function = _module("python.eager.polymorphic_function.concrete_function")
function_type_utils = _module("python.eager.polymorphic_function.function_type_utils")
polymorphic_function = _module("python.eager.polymorphic_function.polymorphic_function")
func_graph = _module("python.framework.func_graph")
op_callbacks = _module("python.framework.op_callbacks")
op_def_registry = _module("python.framework.op_def_registry")
gradients_util = _module("python.ops.gradients_util")
resource_variable_ops = _module("python.ops.resource_variable_ops")
nest = _module("python.util.nest")


def _custom_gradient_of(op: Any, gradient: Callable[..., Any], *incoming: Any) -> Any:
    """Call a custom gradient from a frame in which the labeller can see its op."""
    return gradient(*incoming)


class Landmarks(NamedTuple):
    """Functions of TensorFlow whose frames on the stack tell what an op is being made for."""

    tracing: CodeType
    tape: CodeType
    tape_gradient_of_op: CodeType
    graph_gradient_of_op: tuple[CodeType, ...]
    """These have the op being differentiated in a local named `op`."""


@functools.cache
def landmarks() -> Landmarks:
    delayed = concrete_function._DelayedRewriteGradientFunctions._rewrite_forward_and_call_backward
    return Landmarks(
        func_graph.func_graph_from_py_func.__code__,
        imperative_grad.imperative_grad.__code__,
        backprop._gradient_function.__code__,
        (_custom_gradient_of.__code__, gradients_util._GradientsHelper.__code__, delayed.__code__),
    )


def function_class() -> type:
    """The class of what `tf.function` gives."""
    found: type = polymorphic_function.Function
    return found


def running_function(innermost: FrameType | None) -> object:
    """In an op callback for a function, the object that keeps that function registered."""
    while innermost is not None:
        if innermost.f_code is atomic_function.AtomicFunction.call_flat.__code__:
            return innermost.f_locals["self"]
        innermost = innermost.f_back
    return None


def anonymous_name() -> str:
    return str(context.anonymous_name())


def tape_is_recording() -> bool:
    return bool(record.could_possibly_record())


def add_op_callback(callback: Callable[..., None]) -> None:
    if callback not in op_callbacks_of_this_thread():
        op_callbacks.add_op_callback(callback)


def op_callbacks_of_this_thread() -> list[Any]:
    callbacks: list[Any] = context.context().op_callbacks
    return callbacks


def remove_op_callback(callback: Any) -> None:
    if callback in op_callbacks_of_this_thread():
        op_callbacks.remove_op_callback(callback)


@functools.cache
def op_def(op_type: str) -> Any:
    """`None` for the name of a function."""
    return op_def_registry.get(op_type)


def run_op(op_type: str, outputs: int, inputs: Sequence[Tensor], attrs: Sequence[Any]) -> list[Any]:
    """Run a kernel, unseen by gradient tapes and op callbacks."""
    return execute.quick_execute(op_type, outputs, list(inputs), attrs, context.context()) or []


def read_variables(handles: Sequence[Tensor], dtypes: Sequence[int]) -> list[Tensor]:
    """The values of several variables of one device, by a single kernel."""
    attrs = "N", len(handles), "dtypes", list(dtypes)
    return run_op("_ReadVariablesOp", len(handles), handles, attrs)


def view(tensor: Tensor) -> Array:
    """A tensor as a read-only array, with no copy if it is on the host."""
    value = tensor._numpy()
    array = np.asarray(value, object if type(value) is bytes else None)
    array.flags.writeable = False
    return array


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    shape: tuple[int, ...] = tensor._shape_tuple()
    return shape


serial_of: Callable[[Tensor], int] = operator.attrgetter("_id")
"""A number for an eager tensor. Unlike `id`, it is never given to a later tensor."""


def new_function_def() -> FunctionDef:
    return function_pb2.FunctionDef()


def function_def(name: str) -> FunctionDef:
    return context.context().get_function_def(name)


def register_function(definition: FunctionDef, owner: object) -> None:
    """Make a function callable for as long as `owner` lives."""
    context.context().add_function_def(definition)
    release = weakref.finalize(owner, context.context().remove_function, definition.signature.name)
    release.atexit = False


def run_function(name: str, outputs: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a registered function with the options of a real call, which switch Grappler on."""
    options = context.context().function_call_options.as_attrs()
    return run_op(name, outputs, inputs, tuple(itertools.chain.from_iterable(options.items())))


def run_as_written(name: str, outputs: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a registered function without Grappler, so that each op gives what it gives alone."""
    config = tf.compat.v1.ConfigProto.FromString(
        context.context().function_call_options.config_proto_serialized
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    config.graph_options.optimizer_options.global_jit_level = tf.compat.v1.OptimizerOptions.OFF
    options = "executor_type", "", "config_proto", config.SerializeToString()
    return run_op(name, outputs, inputs, options)


def call_function(name: str, inputs: list[Tensor], outputs: int, like: Concrete) -> list[Tensor]:
    """Call a registered function. Its errors read like those of the function `like`."""
    with atomic_function.InterpolateRuntimeError(like._inference_function):
        return context.context().call_function(name.encode(), inputs, outputs) or []


def function_name(concrete: Concrete) -> str:
    name: str = concrete._inference_function.name.decode()
    return name


def concrete_for(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete | None:
    """The trace that `function(*args, **kwargs)` runs, made now if there is none.

    `None` if tracing made variables whose first values only the step itself can compute. The
    function must then be called, once, in the ordinary way.
    """
    try:
        return function._get_concrete_function_garbage_collected(*args, **kwargs)
    except lift_to_graph.UnliftableError:
        # A plain first call falls back on this trace, but the function now thinks that is past.
        def first_call(*args: Any, **kwargs: Any) -> Any:
            del function._call
            return function._concrete_variable_creation_fn(*args, **kwargs)

        function._call = first_call
        return None


def flat_arguments(
    function: Any, concrete: Concrete, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Tensor]:
    """The tensors that a call with these arguments hands to a trace, without its captures."""
    bound = function_type_utils.canonicalize_function_inputs(
        args, kwargs, function._function_type, function._default_values
    )
    bound = concrete.function_type.bind(*bound.args, **bound.kwargs)
    return list(concrete.function_type.unpack_inputs(bound))


def results_packer(concrete: Concrete) -> Callable[[Sequence[Tensor]], Any]:
    """The function that makes a trace's results of its flat outputs."""
    pack: Callable[[Sequence[Tensor]], Any] = concrete.function_type.pack_output
    return pack


def fresh_twin(function: Any) -> Any:
    """A `tf.function` of the same code and settings that shares no trace with it."""
    return tf.function(
        function.python_function,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
        reduce_retracing=function._reduce_retracing,
    )


@contextlib.contextmanager
def inner_functions_retraced() -> Iterator[None]:
    """While this thread traces, each `tf.function` that it calls is replaced by a fresh twin.

    Otherwise an inner function would use a trace of its earlier code, or keep one of this code.
    """
    function_type: Any = function_class()
    call, thread = function_type._call, threading.get_ident()
    twins: dict[Any, Any] = {}

    def through_twin(function: Any, *args: Any, **kwargs: Any) -> Any:
        is_inner = threading.get_ident() == thread and not tf.executing_eagerly()
        if is_inner and type(function) is function_type:
            if function not in twins:
                twins[function] = fresh_twin(function)
            function = twins[function]
        return call(function, *args, **kwargs)

    try:
        function_type._call = through_twin
        yield
    finally:
        function_type._call = call


def kept_with(owner: Any, make: Callable[[], Any]) -> Any:
    """A twin of a function or a trace that is made once, and kept on its owner.

    A twin refers to its owner, so a table with weak keys would keep both for ever.
    """
    if "_tfinspect_twin" not in vars(owner):
        owner._tfinspect_twin = make()
    return owner._tfinspect_twin


class _Redirected:
    def __init__(self, original: Any, call: Callable[[list[Tensor]], list[Tensor]]) -> None:
        self._original, self._call = original, call

    def call_preflattened(self, args: Sequence[Tensor]) -> Any:
        return self._original.function_type.pack_output(self._call(list(args)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def redirect(concrete: Concrete, call: Callable[[list[Tensor]], list[Tensor]]) -> None:
    """From now on, every eager call of this trace runs `call` on its flat inputs instead."""
    concrete._inference_function = _Redirected(concrete._inference_function, call)


def called_graph(graph: Graph, name: str) -> Graph | None:
    """The Python graph behind a function that an op of `graph` calls, where one is left."""
    while graph is not None:
        if (function := graph._get_function(name)) is not None:
            return getattr(function, "_cached_graph", None)
        graph = getattr(graph, "outer_graph", None)
    return None


def replica_of_this_thread() -> int | None:
    """The replica that is being traced. `MirroredStrategy` has a thread for each."""
    return getattr(threading.current_thread(), "replica_id", None)


_patch_lock = threading.RLock()


@contextlib.contextmanager
def observing_traces(
    on_op: Callable[[Any], None], on_taped: Callable[[Any, Sequence[Tensor]], None]
) -> Iterator[None]:
    """Report each new graph op, and the attribute tuple under which a tape records it."""
    with _patch_lock:
        finish_op, record_gradient = tf.Graph._create_op_helper, execute.record_gradient
        record_operation = record.record_operation

        def finish_and_report(graph: Graph, op: Any, compute_device: bool = True) -> None:
            finish_op(graph, op, compute_device=compute_device)
            on_op(op)

        def record_and_report(kind: str, inputs: Any, attrs: Any, outputs: Any, *rest: Any) -> Any:
            on_taped(attrs, outputs)
            return record_gradient(kind, inputs, attrs, outputs, *rest)

        def record_custom(*args: Any, **kwargs: Any) -> None:
            if len(args) == 4 and getattr(args[3], "__name__", "") == "tape_grad_fn":
                args = (*args[:3], functools.partial(_custom_gradient_of, args[1][0].op, args[3]))
            record_operation(*args, **kwargs)

        tf.Graph._create_op_helper, execute.record_gradient = finish_and_report, record_and_report
        record.record_operation = record_custom
        try:
            yield
        finally:
            tf.Graph._create_op_helper, execute.record_gradient = finish_op, record_gradient
            record.record_operation = record_operation


_handle_observers: list[tuple[int, Callable[[Any, Tensor], None]]] = []
_handle_lock = threading.RLock()


@functools.cache
def _plain_handle() -> Any:
    return resource_variable_ops.BaseResourceVariable.handle


def _observed_handle(variable: Any) -> Tensor:
    handle = _plain_handle().fget(variable)
    for thread, observer in tuple(_handle_observers):
        if thread == threading.get_ident():
            observer(variable, handle)
    return handle


@contextlib.contextmanager
def observing_handles(observer: Callable[[Any, Tensor], None]) -> Iterator[None]:
    """Report each variable that this thread is about to use. An op callback comes too late."""
    base, plain = resource_variable_ops.BaseResourceVariable, _plain_handle()
    entry = threading.get_ident(), observer
    with _handle_lock:
        _handle_observers.append(entry)
        base.handle = property(_observed_handle)
    try:
        yield
    finally:
        with _handle_lock:
            _handle_observers.remove(entry)
            if not _handle_observers:
                base.handle = plain


def count_of(tensor: Tensor) -> int:
    count: int = tensor._num_elements()
    return count


def flatten_with_paths(nested: Any, **options: bool) -> list[tuple[tuple[Any, ...], Any]]:
    return list(nest.flatten_with_tuple_paths(nested, **options))


def optional_value(spec: Any, optional: Tensor) -> Any:
    """What an eager optional holds, without the scopes that make `get_value` slow."""
    types = [dtype.as_datatype_enum for dtype in structure.get_flat_tensor_types(spec)]
    attrs = "output_types", types, "output_shapes", structure.get_flat_tensor_shapes(spec)
    flat = run_op("OptionalGetValue", len(types), [optional], attrs)
    return structure.from_compatible_tensor_list(spec, flat)


def to_flat(spec: Any, value: Any) -> list[Tensor]:
    return list(structure.to_tensor_list(spec, value))
