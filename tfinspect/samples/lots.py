"""A lot is one batch of the user's data, with the way back from its rows to their samples."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.graph.own_random import own_random_streams
from tfinspect.record import Evidence
from tfinspect.record.scan import TEXT_MOST
from tfinspect.samples.maps import MapFunctions
from tfinspect.samples.tables import Data, cells_of


class Name(NamedTuple):
    """How a sample is known to the user. Any part may be missing."""

    sample: int | None
    """Its position in the arrays, or in the source of the pipeline."""
    source: str | None = None
    """A label, a path or a line of a file. Where none is known, its place in the stream."""
    doubt: str | None = None
    """A sentence on why the row could not be followed back to one record."""


class MapInput(NamedTuple):
    """Some maps of a pipeline and what went into them, from which they can be replayed."""

    maps: MapFunctions
    element: Any
    row: int | None = None
    """Where the maps take whole batches, the row of `element` that is asked about."""


class Lot(NamedTuple):
    """One batch as the step takes it, and what is known of where each of its rows came from."""

    data: Any
    size: int
    name: Callable[[int], Name]
    """Gives the name of the sample in a row."""
    given: Callable[[], Data | None] = lambda: None
    """Gives the same rows as the user holds them, which may tell more, as a frame's header does."""
    feeds: Callable[[int], list[MapInput]] = lambda row: []
    """Gives the maps that a row has been through, in order."""
    is_complete: bool = True
    """Whether those are all the maps that can have made a NaN."""
    fillers: int = 0
    """How many of the last rows repeat earlier records, only to fill up the batch."""
    before_maps: "Callable[[], Lot] | None" = None
    """Gives the same batch before the maps that ran on it whole, which may have mixed its rows."""
    maps: MapFunctions | None = None
    """What is still to run on `data` before the step takes it."""


def evidence_of(places: Sequence[tuple[Lot, int]]) -> Evidence:
    """The names of some rows, each given with its lot, and what the first of them held."""
    names = [lot.name(row) for lot, row in places]
    samples = tuple(name.sample for name in names if name.sample is not None)
    sources = tuple(name.source for name in names if name.source is not None)
    return Evidence(
        samples if len(samples) == len(names) else None,
        sources=sources if len(sources) == len(names) else None,
        given=_given(*places[0]),
    )


def _given(lot: Lot, row: int) -> tuple[tuple[str, str], ...]:
    """A frame's cells, or the text that went into the pipeline's first map."""
    if (data := lot.given()) is not None:
        return cells_of(tf.nest.flatten(data.parts), row)
    for _, element, own_row in lot.feeds(row)[:1]:
        for tensor in tf.nest.flatten(element):
            if tensor.dtype == tf.string and tensor.shape.rank == (0 if own_row is None else 1):
                with contextlib.suppress(UnicodeDecodeError, tf.errors.InvalidArgumentError):
                    text = (tensor if own_row is None else tensor[own_row]).numpy().decode()
                    is_text = "".join(text.split()).isprintable() and text != lot.name(row).source
                    return (("", text[:TEXT_MOST]),) if is_text else ()
    return ()


class Reader:
    """Goes once over the user's data, in order, without changing it."""

    total: int | None = None
    """How many batches there are, if that is known."""
    sizes_differ = False
    """Whether it is likely that not all batches have the same number of rows."""
    runs_python = False
    """Whether reading runs code of the user's, which may draw random numbers."""
    notes: Sequence[str] = ()
    """Sentences on where the reading differs from training's."""
    unread: Sequence[str] = ()
    """Sentences on data that training can meet, but that this reader may not give."""

    def __init__(self) -> None:
        self.doubts: list[str] = []
        """The reasons for which rows, of those asked about so far, got no record's name."""

    def lots(self) -> Generator[Lot, None, None]:
        """The batches. Close the generator when done: it may divert `random` and `np.random`."""
        with own_random_streams(in_ops=True) if self.runs_python else contextlib.nullcontext():
            yield from self._read()

    def _read(self) -> Iterator[Lot]:
        raise NotImplementedError

    def _noted(self, name: Name) -> Name:
        if name.doubt is not None and name.doubt not in self.doubts:
            self.doubts.append(name.doubt)
        return name
