"""The values and the ops behind the dumps of one replayed step."""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.experiment.altered import run_wider
from tfinspect.experiment.bench import Bench
from tfinspect.experiment.changes import WIDEST, Change
from tfinspect.graph.body import Body, Op
from tfinspect.private import tf_private
from tfinspect.record import Array, Dump, as_real, is_numeric
from tfinspect.replay.recorder import Draft, Recorder

_REPLAYS_MOST = 4
_BYTES_LEAST = 32 << 20
"""What a replay may hold for the trail, however small `memory` is. It is given back at once."""


class LostError(Exception):
    """The trail cannot be followed past here."""


class Spot(NamedTuple):
    """One element of one dump."""

    dump: Dump
    element: tuple[int, ...]
    value: float


class Picker(Recorder):
    """A recorder that keeps only some wanted values, and ends the replay after the last one."""

    def __init__(self, serials: Collection[int]) -> None:
        super().__init__(budget=0)
        self._serials, self._last = serials, max(serials)

    def add(self, draft: Draft, array: Array | None) -> None:
        if array is not None and self.serial in self._serials:
            self.values[self.serial] = array
        self.done = self.serial >= self._last
        super().add(draft, None)

    def skip_iteration(self, serials: range, births: range, loop: str) -> None:
        picked = {serial: self.values[serial] for serial in serials if serial in self.values}
        super().skip_iteration(serials, births, loop)
        self.values.update(picked)


class Values:
    """Gives the arrays and the ops behind the dumps of one replayed step.

    A value that the first replay did not keep comes from the snapshot, or from another replay.
    """

    def __init__(
        self,
        bench: Bench,
        kept: Callable[[Dump], Array | None],
        replay: Callable[[Collection[int]], Mapping[int, Array]],
        budget: int,
    ) -> None:
        """`replay` gives the values of the dumps with some indexes."""
        self._bench, self._trace, self._dumps = bench, bench.trace, bench.trace.dumps
        self._program, self._snapshot = bench.executable.program, bench.snapshot
        self._kept, self._replay, self._budget = kept, replay, max(budget, _BYTES_LEAST)
        self._replayed: Mapping[int, Array] = {}
        self._replays = 0

    def inputs(self, dump: Dump) -> list[Dump]:
        return [self._dumps[index] for index in dump.input_indexes]

    def readers(self, dump: Dump) -> list[Dump]:
        return [self._dumps[index] for index in self._trace.consumers_of(dump.index)]

    def ancestors(self, dump: Dump) -> Iterator[Dump]:
        """The dump and all that it was computed from, the latest first."""
        pending, seen = [-dump.index], {dump.index}
        while pending:
            latest = self._dumps[-heapq.heappop(pending)]
            yield latest
            for index in set(latest.input_indexes) - seen:
                seen.add(index)
                heapq.heappush(pending, -index)

    def is_fixed(self, dump: Dump) -> bool:
        """Whether it depends on neither the batch's values, a variable nor a draw."""
        while dump.op_type == "Identity" and dump.input_indexes:
            dump = self._dumps[dump.input_indexes[0]]
        return dump.node.bookkeeping

    def spot(self, dump: Dump, element: tuple[int, ...]) -> Spot:
        picked = np.asarray(self.array(dump)[element])
        if not is_numeric(picked):
            raise LostError
        return Spot(dump, element, float(as_real(picked)))

    def true_result(self, spot: Spot) -> float | None:
        """The element as its op gives it in 64 bits, for the operands that the op really had."""
        op = self.op(spot.dump)
        if op is None or tf_private.op_def(op.type).is_stateful:
            return None
        operands = [tf.constant(self.array(read)) for read in self.inputs(spot.dump)]
        if len(operands) != len(op.inputs):
            return None
        try:
            result = tf_private.view(run_wider(op, operands, WIDEST)[spot.dump.output_slot])
        except tf.errors.OpError:
            return None
        return _element(result, spot)

    def after(self, spot: Spot, change: Change) -> float | None:
        """The element when the step up to it runs with a change. `None` if that is not known."""
        if self._bench.is_long:
            return None
        return _element(self._bench.run(change).value_of(spot.dump), spot)

    def array(self, dump: Dump) -> Array:
        """A dump's value. Raises `LostError` if it is neither kept nor can be computed again."""
        if (array := self.at_hand(dump)) is not None:
            return array
        if self._replays < _REPLAYS_MOST:
            self._replays += 1
            self._replayed = {}
            self._replayed = self._replay(self._wanted_with(dump))
        if (array := self._replayed.get(dump.index)) is None or array.shape != dump.shape:
            raise LostError
        return array

    def at_hand(self, dump: Dump) -> Array | None:
        """The value, if it takes no replay."""
        if (array := self._kept(dump)) is not None:
            return array
        if dump.index in self._replayed:
            return self._replayed[dump.index]
        if dump.input_indexes:
            return None
        if dump.node.variable in self._snapshot.variables:
            return tf_private.view(self._snapshot.variables[dump.node.variable])
        feeds = self._snapshot.feeds.items()
        fed = (self._snapshot.inputs[at] for at, feed in feeds if feed.name == dump.node_name)
        return next(map(tf_private.view, fed), None)

    def _wanted_with(self, dump: Dump) -> set[int]:
        """The dumps to keep in a replay for this one: also those just before it, needed next."""
        wanted, room = {dump.index}, self._budget
        for earlier in self.ancestors(next(iter(self.readers(dump)), dump)):
            room -= earlier.summary.size * tf.as_dtype(earlier.dtype).size
            if room < 0 and earlier.index < dump.index:
                break
            wanted.add(earlier.index)
        return wanted

    def op(self, dump: Dump) -> Op | None:
        named = self._ops.get(dump.node_name.rstrip("_"), ())
        return next((op for op in named if op.type == dump.op_type), None)

    @cached_property
    def _ops(self) -> dict[str, list[Op]]:
        """The step's ops by their names in the record, less the underscores that part namesakes."""
        found: dict[str, list[Op]] = {}

        def add(body: Body, prefix: str) -> None:
            for op in body.ops:
                found.setdefault((prefix + op.name).rstrip("_"), []).append(op)
                for name in op.functions:
                    inner = f"{prefix}{op.name}/" if op.facts.control == "call" else prefix
                    add(self._program.bodies[name], inner)

        add(self._program.top, "")
        return found


def _element(array: Array | None, spot: Spot) -> float | None:
    if array is None or array.shape != spot.dump.shape:
        return None
    return float(as_real(np.asarray(array[spot.element])))
