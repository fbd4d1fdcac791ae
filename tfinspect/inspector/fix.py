"""The "Find a fix" button: the search that it starts, and the edit or the reason that it shows."""

import itertools
from collections.abc import Hashable

from tfinspect.inspector import kernel
from tfinspect.inspector.text import Json
from tfinspect.inspector.verdict import finding_key
from tfinspect.record import Site
from tfinspect.record.archive.reader import SavedSource
from tfinspect.record.edit import Edit
from tfinspect.run import Run


class _CancelledError(Exception):
    """Ends a search from inside its report of progress."""


class FixButton:
    """The search for a fix in one run. One thread searches, while others watch or cancel it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.progress: str | None = None
        """What the search is doing. `None` unless one is running."""
        self._cancelled = False
        self._searches = 0
        self._found: tuple[Hashable, Json] = (None, {})
        """The fault that the latest search was for, and what it came to."""

    @property
    def revision(self) -> Hashable:
        return self.progress, self._searches

    def describe(self) -> Json | None:
        """`None` if there is nothing to search for. A result shows only beside its own fault."""
        if (fault := self._fault()) is None:
            return None
        searched_for, found = self._found
        result = found if searched_for == fault else {}
        return {"progress": self.progress, "edit": None, "reason": None, **result}

    def search(self) -> None:
        fault = self._fault()
        self._cancelled, self._found, self.progress = False, (None, {}), "looking for a fix"
        try:
            edit, reason = self._run.search_fix(on_progress=self._note)
            self._found = fault, {"edit": edit and _described(edit), "reason": reason}
        except _CancelledError:
            pass
        finally:
            self._searches += 1
            self.progress = None

    def cancel(self) -> None:
        self._cancelled = True

    def _note(self, doing: str) -> None:
        if self._cancelled:
            raise _CancelledError
        self.progress = doing

    def _fault(self) -> Hashable:
        """What a search would be for. A saved run has no model to try an edit on."""
        run, lead = self._run, self._run.lead
        if lead is None or lead.kind != "non_finite" or lead.recorded is None:
            return None
        if run.source.active or isinstance(run.source, SavedSource):
            return None
        return finding_key(lead), run.ignored


def _described(edit: Edit) -> Json:
    return {
        "place": str(Site(edit.file, edit.line, "", edit.cell)),
        "diff": [{"sign": sign, "text": text} for sign, text in edit.diff],
        "before": edit.before,
        "after": edit.after,
        "checked": edit.checked,
        "cell": _cell_of(edit),
    }


def _cell_of(edit: Edit) -> Json | None:
    """The edit's cell as it ran, and where the lines are in it. `None` if they are in no cell."""
    if (source := kernel.cell_source(edit.cell)) is None:
        return None
    lines, before = source.split("\n"), edit.before.split("\n")
    # IPython leaves a cell's leading blank lines out of its line numbers, and the magic does not.
    blank = len(list(itertools.takewhile(lambda line: not line.strip(), lines)))
    for first in (edit.line - 1 + blank, edit.line - 1):
        if lines[first : first + len(before)] == before:
            name = kernel.cell_id(edit.cell)
            return {"id": name, "count": edit.cell, "source": source, "first": first}
    return None
