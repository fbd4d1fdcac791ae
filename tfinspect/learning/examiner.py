"""Gather what one call's experiments may need while it runs, and start them when a sign fires."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import tensorflow as tf

from tfinspect import guard, progress
from tfinspect.execute import variables
from tfinspect.execute.variables import State, Variables
from tfinspect.learning import gaps, markers, rates, spikes, stalled
from tfinspect.learning.lab import Lab, numbers, rate_paths
from tfinspect.monitor.recording import Recording
from tfinspect.monitor.window import Moment, Ran, Report, Spike
from tfinspect.private import keras_private
from tfinspect.record import Call, Concern
from tfinspect.samples.tables import Data

_BATCHES_MOST = 64
_MEMORY_FRACTION = 1 / 16
"""Of the option `memory`, how much the batches of one call may take."""
_SPIKES_MOST = 3
"""How many of a call's spikes are looked into, unless they are being skipped."""


class Examiner:
    """Looks for trouble with no NaN in one call that trains, or in a fit's validation.

    While the call runs it only keeps some batches and the learning rate at each snapshot.
    """

    def __init__(self, recording: Recording, call: Call, known: Variables) -> None:
        self._recording, self._call, self._variables = recording, call, known
        self._batches: list[Ran] = []
        self._keep_below = 1.0
        """A step is kept if its `_chance` is below this, which shrinks when too many are."""
        self._rates: dict[str, list[tuple[int, float]]] = {}
        """For each variable that holds a learning rate, the steps from which it had each value."""
        self._rate_paths: tuple[object, list[str]] = None, []
        self._spikes: dict[object, Concern] = {}
        self._spikes_examined: Counter[bool] = Counter()
        """Mild ones are counted apart, so that they leave room for a grave one."""
        self._examined_at = 0
        self._round = range(0)
        """For validation, the steps of its latest round."""
        self._is_split = False
        """For validation, whether its data is the end of the training data."""

    # While the call runs.

    def note(self, report: Report) -> None:
        """Take in the steps that the monitor has just checked."""
        if not report.checked:
            return
        first = report.checked[0]
        if self._rate_paths[0] is not first.job.executable:
            self._rate_paths = first.job.executable, rate_paths(first, self._variables)
        for path in self._rate_paths[1]:
            rate, known = float(numbers(report.start[path])), self._rates.setdefault(path, [])
            if not known or known[-1][1] != rate:
                known.append((first.position.number, rate))
        kept = [ran for ran in report.checked if _chance(ran) < self._keep_below]
        if not kept:
            return
        if first.job.executable.can_rerun:
            self._batches += [ran._replace(outputs=None, edits={}) for ran in kept]
        elif not self._batches:  # An eager step holds a program of its own, so one is enough.
            self._batches = [kept[0]._replace(outputs=None, edits={})]
        budget = self._recording.options.memory * _MEMORY_FRACTION
        while self._batches[1:] and (
            len(self._batches) > _BATCHES_MOST or sum(r.job.size for r in self._batches) > budget
        ):
            self._keep_below *= 0.75
            kept = [ran for ran in self._batches if _chance(ran) < self._keep_below]
            self._batches = kept or self._batches[:1]

    def end_round(self, is_split: bool) -> None:
        """Validation has gone once through its data."""
        self._round, self._is_split = range(self._round.stop, self._call.step_count), is_split

    def look_into(self, spike: Spike, data: Data | None, may_skip: bool) -> Moment | None:
        """Record a spike and find its cause. Gives its step if the batch is to blame."""
        is_mild = spike.leap.is_mild
        self._spikes_examined[is_mild] += 1
        if self._spikes_examined[is_mild] > _SPIKES_MOST and (is_mild or not may_skip):
            return None
        before = [ran for ran in self._batches if ran.position.number < spike.steps[0]]
        examine = partial(spikes.examined, spike, before[-1] if before else None, self._state_at)
        with progress.shown("looking into a spike of the loss"):
            if (found := guard.optional(partial(examine, data), None)) is None:
                return None
            moment, concern = found
            key = concern.cause, concern.columns
            if first := self._spikes.get(key):
                self._spikes[key] = replace(first, count=first.count + 1)
            else:
                self._spikes[key] = concern
                self._recording.keep(self._call, moment, self._variables)
        others = (each for each in self._call.concerns if each.kind != "loss_spike")
        self._recording.note_concerns(
            self._call, (*self._spikes.values(), *others), has_ended=False
        )
        return moment if concern.cause == "data" else None

    def _state_at(self, number: int) -> State | None:
        sound = self._recording.store.shelf.newest_sound(self._call, number)
        return None if sound is None else sound.snapshot.before_step

    # When it has ended.

    def conclude(
        self, model: Any, data: Data | None, validation: "Examiner | None", is_last: bool
    ) -> None:
        """Look at the whole call. Before its end, that is done only once it has doubled.

        `model` is given for a fit, which has an optimizer and weights that it means to train.
        """
        call = self._call
        if call.step_count <= (1 if is_last else 2) * self._examined_at:
            return
        self._examined_at = call.step_count
        if model is not None:
            handles = variables.described(model.trainable_weights)
            paths = (p for p, variable in self._variables.items() if id(variable.handle) in handles)
            self._recording.update(call, trainable=tuple(paths))
        found: list[Concern] = []
        if (lab := self._lab()) is not None:
            if self._leaves_weights_out():  # The rule for that compares the two steps.
                self._recording.run.replay([lab.first.step, lab.step])
            with progress.shown("checking how the model learns"):
                found += guard.optional(partial(self._odd_inputs, lab, data), [])
                low = guard.optional(lambda: list(self._low_rates(lab, model)), list[Concern]())
                found += low
                if validation is not None:
                    gap = guard.optional(partial(self._gap, lab, validation), None)
                    found += filter(None, [gap])
                if not low and stalled.is_level(call.losses):
                    found += filter(
                        None, [guard.optional(partial(stalled.not_learning, lab), None)]
                    )
        self._recording.note_concerns(call, (*self._spikes.values(), *found), has_ended=True)

    def _leaves_weights_out(self) -> bool:
        """Whether the steps read a trainable weight that they never write."""
        uses = (self._variables[path].use for path in self._call.trainable)
        return any(use.read_forward and not use.written for use in uses)

    def _lab(self) -> Lab | None:
        """`None` for a call with a NaN, whose error says more."""
        kept = self._recording.store.shelf.of(self._call)
        sound = [each for each in kept if each.step.finite]
        if not (sound and self._batches) or self._call.stopped:
            return None
        if not self._call.skipped and any(k.step.symptom and k.step.symptom.harms for k in kept):
            return None
        skipped = set(self._call.skipped)
        batches = [ran for ran in self._batches if ran.position.number not in skipped]
        return Lab(self._call, self._variables, batches, sound[0], sound[-1]) if batches else None

    def _odd_inputs(self, lab: Lab, data: Data | None) -> list[Concern]:
        found = markers.markers([ran.job.batch().parts for ran in lab.batches], data)
        return list(markers.odd_inputs(found, lab.step)) if found else []

    def _low_rates(self, lab: Lab, model: Any) -> Iterator[Concern]:
        if self._call.step_count < rates.FEWEST_STEPS:
            return
        known = [
            rates.Rate(self._optimizer_of(path), partial(_value_at, changes), path)
            for path, changes in self._rates.items()
        ]
        if not known and (scheduled := _scheduled(model, self._call.step_count)):
            known = [rates.Rate(self._call.optimizer or "the optimizer", scheduled, None)]
        for rate in known:
            if low := rates.low_steps(rate, self._call):
                yield from filter(None, [rates.low_learning_rate(lab, rate, low)])

    def _optimizer_of(self, path: str) -> str:
        is_only = len(self._rates) == 1
        return (self._call.optimizer if is_only else None) or path.partition("/")[0]

    def _gap(self, lab: Lab, validation: "Examiner") -> Concern | None:
        held_out = validation._call.losses[validation._round.start :]
        last_epoch = self._call.step_count // (lab.step.epoch or 1)
        training = self._call.losses[-max(last_epoch, 1) :]
        if not (held_out and training and gaps.is_far_above(fmean(held_out), fmean(training))):
            return None
        held = validation._lab()
        if held is None or held.step.number < validation._round.start:
            return None
        losses = fmean(held_out), fmean(training)
        return gaps.validation_gap(lab, held, losses, validation._is_split)


def _chance(ran: Ran) -> float:
    """A number from 0 to 1 for each step, spread evenly and with no period for epochs to match."""
    return ran.position.number * 0.6180339887498949 % 1


def _value_at(changes: list[tuple[int, float]], step: int) -> float:
    return changes[max(bisect.bisect_right(changes, (step, float("inf"))) - 1, 0)][1]


def _scheduled(model: Any, steps: int) -> Callable[[int], float] | None:
    """The rate that the schedule of a model's optimizer gave at each of its latest steps."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer is None or (schedule := keras_private.rate_schedule(optimizer)) is None:
        return None
    if not (end := int(tf.convert_to_tensor(optimizer.iterations))):
        return None  # The model's own step does not use this optimizer.
    updates = min(end, steps // (getattr(optimizer, "gradient_accumulation_steps", None) or 1))

    @cache
    def rate(step: int) -> float:
        return float(schedule(tf.constant(end - updates + step * updates // steps, tf.int64)))

    return rate
