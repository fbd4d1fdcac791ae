"""What a scan found out about all the samples of the user's data."""

from dataclasses import dataclass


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
