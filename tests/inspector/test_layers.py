"""The Layers tab's answers, and those for a comparison."""

import base64
import json

import keras
import numpy as np
import pytest

import tfinspect
from tests import models
from tests.inspector.asking import ask, view
from tfinspect.inspector import layers
from tfinspect.record import Call
from tfinspect.record.layers import BINS, STATISTICS, WIDTH, LayerStep


def unpacked(grid, name):
    return np.frombuffer(base64.b64decode(grid[name]), "<f4").reshape(len(grid["paths"]), -1)


def rows_of(*outputs):
    """What is measured of layers with these outputs and no weights."""
    rows = np.full((len(outputs), WIDTH), np.nan)
    for row, x in zip(rows, outputs, strict=True):
        row[:6] = x.mean(), x.std(), x.min(), x.max(), (x == 0).mean(), 0
        row[-BINS:] = np.histogram(x, BINS)[0]
    return rows


def test_a_long_call_is_binned_and_keeps_what_one_step_of_one_layer_did():
    paths = [f"dense_{n}" for n in range(300)]
    usual = rows_of(*[np.linspace(-1, 1, 64)] * 300)
    call = Call("fit", "net")
    for step in range(1000):
        rows = usual.copy()
        rows[7, STATISTICS.index("std")] *= 1e4 if step == 333 else 1
        rows[8, STATISTICS.index("std")] *= step != 500
        rows[9, STATISTICS.index("non_finite")] = step == 999
        call.layer_steps[10 * step] = LayerStep.of(paths, rows)
    grid = layers.grid(call, "std")
    assert len(json.dumps(grid)) < 250_000
    assert (grid["spans"][0][0], grid["spans"][-1][1]) == (0, 9990)

    def column(step):
        return next(n for n, (first, last) in enumerate(grid["spans"]) if first <= step <= last)

    shades, values = unpacked(grid, "shades"), unpacked(grid, "values")
    odd = {(7, column(3330)): 1, (8, column(5000)): -1, (9, column(9990)): 1}
    assert {tuple(at): shades[tuple(at)] for at in np.argwhere(shades).tolist()} == odd
    assert np.argwhere(np.isinf(values)).tolist() == [[9, column(9990)]]
    assert layers.history(call, "dense_7", "std")["cells"][column(3330)]["step"] == 3330


@pytest.mark.parametrize("growth", [2, 1e4])
def test_histograms_over_their_own_ranges_are_moved_onto_one_axis(growth):
    x = np.random.default_rng(0).uniform(-1, 1, 20_000)
    outputs = [x, growth * x, np.zeros(4)]
    call = Call("fit", "net")
    call.layer_steps = {n: LayerStep.of(["a"], rows_of(each)) for n, each in enumerate(outputs)}
    call.layer_steps[3] = LayerStep.of(["b"], rows_of(x))
    drawn = layers.history(call, "a", "std")["histograms"]
    assert drawn["log"] == (growth > 100)
    edges = [float(edge.replace("−", "-")) for edge in drawn["edges"]]
    fractions = np.array(drawn["fractions"]).T
    for output, column in zip(outputs[:2], fractions, strict=False):
        assert column == pytest.approx(np.histogram(output, edges)[0] / output.size, abs=0.01)
    assert fractions[2].max() == 1
    assert not fractions[3].any()
    assert np.isnan(unpacked(layers.grid(call, "std"), "values")[0, 3])


@pytest.fixture(scope="module")
def dead():
    """A fit whose layer "dead" gives only zeros, with its history."""
    bias = keras.initializers.Constant(-50)
    model = models.net(keras.layers.Dense(8, "relu", bias_initializer=bias, name="dead"))
    x, y = models.data(64)
    with tfinspect.capture(every=3) as run:
        history = models.fit(model, x, y, epochs=2, validation_data=(x[:11], y[:11]))
    return run, history.history


def test_a_warning_leads_to_its_layer_also_in_a_saved_run(dead, tmp_path):
    dead[0].save(tmp_path / "run.tfinspect")
    for run in (dead[0], tfinspect.load(tmp_path / "run.tfinspect")):
        assert run.findings
        warning = next(f for f in view(run)["verdict"]["others"] if f["path"] == "net/dead")
        assert warning["in_layers"]
        tab = view(run, {"type": "finding_layer", "key": warning["key"]})["layers"]
        assert (tab["open"], tab["layer"], tab["unmeasured"]) == (True, "net/dead", 0)
        table = run.layers().query("call == 'fit'")
        for statistic in STATISTICS:
            grid = ask("layer_grid", run, call=tab["call"], statistic=statistic)["result"]
            expected = table.pivot(index="layer_path", columns="step", values=statistic)
            np.testing.assert_allclose(unpacked(grid, "values"), expected.loc[grid["paths"]])
        shown = ask("layer_history", run, call=tab["call"], layer="net/dead", statistic="std")[
            "result"
        ]
        assert {"name": "zero", "value": "100%", "bad": False} in shown["cells"][-1]["statistics"]


def test_the_timeline_has_the_validation_losses_that_keras_reports(dead):
    run, history = dead
    shown = view(run, {"type": "step", "step": run.steps[0].order})["timeline"]["validation"]
    assert shown == {"x": [7, 15], "y": pytest.approx(history["val_loss"], rel=1e-4)}


def test_a_test_step_that_gives_a_loss_for_each_sample_has_their_mean():
    class Custom(keras.Sequential):
        def test_step(self, data):
            return {"loss": data[1][:, 0]}

    model, (x, y) = Custom([keras.layers.Dense(1)]), models.data(8)
    model.compile("sgd", "mse")
    run = models.watched_fit(model, x, y, validation_data=(x, y))
    assert run.calls[0].validation_losses == {0: pytest.approx(y.mean())}


def test_recorded_steps_are_measured_only_when_the_tab_asks():
    run = models.watched_fit(models.net(), *models.data())
    assert view(run)["layers"]["unmeasured"] == len(run.steps)
    assert ask("layer_grid", run, call=0, statistic="std")["result"] is None
    ask("measure", run)
    grid = ask("layer_grid", run, call=0, statistic="std")["result"]
    assert [first for first, _ in grid["spans"]] == [step.number for step in run.steps]


def test_a_comparison_opens_at_the_layer_to_blame_and_its_largest_difference():
    model, port = (models.net(keras.layers.Dense(3, name="a")) for _ in range(2))
    weights = model.get_weights()
    weights[0][1, 2] += 1
    port.set_weights(weights)
    x = models.data(8)[0]
    run = tfinspect.compare(model, port, x)
    assert view(run)["compared"]
    chart = ask("differences", run)["result"]
    assert chart["first"] == chart["blamed"] == "net/a"
    a, head = chart["layers"]
    assert a["own"] == a["whole"]
    assert head["own"]["size"] < 1e-6 < head["whole"]["size"]

    shown = ask("outputs", run, layer="net/a", window={"columns": 5})["result"]
    assert shown["heatmap"]["at"] == [x[:, 1].argmax(), 2]
    ours, theirs = shown["histograms"]
    assert ours["labels"] == theirs["labels"]
    assert ours["counts"] != theirs["counts"]
    assert sum(ours["counts"]) == sum(theirs["counts"]) == 24


def test_a_nan_on_one_side_is_an_infinite_difference_with_a_bar_on_that_side():
    model, x = models.net(), models.data(8)[0]
    theirs = model(x).numpy()
    theirs[5] = np.nan
    run = tfinspect.compare(model, {"head": theirs}, x)
    assert ask("differences", run)["result"]["layers"][0]["whole"]["size"] is None
    shown = ask("outputs", run, layer="net/head", window={"columns": 5})["result"]
    assert shown["heatmap"]["at"] == [5, 0]
    assert [side["special"][0]["count"] for side in shown["histograms"]] == [0, 1]
