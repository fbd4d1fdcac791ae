"""Work out what a window's steps would have done, had a faulty one never come."""

from tfinspect.execute.variables import State
from tfinspect.monitor.window import Fault, Ran, Window


def without(fault: Fault, window: Window) -> tuple[list[Ran], State]:
    """The later steps with their new results, and the variables after them."""
    number, state, steps = fault.moment.position.number, fault.moment.snapshot.variables, []
    for ran in window.steps:
        if (own := ran.position.number) > number:
            state, outputs, _ = ran.job.executable.rerun(window.snapshot(ran, state | ran.edits))
            steps.append(ran._replace(outputs=outputs, group=range(own, own + 1)))
    return steps, state
