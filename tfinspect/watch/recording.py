"""One run in the making: its calls, and what is said and saved as each of them ends."""

import sys
from collections.abc import Callable, Hashable

from tfinspect import history
from tfinspect.record import Call
from tfinspect.run import Run
from tfinspect.watch.guard import warn
from tfinspect.watch.monitor import Monitor
from tfinspect.watch.options import Options
from tfinspect.watch.store import Store


class Recording:
    def __init__(self, options: Options, on_error: Callable[[Run], None] | None) -> None:
        """`on_error` takes the place of printing."""
        self.options = options
        self.store = Store(options.memory)
        self.run = Run(self.store, options.ignore)
        self._on_error = on_error
        self._told: set[Hashable] = set()
        history.add(self.run)

    def monitor(self, call: Call) -> Monitor:
        self.store.calls.append(call)
        return Monitor(self.run, self.store, call, self.options)

    def report(self) -> None:
        """Tell of errors that are new, and save the run if that was asked for."""
        try:
            new = [f for f in self.run.known_errors if (f.title, f.recorded) not in self._told]
            self._told.update((finding.title, finding.recorded) for finding in new)
            if new and self._on_error is not None:
                self._on_error(self.run)
            elif new:
                print(self.run.describe(new), file=sys.stderr)
            if self.options.save_to is not None:
                self.run.save(self.options.save_to)
        except Exception as error:
            warn(f"tfinspect could not report or save this run. {type(error).__name__}: {error}")

    def finish(self) -> None:
        try:
            self.run.warn_of_unmatched()
        except Warning as warning:  # Warnings are errors here.
            print(warning, file=sys.stderr)
