"""The exception of `on_error="raise"`."""

from typing import Any

from tfinspect.record import Finding
from tfinspect.run import Run


class NumericError(FloatingPointError):
    """A NaN, an infinity or a bad index did harm. The message is the verdict."""

    def __init__(self, verdict: str, finding: Finding | None = None, run: Run | None = None):
        super().__init__(verdict)
        self.finding, self.run = finding, run

    def __reduce__(self) -> tuple[Any, ...]:
        """A run cannot leave its process, so a sweep's worker sends only the verdict."""
        return NumericError, self.args
