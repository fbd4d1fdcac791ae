"""Everything on screen except tensor values, in one answer, so one request restores a view."""

from dataclasses import asdict

from tfinspect.inspector.inspection import Inspection
from tfinspect.inspector.kernel import cell_runs_elsewhere
from tfinspect.inspector.tensor import tensor
from tfinspect.inspector.text import PHASES, Json
from tfinspect.inspector.timeline import timeline
from tfinspect.inspector.tree import Tree
from tfinspect.inspector.verdict import verdict

_MOST_ROWS = 300


def view(inspection: Inspection, start: int, count: int, jumps: int | None) -> Json:
    """A view that has not made the latest jump gets the rows around the cursor instead."""
    inspection.catch_up()
    run, step, tree = inspection.run, inspection.step, inspection.tree
    selected = tree and tree.selected
    return {
        "verdict": verdict(run),
        "timeline": timeline(run, inspection.call),
        "search": inspection.search.describe(),
        "active": run.source.active,
        "busy": cell_runs_elsewhere(),
        "ignored": run.ignored,
        "step": step and step.order,
        "unreplayed": sum(not run.source.is_replayed(other) for other in run.steps),
        "filter": asdict(inspection.filter),
        "jumps": inspection.jumps,
        "tree": tree and _rows(inspection, tree, start, count, jumps != inspection.jumps),
        "tensor": tree and selected and tensor(inspection, tree, selected),
    }


def _rows(inspection: Inspection, tree: Tree, start: int, count: int, jump: bool) -> Json:
    total, cursor, count = len(tree.rows), tree.position(), min(count, _MOST_ROWS)
    if jump:
        start = (cursor or 0) - count // 2
    start = max(0, min(start, total - count))
    is_ignored = inspection.run.is_ignored
    # A chip that is on stays in a step without its phase, so that it can be turned off.
    chips = {root.phase for root in tree.outline.roots}.union(inspection.filter.phases)
    return {
        "total": total,
        "start": start,
        "rows": tree.describe(start, start + count, is_ignored),
        "cursor": cursor,
        # It holds the keyboard's focus, so it stays in the page when it is scrolled away.
        "cursor_row": None if cursor is None else tree.describe(cursor, cursor + 1, is_ignored)[0],
        "phases": [{"phase": phase, "label": PHASES[phase]} for phase in PHASES if phase in chips],
        "size": len(tree.outline.trace.dumps),
        "matches": tree.matches.count,
        "hidden": tree.matches.hidden,
        "error": tree.matches.error,
        "notes": tree.outline.trace.notes,
    }
