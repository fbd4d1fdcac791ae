"""Tiny models and data that many tests share."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfinspect


def data(samples=32, width=4, seed=0):
    """Features between 1 and 2, so that a log, a root or a division is safe."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(1.0, 2.0, size=(samples, width)).astype("float32")
    return x, rng.normal(size=(samples, 1)).astype("float32")


@functools.cache
def two_replicas():
    """One for the whole process: the collective ops of two such strategies clash."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


class Apply(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def spoilt(sample=19, samples=32):
    """Data with one value that `log_net` cannot take."""
    x, y = data(samples)
    x[sample, 2] = -1.0
    return x, y


def at_batch(number, action):
    return keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: action() if batch == number else None
    )


def net(*middle, width=4, optimizer="sgd", **options):
    model = keras.Sequential(
        [keras.Input((width,)), *middle, layers.Dense(1, name="head")], name="net"
    )
    model.compile(optimizer=optimizer, **{"loss": "mse", "jit_compile": False, **options})
    return model


def log_net(**options):
    return net(Apply(keras.ops.log, name="log"), **options)


def length_net(**options):
    """A row of zeros ruins its weights, and leaves the loss finite."""
    length = Apply(lambda h: keras.ops.sqrt(keras.ops.square(h)), name="length")
    return net(layers.Dense(4, use_bias=False), length, **options)


def is_finite(model):
    return all(np.isfinite(weight).all() for weight in model.get_weights())


def fit(model, x, y=None, **options):
    return model.fit(x, y, **{"batch_size": 8, "verbose": 0, "shuffle": False, **options})


def watched_fit(model, x, y=None, watch=None, **options):
    with tfinspect.capture(**watch or {}) as run:
        fit(model, x, y, **options)
    return run


def watched_predict(model, x, **watch):
    with tfinspect.capture(**watch) as run:
        model.predict(x, batch_size=8, verbose=0)
    return run


def errors(run):
    return [finding for finding in run.findings if finding.severity == "error"]


def where(finding):
    return finding.step, finding.phase, finding.layer, finding.op_type, finding.rows


def state(model):
    return [np.array(v) for v in [*model.variables, *model.optimizer.variables]]


def assert_identical(first, second):
    first, second = keras.tree.flatten(first), keras.tree.flatten(second)
    assert len(first) == len(second) > 0
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other)
