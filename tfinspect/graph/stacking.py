"""A copy of a loop that runs a limited number of iterations, and gives out the tensors of each."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfinspect.graph.body import Op
from tfinspect.graph.variants import add_constant, new_node
from tfinspect.private import tf_private
from tfinspect.private.tf_private import FunctionDef, Tensor

_numbers = itertools.count()
_BOOL, _INT32, _VARIANT = (dtype.as_datatype_enum for dtype in (tf.bool, tf.int32, tf.variant))


class Loop(NamedTuple):
    """What changes from one iteration of a loop to the next. Its tensors are named by refs."""

    test: tuple[Op, ...]
    body: tuple[Op, ...]
    going: str
    """The test's result."""
    carried: Mapping[str, str]
    """For each tensor that an iteration starts from, the one that takes its place in the next."""


class StackingLoop:
    """Runs a loop's ops as one compiled function, with each of some tensors stacked over time."""

    def __init__(self, loop: Loop, dtypes: Mapping[str, int], stacked: Sequence[str]) -> None:
        """`dtypes` has those of the carried tensors and of all that the ops read or give."""
        self._loop, self._dtypes, self._stacked = loop, dtypes, stacked
        ops = (*loop.test, *loop.body)
        used = [loop.going, *loop.carried.values(), *(ref for op in ops for ref in op.inputs)]
        made = {*loop.carried, *(ref for op in ops for ref in op.outputs)}
        self._inputs = [*loop.carried, *dict.fromkeys(ref for ref in used if ref not in made)]
        # The loop's variables are its inputs, a list for each stack, and the iterations left.
        self._types = [*(dtypes[ref] for ref in self._inputs), *[_VARIANT] * len(stacked), _INT32]
        self._name = self._whole()

    def run(
        self, tensors: Mapping[str, Tensor], most: int
    ) -> tuple[int, dict[str, Tensor], dict[str, Tensor]]:
        """The number of iterations, the carried tensors after the last one, and the stacks.

        Raises `OpError` if an op fails, if a tensor changes its shape, or if no iteration runs.
        """
        carried, inputs = list(self._loop.carried), [tensors[ref] for ref in self._inputs]
        count = len(carried) + len(self._stacked) + 1
        *given, left = tf_private.run_as_written(self._name, count, [*inputs, tf.constant(most)])
        stacks = dict(zip(self._stacked, given[len(carried) :], strict=True))
        return most - int(left), dict(zip(carried, given, strict=False)), stacks

    def _whole(self) -> str:
        definition, (*inputs, most) = _begin([*self._types[: len(self._inputs)], _INT32])
        any_size = add_constant(definition, -1, _INT32)
        kinds = [self._dtypes[ref] for ref in self._stacked]
        lists = [
            _add(definition, "EmptyTensorList", any_size, any_size, element_dtype=kind)
            for kind in kinds
        ]
        loop = new_node(definition, "While", *inputs, *lists, most)
        loop.attr["T"].list.type.extend(self._types)
        loop.attr["cond"].func.name, loop.attr["body"].func.name = self._test(), self._body()
        ends = [(f"{loop.name}:output:{at}", kind) for at, kind in enumerate(self._types)]
        stacks = [
            (_add(definition, "TensorListStack", ref, any_size, element_dtype=kind), kind)
            for (ref, _), kind in zip(ends[len(inputs) :], kinds, strict=False)
        ]
        return self._end(definition, [*ends[: len(self._loop.carried)], *stacks, ends[-1]])

    def _test(self) -> str:
        definition, variables = _begin(self._types)
        going = self._copy(definition, variables, self._loop.test)[self._loop.going]
        both = [
            _add(definition, "ToBool", going, T=self._dtypes[self._loop.going]),
            _add(definition, "ToBool", variables[-1], T=_INT32),
        ]
        return self._end(definition, [(_add(definition, "LogicalAnd", *both), _BOOL)])

    def _body(self) -> str:
        loop, (definition, variables) = self._loop, _begin(self._types)
        own = self._copy(definition, variables, (*loop.test, *loop.body))
        results = [own[loop.carried.get(ref, ref)] for ref in self._inputs]
        for ref, so_far in zip(self._stacked, variables[len(results) :], strict=False):
            kind = self._dtypes[ref]
            results += [
                _add(definition, "TensorListPushBack", so_far, own[ref], element_dtype=kind)
            ]
        one = add_constant(definition, 1, _INT32)
        results += [_add(definition, "Sub", variables[-1], one, T=_INT32)]
        return self._end(definition, list(zip(results, self._types, strict=True)))

    def _copy(
        self, definition: FunctionDef, variables: Sequence[str], ops: Sequence[Op]
    ) -> dict[str, str]:
        """Add some of the loop's ops to a function. Gives the ref that each tensor has there."""
        own = dict(zip(self._inputs, variables, strict=False))
        for op in ops:
            assert op.proto is not None
            node = new_node(definition, op.type, *(own[ref] for ref in op.inputs))
            node.device = op.proto.device
            for name in op.attrs:
                node.attr[name].CopyFrom(op.proto.attr[name])
            own.update({ref: f"{node.name}:{ref.partition(':')[2]}" for ref in op.outputs})
        return own

    def _end(self, definition: FunctionDef, results: Sequence[tuple[str, int]]) -> str:
        for position, (ref, dtype) in enumerate(results):
            definition.signature.output_arg.add(name=f"result_{position}", type=dtype)
            definition.ret[f"result_{position}"] = ref
        tf_private.register_function(definition, owner=self)
        name: str = definition.signature.name
        return name


def _begin(dtypes: Sequence[int]) -> tuple[FunctionDef, list[str]]:
    """A new function, and the refs of its arguments."""
    definition = tf_private.new_function_def()
    definition.signature.name = f"tfinspect_loop_{next(_numbers)}"
    for position, dtype in enumerate(dtypes):
        definition.signature.input_arg.add(name=f"argument_{position}", type=dtype)
    return definition, [argument.name for argument in definition.signature.input_arg]


def _add(definition: FunctionDef, op_type: str, *inputs: str, **dtypes: int) -> str:
    """Add an op with one output, and give that output's ref. Any shape that it takes is int32."""
    node, signature = new_node(definition, op_type, *inputs), tf_private.op_def(op_type)
    for attribute in signature.attr:
        if attribute.type == "type":
            node.attr[attribute.name].type = dtypes.get(attribute.name, _INT32)
        else:
            node.attr[attribute.name].CopyFrom(attribute.default_value)
    return f"{node.name}:{signature.output_arg[0].name}:0"
