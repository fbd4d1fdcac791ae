"""All that one step started from, as values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfinspect.execute.variables import State
from tfinspect.graph.variants import Tap
from tfinspect.private.tf_private import Tensor
from tfinspect.replay.kernels import StreamPosition
from tfinspect.replay.step import Feed


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The batch, the variables and the random draws that one step started from.

    It holds values only, with no graph and no handle, so running it cannot touch the user's state.
    """

    batch: Any
    """As the model received it."""
    inputs: tuple[Tensor | str | None, ...]
    """The step's flat inputs: a tensor, a variable's path, or `None` for another resource."""
    feeds: Mapping[int, Feed]
    """Which of the inputs are the batch."""
    variables: State
    draws: Mapping[Tap, Tensor | StreamPosition]
    """What the step's random and other stateful ops gave."""
    earlier: State = field(default_factory=dict)
    """For one iteration of a step's loop over a dataset, what the earlier ones have overwritten."""

    @property
    def before_step(self) -> State:
        return self.variables | self.earlier
