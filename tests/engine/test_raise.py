"""`on_error="raise"`, for sweeps and unattended jobs."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.models import Apply, data, fit, is_finite, length_net, log_net, net, spoilt


@pytest.mark.parametrize("by_callback", [False, True])
def test_it_restores_saves_and_raises_before_validation(tmp_path, by_callback):
    model, later, path = log_net(), [], tmp_path / "nan.tfinspect"
    spy = keras.callbacks.LambdaCallback(on_train_end=later.append, on_epoch_end=later.append)
    options = {"on_error": "raise", "save_to": path}
    callbacks = [spy, tfinspect.Callback(**options)] if by_callback else [spy]
    with pytest.raises(tfinspect.NumericError) as caught, tfinspect.capture(**options):
        fit(model, *spoilt(), validation_data=data(), callbacks=callbacks)
    error = caught.value
    assert isinstance(error, FloatingPointError)
    assert (error.finding, error.finding.step) == (error.run.origin, 2)
    assert str(error.finding) in str(error)
    assert "The weights are back" in str(error)
    assert (later, is_finite(model), len(error.run.calls)) == ([], True, 1)
    assert tfinspect.load(path).origin == error.finding
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_ruin_behind_a_finite_loss_in_the_last_step():
    x, y = data(240)
    x[235] = 0.0
    for train in (
        fit,
        lambda m, x, y: [
            m.train_on_batch(x[i : i + 8], y[:8]) for i in (0, 8, 16, 24, 32, 40, 232)
        ],
    ):
        with (
            pytest.raises(tfinspect.NumericError, match="Sqrt"),
            tfinspect.capture(on_error="raise"),
        ):
            train(length_net(), x, y)


@pytest.mark.parametrize("call", ["evaluate", "train_on_batch", "predict", "validation"])
def test_every_kind_of_call(call):
    model, (x, y) = log_net(), spoilt()
    calls = {
        "evaluate": lambda: model.evaluate(x, y, verbose=0),
        "train_on_batch": lambda: model.train_on_batch(x, y),
        "predict": lambda: model.predict(x, verbose=0),
        "validation": lambda: fit(model, *data(), validation_data=(x, y), epochs=2),
    }
    with pytest.raises(tfinspect.NumericError, match="Log"), tfinspect.capture(on_error="raise"):
        calls[call]()
    assert is_finite(model)


def test_a_watched_function_raises_once_and_goes_on():
    total = tf.Variable(0.0)
    add = tfinspect.watch(tf.function(lambda x: total.assign_add(1 / x)), on_error="raise")
    add(tf.constant(2.0))
    with pytest.raises(tfinspect.NumericError):
        add(tf.constant(0.0))
    assert float(add(tf.constant(4.0))) == 0.75


def test_backup_and_restore_keeps_its_backup(tmp_path):
    def spoil(epoch, logs):
        x[19, 2] = -1.0 if epoch == 1 else 1.0

    x, y = data()
    dataset = tf.data.Dataset.from_generator(
        lambda: [(x, y)], output_signature=(tf.TensorSpec(x.shape), tf.TensorSpec(y.shape))
    ).apply(tf.data.experimental.assert_cardinality(1))
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=spoil),
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
        tfinspect.Callback(on_error="raise"),
    ]
    with pytest.raises(tfinspect.NumericError):
        log_net().fit(dataset, epochs=4, verbose=0, shuffle=False, callbacks=callbacks)
    saved = log_net()
    saved.optimizer.build(saved.trainable_weights)
    saved.load_weights(next((tmp_path / "backup").glob("*.weights.h5")))
    assert is_finite(saved)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keras_tuner_goes_on_past_failed_trials_and_each_keeps_its_error(tmp_path):
    import keras_tuner

    def build(choices):
        shift = choices.Choice("shift", [-9.0, -8.0, -7.0, 0.0])
        return net(Apply(lambda x: tf.math.log(x + shift)))

    tuner = keras_tuner.GridSearch(
        build, "loss", max_trials=4, max_consecutive_failed_trials=5, directory=tmp_path
    )
    callback = tfinspect.Callback(on_error="raise", save_to=tmp_path / "nan.tfinspect")
    tuner.search(*data(8), verbose=0, callbacks=[callback])
    trials = tuner.oracle.trials
    assert [trial.status for trial in trials.values()] == ["FAILED"] * 3 + ["COMPLETED"]
    origins = (tfinspect.load(path).origin for path in tmp_path.glob("*.tfinspect"))
    names = sorted(origin.model for origin in origins if origin)
    assert names == [f"net (trial {number})" for number in list(trials)[:3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": False, "on_error": "raise"}, "means 'continue'"),
        ({"stop": True, "on_error": "skip"}, "means 'stop'"),
        ({"on_error": "ignore"}, "one of stop, continue, raise, skip"),
    ],
)
def test_options_that_contradict_or_are_unknown(options, message):
    with pytest.raises(ValueError, match=message):
        tfinspect.capture(**options)


def test_options_that_agree():
    with tfinspect.capture(stop=False, on_error=" Continue ") as run:
        fit(log_net(), *spoilt())
    assert np.isnan(run.calls[0].losses[-1])
