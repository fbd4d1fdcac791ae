"""`validation_gap`: validation's loss is far above training's, and not from overfitting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import tensorflow as tf

from tfinspect.execute import batch
from tfinspect.execute.variables import State
from tfinspect.experiment.changes import Cells
from tfinspect.learning.lab import Lab, arrays_of, numbers, own_loss, rows_from
from tfinspect.monitor.window import Ran
from tfinspect.record import Array, Check, Concern

FAR_ABOVE = 2.0
"""How many times training's loss that of validation must be."""
CLOSED = 0.6
"""The fraction of the gap that an experiment must close."""
OTHER_SCALE = 3.0
"""The ratio of two spreads, or the distance of two means in spreads, that is another scale."""
OTHER_TARGET_SCALE = 10.0
"""The same for targets, which sorted data takes some way apart on one scale."""
OTHER_MIX = 0.35
"""The fraction of the targets that must be of other classes, beyond what chance gives."""
LITTLE_OVERLAP = 0.25

_BATCHES_MOST = 8
_LAYERS_MOST = 16
_CLASSES_MOST = 1000

Columns = dict[str, Array]
"""The rows of several batches, by the name of each tensor."""


def is_far_above(validation: float, training: float) -> bool:
    """The cheap sign."""
    return math.isfinite(validation) and validation > FAR_ABOVE * training > 0


def validation_gap(
    fit: Lab, held: Lab, losses: tuple[float, float], is_split: bool
) -> Concern | None:
    """`losses` are the last of validation and of training. `is_split` is for `validation_split`."""
    if not all(ran.job.executable.can_rerun for ran in (*fit.batches, *held.batches)):
        return None
    seen = Concern(
        "validation_gap",
        "Validation far worse than training",
        f"At the end, validation's loss is {losses[0]:.3g} and training's is {losses[1]:.3g}.",
        why="",
        fix="",
    )
    gap = _Gap(fit, held, seen, losses[1])
    found = gap.other_scale("x", OTHER_SCALE) or gap.statistics()
    # The two parts of one array are on one scale, however far apart their targets are.
    found = found or (None if is_split else gap.other_scale("y", OTHER_TARGET_SCALE))
    return found or gap.other_mix(is_split)


class _Gap:
    """The experiments on one fit's validation. All run validation's own step, on its weights."""

    def __init__(self, fit: Lab, held: Lab, seen: Concern, training_loss: float) -> None:
        self._fit, self._held, self._seen, self._training_loss = fit, held, seen, training_loss
        self._state = held.latest_state()
        self._batches = _spread(held.batches)
        self._trained_on, self._held_out = _columns(fit.batches), _columns(self._batches)

    @cached_property
    def _loss(self) -> float:
        return self._held.mean_loss(self._state, self._batches)

    def _is_closed(self, loss: float) -> bool:
        gap = self._loss - self._training_loss
        return is_far_above(self._loss, self._training_loss) and self._loss - loss > CLOSED * gap

    def _loss_on(self, columns: Columns, order: Array) -> float:
        """Validation's loss with these rows of `columns` in the place of its own."""
        losses, start = [], 0
        for ran in self._batches:
            bench = self._held.bench(ran, self._state)
            rows = order[np.arange(start, start := start + bench.row_count) % len(order)]
            own = arrays_of(bench.leaves)
            given = {at: columns.get(bench.leaves[at].name) for at in own}
            new = {
                at: None if a is None else rows_from(a[rows], own[at]) for at, a in given.items()
            }
            arrays = {at: array for at, array in new.items() if array is not None}
            needed = (at for at, leaf in enumerate(bench.leaves) if leaf.path[0] in ("x", "y"))
            if not arrays.keys() >= set(needed):
                return math.nan
            losses.append(own_loss(bench, Cells(arrays)))
        return float(np.mean(losses))

    def _shared(self, part: str) -> Iterator[tuple[str, Array, Array]]:
        """Each tensor of `x` or `y`, with training's rows and validation's."""
        for name, theirs in self._held_out.items():
            ours = self._trained_on.get(name)
            if name.startswith(part) and ours is not None and ours.shape[1:] == theirs.shape[1:]:
                yield name, ours, theirs

    def _found(self, change: str, **fields: object) -> Concern:
        checks = (Check("cause", change, cured=True, sound=True),)
        return replace(self._seen, checks=checks, **fields)  # type: ignore[arg-type]

    def other_scale(self, part: str, ratio: float) -> Concern | None:
        what = "inputs" if part == "x" else "targets"
        for name, ours, theirs in self._shared(part):
            if ours.dtype.kind != "f" or len(theirs) < 8:
                continue
            width = ours.shape[-1] if ours.ndim > 1 else 1
            a, b = (array.reshape(-1, width).astype(np.float64) for array in (ours, theirs))
            for axis in (None, 0):  # As a whole, and then column by column.
                mean, std, own_mean, own_std = a.mean(axis), a.std(axis), b.mean(axis), b.std(axis)
                wide, narrow = np.maximum(std, own_std), np.minimum(std, own_std)
                is_off = (wide > ratio * narrow) | (abs(mean - own_mean) > ratio * std)
                # A column that is mostly one value owes its spread to a few samples.
                quartiles = (np.percentile(each, [25, 75], axis=axis) for each in (a, b))
                varies = np.all([high > low for low, high in quartiles], axis=0) | (axis is None)
                if not (is_off := is_off & varies & (narrow > 0)).any():
                    continue
                scaled = (b - own_mean) / np.where(is_off, own_std, 1) * std + mean
                mended = np.where(is_off, scaled, b).reshape(theirs.shape)
                loss = self._loss_on(self._held_out | {name: mended}, np.arange(len(theirs)))
                if not self._is_closed(loss):
                    continue
                columns = None if axis is None else tuple(np.flatnonzero(is_off).tolist())
                if columns:
                    a, b, name = (
                        a[:, columns[0]],
                        b[:, columns[0]],
                        f"column {columns[0]} of {name}",
                    )
                return self._found(
                    "on training's scale",
                    cause="data",
                    phase="input",
                    columns=columns,
                    why=f"{name} runs from {b.min():.3g} to {b.max():.3g} in validation, but from "
                    f"{a.min():.3g} to {a.max():.3g} in training. On training's scale, "
                    f"validation's loss is {loss:.3g}.",
                    fix=f"scale the validation {what} as the training {what} are scaled.",
                )
        return None

    def other_mix(self, is_split: bool) -> Concern | None:
        random = np.random.default_rng(0)
        for name, ours, theirs in self._shared("y"):
            if (classes := _classes(ours, theirs)) is None:
                continue
            labels, trained, held = classes
            wanted, actual = (
                np.bincount(c, minlength=len(labels)) / len(c) for c in (trained, held)
            )
            # Training's batches from several epochs hold the same samples again.
            rows = min(_distinct_rows(self._trained_on), _distinct_rows(self._held_out))
            if abs(wanted - actual).sum() / 2 < OTHER_MIX + 0.5 * math.sqrt(len(labels) / rows):
                continue
            change, loss = "drawn to have training's mix", math.nan
            if (weights := wanted[held] / actual[held]).any():
                order = random.choice(len(held), 1024, p=weights / weights.sum())
                loss = self._loss_on(self._held_out, order)
            # Where the two sets hardly overlap, validation has no samples like training's.
            if not self._is_closed(loss) and np.minimum(wanted, actual).sum() < LITTLE_OVERLAP:
                change = "taken from the training data"
                loss = self._loss_on(self._trained_on, random.permutation(len(trained)))
            if self._is_closed(loss):
                most = int(np.argmax(actual - wanted))
                fix = "look at how the data was split: both parts need the same mix of targets."
                if is_split:
                    fix = (
                        "look at the order of the rows: validation_split takes the last ones, so "
                        "they must be shuffled before fit."
                    )
                return self._found(
                    f"with samples {change}",
                    cause="data",
                    phase="input",
                    why=f"{name} is {labels[most]} in {actual[most]:.0%} of the validation samples "
                    f"looked at, but in {wanted[most]:.0%} of training's. With samples {change}, "
                    f"validation's loss is {loss:.3g}.",
                    fix=fix,
                )
        return None

    def statistics(self) -> Concern | None:
        fit, state = self._fit, self._state
        uses = {path: variable.use for path, variable in fit.variables.items() if path in state}
        paths = [p for p, use in uses.items() if use.is_buffer and use.written]
        paths = [path for path in paths if state[path].dtype.is_floating and state[path].shape.rank]
        if not paths:
            return None
        # Overfitting leaves the training samples' loss low in inference too.
        rows = len(next(iter(self._trained_on.values()), ()))
        own = self._loss_on(self._trained_on, np.arange(rows)) if rows else math.nan
        if not is_far_above(own, self._training_loss):
            return None
        fitted = self._batch_statistics(paths)
        loss = self._held.mean_loss(state | fitted, self._batches)
        if not self._is_closed(loss):
            return None
        layers: dict[str, set[str]] = {}
        for dump in fit.step.dumps:
            if dump.layer_path and dump.node.variable in fitted:
                layers.setdefault(dump.layer_path, set()).add(dump.node.variable)
        culprit = next(iter(layers), None)
        for layer, left_out in list(layers.items())[:_LAYERS_MOST]:
            others = {path: value for path, value in fitted.items() if path not in left_out}
            if self._held.mean_loss(state | others, self._batches) > 1.5 * loss:
                culprit = layer
                break
        return self._found(
            "with the statistics of training's batches",
            cause="statistics",
            phase="forward",
            layer_path=culprit,
            why="training uses each batch's own statistics, and validation uses moving averages "
            "that do not fit the data, first in this layer. With the batches' statistics in "
            f"their place, validation's loss is {loss:.3g}.",
            fix="look at the momentum of the normalization layers: at 0.99 the averages take "
            f"about 500 steps to catch up, and this fit had {fit.call.step_count:,}.",
        )

    def _batch_statistics(self, paths: Sequence[str]) -> State:
        """What the moving averages are heading for.

        A step makes an average `m` into `k * m + (1 - k) * b`. Steps from 0 and from 1 give `b`.
        """
        fit, start = self._fit, self._fit.latest_state() | self._state

        def after(ran: Ran, value: float) -> dict[str, Array]:
            filled = {path: tf.ones_like(start[path]) * value for path in paths}
            state = fit.trained(start | filled, [ran], 1) or filled
            return {path: numbers(state[path]).astype(np.float64) for path in paths}

        batches = _spread(fit.batches)
        from_zero, from_one = [after(ran, 0.0) for ran in batches], after(batches[0], 1.0)
        fitted = {}
        for path in paths:
            weight = 1 - float(np.median(from_one[path] - from_zero[0][path]))
            if 1e-5 < weight <= 1:
                mean = np.mean([each[path] for each in from_zero], axis=0)
                fitted[path] = tf.constant(mean / weight, start[path].dtype)
        return fitted


def _spread(batches: Sequence[Ran]) -> Sequence[Ran]:
    """A few of the batches, from different places in an epoch."""
    different = list({ran.position.first_row: ran for ran in batches}.values())
    return different[:: math.ceil(len(different) / _BATCHES_MOST)]


def _columns(batches: Sequence[Ran]) -> Columns:
    """The batches' rows in one array for each tensor. Batches of another shape are left out."""
    named = []
    for ran in batches:
        leaves = batch.leaves(ran.job.batch().parts)
        named.append({leaves[at].name: array for at, array in arrays_of(leaves).items()})
    shapes = [{name: array.shape[1:] for name, array in each.items()} for each in named]
    alike = [each for each, own in zip(named, shapes, strict=True) if own == shapes[0]]
    return {name: np.concatenate([each[name] for each in alike]) for name in alike[0]}


def _distinct_rows(columns: Columns) -> int:
    rows = next(iter(columns.values()))
    return len({row.tobytes() for row in rows})


def _classes(ours: Array, theirs: Array) -> tuple[list[str], Array, Array] | None:
    """Sort two sets of targets into classes or, for amounts, into five ranges.

    Gives each class in words, and then each set's class numbers. `None` for other targets.
    """
    both = np.concatenate([ours, theirs]).astype(np.float64).reshape(len(ours) + len(theirs), -1)
    if both.shape[1] > 1:
        if ours.ndim > 2 or not np.allclose(both.sum(axis=1), 1, atol=0.01):
            return None
        both = both.argmax(axis=1)
    values, classes = np.unique(both.ravel(), return_inverse=True)
    labels = [f"class {value:g}" for value in values]
    if len(values) > min(_CLASSES_MOST, len(both) // 8) or (values % 1).any():
        edges = np.quantile(both, np.linspace(0, 1, 6))
        classes = np.searchsorted(edges[1:-1], both.ravel())
        labels = [f"from {edges[at]:.3g} to {edges[at + 1]:.3g}" for at in range(5)]
    return labels, classes[: len(ours)], classes[len(ours) :]
