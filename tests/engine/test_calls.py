"""What a watched call does when it is stopped, interrupted, recompiled or nested."""

import copy
import gc
import os
import subprocess
import sys
import warnings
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
    at_batch,
    data,
    errors,
    fit,
    log_net,
    net,
    spoilt,
    state,
    watched_fit,
    where,
)
from tfinspect.replay.recorder import Recorder


def interrupt():
    raise KeyboardInterrupt


def test_a_ruined_fit_stops_with_the_state_from_before_the_step():
    x, y = spoilt()
    model = log_net(optimizer="adam")
    run = watched_fit(model, x, y, epochs=3)
    keras.utils.set_random_seed(0)
    reference = log_net(optimizer="adam")
    fit(reference, x[:16], y[:16])
    assert_identical(state(model), state(reference))
    assert "Training stopped. The weights are back to what they were before step 2." in str(run)
    assert run.calls[0].step_count == 3


def test_with_stop_off_nothing_is_touched_until_restore():
    model = log_net()
    run = watched_fit(model, *spoilt(), {"stop": False}, epochs=2, validation_split=0.2)
    assert run.calls[0].step_count == 8
    assert np.isnan(model.get_weights()[0]).any()
    assert [where(error) for error in errors(run)] == [(2, "forward", "log", "Log", (3,))]
    run.restore()
    assert np.isfinite(model.get_weights()[0]).all()


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_checkpoint_never_sees_weights_that_a_finite_loss_hides(tmp_path, by_callback):
    x, y = data()
    x[27] = 0.0  # The last step of the epoch, so no later loss gives it away.
    model = net(layers.Dense(4, use_bias=False), Apply(lambda h: tf.sqrt(tf.square(h))))
    path = tmp_path / "net.weights.h5"
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    options = {"epochs": 2, "validation_data": data(seed=1)}
    if by_callback:
        history = fit(model, x, y, callbacks=[checkpoint, tfinspect.Callback()], **options)
    else:
        with tfinspect.capture():
            history = fit(model, x, y, callbacks=[checkpoint], **options)
    assert where(tfinspect.last().origin) == (3, "backward", "apply", "Sqrt", (3,))
    assert len(history.history["val_loss"]) == 1
    assert np.isfinite(history.history["val_loss"]).all()
    model.load_weights(path)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_an_interrupt_passes_through_and_leaves_a_usable_run():
    model = log_net()
    with pytest.raises(KeyboardInterrupt), tfinspect.capture() as run:
        fit(model, *data(), callbacks=[at_batch(2, interrupt)])
    assert run.calls[0].step_count == 2
    assert run.steps[0].dumps
    assert "KeyboardInterrupt" in str(run)
    assert "tfinspect" not in model.train_function.__module__
    assert "fit" not in vars(keras.Model)


def test_an_interrupted_replay_is_no_clean_bill_and_is_finished_later(monkeypatch):
    model = log_net()
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "add", lambda *arguments: interrupt())
        with pytest.raises(KeyboardInterrupt), tfinspect.capture() as run:
            fit(model, *spoilt())
    assert "No errors" not in repr(run)
    assert "went wrong in step 2; its replay was interrupted" in repr(run)
    assert where(run.origin) == (2, "forward", "log", "Log", (3,))
    run.restore()
    assert np.isfinite(model.get_weights()[0]).all()


class ScaledByFirstBatch(layers.Layer):
    scale = None

    def call(self, x):
        if self.scale is None:
            self.scale = tf.Variable(tf.reduce_mean(x), trainable=False)
        return tf.math.log(x / self.scale)

    def compute_output_shape(self, shape):
        return shape


def test_a_variable_that_the_first_batch_sets_up():
    def outcome(wrap):
        layer = ScaledByFirstBatch()
        step = wrap(tf.function(layer.call))
        return step, [step(x).numpy() for x in np.split(spoilt()[0], 4)]

    (step, watched), (_, plain) = outcome(tfinspect.watch), outcome(lambda step: step)
    assert_identical(watched, plain)
    assert (step.run.origin.step, step.run.origin.rows) == (2, (3,))


def test_a_later_call_does_not_trace_the_step_again():
    traces = []
    model = net(Apply(lambda x: traces.append(1) or x), steps_per_execution=2)
    watched_fit(model, *data())
    count = len(traces)
    assert watched_fit(model, *data()).calls[0].step_count == 4
    assert len(traces) == count


def test_an_error_in_the_users_layer_is_the_same_error():
    class Broken(keras.Model):
        def call(self, x):
            raise ZeroDivisionError("mine")

    model = Broken()
    model.compile("sgd", "mse")
    with pytest.raises(ZeroDivisionError, match="mine"), tfinspect.capture() as run:
        fit(model, *data())
    assert "Nothing was watched" in str(run)
    assert "No errors" not in str(run)


def test_a_recompile_in_mid_fit_is_watched_and_keeps_the_new_optimizer():
    model = log_net()

    def recompile():
        model.compile(keras.optimizers.Adam(), "mse")
        model.make_train_function()

    run = watched_fit(model, *spoilt(27), callbacks=[at_batch(1, recompile)])
    assert where(run.origin) == (3, "forward", "log", "Log", (3,))
    assert int(model.optimizer.iterations) == 2
    fit(model, *data())
    assert int(model.optimizer.iterations) == 6


def test_a_callback_gives_rows_but_no_samples(capsys, tmp_path):
    watcher = tfinspect.Callback(save_to=str(tmp_path / "nan.tfinspect"))
    fit(log_net(), *spoilt(), callbacks=[watcher])
    assert where(watcher.run.origin) == (2, "forward", "log", "Log", (3,))
    assert watcher.run.origin.samples is None
    assert watcher.run is tfinspect.last()
    assert "NaN in fit, step 2" in capsys.readouterr().err
    assert tfinspect.load(tmp_path / "nan.tfinspect").origin == watcher.run.origin


def test_a_callback_survives_a_deep_copy():
    watcher = tfinspect.Callback(ignore="log")
    fit(log_net(), *data(), callbacks=[watcher])
    twin = copy.deepcopy(watcher)
    fit(log_net(), *spoilt(), callbacks=[twin])
    assert (watcher.run.origin, twin.run.origin.step, twin.run.ignored) == (None, 2, ("log",))


def test_the_hook_that_an_exception_leaves_behind_does_no_harm():
    model, watcher = log_net(), tfinspect.Callback()
    with pytest.raises(KeyboardInterrupt):
        fit(model, *data(), callbacks=[watcher, at_batch(2, interrupt)])
    history = fit(model, *spoilt(), epochs=2)
    assert len(history.epoch) == 2
    assert watcher.run.calls[0].step_count == 2
    assert watcher.run.origin is None
    assert "tfinspect" not in model.train_function.__module__


def test_the_innermost_watcher_wins():
    watcher = tfinspect.Callback()
    with tfinspect.capture() as outer:
        with tfinspect.capture() as inner:
            fit(log_net(), *spoilt())
        fit(log_net(), *data(), callbacks=[watcher], validation_split=0.25)
    assert (inner.origin.step, outer.calls) == (2, [])
    assert [call.kind for call in watcher.run.calls] == ["fit", "evaluate"]


def test_validation_has_its_own_count_and_samples():
    run = watched_fit(log_net(), *spoilt(43, 48), epochs=3, validation_split=1 / 3)
    origin = run.origin
    assert (origin.call, origin.step, origin.samples, origin.count) == ("evaluate", 1, (43,), 3)
    assert run.calls[0].step_count == 12


def test_on_batch_calls_are_the_steps_of_one_call():
    (x, y), model = spoilt(), log_net()
    with tfinspect.capture() as run:
        for start in range(0, 32, 8):
            model.train_on_batch(x[start : start + 8], y[start : start + 8])
    assert (run.origin.call, *where(run.origin)) == ("fit", 2, "forward", "log", "Log", (3,))
    model = log_net()
    with tfinspect.capture() as run:
        model.test_on_batch(x, y)
        model.predict_on_batch(x)
    assert [(e.call, e.rows) for e in errors(run)] == [("evaluate", (19,)), ("predict", (19,))]


@pytest.mark.usefixtures("forgiving")
@pytest.mark.parametrize(
    "part",
    ["execute.compiled.step.Compiled.__init__", "monitor.symptoms.read", "store.kept.Kept.replay"],
)
def test_a_fault_of_our_own_is_one_warning_and_the_fit_goes_on(monkeypatch, part):
    monkeypatch.setattr(f"tfinspect.{part}", lambda *a, **k: 1 / 0)
    model = log_net()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = watched_fit(model, *spoilt(), epochs=2)
    assert len([w for w in caught if "goes on unwatched" in str(w.message)]) == 1
    assert int(model.optimizer.iterations) == 8
    assert "No errors" not in repr(run)


def test_a_run_does_not_keep_its_model_alive():
    model = log_net()
    run = watched_fit(model, *spoilt())
    reference = weakref.ref(model)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert reference() is None
    assert run.steps[0].dumps[0].get_tensor().shape == (8, 4)


def test_restore_names_what_it_can_go_back_to():
    model = log_net()
    start = model.get_weights()
    run = watched_fit(model, *data(), {"steps": 2})
    with pytest.raises(ValueError, match="no origin"):
        run.restore()
    with pytest.raises(ValueError, match=r"these were: \[0, 2, 3\]"):
        run.restore(1)
    run.restore(0)
    assert_identical(model.get_weights(), start)


def test_restore_refuses_during_a_call():
    with pytest.raises(RuntimeError, match="while a watched call"), tfinspect.capture() as run:
        fit(log_net(), *data(), callbacks=[at_batch(2, lambda: run.restore(0))])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ignore": 3}, TypeError, "layer names"),
        ({"steps": "a"}, TypeError, "step number"),
        ({"steps": [-1]}, ValueError, "from 0"),
        ({"memory": "1GB"}, TypeError, "number of bytes"),
        ({"memory": -1}, ValueError, "from 0 up"),
        ({"stop": "no"}, TypeError, "True or False"),
        ({"save_to": "/no/such/folder/run"}, ValueError, "does not exist"),
        ({"ingore": "log"}, TypeError, "ingore"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        tfinspect.capture(**options)


def test_another_backend_is_refused_and_importing_needs_no_tensorflow(monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="the backend is 'jax'"):
        tfinspect.capture()
    code = "import sys, tfinspect; assert not {'tensorflow', 'keras'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)
