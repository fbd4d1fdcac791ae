"""One traced step and its inputs in, one recorded step out."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect.graph.program import Program
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Harm, Role
from tfinspect.record.ops import facts_of
from tfinspect.replay import portions, rows
from tfinspect.replay.interpreter import Interpreter, StopReplayError
from tfinspect.replay.kernels import LookupTable
from tfinspect.replay.observer import Frame
from tfinspect.replay.recorder import Recorder
from tfinspect.replay.value import RowLayout, Slot, Value


class Named(NamedTuple):
    """The name and the role of one of a step's results."""

    role: Role
    name: str


class Feed(NamedTuple):
    """Describes an input of the step that is a tensor of the batch."""

    name: str
    rows: RowLayout | None
    leaf: int | None
    """Its place in the flattened batch, if it is dense."""


InterpreterClass = Callable[[Program, dict[Hashable, Tensor], Recorder], Interpreter]
"""`Interpreter`, or a subclass that makes an experiment's changes."""
Argument = Tensor | Slot | LookupTable | None
"""One input of a step: a value, a variable's value, a lookup table, or another resource."""


def replay(
    program: Program,
    arguments: Sequence[Argument],
    feeds: Mapping[int, Feed],
    results: Sequence[Named],
    known: dict[Hashable, Tensor],
    recorder: Recorder,
    interpreter_class: InterpreterClass = Interpreter,
) -> list[Harm]:
    """Fill `recorder` with the step's dumps, and give the harm that the step did."""
    interpreter = interpreter_class(program, known, recorder)
    observer, slots, layouts = interpreter.observer, [], _layouts(feeds, arguments)

    def value_of(position: int, argument: Argument) -> Value:
        if isinstance(argument, Slot):
            is_metric = argument.role == "metric"
            slots.append(
                replace(argument, tensor=cleared(argument.tensor)) if is_metric else argument
            )
            return Value(None, slot=slots[-1])
        if isinstance(argument, LookupTable):
            return Value(argument.copy())
        if argument is not None and argument.dtype == tf.resource:
            raise TypeError("A replay takes values only, never a handle.")
        if position in feeds:
            feed = feeds[position]
            return observer.batch(feed.name, argument, layouts[position], feed.leaf)
        name = program.top.arguments[position]
        return Value(None) if argument is None else observer.captured(name, argument)

    outputs = []
    with tf.init_scope(), np.errstate(all="ignore"), contextlib.suppress(StopReplayError):
        values = [value_of(*pair) for pair in enumerate(arguments)]
        outputs = interpreter.run(Frame(program.top), values)
    ends = [(*result, value, False) for result, value in zip(results, outputs, strict=False)]
    ends += [(s.role, s.name, s.value, s.is_buffer) for s in slots if s.value and s.was_harmed]
    harmed = {
        Harm(
            role,
            name,
            value.summary.nan > 0,
            value.serials[0],
            is_buffer,
            times_zero=tuple(sorted(value.times_zero)),
        ): value
        for role, name, value, is_buffer in ends
        if value.summary and value.summary.non_finite
    }
    written = (slot.value for slot in slots if slot.value and slot.written)
    reached = (*outputs, *written, *observer.decisive)
    decided = [value for value in reached if value.decided.keys() - observer.masks]
    used = sorted({decision for value in decided for decision in value.decided} - observer.masks)
    used.sort(key=lambda made: facts_of(made.op_type).decision is None)  # An argmax says the most.
    harms = [*harmed, *(Harm("decision", op, True, at, births=(birth,)) for birth, at, op in used)]
    if interpreter.failed_check:
        check, tested = interpreter.failed_check
        for serial in recorder.non_finite_behind(tested.serials):
            harmed[Harm("check", check.type, recorder.drafts[serial].summary.nan > 0, serial)] = (
                tested
            )
        harms += [harm for harm in harmed if harm.role == "check"]
    with np.errstate(all="ignore"):
        recorder.settle_births(dict(portions.narrowed([*harmed.values(), *decided])), harms)
    return harms


def _layouts(
    feeds: Mapping[int, Feed], arguments: Sequence[Argument]
) -> dict[int, RowLayout | None]:
    """Where the rows lie in each feed. A ragged or sparse tensor's parts tell that together."""
    layouts = {position: feed.rows for position, feed in feeds.items()}
    parts = defaultdict(list)
    for position, feed in sorted(feeds.items()):
        if feed.leaf is None:
            parts[feed.name.rpartition("/")[0]].append(position)
    for positions in parts.values():
        if (whole := feeds[positions[0]].rows) is not None:
            found = rows.of_parts([arguments[position] for position in positions], whole)
            layouts.update(zip(positions, found, strict=True))
    return layouts


def cleared(total: Tensor) -> Tensor:
    """A metric's total with 0 for what is non-finite, so that a step shows only its own harm."""
    if not total.dtype.is_floating or np.isfinite(tf_private.view(total)).all():
        return total
    return tf.where(tf.math.is_finite(total), total, tf.zeros_like(total))
