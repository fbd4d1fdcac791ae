"""Keep tfinspect's own troubles from harming the user's call."""

import sys
import warnings
from collections.abc import Callable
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
