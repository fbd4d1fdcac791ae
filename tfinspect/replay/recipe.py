"""One traced step and its inputs in, one recorded step out."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.record import Harm, Role
from tfinspect.replay import tf_private
from tfinspect.replay.interpreter import Interpreter, StopReplayError
from tfinspect.replay.observer import Frame
from tfinspect.replay.program import Program
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.tf_private import Tensor
from tfinspect.replay.value import Rows, Slot, Value


class Named(NamedTuple):
    """A result or a variable of a step."""

    role: Role
    name: str


class Feed(NamedTuple):
    """One tensor of the batch."""

    name: str
    rows: Rows | None
    leaf: int | None
    """Its place in the flattened batch, if it is dense."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """What each input and result of a program is."""

    program: Program
    feeds: Mapping[int, Feed]
    variables: Mapping[int, Named]
    results: Sequence[Named]


def replay(
    recipe: Recipe, inputs: Sequence[Tensor], known: dict[Hashable, Tensor], recorder: Recorder
) -> list[Harm]:
    """Fill `recorder`. `inputs` has each variable's value from before the step, not its handle."""
    interpreter = Interpreter(recipe.program, known, recorder)
    top, slots = recipe.program.top, []
    arguments, results = [], []
    with tf.init_scope(), np.errstate(all="ignore"), contextlib.suppress(StopReplayError):
        for position, tensor in enumerate(inputs):
            if (feed := recipe.feeds.get(position)) is not None:
                arguments.append(interpreter.observer.batch(feed.name, tensor, *feed[1:]))
            elif (variable := recipe.variables.get(position)) is not None:
                start = cleared(tensor) if variable.role == "metric" else tensor
                slots.append(Slot(variable.name, variable.role, start))
                arguments.append(Value(None, slot=slots[-1]))
            else:
                arguments.append(interpreter.observer.captured(top.arguments[position], tensor))
        results = interpreter.run(Frame(top), arguments)
    ends = list(zip(recipe.results, results, strict=False))
    ends += [
        (Named(slot.role, slot.name), slot.value)
        for slot in slots
        if slot.written and slot.finite_before and slot.value
    ]
    return [
        Harm(end.role, end.name, value.summary.nan > 0, value.serials[0])
        for end, value in ends
        if value.summary and value.summary.non_finite
    ]


def cleared(total: Tensor) -> Tensor:
    """A metric's total without what earlier steps spoilt, so that a step shows its own harm."""
    if not total.dtype.is_floating or np.isfinite(tf_private.view(total)).all():
        return total
    return tf.where(tf.math.is_finite(total), total, tf.zeros_like(total))
