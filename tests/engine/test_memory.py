import threading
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
    fit,
    log_net,
    net,
    watched_fit,
    watched_predict,
)
from tfinspect import history
from tfinspect.execute import variables
from tfinspect.monitor import pace, repeats
from tfinspect.monitor.pace import Pace
from tfinspect.record import NotKeptError
from tfinspect.replay import recorder
from tfinspect.store import blocks


def test_a_value_outside_the_budget_is_the_same_value():
    def tensors(memory):
        keras.utils.set_random_seed(0)
        noise = Apply(lambda x: x + tf.random.normal(tf.shape(x)))
        model = net(layers.Dense(4), noise, layers.Dropout(0.5))
        run = watched_fit(model, *data(), {"memory": memory, "steps": [1, 2, 3]})
        return [[d.get_tensor() for d in step.dumps[::7]] + [step.batch] for step in run.steps]

    assert_identical(tensors(0), tensors(2**28))


def test_snapshots_beyond_the_budget_go_to_disk_and_still_restore():
    model = net(layers.Dense(64))
    start = model.get_weights()
    run = watched_fit(model, *data(80), {"memory": 0, "steps": range(10)})
    assert [step.number for step in run.steps] == list(range(10))
    assert all(kept.is_spilled for kept in run.source.shelf.all())
    run.restore(0)
    assert_identical(model.get_weights(), start)


@pytest.mark.parametrize("size", [0, 7, 512, 2048, 5000])
def test_bytes_read_back_whatever_they_share_with_earlier_ones(monkeypatch, size):
    monkeypatch.setattr(blocks, "_PIECE", 1024)
    first = np.random.default_rng(0).integers(1, 255, size, np.uint8)
    first[512:1100] = 0
    base = blocks.write(blocks.File(), first)
    for later in (first, first + 1, first * (np.arange(size) % 1500 > 0), first[:600], first * 0):
        np.testing.assert_array_equal(blocks.read(blocks.write(blocks.File(), later, base)), later)
    np.testing.assert_array_equal(blocks.read(base), first)


def test_rows_that_no_step_changed_go_to_disk_once(monkeypatch):
    sizes, append = [], blocks.File.append
    monkeypatch.setattr(blocks.File, "append", lambda f, a: sizes.append(a.size) or append(f, a))
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(2000, 128)])
    model.compile("sgd", "mse", jit_compile=False)
    start = model.get_weights()[0]
    run = watched_fit(model, np.arange(32), np.ones((32, 128)), {"memory": 0, "steps": range(4)})
    assert start.nbytes < sum(sizes) < 1.1 * start.nbytes
    end = model.get_weights()[0]
    run.restore(3)
    np.testing.assert_array_equal(model.get_weights()[0], np.concatenate([end[:24], start[24:]]))


@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_values_differ_only_if_their_bits_do(shape, dtype):
    numbers = 0.0, -0.0, 1.0, float("nan")
    for i, j in np.ndindex(4, 4):
        one, other = (tf.cast(np.full(shape, numbers[at]), dtype) for at in (i, j))
        assert variables.differ(one, other) == (i != j and shape != (0,))


def test_early_snapshots_of_a_large_state_wait_until_the_call_can_afford_them():
    young, old = Pace(1 << 28, copied_bytes=1 << 30), Pace(1 << 28, copied_bytes=1 << 30)
    old.began -= 100
    due = [[n for n in (1, 7, 8) if p.is_due(range(n), True, 0, 0.0)] for p in (young, old)]
    assert due == [[8], [1, 7, 8]]


@pytest.fixture
def dear_snapshots(monkeypatch):
    monkeypatch.setattr(pace, "_FREE_BYTES", 0)
    monkeypatch.setattr(Pace, "is_due", lambda *arguments: False)


@pytest.mark.parametrize(("touches", "latest"), [(False, 0), (True, 8)])
def test_a_window_outlasts_its_epoch_unless_a_variable_is_touched(dear_snapshots, touches, latest):
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)] * touches
    run = watched_fit(net(), *data(), epochs=3, callbacks=callbacks)
    assert (run.steps[-1].number, len(run.calls[0].losses)) == (latest, 12)


def test_weights_ruined_by_an_epochs_last_step_are_found_before_its_end(dear_snapshots):
    class Late(layers.Layer):
        def build(self, shape):
            self.left = self.add_weight((), "ones", trainable=False)

        def call(self, x):
            self.left.assign_sub(0.125)
            return tf.sqrt(tf.square(x) * self.left)

    seen, model = [], net(layers.Dense(4), Late())
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(np.isfinite(model.weights[0].numpy()).all())
    )
    run = watched_fit(model, *data(), epochs=4, callbacks=[look])
    assert (run.origin.step, run.origin.epoch, run.origin.phase) == (7, 2, "backward")
    assert (seen, run.calls[0].restored) == ([True, True], 7)


def test_beyond_the_budget_only_the_newest_snapshot_is_in_memory():
    def count(batch, logs):
        held.append(sum(not kept.is_spilled for kept in tfinspect.last().source.shelf.all()))

    held, callback = [], keras.callbacks.LambdaCallback(on_train_batch_end=count)
    options = {"callbacks": [callback], "epochs": 3, "validation_split": 0.2}
    run = watched_fit(net(), *data(80), {"memory": 0}, **options)
    assert set(held) == {1}
    assert [step.call for step in run.steps if step.dumps] == ["fit", "evaluate"] * 2


def test_frozen_weights_are_the_models_own_memory():
    model = net(layers.Dense(10_000, trainable=False), Apply(lambda h: h[:, :2]))
    run = watched_fit(model, *data())
    assert all(kept.size < 1000 for kept in run.source.shelf.all())


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_a_step_that_is_asked_for_has_its_own_batch_and_weights(steps_per_execution):
    (x, y), model = data(64), net(steps_per_execution=steps_per_execution)
    run = watched_fit(model, x, y, {"steps": 5})
    (step,) = (step for step in run.steps if step.number == 5)
    np.testing.assert_array_equal(step.batch[0], x[40:48])
    run.restore(step)
    keras.utils.set_random_seed(0)
    reference = net()
    fit(reference, x[:40], y[:40])
    np.testing.assert_allclose(model.get_weights()[0], reference.get_weights()[0], rtol=1e-6)


def test_recorded_steps_do_not_grow_with_steps_calls_or_runs(monkeypatch):
    monkeypatch.setattr(repeats, "CALLS_WITH_HEALTHY_STEPS", 3)
    model, (x, y) = net(), data()
    assert len(watched_fit(model, x, y, epochs=15).steps) == 2
    with tfinspect.capture() as run:
        for _ in range(repeats.CALLS_WITH_HEALTHY_STEPS + 6):
            model.predict(x, verbose=0)
    assert len(run.steps) == repeats.CALLS_WITH_HEALTHY_STEPS + 1
    for _ in range(history.KEPT_RUNS):
        with pytest.warns(RuntimeWarning, match="watched nothing"), tfinspect.capture():
            pass
    assert run not in history.recent().values()


def test_a_fault_in_each_of_many_calls_is_counted_and_not_kept(monkeypatch):
    monkeypatch.setattr(repeats, "CALLS_WITH_HEALTHY_STEPS", 2)
    model = log_net()
    with tfinspect.capture() as run:
        for _ in range(8):
            model.predict(np.zeros((2, 4)), verbose=0)
    assert (run.origin.count, len(run.steps), len(run.calls)) == (8, 3, 3)
    assert "8 calls, 8 steps" in str(run)


def test_healthy_predictions_are_replayed_only_when_looked_at():
    run = watched_predict(net(), data()[0])
    assert run.origin is None
    assert not any(map(run.source.is_replayed, run.steps))


def test_batches_that_fill_a_third_of_the_budget_do_not_each_get_a_snapshot():
    tight = Pace(memory=300, check_seconds=1.0)
    assert not tight.is_due(range(50, 51), trains=True, size=100, seconds=0.1)
    assert tight.is_due(range(50, 52), trains=True, size=200, seconds=0.2)


def test_a_gradient_with_no_update_holds_no_more_than_the_budget():
    model, x = net(), tf.constant(data()[0])
    with tfinspect.capture(memory=1 << 20) as run:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        tape.gradient(y, x)
        images = [tf.constant(np.ones(1 << 15, "float32")) for _ in range(20)]
        references = [weakref.ref(image) for image in images]
        while images:
            tf.reduce_sum(images.pop())
        assert sum(reference() is not None for reference in references) <= 4
    assert run.headline.status != "error"


def test_another_thread_reads_only_finished_records_during_a_call():
    seen = []

    def look():
        with pytest.raises(NotKeptError, match="once the running call has ended"):
            _ = tfinspect.last().steps[0].dumps
        seen.append(tfinspect.last().findings)

    def from_another_thread(batch, logs):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=from_another_thread)
    watched_fit(net(), *data(), callbacks=[callback])
    assert seen == [[]] * 4


def test_a_step_too_large_keeps_its_ends_and_its_origin(monkeypatch):
    monkeypatch.setattr(recorder, "DUMPS_MOST", 300)

    @tfinspect.watch
    @tf.function
    def total(x):
        result = 0.0
        for i in tf.range(200.0):
            result += x / (i - 120.0)
        return result

    total(tf.constant(1.0))
    origin = total.run.origin
    iterations = {d.iteration for d in origin.recorded.dumps if d.op_type == "RealDiv"}
    assert origin.dump.iteration == 120
    assert {0, 120, 199} <= iterations
    assert len(iterations) < 60
    assert "keeps only its first and last iterations" in str(total.run)


def test_results_that_are_read_late_give_the_same_origin(monkeypatch):
    """This is the path that an accelerator takes."""
    monkeypatch.setattr(variables, "is_on_host", lambda tensor: False)
    x, y = data(160)
    x[83, 1] = -1.0
    model = log_net()
    run = watched_fit(model, x, y)
    assert (run.origin.step, run.origin.samples) == (10, (83,))
    assert run.calls[0].step_count > 11
    assert np.isfinite(model.get_weights()[0]).all()
