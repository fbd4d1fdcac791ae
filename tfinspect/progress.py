"""Tell the user what a long wait is for."""

import contextlib
import contextvars
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfinspect import stack

TICK_SECONDS = 1.0

_thread = threading.local()
"""`waiter` is the frame that opened this thread's outermost wait."""


@contextlib.contextmanager
def shown(activity: str | Callable[[], str]) -> Iterator[None]:
    """If the block lasts over a second, show a line that says `activity` and counts the seconds.

    Of nested waits only the outermost has a line.
    """
    waiter = sys._getframe(2)
    if stack.is_running(getattr(_thread, "waiter", None)):
        yield
        return
    line, over = _NotebookLine() if _is_in_notebook() else _TerminalLine(), threading.Event()

    def count() -> None:
        with contextlib.suppress(OSError, ValueError):  # The stream is closed.
            for ticks in itertools.count(1):
                # An interrupt can skip the end of the block, but its function then ends too.
                if over.wait(TICK_SECONDS) or not stack.is_running(waiter):
                    break
                doing = activity() if callable(activity) else activity
                line.write(f"tfinspect is {doing}... {ticks} s")
            if ticks > 1:
                line.end()

    # The context tells a kernel which cell the thread's output belongs to.
    in_context = contextvars.copy_context().run
    counter = threading.Thread(target=in_context, args=[count], name="tfinspect-progress")
    counter.daemon = True
    try:
        _thread.waiter = waiter
        counter.start()
        yield
    finally:
        _thread.waiter = None
        over.set()
    counter.join()


class _TerminalLine:
    """A line of stderr that is written over, and stays as a record of the wait."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def write(self, text: str) -> None:
        print(f"\r{text}", end="", file=self._stream, flush=True)

    def end(self) -> None:
        print(file=self._stream)


class _NotebookLine:
    """An output that is emptied at the end. On stderr it would stay, in red, above the verdict."""

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        bundle = {"text/plain": text}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def end(self) -> None:
        self.write("")


def _is_in_notebook() -> bool:
    shell = "IPython.display" in sys.modules and sys.modules["IPython"].get_ipython()
    return getattr(shell, "kernel", None) is not None


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Show no line for any wait in this block, since the caller shows progress in its own way."""
    before, _thread.waiter = getattr(_thread, "waiter", None), sys._getframe(2)
    try:
        yield
    finally:
        _thread.waiter = before
