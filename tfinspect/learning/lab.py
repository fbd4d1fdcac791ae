"""The measurements that experiments on learning are made of: a batch's own loss, and training."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.variables import State, Variables
from tfinspect.experiment.altered import Skim
from tfinspect.experiment.bench import Bench, Result
from tfinspect.experiment.changes import Cells, Change, WithoutTotals
from tfinspect.monitor.window import Ran
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Call, Dump, Step, as_real, is_numeric
from tfinspect.record.ops import facts_of
from tfinspect.replay.observer import Frame
from tfinspect.store.kept import Kept

Arrays = Mapping[int, Array]
"""The dense tensors of a batch, by their place among its leaves."""


def own_loss(bench: Bench, *changes: Change) -> float:
    """The loss of the bench's batch alone, with these changes. NaN if the step gives none."""
    executable = bench.executable
    result = bench.run(*changes, WithoutTotals(executable))
    if executable.can_rerun and not result.setup.changes_ops:
        outputs = result.outcome.outputs
    else:
        outputs = _replayed(bench, result, ()).results or ()
    position = executable.outline.loss
    return (
        float(tf_private.view(outputs[position])) if outputs and position is not None else math.nan
    )


def arrays_of(leaves: Sequence[batch.Leaf]) -> dict[int, Array]:
    """The dense, numeric tensors among a batch's leaves that have a row for each sample."""
    arrays = {at: batch.as_arrays(leaf.value) for at, leaf in enumerate(leaves)}
    dense = {at: a for at, a in arrays.items() if isinstance(a, np.ndarray) and a.ndim and a.size}
    rows = next(map(len, dense.values()), 0)
    return {at: array for at, array in dense.items() if len(array) == rows and is_numeric(array)}


def rows_from(given: Array, like: Array) -> Array | None:
    """As many rows of `given` as `like` has, repeated if need be. `None` if they do not fit."""
    return given[np.arange(len(like)) % len(given)] if given.shape[1:] == like.shape[1:] else None


def values_in(bench: Bench, dumps: Collection[Dump], *changes: Change) -> dict[Dump, Tensor]:
    """What these tensors of a replayed step are once the changes are made."""
    return _replayed(bench, bench.run(*changes), dumps).found


class _Collector(Skim):
    """Keeps some tensors of a quick replay, and lets it run to its end."""

    def __init__(self, dumps: Collection[Dump]) -> None:
        super().__init__()
        self._dumps = {(d.node_name, d.output_slot, d.iterations): d for d in dumps}
        self.found: dict[Dump, Tensor] = {}

    def look(self, name: str, slot: int, frame: Frame | None, tensor: Tensor) -> None:
        if dump := self._dumps.get((name, slot, frame.iterations if frame else ())):
            self.found[dump] = tensor


def _replayed(bench: Bench, result: Result, dumps: Collection[Dump]) -> _Collector:
    collector = _Collector(dumps)
    bench.replay(result.setup, collector)
    return collector


class Pairing(NamedTuple):
    """How well a model's outputs fit their own rows' targets, and how well other rows'."""

    own: float
    others: float
    error: float
    """The standard error of the difference between those two losses."""
    rows: int

    @property
    def gain(self) -> float:
        """The fraction of the loss that the right targets save."""
        return 1 - self.own / self.others if self.others > 0 else math.nan

    def is_above(self, gain: float) -> bool:
        """Whether the gain is surely more than this."""
        return self.others - self.own - 2 * self.error > gain * abs(self.others)


@dataclass(frozen=True)
class Lab:
    """What a call that has ended offers for experiments."""

    call: Call
    variables: Variables
    batches: Sequence[Ran]
    """Some of its steps, spread over the whole call."""
    first: Kept
    latest: Kept
    """Its earliest and its latest recorded step that did no harm."""

    @property
    def step(self) -> Step:
        return self.latest.step

    def bench(self, ran: Ran, state: State) -> Bench:
        """One of the batches on these values of the variables."""
        snapshot = ran.job.snapshot(self.variables, state, ran.tapped)
        return Bench(ran.job.executable, snapshot, ran.job.batch().parts)

    def latest_state(self) -> State:
        return self.latest.snapshot.variables

    def first_state(self) -> State:
        return self.latest_state() | self.first.snapshot.variables

    def mean_loss(self, state: State, batches: Iterable[Ran]) -> float:
        return float(np.mean([own_loss(self.bench(ran, state)) for ran in batches]))

    def trained(
        self, state: State, batches: Sequence[Ran], steps: int, changes: Sequence[Change] = ()
    ) -> State | None:
        """The variables after so many steps over the batches. `None` if a step fails.

        Changes inside the step need batches that went through the latest recorded step's trace.
        """
        for number in range(steps):
            bench = self.bench(batches[number % len(batches)], state)
            result = bench.run(*changes)
            if result.setup.changes_ops:
                writes = [d for d in self.step.dumps if facts_of(d.op_type).variable == "write"]
                written = _replayed(bench, result, writes).found
                state = state | {str(dump.node.variable): new for dump, new in written.items()}
                continue
            outcome = result.with_state
            if outcome.symptom is not None and not outcome.symptom.may_be_harmless:
                return None
            state = state | outcome.state
        return state

    def pairing(
        self,
        state: State,
        batches: Sequence[Ran],
        targets: Collection[str],
        enough: float,
        changes: Sequence[Change] = (),
    ) -> Pairing | None:
        """Run each batch with its own targets, and then with other rows'.

        `targets` names those tensors of the batch. It ends early once the gain is surely above
        `enough`. Gives `None` if the targets cannot be exchanged, or are all the same.
        """
        random, losses, rows = np.random.default_rng(0), [], 0
        found, half = None, max(len(batches) // 2, 1)
        # More rounds over few batches still tell how much the other rows' loss varies.
        for number in range(max(half, 4)):
            # In sorted data one batch's targets are all much the same, so two far apart are mixed.
            pair = batches[number % half :: half][:2]
            mixed = _mixed_targets([self.bench(ran, state) for ran in pair], targets, random)
            if not mixed:
                continue
            both = [(own_loss(b, *changes), own_loss(b, Cells(y), *changes)) for b, y in mixed]
            counts = [bench.row_count for bench, _ in mixed]
            losses.append(np.average(both, axis=0, weights=counts))
            rows += sum(counts)
            if len(losses) > 1:
                own, other = np.array(losses).T
                error = float(np.std(other - own, ddof=1)) / math.sqrt(len(losses))
                found = Pairing(float(own.mean()), float(other.mean()), error, rows)
                if found.is_above(enough if len(losses) > 2 else 3 * enough):
                    break
        return found


def _mixed_targets(
    benches: Sequence[Bench], targets: Collection[str], random: np.random.Generator
) -> list[tuple[Bench, Arrays]]:
    """Deal the targets of some batches out anew among their rows. Empty if that changes nothing."""
    own = [
        {at: a for at, a in arrays_of(bench.leaves).items() if bench.leaves[at].name in targets}
        for bench in benches
    ]
    shapes = [{at: array.shape[1:] for at, array in each.items()} for each in own]
    if len(own[0]) < len(targets):
        return []
    if shapes[-1] != shapes[0]:
        benches, own = benches[:1], own[:1]
    pools = {at: np.concatenate([each[at] for each in own]) for at in own[0]}
    counts = [bench.row_count for bench in benches]
    order = random.permutation(sum(counts))
    if all(np.array_equal(pool[order], pool) for pool in pools.values()):
        return []
    dealt = np.split(order, np.cumsum(counts)[:-1])
    return [
        (bench, {at: pool[rows] for at, pool in pools.items()})
        for bench, rows in zip(benches, dealt, strict=True)
    ]


def numbers(tensor: Tensor) -> Array:
    return as_real(tf_private.view(tensor))


def size(array: Array) -> float:
    """The root mean square."""
    return math.sqrt(float(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def rate_paths(ran: Ran, variables: Variables) -> list[str]:
    """The variables that hold the learning rates of a step's optimizers. A schedule has none."""
    paths = (variables.path_of(each.handle) or "" for each in ran.job.variables.values())
    return [p for p in paths if "learning_rate" in p and variables[p].use.role == "optimizer"]


def with_rate(rate: float, paths: Iterable[str], state: State) -> State:
    return state | {path: tf.constant(rate, state[path].dtype) for path in paths}
