"""A numerically unstable formula that was found in a graph."""

from dataclasses import dataclass
from typing import Literal

from tfinspect.record.node import Node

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
class Pattern:
    """A numerically unstable formula in the graph. `node` is its logarithm."""

    name: PatternName
    node: Node
    rewritten: bool = False
    """TensorFlow's graph optimiser replaces it with the stable form in this call."""
