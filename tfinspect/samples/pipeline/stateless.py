"""Read a part of a pipeline that cannot be rebuilt stage by stage, without changing its state."""

from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect.private import data_private
from tfinspect.private.data_private import Function, Stage
from tfinspect.samples.pipeline import facts

_STATEFUL = ("ShuffleDataset", "ShuffleAndRepeatDataset", "CacheDataset", "SnapshotDataset")


def copy_of(stage: Stage, keeps_repeats: bool) -> tf.data.Dataset:
    """The stage's elements, without its shuffles, caches and endless repeats."""
    has_state = facts.has(stage, "shuffle", "shuffle_and_repeat", "cache", "snapshot", "repeat")
    has_variables = any(function.concrete.variables for function in facts.functions(stage))
    if not (has_state or has_variables) or not tf.executing_eagerly():
        return stage.dataset
    return data_private.edited_copy(stage.dataset, partial(bypass, keeps_repeats=keeps_repeats))


def bypass(graph: Any, keeps_repeats: bool) -> None:
    """Rewire a pipeline's `GraphDef` around its shuffles, its caches and its endless repeats."""
    nodes = {node.name: node for node in graph.node}

    def is_endless(node: Any) -> bool:
        if node.op != "RepeatDataset" or nodes[node.input[0]].op == "TensorDataset":
            return False
        return bool(tf.make_ndarray(nodes[node.input[1]].attr["value"].tensor) < 0)

    bypassed = {
        node.name: node.input[0]
        for node in graph.node
        if node.op.startswith(_STATEFUL) or (not keeps_repeats and is_endless(node))
    }
    for node in graph.node:
        for slot, name in enumerate(node.input):
            while name in bypassed:
                name = node.input[slot] = bypassed[name]


def traces_alike(stage: Stage) -> bool:
    """Whether the Python of a `flat_map` still gives the ops that it gave when the stage was made.

    It does not if a Python variable that it reads has changed since, as in a loop over folds.
    """
    again = Stage(stage.inputs[0].dataset.flat_map(stage.function.python))
    return _outline(again.function) == _outline(stage.function)


def _outline(function: Function) -> list[tuple[str, bytes]]:
    """A function's ops and constants, without the seeds, which differ in each trace."""
    nodes = (node for node in function.nodes if "seed" not in node.name)
    values = ((node.op, node.attr["value"] if node.op == "Const" else None) for node in nodes)
    return sorted((op, value.SerializeToString() if value else b"") for op, value in values)
