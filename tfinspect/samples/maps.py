"""The map functions of a `tf.data` pipeline: what their ops tell, and how to call them safely."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch, variables
from tfinspect.private.data_private import Function
from tfinspect.private.tf_private import Tensor
from tfinspect.record.ops import facts_of
from tfinspect.replay import kernels

_PLUMBING = frozenset({"Placeholder", "Identity", "NoOp", "Const"})
_JOINS = ("ConcatV2", "Cumsum", "Cumprod")
"""They join values along the axis that their last input names."""
_REGROUPS = ("RandomShuffle", "Unique", "DynamicPartition", "DynamicStitch")
"""They reorder the first axis, whatever their other inputs are."""


class MapFunctions(NamedTuple):
    """Map functions that run one after the other, with no other change to the elements between."""

    functions: tuple[Function, ...]
    on_batches: bool
    """Whether they get whole batches. Otherwise they get one row at a time."""

    def apply(self, element: Any) -> Any:
        """Run them on an element. None of their variables is written."""
        for function in self.functions:
            element = function.call(element, captures_on_copies(function))
        return element

    @property
    def can_mix_rows(self) -> bool:
        return self.on_batches and any(map(can_mix_rows, self.functions))

    @property
    def random_results(self) -> list[bool]:
        """For each tensor that they give, whether it can differ between two runs."""
        flags = [False] * len(tf.nest.flatten(self.functions[0].takes))
        for function in self.functions:
            flags = results_reached(function, flags, by_draws=True)
        return flags

    @property
    def argument_names(self) -> list[str] | None:
        """If the first function takes several arguments, what the user would call each.

        They are `x`, `y` and `sample_weight` if each goes into just that part of the result.
        Otherwise, as for the columns of a CSV file, they have the names of the parameters.
        """
        takes, gives = self.functions[0].takes, self.functions[-1].gives
        if type(takes) is not tuple:
            return None
        is_alike = type(gives) is tuple and len(takes) == len(gives) <= len(batch.KERAS_PARTS)
        if is_alike and all(self._parts_reached(place) == {place} for place in range(len(takes))):
            return list(batch.KERAS_PARTS[: len(takes)])
        code = getattr(self.functions[0].python, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        names = names[1:] if inspect.ismethod(self.functions[0].python) else names
        return [*names, *(f"column {place}" for place in range(len(names), len(takes)))]

    def _parts_reached(self, argument: int) -> set[int]:
        """The places, in the tuple that the maps give, into which one of their arguments goes."""

        def places(parts: Sequence[Any]) -> list[int]:
            return [place for place, part in enumerate(parts) for _ in tf.nest.flatten(part)]

        flags = [place == argument for place in places(self.functions[0].takes)]
        for function in self.functions:
            flags = results_reached(function, flags, by_draws=False)
        return set(itertools.compress(places(self.functions[-1].gives), flags))


def captures_on_copies(function: Function) -> list[Tensor]:
    """What a function captured, with a copy of each variable, such as a random layer's seed."""
    known = variables.described(function.concrete.variables)
    with tf.init_scope():
        return [
            kernels.new_variable(kernels.read(tensor, known[id(tensor)].use.dtype))
            if id(tensor) in known
            else tensor
            for tensor in function.concrete.captured_inputs
        ]


def runs_python(function: Function) -> bool:
    return any(facts_of(kind).python_api for kind in function.op_types)


def draws(function: Function) -> bool:
    """Whether it draws random numbers or keeps a state, as Keras's random layers do."""
    kinds = (kind for kind in function.op_types if not kind.startswith("Stateless"))
    return any(facts_of(kind).random or facts_of(kind).variable == "write" for kind in kinds)


def is_random(function: Function) -> bool:
    """Whether two calls on one element can give different results."""
    return draws(function) or runs_python(function)


def only_repacks(function: Function) -> bool:
    """Whether it gives the tensors that it took, at most in another nesting."""
    return function.op_types <= _PLUMBING


def can_make_nan(function: Function) -> bool:
    """Whether it, or a function inside it, computes any float and does not only move values."""
    ops = function.concrete.graph.get_operations()
    own = {op.type for op in ops if any(tensor.dtype.is_floating for tensor in op.outputs)}
    typed = (node for node in function.nodes if "T" in node.attr and node.attr["T"].type)
    inner = {node.op for node in typed if tf.as_dtype(node.attr["T"].type).is_floating}
    return any(facts_of(kind).flow != "move" for kind in (own | inner) - _PLUMBING)


def results_reached(function: Function, arguments: Sequence[bool], by_draws: bool) -> list[bool]:
    """For each tensor that it gives, whether that depends on one of the marked arguments.

    With `by_draws`, whatever it draws at random counts as marked too.
    """
    graph, count = function.concrete.graph, len(tf.nest.flatten(function.gives))
    has_draws = by_draws and is_random(function)
    # A sparse or a ragged tensor is several in the graph, so that places may not correspond.
    if len(graph.outputs) != count or len(_arguments(function)) != len(arguments):
        return [has_draws or any(arguments)] * count
    sources = list(itertools.compress(_arguments(function), arguments))
    if has_draws:
        sources += [op for op in graph.get_operations() if op.op_def.is_stateful]
    reached = _downstream(sources, lambda op: True)
    return [tensor.op in reached for tensor in graph.outputs]


def can_mix_rows(function: Function) -> bool:
    """Whether, given a batch, it has an op that can carry a value from one row to another.

    This errs on the side of yes. It decides only where running the function cannot.
    """
    with_data = _downstream(_arguments(function), lambda op: not facts_of(op.type).shape_only)
    return any(_mixes_rows(op) for op in with_data if op.inputs and op.inputs[0].op in with_data)


def _mixes_rows(op: Any) -> bool:
    """Whether an op reorders, selects or sums along the first axis of its first input."""
    facts = facts_of(op.type)
    if facts.axes == "slice":  # Such as `x[::-1]` or `x[1:]`.
        if op.type != "StridedSlice" or op.get_attr("ellipsis_mask") & 1:
            return False
        begin, strides = (tf.get_static_value(op.inputs[place], partial=True) for place in (1, 3))
        return begin is None or strides is None or begin[0] != 0 or strides[0] != 1
    if facts.axes == "gather" and op.get_attr("batch_dims"):
        return False
    if facts.axes in ("gather", "reverse") or facts.flow == "reduce" or op.type in _JOINS:
        axes, rank = tf.get_static_value(op.inputs[-1]), op.inputs[0].shape.rank
        return axes is None or bool(np.isin(axes, (0, -(rank or 0))).any())
    return facts.axes == "gather_nd" or facts.segment_ids is not None or op.type in _REGROUPS


def _arguments(function: Function) -> list[Any]:
    """The placeholders of the element, without those of the tensors that it captured."""
    inputs = function.concrete.graph.inputs
    return [tensor.op for tensor in inputs[: len(inputs) - len(function.concrete.captured_inputs)]]


def _downstream(sources: Sequence[Any], passes: Callable[[Any], bool]) -> set[Any]:
    """These ops, and all that read from them by way of ops for which `passes` holds."""
    reached, waiting = set(sources), list(sources)
    while waiting:
        readers = {op for tensor in waiting.pop().outputs for op in tensor.consumers()}
        new = [op for op in readers - reached if passes(op)]
        reached.update(new)
        waiting += new
    return reached
