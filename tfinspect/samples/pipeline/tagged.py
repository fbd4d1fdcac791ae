"""A rebuilt pipeline, in which each of the user's elements travels with a dict of tags.

A tag is a tensor. It holds a position in a source, or a copy of what went into some maps. `batch`
stacks tags along with the elements, so that each row of a batch has its own.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tfinspect.private.data_private import Function
from tfinspect.private.tf_private import Tensor
from tfinspect.samples.maps import MapFunctions
from tfinspect.samples.pipeline.names import Namer

Dataset: TypeAlias = tf.data.Dataset
Tags = Mapping[str, Tensor]

LOST = -1
"""The position of each row of a batch in which a map has changed the number of rows."""
MIXED = (
    "A map on whole batches moves or mixes their rows, so a row could not be followed back to "
    "its record."
)
_serials = itertools.count()


def new_key() -> str:
    """A key for a tag that no other has, so that the tags of two pipelines can be merged."""
    return f"tag_{next(_serials)}"


class Parcel(NamedTuple):
    """The tags in which a copy of an element travels."""

    spec: Any
    keys: tuple[str, ...]

    @classmethod
    def of(cls, spec: Any) -> "Parcel":
        return cls(spec, tuple(new_key() for _ in tf.nest.flatten(spec)))

    def pack(self, element: Any) -> dict[str, Tensor]:
        """A tensor whose shape varies could not be batched, so it travels as a string."""
        parts = zip(self.keys, tf.nest.flatten(element), tf.nest.flatten(self.spec), strict=True)
        return {
            key: tensor if spec.shape.is_fully_defined() else tf.io.serialize_tensor(tensor)
            for key, tensor, spec in parts
        }

    def unpack(self, tags: Tags, row: int | None = None) -> Any:
        """`row` is needed if the tags have been batched since they were packed."""
        flat = []
        for key, spec in zip(self.keys, tf.nest.flatten(self.spec), strict=True):
            tensor = tags[key] if row is None else tags[key][row]
            if not spec.shape.is_fully_defined():
                tensor = tf.ensure_shape(tf.io.parse_tensor(tensor, spec.dtype), spec.shape)
            flat.append(tensor)
        return tf.nest.pack_sequence_as(self.spec, flat)


class Chain(NamedTuple):
    """Maps that follow one another, and the tags that hold what went into the first.

    With those, the maps can be replayed for any row, and the row can be read back.
    """

    functions: tuple[Function, ...]
    given: Parcel
    per_row: bool = False
    """Whether each row has a parcel of its own. Otherwise one holds the whole batch."""
    result: Parcel | None = None
    """Where `unbatch` split the batches that these maps ran on, the row that they gave."""

    @property
    def maps(self) -> MapFunctions:
        return MapFunctions(self.functions, on_batches=not self.per_row or self.result is not None)

    @property
    def keys(self) -> tuple[str, ...]:
        return self.given.keys + (self.result.keys if self.result else ())


def can_be_carried(function: Function) -> bool:
    """Whether a function's argument fits in tags, and the function can run by itself on them."""

    def is_dense(spec: Any) -> bool:
        # A row of a ragged matrix has a ragged spec, but is a plain tensor.
        return isinstance(spec, tf.TensorSpec) or getattr(spec, "ragged_rank", None) == 0

    return all(map(is_dense, tf.nest.flatten(function.takes))) and not captures_element(function)


def captures_element(function: Function) -> bool:
    """Whether the function lies inside an `interleave`, and uses the element that went into it."""
    return any(map(tf.is_symbolic_tensor, function.concrete.captured_inputs))


@dataclass(frozen=True)
class Tagged:
    """A dataset of pairs `(tags, element)`, with what is needed to read its tags."""

    dataset: Dataset
    positions: tuple[str, ...]
    """The keys of the tags that hold positions. The first counts these very elements."""
    namer: Namer
    group_namer: Namer | None = None
    """Names a row that is a whole batch of these elements, if that is a sample: a window."""
    block_length: int | None = None
    """How many samples each element holds, if it is a block cut from one array, in order."""
    chains: tuple[Chain, ...] = ()
    ends_in_chain: bool = False
    """Whether the elements are what the last chain gave."""
    is_complete: bool = True
    """Whether every map that can make a NaN is in a chain."""
    filler: str | None = None
    """The key of the tag that marks the rows which only fill up the last batch."""
    doubt: str | None = None
    """A sentence on why the positions cannot be trusted to belong to their rows."""
    notes: tuple[str, ...] = ()
    """Sentences on where this pipeline differs from the user's."""
    unread: tuple[str, ...] = ()
    """Sentences on records that the user's pipeline can give, and this one may not."""

    @property
    def is_batched(self) -> bool:
        return bool(self.dataset.element_spec[0][self.positions[0]].shape.rank)

    def then(self, change: Callable[[Dataset], Dataset]) -> "Tagged":
        """With one more stage, which leaves each element with its tags."""
        return replace(self, dataset=change(self.dataset))

    def map(self, function: Callable[[Tags, Any], Any], **options: Any) -> "Tagged":
        return self.then(lambda dataset: dataset.map(unconverted(function), **options))

    def noting(self, sentence: str) -> "Tagged":
        return replace(self, notes=(*self.notes, sentence))

    def missing(self, sentence: str) -> "Tagged":
        return replace(self, unread=(*self.unread, sentence))

    def without_chains(self, kept: Sequence[Chain] = ()) -> "Tagged":
        """For a stage through which only the positions and the chains in `kept` can pass."""
        dropped = [chain for chain in self.chains if chain not in kept]
        # What can no longer be read back has to be judged by its ops.
        is_mixed = any(c.result is not None and c.maps.can_mix_rows for c in dropped)
        keys = [*self.positions, *(key for chain in kept for key in chain.keys)]
        return replace(
            self.map(lambda tags, element: ({key: tags[key] for key in keys}, element)),
            chains=tuple(kept),
            ends_in_chain=False,
            is_complete=self.is_complete and not dropped,
            filler=None,
            doubt=MIXED if is_mixed else self.doubt,
        )


def unconverted(function: Callable[..., Any]) -> Any:
    """Keep AutoGraph away from a function of tfinspect's own: it has no work there, and is slow."""
    return tf.autograph.experimental.do_not_convert(function)
