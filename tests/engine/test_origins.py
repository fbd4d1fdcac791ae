"""The origin, for every kind of model and step."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import (
    Apply,
    data,
    errors,
    fit,
    log_net,
    net,
    watched_fit,
    watched_predict,
    where,
)

MODES = [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 3}]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def with_value(value, sample=19, column=2, samples=32):
    x, y = data(samples)
    x[sample, column] = value
    return x, y


@pytest.mark.parametrize("options", MODES, ids=str)
def test_op_layer_line_and_sample(options):
    def root(x):
        return tf.sqrt(x)

    origin = watched_fit(net(Apply(root, name="root"), **options), *with_value(-1.0)).origin
    assert where(origin) == (2, "forward", "root", "Sqrt", (3,))
    assert (origin.file, origin.line) == (__file__, line_of(root, "tf.sqrt"))
    assert (origin.model, origin.layer_path) == ("net", "net/root")
    assert (origin.samples, origin.columns) == ((19,), (2,))


@pytest.mark.parametrize("options", MODES, ids=str)
def test_a_failing_gradient_is_blamed_on_its_forward_op(options):
    def length(h):
        return tf.sqrt(tf.reduce_sum(tf.square(h), -1, keepdims=True))

    x, y = data()
    x[10] = 0.0
    model = net(layers.Dense(4, use_bias=False), Apply(length, name="length"), **options)
    origin = watched_fit(model, x, y).origin
    assert where(origin) == (1, "backward", "length", "Sqrt", (2,))
    assert origin.line == line_of(length, "tf.sqrt")


@pytest.mark.parametrize("options", MODES, ids=str)
def test_predict_finishes_and_counts_repeats(options):
    x, _ = data(200)
    x[19::16, 1] = 0.0
    run = watched_predict(log_net(**options), x)
    assert [where(error) for error in errors(run)] == [(2, "forward", "log", "Log", (3,))]
    assert run.origin.count == 12
    assert run.calls[0].step_count == 25


def test_a_model_that_was_traced_unwatched_gets_its_labels():
    model = log_net()
    fit(model, *data())
    assert where(watched_fit(model, *with_value(-1.0)).origin) == (2, "forward", "log", "Log", (3,))


def test_eager_code_that_cannot_be_traced():
    def clever(x):
        return tf.math.log(x) if tf.executing_eagerly() and x.numpy().size else x

    run = watched_fit(net(Apply(clever, name="clever"), run_eagerly=True), *with_value(-1.0))
    assert where(run.origin) == (2, "forward", "clever", "Log", (3,))


def test_lazily_built_layers_show_under_their_parent():
    class Block(keras.Model):
        def __init__(self):
            super().__init__(name="block")
            self.attention = layers.MultiHeadAttention(2, 3, name="attention")

        def call(self, x):
            return self.attention(x, x)

    run = watched_predict(Block(), np.ones((8, 5, 4), "float32"))
    paths = {dump.layer_path for dump in run.steps[0].dumps}
    assert {f"block/attention/{n}" for n in ("query", "key", "value", "attention_output")} < paths


def test_a_shared_nested_layer_and_its_lookalike():
    scale = keras.Sequential([keras.Input((4,)), Apply(tf.math.log, name="log")], name="scale")
    a, b = keras.Input((4,)), keras.Input((4,))
    total = Apply(tf.identity, name="scale_1")(scale(a)) + scale(b)
    run = watched_predict(
        keras.Model([a, b], total, name="net"), [data()[0], with_value(0.0)[0]], ignore="scale_1"
    )
    assert run.origin.layer_path == "net/scale/log"
    assert "x[1]" in run.origin.message


@pytest.mark.parametrize("jit", [False, True])
def test_inside_a_recurrent_loop(jit):
    class Cell(layers.Layer):
        state_size = 2

        def build(self, shape):
            self.gain = self.add_weight(shape=(2,), initializer="ones")

        def call(self, x, states):
            total = states[0] + self.gain * x
            return tf.math.log(total), [total]

    x, y = data(32, 12)
    x[19, 8] = -50.0
    model = net(
        layers.Reshape((6, 2)), layers.RNN(Cell(name="cell"), name="rnn"), width=12, jit_compile=jit
    )
    origin = watched_fit(model, x, y).origin
    assert where(origin) == (2, "forward", "cell", "Log", (3,))
    # The log fails in iteration 4 as well, but only the last output reaches the loss.
    assert (origin.layer_path, origin.dump.iteration) == ("net/rnn/cell", 5)


def test_inside_a_branch_of_the_users_own_function():
    @tf.function
    def shared(x):
        if tf.reduce_min(x) < 0:
            return tf.math.log(x)
        return x

    model = net(
        Apply(lambda x: shared(tf.abs(x)) * tf.sign(x), name="first"),
        layers.Dense(4, kernel_initializer="identity"),
        Apply(shared, name="second"),
    )
    origin = watched_fit(model, *with_value(-9.0)).origin
    assert where(origin) == (2, "forward", "second", "Log", (3,))
    assert origin.line == line_of(shared.python_function, "tf.math.log")


def test_a_custom_train_step_has_phases():
    class Custom(keras.Model):
        def __init__(self):
            super().__init__(name="custom")
            self.encoder = keras.Sequential([layers.Dense(1, name="dense")], name="encoder")
            self.built = True

        def train_step(self, batch):
            x, y = batch
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self.encoder(x)) / y)
            weights = self.trainable_weights
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, weights), 1.0)
            self.optimizer.apply(gradients, weights)
            return {"loss": loss}

    x, y = data()
    y[9] = 0.0
    model = Custom()
    model.compile("sgd")
    run = watched_fit(model, x, y)
    assert where(run.origin) == (1, "loss", None, "RealDiv", (1,))
    dumps = run.origin.recorded.dumps
    assert {d.phase for d in dumps if d.op_type == "L2Loss"} == {"update"}
    assert "custom/encoder/dense" in {dump.layer_path for dump in dumps}


def test_a_call_and_a_train_step_that_are_functions_of_their_own():
    class Root(layers.Layer):
        @tf.function
        def call(self, x):
            return tf.stop_gradient(tf.sqrt(x))

    class Compiled(keras.Sequential):
        @tf.function
        def train_step(self, batch):
            return super().train_step(batch)

    x, y = data(64)
    x[[9, 43], 0] = -1.0
    model = Compiled([keras.Input((4,)), layers.Dense(4, use_bias=False)], name="net")
    model.layers[0].set_weights([np.eye(4)])
    model.add(Root(name="root"))
    model.layers[0].trainable = False
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="trainable"):
        origin = watched_fit(model, x, y).origin
    assert (origin.layer_path, origin.step, origin.count) == ("net/root", 1, 2)


def test_a_custom_gradient_belongs_to_its_layer():
    @tf.custom_gradient
    def steep(x):
        return x, lambda incoming: incoming / x

    x, y = data()
    x[10] = 0.0
    origin = watched_fit(
        net(layers.Dense(4, use_bias=False), Apply(steep, name="steep")), x, y
    ).origin
    assert (origin.phase, origin.layer, origin.rows) == ("backward", "steep", (2,))


def test_a_layer_that_gives_nan_only_with_this_dropout_mask():
    unit = Apply(lambda h: h / tf.reduce_sum(tf.abs(h), -1, keepdims=True), name="unit")
    for jit in (False, True):
        model = net(layers.Dropout(0.4, seed=3), unit, jit_compile=jit)
        origin = watched_fit(model, *data(), epochs=20).origin
        assert (origin.layer, origin.op_type) == ("unit", "RealDiv")
        assert not origin.dump.inputs[0].get_tensor()[origin.rows[0]].any()


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_a_rare_tf_random_draw(options, seeded):
    tf.random.set_seed(0 if seeded else None)
    jitter = Apply(lambda x: tf.math.log(x * (1 + 0.36 * tf.random.normal(tf.shape(x)))), name="j")
    origin = watched_fit(net(jitter, **options), *data(), epochs=100).origin
    assert (origin.layer, origin.op_type) == ("j", "Log")
    assert origin.dump.step.trace.notes == ()


def test_a_rare_seeded_draw_in_a_model_that_has_run_unwatched():
    def jitter(x):
        return tf.math.log(x + 0.5 * tf.random.normal(tf.shape(x)))

    (x, y), model = data(36), net(Apply(jitter, name="jitter"))
    fit(model, x + 9, y, epochs=3)
    origin = watched_fit(
        model, np.where(np.arange(36)[:, None] < 16, x + 9, x), y, epochs=99
    ).origin
    assert (origin.layer, origin.op_type, origin.recorded.trace.notes) == ("jitter", "Log", ())


@pytest.mark.parametrize(
    ("options", "epochs_before", "steps"),
    [({"steps_per_execution": 2}, 0, ()), ({"steps_per_execution": 2}, 1, 3), ({}, 2, [1, 2])],
    ids=str,
)
def test_a_healthy_step_has_its_real_seeded_draws(options, epochs_before, steps):
    def noise(x):
        return tf.raw_ops.RandomStandardNormal(shape=tf.shape(x), dtype="float32", seed=3, seed2=4)

    (x, y), model = data(), net(Apply(lambda x: x + noise(x)), **options)
    fit(model, x, y, epochs=epochs_before)
    run = watched_fit(model, x, y, {"steps": steps})
    stream = tf.function(noise)
    real = [stream(x[:8]) for _ in range(4 * epochs_before + 4)][-4:]
    assert len(run.steps) >= 2
    for step in run.steps:
        (draw,) = (d for d in step.dumps if d.op_type == "RandomStandardNormal")
        np.testing.assert_array_equal(draw.get_tensor(), real[step.number])
        assert step.trace.notes == ()


def test_an_epsilon_that_the_graph_optimiser_folds_away():
    def miss(y_true, y_pred):
        return -tf.math.log((1.0 - y_pred) + 1e-8)

    x, y = with_value(90.0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", False, "ones")])
    model.compile(keras.optimizers.SGD(1e-4), miss, jit_compile=False)
    origin = watched_fit(model, x, y).origin
    assert where(origin) == (2, "loss", None, "Log", (3,))
    assert "graph optimiser" in origin.message


def test_a_gradient_that_only_xla_makes_nan():
    def build(jit):
        root = Apply(lambda h: tf.where(h > 0, tf.sqrt(h), 0.0), name="root")
        return net(layers.Dense(4, kernel_initializer="identity"), root, jit_compile=jit)

    assert watched_fit(build(False), *with_value(-9.0)).origin is None
    origin = watched_fit(build(True), *with_value(-9.0)).origin
    assert where(origin) == (2, "forward", "root", "Sqrt", (3,))


def test_what_a_callback_does_between_snapshots_is_replayed():
    model = net(layers.Dense(4, name="hidden"))

    def wreck(batch, logs):
        if batch == 5:
            model.optimizer.learning_rate.assign(np.inf)

    callback = keras.callbacks.LambdaCallback(on_train_batch_begin=wreck)
    origin = watched_fit(model, *data(64), callbacks=[callback]).origin
    assert (origin.step, origin.phase) == (5, "weights")
    assert "learning_rate" in origin.message


def test_complex_sparse_ragged_and_string_tensors():
    class Mixed(keras.Model):
        def __init__(self):
            super().__init__()
            self.lookup = layers.StringLookup(vocabulary=["a", "b"], name="lookup")

        def call(self, x):
            total = tf.sparse.reduce_sum(x["sparse"], 1) + tf.reduce_sum(x["ragged"], 1)
            total += tf.cast(self.lookup(x["word"]), "float32")
            return tf.math.real(1 / tf.complex(total - 3, 0.0))

    sparse = tf.sparse.from_dense(np.eye(4, dtype="float32"))
    ragged = tf.ragged.constant([[5.0], [], [0.5, 0.5], [7.0]])
    x = {"sparse": sparse, "ragged": ragged, "word": tf.constant(["a", "a", "a", "b"])}
    with tfinspect.capture() as run:
        Mixed().predict(tf.data.Dataset.from_tensors(x), verbose=0)
    assert where(run.origin) == (0, "forward", None, "RealDiv", (2,))
    assert run.steps[0].batch["word"][0] == b"a"


def test_a_later_fault_is_found_behind_a_loss_that_stays_nan():
    def loss(y_true, y_pred):
        return tf.square(y_pred) + tf.stop_gradient(tf.math.log(y_true) + 1 / (y_true - 5))

    x, _ = data(64)
    y = np.ones((64, 1), "float32")
    y[[9, 26]], y[50] = -1.0, 5.0
    run = watched_fit(net(loss=loss), x, y)
    assert [(e.step, e.op_type, e.count) for e in errors(run)] == [(1, "Log", 2), (6, "RealDiv", 1)]
    assert np.isfinite(run.calls[0].losses).tolist() == [i not in (1, 3, 6) for i in range(8)]


def flaky_layer(wrap):
    calls = iter(range(1000))

    def once(x):
        return x * (np.nan if next(calls) == 2 else 1.0)

    def call(x):
        return tf.ensure_shape(tf.py_function(once, [x], "float32"), x.shape)

    flaky = Apply(lambda x: wrap(call, x), name="flaky")
    flaky.compute_output_shape = lambda shape: shape
    return flaky, calls


def test_a_python_function_does_not_run_again():
    flaky, calls = flaky_layer(lambda call, x: call(x))
    origin = watched_predict(net(flaky), data()[0]).origin
    assert (origin.step, origin.layer, next(calls)) == (2, "flaky", 4)


def test_an_origin_that_is_not_reproduced_is_not_guessed():
    flaky, _ = flaky_layer(lambda call, x: tf.map_fn(call, x[None])[0])
    origin = watched_predict(net(flaky), data()[0]).origin
    assert (origin.step, origin.op_type, origin.layer) == (2, None, None)
    assert "not reproduced" in origin.message
    assert "tf.random" not in str(origin)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("jit", [False, True])
def test_a_fault_planted_anywhere_is_found_exactly(seed, jit):
    rng = np.random.default_rng(seed)
    step, row, depth = rng.integers(14), rng.integers(8), rng.integers(2, 5)
    op, trap, value = [
        ("Log", tf.math.log, -1.0),
        ("Sqrt", tf.sqrt, -4.0),
        ("RealDiv", lambda t: 1.0 / t, 0.0),
        ("Exp", tf.exp, 200.0),
    ][rng.integers(4)]
    stock = [
        lambda: layers.Dense(8, rng.choice(["tanh", "gelu", "sigmoid"]).item()),
        layers.BatchNormalization,
        layers.LayerNormalization,
        lambda: layers.Dropout(0.2),
    ]
    features, trigger = keras.Input((4,)), keras.Input((1,))
    h, planted = layers.Dense(8)(features), rng.integers(depth)
    for level in range(depth):
        h = stock[rng.integers(len(stock))]()(h)
        function = trap if level == planted else tf.tanh
        h = Apply(lambda pair, f=function: pair[0] * f(pair[1]), name=f"gate_{level}")([h, trigger])
    model = keras.Model([features, trigger], layers.Dense(1)(h))
    model.compile(rng.choice(["sgd", "adam", "rmsprop"]).item(), "mse", jit_compile=jit)
    x, y = data(112)
    triggers = np.full((112, 1), 1.2, "float32")
    triggers[step * 8 + row] = value
    origin = watched_fit(model, [x, triggers], y).origin
    assert where(origin) == (step, "forward", f"gate_{planted}", op, (row,))
    assert origin.samples == (step * 8 + row,)
