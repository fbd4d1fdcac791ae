"""The view's requests and their answers. `labextension/protocol.ts` has the types."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfinspect import history, progress
from tfinspect.inspector import actions, given, kernel, registry
from tfinspect.inspector.depth import depth
from tfinspect.inspector.heatmap import heatmap
from tfinspect.inspector.inspection import main_calls
from tfinspect.inspector.search import is_scan
from tfinspect.inspector.text import Json
from tfinspect.inspector.view import view
from tfinspect.record import NotKeptError, Step
from tfinspect.record.histogram import histogram
from tfinspect.run import Run

STATIC = Path(__file__).parent / "static"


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
    runs = history.recent()
    # The sidebar follows the latest run, and must not leave the one whose button began a scan.
    if _is_scanning() and is_scan(next(reversed(runs.values()))):
        runs.popitem()
    return [_entry(number, run) for number, run in runs.items()]


def _is_scanning() -> bool:
    return any(inspection.search.progress for inspection in registry.prune().values())


def _entry(number: int, run: Run) -> Json:
    call = next(reversed(main_calls(run)), None)
    return {
        "key": registry.of(run).key,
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
    inspection = registry.by_key(run)
    with inspection.lock:
        for action in todo:
            inspection.catch_up()
            actions.perform(inspection, action)
        return view(inspection, start, count, jumps)


def _replay(run: str, everything: bool) -> None:
    """This can take seconds, so it leaves the inspection unlocked."""
    inspection = registry.by_key(run)
    for step in inspection.run.steps if everything else filter(None, [inspection.step]):
        inspection.run.source.trace(step)


def _restore(run: str, step: int, confirmed: bool) -> bool:
    """Whether it was done. Unless `confirmed`, it is not done if that would lose later training."""
    if kernel.cell_runs_elsewhere():
        raise RuntimeError("A cell is running and may be using the model. Restore after it ends.")
    if _is_scanning():
        raise RuntimeError("A scan is running and may be using the model. Restore after it ends.")
    gc.collect()  # A discarded model lingers in reference cycles, and would be restored in vain.
    inspection = registry.by_key(run)
    with inspection.lock:
        target = inspection.run.restore_target()
        if target is None or target.order != step:
            raise RuntimeError("The findings have changed, so nothing was restored.")
        if not confirmed and _would_lose_training(inspection.run, target):
            return False
        inspection.run.restore(target)
        inspection.edits += 1
    return True


def _would_lose_training(run: Run, target: Step) -> bool:
    if not run.source.can_restore(target):
        return False
    # A watched function's call has no end to compare with, so any later step counts.
    went_on = target.call == "function" and target.owner.step_count > target.number + 1
    return went_on or run.source.has_trained_since(target)


def _scan(run: str) -> None:
    """This can take minutes, so it leaves the inspection unlocked."""
    registry.by_key(run).search.scan()


def _samples(run: str) -> Json | None:
    return registry.by_key(run).search.table()


def _given(run: str) -> Json | str | None:
    lead = registry.by_key(run).run.lead
    return "not kept" if lead and given.would_recompute(lead) else _recompute_given(run)


def _recompute_given(run: str) -> Json | None:
    lead = registry.by_key(run).run.lead
    return given.given(lead) if lead else None


def _depth(run: str) -> Json | None:
    inspection = registry.by_key(run)
    tree = inspection.tree
    return depth(tree.outline, inspection.run.is_ignored) if tree else None


def _values(run: str, step: int, dump: int, bins: bool, window: Json) -> Json | None:
    """`None` if that takes a replay, which must be asked for where it can be interrupted."""
    chosen = actions.dump_at(registry.by_key(run), step, dump)
    if chosen.step.source.would_recompute(chosen):
        return None
    return _recompute(run, step, dump, bins, window)


def _recompute(run: str, step: int, dump: int, bins: bool, window: Json) -> Json:
    chosen = actions.dump_at(registry.by_key(run), step, dump)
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
    "restore": _restore,
    "scan": _scan,
    "samples": _samples,
    "given": _given,
    "recompute_given": _recompute_given,
    "depth": _depth,
    "values": _values,
    "recompute": _recompute,
    "plotly": _plotly,
}
