"""Get the trace that a call would run, with a label for each of its ops."""

import contextlib
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfinspect.replay import tf_private
from tfinspect.replay.graph import Label
from tfinspect.replay.tf_private import Concrete, Graph, Tensor
from tfinspect.watch import keras_private, labeller
from tfinspect.watch.labeller import Labeller

Labels = dict[str, list[Label]]
"""For each function's name, the labels of its nodes in order."""


def trace(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete:
    """As `tf_private.concrete_for`. An exception is the one that the user's call would raise."""
    reader = Labeller()

    def on_op(op: Any) -> None:
        # An op without a label is still replayed, so nothing here is worth failing a trace for.
        with contextlib.suppress(Exception):
            labeller.made.setdefault(op.graph, {})[op.name] = reader.label(sys._getframe(2), op)

    def on_taped(attrs: Any, outputs: Sequence[Tensor]) -> None:
        with contextlib.suppress(Exception):
            op = outputs[0].op
            reader.remember(attrs, op.type, labeller.label_of(op))

    with tf_private.observing_traces(on_op, on_taped):
        return tf_private.concrete_for(function, args, kwargs)


def trace_aside(twin: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Concrete:
    """Make a trace that the user's call would not have made, and leave no mark of it."""
    with _random_streams_kept(), keras_private.name_counters_kept(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return trace(twin, args, kwargs)


def was_labelled(concrete: Concrete) -> bool:
    return concrete.graph in labeller.made


def labels_of(function: Any, concrete: Concrete) -> Labels:
    """A trace that has run is never replaced, as that would restart its random kernels.

    If it was made unwatched, its labels come from a second trace, where the ops agree.
    """
    source = concrete
    if not was_labelled(concrete):
        args, kwargs = concrete.structured_input_signature
        with contextlib.suppress(Exception):  # Such as a function that may be traced only once.
            source = trace_aside(tf_private.fresh_twin(function), args, kwargs)
    labels: Labels = {}
    _collect(tf_private.function_name(concrete), concrete.graph, source.graph, labels)
    return labels


def _collect(name: str, graph: Graph, source: Graph | None, labels: Labels) -> None:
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
    if op.type.endswith("Case"):
        return [branch.name for branch in op.get_attr("branches")]
    for suffix, attrs in (
        ("PartitionedCall", ["f"]),
        ("While", ["cond", "body"]),
        ("If", ["then_branch", "else_branch"]),
    ):
        if op.type.endswith(suffix):
            return [op.get_attr(attr).name for attr in attrs]
    return []


@contextlib.contextmanager
def _random_streams_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with tf_private.eager_seeds_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
