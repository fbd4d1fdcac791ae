"""The runs of this process, so that `last()` and the sidebar can find them."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfinspect import guard
from tfinspect.run import Run

KEPT_RUNS = 10

_lock = threading.RLock()
_numbers = itertools.count(1)
_runs: dict[int, Run] = {}
_listeners: list[Callable[[Run], None]] = []
_error_listeners: list[Callable[[Run], bool]] = []


def last() -> Run | None:
    """The latest run, or `None` if nothing has been watched or loaded yet."""
    return next(reversed(recent().values()), None)


def recent() -> dict[int, Run]:
    """The newest runs by their numbers, oldest first. Older ones live only while referred to."""
    with _lock:
        return dict(_runs)


def number_of(run: Run) -> int | None:
    """The run's key in `recent()`, or `None` if it is not there."""
    return next((number for number, kept in recent().items() if kept is run), None)


def add(run: Run) -> None:
    """Make a run the latest. One that is already here keeps its number."""
    with _lock:
        previous, number = last(), number_of(run) or next(_numbers)
        _runs.pop(number, None)
        _runs[number] = run
        while len(_runs) > KEPT_RUNS:
            del _runs[next(iter(_runs))]
    if previous is not None and previous is not run:
        previous.source.retire()
    for listener in tuple(_listeners):
        listener(run)


def come_forward(run: Run) -> None:
    """Make a live run the latest. Earlier runs then give back memory, which may fail."""
    if last() is not run:
        guard.optional(lambda: add(run), None)


def forget(run: Run) -> None:
    with _lock:
        if (number := number_of(run)) is not None:
            del _runs[number]


def listen(listener: Callable[[Run], None]) -> None:
    """Call `listener` with each added run, on the thread that adds it. It must not raise."""
    if listener not in _listeners:
        _listeners.append(listener)


@contextmanager
def showing_errors(listener: Callable[[Run], bool]) -> Iterator[None]:
    """Within this block, `listener` is offered each new error, and says whether it shows it."""
    _error_listeners.append(listener)
    try:
        yield
    finally:
        _error_listeners.remove(listener)


def shows_errors() -> bool:
    """Whether anything, such as a notebook, is there to show an error."""
    return bool(_error_listeners)


def announce_error(run: Run) -> bool:
    """Offer a run's new error to the listeners, innermost first. True if one of them shows it."""
    return any(listener(run) for listener in reversed(tuple(_error_listeners)))
