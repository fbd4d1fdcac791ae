"""What the view needs: a scan of a faulty call's own data, and a faulty row as it was given."""

import gc
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.samples.test_scan import net, table
from tfinspect.diagnose import given_row
from tfinspect.record import NotKeptError


def fitted(model, *data, on_error="stop", **options):
    with tfinspect.capture(on_error=on_error) as run:
        model.fit(*data, verbose=0, shuffle=False, **options)
    return run


def test_a_run_scans_its_own_data_for_as_long_as_the_user_holds_it():
    model, (x, y) = net(), table()
    x[[12, 95], 1] = np.nan
    run, seen = fitted(model, x, y, batch_size=10), []
    source, step = run.source, run.origin.recorded
    assert source.can_scan(step)
    assert source.scan(step, seen.append).origin.samples == (12, 95)
    assert [(s.batches, s.total, s.bad_samples) for s in seen[::9]] == [(1, 10, 0), (10, 10, 2)]

    cancelled = source.scan(step, lambda state: state.batches < 3)
    assert cancelled.origin.samples == (12,)
    assert cancelled.unwatched == ("The scan was cancelled after 30 samples.",)

    del x
    gc.collect()
    assert not source.can_scan(step)
    with pytest.raises(NotKeptError, match="data no longer exists"):
        source.scan(step, seen.append)


@pytest.mark.parametrize("form", ["pipeline", "slices"])
def test_data_that_is_derived_in_the_call_is_scanned_while_its_source_lives(form):
    model, (x, y) = net(), table()
    x[[12, 95], 1] = np.nan
    if form == "pipeline":
        source = tf.data.Dataset.from_tensor_slices((x, y))
        run, samples = fitted(model, source.shuffle(100).batch(10), on_error="continue"), (12, 95)
    else:
        source = x.copy()
        run, samples = fitted(model, source[10::5], y[10::5]), (17,)
    gc.collect()
    assert run.source.scan(run.origin.recorded, lambda state: True).origin.samples == samples

    reference = weakref.ref(source)
    del source
    gc.collect()
    assert reference() is None
    assert not run.source.can_scan(run.origin.recorded)


def test_a_frames_cells(tmp_path):
    frame = pd.DataFrame({"<i>": [1, 2, 3], "age": [0.5, np.nan, 2]}, ["a", "b", "c"])
    run = fitted(net(columns=2), frame, pd.Series([7.0, 8, 9], name="price"))
    run.save(tmp_path / "run.tfinspect")
    for each in run, tfinspect.load(tmp_path / "run.tfinspect"):
        row = given_row(each.origin)
        assert (row.sample, row.source) == (1, "b")
        assert row.cells == (("<i>", "2"), ("age", "nan"), ("price", "8.0"))


def test_an_image_and_a_text():
    images = np.random.default_rng(0).random((6, 5, 5, 3), "float32")
    images[4, 2, 2] = np.nan
    model = keras.Sequential([keras.Input((5, 5, 3)), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    row = given_row(tfinspect.scan(model, images, np.ones(6)).origin)
    np.testing.assert_array_equal(row.image, images[4])

    words = layers.TextVectorization(output_mode="count", vocabulary=["good", "bad"])
    share = layers.Lambda(lambda v: keras.ops.log(keras.ops.cast(v[:, 1:2], "float32")))
    model = keras.Sequential([keras.Input((), dtype="string"), words, share])
    texts = np.array(["good", "<b>bad</b>", "so good"], object)
    assert given_row(tfinspect.scan(model, texts).origin).text == "<b>bad</b>"


def row_given_to(function, *arguments):
    watched = tfinspect.watch(tf.function(function, autograph=False))
    watched(*arguments)
    return given_row(watched.run.origin)


def test_a_sequence_and_a_ragged_row():
    steps = np.ones((3, 2, 2), "float32")
    steps[1, 1, 0] = -1
    cells = row_given_to(lambda x: tf.sqrt(x), steps).cells
    assert cells == (("x[0, 0]", "1"), ("x[0, 1]", "1"), ("x[1, 0]", "-1"), ("x[1, 1]", "1"))

    baskets = tf.ragged.constant([[1.0, 2.0, 3.0], [4.0, -9.0], [5.0]])
    cells = row_given_to(lambda x: tf.sqrt(tf.reduce_sum(x, 1)), baskets).cells
    assert cells == (("x[0]", "4"), ("x[1]", "-9"))


def test_a_tensor_without_the_batch_axis_has_no_row_to_show():
    x, table = np.float32([1, -2, 3]), np.float32([10, 20, 30, 40])
    row = row_given_to(lambda x, table: tf.sqrt(x) * tf.reduce_sum(table), x, table)
    assert row.cells == (("x", "-2"),)
