"""How long `find_fix` takes, for several kinds of fault."""

import contextlib
import io
import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfinspect

ROUNDS = 3
ROWS = 128


def root(x):
    return tf.sqrt(tf.reduce_sum(tf.square(x), axis=-1, keepdims=True))


def cross_entropy(y, z):
    p = tf.sigmoid(z * 200)
    return -tf.reduce_mean(y * tf.math.log(p) + (1 - y) * tf.math.log(1 - p), axis=-1) / 200


def mean_over_positives(y, z):
    return tf.reduce_sum(y * tf.square(z)) / tf.reduce_sum(y)


def dense(depth):
    return [layers.Flatten(), *(layers.Dense(64, "tanh", use_bias=False) for _ in range(depth))]


CASES = {
    "Root at 0, 2 layers": lambda: ([*dense(2), layers.Lambda(root)], "mse"),
    "Root at 0, 12 layers": lambda: ([*dense(12), layers.Lambda(root)], "mse"),
    "Root at 0, LSTM": lambda: ([layers.LSTM(16), layers.Lambda(root)], "mse"),
    "Log of a sigmoid": lambda: ([*dense(2), layers.Dense(1)], cross_entropy),
    "Count of 0": lambda: ([*dense(2), layers.Dense(1)], mean_over_positives),
}


def failed_fit(stack, loss):
    """The first batch has a row of zeros, and the second has no positive label."""
    x = np.random.default_rng(0).normal(size=(ROWS, 8, 4)).astype("float32")
    y = (x[:, :1, 0] > 0).astype("float32")
    x[5], y[32:64] = 0, 0
    model = keras.Sequential([keras.Input((8, 4)), *stack])
    model.compile("adam", loss)
    with contextlib.redirect_stderr(io.StringIO()), tfinspect.capture() as run:
        model.fit(x, y, batch_size=32, shuffle=False, verbose=0)
    return model, run


def main():
    print("Fault | Edit found | Time, s | CPU time, s")
    for name, case in CASES.items():
        keras.utils.set_random_seed(0)
        _model, run = failed_fit(*case())
        walls, cpus = [], []
        for _ in range(ROUNDS):
            wall, cpu = time.perf_counter(), time.process_time()
            edit = run.search_fix().edit
            walls.append(time.perf_counter() - wall)
            cpus.append(time.process_time() - cpu)
        times = (f"{statistics.median(each):.1f}" for each in (walls, cpus))
        print(" | ".join([name, "yes" if edit else "no", *times]), flush=True)
