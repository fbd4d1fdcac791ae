"""Read a pipeline once, with the way back from each row to its record."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.graph.own_random import own_random_streams
from tfinspect.private import tf_private
from tfinspect.private.data_private import Stage
from tfinspect.private.tf_private import Tensor
from tfinspect.samples import readers
from tfinspect.samples.lots import Feed, Lot, Name, Reader
from tfinspect.samples.pipeline import facts, rules
from tfinspect.samples.pipeline.tagged import FILLER

_BOUND_IT = "Bound it: tfinspect.scan(model, dataset.take(steps_per_epoch))."


class Pipeline(Reader):
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.stage = Stage(dataset)
        self._generators = _unbounded_generators(self.stage)
        if any(readers.loops_for_ever(stage.generator) for stage in self._generators):
            raise ValueError(f"This pipeline's generator never ends. {_BOUND_IT}")
        with own_random_streams():
            self._tagged = rules.rebuilt(self.stage, rules.Need())
        count = int(self._tagged.dataset.cardinality())
        if count == tf.data.INFINITE_CARDINALITY:
            raise ValueError(f"This pipeline never ends, even without its repeat(). {_BOUND_IT}")
        self.total, self.notes = (
            None if count < 0 else count,
            tuple(dict.fromkeys(self._tagged.notes)),
        )
        specs = tf.nest.flatten(dataset.element_spec)
        self.sizes_differ = any(
            s.shape[:1] == [None] for s in specs if isinstance(s, tf.TensorSpec)
        )
        on_batches = (chain for chain in self._tagged.chains if not chain.is_batched)
        self._mixes_rows = any(facts.reorders_rows(f) for c in on_batches for f in c.functions)
        self.runs_python = any(map(facts.runs_python, facts.functions(self.stage)))

    def _read(self) -> Iterator[Lot]:
        start = 0
        for number, (tags, data) in enumerate(self._tagged.dataset.prefetch(2)):
            if self._generators and number == readers.GENERATED_MOST:
                raise ValueError(
                    f"This pipeline's generator has given {number:,} batches and seems endless. "
                    + _BOUND_IT
                )
            lot = self._lot(tags, data, (number, start))
            start += lot.size
            yield lot

    def _lot(self, tags: Sequence[Tensor], data: Any, place: tuple[int, int]) -> Lot:
        """`place` is how many batches and rows came before it."""
        tagged, size, name = self._tagged, _size(data), partial(self._name, tags, place)
        fillers = int((tf_private.view(tags[tagged.namers[0][0]]) == FILLER).sum())
        lot = Lot(data, size, partial(name, size), feeds=partial(self._feeds, tags))
        lot = lot._replace(is_complete=tagged.is_complete, fillers=fillers)
        unnamed = lot._replace(name=lambda row: Name(None)) if self._mixes_rows else lot
        if not tagged.ends_in_chain or tagged.chains[-1].is_batched:
            return unnamed
        chain = tagged.chains[-1]

        def before_maps() -> Lot:
            raw = chain.element(tags, 0)
            rows = _size(raw)
            return lot._replace(data=raw, size=rows, name=partial(name, rows), maps=chain)

        return unnamed._replace(before_maps=before_maps)

    def _feeds(self, tags: Sequence[Tensor], row: int) -> list[Feed]:
        size = len(tags[0]) if tags[0].shape.rank else 0
        chains = (chain for chain in self._tagged.chains if row < size or not chain.is_batched)
        return [Feed(chain, chain.element(tags, row)) for chain in chains]

    def _name(self, tags: Sequence[Tensor], place: tuple[int, int], size: int, row: int) -> Name:
        found = []
        for slot, namer in self._tagged.namers:
            positions = tf_private.view(tags[slot])
            if positions.ndim and (len(positions) != size or positions[row] == FILLER):
                return Name(None)  # A map has changed the number of rows.
            name = namer(int(positions[row] if positions.ndim else positions))
            if not positions.ndim:  # The source gives whole batches.
                sample = place[1] + row if name.sample == place[0] else None
                name = Name(sample, f"{name.source or f'element {name.sample}'}, row {row}")
            found.append(name)
        own = (name.source for name in found if name.sample is not None or name is found[0])
        return Name(found[0].sample, next(filter(None, own), None))


def _size(data: Any) -> int:
    return batch.row_count({"all": data})


def _unbounded_generators(stage: Stage) -> list[Stage]:
    if stage.kind == "generator":
        return [stage]
    found = [_unbounded_generators(earlier) for earlier in stage.inputs]
    is_bounded = stage.kind in ("take", "take_while") or (stage.kind == "zip" and not all(found))
    return [] if is_bounded else [generator for own in found for generator in own]
