"""`tfinspect.watch` on custom loops."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.models import assert_identical, data, errors, log_net, where


def train_step_of(model, **options):
    mean = keras.metrics.Mean()

    @tf.function(**options)
    def train_step(x, y, scale=1.0):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y)) * scale
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        mean.update_state(loss)
        return loss

    return train_step


def loop(step, x, y):
    return [step(x[i : i + 8], y=y[i : i + 8]).numpy() for i in range(0, len(x), 8)]


@pytest.mark.parametrize("jit", [False, True])
def test_a_custom_loop(jit, capsys):
    x, y = data(64)
    x[43, 1] = -1.0
    model = log_net()
    step = tfinspect.watch(train_step_of(model, jit_compile=jit))
    assert np.isnan(loop(step, x, y)[5:]).all()
    (error,) = errors(step.run)
    assert (error.call, error.model) == ("function", "net")
    assert where(error) == (5, "forward", "log", "Log", (3,))
    assert capsys.readouterr().err.count("NaN in function") == 1
    step.run.restore()
    assert np.isfinite(loop(step, *data())).all()
    assert len(errors(step.run)) == 1


def test_a_healthy_loop_is_identical():
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        model = log_net(optimizer="adam")
        return loop(wrap(train_step_of(model)), *data(45)), model.get_weights()

    assert_identical(outcome(tfinspect.watch), outcome(lambda step: step))


def test_a_written_variable_is_harm_though_nothing_is_returned():
    total = tf.Variable(0.0, name="total")

    @tfinspect.watch
    @tf.function
    def add(x):
        total.assign_add(tf.math.log(x))

    for value in (1.0, 2.0, 0.0, 3.0):
        assert add(tf.constant(value)) is None
    assert (add.run.origin.step, add.run.origin.op_type) == (2, "Log")
    assert '"total"' in add.run.origin.message


def test_a_step_that_takes_its_batch_from_an_iterator():
    x, _ = data(64)
    x[43, 1] = 0.0
    total = tf.Variable(0.0)

    @tf.function
    def step(iterator):
        total.assign_add(tf.reduce_sum(1 / next(iterator)))

    watched, iterator = tfinspect.watch(step), iter(tf.data.Dataset.from_tensor_slices(x).batch(8))
    for _ in range(7):
        watched(iterator)
    assert where(watched.run.origin) == (5, "forward", None, "RealDiv", (3,))
    np.testing.assert_array_equal(next(iterator), x[56:])


def test_replay_changes_no_table_and_repeats_no_print(tmp_path):
    table = tf.lookup.experimental.MutableHashTable("int64", "float32", 0.0)
    total, log = tf.Variable(0.0), tmp_path / "log"
    generator = tf.random.Generator.from_seed(1)

    @tfinspect.watch
    @tf.function
    def step():
        key = tf.constant(0, "int64")
        count = table.lookup(key) + 1.0
        table.insert(key, count)
        tf.print(count, output_stream=f"file://{log}")
        total.assign_add(generator.normal([]) / (count - 4.0))

    for _ in range(6):
        step()
    assert (step.run.origin.step, step.run.origin.op_type) == (3, "RealDiv")
    assert all(recorded.dumps for recorded in step.run.steps)
    assert log.read_text().split() == list("123456")
    assert table.lookup(tf.constant(0, "int64")) == 6.0
    twin = tf.random.Generator.from_seed(1)
    assert generator.normal([]) == [twin.normal([]) for _ in range(7)][-1]


def test_as_a_method_under_a_tape_and_after_it_is_gone():
    class Scaler:
        @tfinspect.watch
        @tf.function
        def invert(self, x):
            return 1.0 / x

    scaler, x = Scaler(), tf.constant([2.0, 0.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = scaler.invert(x)
    assert tape.gradient(y, x)[0] == -0.25
    scaler.invert(x)
    run = scaler.invert.run
    del scaler
    gc.collect()
    assert (run.origin.rows, run.steps[0].dumps[0].node_name) == ((1,), "x")


def test_each_kind_of_argument_keeps_going_to_its_own_trace():
    def outcome(wrap):
        keras.utils.set_random_seed(0)
        models = [log_net(), log_net()]

        @tf.function
        def step(model, batch, power=1, flipped=False):
            x = tf.cast(batch["x"], tf.float32) ** power
            return model(x[::-1] if flipped else x) - batch["shift"]

        rng, watched, results = np.random.default_rng(0), wrap(step), []
        for _ in range(60):
            x = data(int(rng.choice([4, 5])))[0].astype(rng.choice(["float32", "float64"]))
            items = [("x", x + rng.random()), ("shift", tf.constant(rng.random(), tf.float32))]
            options = [{}, {"power": 2}, {"flipped": True}][rng.integers(3)]
            batch = dict(items[:: rng.choice([1, -1])])
            results.append(watched(models[rng.integers(2)], batch, **options).numpy())
        return results

    assert_identical(outcome(tfinspect.watch), outcome(lambda step: step))
    assert tfinspect.last().calls[0].step_count == 60
