"""See to it that checkpoints, and the model once its call has ended, get sound weights."""

from tfinspect import guard
from tfinspect.execute.variables import State, differ
from tfinspect.monitor.monitor import Monitor
from tfinspect.monitor.recording import Recording
from tfinspect.record import Call


class GoodWeights:
    """Mends one call's variables outside its steps. The driver says when it may."""

    def __init__(self, recording: Recording, call: Call, monitor: Monitor) -> None:
        self._recording, self._call, self._monitor = recording, call, monitor
        self._left_by_stop: State | None = None
        self._has_warned = False

    def swap_in(self, replaced: State) -> None:
        """Put the last good values in the place of ruined ones, for a checkpoint.

        The values that make way go into `replaced` first, so that they can always come back.
        """
        variables, paths = self._monitor.variables, self._monitor.ruined_now()
        if not paths or (found := self._recording.last_good_state(self._call)) is None:
            return
        number, good = found
        # Weights that train on beside a NaN statistic are worth more than older ones.
        if not all(variables[path].use.is_buffer for path in paths):
            paths = [path for path in variables if not variables[path].use.by_metric]
        paths = [path for path in paths if path in good]
        replaced.update(variables.read(paths))
        self._monitor.write_unheard({path: good[path] for path in paths})
        if not self._has_warned:
            self._has_warned = True
            guard.warn(
                f'tfinspect: "{self._call.model}" has non-finite weights, so its checkpoints get '
                f'the values from before step {number}. With on_error="continue" they do not.'
            )

    def note_stop(self) -> None:
        """The fit has been stopped, with the weights that it is to end with."""
        self._left_by_stop = self._monitor.variables.weakly().read()

    def undo_keras_writes(self) -> None:
        """Keep the weights as a stop left them, unless a callback has put sound ones there.

        With `use_ema`, Keras ends a fit by writing the averages over the weights, and before the
        first update those are all 0.
        """
        if (left := self._left_by_stop) is None:
            return
        ledger, variables = self._monitor.ledger, self._monitor.variables
        now = variables.read(ledger.touched.intersection(left))
        changed = [path for path, value in now.items() if differ(value, left[path])]
        if variables.weakly().are_sound(now):
            for path in changed:
                if variables[path].use.role == "weight" and ledger.callback_of(path):
                    self._recording.update(self._call, changed_by=ledger.callback_of(path))
            changed = [path for path in changed if not ledger.callback_of(path)]
        self._monitor.write_unheard({path: left[path] for path in changed})

    def check_outside_writes(self, may_restore: bool) -> None:
        """Callbacks run after the last step, and even after a stop."""
        call, weights = self._call, self._monitor.variables.weakly()
        self._recording.note_spoilt(call, self._monitor.ledger.spoilt(call.step_count))
        if may_restore and call.spoilt_by and not weights.are_sound(weights.read()):
            self._recording.go_back(call, call.step_count - 1)
