"""Keep a fault in tfinspect's own work from harming the user's call."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TypeVar

Result = TypeVar("Result")
Errors = type[Exception] | tuple[type[Exception], ...]

logger = logging.getLogger("tfinspect")
logger.addHandler(logging.NullHandler())

_USERS = "_tfinspect_lets_it_pass"


class Guard:
    """In its `with` block, an exception of tfinspect's own is logged and swallowed.

    Interrupts pass, and so does whatever came out of a `users_errors` block.
    """

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is told of the first fault, and must not raise."""
        self._on_failure = on_failure
        self.failed = False

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception) or hasattr(error, _USERS):
            return False
        self._log(error)
        if not self.failed:
            self.failed = True
            self._on_failure(f"{type(error).__name__}: {error}")
        return True

    def _log(self, error: Exception) -> None:
        swallow(error)


@contextlib.contextmanager
def users_errors(kind: Errors = Exception) -> Iterator[None]:
    """Mark a block as the user's own code: an error of that kind in it passes every guard."""
    try:
        yield
    except kind as error:
        let_pass(error)
        raise


def let_pass(error: Exception) -> None:
    """Mark an error as meant for the user, so that no guard swallows it."""
    vars(error)[_USERS] = True


def optional(attempt: Callable[[], Result], otherwise: Result) -> Result:
    """The attempt's result, or `otherwise` if it fails. For work that only adds detail."""
    try:
        return attempt()
    except Exception as error:
        swallow(error)
        return otherwise


def swallow(error: Exception) -> None:
    logger.warning("tfinspect met a fault of its own.", exc_info=error)


def warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:  # Warnings are errors here, but this one must not end the training.
        print(message, file=sys.stderr)
