"""Read a pipeline once, with the way back from each row to its record."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.graph.own_random import own_random_streams
from tfinspect.private import tf_private
from tfinspect.private.data_private import Stage
from tfinspect.samples import maps, readback, readers
from tfinspect.samples.grid import Grid
from tfinspect.samples.lots import Lot, MapInput, Name, Reader
from tfinspect.samples.pipeline import facts, names, rules
from tfinspect.samples.pipeline.tagged import LOST, MIXED, Chain, Tags

_BOUND_IT = "Bound it: tfinspect.scan(model, dataset.take(steps_per_epoch))."


class _Batch(NamedTuple):
    """The tags of one batch of the rebuilt pipeline, and its place in the stream."""

    tags: Tags
    number: int
    first_row: int


class Pipeline(Reader):
    """Reads a `tf.data.Dataset` by way of a rebuilt one, whose elements carry their positions."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        super().__init__()
        stage = Stage(dataset)
        self._generators = _unbounded_generators(stage)
        if any(readers.loops_for_ever(source.generator) for source in self._generators):
            raise ValueError(f"This pipeline's generator never ends. {_BOUND_IT}")
        with own_random_streams():
            self._tagged = tagged = rules.rebuild(stage)
        count = int(tagged.dataset.cardinality())
        if count == tf.data.INFINITE_CARDINALITY:
            raise ValueError(f"This pipeline never ends, even without its repeat(). {_BOUND_IT}")
        self.total = None if count < 0 else count
        self.notes = tuple(dict.fromkeys(tagged.notes))
        self.unread = tuple(dict.fromkeys(tagged.unread))
        specs = (s for s in tf.nest.flatten(dataset.element_spec) if isinstance(s, tf.TensorSpec))
        self.sizes_differ = any(spec.shape[:1] == [None] for spec in specs)
        self.runs_python = any(map(maps.runs_python, facts.functions(stage)))
        on_batches = [chain for chain in tagged.chains if not chain.per_row]
        self._last = on_batches.pop() if on_batches and tagged.ends_in_chain else None
        """The maps that ran on each finished batch, if there are any."""
        # What earlier maps on batches gave is not at hand, so their rows cannot be read back.
        self._doubt = MIXED if any(c.maps.can_mix_rows for c in on_batches) else tagged.doubt

    def _read(self) -> Iterator[Lot]:
        first_row = 0
        for number, (tags, data) in enumerate(self._tagged.dataset.prefetch(2)):
            if self._generators and number == readers.GENERATED_MOST:
                raise ValueError(
                    f"This pipeline's generator has given {number:,} batches and seems endless. "
                    + _BOUND_IT
                )
            lot = self._lot(_Batch(tags, number, first_row), data)
            first_row += lot.size
            yield lot

    def _lot(self, given: _Batch, data: Any) -> Lot:
        tagged, last = self._tagged, self._last
        lot = Lot(
            data,
            _size(data),
            cache(partial(self._name, given, data, last)),
            feeds=partial(self._feeds, given.tags),
            is_complete=tagged.is_complete,
            fillers=int(tf_private.view(given.tags[tagged.filler]).sum()) if tagged.filler else 0,
        )
        if last is None:
            return lot

        def before_maps() -> Lot:
            raw = last.given.unpack(given.tags)
            name = cache(partial(self._name, given, raw, None))
            return lot._replace(data=raw, size=_size(raw), name=name, maps=last.maps)

        return lot._replace(before_maps=before_maps)

    def _feeds(self, tags: Tags, row: int) -> list[MapInput]:
        feeds = []
        for chain in self._tagged.chains:
            if not chain.per_row:
                feeds.append(MapInput(chain.maps, chain.given.unpack(tags), row))
            elif row >= len(tags[chain.keys[0]]):  # A later map has added rows.
                continue
            elif chain.result is None:
                feeds.append(MapInput(chain.maps, chain.given.unpack(tags, row)))
            else:
                feeds.append(MapInput(chain.maps, _alone(chain, tags, row), 0))
        return feeds

    def _name(self, given: _Batch, data: Any, last: Chain | None, row: int) -> Name:
        """The record in a row of `data` if it reads back, and otherwise the row's place.

        `last` is the chain that made `data` out of a whole batch, if one did.
        """
        tags = {key: tf_private.view(given.tags[key]) for key in self._tagged.positions}
        doubt = self._doubt
        if any(tag.ndim and (len(tag) != _size(data) or tag[row] == LOST) for tag in tags.values()):
            doubt = "A map changes the number of rows in a batch, so their records are not known."
        elif doubt is None and not self._reads_back(given.tags, data, last, row):
            doubt = MIXED
        if doubt is not None:
            place = f"batch {given.number}, row {row} of the pipeline without its shuffles"
            return self._noted(Name(None, place, doubt))
        name = self._tagged.namer({k: int(t[row] if t.ndim else t) for k, t in tags.items()})
        if not self._tagged.is_batched:  # The source gives whole batches.
            sample = given.first_row + row if name.sample == given.number else None
            name = Name(sample, f"{names.described(name)}, row {row}", name.doubt)
        return self._noted(name)

    def _reads_back(self, tags: Tags, data: Any, last: Chain | None, row: int) -> bool:
        """Whether the row's own record gives it again, through every map that took a batch."""
        for chain in self._tagged.chains:
            if chain.result is not None:
                result = tf.nest.map_structure(lambda t: t[None], chain.result.unpack(tags, row))
                if not readback.maps_give(chain.maps, _alone(chain, tags, row), _row(result, 0)):
                    return False
        if last is None:
            return True
        raw, size = last.given.unpack(tags), _size(data)
        if _size(raw) != size:  # Each batch is made out of one record, such as a file.
            return not self._tagged.is_batched
        alone = Grid.of(raw, size).tiled([row], size).data
        return readback.maps_give(last.maps, alone, _row(data, row))


def _alone(chain: Chain, tags: Tags, row: int) -> Any:
    """For maps on batches that were split since, a batch of nothing but one row's record."""
    specs = chain.functions[0].takes
    return tf.nest.map_structure(
        lambda tensor, spec: tf.stack([tensor] * (spec.shape[0] or 2)),
        chain.given.unpack(tags, row),
        specs,
    )


def _row(data: Any, row: int) -> readback.Row:
    return readback.WantedRows(readback.as_parts(data)).row(row)


def _size(data: Any) -> int:
    return batch.row_count(readback.as_parts(data))


def _unbounded_generators(stage: Stage) -> list[Stage]:
    """The generators that the stage reads until they end, if they ever do."""
    if stage.kind == "generator":
        return [stage]
    found = [_unbounded_generators(earlier) for earlier in stage.inputs]
    is_bounded = stage.kind in ("take", "take_while") or (stage.kind == "zip" and not all(found))
    return [] if is_bounded else [generator for own in found for generator in own]
