"""Custom loops and eager code inside `capture`, and `watch` on plain functions and models."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import (
    Apply,
    assert_identical,
    data,
    errors,
    fit,
    is_finite,
    length_net,
    log_net,
    net,
    spoilt,
    state,
    where,
)
from tfinspect.api import Standing
from tfinspect.options import Options

WRAPS = {"eager": lambda step: step, "compiled": tf.function}


def step_of(model):
    def step(features, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(features, training=True) - targets))
        weights = model.trainable_weights
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return step


def loop(step, x, y):
    return [step(x[i : i + 8], y[i : i + 8]).numpy() for i in range(0, len(x), 8)]


def calls(run):
    return [(call.kind, call.model, call.step_count) for call in run.calls]


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_custom_loop_needs_no_change(wrap):
    model = log_net(optimizer="adam")
    with tfinspect.capture() as run:
        loop(WRAPS[wrap](step_of(model)), *spoilt())
    (error,) = errors(run)
    assert where(error) == (2, "forward", "log", "Log", (3,))
    assert calls(run) == [("function", "net", 4)]
    assert run.unwatched == ()
    run.restore()
    assert is_finite(model)
    assert model.optimizer.iterations == 2


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_healthy_loop_is_identical_during_the_watch_and_after_it(wrap):
    def train(watching):
        keras.utils.set_random_seed(0)
        noise = Apply(lambda h: h + tf.random.normal(tf.shape(h)))
        model = net(layers.Dropout(0.2), noise, layers.BatchNormalization(), optimizer="adam")
        step = WRAPS[wrap](step_of(model))
        with watching:
            losses = loop(step, *data(45))
        return losses, loop(step, *data()), state(model)

    assert_identical(train(tfinspect.capture()), train(tf.device(None)))
    assert "No errors" in str(tfinspect.last())


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_bad_target_is_named_as_the_user_names_it(wrap):
    x, y = data()
    y[19] = np.nan
    with tfinspect.capture() as run:
        loop(WRAPS[wrap](step_of(log_net())), x, y)
    assert (run.origin.step, run.origin.phase, run.origin.rows) == (2, "input", (3,))
    assert "targets" in run.origin.message


def test_an_eager_step_is_skipped_or_raises():
    x, y = spoilt()
    model = log_net(optimizer="adam")
    twin = log_net(optimizer="adam")
    twin.set_weights(model.get_weights())
    with tfinspect.capture(on_error="skip") as run:
        loop(step_of(model), x, y)
    loop(step_of(twin), *(np.delete(part, range(16, 24), 0) for part in (x, y)))
    assert run.skipped == (2,)
    assert_identical(state(model), state(twin))
    with pytest.raises(tfinspect.NumericError), tfinspect.capture(on_error="raise") as run:
        loop(step_of(model), x, y)
    assert calls(run) == [("function", "net", 3)]
    assert is_finite(model)


def test_a_function_that_was_traced_before_is_watched_and_one_without_keras_is_not():
    step, traces = tf.function(step_of(log_net())), []
    invert = tf.function(lambda x: (traces.append(x), 1 / x)[1])
    loop(step, *data())
    invert(tf.zeros(1))
    with tfinspect.capture() as run:
        invert(tf.zeros(1)), invert(tf.zeros(2))
        loop(step, *spoilt())
    assert where(run.origin) == (2, "forward", "log", "Log", (3,))
    assert (len(run.calls), len(traces)) == (1, 2)


def test_a_decoding_loop_gets_its_op_and_iteration():
    model = net(Apply(keras.ops.sqrt, name="root"), width=1)

    @tf.function(jit_compile=True)
    def generate(x):
        total = tf.zeros_like(x)
        for _ in tf.range(6):
            total, x = total + model(x), x - 1.0
        return total

    with tfinspect.capture() as run:
        generate(tf.constant([[2.5]]))
    assert (run.origin.op_type, run.origin.dump.iterations) == ("Sqrt", (3,))


def decoder(xla):
    """It gives whole numbers only, as a language model's `generate` does."""
    table, head = layers.Embedding(5, 4, name="table"), layers.Dense(5, name="head")
    head(table(np.zeros(1)))

    @tf.function(jit_compile=xla)
    def generate(token, budget):
        tokens = tf.zeros([6], "int64")
        for index in tf.range(6):
            logits = head(table(token)) * tf.sqrt(budget - tf.cast(index, "float32"))
            token = tf.argmax(logits, -1)
            tokens = tf.tensor_scatter_nd_update(tokens, [[index]], token)
        return tokens

    return head, lambda budget: generate(tf.constant([1], "int64"), tf.constant(budget))


@pytest.mark.parametrize("xla", [False, True])
def test_a_nan_that_only_picks_tokens_is_found(xla):
    head, generate = decoder(xla)
    plain = generate(9.0)
    with tfinspect.capture() as run:
        assert_identical(generate(9.0), plain)
        assert run.origin is None
        generate(3.5)
    assert (run.origin.step, run.origin.op_type, run.origin.dump.iterations) == (1, "Sqrt", (4,))
    assert "iteration 4" in run.origin.message
    head.bias.assign([0, 0, np.nan, 0, 0])
    with tfinspect.capture() as run:
        generate(9.0)
    assert run.origin.phase == "weights"
    assert "head/bias" in run.origin.message


def test_what_runs_inside_a_fit_is_no_call_of_its_own():
    model, (x, y) = log_net(), data()
    compiled = tf.function(model)
    peek = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: (model(x), compiled(x)))
    with tfinspect.capture() as run:
        keras.Sequential([keras.Input((4,)), model])
        fit(model, x, y, callbacks=[peek])
    assert calls(run) == [("fit", "net", 4)]


def test_an_eager_model_is_a_prediction_and_runs_once():
    seen = []
    model = net(Apply(lambda h: (seen.append(1), keras.ops.log(h))[1], name="log"))
    seen.clear()
    with tfinspect.capture() as run:
        model(data()[0])
        model(spoilt()[0].astype("float64"))
    assert where(run.origin) == (1, "forward", "log", "Log", (19,))
    assert calls(run) == [("predict", "net", 2)]
    assert len(seen) == 2
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_numpy_between_the_ops_is_a_boundary():
    model = log_net()

    @tfinspect.watch
    def score(x):
        with np.errstate(all="ignore"):
            return model(x) * np.sqrt(-np.abs(model(x).numpy()))

    score(data()[0])
    assert score.run.origin.op_type == "Mul"
    assert "NumPy" in score.run.origin.message


def test_watch_takes_a_plain_function_a_method_or_a_model():
    class Counter:
        total = tf.Variable(0.0, name="total")

        @tfinspect.watch
        def add(self, x):
            self.total.assign_add(tf.math.log(x))

    counter = Counter()
    counter.add(tf.constant(0.0))
    assert counter.add.run.origin.op_type == "Log"
    assert '"total"' in counter.add.run.origin.message
    model = tfinspect.watch(log_net())
    model(data()[0])
    fit(model, *spoilt())
    assert [call.kind for call in model.run.calls] == ["predict", "fit"]
    assert model.run.origin.samples == (19,)
    with pytest.raises(TypeError, match="a function or a model"):
        tfinspect.watch(3)


def test_two_tapes_and_two_optimizers_are_one_step():
    first, second, (x, _) = log_net(), length_net(), data()
    x[19] = 0.0
    with tfinspect.capture() as run:
        for rows in tf.split(x, 4):
            with tf.GradientTape() as one, tf.GradientTape() as other:
                losses = tf.reduce_mean(first(rows + 1)), tf.reduce_mean(second(rows))
            gradients = [
                tape.gradient(loss, model.trainable_weights)
                for tape, loss, model in zip((one, other), losses, (first, second), strict=True)
            ]
            first.optimizer.apply(gradients[0], first.trainable_weights)
            second.optimizer.apply(gradients[1], second.trainable_weights)
    assert run.calls[0].step_count == 4
    assert where(run.origin)[:3] == (2, "backward", "length")


def test_a_tape_with_no_optimizer():
    weight = tf.Variable(2.0, name="weight")
    with tfinspect.capture() as run:
        for _ in range(4):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(weight)
            weight.assign_sub(4 * tape.gradient(loss, weight))
    assert (run.origin.step, run.origin.op_type) == (2, "Sqrt")
    model, x = log_net(), tf.constant(data()[0])
    with tfinspect.capture() as run:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        tape.jacobian(y, x)
    gc.collect()
    assert "No errors" in str(run)


def test_an_error_in_a_tape_passes_and_nothing_stays_patched():
    def patched():
        handle = type(tf.Variable(0.0)).handle
        return tf.GradientTape.__enter__, type(tf.function(len)).__call__, handle

    before = patched()
    with pytest.raises(ZeroDivisionError), tfinspect.capture(), tf.GradientTape():
        _ = 1 / 0
    assert patched() == before
    assert "__call__" not in vars(keras.Model)


def test_switched_on_it_watches_compiled_steps_and_leaves_eager_code_alone():
    model, standing, latest = log_net(), Standing(Options.of()), tfinspect.last()
    standing.start()
    try:
        loop(step_of(model), *data())
        model(spoilt()[0])
        assert tfinspect.last() is latest
        loop(tf.function(step_of(model)), *spoilt())
    finally:
        standing.stop()
    assert tfinspect.last().origin.step == 2


@pytest.mark.parametrize("wrap", WRAPS)
def test_an_rnns_gradients_lie_inside_it(wrap):
    model = keras.Sequential([keras.Input((4, 1)), layers.LSTM(1, name="lstm")], name="net")
    model.compile("sgd", "mse")
    x, y = data(8)
    with tfinspect.capture() as run:
        WRAPS[wrap](step_of(model))(x[..., None], y)
    paths = {dump.layer_path for dump in run.steps[0].dumps if dump.phase == "backward"}
    assert paths - {None} == {"net/lstm", "net/lstm/lstm_cell"}


@pytest.mark.parametrize("wrap", WRAPS)
def test_weights_that_a_loop_has_ruined_are_no_new_error_in_its_validation(wrap):
    model, (x, y) = log_net(), spoilt()
    step, validate = WRAPS[wrap](step_of(model)), WRAPS[wrap](model)
    with tfinspect.capture() as run:
        for rows in (slice(8), slice(16, 24), slice(8)):
            step(x[rows], y[rows])
            validate(x[:8])
    (error,) = errors(run)
    assert where(error) == (1, "forward", "log", "Log", (3,))


def test_autograph_has_nothing_to_say_of_a_compiled_model(caplog):
    with tfinspect.capture() as run:
        tf.function(log_net())(spoilt()[0])
    assert "column 2 of x" in str(run)
    assert "AutoGraph" not in caplog.text


def test_an_eager_op_that_raises_is_not_called_healthy():
    model = net(layers.Embedding(2, 1), layers.Flatten())
    for attempt in (model, lambda x: step_of(model)(x, 0.0)):
        with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
            attempt(np.full((8, 4), 2.0))
        assert "wrap the step in tf.function" in run.unwatched[0]
