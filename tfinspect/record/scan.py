"""What a scan found out about all the samples of the user's data."""

from collections.abc import Callable
from dataclasses import dataclass

from tfinspect.record.summary import Array

CELLS_MOST = 256
TEXT_MOST = 2000
"""How many cells of a faulty row are kept, and how many characters of each."""


@dataclass(frozen=True, slots=True)
class BadSample:
    """One sample that gives an error."""

    sample: int | None = None
    """Its position in the data's source. `None` if it could not be traced that far."""
    source: str | None = None
    """The name by which its owner knows it."""
    columns: tuple[int | str, ...] = ()
    value: float | None = None
    """The offending value, in the first of those columns."""


@dataclass(frozen=True, slots=True)
class Tally:
    """All that failed in the same way as one recorded step."""

    order: int
    """The `order` of that step."""
    samples: tuple[BadSample, ...] = ()
    batches: int = 0
    whole_batches: int = 0
    """In how many of those batches no single sample was to blame."""


@dataclass(frozen=True, slots=True)
class Scan:
    """A call that ran every batch on the same weights, and changed nothing."""

    rows: int = 0
    tallies: tuple[Tally, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences on how the data was read."""


@dataclass(frozen=True, slots=True)
class ScanProgress:
    """How far a running scan has got."""

    batches: int
    total: int | None
    """How many batches there are, if that is known."""
    bad_samples: int


OnProgress = Callable[[ScanProgress], object]
"""Called after each batch. If it returns `False`, the scan ends there with the result so far."""


@dataclass(frozen=True, eq=False)
class GivenRow:
    """The first faulty row of an error, as the user gave it. Any part may be missing."""

    sample: int | None = None
    source: str | None = None
    cells: tuple[tuple[str, str], ...] = ()
    """Each column's name and value. Both are the user's own text, and never markup."""
    text: str | None = None
    """A string input, or the line of a text file."""
    image: Array | None = None
    """Shaped (height, width, channels), with 1, 3 or 4 channels, in its own dtype and range."""
    at_fault: frozenset[int] = frozenset()
    """The positions in `cells` of the values that the error is put down to."""
