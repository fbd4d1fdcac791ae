"""Runs each example notebook in a real kernel, and checks what it shows."""

import re
from pathlib import Path

import nbformat
import pytest

from tests.live_kernel import live_kernel

pytestmark = pytest.mark.xdist_group("notebooks")

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all notebooks: importing TensorFlow takes longer than running any of them."""
    with live_kernel(tmp_path_factory.mktemp("notebooks")) as kernel:
        yield kernel


def run_notebook(kernel, name):
    kernel.run("%reset -f")
    cells = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4).cells
    return [kernel.run(cell.source) for cell in cells if cell.cell_type == "code"]


def verdicts(shown):
    return [cell.text for cell in shown if cell.inspectors]


def numbers(cell):
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", cell.text)]


def test_every_notebook_is_tested_and_stored_without_outputs():
    paths = sorted(NOTEBOOKS.glob("*.ipynb"))
    assert paths
    for path in paths:
        assert f"test_{path.stem}" in globals()
        assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells)


def test_quickstart(kernel):
    shown = run_notebook(kernel, "quickstart")
    failed, fixed = verdicts(shown)
    line = f"Cell [{shown[1].count}] line 3:  return tf.math.log(features)"
    assert f'Log in layer "log_features", {line}' in failed
    assert "concav" in failed
    assert "Fix:" not in fixed
    at_fault = kernel.evaluate("x['mean concavity'].iloc[list(origin.samples)].tolist()")
    assert set(at_fault) == {0}
    assert any("13 tumours" in cell.text for cell in shown)
    assert numbers(shown[-1])[-1] > 90


def test_attention_mask(kernel):
    shown = run_notebook(kernel, "attention_mask")
    failed, fixed = verdicts(shown)
    assert 'RealDiv in layer "per_hour"' in failed
    assert "sample 150" in failed
    assert 'in layer "hide_padding"' not in failed
    assert "Fix:" not in fixed
    (listing,) = [cell.text for cell in shown if "Ignoring []" in cell.text]
    unignored, ignored = listing.strip().splitlines()
    assert "('error', 'per_hour')" in unignored
    assert "('notice', 'hide_padding')" in unignored
    assert ignored.endswith("[('error', 'per_hour')]")
    first, last = numbers(shown[-1])
    assert last < first


def test_divergence(kernel):
    shown = run_notebook(kernel, "divergence")
    failed, fixed = verdicts(shown)
    assert "learning rate" in failed
    assert "Fix:" not in fixed
    (story,) = [cell for cell in shown if "The largest weight is now" in cell.text]
    climbed, overflowed, largest_weight = numbers(story)
    assert climbed < overflowed
    assert largest_weight < 1
    error, guess = numbers(shown[-1])
    assert error < 0.8 * guess


def test_not_learning(kernel):
    shown = run_notebook(kernel, "not_learning")
    stuck, fixed = verdicts(shown)
    assert "The model is not learning" in stuck
    assert "a learning rate of 0.001" in stuck
    assert "No errors" in fixed
    first, last = kernel.evaluate("zeros['shapes'].iloc[[0, -1]].tolist()")
    assert first < 0.8 < 0.99 < last
    assert numbers(shown[-1])[-1] > 85


def test_bad_records(kernel):
    shown = run_notebook(kernel, "bad_records")
    failed, fixed = verdicts(shown)
    assert "return tf.math.log(measurements), benign" in failed
    assert "breast_cancer.csv, line" in failed
    assert "Fix:" not in fixed
    zeros = kernel.evaluate("(load_breast_cancer().data == 0).any(1).nonzero()[0].tolist()")
    assert kernel.evaluate("(bad['sample'] - 1).tolist()") == zeros
    assert any("All benign: True" in cell.text for cell in shown)
    assert numbers(shown[-1])[-1] > 90


def test_resume(kernel):
    shown = run_notebook(kernel, "resume")
    failed, resumed = verdicts(shown)
    assert "log_softmax" in failed
    assert "Fix:" not in resumed
    assert any("As it was: NaN" in c.text and "Mended: None" in c.text for c in shown)
    epoch, accuracy = numbers(shown[-2])
    assert epoch > 3
    assert accuracy > 90


def test_beam_search(kernel):
    shown = run_notebook(kernel, "beam_search")
    tree = kernel.evaluate("tree")
    sentences = kernel.evaluate("[spell(sequence) for sequence in decode(log_probs)[0].numpy()]")
    scores = kernel.evaluate("decode(log_probs)[1].numpy().tolist()")
    assert len(set(sentences)) == 3
    assert [tree[sentence] for sentence in sentences] == scores
    assert kernel.evaluate("winners") == sentences
    assert all(tree[node[:-1]] > score for node, score in tree.items() if node)
    assert kernel.evaluate("[dump.iteration for dump in named('alive_scores')]") == [0, 1, 2, 3, 4]

    (figure,) = shown[-1].of_type("application/vnd.plotly.v1+json")
    assert len(figure["data"][-1]["text"]) == len(tree) > 10
    assert not shown[-1].of_type("text/html")  # Plotly's HTML output would fetch scripts.


def test_port(kernel):
    frozen, gate, fixed = verdicts(run_notebook(kernel, "port"))
    assert 'in layer "gate"' in gate
    assert 'Layer "norm"' in frozen
    assert "moving_mean is still as it was initialised" in frozen
    assert "The two agree" in fixed
