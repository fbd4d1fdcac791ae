"""The inspector: answers to the view's requests, the inline widget and the sidebar's link."""

from tfinspect.run import Run

__all__ = ["connect_sidebar", "show"]


def show(run: Run) -> None:
    """Display the run in the current cell."""
    from IPython.display import display

    display({"text/plain": repr(run)}, raw=True)  # type: ignore[no-untyped-call]


def connect_sidebar() -> None:
    """Let JupyterLab's sidebar find this kernel's runs."""
