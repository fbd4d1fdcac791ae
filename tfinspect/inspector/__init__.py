"""The inspector: answers to the view's requests, the inline widget and the sidebar's link."""

from pathlib import Path

from tfinspect.inspector import kernel, link, registry
from tfinspect.run import Run, load

__all__ = ["connect_sidebar", "open_file", "refresh", "show"]


def show(run: Run) -> None:
    """Display the run in the current cell, or print its verdict where there is no notebook."""
    if not kernel.has_front_end():
        print(run)
        return
    from tfinspect.inspector import widget  # ipywidgets takes a third of a second to import.

    connect_sidebar()
    widget.show(run)


def refresh() -> None:
    """Bring every view and saved verdict up to date with its run."""
    link.announce()


def connect_sidebar() -> None:
    """Let JupyterLab's sidebar find this kernel's runs. Does nothing outside a kernel."""
    link.connect()


def open_file(path: str) -> None:
    """Load a saved run for the tab that a double click opens in JupyterLab."""
    connect_sidebar()
    registry.of(load(path)).file = Path(path).resolve()
