"""What `on_error` does about a fault. This is the only place where that is decided."""

from enum import Enum, auto
from typing import NamedTuple

from tfinspect.monitor.window import Fault
from tfinspect.options import Options


class Action(Enum):
    """What happens to a call after one of its steps went wrong."""

    GO_ON = auto()
    SKIP = auto()
    """Undo the step, and train on."""
    STOP = auto()
    """End the fit. Weights that are ruined are put back."""
    RAISE = auto()
    """Raise `NumericError`. Weights that are ruined are put back."""


class Trouble(NamedTuple):
    """What a fault means for its call."""

    is_error: bool
    """False if the replay showed that no harm was done, or that an ignored layer meant it."""
    ends_learning: bool
    """State that later steps read is ruined, or every update is being skipped."""
    can_skip: bool
    """The batch is to blame, and the step is one that trains and can be undone."""
    can_stop: bool
    """Keras runs the loop. One that the user wrote is never stopped."""


def decide(trouble: Trouble, options: Options) -> Action:
    if options.on_error == "continue":
        return Action.GO_ON
    if options.on_error == "raise":
        return Action.RAISE if trouble.is_error else Action.GO_ON
    if options.on_error == "skip" and trouble.is_error and trouble.can_skip:
        return Action.SKIP
    return Action.STOP if trouble.ends_learning and trouble.can_stop else Action.GO_ON


def spoils_training(fault: Fault) -> bool:
    """Whether a step that can be undone has harmed its loss, its gradients or a variable."""
    symptom, executable = fault.symptom, fault.moment.job.executable
    if symptom.raised or symptom.drifted or not symptom.harms:
        return False
    program, outline = executable.program, executable.outline
    updates = any(use.by_optimizer for use in executable.uses.values())
    if not updates and any(place.label.phase == "backward" for place in program.places):
        return True  # It returns its gradients, and the loop applies them.
    loss = None if outline.loss is None else outline.results[outline.loss].name
    harms = (harm.ruins or harm.role == "loss" or harm.name == loss for harm in symptom.harms)
    return executable.trains and any(harms)
