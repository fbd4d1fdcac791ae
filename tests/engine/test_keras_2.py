"""Models of `tf_keras`."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfinspect
from tests.models import assert_identical, data, errors, fit, is_finite, spoilt, watched_fit, where


def old_net(*middle, optimizer="adam", **options):
    layers = tf_keras.layers
    log = layers.Lambda(tf.math.log, name="log")
    stack = [tf_keras.Input((4,)), log, *middle, layers.Dense(1, name="head")]
    model = tf_keras.Sequential(stack, name="net")
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}])
def test_a_fit_is_stopped_and_restored(options):
    model = old_net(**options)
    run = watched_fit(model, *spoilt(), epochs=2)
    (error,) = errors(run)
    assert where(error) == (2, "forward", "log", "Log", (3,))
    assert (error.samples, error.columns, error.cause) == ((19,), (2,), "data")
    assert "Iterator" not in str(run)
    assert "The weights are back" in str(run)
    assert is_finite(model)
    assert model.optimizer.iterations == 2


@pytest.mark.parametrize(("count", "has_run"), [(1, False), (1, True), (2, False)])
def test_a_healthy_fit_is_identical_during_the_watch_and_after_it(count, has_run):
    def train(watching):
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        middle = layers.Dense(8, "relu"), layers.Dropout(0.3), layers.BatchNormalization()
        model = old_net(*middle, steps_per_execution=count)
        if has_run:
            fit(model, *data(45))
        with watching:
            history = fit(model, *data(45), epochs=2, validation_split=0.2, shuffle=True).history
        return history, fit(model, *data()).history, model.get_weights()

    assert_identical(train(tfinspect.capture()), train(tf.device(None)))
    assert not errors(tfinspect.last())
    assert [call.step_count for call in tfinspect.last().calls] == [10, 4]


def test_no_checkpoint_gets_weights_that_a_finite_loss_hides(tmp_path, monkeypatch):
    monkeypatch.setattr("tfinspect.monitor.pace.Pace.is_due", lambda *arguments: False)
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", lambda y, p: tf.sqrt(p * p))
    x, y = data()
    x[19] = 0.0
    for path in (str(tmp_path / name) for name in ("old.h5", "new.weights.h5", "checkpoint")):
        saver = tf_keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
        assert watched_fit(model, x, y, callbacks=[saver]).origin.step == 2
        model.load_weights(path)
        assert is_finite(model), path


def test_a_fit_whose_loss_scaling_skips_every_update_is_stopped_with_its_first_scale():
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam())
    x, y = data(320)
    run = watched_fit(old_net(optimizer=optimizer), -x, y)
    assert (run.calls[0].step_count, float(optimizer.loss_scale)) == (32, 2**15)


def test_the_end_of_data_of_unknown_length_is_no_step():
    dataset = tf.data.Dataset.from_tensor_slices(data()).filter(lambda x, y: True).batch(8)
    run = watched_fit(old_net(), dataset, epochs=2)
    assert (run.calls[0].step_count, errors(run)) == (8, [])


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_the_callback(method):
    callback, (x, y) = tfinspect.Callback(), spoilt()
    given = {"x": x} if method == "predict" else {"x": x, "y": y}
    getattr(old_net(), method)(**given, batch_size=32, verbose=0, callbacks=[callback])
    assert (callback.run.origin.call, callback.run.origin.layer) == (method, "log")


def test_skip_with_a_legacy_optimizer():
    model = old_net(optimizer=tf_keras.optimizers.legacy.Adam())
    assert watched_fit(model, *spoilt(), watch={"on_error": "skip"}).skipped == (2,)
    assert is_finite(model)


def test_eager_code():
    model, (x, y) = old_net(), spoilt()
    with tfinspect.capture() as run:
        model(data()[0])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) - y)
        model.optimizer.minimize(loss, model.trainable_weights, tape=tape)
    assert [call.kind for call in run.calls] == ["predict", "function"]
    assert where(run.origin) == (0, "forward", "log", "Log", (19,))


def dense_net(optimizer, first=tf.math.log):
    layers = tf_keras.layers
    stack = [layers.Lambda(first), layers.Dense(4), layers.Dropout(0.2, seed=1), layers.Dense(4)]
    model = tf_keras.Sequential([tf_keras.Input((4,)), *stack, layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


OPTIMIZERS = {
    "new": tf_keras.optimizers.Adam,
    "legacy": tf_keras.optimizers.legacy.Adam,
    "scaling": lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam()),
}


def state(model):
    return [variable.numpy() for variable in [*model.variables, *model.optimizer.variables()]]


class Batches(tf_keras.utils.Sequence):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return tuple(part[8 * index : 8 * index + 8] for part in spoilt())


def test_a_scan_lists_the_bad_samples_and_changes_nothing():
    def train(look):
        tf_keras.utils.set_random_seed(0)
        model = dense_net("adam")
        look(model)
        return fit(model, *data()).history, state(model)

    def scan(model):
        x, y = spoilt()
        y[5] = np.nan
        assert list(tfinspect.scan(model, x, y, batch_size=8).bad_samples()["sample"]) == [5, 19]

    assert_identical(train(scan), train(lambda model: None))


def test_a_scan_without_a_loss_predicts():
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Lambda(tf.math.log)])
    for _ in ("before compile", "after it"):
        origin = tfinspect.scan(model, spoilt()[0]).origin
        assert (origin.call, origin.samples) == ("predict", (19,))
        model.compile("sgd")


def test_a_sequence_gives_its_samples():
    assert tfinspect.scan(old_net(), Batches()).origin.sources == ("index 2, row 3",)
    assert watched_fit(old_net(), Batches(), batch_size=None).origin.samples == (19,)


@pytest.mark.filterwarnings("error:tfinspect")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_retry_and_restore_into_a_rebuilt_model(optimizer):
    model = dense_net(OPTIMIZERS[optimizer]())
    run = watched_fit(model, *spoilt(), watch={"on_error": "continue"})
    run.restore()
    assert run.retry(model).origin.op_type == "Log"
    mended = dense_net(OPTIMIZERS[optimizer](), first=tf.abs)
    assert run.retry(mended).origin is None
    fresh = dense_net(OPTIMIZERS[optimizer]())
    for other in (mended, fresh):
        run.restore(into=other)
        assert_identical(state(other), state(model))
        assert other.optimizer.iterations == 2


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_several_steps_per_execution(method):
    model, (x, y) = old_net(steps_per_execution=4), spoilt(samples=45)
    given = {"x": x} if method == "predict" else {"x": x, "y": y}
    given |= {"shuffle": False} if method == "fit" else {}
    with tfinspect.capture() as run:
        getattr(model, method)(**given, batch_size=8, verbose=0)
    assert where(run.origin) == (2, "forward", "log", "Log", (3,))
    assert (run.origin.samples, run.unwatched) == ((19,), ())
    assert is_finite(model)


def test_a_label_that_makes_the_step_raise():
    model, labels = old_net(), np.zeros(32, "int32")
    model.compile("sgd", tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    labels[19] = 7
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        fit(model, data()[0], labels)
    (error,) = errors(run)
    assert (error.kind, error.samples) == ("index_out_of_range", (19,))


def test_what_cannot_be_watched_is_said():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = old_net()
    assert "strategy" in watched_fit(model, *data()).unwatched[0]
    dataset = tf.data.Dataset.from_tensor_slices(data()).filter(lambda x, y: True).batch(8)
    run = watched_fit(old_net(steps_per_execution=3), dataset, steps_per_epoch=6)
    assert "ran out" in run.unwatched[0]


def test_a_model_that_has_trained_unwatched():
    tf_keras.utils.set_random_seed(0)
    model = old_net(tf_keras.layers.Dense(16), tf_keras.layers.Dropout(0.3))
    fit(model, *data())
    run = watched_fit(model, *spoilt())
    assert (run.origin.step, run.origin.op_type, run.origin.samples) == (2, "Log", (19,))
    assert is_finite(model)


def test_it_is_imported_only_by_the_user_who_may_do_so_inside_the_block():
    program = """
import sys, numpy as np, tfinspect
with tfinspect.capture() as run:
    assert "tf_keras" not in sys.modules
    import tf_keras
    tf_keras.Sequential([tf_keras.layers.Dense(1)]).predict(np.full((2, 1), np.nan), verbose=0)
assert run.origin.phase == "input"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_overflow_that_loss_scaling_skips_is_called_a_skipped_update():
    layers = tf_keras.layers
    stack = [layers.Dense(1, dtype="mixed_float16"), layers.Activation("linear", dtype="float32")]
    model = tf_keras.Sequential([tf_keras.Input((4,)), *stack])
    model.compile(tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD()), "mse")
    x, y = data(8)
    notices = [f for f in watched_fit(model, x, 100 * y).findings if f.severity == "notice"]
    assert [notice.title.startswith("Skipped update") for notice in notices] == [True]
