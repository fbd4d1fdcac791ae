"""A NaN that ends in an argmax, a cast or a check of the user's own still has an origin."""

import platform

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, data, errors, fit, net, watched_fit, watched_predict, where

DECISIONS = {
    "argmax": lambda h: tf.argmax(h, -1),
    "argmin": lambda h: keras.ops.argmin(h, -1),
    "top-k": lambda h: tf.math.top_k(h, 2).indices,
    "sort": lambda h: tf.gather(tf.range(4.0), tf.argsort(h)),
    "sampling": lambda h: tf.random.stateless_categorical(h, 1, [1, 2]),
    "cast to integers": lambda h: tf.cast(h, "int32"),
}
CHECKS = {
    "check_numerics": lambda h: tf.debugging.check_numerics(h, "h"),
    "assert_all_finite": lambda h: tf.debugging.assert_all_finite(h, "h"),
    "assert_less": lambda h: tf.debugging.assert_less(h, 100.0),
    "Assert": lambda h: tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(h)), ["h"]),
    "count": lambda h: tf.debugging.assert_equal(
        tf.reduce_sum(tf.cast(tf.math.is_nan(h), "float32")), 0.0
    ),
}


def marked():
    x, y = data(160)
    x[141, 2] = -1.0
    return x, y


def after_log(function, **options):
    model = keras.Sequential([Apply(tf.math.log, name="log"), Apply(function, name="last")])
    model.compile(**{"jit_compile": False, **options})
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in DECISIONS),
        ("argmax", {"jit_compile": True}),
        *((name, {"run_eagerly": True}) for name in ("argmax", "sampling", "cast to integers")),
        ("cast to integers", {"steps_per_execution": 4}),
    ],
    ids=str,
)
def test_a_decision_on_nan_is_harm_at_any_step(name, options):
    model = after_log(lambda h: DECISIONS[name](2 * h), **options)
    run = watched_predict(model, marked()[0])
    (error,) = run.findings
    assert (*where(error), error.samples) == (17, "forward", "log", "Log", (5,), (141,))
    assert (error.severity, run.calls[0].gaps) == ("error", ())
    assert name in error.message
    assert 'in layer "last"' in error.message


@pytest.mark.parametrize(
    "drop",
    [
        lambda h: tf.where(tf.math.is_nan(h), -1, tf.cast(h, "int32")),
        lambda h: tf.where(tf.math.is_nan(h[:, 2]), tf.constant(-1, "int64"), tf.argmax(h, -1)),
        lambda h: tf.cast(h, "int32") * tf.cast(tf.math.is_finite(h), "int32"),
        lambda h: tf.cast(h, "int32")[:, :2],
    ],
)
def test_a_decision_that_is_dropped_is_no_harm(drop):
    run = watched_predict(after_log(drop), marked()[0])
    assert [(f.severity, f.step) for f in run.findings] == [("notice", 17)]


def test_a_decision_in_training_reaches_the_loss():
    route = Apply(lambda x: x * tf.one_hot(tf.argmax(2 * tf.math.log(x), -1), 4), name="route")
    (error,) = errors(watched_fit(net(route), *marked()))
    assert where(error) == (17, "forward", "route", "Log", (5,))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Elsewhere NaN is cast to a valid id.")
def test_a_missing_id_that_makes_an_embedding_raise_is_the_origin():
    x = np.ones((32, 1), "float32")
    x[21] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        fit(net(layers.Embedding(3, 2), layers.Flatten(), width=1), x, np.zeros(32))
    assert where(run.origin) == (2, "input", None, None, (5,))


def first_or_largest(row):
    is_large = tf.reduce_any(row > 9)
    return tf.cond(is_large, lambda: tf.constant(0, "int64"), lambda: tf.argmax(row))


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("pick", [tf.argmax, first_or_largest])
def test_a_decision_inside_a_loop_or_a_branch(pick, xla):
    looped = after_log(lambda h: tf.map_fn(pick, h, fn_output_signature="int64"))
    looped.compile(jit_compile=xla)
    x = data()[0]
    with tfinspect.capture() as run:
        watched = looped.predict(x, batch_size=8, verbose=0)
    np.testing.assert_array_equal(watched, x.argmax(axis=1))
    assert not errors(run)
    x[19, 2] = -1.0
    assert where(watched_predict(looped, x).origin) == (2, "forward", "log", "Log", (3,))


def test_a_decision_in_a_loops_condition_is_a_gap():
    def count(h):
        return tf.while_loop(lambda n: n < tf.argmax(h[0]), lambda n: [n + 1], [np.int64(0)])[0][
            None
        ]

    (gap,) = watched_predict(after_log(count), data()[0]).calls[0].gaps
    assert "a loop's condition" in gap


def test_the_test_for_nan_leaves_a_rewritten_argmax_as_it_was():
    x = np.array([[30.0, 40.0, 50.0]] * 8, "float32")  # Each sigmoid is exactly 1.
    model = keras.Sequential([Apply(lambda h: tf.argmax(tf.sigmoid(h), -1))])
    with tfinspect.capture():
        watched = model.predict(x, verbose=0)
    np.testing.assert_array_equal(watched, model.predict(x, verbose=0))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Elsewhere NaN is cast to a valid id.")
@pytest.mark.parametrize("labels", ["int32", "float32"])
def test_stock_ids_labels_and_metrics_need_no_tap(labels, monkeypatch):
    monkeypatch.setattr("tfinspect.execute.compiled.step.Compiled._make_tapping", None)
    model = keras.Sequential(
        [keras.Input((1,)), layers.Embedding(3, 2), layers.Flatten(), layers.Dense(3, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"], jit_compile=False)
    assert errors(watched_fit(model, np.ones((16, 1), "float32"), np.ones(16, labels))) == []


def checked(check):
    return Apply(lambda h: (check(h), h)[1], name="checked")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in CHECKS),
        ("check_numerics", {"run_eagerly": True}),
        ("check_numerics", {"steps_per_execution": 4}),
        ("assert_less", {"steps_per_execution": 4}),
    ],
    ids=str,
)
def test_the_value_that_made_a_check_raise_has_an_origin(name, options):
    model = net(Apply(tf.sqrt, name="root"), layers.Dense(3), checked(CHECKS[name]), **options)
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        fit(model, *marked())
    (error,) = errors(run)
    assert (*where(error), error.samples) == (17, "forward", "root", "Sqrt", (5,), (141,))
    assert 'in layer "checked", which raised' in error.message


def test_an_assertion_about_finite_values_blames_no_masked_nan():
    filled = Apply(lambda x: tf.where(x > 0, tf.sqrt(x), 0.0))
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        fit(net(filled, checked(tf.debugging.assert_positive)), *marked())
    assert errors(run) == []
