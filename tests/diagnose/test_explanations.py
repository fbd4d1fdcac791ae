"""Messages reach the cause: the operands, the sample, the column, and how much is affected."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, data, errors, fit, log_net, net, watched_fit

INF = float("inf")


@pytest.mark.parametrize(
    ("function", "value", "op", "message", "fix"),
    [
        (tf.math.log, 0.0, "Log", "log of 0", "maximum(x, 1e-7)"),
        (tf.math.log, -2.0, "Log", "negative number, -2", "in the data"),
        (tf.math.log1p, -9.0, "Log1p", "gets -9", "in the data"),
        (lambda x: x / x, 0.0, "RealDiv", "divides 0 by 0", "divide_no_nan"),
        (lambda x: 3 / x, 0.0, "RealDiv", "divides 3 by 0", "divide_no_nan"),
        (tf.math.reciprocal, 0.0, "Reciprocal", "divides 1 by 0", "divide_no_nan"),
        (tf.sqrt, -4.0, "Sqrt", "negative number, -4", "in the data"),
        (tf.math.rsqrt, 0.0, "Rsqrt", "square root of 0", "maximum(x, 1e-7)"),
        (lambda x: x**0.3, -2.0, "Pow", "negative base, -2", "in the data"),
        (lambda x: x**-2.5, 0.0, "Pow", "0 to the power -2.5", "in the data"),
        (lambda x: x**40.5, 100.0, "Pow", "100 to the power 40.5", "scale that input"),
        (tf.exp, 200.0, "Exp", "exponential of 200", "scale that input"),
        (tf.acos, 1.5, "Acos", "gets 1.5", "clip"),
        (tf.asin, -1.5, "Asin", "gets -1.5", "clip"),
        (tf.atanh, 1.0, "Atanh", "gets 1", "clip"),
        (lambda x: tf.reduce_mean(x[x > 9]), 0.0, "Mean", "empty tensor", "empty"),
        (lambda x: tf.reduce_max(x[x > 9]), 0.0, "Max", "empty tensor", "empty"),
        (lambda x: tf.cast(x, "float16"), 7e4, "Cast", "float16 limit of 65504", "scale that"),
        (lambda x: tf.square(tf.cast(x, "float16")), 300.0, "Square", "Squaring 300", "float32"),
        (lambda x: x * -INF, 0.0, "Mul", "multiplies 0 by -inf", "finite number"),
        (lambda x: tf.where(x < 0, INF, x), -1.0, "SelectV2", "constant +inf", "finite number"),
    ],
)
def test_each_op_says_what_it_did_and_has_a_fix(function, value, op, message, fix):
    watched = tfinspect.watch(tf.function(lambda x: function(x), autograph=False))
    watched(tf.constant([0.5, value]))
    origin = watched.run.origin
    assert origin.op_type == op
    assert message in origin.message
    assert fix in origin.fix


@pytest.mark.parametrize(
    ("function", "op", "message"),
    [
        (lambda x: x - x, "Sub", "inf - inf"),
        (lambda x: x * 0.0 * x, "Mul", "multiplies -inf by 0"),
        (tf.nn.softmax, "Softmax", "Every score in row 3 of the batch (sample 3) is -inf"),
    ],
)
def test_an_infinity_that_becomes_nan_names_both_ops(function, op, message):
    x, y = data()
    x[3] = 0.0
    run = watched_fit(net(Apply(tf.math.log, name="log"), Apply(function, name="next")), x, y)
    assert run.origin.op_type == "Log"
    assert f'{op} in layer "next" turns the infinity into NaN' in run.origin.message
    run.ignored = "log"
    assert (run.origin.layer, run.origin.op_type) == ("next", op)
    assert message in run.origin.message


def test_a_shuffled_frame_gives_positions_labels_and_the_extent():
    x, y = data(200)
    frame = pd.DataFrame(x.astype("float64"), columns=list("abcd"), index=range(1000, 1200))
    zeros = [7, 90, 133]
    frame.iloc[zeros, 1] = 0.0
    origin = watched_fit(log_net(), frame, pd.Series(y[:, 0]), shuffle=True).origin
    assert origin.columns == ("b",)
    assert set(origin.samples) <= set(zeros)
    assert f"index label {1000 + origin.samples[0]}" in origin.message
    assert '3 of 200 samples (1.5%) have a 0 in column "b" of x' in origin.message


def test_a_dict_gives_its_key():
    inputs = {name: keras.Input((1,), name=name) for name in ("age", "income")}
    joined = Apply(lambda h: tf.math.log(h[:, ::-1]))(layers.Concatenate()([*inputs.values()]))
    model = keras.Model(inputs, layers.Dense(1)(joined))
    model.compile("sgd", "mse")
    x, y = data()
    x[11, 1] = -3.0
    origin = watched_fit(model, {"age": x[:, 0], "income": x[:, 1]}, y, shuffle=True).origin
    assert (origin.samples, origin.columns) == ((11,), ("income",))


@pytest.mark.parametrize("part", ["x", "y", "sample_weight"])
def test_a_bad_input_says_which_argument(part):
    x, y = data()
    arrays = {"x": x, "y": y, "sample_weight": np.ones(32, "float32")}
    arrays[part][19] = np.nan
    origin = watched_fit(net(), shuffle=True, **arrays).origin
    assert (origin.phase, origin.layer, origin.op_type) == ("input", None, None)
    assert origin.samples == (19,)
    assert f" {part}, in row" in origin.message


def test_an_outlier_is_a_bad_sample_and_not_divergence():
    x, y = data(160)
    x[150, 3] = 1e30
    origin = watched_fit(net(), x, y).origin
    assert (origin.samples, origin.columns, origin.diverged_at) == ((150,), (3,), None)
    assert "far from the usual values" in origin.message


def test_divergence_says_when_it_began_and_goes_back_to_before_it():
    class Jump(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.optimizer.learning_rate = 1e-5 if epoch < 10 else 1e-3

    x, y = data(64)
    model = net()
    run = watched_fit(model, x * 30, y, epochs=40, callbacks=[Jump()])
    (error,) = errors(run)
    assert 78 <= error.diverged_at <= 84 < error.step
    assert error.cause == "divergence"
    assert "the loss began to climb after step" in error.why
    assert "the callback Jump sets the learning rate" in error.why
    assert "x reaches 59" in error.why
    assert error.fix == "standardise the inputs. Or lower the learning rate from 0.001 to 0.0001."
    assert 64 <= run.calls[0].restored <= error.diverged_at
    assert np.abs(model.get_weights()[0]).max() < 10


def test_statistics_adapted_on_dirty_data():
    x, y = data()
    normalise = layers.Normalization(name="normalise")
    normalise.adapt(np.where(x > 1.99, np.nan, x))
    origin = watched_fit(net(normalise), x, y).origin
    assert (origin.phase, origin.layer, origin.step, origin.rows) == (
        "weights",
        "normalise",
        0,
        None,
    )
    assert "adapt()" in origin.fix


def test_optimizer_state_from_an_earlier_fit():
    (x, y), model = data(), net(optimizer="adam")
    good = model.get_weights()
    fit(model, x * np.nan, y)
    model.set_weights(good)
    origin = watched_fit(model, x, y).origin
    assert (origin.phase, origin.step) == ("weights", 0)
    assert "new optimizer" in origin.fix


def test_a_weight_that_was_bad_before_the_call():
    model = net(layers.Dense(4, name="hidden"))
    model.set_weights([np.full_like(weight, np.nan) for weight in model.get_weights()])
    run = watched_fit(model, *data(), epochs=5)
    assert [(e.phase, e.layer, e.op_type) for e in errors(run)] == [("weights", "hidden", None)]
    assert run.calls[0].stopped


def test_an_overflow_that_loss_scaling_skips_is_a_notice():
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = data()
    run = watched_fit(net(layers.Dense(8)), x, y + 9)
    assert errors(run) == []
    (notice,) = (f for f in run.findings if f.severity == "notice")
    assert "Loss scaling skips" in notice.message


@pytest.mark.parametrize(
    ("formula", "stable"),
    [
        (lambda x: tf.math.log(tf.nn.softmax(x)), "log_softmax(x)"),
        (lambda x: tf.math.log(x * tf.nn.softmax(x)), "log_softmax(x) + log(y)"),
        (lambda x: keras.ops.log(keras.ops.softmax(x) / 2.0), "log_softmax(x) - log(y)"),
        (lambda x: tf.math.log(tf.sigmoid(x)), "log_sigmoid"),
        (lambda x: tf.math.log(1 + tf.exp(x)), "softplus"),
        (lambda x: tf.math.log1p(tf.exp(x)), "softplus"),
        (lambda x: tf.math.log(tf.reduce_sum(tf.exp(x), 1, True)), "logsumexp"),
        (lambda x: tf.reduce_logsumexp(x, 1, True), None),
        (lambda x: tf.math.log1p(tf.exp(-tf.abs(x))), None),
        (lambda x: tf.math.log(tf.nn.softmax(x) + 1e-7), None),
        (lambda x: tf.nn.sigmoid_cross_entropy_with_logits(x, x), None),
    ],
)
def test_unstable_patterns_are_warned_of_before_they_fail(formula, stable):
    run = watched_fit(net(layers.Dense(4, "sigmoid"), Apply(formula, name="f")), *data())
    found = [f for f in run.known_findings if f.kind == "unstable_pattern"]
    expected = [("warning", "f", __file__)] if stable else []
    assert [(f.severity, f.layer, f.file) for f in found] == expected
    assert all(stable in f.fix and "rewrite" not in f.message for f in found)


def test_a_pattern_that_only_a_rewrite_keeps_finite():
    x, _ = data()
    x[3, 0] = 300.0
    with tfinspect.capture() as run:
        model = net(
            layers.Dense(4, kernel_initializer="identity"),
            Apply(lambda h: tf.math.log(tf.nn.softmax(h))),
        )
        assert np.isfinite(model.predict(x, verbose=0)).all()
    (finding,) = run.findings
    assert "only a graph rewrite keeps the result finite" in finding.message
