"""A recorded step with all that it takes to replay it, or to go back to before it."""

import itertools
from collections.abc import Collection, Hashable
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from tfinspect import guard
from tfinspect.causes.origins import with_trails
from tfinspect.causes.values import Picker, Values
from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import Weights
from tfinspect.experiment.bench import Bench
from tfinspect.graph.variants import Tap
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Dump, Harm, NotKeptError, Step, Symptom, Trace
from tfinspect.record.ops import facts_of
from tfinspect.replay.recorder import Recorder
from tfinspect.store.held import Held


class Kept(Held):
    """A recorded step with its snapshot, its executable and, once replayed, its trace.

    It refers to the user's variables weakly, and to their model not at all.
    """

    def __init__(
        self, step: Step, executable: Executable, snapshot: Snapshot, weights: Weights, exact: bool
    ) -> None:
        super().__init__(snapshot, weights.frozen if executable.trains else ())
        self.step, self.executable, self.weights = step, executable, weights
        self.trace: Trace | None = None
        self.birth: Hashable = None
        """The same for two steps that failed in the same way."""
        self._exact = exact
        self._known: dict[Any, Tensor] = {}
        """Values, beyond the real step's draws, that every replay must use again."""
        self._serials: list[int] = []
        """For each dump, its place among all that ran, some of which a long loop leaves out."""
        self._values: dict[int, Array] = {}

    @cached_property
    def is_sound(self) -> bool:
        """Whether its variables really existed, and training could go on from them."""
        return self._exact and self.weights.are_sound(self.snapshot.before_step)

    def as_step(self, step: Step) -> "Kept":
        return Kept(step, self.executable, self.snapshot, self.weights, self._exact)

    def run_by(self, executable: Executable) -> "Kept":
        return Kept(self.step, executable, self.snapshot, self.weights, self._exact)

    @property
    def values_size(self) -> int:
        return sum(array.nbytes for array in self._values.values())

    def drop_values(self) -> None:
        self._values = {}

    def thin_values(self, budget: int) -> None:
        """Keep those on the trails, then those nearest to the first birth that did harm."""
        trace = self.trace
        if trace is None or self.values_size <= budget:
            return
        births = [trace.births[number] for number in sorted(trace.harmful_births)]
        hops = (hop for birth in births if birth.trail for hop in birth.trail.hops)
        on_trails = {self._serials[hop.dump] for hop in hops}
        origin = self._serials[births[0].dump] if births else 0
        nearest = sorted(self._values, key=lambda s: (s not in on_trails, abs(s - origin)))
        totals = itertools.accumulate(self._values[serial].nbytes for serial in nearest)
        fitting = (serial for serial, total in zip(nearest, totals, strict=True) if total <= budget)
        self._values = {serial: self._values[serial] for serial in fitting}

    def value(self, dump: Dump) -> Array | None:
        return self._values.get(self._serials[dump.index])

    def replay(self, budget: int, rewritten: bool = False) -> Trace:
        recorder = Recorder(budget)
        harms = self._run(recorder)
        serials, trace = list(recorder.drafts), recorder.trace(self.step, harms, rewritten)
        self._serials, self._values, self.trace = serials, recorder.values, trace
        return trace

    def find_origin(self, budget: int) -> Trace:
        """Replay a faulty step, and follow each operand at fault back to its source."""
        trace = self._reproduce(budget)
        values = Values(self.bench(), self.value, self._values_of, budget)
        self.trace = guard.optional(partial(with_trails, trace, values), trace)
        return self.trace

    def bench(self, parts: dict[str, Any] | None = None) -> Bench:
        """For experiments on this step, once it has been replayed. `parts` is its batch."""
        return Bench(self.executable, self.snapshot, parts, self.trace, self._known)

    def _reproduce(self, budget: int) -> Trace:
        """The graph as written comes first. Only if that is harmless do compiled values help."""
        symptom, as_written = self.step.symptom or Symptom(), self.replay(budget)
        if symptom.drifted or not symptom.harms or as_written.reproduces(symptom):
            return as_written
        fresh_draws = self._known
        compiled = _compiled_values(self.executable, self.snapshot)
        if not compiled:
            return as_written
        self._known = {**fresh_draws, **compiled}
        if (as_compiled := self.replay(budget, rewritten=True)).reproduces(symptom):
            return as_compiled
        self._known = fresh_draws
        return self.replay(budget)

    def _values_of(self, indexes: Collection[int]) -> dict[int, Array]:
        serials = {self._serials[index]: index for index in indexes}
        picker = Picker(serials)
        self._run(picker)
        return {serials[serial]: array for serial, array in picker.values.items()}

    def amend(self, trace: Trace, birth: Hashable) -> None:
        self.trace, self.birth = trace, birth

    def recompute(self, dump: Dump, budget: int) -> Array:
        """That value and, since they tend to be asked for next, those after it."""
        self.drop_values()
        serial = self._serials[dump.index]
        recorder = Recorder(budget, wanted=serial)
        self._run(recorder)
        if serial not in recorder.values:
            raise NotKeptError("This value was not kept, and a second replay did not reach it.")
        self._values = recorder.values
        return recorder.values[serial]

    def _run(self, recorder: Recorder) -> list[Harm]:
        snapshot = self.snapshot
        known: dict[Any, Tensor] = {**snapshot.draws, **self._known}
        try:
            harms = self.executable.replay(snapshot, known, recorder)
        except (MemoryError, tf.errors.ResourceExhaustedError):
            guard.logger.info("A replay ran out of memory.", exc_info=True)
            recorder.note("The replay ran out of memory.")
            harms = []
        self._known = {key: value for key, value in known.items() if key not in snapshot.draws}
        return harms


def _compiled_values(executable: Executable, snapshot: Snapshot) -> Tapped:
    """What the compiled step really fed to, and got from, the ops that can give a NaN.

    Grappler and XLA regroup arithmetic, so an epsilon can vanish. Tapping only these tensors
    leaves those rewrites as they were.
    """
    taps = [
        Tap(place.path, ref)
        for place in executable.program.places
        if place.direct and _is_partial_function(place.op.type)
        for ref in (*place.op.inputs, *place.op.outputs)
        if ref in place.body.makers and place.body.makers[ref].type != "Softmax"
    ]
    if not (taps and executable.can_rerun):
        return {}
    try:
        return executable.rerun(snapshot, taps).tapped
    except tf.errors.OpError:
        guard.logger.info("The compiled step could not give out its values.", exc_info=True)
        return {}


def _is_partial_function(op_type: str) -> bool:
    facts = facts_of(op_type)
    plain_arithmetic = facts.flow == "reduce" or (
        facts.passes in ("sum", "difference", "product") and facts.flow == "each"
    )
    return bool(facts.causes or facts.xla_differs == "always") and not plain_arithmetic
