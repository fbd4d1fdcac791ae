"""`not_learning`: the loss is level, and the outputs have nothing to do with their targets."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.diagnose import roles
from tfinspect.execute import batch
from tfinspect.execute.variables import State
from tfinspect.experiment.changes import Cells, Change, Tensor
from tfinspect.learning.lab import (
    Lab,
    Pairing,
    arrays_of,
    numbers,
    rate_paths,
    size,
    values_in,
    with_rate,
)
from tfinspect.monitor.window import Ran
from tfinspect.record import Array, Check, Concern, Dump, Step
from tfinspect.record.ops import facts_of

FEWEST_STEPS = 100
LEVEL = 0.02
"""A loss that falls by less than this fraction in the last quarter of a call is level."""
LEAST_GAIN = 0.03
"""The fraction of the loss that the right targets must save for a model to count as learning."""
CLEAR_EFFECT = 0.45
"""A gain of so many standard deviations for each row counts too, whatever else is in the loss."""
LEARNT_GAIN = 0.08
"""The gain that an experiment must reach to have cured anything."""
FLAT = 1e-3
"""An output that other samples change by less than this fraction does not depend on them."""
CRUSHED = 0.1
"""Weights that have shrunk to this fraction of their first size are held at 0."""
TINY = 0.01
"""Inputs that change the first weighted layer's output by less than this may be too small."""

_TRIAL_STEPS = 60
_BY_HEART_STEPS = 150
_OPS_MOST = 60_000
"""How many ops may run one by one for the training without a penalty."""


def is_level(losses: Sequence[float]) -> bool:
    """The cheap sign: the last quarter's loss is no lower than that of the quarter before."""
    if len(losses) < FEWEST_STEPS:
        return False
    *_, before, last = _quarters(losses)
    if not (np.isfinite(before).all() and np.isfinite(last).all() and last.mean() > 0):
        return False
    return bool(before.mean() - last.mean() < max(LEVEL * before.mean(), _noise(before, last)))


def _creeps_down(losses: Sequence[float]) -> bool:
    """Whether a loss that counts as level has yet fallen from each quarter to the next."""
    quarters = _quarters(losses)
    means = quarters.mean(axis=1)
    is_steady = (np.diff(means) < 0).all()
    return bool(is_steady and means[1] - means[3] > _noise(quarters[1], quarters[3]))


def _quarters(losses: Sequence[float]) -> Array:
    return np.array(losses[len(losses) % 4 :], np.float64).reshape(4, -1)


def _noise(one: Array, other: Array) -> float:
    """Two standard errors of the difference between two quarters' means."""
    return 2 * math.sqrt((one.var() + other.var()) / len(one))


def not_learning(lab: Lab) -> Concern | None:
    """For a call whose loss is level."""
    if not all(ran.job.executable.can_rerun for ran in lab.batches):
        return None
    has_backward = any(p.label.phase == "backward" for p in lab.latest.executable.program.places)
    if not (has_backward or lab.call.kind == "fit") or not (targets := _targets(lab)):
        return None
    pairing = lab.pairing(lab.latest_state(), lab.batches, targets, LEAST_GAIN)
    if pairing is None or not pairing.gain < LEAST_GAIN or not _are_compared(lab.step, targets):
        return None
    losses = lab.call.losses[-(len(lab.call.losses) // 4) :]
    seen = Concern(
        "not_learning",
        "The model is not learning",
        f"The loss has stayed at about {np.mean(losses):.3g} for the last {2 * len(losses):,} "
        f"steps. The outputs give a loss of {pairing.own:.4g} with their own targets, and of "
        f"{pairing.others:.4g} with other samples' targets.",
        why="",
        fix="",
        step=lab.step.number,
        epoch=lab.step.epoch,
    )
    return _Search(lab, targets, seen).explained(_is_no_better(pairing))


def _targets(lab: Lab) -> list[str]:
    """The names of the batch's tensors that go with the targets, their weights included."""
    if lab.call.kind != "fit":
        return [part.node_name for part in roles.parts_with(lab.step, "target")]
    leaves = batch.leaves(lab.batches[0].job.batch().parts)
    has_targets = any(leaf.path[0] == "y" for leaf in leaves)
    return [leaf.name for leaf in leaves if has_targets and leaf.path[0] != "x"]


def _is_no_better(pairing: Pairing) -> bool:
    """Whether a small gain is surely small, and no clear effect."""
    gap = pairing.others - pairing.own
    is_small = gap + 2 * pairing.error < 2 * LEAST_GAIN * pairing.others
    # A constant in the loss, as in a Poisson likelihood, makes any gain a small fraction.
    is_clear = gap > CLEAR_EFFECT * pairing.error * math.sqrt(pairing.rows) and pairing.gain > 2e-3
    return is_small and not is_clear


def _are_compared(step: Step, targets: Collection[str]) -> bool:
    """Whether the targets go to the loss, and into no layer as a conditional GAN's labels do."""
    parts = [
        d for d in step.dumps if d.node.is_given and d.node_name.split("/replica")[0] in targets
    ]
    later = [d for part in parts for d in roles.downstream(part, _is_before_gradients)]
    meets_weights = any(dump.node.variable or roles.weights_read_by(dump) for dump in later)
    return any(dump.phase == "loss" for dump in later) and not meets_weights


def _is_before_gradients(dump: Dump) -> bool:
    return dump.phase in ("input", "forward", "loss")


class _Response(NamedTuple):
    """One layer's output, with how much other inputs change it and with its own size."""

    output: Dump
    change: float
    size: float


class _Search:
    """Tries one reason after another, and remembers those that it has ruled out."""

    def __init__(self, lab: Lab, targets: Collection[str], seen: Concern) -> None:
        self._lab, self._targets, self._seen = lab, targets, seen
        self._checks: list[Check] = []
        own = [ran for ran in lab.batches if ran.job.executable is lab.latest.executable]
        self._batches = own or lab.batches
        self._reads: dict[str, Dump] = {}
        """The forward pass's first read of each trained variable."""
        for dump in lab.step.dumps:
            path = dump.node.variable or ""
            is_trained = path in lab.variables and lab.variables[path].use.by_optimizer
            if is_trained and dump.phase == "forward" and dump.layer_path:
                self._reads.setdefault(path, dump)

    def explained(self, is_sure: bool) -> Concern | None:
        """Unless it `is_sure` that the model has learnt nothing, only a cure is evidence enough."""
        cures = self._penalty, self._equal_weights
        reasons = (self._frozen, *cures, self._lost_signal, self._unknown) if is_sure else cures
        concern = next(filter(None, (reason() for reason in reasons)), None)
        return concern and replace(concern, checks=tuple(self._checks))

    def _frozen(self) -> Concern | None:
        if self._lab.call.kind != "fit" or self._lab.call.trainable or self._reads:
            return None
        why = "the model has no trainable weights, so the steps change nothing."
        fix = "look at trainable on the model and its layers, and compile again after setting it."
        return replace(self._seen, cause="weight", why=why, fix=fix)

    def _penalty(self) -> Concern | None:
        lab = self._lab
        now, first = lab.latest_state(), lab.first_state()
        steps = min(_TRIAL_STEPS, _OPS_MOST // len(lab.step.dumps))
        if (
            steps < _TRIAL_STEPS // 4
            or self._batches[0].job.executable is not lab.latest.executable
        ):
            return None
        crushed = {
            path: changes
            for path in self._reads
            if now[path].shape.rank > 1 and (changes := _without_penalty(lab.step, path))
            if size(numbers(now[path])) < CRUSHED * max(size(numbers(first[path])), 0.01)
        }
        # The optimizer starts afresh: it remembers the penalty's large gradients.
        start = first | {p: v for p, v in now.items() if lab.variables[p].use.role == "weight"}
        groups = [[path] for path in list(crushed)[:2]] + (
            [list(crushed)] if len(crushed) > 1 else []
        )
        for paths in groups:
            changes = [change for path in paths for change in crushed[path]]
            if gain := self._gain_after("without the penalty", start, steps, changes):
                path, read = paths[0], self._reads[paths[0]]
                others = f" and of {len(paths) - 1} more" if paths[1:] else ""
                return replace(
                    self._seen,
                    cause="penalty",
                    layer_path=read.layer_path,
                    why=f'the regularizer of "{path}"{others} holds the weights at a size of '
                    f"{size(numbers(now[path])):.2g}. In {steps} steps without it, {gain}.",
                    fix="remove this layer's regularizer, or look at a far smaller factor.",
                )
        return None

    def _equal_weights(self) -> Concern | None:
        now, random = self._lab.latest_state(), np.random.default_rng(0)
        paths = [p for p in self._reads if now[p].shape.rank > 1 and not np.ptp(numbers(now[p]))]
        paths = [path for path in paths if numbers(now[path]).size > 1]
        if not paths:
            return None
        fresh = {}
        for path in paths:
            shape = tuple(now[path].shape)
            drawn = random.normal(0, 1 / math.sqrt(math.prod(shape[:-1])), shape)
            fresh[path] = tf.constant(drawn, now[path].dtype)
        gain = self._gain_after("from random weights", self._lab.first_state() | fresh)
        if not gain:
            return None
        value = float(numbers(now[paths[0]]).flat[0])
        others = f" (and so are those of {len(paths) - 1} more)" if paths[1:] else ""
        return replace(
            self._seen,
            cause="weight",
            layer_path=self._reads[paths[0]].layer_path,
            why=f'all the values of "{paths[0]}" are {value:.3g}{others}. In {_TRIAL_STEPS} steps '
            f"from random ones, {gain}.",
            fix="start these weights from random values, as Keras's default initializer does.",
        )

    def _lost_signal(self) -> Concern | None:
        responses, flat = self._responses, None
        for at, response in reversed(list(enumerate(responses))):
            # What rounding leaves of a large change counts as none.
            earlier = min(1.0, max((other.change for other in responses[:at]), default=0.0))
            if response.change > FLAT * max(response.size, earlier / 10):
                break
            flat = response
        if flat is None:
            return None
        self._checks.append(Check("cause", "with other samples as the inputs", cured=False))
        why = (
            "from this layer on, the output no longer depends on the sample. Other inputs change "
            f"this layer's output by {flat.change:.2g}, at a size of {flat.size:.2g}."
        )
        fix = "look at what this layer receives, and at its activation, its axis and its weights."
        before = responses[: responses.index(flat)]
        strongest = max(before, key=lambda each: each.change, default=flat)
        fades = bool(flat.change and before and before[-1].change < strongest.change / 30)
        if fades:
            why = (
                "the signal fades on its way, and from this layer on next to none is left. Other "
                f'inputs change the output of "{strongest.output.layer}" by '
                f"{strongest.change:.2g}, and this layer's by {flat.change:.2g}."
            )
            fix = "look at the activations and initializers between the two, or add normalization."
            if self._has_unset_statistics():
                fix = (
                    "look at the frozen batch normalization layers, which still have their initial "
                    "statistics and so normalize nothing. Load trained weights, or unfreeze them."
                )
        elif not before and (same := self._same_inputs()):
            why = f"{same} in every sample looked at, so no output can depend on the sample."
            fix = "look at how the inputs are made, as for an integer division or a cast."
        return replace(
            self._seen,
            cause="signal",
            layer_path=flat.output.layer_path,
            site=flat.output.node.site,
            why=why,
            fix=self._lower_rate() or (None if fades else self._larger_inputs()) or fix,
        )

    def _has_unset_statistics(self) -> bool:
        state = self._lab.latest_state()
        variances = [value for path, value in state.items() if path.endswith("/moving_variance")]
        return bool(variances) and all((numbers(value) == 1).all() for value in variances)

    @cached_property
    def _responses(self) -> list[_Response]:
        """How each layer's output answers to other inputs, in the order of the layers."""
        lab, ran = self._lab, self._batches[0]
        if ran.job.executable is not lab.latest.executable:
            return []
        parts = (part for part in lab.step.dumps if part.node.is_given)
        reached = {d for part in parts for d in roles.downstream(part, _carries_values)}
        outputs: dict[str | None, Dump] = {}
        for dump in sorted(reached, key=lambda dump: dump.index):
            readers = (d for d in dump.consumers if d.phase in ("forward", "loss"))
            leaves_layer = any(reader.layer_path != dump.layer_path for reader in readers)
            # An RNN's cell runs in a loop, and the layer around it gives the output.
            if dump.layer_path and "float" in dump.dtype and leaves_layer and not dump.iterations:
                outputs.pop(dump.layer_path, None)
                outputs[dump.layer_path] = dump
        bench = lab.bench(ran, lab.latest_state())
        arrays = arrays_of(bench.leaves)
        inputs = [at for at, leaf in enumerate(bench.leaves) if leaf.name not in self._targets]
        if bench.row_count < 2 or not arrays.keys() >= set(inputs):
            return []
        rolled = Cells({at: np.roll(arrays[at], 1, axis=0) for at in inputs})
        own, other = values_in(bench, outputs.values()), values_in(bench, outputs.values(), rolled)
        pairs = (
            (d, numbers(own[d]), numbers(other[d]))
            for d in outputs.values()
            if d in own and d in other
        )
        return [_Response(d, size(a - b), size(a)) for d, a, b in pairs if a.shape == b.shape]

    def _same_inputs(self) -> str | None:
        """The input's name and value, if it is the only one and the same in all the samples."""
        seen = set()
        for ran in self._batches:
            leaves = batch.leaves(ran.job.batch().parts)
            inputs = [leaf for leaf in leaves if leaf.name not in self._targets]
            arrays = arrays_of(inputs)
            if len(inputs) != 1 or not arrays:
                return None
            seen |= {arrays[0].min().item(), arrays[0].max().item()}
        return f"{inputs[0].name} is {seen.pop():.3g}" if len(seen) == 1 else None

    def _larger_inputs(self) -> str | None:
        """The advice to scale the inputs up, if a new start then learns."""
        trained = {read.layer_path for read in self._reads.values()}
        first = next((each for each in self._responses if each.output.layer_path in trained), None)
        inputs = [d for d in roles.parts_with(self._lab.step, "input") if "float" in d.dtype]
        if first is None or not 0 < first.change < TINY or not inputs:
            return None
        factor = float(f"{1 / first.change:.1g}")
        changes = [Tensor(dump, lambda values: values * factor) for dump in inputs]
        words = f"with inputs {factor:,g} times as large"
        if not (gain := self._gain_after(words, self._lab.first_state(), changes=changes)):
            return None
        return (
            "scale the inputs up, and look at whether they are divided twice. Other samples "
            f'change the output of "{first.output.layer}" by only {first.change:.2g}. In '
            f"{_TRIAL_STEPS} steps {words}, {gain}."
        )

    def _lower_rate(self) -> str | None:
        """The advice to lower the learning rate, if a new start then learns."""
        first, paths = self._lab.first_state(), rate_paths(self._batches[0], self._lab.variables)
        if len(paths) != 1 or (rate := float(numbers(first[paths[0]]))) < 0.01:
            return None
        lower = min(rate / 10, self._usual_rate)
        gain = self._gain_after(f"at a rate of {lower:g}", with_rate(lower, paths, first))
        if not gain:
            return None
        return (
            f"start again with a learning rate of {lower:g} in place of {rate:.3g}. In "
            f"{_TRIAL_STEPS} such steps, {gain}."
        )

    def _far_too_low_rate(self) -> Concern | None:
        """A rate of at most a hundredth of the usual one, if a new start at that one learns."""
        lab, paths = self._lab, rate_paths(self._batches[0], self._lab.variables)
        states, usual = (lab.first_state(), lab.latest_state()), self._usual_rate
        rate = max((float(numbers(state[path])) for state in states for path in paths), default=0)
        if len(paths) != 1 or rate > 0.0101 * usual:
            return None
        gain = self._gain_after(f"at a rate of {usual:g}", with_rate(usual, paths, states[0]))
        if not gain:
            return None
        return replace(
            self._seen,
            kind="low_learning_rate",
            headline="Learning rate too low",
            phase="update",
            why=f"at a rate of {rate:.3g}, the weights hardly move.",
            fix=f"use a rate of {usual:g}. In {_TRIAL_STEPS} such steps, {gain}.",
        )

    @property
    def _usual_rate(self) -> float:
        return 0.01 if self._lab.call.optimizer == "SGD" else 0.001

    def _unknown(self) -> Concern | None:
        lab = self._lab
        if advice := self._larger_inputs():
            return replace(self._seen, why="the inputs are too small to count.", fix=advice)
        if advice := self._lower_rate():
            return replace(self._seen, why="not known, but the learning rate matters.", fix=advice)
        why = "not known. No layer was found that loses the signal, or whose weights are stuck."
        fix = "look at the scale of the inputs and targets, at the loss, and at the learning rate."
        one = self._batches[:1]
        steps = min(_BY_HEART_STEPS, lab.call.step_count)
        state = lab.trained(lab.latest_state(), one, steps) if self._reads else None
        pairing = state and lab.pairing(state, one, self._targets, LEARNT_GAIN)
        learns = bool(pairing and pairing.gain > 3 * LEARNT_GAIN)
        if state:
            self._checks.append(Check("cause", f"in {steps} steps on one batch", cured=learns))
        if not learns and (low := self._far_too_low_rate()):
            return low
        if not learns and _creeps_down(lab.call.losses):
            return None  # It is slow, as at the start of many a sound run.
        if pairing and learns:
            why += (
                f" The model can learn one batch by heart: in {steps} steps on it, the loss falls "
                f"to {pairing.own:.3g}."
            )
            fix = (
                "look at how inputs and targets are paired, as after shuffling or sorting only "
                "one of them, and at whether the inputs say anything about the targets."
            )
        elif state:
            why += f" Nor does the model learn one batch by heart in {steps} steps."
        return replace(self._seen, why=why, fix=fix)

    def _gain_after(
        self, words: str, start: State, steps: int = _TRIAL_STEPS, changes: Sequence[Change] = ()
    ) -> str | None:
        """Train on some batches and judge on the others. A clause on the gain, if there is one."""
        lab = self._lab
        held_out: Sequence[Ran] = self._batches[::4]
        training = [ran for at, ran in enumerate(self._batches) if at % 4] or held_out
        state = lab.trained(start, training, steps, changes)
        pairing = state and lab.pairing(state, held_out, self._targets, 2 * LEARNT_GAIN, changes)
        cured = bool(pairing and pairing.gain > LEARNT_GAIN and pairing.is_above(LEAST_GAIN))
        self._checks.append(Check("cause", words, cured, sound=cured))
        if pairing and cured:
            return (
                f"the outputs come to fit their own targets {pairing.gain:.0%} better than others"
            )
        return None


def _carries_values(dump: Dump) -> bool:
    return dump.phase == "forward" and not facts_of(dump.op_type).shape_only


def _without_penalty(step: Step, path: str) -> list[Change]:
    """Changes that hand a variable's regularizer zeros. Empty if it has no regularizer."""
    changes: list[Change] = []
    for dump in step.dumps:
        if dump.op_type not in ("Square", "Abs", "L2Loss") or dump.phase not in ("forward", "loss"):
            continue
        if any(read.node.variable == path for read in roles.weights_read_by(dump)):
            operand = dump.inputs[0]
            # The penalty's gradient reads the same tensor.
            backward = (d for d in operand.consumers if d.node.forward_op == dump.op_type)
            changes.append(Tensor(operand, np.zeros_like, [dump, *backward]))
    return changes
