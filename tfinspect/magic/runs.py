"""Which runs a cell shows. A Callback or a watched function has its own, which may be old."""

from tfinspect import history, inspector
from tfinspect.run import Run

_MOST_FAULTY = 3


class CellRuns:
    """The faulty runs that one cell displays: each once, and only a few. Any more are printed."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        """Start a cell: note how far each recent run has got."""
        self.taken: list[Run] = []
        self._before = {n: (_steps(run), _faults(run)) for n, run in history.recent().items()}

    def take(self, run: Run) -> bool:
        """Add a faulty run if there is room, and say whether this cell displays it."""
        if run not in self.taken and len(self.taken) < _MOST_FAULTY:
            self.taken.append(run)
        return run in self.taken

    def show(self, run: Run) -> bool:
        """Take a faulty run, and show it now. Its output keeps up with any later errors."""
        is_new = run not in self.taken
        taken = self.take(run)
        if taken and is_new:
            inspector.show(run)
        return taken

    def continued(self) -> dict[Run, bool]:
        """The older runs that have had steps in this cell, and whether any of those steps failed.

        An error that a run has had before is only counted, so nothing else tells of it.
        """
        continued = {}
        for number, run in history.recent().items():
            if number in self._before:
                run.source.refresh()
                steps, faults = self._before[number]
                if _steps(run) > steps:
                    continued[run] = _faults(run) > faults
        return continued


def _steps(run: Run) -> int:
    return sum(call.step_count + call.folded_steps for call in run.calls)


def _faults(run: Run) -> int:
    return sum(error.count for error in run.known_errors)
