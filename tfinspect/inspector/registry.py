"""The inspections of this kernel. It holds no more runs than the history and the last outputs."""

import threading

from tfinspect import history
from tfinspect.inspector.inspection import Inspection
from tfinspect.run import Run

_lock = threading.Lock()
_inspections: dict[str, Inspection] = {}
_shown: list[Run] = []


class GoneError(LookupError):
    def __init__(self) -> None:
        super().__init__("The kernel no longer holds this run. Run the cell again to inspect it.")


def of(run: Run) -> Inspection:
    with _lock:
        inspection = next((i for i in _inspections.values() if i.run is run), None)
        inspection = inspection or Inspection(run)
        return _inspections.setdefault(inspection.key, inspection)


def by_key(key: str) -> Inspection:
    try:
        return _inspections[key]
    except KeyError:
        raise GoneError from None


def keep_shown(run: Run) -> Inspection:
    """An old run that is displayed again stays alive as if it were new."""
    with _lock:
        _shown[:] = [*(other for other in _shown if other is not run), run][-history.KEPT_RUNS :]
    return of(run)


def prune() -> dict[str, Inspection]:
    """Let go of the runs that are neither recent nor lately shown, and return the others."""
    with _lock:
        wanted = [*history.recent().values(), *_shown]
        for key in [key for key, kept in _inspections.items() if kept.run not in wanted]:
            del _inspections[key]
        return dict(_inspections)
