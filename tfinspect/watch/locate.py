"""Run forward from a snapshot, on shadow variables, to the steps that went wrong."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import tensorflow as tf

from tfinspect.record import Harm, Symptom
from tfinspect.record.ops import facts_of
from tfinspect.replay import kernels, recipe
from tfinspect.replay.rewrite import Tap
from tfinspect.replay.tf_private import Tensor
from tfinspect.watch import variables
from tfinspect.watch.job import Job
from tfinspect.watch.plan import Tapped
from tfinspect.watch.symptoms import Tick, harms_in
from tfinspect.watch.variables import State, Variable


@dataclass(eq=False)
class Window:
    """A snapshot, and the steps that have run since."""

    start: State
    ticks: list[Tick] = field(default_factory=list)
    size: int = 0
    seconds: float = 0.0


def faults(
    window: Window,
    suspects: Sequence[Tick],
    spoilt: Mapping[int, bool],
    known: Mapping[int, Variable],
) -> Iterator[tuple[Tick, Symptom, State]]:
    """Each faulty step with its symptom and the state before it.

    `suspects` showed a symptom in their results. `spoilt` has the variables that are non-finite
    now but were not at the snapshot, each with whether it holds a NaN.
    """
    state, unexplained = window.start, dict(spoilt)
    unsure = {member for tick in suspects for member in tick.group or ()}
    awaited, found_in_group = unsure.union(suspects), False
    for tick in window.ticks:
        if not awaited and not unexplained:
            return
        awaited.discard(tick)
        job, is_last, outputs = tick.job, tick is window.ticks[-1], None
        state = before = state | (tick.edits or {})
        symptom = tick.symptom if tick in suspects else None
        raised = symptom is not None and symptom.raised
        changes = job.binding.changes_state or bool(unexplained)
        if tick in unsure or ((changes or raised) and not is_last):
            try:
                state, outputs, _ = run_aside(job, before)
            except tf.errors.InvalidArgumentError:
                if not raised:
                    raise
                yield tick, Symptom(raised=True), before
                return
            symptom = None if raised else symptom
        if tick in unsure and outputs is not None:
            own = tuple(harms_in(job.binding.outline, outputs).values())
            # If no step of a group shows its symptom again, the last one answers for it.
            symptom = Symptom(own) if own else None if found_in_group else symptom
            found_in_group = (found_in_group or bool(own)) and tick not in suspects
        # After the last step the real variables are at hand, and need no shadow.
        bad = unexplained if is_last else variables.non_finite({k: state[k] for k in unexplained})
        unexplained = {key: nan for key, nan in unexplained.items() if key not in bad}
        was_bad = variables.non_finite({key: before[key] for key in bad})
        harms = [Harm(known[k].role, known[k].name, bad[k]) for k in bad if k not in was_bad]
        if harms:
            symptom = symptom or tick.symptom or Symptom()
            symptom = replace(symptom, harms=(*symptom.harms, *harms))
        if symptom is not None:
            yield tick, symptom, before


def states_before(window: Window, wanted: Sequence[Tick]) -> Iterator[tuple[Tick, State]]:
    """For steps in the middle of an execution, where no snapshot can be taken."""
    state = window.start
    for tick in window.ticks[: window.ticks.index(wanted[-1]) + 1] if wanted else ():
        state = state | (tick.edits or {})
        if tick in wanted:
            yield tick, state
        state = run_aside(tick.job, state)[0]


def run_aside(
    job: Job, before: State, taps: Sequence[Tap] = ()
) -> tuple[State, Sequence[Tensor] | None, Tapped]:
    """The compiled step once more, on variables of its own. Gives the state after it."""
    if job.plan is None or not job.plan.can_shadow:
        return before, None, {}
    used = job.binding.variables
    shadows = {
        key: kernels.new_variable(
            recipe.cleared(before[key]) if variable.role == "metric" else before[key]
        )
        for key, variable in used.items()
    }
    inputs = [shadows.get(id(tensor), tensor) for tensor in job.inputs]
    outputs, tapped = job.plan.shadow(inputs, job.tapped, taps)
    after = {key: kernels.read(shadows[key], v.dtype) for key, v in used.items() if v.written}
    return before | after, outputs, tapped


def compiled_values(job: Job, before: State) -> Tapped:
    """What the compiled step really fed to, and got from, the ops that can give a NaN.

    Grappler and XLA regroup arithmetic, so an epsilon can vanish. Tapping only these tensors
    leaves those rewrites as they were.
    """
    taps = [
        Tap(place.path, ref)
        for place in job.binding.program.places
        if place.direct and _is_partial_function(place.op.type)
        for ref in (*place.op.inputs, *place.op.outputs)
        if ref in place.body.makers and place.body.makers[ref].type != "Softmax"
    ]
    return run_aside(job, before, taps)[2] if taps else {}


def _is_partial_function(op_type: str) -> bool:
    facts = facts_of(op_type)
    plain_arithmetic = facts.flow == "reduce" or op_type.startswith(("Add", "Sub", "Mul", "Assign"))
    return bool(facts.causes or facts.xla_differs == "always") and not plain_arithmetic
