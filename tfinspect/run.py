"""A run: the record, the ignored layers, and the findings that follow from both."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from tfinspect import diagnose, progress
from tfinspect.record import Call, Dump, Finding, NotKeptError, Source, Step, archive, layers, query
from tfinspect.record.edit import Edit, FixSearch
from tfinspect.record.printing import printable

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_FIELDS = operator.attrgetter(
    *("step_count", "restored", "changed_by", "stopped", "raised"),
    *("unwatched", "gaps", "spoilt_by", "unchecked", "interrupted", "concerns"),
)
"""The fields of a call that change while it runs, and that the view shows."""


class Run:
    """What one `capture`, `Callback`, `watch` or magic saw."""

    def __init__(self, source: Source, ignore: object = ()) -> None:
        self.source = source
        self.why_no_fix: str | None = None
        """Why the latest search for a fix gave no edit."""
        self._ignored = diagnose.ignore_entries(ignore)
        self._lock = threading.RLock()
        self._cached: tuple[Hashable, tuple[Finding, ...]] = (None, ())
        self._paths: tuple[object, int, frozenset[str]] = (None, 0, frozenset())

    @property
    def findings(self) -> list[Finding]:
        """Errors first, then in order of time. The first look replays the healthy steps."""
        self.source.resume()
        self.replay(self.steps)
        return self.known_findings

    @property
    def origin(self) -> Finding | None:
        """The earliest error of kind `non_finite`."""
        self._finish_interrupted()
        return self._known_origin()

    @property
    def ignored(self) -> tuple[str, ...]:
        """The layers whose infinities are intended. Assign to it to re-derive the findings."""
        return diagnose.resolved(self._ignored, self.calls)

    @ignored.setter
    def ignored(self, layers: object) -> None:
        self._ignored = diagnose.ignore_entries(layers)
        if not self.source.active:
            self.warn_of_unmatched()

    @property
    def unwatched(self) -> tuple[str, ...]:
        """A sentence for each thing that ran without being fully watched."""
        self.source.refresh()
        return diagnose.Coverage.of(self.calls).gaps

    @property
    def skipped(self) -> tuple[int, ...]:
        """The numbers of the steps that `on_error="skip"` undid."""
        self.source.refresh()
        return tuple(number for call in self.calls for number in call.skipped)

    @property
    def steps(self) -> list[Step]:
        """The recorded steps, in order of time."""
        self.source.refresh()
        return list(self.source.steps)

    def find(
        self,
        predicate: query.Predicate,
        first_n: int | None = None,
        exclude_node_names: query.NodeNames | None = None,
    ) -> list[Dump]:
        """The dumps for which `predicate(dump, tensor)` holds, in order of execution.

        As in tfdbg, a `first_n` of 0 or less means all, and `exclude_node_names` is a regular
        expression that is matched from the start of the name. Ignored layers are left out.
        `tensor` acts as a NumPy array, and its value is fetched only if the predicate uses it.
        """
        is_ignored = functools.cache(self.is_ignored)
        dumps = (d for step in self.steps for d in step.dumps if not is_ignored(d.layer_path))
        with progress.shown("searching the recorded steps"):
            return query.find(dumps, predicate, first_n, exclude_node_names)

    def to_frame(self, dumps: Iterable[Dump] | None = None) -> pd.DataFrame:
        """A pandas table with a row for each dump and its summary; by default, for all of them."""
        if dumps is None:
            dumps = (dump for step in self.steps for dump in step.dumps)
        return query.to_frame(dumps)

    def layers(self) -> pd.DataFrame:
        """A pandas table with a row for each layer at each recorded step, and each of `every`.

        It has statistics of the layer's output, and the size of its weights, gradient and update.
        After `tfinspect.compare`, it also has `difference` and `own_difference`.
        """
        self.measure_layers()
        frame = layers.to_frame(
            (call.kind, call.model, *pair)
            for call in self.calls
            for pair in sorted(call.layer_steps.copy().items())
        )
        for comparison in filter(None, (call.comparison for call in self.calls)):
            for column in ("difference", "own_difference"):
                by_path = {layer.path: getattr(layer, column) for layer in comparison.layers}
                frame[column] = frame["layer_path"].map(by_path)
        return frame

    def bad_samples(self) -> pd.DataFrame:
        """A pandas table of the errors' samples. After `tfinspect.scan`, it has all of them."""
        self._finish_interrupted()
        return diagnose.samples.to_frame(self.known_errors)

    def save(self, path: archive.PathLike) -> None:
        """Write the run to one file for `tfinspect.load`. A failed write leaves the old file whole.

        Every summary is saved, and as many values as `memory` allows, nearest the origin first.
        """
        self._finish_interrupted()
        self.write(path)

    def restore(self, step: Step | int | None = None, *, into: Any = None) -> None:
        """Put back the weights and optimizer state from before a recorded step.

        The default is the origin's step or, after divergence, the last one before it began. With
        `into` they go into that model, so that training can resume where it broke.
        """
        self._finish_interrupted()
        target = self.restore_target() if step is None else self._recorded(step)
        if target is None and (origin := self._known_origin()):
            if origin.recorded is None or self.source.can_restore(origin.recorded) or into:
                raise ValueError("No good weights were kept, so there are none to go back to.")
            target = origin.recorded  # The source says why it cannot be restored.
        if target is None:
            raise ValueError(
                "This run has no origin to go back to. Pass one of `run.steps` to restore()."
            )
        if into is None:
            self.source.restore(target)
        else:
            from tfinspect.api import retry

            retry.restore_into(target, into)

    def retry(self, model: Any, step: Step | int | None = None) -> Run:
        """A new run of one recorded step, by default the origin's, through a mended model.

        It gets the step's batch and the state from before it, and `model` is not changed. If the
        new `origin` is `None`, the fix works on the very step that failed.
        """
        from tfinspect.api import retry

        self._finish_interrupted()
        target = self._failed_step() if step is None else self._recorded(step)
        if target is None:
            raise ValueError("No step of this run failed. Pass one of `run.steps` to retry().")
        with progress.shown(f"retrying step {target.number}"):
            return retry.retry(target, model, self.ignored)

    def find_fix(self, model: Any = None) -> Edit | None:
        """An edit to your source that was tried on the origin's step, and cures it.

        If there is none, it prints why, and keeps that in `why_no_fix`. A loaded run needs the
        `model`. It writes no file, and leaves the model and its code as they were.
        """
        doing = ["looking for a fix"]
        with progress.shown(lambda: doing[-1]):
            edit, reason = self.search_fix(model, doing.append)
        if reason is not None:
            print(printable(f"tfinspect found no fix. {reason}"), file=sys.stderr)
        return edit

    def __str__(self) -> str:
        return self.describe(self.findings)

    def __repr__(self) -> str:
        self.source.refresh()
        return self.describe(self.known_findings)

    def _ipython_display_(self) -> None:
        from tfinspect import inspector

        self.source.refresh()
        inspector.show(self)

    # The rest serves the other parts of the package and is not part of the public API.

    @property
    def calls(self) -> list[Call]:
        return list(self.source.calls)

    @property
    def known_findings(self) -> list[Finding]:
        """The findings that need no further replay. All errors are among them. Runs nothing."""
        steps = [step for step in self.source.steps if self.source.is_replayed(step)]
        with self._lock:
            revision = self.revision
            if self._cached[0] != revision:
                found = diagnose.findings(self.calls, steps, self.is_ignored)
                self._cached = (revision, tuple(found))
            return list(self._cached[1])

    @property
    def known_errors(self) -> list[Finding]:
        return [finding for finding in self.known_findings if finding.severity == "error"]

    @property
    def lead(self) -> Finding | None:
        """The error to show first: the origin, if there is one. Never replays."""
        return diagnose.lead(self.known_findings)

    @property
    def headline(self) -> diagnose.Headline:
        """The run's state in one line, from the findings so far and from what was watched."""
        return diagnose.headline(self.known_findings, self.calls, self.source.active)

    @property
    def outcomes(self) -> list[str]:
        """A line for each call that was stopped, restored, skipped in or ended by an exception."""
        return diagnose.outcomes(self.calls)

    @property
    def revision(self) -> Hashable:
        """Changes whenever anything that the view shows may have changed. Cheap."""
        source = self.source
        measured = (list(call.layer_steps) for call in source.calls)
        return (
            self.ignored,
            source.active,
            tuple(
                (step.order, step.symptom is None, source.is_replayed(step))
                for step in source.steps
            ),
            tuple(
                (*_SHOWN_FIELDS(call), len(call.skipped), len(call.validation_losses))
                for call in source.calls
            ),
            tuple((len(steps), max(steps, default=0)) for steps in measured),
        )

    def search_fix(
        self, model: Any = None, on_progress: Callable[[str], None] | None = None
    ) -> FixSearch:
        """As `find_fix`, but it prints nothing. `on_progress` may raise to end the search."""
        from tfinspect.api import fixes

        found = fixes.search(self, model, on_progress or (lambda doing: None))
        self.why_no_fix = found.reason
        return found

    def errors_in(self, step: Step) -> list[Finding]:
        """The errors of one replayed step, even if an earlier step has them too."""
        return [error for error, _ in diagnose.errors(step, self.is_ignored)]

    def measure_layers(self) -> None:
        """Add the recorded steps to their calls' `layer_steps`. Each is run again for it, once."""
        for step in self.steps:
            self.source.measure_layers(step)

    def write(self, path: archive.PathLike) -> None:
        """Save the record as it stands."""
        origins = [error.dump for error in self.known_errors if error.dump]
        starts = list(filter(None, (self._failed_step(), self.restore_target())))
        with progress.shown("saving the run"):
            for step in list(self.source.steps):
                self.source.measure_layers(step)
            archive.save(self.source, self.ignored, path, origins, starts)

    def is_ignored(self, layer_path: str | None) -> bool:
        key = self._ignored, sum(len(call.layers) for call in self.source.calls)
        if self._paths[0] is not key[0] or self._paths[1] != key[1]:
            self._paths = (*key, diagnose.ignored_paths(self.ignored, self.calls))
        return layer_path in self._paths[2]

    def warn_of_unmatched(self) -> None:
        diagnose.warn_of_unmatched(self.ignored, self.calls)

    def describe(self, findings: Iterable[Finding], told: Container[object] = ()) -> str:
        """The verdict as text, with only these findings, and without the outcomes in `told`."""
        head = diagnose.headline(self.known_findings, self.calls)
        return diagnose.report(list(findings), self.calls, head, told)

    def set_ignored(self, layer_path: str, ignored: bool) -> None:
        """Flip one layer's switch, and leave its siblings as they are."""
        self._ignored = diagnose.with_switch(self.ignored, self.calls, layer_path, ignored)

    def restore_target(self) -> Step | None:
        """The step that `restore()` goes back to by default."""
        origin = self._known_origin()
        if origin is None or origin.step is None:
            return None
        alike = (c for c in self.calls if (c.model, c.kind) == (origin.model, origin.call))
        unrecorded = (c for c in alike if c.spoilt_by or c.interrupted)
        call = origin.recorded.owner if origin.recorded else next(unrecorded)
        number = call.last_good.get(origin.step)
        return next((s for s in self.source.steps if s.owner is call and s.number == number), None)

    def _failed_step(self) -> Step | None:
        return lead.recorded if (lead := self.lead) else None

    def _known_origin(self) -> Finding | None:
        return next((error for error in self.known_errors if error.kind == "non_finite"), None)

    def _finish_interrupted(self) -> None:
        """Check the latest steps, and finish a search for a faulty one that was interrupted."""
        self.source.resume()
        self.source.refresh()

    def replay(self, steps: Iterable[Step]) -> None:
        """Replay those of the steps that have not been, so that their findings are known."""
        for step in steps:
            # If another thread is training, this step's findings come later.
            with contextlib.suppress(NotKeptError):
                self.source.trace(step)

    def _recorded(self, step: Step | int) -> Step:
        steps = self.steps
        if isinstance(step, Step):
            if step not in steps:
                raise ValueError(f"{step!r} belongs to another run.")
            return step
        training = [s for s in steps if s.call in ("fit", "function")] or steps
        for candidate in reversed(training):
            if candidate.number == step:
                return candidate
        numbers = sorted({candidate.number for candidate in training})
        raise ValueError(
            f"Step {step!r} was not recorded; these were: {numbers}. Ask for more with `steps=`."
        )


def load(path: archive.PathLike, *, max_bytes: int = archive.MAX_BYTES) -> Run:
    """Open a saved run. This needs no TensorFlow, and runs no code from the file.

    Raises `ValueError` for a file that is damaged, foreign, of a newer format, or larger than
    `max_bytes` when unpacked.
    """
    from tfinspect import history  # It imports this module.

    with progress.shown("loading the run"):
        run = Run(*archive.load(path, max_bytes))
    history.add(run)
    return run
