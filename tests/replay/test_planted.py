"""Random models from stock blocks, each with one fault planted at a random place and sample.

The origin and the cause must be those planted, and following the Fix line must cure the model.

`PLANTED=500 pytest tests/replay/test_planted.py` tries 500 of them.
"""

import os
import re
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.models import Apply, errors, watched_fit

ROWS, STEPS, TIME, WIDTH = 4, 4, 3, 3
WORDS = ["red", "green", "blue"]
MODES = {
    "graph": {},
    "xla": {"jit_compile": True},
    "eager": {"run_eagerly": True},
    "grouped": {"steps_per_execution": 3},
}


class Trap(NamedTuple):
    """A function that is sound for operands from 0.5 to 2, and fails for a multiple of `value`."""

    op: str
    phase: str
    value: float
    function: object


TRAPS = [
    Trap("Log", "forward", -1.0, lambda t: tf.math.log(t)),
    Trap("Sqrt", "forward", -1.0, lambda t: tf.sqrt(t)),
    Trap("RealDiv", "forward", 0.0, lambda t: 1.0 / t),
    Trap("Exp", "forward", 200.0, lambda t: tf.exp(t)),
    Trap("Sqrt", "backward", 0.0, lambda t: tf.sqrt(t)),
    Trap("Pow", "backward", 0.0, lambda t: tf.pow(t, 0.3)),
]
MEAN_OF_NOTHING = {
    "ragged": Trap("RealDiv", "forward", 1.0, lambda vectors: tf.reduce_mean(vectors, 1)),
    "text": Trap("RealDiv", "forward", 1.0, lambda total, count: total / count),
}


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.heads = layers.MultiHeadAttention(1, 2)

    def call(self, h):
        return h + self.heads(h, h, use_causal_mask=True)


# Each keeps the shape (rows, TIME, WIDTH).
BLOCKS = {
    "lstm": lambda: layers.LSTM(WIDTH, return_sequences=True),
    "gru": lambda: layers.GRU(WIDTH, return_sequences=True, go_backwards=True),
    "rnn": lambda: layers.Bidirectional(layers.SimpleRNN(WIDTH, return_sequences=True), "sum"),
    "attention": Attention,
    "conv": lambda: layers.Conv1D(WIDTH, 2, padding="same", activation="tanh"),
    "separable": lambda: layers.SeparableConv1D(WIDTH, 2, padding="same"),
    "map_fn": lambda: Apply(lambda h: tf.map_fn(lambda row: tf.tanh(row) + tf.reduce_mean(row), h)),
    "cond": lambda: Apply(lambda h: tf.cond(tf.reduce_sum(h) > 0, lambda: h, lambda: tf.sin(h))),
    "dense": lambda: layers.Dense(WIDTH, "gelu"),
    "batch norm": layers.BatchNormalization,
    "layer norm": layers.LayerNormalization,
    "dropout": lambda: layers.Dropout(0.1),
}


class Planted(layers.Layer):
    """Applies a trap: to the whole batch, to each row in `map_fn`, or at each time step."""

    def __init__(self, trap, setting):
        super().__init__(name="planted")
        self.trap, self.setting = trap, setting

    def spring(self, h, gate):
        operand = (1 + tf.sigmoid(h)) * gate
        if self.trap.phase == "forward":  # Or the gradient would have a fault of its own.
            operand = tf.stop_gradient(operand)
        return h * self.trap.function(operand)

    def call(self, h, gate):
        if self.setting == "map_fn":
            return tf.map_fn(
                lambda pair: self.spring(*pair), (h, gate), fn_output_signature=h.dtype
            )
        if self.setting == "over time":
            turned = tf.map_fn(lambda now: self.spring(now, gate), tf.transpose(h, [1, 0, 2]))
            return tf.transpose(turned, [1, 0, 2])
        return self.spring(h, gate[:, None])


class Bag(layers.Layer):
    """The mean vector of a ragged list of ids, or of a text's words."""

    def __init__(self, source):
        super().__init__(name="bag")
        self.mean = MEAN_OF_NOTHING[source].function
        self.source, self.table = source, self.add_weight(shape=(5, WIDTH))
        self.words = layers.TextVectorization(vocabulary=WORDS) if source == "text" else None

    def call(self, items):
        mean, table = self.mean, tf.tanh(self.table)
        if self.source == "ragged":
            return mean(tf.gather(table, items))
        ids = self.words(items)
        present = tf.cast(ids > 0, "float32")[..., None]
        return mean(tf.reduce_sum(tf.gather(table, ids) * present, 1), tf.reduce_sum(present, 1))


class Net(keras.Model):
    def __init__(self, source, blocks):
        super().__init__()
        self.bag = Bag(source) if source != "dense" else None
        self.first, self.blocks, self.head = layers.Dense(WIDTH), blocks, layers.Dense(1)

    def call(self, x):
        h = self.first(x["series"])
        if self.bag:
            h = self.bag(x["items"])[:, None] + h
        for block in self.blocks:
            h = block(h, x["gate"]) if isinstance(block, Planted) else block(h)
        return self.head(tf.reshape(h, (-1, TIME * WIDTH)))


def items(source, lengths, rng):
    ids = [rng.integers(3, size=length).tolist() for length in lengths]
    if source == "ragged":
        return tf.ragged.constant(ids, "int32")
    return np.array([" ".join(WORDS[i] for i in row) for row in ids], object)


def guarded(advice, function):
    """The function, changed as a piece of advice says."""
    if floor := re.search(r"maximum\(x, (\S+)\)", advice):
        return lambda t: function(tf.maximum(t, float(floor[1])))
    if added := re.search(r"sqrt\(x \+ (\S+)\)", advice):
        return lambda t: function(t + float(added[1]))
    if "total / maximum(count, 1)" in advice:
        return safe_mean
    return {
        "keras.ops.divide_no_nan": lambda t: keras.ops.divide_no_nan(1.0, t),
        "log1p(abs(x))": lambda t: tf.sign(t) * tf.math.log1p(tf.abs(t)),
    }[advice.split()[-1].removesuffix(".")]


def safe_mean(total, count=None):
    if count is None:  # A ragged tensor of vectors.
        total, count = tf.reduce_sum(total, 1), tf.cast(total.row_lengths(), "float32")[:, None]
    return total / tf.maximum(count, 1)


def is_cured_by(advice, model, x, sample):
    """Whether the results and gradients are finite for all the data, with the advice followed."""
    rows, planted = np.arange(len(x["gate"])), [b for b in model.blocks if isinstance(b, Planted)]
    if "scale that input" in advice:
        x = x | {"gate": x["gate"] / np.abs(x["gate"]).max()}
    elif "drop" in advice:
        rows = rows[rows != sample]
    elif planted:
        trap = planted[0].trap
        planted[0].trap = trap._replace(function=guarded(advice, trap.function))
    else:
        model.bag.mean = guarded(advice, model.bag.mean)
    with tf.GradientTape() as tape:
        output = model({name: tf.gather(part, rows) for name, part in x.items()})
    gradients = (g for g in tape.gradient(output, model.trainable_weights) if g is not None)
    return all(np.isfinite(tf.convert_to_tensor(each)).all() for each in (output, *gradients))


# Another row in the bad one's place changes the shapes of these steps. In 17, the text is at fault.
EAGER_WITH_TEXT = 17, 289


@pytest.mark.parametrize("seed", sorted({*range(int(os.getenv("PLANTED", "8"))), *EAGER_WITH_TEXT}))
def test_a_planted_fault_is_found_exactly(seed):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)

    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    mode, count = pick(MODES), ROWS * STEPS
    source = "dense" if mode == "xla" else pick(["dense", "ragged", "text"])  # XLA has neither.
    names = [pick(BLOCKS) for _ in range(rng.integers(1, 3))]
    blocks, sample = [BLOCKS[name]() for name in names], int(rng.integers(count))
    gates, lengths = rng.uniform(0.5, 1, (count, 1)).astype("float32"), rng.integers(1, 4, count)
    if source != "dense" and rng.random() < 0.3:
        trap, layer, setting = MEAN_OF_NOTHING[source], "bag", None
        lengths[sample] = 0
    else:
        trap, layer, setting = pick(TRAPS), "planted", pick(["plain", "map_fn", "over time"])
        gates[sample] = trap.value
        blocks.insert(rng.integers(len(blocks) + 1), Planted(trap, setting))
    x = {"series": rng.normal(size=(count, TIME, 2)).astype("float32"), "gate": gates}
    if source != "dense":
        x["items"] = items(source, lengths, rng)
    model = Net(source, blocks)
    model.compile(pick(["sgd", "sgd", "adam"]), "mse", **{"jit_compile": False, **MODES[mode]})
    run = watched_fit(
        model, x, rng.normal(size=count), batch_size=ROWS, shuffle=pick([True, False])
    )

    found = [(e.phase, e.op_type, e.layer, e.file, e.line, e.samples) for e in errors(run)]
    line = trap.function.__code__.co_firstlineno
    planted = (trap.phase, trap.op, layer, __file__, line, (sample,))
    assert found == [planted], (mode, source, names, setting)

    error = errors(run)[0]
    cause = "empty" if layer == "bag" else "slope" if trap.phase == "backward" else "data"
    assert error.cause == cause, error
    assert any(check.claim == "cause" and check.cured for check in error.checks)
    for advice in error.fix.split(". Or "):
        assert is_cured_by(advice, model, x, sample), error
