"""NaNs in a batch: whether it holds any, and whether the step is already known to drop them.

A kernel can turn a NaN into an ordinary number, so finite results do not show that a batch was
sound. Every batch is therefore tested, and only a replay tells what became of a NaN in it.
"""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfinspect.execute.batch import tensors_in
from tfinspect.execute.executable import Tapped
from tfinspect.execute.job import Job
from tfinspect.execute.variables import non_finite
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, as_real

_SMALL = 1 << 13
"""Up to this size, BLAS starts no threads."""
_TESTED_BY_NUMPY_MOST = 1 << 20
_REPLAYS_MOST = 16
"""After so many replays have shown a tensor's NaNs dropped, its other columns are trusted too."""


def tensors_of(job: Job, tapped: Tapped) -> list[Tensor]:
    """The tensors of a step's batch, with those that the step took from an iterator itself."""
    drawn = (tapped[tap] for tap in job.executable.iterator_draws if tap in tapped)
    return tensors_in([*job.batch().parts.values(), *drawn])


def in_batch(job: Job, tapped: Tapped) -> bool:
    """Whether a step's batch holds a NaN. This runs at every step."""
    return job.may_hold_nan and any(map(holds_nan, tensors_of(job, tapped)))


def holds_nan(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    if dtype is tf.float32 or dtype is tf.float64:
        if (count := tf_private.count_of(tensor)) <= _SMALL:
            array = tf_private.view(tensor)
            return math.isnan(np.vdot(array, array))  # Squares cannot cancel. It is the quickest.
        if count <= _TESTED_BY_NUMPY_MOST:
            return math.isnan(np.minimum.reduce(tf_private.view(tensor), axis=None))
    elif not (dtype.is_floating or dtype.is_complex):
        return False
    return any(non_finite({"": tensor}).values())


def has_no_weight(job: Job) -> bool:
    """Whether Keras's `sample_weight` is 0 wherever the batch holds a NaN."""
    weights = tf.nest.flatten(job.batch().parts.get("sample_weight"))
    weights = [weight for weight in weights if isinstance(weight, tf.Tensor)]
    masks = map(_nan_mask, filter(holds_nan, tensors_of(job, {})))
    return bool(weights) and all(_is_set(w, mask) is False for mask in masks for w in weights)


@dataclass
class _Dropped:
    """What the replays have shown about the NaNs of one tensor of the batch."""

    columns: Array
    """Which places along its last axis held a NaN that was dropped."""
    flags: dict[int, bool]
    """The batch's other tensors that were always 0, or never, where the NaNs were.

    Any of them may be the mask, or the sample weight, by which the step drops them.
    """
    replays: int = 1


class DroppedNans:
    """Remembers which NaNs a call's step drops, so that data with gaps is not replayed for ever.

    A NaN in another column, or one that no longer has its weight of 0, is new and gets a replay.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], _Dropped] = {}
        """By the number of tensors in the batch, and the position among them."""

    def add(self, job: Job, tapped: Tapped) -> None:
        """Take note of a batch whose NaNs did no harm in a replay."""
        tensors = tensors_of(job, tapped)
        for position, tensor in enumerate(tensors):
            if not holds_nan(tensor):
                continue
            mask, key = _nan_mask(tensor), (len(tensors), position)
            states = {i: _is_set(other, mask) for i, other in enumerate(tensors) if i != position}
            now = _Dropped(_columns(mask), {i: on for i, on in states.items() if on is not None})
            if (before := self._known.get(key)) is not None:
                now.flags = dict(now.flags.items() & before.flags.items())
                now.replays += before.replays
                if before.columns.shape == now.columns.shape:
                    now.columns |= before.columns
            self._known[key] = now

    def covers(self, job: Job, tapped: Tapped) -> bool:
        """Whether each NaN of this batch is like one that was dropped."""
        tensors = tensors_of(job, tapped) if job.may_hold_nan else []
        for position, tensor in enumerate(tensors):
            if not holds_nan(tensor):
                continue
            if (known := self._known.get((len(tensors), position))) is None:
                return False
            mask = _nan_mask(tensor)
            if any(_is_set(tensors[i], mask) is not on for i, on in known.flags.items()):
                return False
            if known.replays < _REPLAYS_MOST:
                columns = _columns(mask)
                if columns.shape != known.columns.shape or (columns & ~known.columns).any():
                    return False
        return True


def _nan_mask(tensor: Tensor) -> Array:
    return np.asarray(np.isnan(as_real(tf_private.view(tensor))))


def _columns(mask: Array) -> Array:
    return np.asarray(mask.reshape(-1, mask.shape[-1] if mask.ndim > 1 else 1).any(axis=0))


def _is_set(flag: Tensor, mask: Array) -> bool | None:
    """True if a tensor is nowhere 0 at the masked places, and False if it is 0 at all of them.

    `None` if it is neither, or if its shape does not line up with the mask's first axes.
    """
    if not (flag.dtype.is_bool or flag.dtype.is_integer or flag.dtype.is_floating):
        return None
    shape = tf_private.shape_of(flag)
    while shape[-1:] == (1,):
        shape = shape[:-1]
    if mask.shape[: len(shape)] != shape:
        return None
    seen = tf_private.view(flag).reshape(shape)[mask.reshape(*shape, -1).any(axis=-1)] != 0
    return bool(seen.any()) if seen.all() == seen.any() else None
