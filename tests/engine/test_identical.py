"""Wherever two plain runs are bit-identical, a watched healthy run is too."""

import contextlib
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, assert_identical, data, errors, fit, net, state

X, Y = data(45)


def noisy(**options):
    middle = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
    return net(*middle, optimizer="adam", metrics=["mae"], **options)


def tf_noise(**options):
    return net(Apply(lambda x: x + tf.random.normal(tf.shape(x))), **options)


def batches():
    for start in range(0, len(X), 8):
        yield X[start : start + 8], Y[start : start + 8]


def shuffled(model):
    return fit(model, X, Y, epochs=3, shuffle=True, validation_split=0.2).history


def from_generator(model):
    return model.fit(batches(), verbose=0, shuffle=False).history


def from_dataset_of_unknown_size(model):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True).batch(8)
    return model.fit(dataset, epochs=2, verbose=0, shuffle=False).history


def evaluate_and_predict(model):
    return model.evaluate(X, Y, batch_size=8, verbose=0), model.predict(X, 8, verbose=0)


def on_batch(model):
    losses = [model.train_on_batch(x, y) for x, y in batches()]
    return losses, model.test_on_batch(X, Y), model.predict_on_batch(X)


def outcome(build, use, watched, before):
    keras.backend.clear_session()
    keras.utils.set_random_seed(7)
    model = build()
    results = [use(model)] if before else []
    with tfinspect.capture() if watched else contextlib.nullcontext() as run:
        results.append(use(model))
    if watched:
        assert errors(run) == []
        assert all(step.dumps for step in run.steps)
        assert run.calls[0].step_count > 0
    results.append(use(model))
    streams = [random.random(), np.random.rand(), tf.random.normal([]).numpy()]
    return results, state(model), streams, layers.Dense(1).name


def assert_unchanged(build, use, before=False):
    assert_identical(outcome(build, use, True, before), outcome(build, use, False, before))


@pytest.mark.parametrize(
    "use", [shuffled, from_generator, from_dataset_of_unknown_size, evaluate_and_predict, on_batch]
)
def test_every_kind_of_call(use):
    assert_unchanged(noisy, use)


@pytest.mark.parametrize(
    "options",
    [
        {"jit_compile": True},
        {"run_eagerly": True},
        {"steps_per_execution": 4},
        {"steps_per_execution": 4, "jit_compile": True},
    ],
    ids=str,
)
def test_every_compile_option(options):
    assert_unchanged(lambda: noisy(**options), lambda m: (shuffled(m), m.predict(X, 8, verbose=0)))


@pytest.mark.parametrize("steps_per_execution", [3, 32, 33, 100])
def test_executions_that_are_long_or_that_the_data_cuts_short(steps_per_execution):
    def use(model):
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).repeat(3).batch(2)
        return model.fit(dataset, epochs=2, verbose=0, shuffle=False).history

    assert_unchanged(lambda: net(steps_per_execution=steps_per_execution), use)


def test_results_of_any_kind_reach_the_callbacks_from_keras_loop():
    class Talkative(keras.Sequential):
        def train_step(self, data):
            rows, logs = data[0], super().train_step(data)
            odd = {
                "none": None,
                "word": tf.constant("a"),
                "ragged": tf.RaggedTensor.from_tensor(rows),
            }
            return logs | odd | {"column": rows[:, 0], "nested": {"count": tf.size(rows)}}

    def build():
        model = Talkative([keras.Input((4,)), layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=4)
        return model

    def use(model):
        seen = []
        note = lambda batch, logs: seen.append(repr(logs))  # noqa: E731
        fit(model, X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)])
        return seen

    assert_unchanged(build, use)


@pytest.mark.parametrize("build", [noisy, tf_noise])
def test_a_model_that_was_fitted_before(build):
    assert_unchanged(build, shuffled, before=True)


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}], ids=str
)
def test_seeded_tf_random_streams_go_on_after_the_watch(options):
    assert_unchanged(lambda: tf_noise(**options), shuffled)


def test_an_embedding_whose_indices_are_checked_under_xla():
    def build():
        return net(layers.Embedding(3, 4), layers.Flatten(), optimizer="adam", jit_compile=True)

    assert_unchanged(build, shuffled)


def test_nothing_is_left_on_the_model_or_on_keras():
    model = noisy()
    fit(model, X, Y)
    before, function, method = set(vars(model)), model.train_function, keras.Model.fit
    with tfinspect.capture():
        fit(model, X, Y)
    assert (set(vars(model)), model.train_function, keras.Model.fit) == (before, function, method)


def test_steps_that_run_one_by_one_use_the_trace_that_keras_made():
    """A second trace would draw another constant."""

    def build():
        scale = Apply(lambda h: h * np.random.rand())
        middle = layers.Embedding(3, 4), layers.Flatten(), scale
        return net(*middle, jit_compile=True, steps_per_execution=2)

    assert_unchanged(build, lambda model: fit(model, X, Y).history)


@pytest.mark.parametrize("bad_batch", [4, 6])
def test_a_pipeline_that_raises_within_an_execution_leaves_the_same_weights(bad_batch):
    def checked(number, batch):
        tf.debugging.assert_none_equal(number, tf.constant(bad_batch, "int64"))
        return batch

    def weights_after(setting):
        keras.utils.set_random_seed(0)
        model = net(steps_per_execution=4)
        batches = tf.data.Dataset.from_tensor_slices(data(80)).batch(8).enumerate().map(checked)
        with pytest.raises(tf.errors.InvalidArgumentError), setting():
            model.fit(batches, verbose=0, shuffle=False)
        return state(model)

    assert_identical(weights_after(tfinspect.capture), weights_after(contextlib.nullcontext))
    assert tfinspect.last().calls[0].step_count == bad_batch
    assert tfinspect.last().origin is None
