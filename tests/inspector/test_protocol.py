"""The view's requests, answered for a real fit."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests import models
from tests.inspector.asking import ask, view
from tfinspect.inspector import kernel, protocol, registry
from tfinspect.inspector.verdict import saved_html
from tfinspect.monitor.reporter import Reporter

pytestmark = pytest.mark.xdist_group("protocol")

NO_FILTER = {"type": "filter", "text": "", "non_finite": False, "phases": [], "bookkeeping": False}


class Block(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.root = keras.layers.Lambda(lambda x: tf.sqrt(x), name="root")
        self.mix = keras.layers.Dense(3, name="mix")

    def call(self, x):
        return self.mix(self.root(x))


def fit(bad_row=None):
    x = np.ones((32, 2), "float32")
    if bad_row is not None:
        x[bad_row, 1] = -1
    stack = [keras.Input((2,)), Block(name="block"), keras.layers.Dense(1, name="head")]
    model = keras.Sequential(stack, name="net")
    model.compile("sgd", "mse")
    with tfinspect.capture() as run:
        model.fit(x, np.ones(32), batch_size=8, shuffle=False, verbose=0)
    return run


def labels(shown, **wanted):
    return [row["label"] for row in shown["tree"]["rows"] if wanted.items() <= row.items()]


@pytest.fixture(scope="module")
def failed_fit():
    return fit(bad_row=19)


@pytest.fixture
def failed(failed_fit):
    """One fit for all tests, each of which finds it as if it had never been looked at."""
    failed_fit.ignored = []
    registry._inspections.pop(kernel.key_of(failed_fit), None)
    return failed_fit


def test_it_opens_at_the_origin_inside_its_nested_layers(failed):
    shown = view(failed)
    assert labels(shown, open=True) == ["Forward", "block", "root"]
    assert labels(shown, origin=True) == [shown["tree"]["cursor_row"]["label"]] == ["Sqrt"]
    assert labels(shown, kind="layer", carrier=True) == ["block", "root", "mix", "head"]
    assert shown["verdict"]["lead"]["path"] == "net/block/root"
    assert shown["timeline"]["y"][2] is None
    assert [step["number"] for step in shown["timeline"]["steps"] if step["error"]] == [2]


def test_ignoring_a_layer_dims_its_sublayers(failed):
    shown = view(failed, {"type": "ignore", "layer": "net/block", "ignored": True})
    assert labels(shown, kind="layer", ignored=True) == ["block", "root", "mix"]


def test_a_block_is_ignored_again_once_its_layer_is_switched_back_on(failed):
    def flip(layer, ignored):
        view(failed, {"type": "ignore", "layer": f"net/{layer}", "ignored": ignored})
        return failed.ignored

    assert (flip("block/root", True), flip("block/mix", True)) == (("root",), ("root", "mix"))
    assert flip("block", True) == ("block",)
    assert flip("block/root", False) == ("mix",)
    assert flip("block/root", True) == ("block",)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (r"/(.|..|...|\w)+\d{5}/", "takes too long"),
        ("/(a{9999}){9999}/", "repeats too much"),
        ("/(?aL)x/", "Not a valid"),
    ],
)
def test_a_regular_expression_that_cannot_be_used_gets_a_message(failed, text, error):
    assert error in view(failed, {**NO_FILTER, "text": text})["tree"]["error"]


def test_a_step_that_ruins_a_weight_is_not_drawn_as_healthy():
    model = models.net(optimizer=keras.optimizers.SGD(1e38))
    x, y = models.data()
    run = models.watched_fit(model, 100 * x, y, watch={"stop": False, "steps": [1]})
    shown, depth = view(run), ask("depth", run)["result"]
    assert [step["error"] for step in shown["timeline"]["steps"][:2]] == [True, True]
    assert not depth["activations"][0]["bad"]
    assert depth["ruined"][0]["bad"]
    assert f"({run.origin.count} times)" in saved_html(shown["verdict"], "name", "note")


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_layers_stand_in_the_order_in_which_the_data_passes_them():
    layers = keras.layers
    stack = [
        layers.Embedding(9, 4, mask_zero=True),
        layers.Bidirectional(layers.GRU(4, return_sequences=True)),
        layers.Activation("tanh"),
        layers.Dropout(0.1),
        layers.LayerNormalization(),
        layers.GlobalAveragePooling1D(),
    ]
    run = models.watched_fit(models.net(*stack), np.ones((8, 4), "int32"), np.ones(8))
    names = [*(layer.name for layer in stack), "head"]
    ask("replay", run, everything=True)
    assert labels(view(run, {**NO_FILTER, "phases": ["forward"]}), kind="layer", level=2) == names
    backward = labels(view(run, {**NO_FILTER, "phases": ["backward"]}), kind="layer", level=2)
    assert [name for name in backward if name in names] == names[::-1]


def test_a_search_unfolds_its_matches_and_clearing_it_folds_them_again(failed):
    before = labels(view(failed))
    found = view(failed, {**NO_FILTER, "text": "/^matmul$/", "phases": ["forward"]})
    assert labels(found) == ["Forward", "block", "mix", "MatMul", "head", "MatMul"]
    assert labels(view(failed, NO_FILTER)) == before
    bad = view(failed, {**NO_FILTER, "non_finite": True})["tree"]["rows"]
    assert bad
    assert all(row["badges"] for row in bad)


def test_a_search_takes_a_tensors_name_or_several_words(failed):
    name = view(failed)["tensor"]["name"]
    assert labels(view(failed, {**NO_FILTER, "text": name}), kind="op") == ["Sqrt"]
    found = view(failed, {**NO_FILTER, "text": "matmul  Block", "phases": ["forward"]})
    assert labels(found) == ["Forward", "block", "mix", "MatMul"]


def test_undo_brings_back_just_what_was_ignored_before(failed):
    failed.ignored = ["root"]
    shown = view(failed, {"type": "ignore", "layer": "net/block", "ignored": True})
    assert (shown["undo_ignore"], failed.ignored) == ("net/block", ("block",))
    shown = view(failed, {"type": "undo_ignore"})
    assert (shown["undo_ignore"], failed.ignored) == (None, ("root",))


def test_a_link_lifts_a_filter_that_hides_its_target(failed):
    shown = view(failed, {**NO_FILTER, "text": "sqrt"})
    target = shown["tensor"]["consumers"]["links"][0]["dump"]
    shown = view(failed, {"type": "select", "step": shown["step"], "dump": target})
    assert (shown["filter"]["text"], shown["tree"]["cursor_row"]["label"]) == ("", "MatMul")


def test_every_dump_can_be_shown_and_copied(failed):
    step = failed.origin.recorded
    for dump in step.dumps:
        place = {"step": step.order, "dump": dump.index}
        shown = view(failed, {"type": "select", **place})
        assert shown["tree"]["cursor_row"]["name"] == dump.tensor_name
        assert "result" in ask("values", failed, **place, bins=True, window={"columns": 4})
        np.testing.assert_array_equal(eval(shown["tensor"]["python"], {}), dump.get_tensor())


def test_a_healthy_verdict_does_not_wait_for_a_replay(monkeypatch):
    monkeypatch.setattr(Reporter, "report_warnings", lambda self: None)  # As under the magic.
    run = fit()
    shown = view(run)
    assert (shown["verdict"]["status"], shown["tree"]) == ("healthy", None)
    assert not any(run.source.is_replayed(step) for step in run.steps)
    ask("replay", run, everything=False)
    assert labels(view(run), origin=True) == []
    depth = ask("depth", run)["result"]
    assert depth["layers"] == ["root", "mix", "head"]
    assert depth["activations"][0]["peak"] == 1
    assert depth["gradients"][2]["peak"] > 0


def test_a_run_with_no_call_is_never_called_healthy():
    with pytest.warns(RuntimeWarning, match="watched nothing"), tfinspect.capture() as run:
        pass
    assert view(run)["verdict"]["status"] == "unknown"


def test_a_failed_request_gets_an_error_reply(failed):
    stale = ask("values", failed, step=-1, dump=0, bins=True, window={"columns": 4})
    assert "another step" in stale["error"]
    reply, _ = protocol.answer({"ticket": "2", "method": "depth", "params": {"run": "old"}})
    assert reply["ticket"] == "2"
    assert "no longer holds" in reply["error"]
    assert reply["final"]


def test_a_run_that_was_not_fully_watched_says_so():
    double = tfinspect.watch(tf.function(lambda x: 2 * x))
    double(tf.ones(2))
    with tf.GradientTape():
        double(tf.ones(2))
    verdict = view(double.run)["verdict"]
    assert (verdict["status"], verdict["title"]) == ("unknown", "Not fully watched")
    assert double.run.unwatched[0] in verdict["unwatched"]
    assert double.run.unwatched[0] in saved_html(verdict, "name", "note")


def restore(run, confirmed=False):
    step = view(run)["restore"]["step"]
    return ask("restore", run, step=step, confirmed=confirmed)["result"]


def test_restore_is_needed_only_on_ruined_weights_and_not_offered_once_the_model_is_gone():
    model = models.log_net()
    run = models.watched_fit(model, *models.spoilt(), watch={"on_error": "continue"})
    offer = view(run)["restore"]
    assert (offer["model"], offer["number"], offer["needed"]) == ("net", 2, True)
    assert restore(run) == "done"
    assert models.is_finite(model)
    assert view(run)["restore"] == offer | {"needed": False, "done": True}

    del model
    assert ask("restore", run, step=offer["step"], confirmed=False)["result"] == "refused"
    assert view(run)["restore"] is None
    assert "no longer exists" in view(run)["restore_refusal"]


def test_restore_asks_first_if_a_watched_function_has_gone_on():
    weight = tf.Variable(1.0)
    step = tfinspect.watch(tf.function(lambda x: weight.assign_add(tf.sqrt(x))))
    step(-1.0)
    assert restore(step.run) == "done"
    step(4.0)
    assert (restore(step.run), weight.numpy()) == ("confirm", 3)
    assert (restore(step.run, confirmed=True), weight.numpy()) == ("done", 1)
