"""The IPython kernel: whether there is one, and whether it is running a cell."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()
_cell: dict[str, Any] | None = None
"""The request that started the running cell."""
_cell_ids: dict[int | None, str] = {}
"""The notebook's own id of each cell that has run, by execution count."""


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


def track_cells(after_each: Callable[[], None]) -> None:
    """Keep note of the running cell, starting with the one that calls this."""

    def begin(_: object = None) -> None:
        global _cell
        if _on_main_thread():
            _cell = shell().kernel.get_parent()

    def end(result: Any) -> None:
        global _cell
        if _on_main_thread():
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
    """Known if the cell has ended since `track_cells`, and its front end sent an id."""
    return _cell_ids.get(execution_count)


def cell_runs_elsewhere() -> bool:
    return _cell is not None and not _on_main_thread()


def lab_cell_runs() -> bool:
    """Whether the running cell came with an id, as those of a JupyterLab notebook do."""
    cell = _cell
    return cell is not None and "cellId" in cell["metadata"]


def stay_busy() -> None:
    """A subshell reports "idle" after each message, which would hide the running cell."""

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
