"""The IPython kernel: whether there is one, what it is running, and how a cell names a run."""

import asyncio
import contextlib
import sys
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from tfinspect.run import Run

_lock = threading.Lock()
_cell: dict[str, Any] | None = None
"""The request that started the running cell."""
_cell_ids: dict[int | None, str] = {}
"""The notebook's own id of each cell that has run, by execution count."""
_cells_ended = 0
_new_runs: weakref.WeakSet[Run] = weakref.WeakSet()
"""The runs that the running cell has begun."""
_keys: weakref.WeakKeyDictionary[Run, str] = weakref.WeakKeyDictionary()


def shell() -> Any:
    """The IPython shell, or `None`. Does not import IPython into a plain script."""
    module = sys.modules.get("IPython")
    return module and module.get_ipython()


def has_front_end() -> bool:
    return getattr(shell(), "kernel", None) is not None


def package_name() -> str:
    """Python that gives `tfinspect` in a cell, whether or not the user has imported it."""
    imported = shell() and shell().user_ns.get("tfinspect") is sys.modules["tfinspect"]
    return "tfinspect" if imported else '__import__("tfinspect")'


def key_of(run: Run) -> str:
    """The run's name in requests and in copied code. It is random, so no later kernel has it."""
    return _keys.setdefault(run, uuid.uuid4().hex[:8])


def python_for(run: Run) -> str:
    """Python that gives the run in a cell, or says that the kernel has let go of it."""
    return f'{package_name()}.inspector.run("{key_of(run)}")'


def track_cells(after_each: Callable[[], None]) -> None:
    """Keep note of the running cell, starting with the one that calls this."""

    def begin(_: object = None) -> None:
        global _cell
        if _on_main_thread():
            _cell = shell().kernel.get_parent()

    def end(result: Any) -> None:
        global _cell, _cells_ended
        if _on_main_thread():
            _cells_ended += 1
            _new_runs.clear()
            if _cell and result and (name := _cell["metadata"].get("cellId")):
                _cell_ids[result.execution_count] = name
            with _lock:
                _cell = None
            after_each()

    shell().events.register("pre_run_cell", begin)
    shell().events.register("post_run_cell", end)
    request = shell().kernel.get_parent()
    # IPython does not tell when a silent request ends.
    if request.get("msg_type") == "execute_request" and not request["content"].get("silent"):
        begin()


def cell_id(execution_count: int | None) -> str | None:
    """The notebook's id of a cell, if it has ended since `track_cells` and came with one."""
    return _cell_ids.get(execution_count)


def cell_source(execution_count: int | None) -> str | None:
    """A cell's text as it was run, if IPython's history has it."""
    cells = shell().history_manager.input_hist_raw if shell() else []
    return cells[execution_count] if execution_count and execution_count < len(cells) else None


def cells_ended() -> int:
    """A count that changes whenever the user's code has run, and may have changed a model."""
    return _cells_ended


def note_new_run(run: Run) -> None:
    if _cell is not None:
        _new_runs.add(run)


def began_in_this_cell(run: Run) -> bool:
    return run in _new_runs


def cell_runs_elsewhere() -> bool:
    """Whether a cell is running, and this thread is not the one that runs it."""
    return _cell is not None and not _on_main_thread()


def lab_cell_runs() -> bool:
    """Whether the running cell came with an id, as those of a JupyterLab notebook do."""
    cell = _cell
    return cell is not None and "cellId" in cell["metadata"]


def stay_busy() -> None:
    """Tell the page again that a cell is running, after a request was answered amid it.

    A subshell reports "idle" after each message, which would hide the running cell.
    """

    def publish() -> None:
        # The lock keeps this ahead of the cell's own "idle", which has to be the last word.
        with _lock:
            if _cell is not None:
                kernel = shell().kernel
                status = {"execution_state": "busy"}
                kernel.session.send(kernel.iopub_socket, "status", status, parent=_cell)

    if cell_runs_elsewhere():
        with contextlib.suppress(RuntimeError):  # This thread has no event loop: no subshell.
            asyncio.get_running_loop().call_soon(publish)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
