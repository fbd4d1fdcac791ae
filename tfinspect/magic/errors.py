"""The runs whose errors a cell shows, be they the magic's own or those of an inner watcher."""

from tfinspect import inspector
from tfinspect.run import Run

_MOST_RUNS = 3


class CellErrors:
    """Takes each run once, and only a few. The errors of further runs are printed as text."""

    def __init__(self) -> None:
        self.runs: list[Run] = []

    def take(self, run: Run) -> bool:
        """Whether the run is among those that this cell shows."""
        if run not in self.runs and len(self.runs) < _MOST_RUNS:
            self.runs.append(run)
        return run in self.runs

    def show(self, run: Run) -> bool:
        """Take the run, and show it now. Its output keeps up with any later errors."""
        is_new = run not in self.runs
        taken = self.take(run)
        if taken and is_new:
            inspector.show(run)
        return taken
