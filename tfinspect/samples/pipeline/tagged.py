"""A rebuilt pipeline, whose elements are pairs of tags and the user's own element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.execute import variables
from tfinspect.private.data_private import Function, Stage
from tfinspect.private.tf_private import Tensor
from tfinspect.replay import kernels
from tfinspect.samples.pipeline.names import Namer

FILLER = -1
"""The position of a row that only fills up the last batch."""


class Chain(NamedTuple):
    """Maps that follow one another. What went into the first travels on among the tags."""

    functions: tuple[Function, ...]
    slots: range
    is_batched: bool = False
    """Whether a `batch` came after it, so that it ran on each row by itself."""

    def element(self, tags: Sequence[Tensor], row: int) -> Any:
        """What went into the first map."""
        specs = tf.nest.flatten(self.functions[0].takes)
        carried = (tags[slot][row] if self.is_batched else tags[slot] for slot in self.slots)
        flat = [
            tensor if spec.shape.is_fully_defined() else tf.io.parse_tensor(tensor, spec.dtype)
            for tensor, spec in zip(carried, specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(self.functions[0].takes, flat)

    def apply(self, element: Any) -> Any:
        for function in self.functions:
            element = function.call(element, on_copies(function))
        return element


def as_tags(element: Any, spec: Any) -> tuple[Tensor, ...]:
    """A tensor whose shape varies could not be batched, so it travels as a string."""
    pairs = zip(tf.nest.flatten(element), tf.nest.flatten(spec), strict=True)
    return tuple(
        t if one.shape.is_fully_defined() else tf.io.serialize_tensor(t) for t, one in pairs
    )


def can_be_carried(function: Function) -> bool:
    is_dense = all(map(_is_dense, tf.nest.flatten(function.takes)))
    return is_dense and not any(map(tf.is_symbolic_tensor, function.concrete.captured_inputs))


def _is_dense(spec: Any) -> bool:
    """A row of a ragged matrix has a ragged spec, but is a plain tensor."""
    return isinstance(spec, tf.TensorSpec) or getattr(spec, "ragged_rank", None) == 0


def on_copies(function: Function) -> list[Tensor]:
    """What a function captured, with a copy of each variable, such as a random layer's seed."""
    known = variables.described(function.concrete.variables)
    with tf.init_scope():
        return [
            kernels.new_variable(kernels.read(tensor, known[id(tensor)].use.dtype))
            if id(tensor) in known
            else tensor
            for tensor in function.concrete.captured_inputs
        ]


@dataclass(frozen=True)
class Tagged:
    dataset: tf.data.Dataset
    namers: tuple[tuple[int, Namer], ...]
    """The slots that hold positions, each with what names them. The first gives the sample."""
    chains: tuple[Chain, ...] = ()
    ends_in_chain: bool = False
    """Whether the elements are what the last chain gave."""
    is_complete: bool = True
    """Whether every map that can make a NaN is in a chain."""
    source: Stage | None = None
    """Where the first positions come from."""
    notes: tuple[str, ...] = ()

    @property
    def slot_count(self) -> int:
        return len(self.dataset.element_spec[0])

    @property
    def is_batched(self) -> bool:
        return bool(self.dataset.element_spec[0][0].shape.rank)

    def then(self, change: Callable[[tf.data.Dataset], tf.data.Dataset]) -> "Tagged":
        return replace(self, dataset=change(self.dataset))

    def map(self, function: Callable[[Any, Any], Any], **options: Any) -> "Tagged":
        return self.then(lambda dataset: dataset.map(unconverted(function), **options))

    def noting(self, sentence: str) -> "Tagged":
        return replace(self, notes=(*self.notes, sentence))

    def without_chains(self, position: Callable[[Tensor, Any], Tensor] | None = None) -> "Tagged":
        """For a stage that chains cannot pass. `position` gives each new position."""
        slots = [slot for slot, _ in self.namers]

        def keep(tags: Sequence[Tensor], element: Any) -> Any:
            return tuple(
                position(tags[s], element) if position else tags[s] for s in slots
            ), element

        return replace(
            self.map(keep),
            namers=tuple(enumerate(namer for _, namer in self.namers)),
            chains=(),
            ends_in_chain=False,
            is_complete=self.is_complete and not self.chains,
        )


def unconverted(function: Callable[..., Any]) -> Any:
    """AutoGraph has nothing to do in tfinspect's own functions, and is slow."""
    return tf.autograph.experimental.do_not_convert(function)
