"""The search for all bad samples, and the faulty row as it was given."""

import base64
import gc

import keras
import numpy as np

import tfinspect
from tests import models
from tests.inspector.asking import ask, view
from tfinspect.inspector.samples import picture


def fitted(x, y):
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with tfinspect.capture() as run:
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    return model, run


def dirty():
    x = np.ones((32, 2), "float32")
    x[[3, 20], 1] = np.nan
    return x, np.ones(32)


def test_a_search_is_offered_only_while_the_data_is_at_hand(tmp_path):
    x, y = dirty()
    _model, run = fitted(x, y)
    assert view(run)["search"] == {"possible": True, "progress": None, "table": 0}
    run.save(tmp_path / "run.tfinspect")
    assert not view(tfinspect.load(tmp_path / "run.tfinspect"))["search"]["possible"]

    x[:] = 1
    ask("scan", run)
    assert ask("samples", run)["result"]["summary"].startswith("No bad sample among 32")
    del x
    gc.collect()
    assert not view(run)["search"]["possible"]
    assert "no longer at hand" in ask("scan", run)["error"]


def test_a_search_runs_on_the_last_good_weights_when_the_models_are_ruined():
    model, (x, y) = models.log_net(), models.spoilt(sample=19)
    x[29, 0] = 0
    run = models.watched_fit(model, x, y, watch={"on_error": "continue"})
    ask("scan", run)
    table = ask("samples", run)["result"]
    assert [row["sample"] for row in table["rows"]] == [19, 29]
    assert table["summary"].endswith("on the weights from before step 2.")
    assert not models.is_finite(model)


def test_no_row_is_blamed_for_weights_that_diverged():
    x, y = np.random.default_rng(0).normal(30, size=(320, 2)), np.ones(320)
    _model, run = fitted(x, y)
    assert (run.origin.cause, run.source.can_scan(run.origin.recorded)) == ("divergence", True)
    shown = view(run)
    assert not shown["search"]["possible"]
    assert not shown["verdict"]["lead"]["faulty_row"]


def test_a_scan_that_is_shown_has_its_table_at_once():
    model, _ = fitted(*dirty())
    scan = tfinspect.scan(model, *dirty())
    assert view(scan)["search"]["table"]
    rows = ask("samples", scan)["result"]["rows"]
    assert [(row["sample"], row["column"], row["value"]) for row in rows] == [
        (3, "1", "NaN"),
        (20, "1", "NaN"),
    ]


def test_a_row_that_was_not_kept_is_recomputed_only_when_asked():
    _model, run = fitted(*dirty())
    fitted(*dirty())  # Only the latest run keeps its values.
    assert ask("given", run)["result"] == "not kept"
    row = ask("recompute_given", run)["result"]
    assert row["title"] == "Sample 3"
    assert [cell["name"] for cell in row["cells"] if cell["bad"]] == ["x[1]"]


def test_a_large_image_is_thinned_and_keeps_its_one_bad_pixel():
    image = np.full((1001, 700, 1), 0.2, "float16")
    image[999, 3] = np.inf
    drawn = picture(image)
    pixels = np.frombuffer(base64.b64decode(drawn["rgb"]), np.uint8).reshape(251, 175, 3)
    assert (drawn["height"], drawn["width"]) == (251, 175)
    assert np.argwhere((pixels != 51).any(axis=2)).tolist() == [[249, 0]]
