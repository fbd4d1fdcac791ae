"""Tell the user of a run's findings, each once: print them, raise them, and save the run."""

import itertools
import sys
import time
import weakref
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import NamedTuple

from tfinspect import guard, history
from tfinspect.errors import NumericError
from tfinspect.execute import batch
from tfinspect.options import DEFAULT_MEMORY, Options
from tfinspect.record import Call, Finding, archive
from tfinspect.run import Run
from tfinspect.store.kept import Kept
from tfinspect.store.store import Store

_SECONDS_PER_OP = 3e-4
_SECONDS_PER_BYTE = 4e-9
_TURNS_PER_LOOP = 20
_STEADY_GAIN = 10
"""A replay's cost is estimated by these, before it runs."""
_FREE_SECONDS, _FREE_FRACTION = 1.0, 0.02
"""An unasked replay may take so long, or this fraction of its call's time if that is more."""
_UNLOOKED = "There may be more warnings. print(run) replays the healthy steps to look for them."


class Reporter:
    """Speaks for one run. A quiet one prints nothing, and leaves it to its maker to show it."""

    def __init__(self, store: Store, run: Run, options: Options, quiet: bool) -> None:
        self.has_news = False
        """Whether an error may have come since the last report."""
        self._store, self._run, self._options, self._quiet = store, run, options, quiet
        self._told: set[Hashable] = set()
        self._has_printed = self._left_unlooked = False

    def report(self, prints: bool = True) -> None:
        """Tell of new errors, with the run's warnings, and save the run if that was asked for."""
        self.has_news = False
        with _Reporting():
            if errors := self._take_untold("error"):
                self._show(errors, prints)
            elif prints:
                self._print_outcomes()
        self._save()

    def report_midway(self) -> None:
        """The same while a call goes on. A notebook shows the run once the call has ended."""
        if history.shows_errors():
            self.has_news = False
            self._save()
        else:
            self.report()

    def report_warnings(self) -> None:
        """Look for warnings, and print those that are new."""
        if not self._quiet:
            with _Reporting():
                if warnings := self._new_warnings():
                    self._print(warnings)

    def finish(self, replays: bool = True) -> None:
        """The block, or a callback's call, has ended."""
        if replays:
            self.report_warnings()
        self._print_outcomes()
        try:
            self._run.warn_of_unmatched()
        except Warning as warning:  # Warnings are errors here.
            print(warning, file=sys.stderr)

    def error(self, call: Call | None = None) -> NumericError | None:
        """For `on_error="raise"`: the exception for new errors, to end `call`. Saves the run."""
        if self._options.on_error != "raise" or not (errors := self._take_untold("error")):
            return None
        self.has_news = False
        if call is not None:
            call.raised = NumericError.__name__
        warnings: list[Finding] = guard.optional(self._new_warnings, [])
        verdict = self._run.describe([*errors, *warnings])
        self._save()
        if not self._quiet:
            history.announce_error(self._run)
        return NumericError(verdict, errors[0], self._run)

    def _show(self, errors: list[Finding], prints: bool) -> None:
        if prints and not self._quiet:
            history.come_forward(self._run)
            if not history.announce_error(self._run):
                self._print([*errors, *self._new_warnings()])

    def _take_untold(self, severity: str) -> list[Finding]:
        found = (finding for finding in self._run.known_findings if finding.severity == severity)
        new = [finding for finding in found if _key(finding) not in self._told]
        self._told.update(map(_key, new))
        return new

    def _new_warnings(self) -> list[Finding]:
        """Most warnings take a replay of a healthy step, which an interrupt must not wait for."""
        calls = self._run.calls
        if not any(call.interrupted or call.raised == "KeyboardInterrupt" for call in calls[-2:]):
            trained = {call.model for call in calls if call.trains}
            healthy = (kept for kept in self._store.shelf.all() if kept.step.symptom is None)
            latest = {kept.step.owner: kept for kept in healthy if _is_worth_a_look(kept, trained)}
            waiting = [kept for kept in latest.values() if kept.trace is None]
            # A replay holds several copies of the variables.
            small = (k for k in waiting if k.size <= max(self._options.memory, DEFAULT_MEMORY))
            self._run.replay(kept.step for kept in small if _is_quick_to_replay(kept))
            self._left_unlooked = any(kept.trace is None for kept in waiting)
        return self._take_untold("warning")

    def _print(self, findings: list[Finding]) -> None:
        self._has_printed = True
        print(self._run.describe(findings, self._told), file=sys.stderr)
        self._told.update(self._run.outcomes)
        if self._left_unlooked and _UNLOOKED not in self._told:
            self._told.add(_UNLOOKED)
            print(_UNLOOKED, file=sys.stderr)

    def _print_outcomes(self) -> None:
        """What became of the calls since a verdict was printed in their midst."""
        if self._has_printed and not any(call.unchecked for call in self._run.calls):
            for line in self._run.outcomes:
                if line not in self._told:
                    self._told.add(line)
                    print(f"tfinspect: {line}", file=sys.stderr)

    def _save(self) -> None:
        if self._options.save_to is not None:
            with _Reporting():
                _save_beside_errors(self._run, self._options.save_to)


def _is_worth_a_look(kept: Kept, trained: Collection[str]) -> bool:
    """Whether to replay a healthy step unasked. `trained` names the models that have trained.

    Predictions are often many and quick, so a replay would slow them, and an evaluation shows
    little that its model's training did not. A compiled step that cannot be rerun may have side
    effects, as a `py_function` in a loop has.
    """
    call, executable = kept.step.owner, kept.executable
    if executable.is_compiled and not executable.can_rerun:
        return False
    has_loss = bool(call.losses) and call.model not in trained
    return call.kind != "predict" and not call.validation and (call.trains or has_loss)


def _is_quick_to_replay(kept: Kept) -> bool:
    places, began = kept.executable.program.places, kept.step.owner.began
    in_loops = sum(not place.direct for place in places)
    ops = len(places) - in_loops + in_loops * _TURNS_PER_LOOP
    if in_loops:
        # A loop mostly runs along an axis of the batch, and most of a long one at full speed.
        tensors = batch.tensors_in(kept.snapshot.batch)
        longest = max((length for tensor in tensors for length in tensor.shape[1:]), default=0)
        ops += in_loops * longest // _STEADY_GAIN
    allowed = max(_FREE_SECONDS, _FREE_FRACTION * (time.time() - (began or time.time())))
    return ops * _SECONDS_PER_OP + kept.size * _SECONDS_PER_BYTE <= allowed


def _key(finding: Finding) -> Hashable:
    if finding.severity == "error":
        return finding.title, finding.model, finding.recorded
    return finding.kind, finding.model, finding.layer_path, finding.site


class _Reporting(guard.Guard):
    """In this block an exception becomes a warning, since a full disk must not end the training."""

    def __init__(self) -> None:
        super().__init__(
            lambda reason: guard.warn(f"tfinspect could not report or save this run. {reason}")
        )

    def _log(self, error: Exception) -> None:
        guard.logger.warning("A run could not be reported or saved.", exc_info=error)


class _Saved(NamedTuple):
    """What a file holds, as far as is needed to tell whether it may be replaced."""

    stamp: tuple[int, int]
    """The file's time and size."""
    errors: frozenset[str | None]
    """The phases of its run's errors."""
    run: "weakref.ref[Run] | None" = None
    """The run of this process that wrote it."""


_saved: dict[Path, _Saved] = {}
_said_to_be_kept: set[tuple[Path, tuple[int, int]]] = set()


def _save_beside_errors(run: Run, path: Path) -> None:
    """Save a run, but replace neither another run's error nor a file that is no saved run.

    A run with an error of its own takes the name, and the earlier error moves to `nan.1.ext`. Any
    other run goes to `nan.latest.ext`. Weights that were bad from the start are no error of a
    run's own: they are what the earlier error left behind.
    """
    phases = frozenset(error.phase for error in run.known_errors)
    unimportant: set[str | None] = set()
    while path.exists() and path.stat().st_size:
        old = _content(path)
        if old and (old.errors <= unimportant or (old.run and old.run() is run)):
            break
        if old and phases - {"weights"}:
            numbered = (_sibling(path, str(number)) for number in itertools.count(1))
            aside = path.rename(next(other for other in numbered if not other.exists()))
            print(f"tfinspect moved the earlier error in {path} to {aside}.", file=sys.stderr)
            break
        kept, path, unimportant = (path, _stamp(path)), _sibling(path, "latest"), {"weights"}
        if kept not in _said_to_be_kept:
            _said_to_be_kept.add(kept)
            reason = "holds an earlier error" if old else "is not a saved run"
            print(f"tfinspect saves to {path}, as {kept[0]} {reason}.", file=sys.stderr)
    run.write(path)
    _saved[path] = _Saved(_stamp(path), phases, weakref.ref(run))


def _content(path: Path) -> _Saved | None:
    """`None` for a file that cannot be opened as a run."""
    if path not in _saved or _saved[path].stamp != _stamp(path):
        try:
            errors = Run(*archive.load(path, archive.MAX_BYTES)).known_errors
        except ValueError:
            return None
        _saved[path] = _Saved(_stamp(path), frozenset(error.phase for error in errors))
    return _saved[path]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def _sibling(path: Path, word: str) -> Path:
    return path.with_name(f"{path.stem}.{word}{path.suffix}")
