"""The kernel's end of the link to the JupyterLab extension. `labextension/link.ts` is the other."""

import contextlib
import gc
import itertools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from tfinspect import history
from tfinspect.inspector import kernel, protocol, registry
from tfinspect.inspector.text import Json

_TARGET = "tfinspect"
_GREETING = {"event": "connected"}
_CHANGING = ("replay", "resume", "restore", "scan", "find_fix", "measure")
_POLL_SECONDS = 0.5
_POLLS_PER_GREETING = 4
_IDLE_POLLS_BEFORE_COLLECTING = 3

_lock = threading.RLock()
_listeners: list[Callable[[], None]] = []
_announced: Hashable = None
_heard = True
"""Whether a view has asked for anything since the last announcement."""


def connect() -> None:
    """Open the comms that the extension looks for, and start watching the runs for changes."""
    with _lock:
        if _listeners or not kernel.has_front_end():
            return
        # The kernel hands a comm's messages to the shell that last sent on it, so each has one use.
        _serve(_open("subshell"))
        _serve(_open("shell"))
        events = _open("events")
        _listeners.append(lambda: events.send({"event": "changed"}))
    kernel.track_cells(after_each=announce)
    history.listen(kernel.note_new_run)
    history.listen(lambda run: announce())
    threading.Thread(target=_poll, args=[events], name="tfinspect-inspector", daemon=True).start()
    events.send(_GREETING)


def listen(listener: Callable[[], None]) -> None:
    """Call `listener`, on any thread, when the views should ask again."""
    with _lock:
        if listener not in _listeners:
            _listeners.append(listener)


def respond(request: Json, send: Callable[[Json, list[bytes]], None]) -> None:
    """Answer one request with `send`, and tell the other views if it changed anything."""
    global _heard
    _heard = True
    send(*protocol.answer(request))
    if request.get("method") in _CHANGING or request.get("params", {}).get("todo"):
        announce()
    kernel.stay_busy()


def announce(only_if_heard: bool = False) -> None:
    """Tell the views if anything changed. It runs amid the user's code, so it never raises.

    With `only_if_heard`, it stays silent if no view answered the last time: then none is open.
    """
    global _announced, _heard
    with contextlib.suppress(Exception):
        inspections = registry.prune()
        state = (tuple(history.recent()), tuple(i.revision for i in inspections.values()))
        with _lock:
            if state == _announced or (only_if_heard and not _heard):
                return
            _announced, _heard = state, False
        for listener in tuple(_listeners):
            listener()


def _poll(events: Any) -> None:
    """Look for changes twice a second, so that training never has to call the view."""
    cells, idle_polls = 0, 0
    for count in itertools.count(1):
        time.sleep(_POLL_SECONDS)
        is_idle = cells == kernel.cells_ended() and not kernel.cell_runs_elsewhere()
        cells, idle_polls = kernel.cells_ended(), idle_polls + 1 if is_idle else 0
        if idle_polls == _IDLE_POLLS_BEFORE_COLLECTING:
            _free_discarded_models()
        announce(only_if_heard=True)
        # A page that opens amid a cell has to be told: asking makes the kernel look idle.
        if count % _POLLS_PER_GREETING == 0 and kernel.lab_cell_runs():
            with contextlib.suppress(Exception):
                events.send(_GREETING)


def _free_discarded_models() -> None:
    """A model that no variable holds lingers in reference cycles, and its buttons with it."""
    inspections = registry.prune().values()
    if any(each.restore.offered or each.search.offered for each in inspections):
        gc.collect()


def _open(name: str) -> Any:
    """A comm with a fixed id and no `comm_open`, which a reloaded page can find again."""
    from ipykernel.comm import comm

    # Colab's ipykernel has only `Comm`, which later releases deprecate.
    comm_class: Any = getattr(comm, "BaseComm", comm.Comm)
    opened = comm_class(target_name=_TARGET, comm_id=f"{_TARGET}.{name}", primary=False)
    kernel.shell().kernel.comm_manager.register_comm(opened)
    return opened


def _serve(opened: Any) -> None:
    def handle(message: Json) -> None:
        respond(message["content"]["data"], lambda reply, data: opened.send(reply, buffers=data))

    # `on_msg` would fire IPython's post_execute hooks, and one of those shows and closes the
    # Matplotlib figures that a running cell is still drawing.
    opened.handle_msg = handle
