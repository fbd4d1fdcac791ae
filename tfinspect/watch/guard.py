"""Keep tfinspect's own troubles, and its waits, from harming or puzzling the user's call."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TypeVar

from tfinspect.record import Call

Result = TypeVar("Result")


def warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:  # Warnings are errors here, but this one must not end the training.
        print(message, file=sys.stderr)


class Guard:
    """In its `with` block, an exception becomes one warning and the end of watching."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.failed = False

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.failed:
            self.failed = True
            self._call.unwatched = f"{type(error).__name__}: {error}"
            warn(
                f"tfinspect met a fault of its own, so this {self._call.kind} goes on unwatched "
                f"from step {self._call.step_count}. {self._call.unwatched}"
            )
        return True

    @staticmethod
    def optional(attempt: Callable[[], Result]) -> Result | None:
        """For what only adds detail to a finding that stands without it."""
        try:
            return attempt()
        except Exception:
            return None


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Say what is going on, once it has taken more than a second."""
    stream = sys.stderr
    timer = threading.Timer(1.0, lambda: print(f"{activity}...", file=stream, flush=True))
    timer.daemon = True
    if threading.current_thread() is threading.main_thread():  # The view shows its own progress.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
