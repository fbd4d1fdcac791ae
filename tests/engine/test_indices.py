import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, errors, fit, net, watched_fit, watched_predict, where

ROWS = tf.ones((8, 2))
INDEXED = {
    "GatherV2": lambda ids: tf.gather(tf.ones((3, 2)), ids),
    "GatherNd": lambda ids: tf.gather_nd(tf.ones((3, 2)), ids[:, None]),
    "ScatterNd": lambda ids: tf.scatter_nd(ids[:, None], ROWS, (3, 2)),
    "TensorScatterAdd": lambda ids: tf.tensor_scatter_nd_add(tf.ones((3, 2)), ids[:, None], ROWS),
    "UnsortedSegmentSum": lambda ids: tf.math.unsorted_segment_sum(ROWS, ids, 3),
    "UnsortedSegmentProd": lambda ids: tf.math.unsorted_segment_prod(ROWS, ids, 3),
    "UnsortedSegmentMin": lambda ids: tf.math.unsorted_segment_min(ROWS, ids, 3),
    "UnsortedSegmentMax": lambda ids: tf.math.unsorted_segment_max(ROWS, ids, 3),
}


def ids_with(value, samples=160):
    ids = np.arange(samples, dtype="int32") % 3
    ids[141] = value
    return ids


def indexing(op, jit):
    class Model(keras.Model):
        def call(self, ids):
            return tf.cast(ids, "float32") + tf.reduce_sum(tf.tanh(INDEXED[op](ids)))

    model = Model()
    model.compile(jit_compile=jit)
    return model


@pytest.mark.parametrize("op", INDEXED)
def test_xla_lets_it_pass_and_we_do_not(op):
    (error,) = errors(watched_predict(indexing(op, jit=True), ids_with(7)))
    assert (error.kind, *where(error)) == ("index_out_of_range", 17, "forward", None, op, (5,))
    assert (error.samples, error.file) == ((141,), __file__)
    assert "7 in row 5" in error.message
    assert "the bound is 3" in error.message
    assert error.recorded.trace.notes == ()


@pytest.mark.parametrize("op", ["GatherV2", "UnsortedSegmentSum"])
def test_where_the_kernel_raises_the_finding_is_the_same(op):
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        indexing(op, jit=False).predict(ids_with(7), batch_size=8, verbose=0)
    (error,) = errors(run)
    assert (error.kind, *where(error)) == ("index_out_of_range", 17, "forward", None, op, (5,))
    assert run.origin is None


def test_a_negative_segment_id_is_dropped_by_design():
    assert errors(watched_predict(indexing("UnsortedSegmentSum", True), ids_with(-1))) == []


def embedding(**options):
    return net(layers.Embedding(3, 2, name="embed"), layers.Flatten(), width=1, **options)


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_an_embedding_under_xla_is_checked_at_every_step(steps_per_execution):
    model = embedding(jit_compile=True, steps_per_execution=steps_per_execution)
    run = watched_fit(model, ids_with(3)[:, None], np.zeros(160), epochs=2)
    (error,) = errors(run)
    assert (error.step, error.layer, error.rows, error.count) == (17, "embed", (5,), 2)
    assert run.calls[0].step_count == 40


def test_keras_wraps_a_small_negative_id():
    run = watched_fit(embedding(jit_compile=True), ids_with(-1)[:, None], np.zeros(160))
    assert errors(run) == []


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"steps_per_execution": 4}], ids=str
)
def test_an_embedding_whose_kernel_raises(options):
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        fit(embedding(**options), ids_with(3)[:, None], np.zeros(160))
    assert [(e.step, e.layer, e.rows) for e in errors(run)] == [(17, "embed", (5,))]


def test_a_label_that_yields_nan_is_non_finite():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = keras.Sequential([keras.Input((1,)), layers.Dense(3), Apply(tf.identity)])
    model.compile("sgd", loss, jit_compile=True)
    (error,) = errors(watched_fit(model, np.ones((160, 1), "float32"), ids_with(3)))
    assert (error.kind, error.step, error.rows) == ("non_finite", 17, (5,))
    assert "label 3" in error.message


@pytest.mark.parametrize("jit", [False, True])
def test_an_op_that_is_told_to_ignore_bad_indices_may(jit):
    def read(ids):
        return tf.gather_nd(tf.ones((3, 2)), ids[:, None], bad_indices_policy="IGNORE")

    step = tfinspect.watch(tf.function(read, jit_compile=jit))
    step(tf.constant([0, 7]))
    assert errors(step.run) == []


@pytest.mark.parametrize(
    ("op", "words", "function"),
    [
        ("SparseSegmentSum", "index 7", lambda v, i: tf.sparse.segment_sum(v * 1, i, [0, 1])),
        ("SparseSegmentMean", "index 7", lambda v, i: tf.sparse.segment_mean(v * 1, i, [0, 1])),
        (
            "SparseSegmentSqrtNWithNumSegments",
            "segment id 7",
            lambda v, i: tf.sparse.segment_sqrt_n(v * 1, [0, 1], i, num_segments=3),
        ),
        ("ResourceScatterNdMin", "index 7", lambda v, i: v.scatter_nd_min(i[:, None], ROWS[:2])),
        ("ResourceScatterNdMax", "index 7", lambda v, i: v.scatter_nd_max(i[:, None], ROWS[:2])),
    ],
)
def test_sparse_segments_and_scattered_extremes(op, words, function):
    table = tf.Variable(tf.ones((3, 2)))
    step = tfinspect.watch(tf.function(lambda ids: function(table, ids)))
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant([0, 7]))
    (error,) = errors(step.run)
    assert (error.kind, error.op_type, error.rows) == ("index_out_of_range", op, (1,))
    assert words in error.message
