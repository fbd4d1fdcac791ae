"""Watching never costs trained weights, a checkpoint or a saved run."""

import contextlib
import copy
import pickle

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
    watched_fit,
)
from tfinspect import history
from tfinspect.api import Standing
from tfinspect.options import Options
from tfinspect.private import tf_private
from tfinspect.replay.recorder import Recorder


def silently_ruining(step, samples=96):
    """Data on which `length_net` gets NaN weights in that step, with a finite loss."""
    x, y = data(samples)
    x[8 * step] = 0.0
    return x, y


def step_of(model):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return step


def loop(step, x, y):
    for start in range(0, len(x), 8):
        step(x[start : start + 8], y[start : start + 8])


@contextlib.contextmanager
def interrupted_replay():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "add", interrupt)
        with pytest.raises(KeyboardInterrupt):
            yield


def test_a_restore_is_known_to_cost_training_only_when_it_would():
    model = log_net()
    skipped = watched_fit(model, *spoilt(), {"on_error": "skip"})
    assert skipped.source.has_trained_since(skipped.restore_target())
    for on_error in ("stop", "continue"):
        run = watched_fit(model, *spoilt(), {"on_error": on_error})
        assert not run.source.has_trained_since(run.restore_target())
    assert run.source.are_weights_ruined(run.restore_target())
    run.restore()
    assert "The weights are back" in repr(run)
    fit(model, *data())
    assert run.source.has_trained_since(run.restore_target())
    assert "later code has changed them since" in repr(run)


@pytest.mark.parametrize("on_error", ["stop", "skip", "continue"])
def test_an_interrupted_replay_is_an_error_at_once_and_looking_writes_nothing(on_error):
    # An earlier test may have left a listener, which the next watched call would clear away.
    for left in list(tf_private.op_callbacks_of_this_thread()):
        tf_private.remove_op_callback(left)
    model, callbacks = length_net(), list(tf_private.op_callbacks_of_this_thread())
    with interrupted_replay(), tfinspect.capture(on_error=on_error) as run:
        fit(model, *silently_ruining(2))
    assert tf_private.op_callbacks_of_this_thread() == callbacks
    assert [(f.severity, f.step) for f in run.known_findings] == [("error", 2)]
    assert "made the weights NaN" in run.lead.message
    assert (run.restore_target().number, is_finite(model)) == (2, on_error != "continue")
    model.set_weights([np.ones_like(weight) for weight in model.get_weights()])
    fit(model, *data())
    trained = state(model)
    assert (run.origin.step, run.origin.op_type, run.unwatched) == (2, "Sqrt", ())
    assert_identical(state(model), trained)


def test_switched_on_an_interrupted_replay_is_shown():
    standing, shown, model = Standing(Options.of()), [], length_net()
    standing.start()
    try:
        with history.showing_errors(lambda run: not shown.append(run)), interrupted_replay():
            fit(model, *silently_ruining(0))
    finally:
        standing.stop()
    (run,) = shown
    run.replay(run.steps)
    assert [finding.severity for finding in run.known_findings] == ["error"]
    assert (run.source.active, is_finite(model)) == (False, True)


def test_looking_at_a_skipping_loop_leaves_the_undoing_to_its_next_step():
    model, (x, y) = length_net(), silently_ruining(9, 88)
    step = tfinspect.watch(step_of(model), on_error="skip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tfinspect.monitor.pace.Pace.is_due", lambda *arguments: False)
        loop(step, x[:80], y[:80])
        assert (step.run.origin.step, step.run.skipped, is_finite(model)) == (9, (), False)
        step(x[80:], y[80:])
    assert (step.run.skipped, is_finite(model), model.optimizer.iterations) == ((9,), True, 10)


def test_a_nan_loss_with_sound_gradients_trains_on():
    def loss(y, p):
        return tf.reduce_mean((y - p) ** 2) + tf.reduce_mean(tf.boolean_mask(p, y > 99))

    model = net(loss=loss)
    run = watched_fit(model, *data(), epochs=10)
    assert (run.origin.step, run.calls[0].stopped, model.optimizer.iterations) == (0, False, 40)


class Statistic(layers.Layer):
    def __init__(self, read_in):
        super().__init__()
        self.read_in, self.value = read_in, self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        y = x + self.value if self.read_in == ("training" if training else "inference") else x
        if training:
            self.value.assign_add(0 * tf.reduce_min(tf.math.log(x)))
        return y


@pytest.mark.parametrize(("read_in", "steps"), [(None, 8), ("inference", 3), ("training", 4)])
def test_a_nan_statistic_stops_a_fit_only_if_something_reads_it(read_in, steps):
    x, y = data()
    x[19, 2] = 0.0
    model = net(Statistic(read_in))
    run = watched_fit(model, x, y, epochs=2)
    assert ([error.step for error in errors(run)], run.calls[0].step_count) == ([2], steps)
    assert is_finite(model) == bool(read_in)


@pytest.mark.parametrize("sample", [3, 19])
def test_averaged_weights_do_not_replace_the_restored_ones(sample):
    model = log_net(optimizer=keras.optimizers.Adam(use_ema=True))
    seen = [model.get_weights()]
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: seen.append(model.get_weights())
    )
    run = watched_fit(model, *spoilt(sample), callbacks=[spy])
    assert_identical(model.get_weights(), seen[-1])
    assert "The weights are back" in repr(run)


def test_the_best_weights_of_early_stopping_stay_and_are_told_of():
    def spoil(epoch, logs):
        best.append(model.get_weights())
        scale.assign(-1.0)

    scale, best = tf.Variable(1.0, trainable=False), []
    x, y = data()
    x[:16] = 0.5
    model = net(Apply(lambda h: tf.sqrt(scale * (h - 0.5) + 1e-3)))
    callbacks = [
        keras.callbacks.EarlyStopping("loss", patience=9, min_delta=1e9, restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_end=spoil),
    ]
    run = watched_fit(model, x, y, epochs=3, callbacks=callbacks)
    assert_identical(model.get_weights(), best[0])
    assert (run.calls[0].restored, run.calls[0].changed_by) == (6, "EarlyStopping")


def writers_of(model, folder):
    """Each way to write a checkpoint, with the way to read it back into the model."""
    checkpoint = tf.train.Checkpoint(model=model)
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=1)
    whole, weights, held = folder / "m.keras", folder / "m.weights.h5", {}
    model.layers[1].get_config = dict
    return [
        (lambda: keras.saving.save_model(model, whole), lambda: model.load_weights(whole)),
        (lambda: keras.saving.save_weights(model, weights), lambda: model.load_weights(weights)),
        (manager.save, lambda: checkpoint.restore(manager.latest_checkpoint).expect_partial()),
        (
            lambda: held.update(bytes=pickle.dumps(model.layers[0])),
            lambda: model.layers[0].set_weights(pickle.loads(held["bytes"]).get_weights()),
        ),
        (lambda: held.update(list=model.get_weights()), lambda: model.set_weights(held["list"])),
    ]


def test_no_way_of_saving_gets_weights_that_a_finite_loss_hides(tmp_path, monkeypatch):
    monkeypatch.setattr("tfinspect.monitor.pace.Pace.is_due", lambda *arguments: False)
    model = length_net()
    for number, (write, read) in enumerate(writers_of(model, tmp_path)):
        saver = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs, write=write: batch == 2 and write()
        )
        if number % 2:
            fit(model, *silently_ruining(2, 32), callbacks=[saver, tfinspect.Callback()])
        else:
            watched_fit(model, *silently_ruining(2, 32), callbacks=[saver])
        read()
        assert is_finite(model), number


def test_a_custom_loops_checkpoint_gets_the_last_good_weights_and_the_loop_is_left_alone(tmp_path):
    model = length_net()
    write, read = writers_of(model, tmp_path)[2]
    with tfinspect.capture() as run:
        loop(step_of(model), *silently_ruining(9))
        with pytest.warns(RuntimeWarning, match="from before step 9"):
            write()
        assert not is_finite(model)
    read()
    saved = model.get_weights()
    run.restore()
    assert_identical(saved, model.get_weights())


def test_each_trial_of_a_sweep_has_its_own_name_findings_and_good_weights():
    def trial(rate):
        keras.utils.set_random_seed(0)
        model = net(optimizer=keras.optimizers.SGD(rate))
        fit(model, *data(), epochs=30)
        return model.get_weights()

    with tfinspect.capture():
        alone = trial(9.0)
    with tfinspect.capture() as run:
        trial(5.0)
        assert_identical(trial(9.0), alone)
    assert [error.model for error in errors(run)] == ["net", "net (2)"]
    assert '"net (2)": Training stopped.' in repr(run)


def test_each_model_of_one_eager_loop_is_a_call_of_its_own():
    models, (x, y) = [log_net(), log_net()], spoilt(3, 16)
    with tfinspect.capture() as run:
        for model in models:
            loop(lambda x, y, model=model: step_of(model).python_function(x, y), x, y)
    assert [(error.model, error.step) for error in errors(run)] == [("net", 0), ("net (2)", 0)]


def test_save_to_keeps_each_error_and_any_foreign_file(tmp_path):
    def origins():
        return {file.name: tfinspect.load(file).origin for file in tmp_path.iterdir()}

    model, path = log_net(), tmp_path / "nan.tfinspect"
    callback = tfinspect.Callback(save_to=path)
    for given in (data(), spoilt(19), data(), spoilt(27)):
        fit(model, *given, callbacks=[copy.deepcopy(callback)])
    steps = {name: origin and origin.step for name, origin in origins().items()}
    assert steps == {"nan.tfinspect": 3, "nan.1.tfinspect": 2, "nan.latest.tfinspect": None}
    path.write_text("notes")
    fit(model, *spoilt(), callbacks=[callback])
    assert path.read_text() == "notes"
    with pytest.raises(ValueError, match="no saved run"):
        tfinspect.capture(save_to=path)


def test_a_fit_that_goes_on_tells_and_saves_its_error_when_it_comes(tmp_path, capsys):
    def look(epoch, logs):
        seen.append((capsys.readouterr().err, tfinspect.load(path).origin.step))

    seen, path = [], tmp_path / "run"
    spy = keras.callbacks.LambdaCallback(on_epoch_end=look)
    options = {"on_error": "skip", "save_to": path}
    watched_fit(log_net(), *spoilt(), options, epochs=2, callbacks=[spy])
    assert [("NaN in fit" in text, step) for text, step in seen] == [(True, 2), (False, 2)]
    assert capsys.readouterr().err.startswith("tfinspect: Skipped 2 of 8 steps")
