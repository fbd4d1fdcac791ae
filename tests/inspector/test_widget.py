"""What the inline output leaves in a notebook and in the kernel."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

pytestmark = pytest.mark.xdist_group("widget")

SETUP = """
%load_ext tfinspect
import gc, weakref, ipywidgets, keras, numpy as np, tensorflow as tf, tfinspect
runs = []
log = keras.layers.Lambda(lambda x: tf.math.log(x))  # <i>
model = keras.Sequential([keras.Input((2,)), log])
"""
PREDICT = """%%tfinspect
model.predict(-np.ones((4, 2)), verbose=0)
runs.append(weakref.ref(tfinspect.last()))
"""
COUNT = """
gc.collect()
print(sum(run() is not None for run in runs), len(ipywidgets.widgets.widget._instances))
"""


@pytest.fixture(scope="module")
def notebook():
    sources = [SETUP, *[PREDICT] * 11, COUNT, *[PREDICT] * 3, COUNT]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    return NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=300).execute()


def saved_verdict(cell):
    (html,) = (o.data["text/html"] for o in cell.outputs if "text/html" in o.get("data", {}))
    return html


def test_a_run_adds_less_than_100_kb_and_an_export_shows_every_verdict(notebook):
    assert notebook.metadata.widgets
    assert len(nbformat.writes(notebook).encode()) < 14 * 100_000
    html, _ = HTMLExporter().from_notebook_node(notebook)
    assert html.count('aria-label="Findings"') == 14
    assert "&lt;i&gt;" in saved_verdict(notebook.cells[1])


def test_old_outputs_let_go_of_their_runs_and_keep_their_verdicts(notebook):
    counts = [cell.outputs[0].text.split() for cell in notebook.cells if cell.source == COUNT]
    assert counts[0] == counts[1]
    assert counts[0][0] == "10"
    assert "NaN in predict" in saved_verdict(notebook.cells[1])
    assert "let go of its run" in saved_verdict(notebook.cells[1])


def test_connecting_imports_nothing_heavy():
    code = "import sys, tfinspect.inspector as i; i.connect_sidebar(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tfinspect.inspector" in modules
    assert {"tensorflow", "anywidget", "plotly"}.isdisjoint(modules)
