"""Get the trace that a call would run, with a label for each of its ops."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import tensorflow as tf

from tfinspect import guard
from tfinspect.graph import labeller
from tfinspect.graph.body import NO_LABEL, Label
from tfinspect.graph.labeller import Labeller
from tfinspect.graph.own_random import own_random_streams
from tfinspect.private import keras_private, tf_private
from tfinspect.private.tf_private import Concrete, Graph, Tensor
from tfinspect.record.ops import facts_of

Labels = dict[str, list[Label]]
"""For each function's name, the labels of its nodes in order."""


def trace(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete | None:
    """The trace that a call would run, labelled as it is made. See `tf_private.concrete_for`.

    An error that the user's own call would raise is marked as theirs, so that it passes the guard.
    """
    try:
        return _labelled(function, args, kwargs)
    except _LabelError:
        raise
    except Exception as error:
        if _is_from_traced_code(error):
            guard.let_pass(error)
        else:  # None of the user's code has run. If the arguments are wrong, this says so.
            with guard.users_errors():
                function.get_concrete_function(*args, **kwargs)
        raise


def trace_aside(twin: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete:
    """Make a trace that the user's call would not have made, and leave no mark of it."""
    with own_random_streams(), keras_private.name_counters_kept(), keras_private.layer_seeds_kept():
        return _labelled(twin, args, kwargs)


def _is_from_traced_code(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is tf_private.landmarks().tracing for frame, _ in frames)


class _LabelError(Exception):
    """The trace is whole, but its ops could not all be labelled."""


def _labelled(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete | None:
    reader, failures = Labeller(), []

    # These run inside the user's code, so what fails in them waits until the trace is done.
    def on_op(op: Any) -> None:
        try:
            labeller.made.setdefault(op.graph, {})[op.name] = reader.label(sys._getframe(2), op)
        except Exception as error:
            failures.append(error)

    def on_taped(attrs: Any, outputs: Sequence[Tensor]) -> None:
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            op = outputs[0].op
            reader.remember(attrs, op.type, labeller.made.get(op.graph, {}).get(op.name, NO_LABEL))

    try:
        with tf_private.observing_traces(on_op, on_taped):
            concrete = tf_private.concrete_for(function, args, kwargs)
    finally:
        reader.forget_step()
    if failures:
        raise _LabelError(repr(failures[0])) from failures[0]
    return concrete


_without_keras: WeakSet[Concrete] = WeakSet()


def uses_keras(function: Any, concrete: Concrete) -> bool:
    """Whether a layer made any op of this trace. It runs none of the user's code."""
    if concrete not in _without_keras and _has_layer(concrete.graph):
        return True
    _without_keras.add(concrete)
    return False


def _has_layer(graph: Graph) -> bool:
    labels = labeller.made.get(graph)
    for op in graph.get_operations():
        if labels is not None:
            if labels.get(op.name, NO_LABEL).layers:
                return True
        elif any(keras_private.is_layer_file(frame.filename) for frame in op.traceback or ()):
            return True
        inner = (tf_private.called_graph(graph, name) for name in _functions(op))
        if any(map(_has_layer, filter(None, inner))):
            return True
    return False


def was_labelled(concrete: Concrete) -> bool:
    return concrete.graph in labeller.made


def labels_of(function: Any, concrete: Concrete) -> Labels:
    """The labels of a trace's ops, and of those in the functions that it calls.

    If the trace was made unwatched, they come from a second trace, where the ops agree. The first
    is never replaced, as that would restart its random kernels.
    """
    source = concrete
    if not was_labelled(concrete):
        args, kwargs = concrete.structured_input_signature
        twin = tf_private.fresh_twin(function)
        try:
            source = trace_aside(twin, args, kwargs)
        except Exception as error:
            # Some functions may be traced only once, as when they make variables.
            if not (_is_from_traced_code(error) or isinstance(error, ValueError)):
                raise
            guard.logger.info("Its ops get lines but no layers: no second trace.", exc_info=True)
    labels: Labels = {}
    _collect(tf_private.function_name(concrete), concrete.graph, source.graph, labels)
    return labels


def lines_of(concrete: Concrete) -> Labels:
    """Labels with lines but no layers, for a function that cannot be traced again."""
    labels: Labels = {}
    _collect(tf_private.function_name(concrete), concrete.graph, concrete.graph, labels)
    return labels


def _collect(name: str, graph: Graph, source: Graph | None, labels: Labels) -> None:
    """Add the labels of `graph` and its functions, taking them from `source` where it has them."""
    inputs = {tensor.op for tensor in graph.inputs}
    ops = [op for op in graph.get_operations() if op not in inputs]
    twins = {} if source is None else {op.name: op for op in source.get_operations()}
    if source is not graph and any(
        twins[op.name].type != op.type for op in ops if op.name in twins
    ):
        twins = {}
    labels[name] = [labeller.label_of(twins.get(op.name, op)) for op in ops]
    for op in ops:
        called = _functions(op)
        twin = twins.get(op.name) if called else None
        twin_called = _functions(twin) if twin else []
        for position, function in enumerate(called):
            inner = tf_private.called_graph(graph, function)
            if inner is not None and function not in labels:
                other = twin_called[position : position + 1]
                inner_source = tf_private.called_graph(source, other[0]) if other else None
                _collect(function, inner, inner_source, labels)


def _functions(op: Any) -> list[str]:
    """The names of the functions that a graph op runs."""
    attrs = [op.get_attr(name) for name in facts_of(op.type).functions]
    return [function.name for function in tf.nest.flatten(attrs)]
