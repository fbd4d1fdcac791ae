"""The view speaks in the user's names, and marks the values that are at fault."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfinspect
from tests import models
from tests.inspector.asking import ask, view


def cells(run):
    """The faulty row's cells at fault, which come first, and the others."""
    row = ask("recompute_given", run)["result"]
    assert row["text"] is None
    pairs = [(cell["name"], cell["value"]) for cell in row["cells"]]
    count = sum(cell["bad"] for cell in row["cells"])
    assert all(cell["bad"] for cell in row["cells"][:count])
    return pairs[:count], pairs[count:]


@pytest.fixture(scope="module")
def wide():
    return models.net(width=20)


@pytest.mark.parametrize(
    ("as_x", "as_y", "label"),
    [
        (np.asarray, np.vstack, ("y", "NaN")),
        (pd.DataFrame, np.vstack, ("y", "NaN")),
        (np.asarray, pd.Series, ("y", "nan")),
        (pd.DataFrame, lambda y: pd.Series(y, name="price"), ("price", "nan")),
    ],
)
def test_a_missing_label_comes_before_twenty_features(wide, as_x, as_y, label):
    x, y = models.data(8, width=20)
    y[3] = np.nan
    bad, others = cells(models.watched_fit(wide, as_x(x), as_y(y[:, 0])))
    assert (bad, len(others)) == ([label], 20)


def test_only_the_offending_element_of_a_dicts_input_is_marked():
    batch = {"events": np.ones((4, 6, 4), "float32"), "hours": np.ones((4, 3), "float32")}
    batch["hours"][2, 1] = 0
    rate = tf.function(lambda x: tf.reduce_sum(x["events"], [1, 2])[:, None] / x["hours"])
    watched = tfinspect.watch(rate)
    watched(batch)
    assert cells(watched.run)[0] == [('x["hours"][1]', "0")]


def test_a_mask_that_hides_a_whole_row_is_marked():
    scores, keep = np.ones((4, 3), "float32"), np.ones((4, 3), "float32")
    keep[2] = 0
    attend = tf.function(lambda scores, keep: tf.nn.softmax(tf.where(keep > 0, scores, -np.inf)))
    watched = tfinspect.watch(attend)
    watched(scores, keep)
    assert cells(watched.run)[0] == [(f"keep[{n}]", "0") for n in range(3)]


def test_a_value_at_fault_is_kept_from_a_row_too_long_to_list():
    x = np.ones((4, 400), "float32")
    x[1, 333] = -2
    watched = tfinspect.watch(tf.function(lambda x: tf.sqrt(x)))
    watched(x)
    bad, others = cells(watched.run)
    assert (bad, len(others)) == ([("x[333]", "-2")], 255)


def test_a_frames_column_is_marked_by_its_name():
    x, y = models.spoilt(sample=3, samples=8)
    run = models.watched_fit(models.log_net(), pd.DataFrame(x, columns=[*"abcd"]), y)
    assert cells(run)[0] == [("c", "-1.0")]


def test_a_layer_whose_name_is_not_unique_goes_by_its_path():
    def block(name):
        inner = [keras.layers.Dense(4, name="up"), keras.layers.LayerNormalization(name="norm")]
        return keras.Sequential(inner, name=name)

    model = models.net(block("b1"), block("b2"), block("b3"), models.Apply(tf.sqrt, name="root"))
    lead = view(models.watched_predict(model, models.data(8)[0]))["verdict"]["lead"]
    for text in lead["why"], lead["fix"], lead["trail"][0]["label"]:
        assert "net/b3/" in text
