"""What experiments found out about a call that gave no NaN, as plain data."""

from dataclasses import dataclass

from tfinspect.record.node import Phase, Site
from tfinspect.record.trail import Cause, Check


@dataclass(frozen=True, slots=True)
class Concern:
    """A warning that took the live model or its data to find.

    It is worked out while those are at hand and is saved with its call, so that a loaded run can
    give it without TensorFlow. The fields mean what those of a `Finding` do.
    """

    kind: str
    headline: str
    message: str
    why: str
    fix: str
    step: int | None = None
    """The step that it is about. `None` if it is about the whole call."""
    epoch: int | None = None
    cause: Cause | None = None
    phase: Phase | None = None
    layer_path: str | None = None
    site: Site | None = None
    rows: tuple[int, ...] | None = None
    samples: tuple[int, ...] | None = None
    sources: tuple[str, ...] | None = None
    columns: tuple[int | str, ...] | None = None
    checks: tuple[Check, ...] = ()
    count: int = 1
