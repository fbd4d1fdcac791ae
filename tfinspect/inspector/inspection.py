"""What is being looked at in one run. Every view of that run shares it."""

import threading
import uuid
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from tfinspect import history
from tfinspect.inspector.filter import Filter
from tfinspect.inspector.outline import Outline
from tfinspect.inspector.search import Search
from tfinspect.inspector.switches import Switches
from tfinspect.inspector.tree import Tree
from tfinspect.record import Call, Dump, Finding, Step
from tfinspect.run import Run


class Inspection:
    """Hold `lock` around every use: requests come from more than one of the kernel's threads."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.key = uuid.uuid4().hex
        self.lock = threading.RLock()
        self.file: Path | None = None
        """The saved run's file, if this kernel was started only to show it."""
        self.filter = Filter()
        self.switches = Switches(run)
        self.search = Search(run)
        self.step: Step | None = None
        self.tree: Tree | None = None
        """`None` until the step has been replayed."""
        self.edits = 0
        self.jumps = 0
        """Counts the times that the views should scroll to the cursor."""
        self._picked = False
        self._training: Call | None = None
        self._lead: Finding | None = None
        self._marked: Finding | None = None

    @property
    def revision(self) -> Hashable:
        searched = self.search.progress, self.search.scans
        return self.run.revision, self.edits, history.number_of(self.run), searched

    @property
    def call(self) -> Call | None:
        """The call whose curve is drawn: the running one, unless the user has picked a step."""
        follows = self.run.source.active and not self._picked
        if self.step is not None and not follows:
            return self.step.owner
        return next(reversed(main_calls(self.run)), None)

    def catch_up(self) -> None:
        """Follow the run, which training and code in cells change too. Never replays."""
        steps = self.run.steps
        errors, lead = self.run.known_errors, self.run.lead
        moved = _place(lead) != _place(self._lead)
        self._lead = lead
        trainings = [call for call in main_calls(self.run) if call.kind in ("fit", "function")]
        before, self._training = self._training, next(reversed(trainings), None)
        if moved or self._training is not before or self.step not in steps:
            self._picked, self._marked = False, None
        if not self._picked:
            self.step = lead.recorded if lead and lead.recorded else self._latest(steps)
        self._build_tree()
        if self.tree is None:
            return
        here = [f for f in (lead, *errors) if f and f.recorded is self.step and f.dump]
        chosen = [f for f in here if _place(f) == _place(self._marked)]
        marked = next(iter(chosen + here), None)
        self.tree.mark(marked)
        if moved or self.tree.selected is None:
            dump = marked.dump if marked else _first_output(self.tree.outline)
            if dump is not None:
                self.tree.reveal(dump)
                self.jumps += 1

    def pick_step(self, step: Step) -> None:
        self.step, self._picked = step, True
        self.catch_up()

    def go_to(self, finding: Finding, dump: Dump | None) -> None:
        if finding.recorded is not None:
            self._marked = finding
            self.pick_step(finding.recorded)
            if dump is not None:
                self.select(dump)

    def select(self, dump: Dump) -> None:
        """Select a dump from a link, and lift the filter if that hides it."""
        if self.tree is not None and not self.tree.reveal(dump):
            self.set_filter(replace(Filter(), bookkeeping=self.filter.bookkeeping))
            self.tree.reveal(dump)
        self.hold()
        self.jumps += 1

    def set_filter(self, wanted: Filter) -> None:
        self.filter = wanted
        if self.tree is not None:
            self.tree.set_filter(wanted)
        self.jumps += 1

    def hold(self) -> None:
        """Stay on this step, now that the user is at work in it."""
        self._picked = True

    def _latest(self, steps: list[Step]) -> Step | None:
        calls = main_calls(self.run)
        main = [step for step in steps if step.owner in calls] or steps
        ready = [s for s in main if s.owner is main[-1].owner and self.run.source.is_replayed(s)]
        return next(reversed(ready if ready and self.run.source.active else main), None)

    def _build_tree(self) -> None:
        old, step = self.tree, self.step
        if step is None or not self.run.source.is_replayed(step):
            self.tree = None
        elif old is None or old.outline.trace is not step.trace:
            self.tree = Tree(Outline(step))
            self.tree.set_filter(self.filter)
            # The same tensor in another step is the comparison that the user is after.
            name = old.selected.tensor_name if old and old.selected else None
            twin = name and next((d for d in step.dumps if d.tensor_name == name), None)
            if twin and step.symptom is None:
                self.tree.reveal(twin)
                self.jumps += 1


def main_calls(run: Run) -> list[Call]:
    """The calls that the user made, as opposed to those made inside a fit."""
    calls = run.calls
    return [call for call in calls if not (call.validation or call.nested)] or calls


def _place(finding: Finding | None) -> tuple[Step | None, Dump | None] | None:
    return (finding.recorded, finding.dump) if finding else None


def _first_output(outline: Outline) -> Dump | None:
    """Where a healthy step opens: inside its first layer's row, else at its first tensor."""
    layers = (g for g in outline.groups.values() if g.kind == "layer" and g.phase == "forward")
    return next((item.dumps[0] for item in (*layers, *outline.ops) if item.dumps), None)
