"""Watch every Keras call until further notice, as `%tfinspect --on` does."""

import keras

from tfinspect import history
from tfinspect.calls.keras_call import KerasCall
from tfinspect.hooks import checkpoints, keras_calls, own_code
from tfinspect.hooks.session import Watcher
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options
from tfinspect.record import CallKind
from tfinspect.run import Run


class Standing(Watcher):
    """Makes a run of each call, for as long as it is on. It leaves eager code alone."""

    patches = (checkpoints.patch, own_code.functions)

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._latest: Recording | None = None
        self._in_cell: dict[tuple[int, CallKind], Recording] = {}
        """This cell's latest evaluation and prediction of each model, by the model's `id`."""

    def call_for(self, model: keras.Model, kind: CallKind, on_batch: bool) -> KerasCall:
        """Once an evaluate or a predict has failed, the cell's further ones count in its run."""
        if on_batch or kind == "fit" or keras_calls.innermost():
            return super().call_for(model, kind, on_batch)
        with self._lock:
            self._in_cell = {k: r for k, r in self._in_cell.items() if history.number_of(r.run)}
            recording = self._in_cell.get((id(model), kind))
            if recording is None or not recording.run.known_errors:
                recording = self._in_cell[id(model), kind] = self.recording(on_batch)
        history.come_forward(recording.run)
        return KerasCall(recording, model, kind)

    def recording(self, on_batch: bool) -> Recording:
        if on_batch and self.loops:
            return next(iter(self.loops.values())).recording
        # A loop of healthy predictions must not push the runs that matter out of the history.
        latest = self._latest
        if latest and not latest.has_open_calls and _is_trivial(latest.run):
            history.forget(latest.run)
        self._latest = Recording(self._options)
        return self._latest

    def owns(self, recording: Recording) -> bool:
        return True

    def start(self) -> None:
        self.switch_on(outermost=True)

    def end_cell(self) -> None:
        self._in_cell = {}
        self.end_loops()

    def stop(self) -> None:
        self.switch_off()


def _is_trivial(run: Run) -> bool:
    return not run.known_errors and all(call.kind != "fit" for call in run.calls)
