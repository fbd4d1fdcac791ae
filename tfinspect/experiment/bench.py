"""The one way to run a recorded step again with something changed, and to judge what came of it.

    bench = Bench(executable, snapshot, parts, trace)
    bench.run(Rows(order)).cures(fault)         # Is this sample at fault?
    bench.run(Wider("float64")).cures(fault)    # Is it the precision?

A bench holds values and no handle, so no experiment can write the user's variables.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfinspect import guard
from tfinspect.execute import batch, missing, symptoms
from tfinspect.execute.compiled.step import Compiled
from tfinspect.execute.executable import Executable, Tapped
from tfinspect.execute.snapshot import Snapshot
from tfinspect.execute.variables import State
from tfinspect.experiment.altered import Altered, Skim
from tfinspect.experiment.changes import Change, Setup
from tfinspect.experiment.copies import Copies
from tfinspect.graph.variants import Tap
from tfinspect.private import tf_private
from tfinspect.private.tf_private import Tensor
from tfinspect.record import Array, Birth, Dump, Harm, IndexFault, Symptom, Trace, as_real
from tfinspect.replay.kernels import StreamPosition
from tfinspect.replay.recorder import Recorder, trim_heap_for

Fault = Birth | IndexFault

_REPLAYED_AGAIN_MOST = 50_000
"""A step with more dumps than this, as of a long LSTM, gets no second full replay."""


class BenchRun(NamedTuple):
    """What the compiled step gave when it ran on the bench."""

    symptom: Symptom | None
    """What was wrong with it, judged as a real step is."""
    outputs: Sequence[Tensor]
    tapped: Tapped
    state: State
    """The variables that it wrote, if they were asked for."""
    error: tf.errors.InvalidArgumentError | None = None


class Bench:
    """One step, ready to be run again and again with changes."""

    def __init__(
        self,
        executable: Executable,
        snapshot: Snapshot,
        parts: dict[str, Any] | None = None,
        trace: Trace | None = None,
        known: Mapping[Hashable, Tensor] | None = None,
    ) -> None:
        """Only `Rows` and `Cells` need `parts`, the batch by argument.

        `trace` is the replay in which the unchanged step failed, and `known` has the values that
        this replay drew afresh. Only `Result.cures` needs those.
        """
        self.executable, self.snapshot, self._trace = executable, snapshot, trace
        self.leaves, self.row_count = batch.leaves(parts or {}), batch.row_count(parts or {})
        self._known = {} if trace is not None and trace.rewritten else known or {}

    @property
    def trace(self) -> Trace:
        assert self._trace is not None, "The unchanged step must have failed in a replay first."
        return self._trace

    @property
    def is_long(self) -> bool:
        """Whether running the step op by op takes too long to be done on the off chance."""
        return len(self.trace.dumps) > _REPLAYED_AGAIN_MOST

    def run(self, *changes: Change) -> "Result":
        """The step with these changes. It runs when the result is first asked something."""
        setup = Setup(self.snapshot, self.leaves)
        for change in changes:
            setup = change.apply(setup)
        return Result(self, setup)

    def rerun(self, setup: Setup, keeps_state: bool = False) -> BenchRun:
        """Run the compiled step at full speed."""
        executable, snapshot = self.executable, setup.snapshot
        assert isinstance(executable, Compiled)
        with self._copies.lent(snapshot) as inputs:
            try:
                outputs, tapped = executable.run_muted(inputs, snapshot.draws)
            except tf.errors.InvalidArgumentError as error:
                return BenchRun(Symptom(raised=True), (), {}, {}, error)
            ruined, state = self._copies.ruined(), self._copies.read() if keeps_state else {}
        given = [snapshot.inputs[position] for position in snapshot.feeds]
        given += [tapped[tap] for tap in executable.iterator_draws if tap in tapped]
        bad = symptoms.non_finite_results(executable, outputs)
        alarms = symptoms.alarms_in(executable, tapped)
        symptom = symptoms.of_results(executable, bad, alarms, any(map(missing.holds_nan, given)))
        return BenchRun(symptoms.with_ruins(symptom, ruined), outputs, tapped, state)

    def tap(self, setup: Setup, taps: Sequence[Tap]) -> Tapped:
        """Run the compiled step at full speed, for some of the tensors inside it."""
        assert isinstance(self.executable, Compiled)
        with self._copies.lent(setup.snapshot) as inputs:
            return self.executable.run_muted(inputs, setup.snapshot.draws, taps)[1]

    def replay(self, setup: Setup, recorder: Recorder) -> list[Harm]:
        """Run the step op by op."""
        known: dict[Any, Any] = {**self._known, **setup.snapshot.draws}
        return self.executable.replay(setup.snapshot, known, recorder, partial(Altered, setup))

    @cached_property
    def _copies(self) -> Copies:
        trim_heap_for(sum(map(batch.size_of, self.snapshot.variables.values())))
        return Copies(self.executable, self.snapshot)

    @cached_property
    def shows_its_faults_in_a_rerun(self) -> bool:
        """A bad index, a decision and a failed check may leave no mark on a step's results."""
        is_hidden = self.trace.index_faults or any(
            harm.role in ("decision", "check") for harm in self.trace.harms
        )
        draws = self.snapshot.draws.values()
        has_streams = any(isinstance(draw, StreamPosition) for draw in draws)
        was_swallowed = not (self.trace.dumps[0].step.symptom or Symptom()).harms and any(
            isinstance(fault, Birth) and fault.source != "input" for fault in self.trace.faults
        )
        return self.executable.reruns_exactly and not (is_hidden or has_streams or was_swallowed)

    @cached_property
    def harmless_ops(self) -> frozenset[str]:
        """The names of the ops that gave only harmless infinities and NaNs, such as a mask's."""
        trace, harmful = self.trace, set[str]()
        for dump in trace.dumps:
            if not trace.harmful_births.isdisjoint(dump.births):
                harmful.add(dump.node_name)
        return frozenset(d.node_name for d in trace.dumps if d.summary.non_finite) - harmful


class Result:
    """One run on the bench. It takes the cheapest way that answers the question put to it."""

    def __init__(self, bench: Bench, setup: Setup) -> None:
        self._bench, self.setup = bench, setup

    @cached_property
    def outcome(self) -> BenchRun:
        """Of the compiled step, which can take another batch, other variables and other draws."""
        assert not self.setup.changes_ops
        return self._bench.rerun(self.setup)

    @property
    def with_state(self) -> BenchRun:
        """The same, with the variables as the step left them, from which another can start."""
        return self._bench.rerun(self.setup, keeps_state=True)

    def tapped(self, taps: Sequence[Tap]) -> Tapped:
        return self._bench.tap(self.setup, taps)

    @property
    def is_sound(self) -> bool:
        """Whether no NaN, infinity or bad index did any harm."""
        return self._is_plainly_sound or (self._is_worth_a_replay and not self._faults_left)

    def cures(self, fault: Fault) -> bool:
        """Whether this fault of the unchanged step is gone. Others may be left."""
        if self._is_plainly_sound:
            return True
        if self._bench.is_long and not (self._reruns or self._bench.trace.rewritten):
            return self._skims_past(fault)
        return self._is_worth_a_replay and self._faults_left.isdisjoint(self._marks(fault))

    @property
    def largest_result(self) -> float:
        """The size of the largest number that the step returned, or 0 if that is not known."""
        outputs = self.outcome.outputs if self._reruns else self._skim.results or ()
        floats = (t for t in outputs if t is not None and t.dtype.is_floating)
        arrays = (as_real(tf_private.view(tensor)) for tensor in floats)
        return max((float(np.abs(a[np.isfinite(a)]).max(initial=0)) for a in arrays), default=0.0)

    def value_of(self, dump: Dump) -> Array | None:
        """What a tensor of the unchanged step is in this run, if the run gets that far."""
        skim = Skim(wanted=dump)
        self._bench.replay(self.setup, skim)
        return None if skim.value is None else tf_private.view(skim.value)

    @cached_property
    def trace(self) -> Trace:
        """A full replay of this run."""
        recorder = Recorder(budget=0)
        harms = self._bench.replay(self.setup, recorder)
        return recorder.trace(self._bench.trace.dumps[0].step, harms, rewritten=False)

    @property
    def ended_early(self) -> bool:
        """Whether an op could not take the change, so that the first fault was never reached."""
        first = min(fault.dump for fault in self._bench.trace.faults)
        return bool(self.trace.notes) and len(self.trace.dumps) <= first

    @cached_property
    def _reruns(self) -> bool:
        """Whether the compiled step can answer. If it finds no memory, the skim takes its place."""
        if self.setup.changes_ops or not self._bench.shows_its_faults_in_a_rerun:
            return False
        try:
            return self.outcome is not None
        except tf.errors.OpError:
            guard.logger.info("A step could not be rerun on the bench.", exc_info=True)
            return False

    @cached_property
    def _skim(self) -> Skim:
        skim = Skim(self._bench.harmless_ops)
        self._bench.replay(self.setup, skim)
        return skim

    @property
    def _is_plainly_sound(self) -> bool:
        if self._reruns:
            return self.outcome.symptom is None
        if self._bench.trace.rewritten:  # Op by op, the unchanged step is sound too.
            return False
        skim = self._skim
        return skim.results is not None and not (skim.done or skim.index_faults)

    def _skims_past(self, fault: Fault) -> bool:
        """Whether the first tensor that is not finite comes only after every run of this op."""
        dumps = self._bench.trace.dumps
        names = dumps[fault.dump].node_name, self._skim.first_bad
        own, bad = ([d.index for d in dumps if d.node_name == name] for name in names)
        return isinstance(fault, Birth) and bool(bad) and bad[0] > own[-1]

    @cached_property
    def _is_worth_a_replay(self) -> bool:
        """False if the quick run has shown that the step's only fault is still there."""
        trace = self._bench.trace
        if trace.rewritten or self._bench.is_long:
            return False
        firsts = [f for f in trace.faults if isinstance(f, Birth) and not f.parents]
        names = {trace.dumps[birth.dump].node_name for birth in firsts}
        is_whole = all(not birth.dropped and birth.source != "constant" for birth in firsts)
        if not (len(firsts) == len(names) == 1 and is_whole):
            return True
        if not self._reruns:
            return self._skim.first_bad not in names
        # A NaN of the batch may have hidden an infinity in it, which only a replay tells apart.
        symptom = self.outcome.symptom or Symptom()
        return symptom.may_be_harmless or firsts[0].source == "input"

    @cached_property
    def _faults_left(self) -> set[Hashable]:
        before = self._bench.trace
        if self.ended_early:
            return {mark for fault in before.faults for mark in self._marks(fault)}
        return {mark for fault in self.trace.faults for mark in self._marks(fault, self.trace)}

    def _marks(self, fault: Fault, trace: Trace | None = None) -> tuple[Hashable, Hashable]:
        """What a fault is known by in another replay: its op, and the place of that op."""
        node = (trace or self._bench.trace).dumps[fault.dump].node
        # A NaN and an infinity in one tensor of the batch are two faults.
        kind = fault.nan if isinstance(fault, Birth) and fault.source == "input" else None
        return (node.name, kind), (node.place, kind)
