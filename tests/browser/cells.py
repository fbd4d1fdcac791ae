"""The code that the browser tests put in their notebooks."""

SETUP = """
%load_ext tfinspect
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfinspect
"""

# The mask's -inf is intended. One sequence is all padding, and softmax turns its row into NaN.
MODEL = """
class Scores(layers.Layer):
    def call(self, x):
        return tf.matmul(x, x, transpose_b=True) / 2.0


class HidePadding(layers.Layer):
    def call(self, scores, keep):
        return tf.where(keep[:, None, :] > 0, scores, -np.inf)


class Attend(layers.Layer):
    def call(self, scores, values):
        weights = tf.nn.softmax(scores)
        return tf.reduce_mean(weights @ values, axis=1)


def build():
    keras.utils.set_random_seed(0)
    tokens, keep = keras.Input((5, 4), name="tokens"), keras.Input((5,), name="keep")
    h = layers.Dense(4, name="project")(tokens)
    scores = HidePadding(name="hide_padding")(Scores(name="scores")(h), keep)
    h = Attend(name="attend")(scores, h)
    model = keras.Model([tokens, keep], layers.Dense(1, name="head")(h), name="net")
    model.compile(keras.optimizers.SGD(0.004), "mse")
    return model


rng = np.random.default_rng(0)
x = rng.normal(size=(8000, 5, 4)).astype("float32")
lengths = rng.integers(2, 6, size=8000)
lengths[6789] = 0
keep = (np.arange(5) < lengths[:, None]).astype("float32")
y = (x[:, :, 0] * keep).sum(axis=1) / np.maximum(lengths, 1) + 1.5
"""

FIT = """
%%tfinspect
model = build()
history = model.fit([x, keep], y, shuffle=False, verbose=0)
"""

ROOT = """
class Root(layers.Layer):
    def call(self, x):
        return tf.sqrt(x)
"""

# TensorFlow reads the last layer's weights before the LSTM has run.
HEALTHY = """
%%tfinspect
first = keras.Sequential([layers.Dense(4, kernel_initializer="ones", name="dense")], name="first")
rest = [layers.LSTM(4), layers.Activation("softplus", name="soft"), layers.Dense(1, name="dense")]
stack = keras.Sequential([keras.Input((5, 4)), first, *rest], name="stack")
stack.compile("sgd", "mse")
history = stack.fit(100 * x[:8], y[:8], validation_data=(x[:8], y[:8]), verbose=0)
"""

LOOP = """
%%tfinspect
class Balance(layers.Layer):
    state_size = 2

    def call(self, deposit, states):
        balance = states[0] + deposit
        return tf.math.log(balance), [balance]


deposits = np.ones((8, 300, 2), "float32")
deposits[3, 4] = -5000
ledger = keras.Sequential([keras.Input((300, 2)), layers.RNN(Balance(), return_sequences=True)])
sizes = ledger.predict(deposits, verbose=0)
"""

NAME = "<b><img src=x onerror=alert(1)>"
MARKUP = f"""
%%tfinspect
class Measure(layers.Layer):
    def call(self, words):
        return tf.math.log(-tf.cast(tf.strings.length(words), "float32"))


words = keras.Input((1,), dtype="string")
reader = keras.Model(words, Measure(name={NAME!r})(words))
reader.compile(run_eagerly=True)  # A graph takes no such name.
sizes = reader.predict(tf.constant([['<a href="x">link</a>']] * 2), verbose=0)
"""

# No value is kept, and recomputing one lasts until it is interrupted.
FORGETFUL = """
invert = tfinspect.watch(tf.function(lambda x: 1 / x), memory=0)
invert(tf.constant([4.0, 0.0]))
stall_next_replay()
invert.run
"""

# Trains on healthy rows until the file "fail" appears, and ends when "stop" does.
ENDLESS = """
%%tfinspect --no-stop
def batches():
    while not pathlib.Path("stop").exists():
        time.sleep(0.02)
        rows = slice(6784, 6816) if pathlib.Path("fail").exists() else slice(0, 32)
        yield (x[rows], keep[rows]), y[rows]


history = build().fit(batches(), verbose=0)
"""

# `wait_for` holds a cell until the test makes a file of that name.
HELPERS = """
import gc, pathlib, time
from unittest import mock

from tfinspect.inspector import kernel, registry
from tfinspect.replay.recorder import Recorder


def stall_next_replay():
    "It lasts until it is interrupted, or the test has surely failed."
    stall = mock.patch.object(Recorder, "add", lambda *_: (stall.stop(), time.sleep(60)))
    stall.start()


def afresh(run):
    "The run as if it had just been made."
    run.ignored = []
    registry._inspections.pop(kernel.key_of(run), None)
    tfinspect.history.add(run)
    return run


def is_finite(model):
    return all(np.isfinite(weight).all() for weight in model.get_weights())


def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)


def each_epoch(action):
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


def rows(start, stop):
    return [x[start:stop], keep[start:stop]], y[start:stop]
"""

LOAD = "import tfinspect\ntfinspect.load('nan.tfinspect')"

# The bad sample comes in step 65.
PREDICTS_IN_FIT = """
def look(epoch):
    model.predict(rows(0, 4)[0], verbose=0)
    if epoch == 1:
        wait_for("looked")


good, bad = (((*part[0],), part[1]) for part in (rows(0, 32), rows(6784, 6816)))
batches = (bad if step == 65 else good for step in range(200))
history = model.fit(batches, epochs=5, steps_per_epoch=20, callbacks=[each_epoch(look)], verbose=0)
"""

HOUSES = """
import pandas as pd

rng = np.random.default_rng(0)
names = [f"<b>{n}</b>.csv" for n in range(200)]
houses = pd.DataFrame(rng.random((200, 3)).round(2), names, ["rooms", "<i>age</i>", "area"])
prices = houses.sum(axis=1).round(2).rename("price")
houses.iloc[[25, 151], 1] = np.nan
houses.iloc[90, 2] = np.inf


def linear(*shape):
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(1)], name="net")
    model.compile("sgd", "mse")
    return model
"""

FIT_HOUSES = """
%%tfinspect
model = linear(3)
history = model.fit(houses, prices, batch_size=10, shuffle=False, verbose=0)
"""

# A scan of these lasts until it is cancelled.
SLOW_BATCHES = """
%%tfinspect
class Slow(keras.utils.PyDataset):
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        time.sleep(0.05)
        rows = slice(index % 20 * 10, index % 20 * 10 + 10)
        return houses.to_numpy()[rows], prices.to_numpy()[rows]


model, slow = linear(3), Slow()
history = model.fit(slow, shuffle=False, verbose=0)
"""

IMAGES = """
%%tfinspect
images = np.full((4, 24, 32, 3), 100, "float32")
images[..., 0], images[..., 1] = 10 * np.arange(24)[:, None], 8 * np.arange(32)
images[1, 2, 3, 0] = np.nan
model = linear(24, 32, 3)
history = model.fit(((images, np.ones(4)) for _ in range(3)), shuffle=False, verbose=0)
"""

# One price lies so far out that its density underflows to 0.
MIXTURE = """
%%tfinspect
def likelihood(price, predicted):
    density = tf.exp(-0.5 * tf.square(price[:, None] - predicted))
    return -tf.math.log(tf.reduce_mean(density, axis=-1))


keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
features = rng.normal(size=(8000, 4)).astype("float32")
price = features @ [1, 0.5, -1, 0.2] + 1.5
price[6789] = 26
hidden = layers.Dense(16, "relu", name="hidden")
mixture = keras.Sequential([keras.Input((4,)), hidden, layers.Dense(6, name="means")], name="net")
mixture.compile(keras.optimizers.SGD(0.02), likelihood)
history = mixture.fit(features, price, shuffle=False, verbose=0)
"""

# The edit's line is not the one that IPython counts, nor are its characters all of one length.
LOSS = """

# 🙂 <b>not bold</b>
def log_loss(labels, logits):
    chances = tf.nn.softmax(logits)
    return -tf.reduce_sum(labels * tf.math.log(chances), axis=-1)
"""

FIT_WITH_LOSS = """
%%tfinspect
keras.utils.set_random_seed(0)
points = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
classes = np.eye(3, dtype="float32")[points[:, :3].argmax(axis=1)]
points[40] *= 400
classifier = keras.Sequential([keras.Input((4,)), layers.Dense(3)], name="net")
classifier.compile(keras.optimizers.SGD(0.01), log_loss)
history = classifier.fit(points, classes, batch_size=16, shuffle=False, verbose=0)
"""

# The next edit is tried until that is cancelled, or the test has surely failed.
STALL_NEXT_PROOF = """
from tfinspect.causes.edits.proof import Prover


def prove(self, proposal, edited, tick):
    stall.stop()
    for _ in range(1200):
        tick()
        time.sleep(0.05)


stall = mock.patch.object(Prover, "prove", prove)
stall.start();
"""

# One label makes the loss spike. After the first epoch, which waits, a callback kills a layer.
DYING = """
%%tfinspect --every 2
def kill(epoch):
    if epoch == 0:
        wait_for("seen")
        dying.get_layer("second").bias.assign(np.full(16, -9.0))


keras.utils.set_random_seed(0)
points = np.random.default_rng(0).normal(size=(720, 4)).astype("float32")
sums = points.sum(axis=1)
sums[500] = 300
hidden = [layers.Dense(16, "relu", name=name) for name in ("first", "second", "third")]
dying = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1, name="head")], name="net")
dying.compile("adam", "mse")
history = dying.fit(
    points, sums, 8, 2, 0, [each_epoch(kill)], validation_split=0.1, shuffle=False
)
"""

PORT = """
def network(name, epsilon):
    keras.utils.set_random_seed(0)
    norm = layers.LayerNormalization(epsilon=epsilon, name="norm")
    stack = [layers.Dense(12, name="embed"), norm, layers.Dense(12, "tanh", name="mix")]
    return keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3, name="head")], name=name)


batch = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
ours, port = network("net", 1e-5), network("port", 0.1)
tfinspect.compare(ours, port, batch)
"""
