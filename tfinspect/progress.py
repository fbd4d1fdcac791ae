"""Tell the user what a long wait is for."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator

from tfinspect import stack

TICK_SECONDS = 1.0

_thread = threading.local()


@contextlib.contextmanager
def shown(activity: str | Callable[[], str]) -> Iterator[None]:
    """After a second, one line that counts the seconds. Of nested waits the outermost speaks."""
    waiter, thread = sys._getframe(2), threading.get_ident()
    if stack.is_running(getattr(_thread, "waiter", None), thread):
        yield
        return
    stream, over = sys.stderr, threading.Event()

    def count() -> None:
        with contextlib.suppress(OSError, ValueError):  # The stream is closed.
            for ticks in itertools.count(1):
                # An interrupt can skip the end of the block, but its function then ends too.
                if over.wait(TICK_SECONDS) or not stack.is_running(waiter, thread):
                    print(end="\n" * (ticks > 1), file=stream)
                    return
                doing = activity() if callable(activity) else activity
                print(f"\rtfinspect is {doing}... {ticks} s", end="", file=stream, flush=True)

    counter = threading.Thread(target=count, name="tfinspect-progress", daemon=True)
    try:
        _thread.waiter = waiter
        counter.start()
        yield
    finally:
        _thread.waiter = None
        over.set()
    counter.join()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For a caller that shows progress in its own way."""
    before, _thread.waiter = getattr(_thread, "waiter", None), sys._getframe(2)
    try:
        yield
    finally:
        _thread.waiter = before
