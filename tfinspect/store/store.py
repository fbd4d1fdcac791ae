"""The source of a live run: its calls, and the replays and restores of its recorded steps."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from tfinspect import guard, progress
from tfinspect.execute import batch
from tfinspect.execute.variables import State, Weights
from tfinspect.experiment.measure import measure_layers
from tfinspect.private import tf_private
from tfinspect.record import Array, Call, Dump, NotKeptError, Start, Step, Trace
from tfinspect.record.layers import LayerStep
from tfinspect.record.scan import OnProgress
from tfinspect.store.kept import Kept
from tfinspect.store.shelf import Shelf
from tfinspect.store.subjects import Subjects


class OpenCall(Protocol):
    """A call that may still get steps, or whose last steps are still to be checked."""

    thread: int

    @property
    def running(self) -> bool:
        """Whether its thread is inside it now."""

    @property
    def active(self) -> bool:
        """Whether it is running, or more steps are expected soon."""

    def refresh(self) -> None: ...

    def resume(self) -> None: ...


class Rescanner(Protocol):
    """Scans the data of one call."""

    @property
    def obstacle(self) -> str | None: ...

    def keep_pipeline(self) -> None: ...

    def __call__(self, on_progress: OnProgress, start: State | None) -> Any: ...


class Store:
    """The `Source` behind a live run. A `Recording` puts the calls and steps in."""

    def __init__(self, memory: int, calls: Sequence[Call], open_calls: Sequence[OpenCall]) -> None:
        self.memory, self.calls, self.shelf = memory, calls, Shelf(memory)
        self.subjects = Subjects()
        self._open = open_calls
        self._restored: dict[Call, tuple[Weights, object]] = {}
        """For each call whose weights are still as they were put back, their fingerprint."""
        self._rescans: WeakKeyDictionary[Call, Rescanner] = WeakKeyDictionary()
        self._replaying = threading.RLock()

    @property
    def steps(self) -> Sequence[Step]:
        return [kept.step for kept in self.shelf.all()]

    @property
    def active(self) -> bool:
        return any(call.active for call in tuple(self._open))

    @property
    def is_in_call(self) -> bool:
        """Whether any thread is inside a watched call now."""
        return any(call.running for call in tuple(self._open))

    def refresh(self) -> None:
        for call in tuple(self._open):
            call.refresh()
        if not any(call.running for call in tuple(self._open)):
            self._notice_changed_weights()

    def _notice_changed_weights(self) -> None:
        for call, (weights, fingerprint) in list(self._restored.items()):
            if weights.exist and weights.fingerprint() != fingerprint:
                call.changed_by = call.changed_by or "later code"
                self._restored.pop(call, None)

    def resume(self) -> None:
        for call in tuple(self._open):
            call.resume()

    def is_replayed(self, step: Step) -> bool:
        kept = self.shelf.get(step)
        return kept is not None and kept.trace is not None

    def trace(self, step: Step) -> Trace:
        kept = self._find(step)
        if kept.trace is not None:
            return kept.trace
        self._refuse_during_call(f"Step {step.number} can be replayed")
        with self._replaying, progress.shown(f"replaying step {step.number}"):
            trace = kept.trace or kept.replay(self.shelf.room_for_values())
            self.shelf.trim_values(newest=kept)
        return trace

    def would_recompute(self, dump: Dump) -> bool:
        return self._find(dump.step).value(dump) is None and not self._runs_elsewhere()

    def tensor(self, dump: Dump) -> Array:
        kept = self._find(dump.step)
        if (array := kept.value(dump)) is not None:
            return array
        self._refuse_during_call("This value was not kept. It can be recomputed")
        with self._replaying, progress.shown(f"recomputing {dump.tensor_name}"):
            array = kept.recompute(dump, self.shelf.room_for_values())
            self.shelf.trim_values(newest=kept)
        return array

    def batch(self, step: Step) -> Any:
        with self._replaying:
            return batch.as_arrays(self._find(step).snapshot.batch)

    def tensors_of(self, step: Step) -> Any:
        """The step's batch as the step received it, with `None` for what is no value."""
        with self._replaying:
            return self._find(step).snapshot.batch

    def start(self, step: Step) -> Start:
        with self._replaying:
            kept = self._find(step)
            snapshot = kept.snapshot
        drawn = (snapshot.draws.get(tap) for tap in kept.executable.random_draws)
        values = {path: tf_private.view(value) for path, value in snapshot.before_step.items()}
        return Start(values, list(map(tf_private.view, batch.tensors_in(list(drawn)))))

    def measure_layers(self, step: Step) -> None:
        kept = self.shelf.get(step)
        if kept is None or step.number in step.owner.layer_steps or self._runs_elsewhere():
            return
        with self._replaying, progress.shown(f"measuring the layers at step {step.number}"):
            measured = guard.optional(lambda: measure_layers(kept.executable, kept.snapshot), None)
        if measured is not None:
            self.add_layer_step(step.owner, step.number, measured)

    def add_layer_step(self, call: Call, number: int, measured: LayerStep) -> None:
        """Statistics get a quarter of `memory`. Beyond that, every second old step goes."""
        call.layer_steps[number] = measured
        self.shelf.set_aside += measured.size
        while self.shelf.set_aside > self.memory // 4:
            recorded = {(step.owner, step.number) for step in self.steps} | {(call, number)}
            held = [(each, n) for each in self.calls for n in sorted(each.layer_steps)]
            spare = [key for key in held if key not in recorded]
            for each, n in spare[1 : len(spare) // 2 + 1 : 2] or spare[:1]:
                del each.layer_steps[n]
            self.shelf.set_aside = sum(s.size for c in self.calls for s in c.layer_steps.values())
            if not spare:
                break

    def note_rescan(self, call: Call, rescan: Rescanner) -> None:
        self._rescans[call] = rescan

    def keep_pipeline(self, call: Call) -> None:
        """At a call's end: if it failed, see to it that its pipeline can still be scanned."""
        if call in self._rescans and any(kept.step.symptom for kept in self.shelf.of(call)):
            guard.optional(self._rescans[call].keep_pipeline, None)

    def can_scan(self, step: Step) -> bool:
        return step.owner in self._rescans and self._rescans[step.owner].obstacle is None

    def scan(self, step: Step, on_progress: OnProgress) -> Any:
        if step.owner not in self._rescans:
            raise NotKeptError(
                "This call's data is not known. Call tfinspect.scan(model, x, y) yourself."
            )
        self._refuse_during_call("The data can be scanned")
        number = step.owner.last_good.get(step.number)
        with self._replaying:
            good = (kept for kept in self.shelf.of(step.owner) if kept.step.number == number)
            start = next((kept.snapshot.before_step for kept in good), None)
        return self._rescans[step.owner](on_progress, start)

    def can_restore(self, step: Step) -> bool:
        kept = self.shelf.get(step)
        return kept is not None and kept.weights.exist

    def has_trained_since(self, step: Step) -> bool:
        with self._replaying:
            kept = self._find(step)
            return kept.weights.have_trained_since(kept.snapshot.before_step)

    def are_weights_ruined(self, step: Step) -> bool:
        weights = self._find(step).weights
        return not weights.are_sound(weights.read())

    def note_weights(self, call: Call) -> None:
        """Remember the restored weights as they are now, to notice when they change."""
        if call in self._restored:
            weights = self._restored[call][0]
            self._restored[call] = weights, weights.fingerprint()

    def restore(self, step: Step) -> None:
        if any(call.running for call in tuple(self._open)):
            raise RuntimeError("Cannot restore weights while a watched call is running.")
        if not self.can_restore(step):
            raise NotKeptError(
                f"There is nothing to restore for step {step.number}: "
                "its model has no weights, or no longer exists."
            )
        self.refresh()
        self.put_back(step)

    def put_back(self, step: Step) -> None:
        """Write a step's variables. The record says so only if they then read as sound."""
        with self._replaying:
            kept = self._find(step)
            kept.weights.write(kept.snapshot.before_step)
        call, weights = step.owner, kept.weights
        call.restored = step.number if weights.are_sound(weights.read()) else None
        call.changed_by = None
        self._restored[call] = weights, weights.fingerprint()

    def retire(self) -> None:
        if not self.active:
            self.refresh()
            with self._replaying:
                self.shelf.retire()

    def _find(self, step: Step) -> Kept:
        if (kept := self.shelf.get(step)) is None:
            raise NotKeptError(f"Step {step.number} has made way for a later one.")
        return kept

    def _runs_elsewhere(self) -> bool:
        return any(c.running and c.thread != threading.get_ident() for c in tuple(self._open))

    def _refuse_during_call(self, what: str) -> None:
        if self._runs_elsewhere():
            raise NotKeptError(f"{what} once the running call has ended.")
