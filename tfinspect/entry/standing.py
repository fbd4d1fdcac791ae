"""Watch every Keras call until further notice, as `%tfinspect --on` does."""

from tfinspect import history
from tfinspect.entry.session import Watcher
from tfinspect.monitor.recording import Recording
from tfinspect.options import Options


class Standing(Watcher):
    """Makes a run of each call, for as long as it is on."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._latest: Recording | None = None

    def recording(self, on_batch: bool) -> Recording:
        if on_batch and self.loops:
            return next(iter(self.loops.values())).recording
        # A loop of healthy predictions must not push the runs that matter out of the history.
        latest = self._latest
        idle = latest and not latest.has_open_calls and not latest.run.known_errors
        if latest and idle and all(call.kind != "fit" for call in latest.run.calls):
            history.forget(latest.run)
        self._latest = Recording(self._options)
        return self._latest

    def owns(self, recording: Recording) -> bool:
        return True

    def start(self) -> None:
        self.switch_on(outermost=True)

    def end_cell(self) -> None:
        self.end_loops()

    def stop(self) -> None:
        self.switch_off()
