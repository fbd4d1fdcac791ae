"""What a verdict says of the weights, and of what was watched, has been checked."""

import errno

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import (
    Apply,
    data,
    errors,
    fit,
    is_finite,
    length_net,
    log_net,
    net,
    spoilt,
    watched_fit,
)
from tfinspect.store import blocks


class Spoil(keras.callbacks.Callback):
    def __init__(self, epochs):
        super().__init__()
        self.epochs = epochs

    def on_epoch_end(self, epoch, logs=None):
        if epoch in self.epochs:
            self.model.set_weights([weight * np.nan for weight in self.model.get_weights()])


@pytest.mark.parametrize("epochs", [[0], [0, 1], [2]], ids=["once", "after the stop too", "last"])
def test_weights_that_a_callback_ruins_are_an_error_and_come_back_finite(epochs):
    model = net()
    run = watched_fit(model, *data(), epochs=3, callbacks=[Spoil(epochs)])
    assert [error.phase for error in errors(run)] == ["weights"]
    assert "Spoil" in str(run.origin) or run.origin.recorded.symptom.writers[0].callback == "Spoil"
    assert is_finite(model)
    assert "The weights are back" in str(run)


def test_without_good_weights_it_says_so():
    model = net()
    model.set_weights([weight * np.nan for weight in model.get_weights()])
    run = watched_fit(model, *data())
    assert "No good weights were kept" in str(run)
    assert "are back" not in str(run)
    with pytest.raises(ValueError, match="No good weights"):
        run.restore()


def test_a_function_that_only_reads_the_model_does_not_hide_its_ruin():
    x, y = data(240)
    x[235] = 0.0
    model = length_net()
    sample = tf.function(model)
    peek = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: sample(x[:2]))
    assert watched_fit(model, x, y, callbacks=[peek]).origin.step == 29


def test_nothing_in_the_steps_after_a_ruin_is_called_harmless():
    model = net(Apply(keras.ops.log), layers.Dense(8, "relu"), optimizer="adam")
    run = watched_fit(model, *spoilt(19, 800), {"stop": False, "steps": [50]})
    assert [finding.severity for finding in run.findings] == ["error"]


class Attend(layers.Layer):
    def build(self, shape):
        self.last_logits = self.add_weight((4,), "zeros", trainable=False)

    def call(self, x):
        logits = tf.where([True, True, True, False], x, -np.inf)
        self.last_logits.assign(logits[0])
        return tf.nn.softmax(logits)


@pytest.mark.parametrize("ignore", ["attend", ()])
def test_an_ignored_layer_may_keep_infinities_in_a_buffer(ignore):
    run = watched_fit(net(Attend(name="attend")), *data(), {"ignore": ignore}, epochs=2)
    assert (run.calls[0].step_count, bool(run.origin)) == (8, not ignore)


def test_ruin_inside_a_loop_over_a_dataset_is_an_error():
    total = tf.Variable(0.0)

    @tfinspect.watch
    @tf.function
    def add_all(dataset):
        for value in dataset:
            total.assign_add(tf.math.log(value))

    add_all(tf.data.Dataset.from_tensor_slices([1.0, -1.0]))
    assert '"Variable"' in add_all.run.origin.message


def test_a_metric_is_replayed_from_the_state_that_earlier_steps_left():
    class Product(keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.product = self.add_variable((), "ones")

        def reset_state(self):
            self.product.assign(1.0)

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.product.assign(self.product * 1e4)

        def result(self):
            return self.product

    with tfinspect.capture() as run:
        net(metrics=[Product()]).evaluate(*data(160), 8, verbose=0)
    assert (run.origin.step, run.origin.phase, run.origin.op_type) == (9, "metric", "Mul")


def test_a_metric_with_loss_in_its_name_is_a_metric():
    def a_loss_ratio(y_true, y_pred):
        return y_true / y_true

    x, y = data()
    y[13] = 0.0
    run = watched_fit(net(metrics=[a_loss_ratio]), x, y)
    assert [harm.role for harm in run.origin.recorded.symptom.harms] == ["metric"]
    assert np.isfinite(run.calls[0].losses).all()


def test_the_loss_history_of_a_recurrent_model_shows_each_nan():
    model = net(Apply(keras.ops.log), layers.Reshape((2, 2)), layers.LSTM(2))
    run = watched_fit(model, *spoilt(19, 64), {"stop": False})
    assert np.isnan(run.calls[0].losses).tolist() == [step >= 2 for step in range(8)]


def test_a_users_own_error_does_not_end_the_index_checks():
    table = tf.Variable(tf.ones((4, 2)))
    signature = [tf.TensorSpec([None], "int32")]
    look_up = tf.function(
        lambda ids: tf.reshape(tf.gather(table, ids), [2, 2]), signature, jit_compile=True
    )
    watched = tfinspect.watch(look_up)
    with pytest.raises(tf.errors.OpError):
        watched(tf.constant([0, 1, 2]))
    for second in (1, 1, 1, 1, 1, 9, 1):
        watched(tf.constant([0, second]))
    assert [error.kind for error in errors(watched.run)] == ["index_out_of_range"]


def test_what_was_not_watched_takes_the_place_of_no_errors():
    invert, x = tfinspect.watch(tf.function(lambda x: 1 / x)), tf.constant(2.0)
    invert(x)
    assert (invert.run.unwatched, "No errors" in str(invert.run)) == ((), True)
    with tf.GradientTape() as tape:
        tape.watch(x)
        invert(x)
    (sentence,) = invert.run.unwatched
    assert "inside a tape" in sentence
    assert f"Not fully watched. {sentence}" in str(invert.run)
    assert "No errors" not in str(invert.run)


def test_indices_inside_a_compiled_loop_are_said_to_be_unchecked():
    rows = tf.function(lambda ids: tf.map_fn(lambda i: tf.gather(ids, i), ids), jit_compile=True)
    watched = tfinspect.watch(rows)
    watched(tf.constant([0, 1]))
    assert "inside a loop" in watched.run.unwatched[0]


def test_a_capture_warns_only_if_nothing_in_it_was_watched(recwarn):
    with tfinspect.capture():
        fit(log_net(), *data(), callbacks=[tfinspect.Callback()])
    assert not [warning for warning in recwarn if "tfinspect" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="watched nothing"), tfinspect.capture():
        np.ones(3).sum()


def test_a_step_that_the_full_temporary_folder_costs_is_told_of(monkeypatch):
    files = []

    def full(self, data):
        files.append(self._file)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(blocks.File, "append", full)
    run = watched_fit(net(), *data(80), {"memory": 0, "steps": range(10)})
    assert len(run.steps) < 10
    assert "the temporary folder is full" in run.unwatched[0]
    assert all(file.closed for file in files)
