"""The kernel's side of "Find a fix". The browser tests apply one."""

import keras
import pytest
import tensorflow as tf

import tfinspect
from tests import models
from tests.inspector.asking import ask, view
from tfinspect.inspector import fix, kernel, registry


def failed(spoil):
    def root(x):  # Made anew, since the search cannot find a function that conftest has frozen.
        return tf.sqrt(tf.reduce_sum(tf.square(x), axis=-1, keepdims=True))

    x, y = models.data()
    x[19] = spoil
    model = models.net(keras.layers.Dense(4, use_bias=False), models.Apply(root, name="root"))
    return model, models.watched_fit(model, x, y)


def test_a_search_tells_its_progress_can_be_cancelled_and_gives_a_diff(monkeypatch, tmp_path):
    _model, run = failed(0)
    nothing = {"progress": None, "edit": None, "reason": None}
    assert view(run)["fix"] == nothing

    button, told = registry.inspection_of(run).fix, []
    note = button._note

    def cancel_once_begun(doing):
        note(doing)
        told.append(view(run, {"type": "cancel_fix"})["fix"]["progress"])

    with monkeypatch.context() as patched:
        patched.setattr(button, "_note", cancel_once_begun)
        assert "error" not in ask("find_fix", run)
    assert told == ["trying edit 1 on step 2"]
    assert view(run)["fix"] == nothing

    ask("find_fix", run)
    edit = view(run)["fix"]["edit"]
    assert edit["diff"] == [
        {"sign": "-", "text": edit["before"]},
        {"sign": "+", "text": edit["after"]},
    ]
    assert "tf.sqrt(tf.reduce_sum" in edit["before"]
    assert edit["cell"] is None
    assert tfinspect.last() is run

    run.save(tmp_path / "run.tfinspect")
    assert view(tfinspect.load(tmp_path / "run.tfinspect"))["fix"] is None


def test_without_an_edit_the_reason_is_shown():
    _model, run = failed(float("nan"))
    ask("find_fix", run)
    assert run.why_no_fix
    assert view(run)["fix"] == {"progress": None, "edit": None, "reason": run.why_no_fix}


@pytest.mark.parametrize(
    ("source", "line", "first"),
    [("a\nb\nb", 3, 2), ("\n \nb\nc\nb", 3, 4), ("%%tfinspect\n\nb", 3, 2), ("a\nb\nc", 3, None)],
)
def test_an_edits_lines_are_found_in_the_cell_as_it_was_typed(monkeypatch, source, line, first):
    monkeypatch.setattr(kernel, "cell_source", {4: source}.get)
    cell = fix._cell_of(tfinspect.Edit("cell", line, "b", "c", "", cell=4))
    assert (cell and cell["first"]) == first
