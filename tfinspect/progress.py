"""Tell the user what a long wait is for."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator

TICK_SECONDS = 1.0

_thread = threading.local()


@contextlib.contextmanager
def shown(activity: str) -> Iterator[None]:
    """After a second, one line that counts the seconds. Of nested waits the outermost speaks."""
    if getattr(_thread, "waiting", False):
        yield
        return
    stream, over = sys.stderr, threading.Event()

    def count() -> None:
        with contextlib.suppress(OSError, ValueError):  # The stream is closed.
            for ticks in itertools.count(1):
                if over.wait(TICK_SECONDS):
                    print(end="\n" * (ticks > 1), file=stream)
                    return
                print(f"\rtfinspect is {activity}... {ticks} s", end="", file=stream, flush=True)

    counter = threading.Thread(target=count, name="tfinspect-progress", daemon=True)
    with hidden():
        counter.start()
        try:
            yield
        finally:
            over.set()
            counter.join()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For a caller that shows progress in its own way."""
    before, _thread.waiting = getattr(_thread, "waiting", False), True
    try:
        yield
    finally:
        _thread.waiting = before
