"""What is being looked at in one run, and what each click or key does to that."""

import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

from tfinspect.inspector import kernel
from tfinspect.inspector.fix import FixButton
from tfinspect.inspector.layers import LayersTab
from tfinspect.inspector.outline import Outline
from tfinspect.inspector.restore import RestoreButton
from tfinspect.inspector.samples import SampleSearch
from tfinspect.inspector.text import Json
from tfinspect.inspector.tree import Filter, Tree
from tfinspect.inspector.verdict import finding_key
from tfinspect.record import Call, Dump, Finding, Step
from tfinspect.run import Run


class Inspection:
    """The state of the view of one run: its step, tree, filter, tab and buttons.

    All views of the run, inline and in the sidebar, show this one state. Hold `lock` around every
    use, since requests come from more than one of the kernel's threads.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.key = run, kernel.key_of(run)
        self.lock = threading.RLock()
        self.file: Path | None = None
        """The saved run's file, if this kernel was started only to show it."""
        self.filter = Filter()
        self.switches = Switches(run)
        self.search = SampleSearch(run)
        self.restore = RestoreButton(run)
        self.fix = FixButton(run)
        self.layers = LayersTab(run)
        self.step: Step | None = None
        self.tree: Tree | None = None
        """`None` until the step has been replayed."""
        self.jumps = 0
        """Counts the times that the views should scroll to the cursor."""
        self.links_followed = 0
        """Counts the times that the heatmap should go back to where a tensor opens."""
        self._actions = 0
        self._picked = False
        """Whether the user chose the step or is at work in it, so that it should stay."""
        self._training: Call | None = None
        self._lead: Finding | None = None
        """The latest training call and the leading error, as `catch_up` last saw them."""
        self._marked: Finding | None = None
        """The finding that the user went to, which is highlighted in place of the leading one."""

    @property
    def revision(self) -> Hashable:
        """Changes whenever the views should ask again."""
        buttons = self.search.revision, self.restore.revision, self.fix.revision
        return self.run.revision, self._actions, buttons, kernel.began_in_this_cell(self.run)

    @property
    def python(self) -> str:
        """Python that gives the run. It names no variable and not `last()`: those get new runs."""
        if self.file is not None:
            return f"{kernel.package_name()}.load({str(self.file)!r})"
        return kernel.python_for(self.run)

    @property
    def call(self) -> Call | None:
        """The call whose curve is drawn: the running one, unless the user has picked a step."""
        follows = self.run.source.active and not self._picked
        if self.step is not None and not follows:
            return self.step.owner
        return next(reversed(main_calls(self.run)), None)

    def catch_up(self) -> None:
        """Bring the step, the tree and the marks up to date with the run. Never replays.

        Training changes the run, and so does code in a cell. When the origin moves or a new fit
        begins, the view goes there, even if the user had picked another step.
        """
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

    def dump_at(self, step: int, dump: int) -> Dump:
        """A dump of the tree. Requests name its step too, which another view may have left."""
        if self.tree is None or self.tree.outline.step.order != step:
            raise LookupError("The inspector has moved to another step.")
        return self.tree.outline.trace.dumps[dump]

    def perform(self, action: Json) -> None:
        """Carry out one `Action` of `labextension/protocol.ts`."""
        handlers: dict[str, Callable[..., None]] = {
            "filter": self._on_filter,
            "row": self._on_row,
            "move": self._on_move,
            "parent": self._on_parent,
            "select": self._on_select,
            "step": self._on_step,
            "finding": self._on_finding,
            "ignore": self._on_ignore,
            "undo_ignore": self.switches.undo,
            "cancel_scan": self.search.cancel,
            "cancel_fix": self.fix.cancel,
            "layers": self.layers.choose,
            "finding_layer": self._on_finding_layer,
        }
        self.catch_up()
        handlers[action["type"]](**{name: action[name] for name in action.keys() - {"type"}})
        self._actions += 1

    def _on_filter(self, text: str, non_finite: bool, phases: list[str], bookkeeping: bool) -> None:
        self._set_filter(Filter(text, non_finite, tuple(phases), bookkeeping))

    def _on_row(self, key: str, open: bool | None = None, choose: bool = True) -> None:
        if self.tree and (item := self.tree.find(key)):
            self._picked = True
            if choose:
                self.tree.choose(item)
            if open is not None:
                self.tree.fold(item, open)

    def _on_move(self, to: int | str) -> None:
        """Go to a row by its position or, as typing does, to the next that starts with a text."""
        if self.tree is None or not self.tree.rows:
            return
        rows, here = self.tree.rows, self.tree.position() or 0
        if isinstance(to, str):
            start = here + 1 if len(to) == 1 else here  # A further letter may fit this row still.
            onwards = rows[start:] + rows[:start]
            typed = (row for row in onwards if row.label.lower().startswith(to.lower()))
            self._on_row(next(typed, rows[here]).key)
        else:
            self._on_row(rows[min(to, len(rows) - 1)].key)
        self.jumps += 1

    def _on_parent(self, key: str) -> None:
        if self.tree and (item := self.tree.find(key)) and item.parent:
            self.tree.choose(item.parent)
            self.jumps += 1

    def _on_select(self, step: int, dump: int) -> None:
        self._follow_link(self.dump_at(step, dump))

    def _on_step(self, step: int) -> None:
        for candidate in self.run.steps:
            if candidate.order == step:
                self._pick(candidate)

    def _on_finding(self, key: str, hop: int | None = None) -> None:
        """Go to a finding's origin, or to one of the dumps on its trail."""
        for finding in self.run.known_findings:
            if finding_key(finding) == key and finding.recorded is not None:
                self._marked = finding
                self._pick(finding.recorded)
                if dump := finding.dump if hop is None else finding.trail[hop]:
                    self._follow_link(dump)

    def _on_finding_layer(self, key: str) -> None:
        for finding in self.run.known_findings:
            if finding_key(finding) == key:
                self.layers.go_to(finding)

    def _on_ignore(self, layer: str, ignored: bool, stay: bool = False) -> None:
        """With `stay` the cursor does not follow the origin, so that the same key flips it back."""
        cursor = self.tree and self.tree.cursor
        self.switches.flip(layer, ignored)
        if stay and cursor:
            self.catch_up()
            if self.tree:
                self.tree.return_to(cursor)

    def _pick(self, step: Step) -> None:
        self.step, self._picked = step, True
        self.catch_up()

    def _follow_link(self, dump: Dump) -> None:
        """Select a dump, and lift the filter if that hides it."""
        if self.tree is not None and not self.tree.reveal(dump):
            self._set_filter(Filter(bookkeeping=self.filter.bookkeeping))
            self.tree.reveal(dump)
        self.layers.choose(open=False)
        self._picked = True
        self.jumps += 1
        self.links_followed += 1

    def _set_filter(self, wanted: Filter) -> None:
        self.filter = wanted
        if self.tree is not None:
            self.tree.set_filter(wanted)
        self.jumps += 1

    def _latest(self, steps: list[Step]) -> Step | None:
        """The step that a healthy run opens at. During a call, one that needs no replay."""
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


class _Flip(NamedTuple):
    """A layer that was switched to ignored, and `run.ignored` on either side of that."""

    path: str
    before: tuple[str, ...]
    after: tuple[str, ...]


class Switches:
    """The Ignore switches of one run's layers.

    To heed a layer inside an ignored block, the block is split: its other layers are ignored one
    by one. Once that layer is ignored again, so is the block as a whole.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._split: set[str] = set()
        self._latest: _Flip | None = None

    @property
    def undoable(self) -> str | None:
        """The path of the layer that was ignored last, unless anything was switched since."""
        latest = self._latest
        return latest.path if latest and latest.after == self._run.ignored else None

    def flip(self, path: str, ignored: bool) -> None:
        run, names, before = self._run, path.split("/"), self._run.ignored
        blocks = ["/".join(names[:length]) for length in range(len(names) - 1, 0, -1)]
        self._split.discard(path)
        if not ignored:
            self._split.update(filter(run.is_ignored, blocks))
        run.set_ignored(path, ignored)
        paths = {other for call in run.calls for other in call.layers}
        for block in blocks:
            inside = (other for other in paths if other.startswith(f"{block}/"))
            if block in self._split and all(map(run.is_ignored, inside)):
                self._split.remove(block)
                run.set_ignored(block, True)
        self._latest = _Flip(path, before, run.ignored) if ignored else None

    def undo(self) -> None:
        if self._latest and self.undoable:
            self._run.ignored, self._latest = self._latest.before, None


def main_calls(run: Run) -> list[Call]:
    """The calls that the user made, as opposed to those made inside a fit."""
    calls = run.calls
    return [call for call in calls if not (call.validation or call.nested)] or calls


def _place(finding: Finding | None) -> tuple[Step | None, Dump | None] | None:
    """What tells a finding from others. The objects are made anew whenever the run changes."""
    return (finding.recorded, finding.dump) if finding else None


def _first_output(outline: Outline) -> Dump | None:
    """Where a healthy step opens: inside its first layer's row, else at its first tensor."""
    layers = (g for g in outline.groups.values() if g.kind == "layer" and g.phase == "forward")
    return next((item.dumps[0] for item in (*layers, *outline.ops) if item.dumps), None)
