"""For each cause, do what the printed fix says, with its own constants, and the model trains.

A program gets the fix as text, or `None` to be built with its fault.
"""

import re
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, data, fit, watched_fit

log = tf.math.log


class Program(NamedTuple):
    middle: list
    x: Any
    y: Any
    callbacks: tuple = ()


def said(pattern, fix):
    """The number that the fix names, or just that it says so."""
    found = re.search(pattern, fix)
    assert found, fix
    return float(found[1]) if found.groups() else True


def mix():
    return layers.Dense(4, kernel_initializer="identity", name="mix")


def zero_in_the_data(fix):
    x, y = data(16)
    x[11, 2] = 0
    floor = fix and said(r"maximum\(x, (\S+)\)", fix)
    return Program([Apply(lambda h: log(tf.maximum(h, floor) if fix else h))], x, y)


def row_without_words(fix):
    x, y = data(16)
    x[11] = -1
    least = fix and said(r"total / maximum\(count, (\S+)\)", fix)

    def pool(h):
        keep = tf.cast(h > 0, h.dtype)
        count = tf.reduce_sum(keep, -1, keepdims=True)
        return h * keep / (tf.maximum(count, least) if fix else count)

    return Program([Apply(pool)], x, y)


class Scale(layers.Layer):
    def __init__(self, start, use, **options):
        super().__init__(name="scale", **options)
        self.use = use
        self.size = self.add_weight((), keras.initializers.Constant(start), name="size")

    def call(self, x):
        return self.use(x, keras.ops.convert_to_tensor(self.size, x.dtype))


def negative_weight(fix):
    positive = tf.nn.softplus if fix and said('"scale/size".*softplus of it', fix) else tf.identity
    return Program([Scale(-0.5, lambda x, size: positive(size) ** x)], *data(16))


def infinite_mask(fix):
    x, y = data(16)
    far = said(r"such as (-1e\d)", fix) if fix else -np.inf
    hide = Apply(lambda h: tf.nn.softmax(h + tf.constant([0, 0, 0, 1], h.dtype) * far))
    return Program([mix(), hide], x, y)


def underflow(fix):
    x, y = data(16)
    x[11] = 15

    def density(h):
        if fix and said("log space with logsumexp", fix):
            return tf.reduce_logsumexp(-h * h, -1, keepdims=True) / 100
        return log(tf.reduce_sum(tf.exp(-h * h), -1, keepdims=True)) / 100

    return Program([mix(), Apply(density)], x, y)


def linear_rate(fix):
    x, y = data(16)
    activation = re.search(r'"rate".*activation="(\w+)"', fix)[1] if fix else None
    start = keras.initializers.Constant(-0.2)
    rate = layers.Dense(1, activation, kernel_initializer=start, name="rate")
    return Program([rate, Apply(log)], x, y)


def root_of_zero(fix):
    x, y = data(16)
    x[3] = 0  # In the first batch, while the bias is still 0.
    tiny = fix and said(r"sqrt\(x \+ (\S+)\)", fix)
    root = Apply(lambda h: tf.sqrt(h * h + tiny if fix else h * h))
    return Program([mix(), root], x, y)


def dropout_of_a_whole_row(fix):
    tiny = fix and said(r"sqrt\(x \+ (\S+)\)", fix)

    def unit(h):
        squared = tf.reduce_sum(h * h, -1, keepdims=True)
        return h / tf.sqrt(squared + tiny if fix else squared)

    return Program([mix(), layers.Dropout(0.7, seed=1), Apply(unit)], *data(16))


def large_targets(fix):
    x, y = data(64)
    y = 3000 + 400 * y
    if fix and said("^standardise the targets", fix):
        y = (y - y.mean()) / y.std()
    return Program([layers.Dense(16, "leaky_relu", dtype="float32")], x - 1.5, y)


def annealing(fix):
    scale = Scale(1.0, lambda x, size: tf.tanh(x / size), trainable=False)
    least = said(r"make Cool .* at (\S+) or more", fix) if fix else 0.0

    class Cool(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            scale.size.assign(least)

    x, y = data(16)
    x[:, 0] = 0
    return Program([scale], x, y, callbacks=(Cool(),))


PROGRAMS = {
    "data": zero_in_the_data,
    "empty": row_without_words,
    "weight": negative_weight,
    "constant": infinite_mask,
    "precision": underflow,
    "range": linear_rate,
    "slope": root_of_zero,
    "draw": dropout_of_a_whole_row,
    "divergence": large_targets,
    "callback": annealing,
}


def built(program):
    head = layers.Dense(1, dtype="float32")
    model = keras.Sequential([keras.Input((4,)), *program.middle, head])
    model.compile(keras.optimizers.SGD(0.01), "mse", auto_scale_loss=False)
    return model


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("cause", PROGRAMS)
def test_the_printed_fix_works(cause, policy):
    keras.mixed_precision.set_global_policy(policy)
    broken = PROGRAMS[cause](None)
    options = {"epochs": 3, "callbacks": list(broken.callbacks)}
    origin = watched_fit(built(broken), broken.x, broken.y, **options).origin
    assert origin.cause == cause

    mended = PROGRAMS[cause](origin.fix)
    model = built(mended)
    history = fit(model, mended.x, mended.y, epochs=3, callbacks=list(mended.callbacks))
    assert np.isfinite(history.history["loss"]).all()
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    # The layer before the op at fault, where it has weights, must learn from each sample.
    # A row of zeros is at the bottom of a root, and an empty row reaches only the head's bias.
    first = model.trainable_weights[:2] if cause not in ("slope", "empty") else model.weights
    for row in range(16):
        with tf.GradientTape() as tape:
            loss = tf.square(model(mended.x[row : row + 1]) - mended.y[row])
        slopes = np.concatenate([np.ravel(slope) for slope in tape.gradient(loss, first)])
        assert np.isfinite(slopes).all()
        assert slopes.any()


def test_no_activation_is_advised_whose_range_the_op_does_not_take():
    origin = watched_fit(
        built(Program([layers.Dense(4), Apply(tf.acosh)], None, None)), *data(8)
    ).origin
    assert origin.cause == "range"
    assert "activation" not in origin.fix


@pytest.mark.parametrize("longest", [50_000, 0])
def test_a_state_that_grows_over_time_gets_a_bounded_activation(longest, monkeypatch):
    monkeypatch.setattr("tfinspect.experiment.bench._REPLAYED_AGAIN_MOST", longest)
    start = {f"{part}_initializer": "ones" for part in ("kernel", "recurrent")}
    model = keras.Sequential([layers.SimpleRNN(8, "relu", **start), layers.Dense(1)])
    with tfinspect.capture() as run:
        model.predict(np.ones((2, 45, 1), "float32"), verbose=0)
    assert run.origin.cause in ("range", "weight")
    assert 'activation="tanh"' in run.origin.fix


def cross_entropy(y, p):
    return -y * log(p) - (1 - y) * log(1 - p)


HEADS = {
    "softplus": ("poisson", np.float32([[0], [3]])),
    "sigmoid": (cross_entropy, np.float32([[0], [1]])),
    "softmax": (lambda y, p: -y * log(p), np.eye(2, dtype="float32")),
}


@pytest.mark.parametrize("wanted", HEADS)
def test_a_linear_head_gets_the_activation_that_suits_its_labels(wanted):
    loss, labels = HEADS[wanted]
    x, y = data(8)[0], np.tile(labels, (4, 1))

    def origin_with(activation):
        start = keras.initializers.Constant(-0.2)
        model = keras.Sequential([layers.Dense(y.shape[1], activation, kernel_initializer=start)])
        model.compile("sgd", loss)
        return watched_fit(model, x, y).origin

    assert f'activation="{wanted}"' in origin_with(None).fix
    assert origin_with(wanted) is None


def test_an_activation_goes_after_a_layer_that_would_undo_it():
    middle = [layers.Dense(4), layers.BatchNormalization(name="norm"), Apply(tf.sqrt)]
    origin = watched_fit(built(Program(middle, None, None)), *data(8)).origin
    assert said('softplus, after layer "norm"', origin.fix)
    assert said('by way of layer "norm"', origin.why)


def test_a_marker_among_labels_gets_no_wider_output_layer():
    x, y = data(8)[0], np.array([0, 1, 2, 255] * 2)

    def origin_with(**options):
        model = keras.Sequential([layers.Dense(3)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)
        model.compile("sgd", loss, jit_compile=True)
        with tfinspect.capture() as run:
            fit(model, x, y)
        return run.origin

    marker = int(said(r"ignore_class=(\d+)", origin_with().fix))
    assert origin_with(ignore_class=marker) is None
