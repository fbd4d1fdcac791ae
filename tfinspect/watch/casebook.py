"""Replay a call's faulty steps, and record each fault the first time that it is seen."""

from collections.abc import Mapping
from functools import partial

from tfinspect.record import Call, Step, Symptom
from tfinspect.run import Run
from tfinspect.watch import evidence, locate
from tfinspect.watch.guard import Guard
from tfinspect.watch.kept import Kept, Replayed
from tfinspect.watch.repeats import Repeats, fault_key
from tfinspect.watch.samples import Data
from tfinspect.watch.store import Store
from tfinspect.watch.symptoms import Tick
from tfinspect.watch.variables import State, Variable


class Casebook:
    def __init__(self, run: Run, store: Store, call: Call, known: Mapping[int, Variable]) -> None:
        self.data: Data | None = None
        self.ruined: Step | None = None
        """The first step after which the weights were of no use."""
        self.errors = 0
        self.repeats = Repeats(call)
        self._run, self._store, self._call, self._known = run, store, call, known

    def kept(self, tick: Tick, symptom: Symptom | None, before: State) -> Kept:
        step = Step(self._store, self._call, tick.number, tick.epoch, symptom, order=tick.order)
        return Kept(step, tick.job, before, self._known)

    def enter(self, tick: Tick, symptom: Symptom, before: State) -> None:
        kept = self.kept(tick, symptom, before)
        try:
            replayed = self._replay(kept, tick, symptom, before)
        except KeyboardInterrupt:
            self._store.add(kept)  # It is replayed when it is next looked at.
            raise
        trace = replayed.trace
        if symptom.raised and not (trace.index_faults or trace.notes):
            return
        ruins = any(harm.ruins for harm in symptom.harms)
        kept.fault = fault_key(tick.signature, symptom, trace)
        if not self.repeats.is_new(tick.number, tick.signature, kept.fault, ruins):
            self.ruined = self.ruined or (kept.step if ruins else None)
            return
        attach = partial(evidence.attach, trace, tick.job.parts, self.data, tick.first_row)
        replayed.trace = Guard.optional(attach) or trace
        kept.replayed = replayed
        self._store.add(kept)
        self.errors += 1
        for finding in self._run.known_errors:
            if finding.recorded is kept.step:
                if finding.diverged_at is not None:
                    self._store.promote(self._call, finding.diverged_at)
                ruins = ruins or finding.phase == "weights"
        if ruins:
            self.ruined = self.ruined or kept.step

    def _replay(self, kept: Kept, tick: Tick, symptom: Symptom, before: State) -> Replayed:
        """The graph as written comes first. Only if that is harmless do compiled values help."""
        room = self._store.room_for_values()
        as_written = kept.replay(room)
        if not symptom.harms or as_written.trace.reproduces(symptom):
            return as_written
        compiled = Guard.optional(partial(locate.compiled_values, tick.job, before))
        if compiled:
            fresh_draws = kept.known
            kept.known = dict(fresh_draws)
            kept.known.update(compiled.items())
            as_compiled = kept.replay(room, rewritten=True)
            if as_compiled.trace.reproduces(symptom):
                return as_compiled
            kept.known = fresh_draws
        return as_written
