"""Where an op sits: in the model, in the step, and in the user's source."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

Phase = Literal["input", "weights", "forward", "loss", "backward", "update", "metric"]

PatternName = Literal[
    "log_softmax",
    "log_softmax_times",
    "log_softmax_over",
    "log_over_softmax",
    "log_one_minus_softmax",
    "log_sigmoid",
    "log_one_minus_sigmoid",
    "softplus",
    "log_exp_minus_one",
    "log_one_minus_exp",
    "logsumexp",
    "logmeanexp",
    "logaddexp",
]


@dataclass(frozen=True, slots=True)
class Site:
    """A line of the user's code. `cell` is the execution count of its notebook cell."""

    file: str
    line: int
    text: str
    cell: int | None = None

    def __str__(self) -> str:
        where = PurePath(self.file).name if self.cell is None else f"Cell [{self.cell}]"
        return f"{where} line {self.line}"


@dataclass(frozen=True, slots=True)
class Node:
    """One op of a step, as the record keeps it. Inside a loop it runs many times."""

    name: str
    op_type: str
    phase: Phase
    layer_path: str | None = None
    """Layer names from the top model down, joined by slashes: `net/block/dense`."""
    site: Site | None = None
    forward_op: str | None = None
    """For a gradient op, the type of the op it differentiates, whose layer and site it has."""
    variable: str | None = None
    """The variable that the op reads or writes. The dump of a write is the new value."""
    loop: str | None = None
    """The name of the innermost loop around the op."""
    replica: int | None = None
    bookkeeping: bool = False
    """Constants, shapes and counters: computed from neither the batch nor a weight."""
    in_map: bool = False
    """It computes a part of the batch, in a `map` of the input pipeline."""

    @property
    def is_given(self) -> bool:
        """Whether it is a tensor of the batch or of a record, and not computed from one."""
        return self.phase == "input" and not self.in_map

    @property
    def layer(self) -> str | None:
        return layer_name(self.layer_path)

    @property
    def place(self) -> tuple[object, ...]:
        """What makes two ops the same one to the user, in any trace, call or replica."""
        is_part = self.is_given or self.phase == "weights"
        name = (self.variable or self.name.partition("/replica_")[0]) if is_part else None
        return self.forward_op or self.op_type, self.phase, self.layer_path, self.site, name


@dataclass(frozen=True, slots=True)
class Pattern:
    """A numerically unstable formula in the graph. `node` is its logarithm."""

    name: PatternName
    node: Node
    rewritten: bool = False
    """TensorFlow's graph optimiser replaces it with the stable form in this call."""


def layer_name(path: str | None) -> str | None:
    return None if path is None else path.rpartition("/")[2]
