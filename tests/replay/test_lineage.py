"""Only the values that really flowed are followed, element by element."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.models import Apply, data, errors, net, watched_fit, watched_predict

KEEP_SECOND = {
    "where": lambda both: tf.where([[False], [True]], both, 0.0),
    "slice": lambda both: both[1:],
    "gather": lambda both: tf.gather(tf.transpose(both), [1], axis=1),
    "reduce": lambda both: tf.reduce_sum(both, 1)[1],
    "matmul": lambda both: tf.unstack(both @ tf.ones((2, 3)))[1],
    "softmax": lambda both: tf.nn.softmax(both)[1],
}


@pytest.mark.parametrize("keep", KEEP_SECOND)
def test_an_earlier_nan_in_the_same_tensor_that_is_dropped_is_a_notice(keep):
    @tfinspect.watch
    @tf.function
    def step(a, b):
        return KEEP_SECOND[keep](tf.math.log(a) + tf.sqrt(b))

    step(tf.constant([[-1.0, 1.0], [1.0, 1.0]]), tf.constant([[1.0, 1.0], [1.0, -1.0]]))
    found = [(f.severity, f.op_type, f.rows) for f in step.run.findings]
    assert found == [("error", "Sqrt", (1,)), ("notice", "Log", (0,))]


@pytest.mark.parametrize(
    "move",
    [
        lambda x: tf.reshape(x, (-1, 2)),
        tf.transpose,
        lambda x: x[None, :, :, None],
        lambda x: tf.stack([x, x, x]),
        lambda x: tf.einsum("bi,ij->jb", x, tf.eye(8)),
        lambda x: tf.matmul(tf.eye(8), x, transpose_b=True),
        lambda x: tf.reduce_min(tf.transpose(x), 0),
    ],
)
def test_rows_follow_the_batch_axis_even_in_a_square_tensor(move):
    x = np.ones((8, 8), "float32")
    x[5, 2] = -1.0
    step = tfinspect.watch(tf.function(lambda x: tf.math.log(move(x))))
    step(x)
    assert step.run.origin.rows == (5,)


@pytest.mark.parametrize("drop", [lambda x: tf.reduce_min(x, 0), lambda x: -tf.transpose(x) @ x])
def test_a_tensor_without_a_batch_axis_has_no_rows(drop):
    x = np.ones((8, 8), "float32")
    x[5, 2] = -1.0
    step = tfinspect.watch(tf.function(lambda x: tf.math.log(drop(x))))
    step(x)
    assert step.run.origin.rows is None


def mask(name):
    return Apply(lambda x: tf.where([True, False, True, True], x, -np.inf), name=name)


def test_a_harmless_infinity_is_a_notice_until_its_layer_is_ignored():
    run = watched_fit(net(mask("mask"), Apply(lambda x: tf.nn.softmax(2 * x))), *data())
    assert [(f.severity, f.layer) for f in run.findings] == [("notice", "mask")]
    run.ignored = ["mask"]
    assert run.findings == []


def test_a_new_infinity_among_intended_ones():
    x, _ = data(64)
    x[43, 0] = 0.0
    model = keras.Sequential(
        [keras.Input((4,)), mask("mask"), Apply(lambda h: h + 1 / h, name="f")]
    )
    (error,) = errors(watched_predict(model, x, ignore="mask"))
    assert (error.step, error.layer, error.rows) == (5, "f", (3,))


def test_a_layer_object_is_told_from_its_namesake():
    def block(name):
        return keras.Sequential([keras.Input((4,)), mask("mask"), Apply(tf.exp)], name=name)

    first, second = block("first"), block("second")
    run = watched_predict(net(first, second), data()[0], ignore=second.layers[0])
    assert run.ignored == ("net/second/mask",)
    assert [finding.layer_path for finding in run.findings] == ["net/first/mask"]


def test_ignoring_never_hides_a_ruined_loss():
    model = keras.Sequential([keras.Input((4,)), mask("mask")])
    model.compile(loss="mae")
    with tfinspect.capture(ignore="mask") as run:
        model.evaluate(*data(), verbose=0)
    assert run.origin.layer == "mask"
    assert "comes from this ignored layer" in run.origin.message


def test_each_gradient_that_an_optimizer_hands_on_is_read_from_that_gradient_alone():
    run = watched_fit(net(keras.layers.Dense(5)), *data())
    handed_on = [dump for dump in run.steps[0].dumps if dump.op_type == "IdentityN"]
    assert len({dump.shape for dump in handed_on}) > 2
    for dump in handed_on:
        (read,) = dump.inputs
        np.testing.assert_array_equal(dump.get_tensor(), read.get_tensor())


def test_nans_that_pass_a_custom_gradient_side_by_side_keep_their_own_origins():
    @tf.custom_gradient
    def both(a, b):
        return (a, b), lambda *upstream: upstream

    @tfinspect.watch
    @tf.function
    def step(a, b):
        return tf.reduce_sum(both(tf.math.log(a), tf.sqrt(b))[1])

    step(tf.constant([[-1.0], [1.0]]), tf.constant([[1.0], [-1.0]]))
    assert [(f.op_type, f.rows) for f in errors(step.run)] == [("Sqrt", (1,))]
