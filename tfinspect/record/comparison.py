"""What `tfinspect.compare` found: how far two runs differ, layer by layer, and what makes it so."""

import math
from dataclasses import dataclass

import numpy as np

from tfinspect.record.node import Phase, Site
from tfinspect.record.summary import Array
from tfinspect.record.trail import Cause, Check


@dataclass(frozen=True, slots=True)
class Outputs:
    """One layer's output on both sides, as little-endian float32."""

    shape: tuple[int, ...]
    ours: bytes
    theirs: bytes
    row: int | None = None
    """If only the row of the batch that differs most was kept, its number."""

    def __post_init__(self) -> None:
        fits = len(self.ours) == len(self.theirs) == 4 * math.prod(self.shape)
        if not fits or min(self.shape, default=0) < 0:
            raise ValueError("the outputs of a layer do not fit their shape")

    @property
    def arrays(self) -> tuple[Array, Array]:
        """The model's output and the other side's, read-only."""
        ours, theirs = (np.frombuffer(data, "<f4") for data in (self.ours, self.theirs))
        return ours.reshape(self.shape), theirs.reshape(self.shape)


@dataclass(frozen=True, slots=True)
class LayerDifference:
    """One layer of the model that has a counterpart on the other side.

    A difference is the largest distance between two elements, over the largest magnitude of
    either output. It is infinite where only one side is finite.
    """

    path: str
    partner: str
    """The name of its counterpart."""
    difference: float
    own_difference: float
    """What is left of it when the layer gets the other side's input."""
    outputs: Outputs | None = None
    """`None` if they did not fit into `memory`."""


@dataclass(frozen=True, slots=True)
class Culprit:
    """The layer that makes the difference, in the terms of a `Finding`."""

    layer_path: str | None
    message: str
    cause: Cause | None = None
    why: str = ""
    fix: str = ""
    phase: Phase = "forward"
    op_type: str | None = None
    site: Site | None = None
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True, slots=True)
class Comparison:
    """The result of taking one batch through a model and through something else."""

    other: str
    """The other side, as a sentence names it: `"port"`, `itself in mixed_float16`."""
    difference: float
    """Between the two sides' results."""
    tolerance: float
    summary: str
    """How far the results differ, and where the tolerance comes from."""
    layers: tuple[LayerDifference, ...] = ()
    """In order of execution. A shared layer is here once, with the call that differs most."""
    culprit: Culprit | None = None
    """`None` if the two sides agree."""
