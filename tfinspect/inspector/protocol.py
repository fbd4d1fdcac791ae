"""The view's requests and their answers. `labextension/protocol.ts` has the types."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tfinspect import history, progress
from tfinspect.inspector import comparison, kernel, layers, registry, samples
from tfinspect.inspector.inspection import Inspection, main_calls
from tfinspect.inspector.overview import depth, timeline
from tfinspect.inspector.tensor import heatmap, tensor
from tfinspect.inspector.text import PHASES, Json
from tfinspect.inspector.tree import Tree
from tfinspect.inspector.verdict import verdict
from tfinspect.record import NotKeptError
from tfinspect.record.histogram import histogram
from tfinspect.run import Run

STATIC = Path(__file__).parent / "static"
_MOST_ROWS = 300


def answer(request: Json) -> tuple[Json, list[bytes]]:
    """A reply and its binary buffers. Every request gets one, even if it fails."""
    reply: Json = {"ticket": request.get("ticket")}
    try:
        with progress.hidden():
            result = _METHODS[request["method"]](**request["params"])
    except KeyboardInterrupt:
        return {**reply, "error": "Interrupted."}, []
    except (NotKeptError, registry.GoneError) as error:
        return {**reply, "error": str(error), "final": True}, []
    except RuntimeError as error:
        return {**reply, "error": str(error)}, []
    except Exception as error:
        return {**reply, "error": f"{type(error).__name__}: {error}"}, []
    if isinstance(result, bytes):
        return reply, [result]
    return {**reply, "result": result}, []


def _runs() -> list[Json]:
    """The sidebar's list, oldest first."""
    runs = history.recent()
    # The sidebar follows the latest run, and must not leave the one whose button began a scan.
    if _is_scanning() and samples.is_scan(next(reversed(runs.values()))):
        runs.popitem()
    return [_entry(number, run) for number, run in runs.items()]


def _is_scanning() -> bool:
    return any(inspection.search.progress for inspection in registry.prune().values())


def _entry(number: int, run: Run) -> Json:
    call = next(reversed(main_calls(run)), None)
    return {
        "key": kernel.key_of(run),
        "number": number,
        "call": call
        and {
            "kind": "scan" if call.scan else call.kind,
            "model": call.model,
            "cell": call.cell,
            "began": call.began,
        },
        "active": run.source.active,
        "error": bool(run.known_errors),
    }


def _view(run: str, todo: list[Json], start: int, count: int, jumps: int | None) -> Json:
    """Carry out the actions in `todo`, and give everything on screen except tensor values.

    So a click costs one round trip, and one request restores a reloaded page. The view gets `count`
    rows of the tree from `start` or, if it has not made the latest jump, those around the cursor.
    """
    inspection = registry.by_key(run)
    with inspection.lock:
        for action in todo:
            inspection.perform(action)
        inspection.catch_up()
        shown, step, tree = inspection.run, inspection.step, inspection.tree
        selected = tree and tree.selected
        return {
            "verdict": verdict(shown),
            "restore": inspection.restore.describe(),
            "restore_refusal": inspection.restore.refusal,
            "undo_ignore": inspection.switches.undoable,
            "timeline": timeline(shown, inspection.call),
            "search": inspection.search.describe(),
            "fix": inspection.fix.describe(),
            "layers": inspection.layers.describe(),
            "compared": comparison.is_comparison(shown),
            "active": shown.source.active,
            "busy": kernel.cell_runs_elsewhere(),
            "interrupted": any(call.interrupted for call in shown.calls),
            "ignored": shown.ignored,
            "step": step and step.order,
            "unreplayed": sum(not shown.source.is_replayed(other) for other in shown.steps),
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


def _replay(run: str, everything: bool) -> None:
    """Replay the step in view, or all. That can take seconds, so the inspection stays unlocked."""
    inspection = registry.by_key(run)
    for step in inspection.run.steps if everything else filter(None, [inspection.step]):
        inspection.run.source.trace(step)


def _resume(run: str) -> None:
    """Go on with a search for the faulty step that the user interrupted."""
    registry.by_key(run).run.source.resume()


def _restore(run: str, step: int, confirmed: bool) -> str:
    inspection = registry.by_key(run)
    with inspection.lock:
        return inspection.restore.press(step, confirmed, _model_user)


def _model_user() -> str | None:
    """What is running now, and may be using a model."""
    if kernel.cell_runs_elsewhere():
        return "A cell"
    if any(inspection.fix.progress for inspection in registry.prune().values()):
        return "A search for a fix"
    return "A scan" if _is_scanning() else None


def _scan(run: str) -> None:
    """Find all bad samples. That can take minutes, so the inspection stays unlocked."""
    registry.by_key(run).search.scan()


def _find_fix(run: str) -> None:
    """Try edits to the user's source. That takes seconds, so the inspection stays unlocked."""
    registry.by_key(run).fix.search()


def _measure(run: str) -> None:
    registry.by_key(run).layers.measure()


def _layer_grid(run: str, call: int, statistic: str) -> Json | None:
    return layers.grid(registry.by_key(run).run.calls[call], statistic)


def _layer_history(run: str, call: int, layer: str, statistic: str) -> Json:
    return layers.history(registry.by_key(run).run.calls[call], layer, statistic)


def _differences(run: str) -> Json | None:
    return comparison.differences(registry.by_key(run).run)


def _outputs(run: str, layer: str, window: Json) -> Json | None:
    return comparison.outputs(registry.by_key(run).run, layer, window)


def _samples(run: str) -> Json | None:
    return registry.by_key(run).search.table()


def _given(run: str) -> Json | str | None:
    lead = registry.by_key(run).run.lead
    return "not kept" if lead and samples.row_needs_replay(lead) else _recompute_given(run)


def _recompute_given(run: str) -> Json | None:
    lead = registry.by_key(run).run.lead
    return samples.faulty_row(lead) if lead else None


def _depth(run: str) -> Json | None:
    inspection = registry.by_key(run)
    tree = inspection.tree
    return depth(tree.outline, inspection.run.is_ignored) if tree else None


def _values(run: str, step: int, dump: int, bins: bool, window: Json) -> Json | None:
    """A dump's histogram and heatmap, or `None` if its value was not kept.

    The view then sends `recompute`, in turn with the cells, where an interrupt can reach it.
    """
    chosen = registry.by_key(run).dump_at(step, dump)
    if chosen.step.source.would_recompute(chosen):
        return None
    return _recompute(run, step, dump, bins, window)


def _recompute(run: str, step: int, dump: int, bins: bool, window: Json) -> Json:
    chosen = registry.by_key(run).dump_at(step, dump)
    array = chosen.get_tensor()
    return {
        "histogram": histogram(array, chosen.summary) if bins else None,
        "heatmap": heatmap(array, chosen.summary, **window),
    }


def _plotly() -> bytes:
    return (STATIC / "plotly.js.gz").read_bytes()


_METHODS: dict[str, Callable[..., Any]] = {
    "runs": _runs,
    "view": _view,
    "replay": _replay,
    "resume": _resume,
    "restore": _restore,
    "scan": _scan,
    "find_fix": _find_fix,
    "measure": _measure,
    "layer_grid": _layer_grid,
    "layer_history": _layer_history,
    "differences": _differences,
    "outputs": _outputs,
    "samples": _samples,
    "given": _given,
    "recompute_given": _recompute_given,
    "depth": _depth,
    "values": _values,
    "recompute": _recompute,
    "plotly": _plotly,
}
