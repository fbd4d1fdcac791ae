"""What the inline output leaves in a notebook and in the kernel."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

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


def execute(*sources):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
    return NotebookClient(notebook, kernel_name="python3", timeout=300).execute()


def saved_verdict(cell):
    (html,) = (o.data["text/html"] for o in cell.outputs if "text/html" in o.get("data", {}))
    return html


def test_ten_runs_add_less_than_a_megabyte_and_an_export_shows_the_verdict():
    notebook = execute(SETUP, *[PREDICT] * 10)
    assert notebook.metadata.widgets
    assert len(nbformat.writes(notebook).encode()) < 1_000_000
    html, _ = HTMLExporter().from_notebook_node(notebook)
    assert html.count('aria-label="Findings"') == 10
    verdict = saved_verdict(notebook.cells[1])
    assert "NaN in predict" in verdict
    assert "&lt;i&gt;" in verdict


def test_old_outputs_let_go_of_their_runs_and_keep_their_verdicts():
    notebook = execute(SETUP, *[PREDICT] * 12, COUNT, *[PREDICT] * 12, COUNT)
    counts = [cell.outputs[0].text.split() for cell in notebook.cells if cell.source == COUNT]
    assert counts[0] == counts[1]
    assert counts[0][0] == "10"
    assert "NaN in predict" in saved_verdict(notebook.cells[1])
    assert "let go of its run" in saved_verdict(notebook.cells[1])


@pytest.mark.parametrize("heavy", ["tensorflow", "anywidget", "plotly"])
def test_connecting_imports_nothing_heavy(heavy):
    code = "import sys, tfinspect.inspector as i; i.connect_sidebar(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tfinspect.inspector" in modules
    assert heavy not in modules
