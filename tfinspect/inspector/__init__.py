"""The kernel's half of the inspector. The page's half is in `labextension/`.

A request comes in through `widget` or `link`, and `protocol` answers it from the run's
`inspection`. The other modules each describe one part of the view.
"""

from pathlib import Path

from tfinspect.inspector import kernel, link, registry
from tfinspect.run import Run, load

__all__ = ["connect_sidebar", "open_file", "refresh", "run", "show"]


def show(shown: Run) -> None:
    """Display the run in the current cell, or print its verdict where there is no notebook."""
    if not kernel.has_front_end():
        print(shown)
        return
    from tfinspect.inspector import widget  # ipywidgets takes a third of a second to import.

    connect_sidebar()
    widget.show(shown)


def refresh() -> None:
    """Bring every view and saved verdict up to date with its run."""
    link.announce()


def connect_sidebar() -> None:
    """Let JupyterLab's sidebar find this kernel's runs. Does nothing outside a kernel."""
    link.connect()


def run(key: str) -> Run:
    """The run that an expression from Copy as Python names."""
    return registry.by_key(key).run


def open_file(path: str) -> None:
    """Load a saved run for the tab that a double click opens in JupyterLab."""
    connect_sidebar()
    registry.inspection_of(load(path)).file = Path(path).resolve()
