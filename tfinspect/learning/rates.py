"""`low_learning_rate`: for most of a call, the rate was too small to move the weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfinspect.learning.lab import Lab, rate_paths, with_rate
from tfinspect.record import Call, Check, Concern

FEWEST_STEPS = 100
TOO_LOW = 1e-7
"""For Adam and its like, whose rate is about the size of each weight's step."""
ZERO = 1e-15
DOUBTFUL = {"sgd": 1e-6, "adagrad": 1e-5, "ftrl": 1e-5, "adadelta": 1e-3}
"""For these a sound rate depends on the gradients, so a rate this low needs an experiment."""

_POINTS = 15
_TRIAL_STEPS = 30


class Rate(NamedTuple):
    """One optimizer's learning rate over a call."""

    optimizer: str
    at: Callable[[int], float]
    """Gives the rate at a step of the call."""
    path: str | None
    """The variable that holds it. `None` for a schedule."""

    @property
    def doubtful(self) -> float | None:
        return next((v for name, v in DOUBTFUL.items() if name in self.optimizer.lower()), None)


def low_steps(rate: Rate, call: Call) -> Sequence[int]:
    """The cheap sign: of some evenly spaced steps, those with a low rate, if they are most."""
    if call.step_count < FEWEST_STEPS:
        return ()
    limit, low, sound = 1.001 * (rate.doubtful or TOO_LOW), list[int](), 0
    for point in range(_POINTS):
        step = int((point + 0.5) * call.step_count / _POINTS)
        if abs(rate.at(step)) <= limit:
            low.append(step)
        elif (sound := sound + 1) > _POINTS // 2:
            return ()
    return low


def low_learning_rate(lab: Lab, rate: Rate, low: Sequence[int]) -> Concern | None:
    call = lab.call
    values = [rate.at(step) for step in low]
    usual, highest, first = float(np.median(values)), max(values), rate.at(0)
    tried = None if rate.path is None else _better_rate(lab, rate)
    if rate.doubtful and usual > ZERO and tried is None:
        return None
    why = f"at that rate, {rate.optimizer} hardly moves the weights."
    if usual <= ZERO:
        why = "at that rate, no step changes the weights."
    fix = "look at the rate that the optimizer is given."
    if rate.path is None:
        why += f" The schedule gives {first:.3g} at the first step."
        fix = (
            "look at the schedule's lengths, such as decay_steps. They count batches and not "
            f"epochs, and this call has {call.step_count:,}."
        )
    elif first > 10 * usual:
        why += f" It was {first:.3g} at the first step, and was lowered by step {low[0]:,}."
        fix = "look at the callback or the code that lowers the rate."
    concern = Concern(
        "low_learning_rate",
        "Learning rate too low",
        f"The learning rate was {highest:.3g}{' or less' if highest > min(values) else ''} at "
        f"{len(low)} of {_POINTS} evenly spaced points in the call's {call.step_count:,} steps.",
        why,
        fix,
        phase="update",
    )
    if tried is None:
        return concern
    better, before, after = tried
    advice = (
        f"use a rate of {better:g}. In {_TRIAL_STEPS} steps it takes the loss from {before:.3g} "
        f"to {after:.3g}."
    )
    if first > 10 * usual:
        advice += " The callback or the code that lowers the rate needs a floor."
    return replace(concern, fix=advice, checks=(Check("fix", advice, cured=True, sound=True),))


def _better_rate(lab: Lab, rate: Rate) -> tuple[float, float, float] | None:
    """A far higher rate that lowers the loss, with the loss before and after some steps at it."""
    batches, state = lab.batches, lab.latest_state()
    can_train = all(ran.job.executable.can_rerun for ran in batches)
    if not can_train or rate.path not in rate_paths(batches[0], lab.variables):
        return None
    judged = batches[:: 1 + len(batches) // 8]
    before = lab.mean_loss(state, judged)
    better = 0.01 if rate.doubtful else 0.001
    if "adadelta" in rate.optimizer.lower():
        better = 1.0
    trained = lab.trained(with_rate(better, [str(rate.path)], state), batches, _TRIAL_STEPS)
    after = lab.mean_loss(trained, judged) if trained else np.nan
    return (better, before, after) if after < before - 0.02 * abs(before) else None
