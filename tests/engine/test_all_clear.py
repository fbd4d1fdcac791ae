"""A run is headed "No errors" only if all that ran was watched, and all that it left is finite."""

import contextlib
import dataclasses
import functools
import os
import random
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, at_batch, data, fit, log_net, net, spoilt, watched_fit

PROGRAMS = int(os.environ.get("TFINSPECT_PROGRAMS", "40"))


class Workshop:
    """One model and one plain variable, and many ways to use them. Each way is traced once."""

    def __init__(self):
        self.model, self.results = log_net(), []
        self.weight, self.optimizer = tf.Variable(1.0), keras.optimizers.SGD()
        self.optimizer.build([self.weight])
        self.model.optimizer.build(self.model.weights)
        self.variables = [*self.model.weights, self.weight]
        self.start = [variable.numpy() for variable in self.variables]
        self.early_fit = functools.partial(self.model.fit, verbose=0)
        self.compiled, self.gradients = tf.function(self.step), tf.function(self._gradients)
        self.bare = tf.function(self._bare)
        self.concrete = self.compiled.get_concrete_function(*map(tf.constant, data(8)))

    def reset(self):
        self.results = []
        for variable, value in zip(self.variables, self.start, strict=True):
            variable.assign(value)

    def _gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.model(x) - y) ** 2)
        return tape.gradient(loss, self.model.weights)

    def step(self, x, y):
        self.model.optimizer.apply(self._gradients(x, y), self.model.weights)

    def _bare(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sqrt(self.weight * x))
        self.optimizer.apply([tape.gradient(loss, self.weight)], [self.weight])

    def _spoil(self, x):
        self.model.weights[1].assign_add([0 * np.float32(np.nan if x.min() < 0 else 1)])

    def _on_thread(self, x, y):
        thread = threading.Thread(target=self.compiled, args=(x, y))
        thread.start()
        thread.join()

    def ways(self):
        model, spoil = self.model, self._spoil
        at_end = keras.callbacks.LambdaCallback
        return [
            lambda x, y: fit(model, x, y).history["loss"],
            lambda x, y: model.train_on_batch(x, y),
            lambda x, y: model.test_on_batch(x, y),
            lambda x, y: model.predict_on_batch(x),
            lambda x, y: model(x),
            self.step,
            self.compiled,
            self.bare,
            self._on_thread,
            lambda x, y: model.optimizer.apply(self.gradients(x, y), model.weights) and None,
            lambda x, y: self.concrete(tf.constant(x), tf.constant(y)),
            lambda x, y: self.early_fit(x, y).history["loss"],
            lambda x, y: (model.test_on_batch(*data(8)), spoil(x))[0],
            lambda x, y: fit(
                model, *data(8), callbacks=[at_end(on_train_end=lambda _: spoil(x))]
            ).history["loss"],
        ]


@pytest.mark.filterwarnings("ignore:tfinspect.capture watched nothing")
def test_after_no_errors_every_variable_and_result_of_a_generated_program_is_finite():
    shop, healthy = Workshop(), 0
    ways = shop.ways()
    for seed in range(PROGRAMS):
        choose = random.Random(seed)
        shop.reset()
        # Each way comes last, with bad data, once. Before it, others get good data.
        last, is_bad = ways[seed % len(ways)], seed < len(ways) or choose.random() < 0.3
        on_error = choose.choice(["stop", "continue", "skip", "raise"])
        with (
            contextlib.suppress(tfinspect.NumericError),
            tfinspect.capture(on_error=on_error) as run,
        ):
            for way in choose.sample(ways[1:10], choose.randrange(1, 3)):
                shop.results.append(way(*data(8)))
            shop.results.append(last(*(spoilt(3, 8) if is_bad else data(8))))
        left = [leaf for leaf in keras.tree.flatten(shop.results) if leaf is not None]
        is_finite = all(np.isfinite(value).all() for value in (*left, *shop.variables))
        is_healthy = run.headline.status == "healthy"
        assert is_healthy == repr(run).startswith("No errors"), seed
        assert is_finite or not is_healthy, seed
        assert is_healthy or is_bad or run.unwatched, seed
        healthy += is_healthy
    assert healthy > PROGRAMS // 5


def test_a_child_process_is_said_to_be_unwatched_unless_a_fit_starts_it():
    def start():
        subprocess.run([sys.executable, "-S", "-c", ""], check=True)

    model = net()
    assert not watched_fit(model, *data(), callbacks=[at_batch(1, start)]).unwatched
    with tfinspect.capture() as run:
        start()
        model(data()[0])
    assert "child process" in run.unwatched[0]


def test_checks_that_keras_own_loop_leaves_out_are_said_to_be():
    pick = Apply(lambda x: tf.one_hot(tf.argmax(x, -1), 4) + tf.random.normal(tf.shape(x)))
    run = watched_fit(net(pick, steps_per_execution=2), *data())
    assert "seeded tf.random" in run.unwatched[0]


def test_a_call_that_an_exception_ended_gets_no_all_clear():
    with pytest.raises(ZeroDivisionError), tfinspect.capture() as run:
        fit(net(), *data(), callbacks=[at_batch(2, lambda: 1 / 0)])
    assert repr(run).startswith("No error in the steps that were watched.")


@pytest.mark.parametrize("watcher", ["capture", "callback", "watch", "with an error"])
def test_a_warning_is_printed_once_and_is_never_headed_no_errors(watcher, capsys):
    model = net(layers.Dense(16, "relu", bias_initializer=keras.initializers.Constant(-99)))
    x, y = data()
    if watcher == "callback":
        fit(model, x, y, callbacks=[tfinspect.Callback()])
    elif watcher == "watch":
        fit(tfinspect.watch(model), x, y)
    else:
        y[19] = np.nan if watcher == "with an error" else 0.0
        watched_fit(model, x, y)
    run, printed = tfinspect.last(), capsys.readouterr().err
    warnings = [finding for finding in run.findings if finding.severity == "warning"]
    assert warnings
    assert [printed.count(str(warning)) for warning in warnings] == [1] * len(warnings)
    assert run.headline.status == ("error" if watcher == "with an error" else "warning")
    assert "No errors" not in printed + str(run)


def test_another_librarys_patch_outlives_the_block(monkeypatch):
    model, seen = log_net(), []
    monkeypatch.setattr(keras.Model, "fit", keras.Model.fit)
    original = keras.Model.fit
    with tfinspect.capture():
        inner = keras.Model.fit
        keras.Model.fit = lambda *args, **kwargs: (seen.append(1), inner(*args, **kwargs))[1]
        fit(model, *data())
    run = watched_fit(model, *spoilt())
    assert (len(seen), len(run.calls), run.origin.step) == (2, 1, 2)
    keras.Model.fit = inner  # The other library takes its patch off.
    assert len(watched_fit(model, *data()).calls) == 1
    assert keras.Model.fit is original


def test_arrays_get_the_dtypes_of_an_input_signature():
    model = net()
    specs = [{"x": tf.TensorSpec([None, 4])}, tf.TensorSpec([None], "int32")]
    step = tf.function(lambda given, rows: tf.gather(model(given["x"]), rows), specs)
    x = np.ones((2, 4))
    plain = step({"x": x}, np.array([1]))
    with tfinspect.capture() as run:
        assert step({"x": x}, np.array([1])) == step({"x": x}, rows=np.array([1])) == plain
        assert step({"x": x}, [1]) == plain
        x[1, 2] = np.nan
        step({"x": x}, np.array([1]))
    assert (run.origin.step, run.origin.rows) == (3, (1,))


def test_watch_on_a_method_tells_equal_instances_apart():
    @dataclasses.dataclass
    class Scaler:
        scale: float

        @tfinspect.watch
        def divide(self, x):
            return x / self.scale

    one, other = Scaler(0.0), Scaler(0.0)
    one.divide(tf.constant(0.0))
    assert (one.divide.run.origin.op_type, other.divide.run.calls) == ("RealDiv", [])


def test_a_step_that_is_slow_to_replay_waits_until_the_run_is_looked_at(monkeypatch, capsys):
    monkeypatch.setattr("tfinspect.monitor.reporter._SECONDS_PER_OP", 1e3)
    run = watched_fit(log_net(), *spoilt())
    assert "There may be more warnings" in capsys.readouterr().err
    assert [step.number for step in run.steps if run.source.is_replayed(step)] == [2]
