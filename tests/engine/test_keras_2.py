"""Models of `tf_keras`."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfinspect
from tests.models import assert_identical, data, errors, fit, is_finite, spoilt, watched_fit, where


def old_net(*middle, optimizer="adam", **options):
    layers = tf_keras.layers
    log = layers.Lambda(tf.math.log, name="log")
    stack = [tf_keras.Input((4,)), log, *middle, layers.Dense(1, name="head")]
    model = tf_keras.Sequential(stack, name="net")
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}])
def test_a_fit_is_stopped_and_restored(options):
    model = old_net(**options)
    run = watched_fit(model, *spoilt(), epochs=2)
    (error,) = errors(run)
    assert where(error) == (2, "forward", "log", "Log", (3,))
    assert error.samples == (19,)
    assert "The weights are back" in str(run)
    assert is_finite(model)
    assert model.optimizer.iterations == 2


def test_a_healthy_fit_is_identical_during_the_watch_and_after_it():
    def train(watching):
        tf_keras.utils.set_random_seed(0)
        model = old_net(tf_keras.layers.Dropout(0.3), tf_keras.layers.BatchNormalization())
        with watching:
            history = fit(model, *data(45), epochs=2, validation_split=0.2, shuffle=True).history
        return history, fit(model, *data()).history, model.get_weights()

    assert_identical(train(tfinspect.capture()), train(tf.device(None)))
    assert not errors(tfinspect.last())
    assert [call.step_count for call in tfinspect.last().calls] == [10, 4]


def test_the_end_of_data_of_unknown_length_is_no_step():
    dataset = tf.data.Dataset.from_tensor_slices(data()).filter(lambda x, y: True).batch(8)
    run = watched_fit(old_net(), dataset, epochs=2)
    assert (run.calls[0].step_count, errors(run)) == (8, [])


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_the_callback(method):
    callback, (x, y) = tfinspect.Callback(), spoilt()
    given = {"x": x} if method == "predict" else {"x": x, "y": y}
    getattr(old_net(), method)(**given, batch_size=32, verbose=0, callbacks=[callback])
    assert (callback.run.origin.call, callback.run.origin.layer) == (method, "log")


def test_skip_with_a_legacy_optimizer():
    model = old_net(optimizer=tf_keras.optimizers.legacy.Adam())
    assert watched_fit(model, *spoilt(), watch={"on_error": "skip"}).skipped == (2,)
    assert is_finite(model)


def test_eager_code():
    model, (x, y) = old_net(), spoilt()
    with tfinspect.capture() as run:
        model(data()[0])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) - y)
        model.optimizer.minimize(loss, model.trainable_weights, tape=tape)
    assert [call.kind for call in run.calls] == ["predict", "function"]
    assert where(run.origin) == (0, "forward", "log", "Log", (19,))


def test_what_cannot_be_watched_is_said():
    run = watched_fit(old_net(steps_per_execution=2), *data())
    assert "steps_per_execution" in run.unwatched[0]


def test_a_model_that_has_trained_unwatched():
    tf_keras.utils.set_random_seed(0)
    model = old_net(tf_keras.layers.Dropout(0.3))
    fit(model, *data())
    x, y = data()
    x[19] = np.nan
    run = watched_fit(model, x, y)
    assert (run.origin.step, run.origin.samples) == (2, (19,))
    assert is_finite(model)


def test_it_is_imported_only_by_the_user_who_may_do_so_inside_the_block():
    program = """
import sys, numpy as np, tfinspect
with tfinspect.capture() as run:
    assert "tf_keras" not in sys.modules
    import tf_keras
    tf_keras.Sequential([tf_keras.layers.Dense(1)]).predict(np.full((2, 1), np.nan), verbose=0)
assert run.origin.phase == "input"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
