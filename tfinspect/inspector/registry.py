"""The inspections of this kernel: one for each run that is recent or was lately displayed."""

import threading

from tfinspect import history
from tfinspect.inspector import kernel
from tfinspect.inspector.inspection import Inspection
from tfinspect.run import Run

_lock = threading.Lock()
_inspections: dict[str, Inspection] = {}
_shown: list[Run] = []


class GoneError(LookupError):
    def __init__(self) -> None:
        super().__init__(
            f"The kernel no longer holds this run: it keeps the last {history.KEPT_RUNS}. "
            "Run the cell again to inspect it."
        )


def inspection_of(run: Run) -> Inspection:
    with _lock:
        if (key := kernel.key_of(run)) not in _inspections:
            _inspections[key] = Inspection(run)
        return _inspections[key]


def by_key(key: str) -> Inspection:
    """The inspection of the run with this `kernel.key_of`. Raises `GoneError` if there is none."""
    if inspection := _inspections.get(key):
        return inspection
    for run in history.recent().values():
        if kernel.key_of(run) == key:
            return inspection_of(run)
    raise GoneError


def keep_shown(run: Run) -> Inspection:
    """The inspection of a run that is being displayed. An old run then lives as if it were new."""
    with _lock:
        _shown[:] = [*(other for other in _shown if other is not run), run][-history.KEPT_RUNS :]
    return inspection_of(run)


def prune() -> dict[str, Inspection]:
    """Let go of the runs that are neither recent nor lately shown, and return the others."""
    with _lock:
        wanted = [*history.recent().values(), *_shown]
        for key in [key for key, kept in _inspections.items() if kept.run not in wanted]:
            del _inspections[key]
        return dict(_inspections)
