"""Turn the positions that a row carries into the name by which the user knows its record."""

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfinspect.private import tf_private
from tfinspect.private.data_private import Stage
from tfinspect.record import Array
from tfinspect.samples.lots import Name

Positions = Mapping[str, int]
"""By the key of each tag, a row's position in a source, or in the element that it was cut from."""
Namer = Callable[[Positions], Name]

_PAIRED = (
    "The pipeline's zip pairs records that have different positions, so no single sample is given."
)


def by_position(key: str) -> Namer:
    return lambda at: Name(at[key])


def of_slices(key: str, stage: Stage) -> Namer:
    """For `from_tensor_slices`, where a string that is the path of a file names its sample."""
    tensors = (tensor for tensor in stage.setting("tensors") if not tf.is_symbolic_tensor(tensor))
    columns = [tf_private.view(t) for t in tensors if t.dtype == tf.string and t.shape.rank == 1]

    def name(at: Positions) -> Name:
        texts = (os.fsdecode(column[at[key]]) for column in columns)
        return Name(at[key], next(filter(_is_path, texts), None))

    return name


def _is_path(text: str) -> bool:
    return os.path.isfile(text) or text.startswith(("gs://", "s3://", "hdfs://"))


def of_time_series(key: str, starts: Array) -> Namer:
    """For `timeseries_dataset_from_array`, whose windows begin at `starts`.

    Keras shuffles the starts themselves, so a window's number is the rank of its start.
    """
    ordered = np.sort(starts)

    def name(at: Positions) -> Name:
        start = int(starts[at[key]])
        return Name(int(np.searchsorted(ordered, start)), f"window at start_index + {start}")

    return name


def after(key: str, stage: Stage) -> Namer:
    """For the elements of a stage through which records cannot be followed."""
    doubt = f"The trace ends at the pipeline's {stage.kind} stage, which cannot be followed."
    return lambda at: Name(None, f"element {at[key]} after {stage.kind}", doubt)


def of_items(key: str, whole: Namer, length: int | None) -> Namer:
    """For the pieces into which `unbatch` or `flat_map` cuts an element, which `whole` names.

    With `length`, each element is a block of so many samples, and they are counted through.
    Otherwise all the pieces of a record have that record's position.
    """

    def name(at: Positions) -> Name:
        outer = whole(at)
        sample = outer.sample
        if length and sample is not None:
            sample = sample * length + at[key]
        return Name(sample, f"{described(outer)}, item {at[key]}", outer.doubt)

    return name


def of_windows(first: Namer) -> Namer:
    """For `window`. A window is a sample, and has the position of its first record."""

    def name(at: Positions) -> Name:
        return first(at)._replace(source=f"window from {described(first(at))}")

    return name


def of_several(first: Namer, what: str) -> Namer:
    """For a row that is not the record that `first` names, but only lies in a group with it."""
    doubt = "The pipeline groups its records, and which of a group is at fault is not known."
    return lambda at: Name(None, f"{what} {described(first(at))}", doubt)


def of_zip(branches: Sequence[Namer]) -> Namer:
    """For a row that is made of one record from each branch. Any of them may be the bad one."""

    def name(at: Positions) -> Name:
        found = [branch(at) for branch in branches]
        sources = list(dict.fromkeys(one.source for one in found if one.source))
        doubt = next((one.doubt for one in found if one.doubt), None)
        if doubt is None and len({one.sample for one in found}) == 1:
            return Name(found[0].sample, " with ".join(sources) or None)
        return Name(None, " with ".join(dict.fromkeys(map(described, found))), doubt or _PAIRED)

    return name


def described(name: Name) -> str:
    return name.source or f"element {name.sample}"
