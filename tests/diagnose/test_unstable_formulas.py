"""Each unstable formula is found in its usual spellings, and its stable form is left alone."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from tensorflow import exp, sigmoid
from tensorflow.math import expm1, log, log1p, log_sigmoid, softmax

import tfinspect


def titles(formula):
    watched = tfinspect.watch(tf.function(formula, autograph=False))
    watched(tf.constant([0.5, 1.5]))
    return [finding.title.removeprefix("Unstable formula ") for finding in watched.run.findings]


@pytest.mark.parametrize(
    ("title", "formula"),
    [
        ("log(1 - sigmoid(x))", lambda x: log(1 - sigmoid(x))),
        ("log(1 - sigmoid(x))", lambda x: log(-sigmoid(x) + 1)),
        ("log(1 - sigmoid(x))", lambda x: log1p(-sigmoid(x))),
        ("log(1 - sigmoid(x))", lambda x: log(tf.ones_like(x) - sigmoid(x))),
        ("log(1 - sigmoid(x))", lambda x: ops.log(ops.subtract(1, ops.sigmoid(x)))),
        ("log(1 - sigmoid(x))", lambda x: log(1 - tf.cast(sigmoid(x), "float64"))),
        ("log(1 - sigmoid(x))", lambda x: log(1 - 1 / (1 + exp(-x)))),
        ("log(sigmoid(x))", lambda x: log(1 / (1 + exp(-x)))),
        ("log(1 - softmax(x))", lambda x: log(1 - softmax(x))),
        ("log(y / softmax(x))", lambda x: log(x / softmax(x))),
        ("log(1 + exp(x))", lambda x: log(exp(-x) + 1)),
        ("log(exp(x) - 1)", lambda x: log(exp(x) - 1)),
        ("log(1 - exp(x))", lambda x: log(1 - exp(-x))),
        ("log(mean(exp(x)))", lambda x: log(tf.reduce_mean(exp(x)))),
        ("log(exp(x) + exp(y))", lambda x: log(exp(x) + exp(2 * x))),
    ],
)
def test_an_unstable_formula_is_named(title, formula):
    assert titles(formula) == [title]


def test_both_halves_of_a_pair_on_one_line_are_named():
    found = titles(lambda x: log(sigmoid(x)) + log(1 - sigmoid(x)))
    assert sorted(found) == ["log(1 - sigmoid(x))", "log(sigmoid(x))"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: log(1 - sigmoid(x) + 1e-7),
        lambda x: log(1.001 - sigmoid(x)),
        lambda x: log(1 + sigmoid(x)),
        lambda x: log(1 - tf.clip_by_value(sigmoid(x), 0.01, 0.99)),
        lambda x: log(exp(x - tf.maximum(x, -x)) + exp(-x - tf.maximum(x, -x))),
        lambda x: tf.where(x < 0.7, log(-expm1(-x)), log1p(-exp(-x))),
        lambda x: ops.logaddexp(x, -x),
    ],
)
def test_a_guarded_formula_is_left_alone(formula):
    assert titles(formula) == []


@pytest.mark.parametrize(
    ("unstable", "stable", "x", "exact"),
    [
        (lambda x: log(1 - sigmoid(x)), lambda x: log_sigmoid(-x), 20.0, -20.0),
        (lambda x: log(exp(x) - 1), lambda x: x + log(-expm1(-x)), 90.0, 90.0),
        (lambda x: log(exp(x) - 1), lambda x: x + log(-expm1(-x)), 1e-9, np.log(1e-9)),
        (lambda x: log(1 - exp(x)), lambda x: log(-expm1(x)), -1e-9, np.log(1e-9)),
    ],
)
def test_the_suggested_form_is_right_where_the_formula_fails(unstable, stable, x, exact):
    assert np.isinf(unstable(tf.constant(x)))
    assert float(stable(tf.constant(x))) == pytest.approx(exact, rel=1e-5)
    assert titles(lambda values: stable(values * np.sign(x))) == []
