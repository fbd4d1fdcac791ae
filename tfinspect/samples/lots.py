"""A lot is one batch of the user's data, with the way back from its rows to their samples."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from tfinspect.graph.own_random import own_random_streams
from tfinspect.record import Evidence
from tfinspect.record.scan import TEXT_MOST
from tfinspect.samples.tables import Data, cells_of

if TYPE_CHECKING:
    from tfinspect.samples.pipeline.tagged import Chain


class Name(NamedTuple):
    """How a sample is known. Either part may be missing."""

    sample: int | None
    source: str | None = None


class Feed(NamedTuple):
    """Some maps of a pipeline, and what went into them."""

    chain: "Chain"
    element: Any


class Lot(NamedTuple):
    data: Any
    size: int
    name: Callable[[int], Name]
    """Of a row."""
    given: Callable[[], Data | None] = lambda: None
    """The same rows as the user holds them, where that tells more, as a frame's header does."""
    feeds: Callable[[int], list[Feed]] = lambda row: []
    """The maps that a row has been through, in order."""
    is_complete: bool = True
    """Whether those are all the maps that can have made a NaN."""
    fillers: int = 0
    """How many of the last rows only fill up the batch."""
    before_maps: "Callable[[], Lot] | None" = None
    """The same batch before the maps that ran on it whole, which may have mixed its rows."""
    maps: "Chain | None" = None
    """What is still to run on `data` before the step takes it."""

    def is_named(self, row: int) -> bool:
        """Whether the row is known to be that of one record."""
        return self.name(row) != Name(None)


def evidence_of(places: Sequence[tuple[Lot, int]]) -> Evidence:
    """Of some rows, each in its lot."""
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
    for chain, element in lot.feeds(row)[:1]:
        for tensor in tf.nest.flatten(element):
            if tensor.dtype == tf.string and tensor.shape.rank == (0 if chain.is_batched else 1):
                with contextlib.suppress(UnicodeDecodeError):
                    text = (tensor if chain.is_batched else tensor[row]).numpy().decode()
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

    def lots(self) -> Generator[Lot, None, None]:
        """Close it when done: until then, `random` and `np.random` may be diverted."""
        with own_random_streams(in_ops=True) if self.runs_python else contextlib.nullcontext():
            yield from self._read()

    def _read(self) -> Iterator[Lot]:
        raise NotImplementedError
