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
from tfinspect.samples.pipeline.tagged import FILLER, Chain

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
        if count == tf.data.INFINITE_CARDINALITY or count > facts.ENDLESS:
            raise ValueError(f"This pipeline never ends, even without its repeat(). {_BOUND_IT}")
        self.total, self.notes = (
            None if count < 0 else count,
            tuple(dict.fromkeys(self._tagged.notes)),
        )
        specs = tf.nest.flatten(dataset.element_spec)
        self.sizes_differ = any(
            s.shape[:1] == [None] for s in specs if isinstance(s, tf.TensorSpec)
        )
        self.runs_python = any(map(facts.runs_python, facts.functions(self.stage)))

    def _read(self) -> Iterator[Lot]:
        for number, (tags, data) in enumerate(self._tagged.dataset.prefetch(2)):
            if self._generators and number == readers.GENERATED_MOST:
                raise ValueError(
                    f"This pipeline's generator has given {number:,} batches and seems endless. "
                    + _BOUND_IT
                )
            yield self._lot(tags, data)

    def _lot(self, tags: Sequence[Tensor], data: Any) -> Lot:
        tagged = self._tagged
        first, size = tf_private.view(tags[tagged.namers[0][0]]), _size(data)
        fillers = int((first == FILLER).sum())
        name = partial(self._name, tags, size)
        lot = Lot(data, size, name, feeds=partial(self._feeds, tags), fillers=fillers)
        lot = lot._replace(is_complete=tagged.is_complete)
        if tagged.ends_in_chain and not tagged.chains[-1].is_batched:
            return lot._replace(
                before_maps=partial(self._before_maps, lot, tags, tagged.chains[-1])
            )
        return lot

    def _before_maps(self, lot: Lot, tags: Sequence[Tensor], chain: Chain) -> Lot:
        data = chain.element(tags, 0)
        size = _size(data)
        name = partial(self._name, tags, size)
        return lot._replace(data=data, size=size, name=name, maps=chain, before_maps=None)

    def _feeds(self, tags: Sequence[Tensor], row: int) -> list[Feed]:
        size = len(tags[0]) if tags[0].shape.rank else 0
        chains = (chain for chain in self._tagged.chains if row < size or not chain.is_batched)
        return [Feed(chain, chain.element(tags, row)) for chain in chains]

    def _name(self, tags: Sequence[Tensor], size: int, row: int) -> Name:
        found = []
        for slot, namer in self._tagged.namers:
            positions = tf_private.view(tags[slot])
            if positions.ndim and (len(positions) != size or positions[row] == FILLER):
                return Name(None)  # A map has changed the number of rows.
            name = namer(int(positions[row] if positions.ndim else positions))
            if not positions.ndim:  # The source gives whole batches.
                name = Name(name.sample, f"{name.source or f'element {name.sample}'}, row {row}")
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
