"""The inline output: a widget, and under it the verdict as HTML for when the widget is gone."""

import threading
import uuid

import anywidget
import traitlets
from IPython.display import display

from tfinspect.inspector import link, registry
from tfinspect.inspector.protocol import STATIC
from tfinspect.inspector.verdict import saved_html, verdict
from tfinspect.run import Run

_MOST_OUTPUTS = 30
_SAVED = "Run the cell in a live notebook to inspect the step."
_GONE = "This output has let go of its run. Run the cell again to inspect it."

_lock = threading.Lock()
_outputs: list["Output"] = []


class InspectorWidget(anywidget.AnyWidget):
    """The host of the view. It holds no tensor, so a notebook that saves it stays small."""

    _esm = (STATIC / "widget.js").read_text(encoding="utf-8")
    _css = (STATIC / "widget.css").read_text(encoding="utf-8")

    run = traitlets.Unicode().tag(sync=True)
    verdict = traitlets.Dict(key_trait=traitlets.Unicode()).tag(sync=True)
    """Painted at once, even while the kernel is too busy to answer."""
    comm_id = traitlets.Unicode().tag(sync=True)
    """Also the class of the HTML verdict, which the widget hides for as long as it lives."""


class Output:
    """One displayed run: the widget, and the HTML verdict that is kept in step with it."""

    def __init__(self, run: Run) -> None:
        inspection = registry.keep_shown(run)
        self.key, self.revision = inspection.key, inspection.revision
        self.name = f"tfinspect-{uuid.uuid4().hex}"
        self.verdict, self.text = verdict(run), repr(run)
        self.widget = InspectorWidget(
            run=self.key,
            verdict=self.verdict,
            comm_id=self.name,
            model_id=self.name,
        )
        self.widget.on_msg(lambda widget, request, _: link.respond(request, widget.send))
        # On Colab, the metadata names the widget manager that can show it.
        bundle, metadata = self.widget._repr_mimebundle_() or ({}, {})
        display(bundle | {"text/plain": ""}, metadata=metadata, raw=True)
        self._display_verdict(_SAVED, update=False)

    def refresh(self, run: Run) -> None:
        self.widget.send({"event": "changed"})
        if not run.source.active and (latest := verdict(run)) != self.verdict:
            self.verdict, self.text = latest, repr(run)
            self.widget.verdict = latest
            self._display_verdict(_SAVED)

    def close(self) -> None:
        self._display_verdict(_GONE)
        self.widget.layout.close()
        self.widget.close()

    def _display_verdict(self, note: str, update: bool = True) -> None:
        bundle = {"text/html": saved_html(self.verdict, self.name, note), "text/plain": self.text}
        # A reloaded page has forgotten its display ids. `labextension/saved.ts` goes by this mark.
        mark = {"tfinspect": self.name}
        display(bundle, raw=True, metadata=mark, display_id=self.name, update=update)


def show(run: Run) -> None:
    output = Output(run)
    with _lock:
        _outputs.append(output)
    link.listen(_refresh)
    _refresh()


def _refresh() -> None:
    """Update the outputs whose runs have changed, and close those whose runs were let go."""
    with _lock:
        alive = registry.prune()
        for output in list(_outputs):
            if output.key not in alive or output not in _outputs[-_MOST_OUTPUTS:]:
                _outputs.remove(output)
                output.close()
            elif (revision := alive[output.key].revision) != output.revision:
                output.revision = revision
                output.refresh(alive[output.key].run)
