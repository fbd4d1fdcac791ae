"""Lineage through loops and branches, and rows wherever the batch is taken apart."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, errors, watched_fit, where


def origin_of(function, *arguments):
    step = tfinspect.watch(tf.function(function))
    step(*arguments)
    return step.run.origin


def counted(x):
    def turn(i, total, kept):
        return i + 1, tf.tanh(total + x[:, i]), kept.write(i, total)

    _, last, kept = tf.while_loop(
        lambda i, *_: i < 3, turn, (0, x[:, 0], tf.TensorArray("float32", 3))
    )
    return last + tf.reduce_sum(kept.stack(), 0) + kept.read(1)


LOOPS = {
    "LSTM": lambda: layers.LSTM(2),
    "GRU": lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "SimpleRNN": lambda: layers.SimpleRNN(2),
    "map_fn": lambda: Apply(lambda x: tf.map_fn(tf.tanh, x)),
    "nested": lambda: Apply(lambda x: tf.map_fn(lambda row: tf.map_fn(tf.tanh, row), x)),
    "while_loop": lambda: Apply(counted),
    "cond": lambda: Apply(lambda x: tf.cond(tf.size(x) > 1, lambda: x * x, lambda: x)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_gradient_that_flows_back_through_a_loop_keeps_its_origin(name):
    sequence, gate = keras.Input((3, 2)), keras.Input((1,))
    h = layers.Flatten()(LOOPS[name]()(layers.Dense(2)(sequence)))
    root = Apply(lambda pair: tf.sqrt(pair[1] * (1 + pair[0] ** 2)), name="root")([h, gate])
    model = keras.Model([sequence, gate], layers.Dense(1)(root))
    model.compile("sgd", "mse", jit_compile=False)
    x, gates = np.random.default_rng(0).normal(size=(16, 3, 2)), np.ones((16, 1))
    gates[11] = 0
    run = watched_fit(model, [x, gates], np.ones(16))
    assert [where(f) for f in run.findings if f.kind == "non_finite"] == [
        (1, "backward", "root", "Sqrt", (3,))
    ]
    assert len(run.origin.recorded.trace.harmful_births) <= 2  # The infinity, and 0 times it.


THROUGH = {
    "map_fn": lambda x: tf.map_fn(tf.tanh, x),
    "scan": lambda x: tf.transpose(tf.scan(lambda a, b: b, tf.transpose(x))),
    "gather": lambda x: tf.TensorArray("float32", 2).scatter([1, 0], x).gather([1, 0]),
    "concat": lambda x: tf.TensorArray("float32", 2).split(x, [1, 1]).concat(),
}


@pytest.mark.parametrize("through", THROUGH)
def test_a_list_keeps_two_births_apart(through):
    def step(a, b):
        return THROUGH[through](tf.math.log(a) + tf.sqrt(b))[:, 1]

    origin = origin_of(step, tf.constant([[1.0, 1], [-1, 1]]), tf.constant([[1.0, 1], [1, -1]]))
    assert (origin.op_type, origin.rows) == ("Sqrt", (1,))


def test_what_is_read_from_a_list_is_linked_to_what_was_written_there():
    @tf.function
    def step(x):
        kept = tf.TensorArray("float32", 2).write(0, tf.sqrt(x))
        return kept.write(0, tf.exp(x)).read(0), kept.read(0)

    dumps = origin_of(step, tf.constant([-1.0])).recorded.dumps
    reads = [dump for dump in dumps if dump.op_type == "TensorListGetItem"]
    assert [[read.op_type for read in dump.inputs] for dump in reads] == [["Exp"], ["Sqrt"]]


def log_sum(row):
    return tf.math.log(tf.reduce_sum(row))


TAKEN_APART = {
    "in map_fn": lambda x: tf.map_fn(log_sum, x),
    "after map_fn": lambda x: tf.math.log(tf.map_fn(tf.reduce_sum, x)),
    "python loop": lambda x: tf.stack([log_sum(row) for row in tf.unstack(x)]),
    "slice": lambda x: tf.math.log(x[1:]),
    "shuffle": lambda x: tf.math.log(tf.gather(x, [3, 0, 1, 4, 5, 2])),
    "reverse": lambda x: tf.math.log(tf.reverse(x, [0])),
    "reverse slice": lambda x: tf.math.log(x[::-1]),
    "roll": lambda x: tf.math.log(tf.roll(x, 1, 0)),
    "twice": lambda x: tf.math.log(tf.concat([x, x], 0)),
    "boolean_mask": lambda x: tf.math.log(tf.boolean_mask(x, x != 1)),
    "time first": lambda x: tf.math.log(tf.reshape(tf.transpose(x), [-1])),
    "ragged": lambda x: tf.math.log(tf.RaggedTensor.from_tensor(x, [1, 2, 3, 0, 2, 1])),
    "sparse": lambda x: tf.math.log(tf.sparse.from_dense(x).values),
}


@pytest.mark.parametrize("name", TAKEN_APART)
def test_rows_survive(name):
    x = np.ones((6, 3), "float32")
    x[[2, 4], 1] = -5.0
    assert origin_of(TAKEN_APART[name], tf.constant(x)).rows == (2, 4)


def test_a_total_over_a_loop_belongs_to_no_row():
    origin = origin_of(lambda x: tf.math.log(tf.foldl(tf.add, x)), -tf.ones((4, 2)))
    assert origin.rows is None


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (lambda r: tf.reduce_mean(r, 1), 1),
        (lambda r: tf.math.log(r), 3),
        (lambda r: tf.math.log(r.to_tensor(1.0)), 3),
        (lambda r: r / tf.reduce_sum(r, 1, keepdims=True), 3),
        (lambda r: tf.map_fn(tf.math.log, r), 3),
        (lambda r: tf.math.log(tf.map_fn(tf.tanh, r)), 3),
        (lambda r: tf.map_fn(tf.reduce_mean, r, fn_output_signature="float32"), 1),
    ],
)
def test_rows_of_a_ragged_batch(function, row):
    ragged = tf.ragged.constant([[1.0, 2.0], [], [3.0], [-1.0, 1.0], [4.0]])
    assert origin_of(function, ragged).rows == (row,)


@pytest.mark.parametrize(
    "options",
    [{}, {"output_mode": "tf_idf", "ngrams": 2}, {"output_mode": "count", "split": "character"}],
    ids=str,
)
def test_rows_after_text_vectorization(options):
    words = layers.TextVectorization(**options)
    words.adapt(["a b", "c"])
    texts = tf.constant(["a b", "c", "", "b"])  # As many words as rows, but not one in each.
    origin = origin_of(lambda x: 1 / tf.reduce_sum(tf.cast(words(x), "float32"), 1), texts)
    assert origin.rows == (2,)


KEEP = np.arange(24).reshape(6, 4) == 14
DROPS = {
    "where": lambda h: tf.where(KEEP, h, 0.0),
    "reshaped": lambda h: tf.boolean_mask(tf.reshape(h, [-1]), KEEP.ravel()),
    "whole rows": lambda h: tf.where(KEEP.any(1), tf.reduce_sum(h @ tf.ones((4, 4)), 1), 0.0),
    "as NaN": lambda h: tf.where(KEEP, h - h, 0.0),
    "after a loop": lambda h: tf.where(KEEP, tf.map_fn(tf.square, h), 0.0),
    "decided": lambda h: tf.where(KEEP, tf.cast(h * 0, "int32"), 0),
}


@pytest.mark.parametrize("drop", DROPS)
def test_rows_are_those_that_reached_the_harm(drop):
    origin = origin_of(lambda x: tf.reduce_sum(DROPS[drop](tf.math.log(x))), tf.zeros((6, 4)))
    assert (origin.op_type, origin.rows) == ("Log", (3,))


def test_the_value_and_column_are_those_that_reached_the_harm():
    x = -np.arange(1.0, 25.0, dtype="float32").reshape(6, 4)
    origin = origin_of(lambda x: tf.where(KEEP, tf.sqrt(x), 0.0), tf.constant(x))
    assert origin.columns == (2,)
    assert "-15 in row 3" in origin.message


@pytest.mark.parametrize(
    "spread", [lambda h: h - tf.reduce_mean(h, 0), lambda h: tf.matmul(h, h, transpose_b=True)]
)
def test_a_row_that_spreads_to_the_others_is_not_dropped_with_its_own(spread):
    x = tf.constant([[1.0], [-1], [1], [-1]])
    assert origin_of(lambda x: spread(tf.sqrt(x))[:2], x).rows == (1, 3)


def test_samples_whose_zero_is_masked_are_not_counted():
    def loss(y, predicted):
        return tf.where(y[:, :1] > 0, tf.math.log(y[:, 1:]), 0.0) * predicted

    y = np.zeros((16, 2), "float32")
    y[11, 0] = 1
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile("sgd", loss)
    (error,) = errors(watched_fit(model, np.arange(16.0)[:, None], y))
    assert error.samples == (11,)
    assert "of 16" not in error.message
