"""A lot is one batch of the user's data, with the way back from its rows to their samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfinspect.samples.tables import Data


class Name(NamedTuple):
    """How a sample is known. Either part may be missing."""

    sample: int | None
    source: str | None = None


class Lot(NamedTuple):
    data: Any
    """As the step takes it."""
    size: int
    name: Callable[[int], Name]
    """Of a row."""
    given: Callable[[], Data | None] = lambda: None
    """The same rows as the user holds them, where that tells more, as a frame's header does."""


class Reader:
    """Goes once over the user's data, in order, without changing it."""

    total: int | None = None
    """How many batches there are, if that is known."""
    sizes_differ = False
    """Whether it is likely that not all batches have the same number of rows."""
    notes: Sequence[str] = ()
    """Sentences on where the reading differs from training's."""
    gaps: Sequence[str] = ()
    """Sentences on what was left unread."""

    def __iter__(self) -> Iterator[Lot]:
        raise NotImplementedError
