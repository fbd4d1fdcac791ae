"""What a click or a key does to an inspection."""

from collections.abc import Callable

from tfinspect.inspector.filter import Filter
from tfinspect.inspector.inspection import Inspection
from tfinspect.inspector.text import Json
from tfinspect.inspector.verdict import finding_key
from tfinspect.record import Dump


def perform(inspection: Inspection, action: Json) -> None:
    arguments = {name: value for name, value in action.items() if name != "type"}
    _ACTIONS[action["type"]](inspection, **arguments)
    inspection.edits += 1


def dump_at(inspection: Inspection, step: int, dump: int) -> Dump:
    """Requests name the step too, because another view may have left it in the meantime."""
    if inspection.tree is None or inspection.tree.outline.step.order != step:
        raise LookupError("The inspector has moved to another step.")
    return inspection.tree.outline.trace.dumps[dump]


def _filter(
    inspection: Inspection, text: str, non_finite: bool, phases: list[str], bookkeeping: bool
) -> None:
    inspection.set_filter(Filter(text, non_finite, tuple(phases), bookkeeping))


def _row(inspection: Inspection, key: str, open: bool | None = None, choose: bool = True) -> None:
    tree = inspection.tree
    if tree and (item := tree.find(key)):
        inspection.hold()
        if choose:
            tree.choose(item)
        if open is not None:
            tree.fold(item, open)


def _move(inspection: Inspection, to: int | str) -> None:
    """Go to a row by its position or, as typing does, to the next one that starts with a text."""
    tree = inspection.tree
    if tree is None or not tree.rows:
        return
    rows, here = tree.rows, tree.position() or 0
    if isinstance(to, str):
        start = here + (len(to) == 1)
        typed = (r for r in rows[start:] + rows[:start] if r.label.lower().startswith(to.lower()))
        _row(inspection, next(typed, rows[here]).key)
    else:
        _row(inspection, rows[min(to, len(rows) - 1)].key)
    inspection.jumps += 1


def _parent(inspection: Inspection, key: str) -> None:
    if inspection.tree and (item := inspection.tree.find(key)) and item.parent:
        inspection.tree.choose(item.parent)
        inspection.jumps += 1


def _select(inspection: Inspection, step: int, dump: int) -> None:
    inspection.select(dump_at(inspection, step, dump))


def _step(inspection: Inspection, step: int) -> None:
    for candidate in inspection.run.steps:
        if candidate.order == step:
            inspection.pick_step(candidate)


def _finding(inspection: Inspection, key: str, hop: int | None = None) -> None:
    """Go to a finding's origin, or to one of the dumps on its trail."""
    for finding in inspection.run.known_findings:
        if finding_key(finding) == key:
            inspection.go_to(finding, finding.dump if hop is None else finding.trail[hop])


def _ignore(inspection: Inspection, layer: str, ignored: bool, stay: bool = False) -> None:
    """With `stay`, the cursor does not follow the origin, so that the same key flips it back."""
    cursor = inspection.tree and inspection.tree.cursor
    inspection.switches.flip(layer, ignored)
    if stay and cursor:
        inspection.catch_up()
        if inspection.tree:
            inspection.tree.return_to(cursor)


_ACTIONS: dict[str, Callable[..., None]] = {
    "filter": _filter,
    "row": _row,
    "move": _move,
    "parent": _parent,
    "select": _select,
    "step": _step,
    "finding": _finding,
    "ignore": _ignore,
    "cancel_scan": lambda inspection: inspection.search.cancel(),
}
