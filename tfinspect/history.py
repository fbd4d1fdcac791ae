"""The runs of this process, so that `last()` and the sidebar can find them."""

import itertools
import threading
from collections.abc import Callable

from tfinspect.run import Run

KEPT_RUNS = 10

_lock = threading.Lock()
_numbers = itertools.count(1)
_runs: dict[int, Run] = {}
_listeners: list[Callable[[Run], None]] = []


def last() -> Run | None:
    """The latest run, or `None` if nothing has been watched or loaded yet."""
    return next(reversed(recent().values()), None)


def recent() -> dict[int, Run]:
    """The newest runs by their numbers, oldest first. Older ones live only while referred to."""
    with _lock:
        return dict(_runs)


def add(run: Run) -> None:
    previous = last()
    with _lock:
        _runs[next(_numbers)] = run
        while len(_runs) > KEPT_RUNS:
            del _runs[next(iter(_runs))]
    if previous is not None:
        previous.source.retire()
    for listener in tuple(_listeners):
        listener(run)


def forget(run: Run) -> None:
    with _lock:
        for number in [number for number, kept in _runs.items() if kept is run]:
            del _runs[number]


def listen(listener: Callable[[Run], None]) -> None:
    """Call `listener` with each new run, on the thread that begins it. It must not raise."""
    if listener not in _listeners:
        _listeners.append(listener)
