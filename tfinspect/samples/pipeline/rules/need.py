"""What a rule is given besides its stage: what the later stages ask of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tfinspect.private.data_private import Stage
from tfinspect.samples.pipeline.tagged import Tagged, Tags


class Enclosing(NamedTuple):
    """The `flat_map` or `interleave` whose function is being rebuilt."""

    stage: Stage
    outer: Tagged
    """What goes into it."""
    tags: Tags
    """The positions of the one element that the function is called with."""
    inner: Stage
    """What the function returns."""


class Need(NamedTuple):
    """What the stages further on ask of the one that is being rebuilt."""

    dispatch: Callable[[Stage, Any], Tagged]
    """Rebuilds a stage of any kind, by the rule for that kind."""
    counted: bool = False
    """They pick elements by their number, so each must come when and as often as in training."""
    rows: bool = False
    """They make batches, so each element here is one row."""
    ignores_errors: bool = False
    """They go on after a record that cannot be read."""
    within: Enclosing | None = None

    def rebuilt(self, stage: Stage, **changes: Any) -> Tagged:
        """The stage, rebuilt to meet this need with some of its fields changed."""
        return self.dispatch(stage, self._replace(**changes))

    def input_of(self, stage: Stage, **changes: Any) -> Tagged:
        """The same for the stage that this one reads from."""
        return self.rebuilt(stage.inputs[0], **changes)
