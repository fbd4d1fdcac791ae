"""A fit with skips equals a plain fit that never saw those batches."""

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
    is_finite,
    net,
    state,
    two_replicas,
    watched_fit,
)
from tfinspect.execute import variables
from tfinspect.execute.compiled.step import Compiled

LOUD, SILENT = (3, 18, 19), (9,)


def batches(dirty):
    """Loud batches make the loss NaN. Silent ones harm only a weight that no loss shows."""
    x, y = data(160)
    x[[8 * step + 2 for step in LOUD], 1] = -1.0
    x[[8 * step + 5 for step in SILENT], 0] = 0.0
    keep = [dirty or step not in LOUD + SILENT for step in range(20)]
    return [(x[8 * i : 8 * i + 8], y[8 * i : 8 * i + 8]) for i in np.flatnonzero(keep)]


class Peak(layers.Layer):
    """Keeps a statistic that nothing reads, and that is infinite after a 0."""

    def build(self, shape):
        self.peak = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.peak.assign_add(keras.ops.max(1 / x[:, 0]))
        return x


def build(optimizer=keras.optimizers.Adam, **options):
    keras.utils.set_random_seed(0)
    root = Apply(keras.ops.sqrt, name="root")
    middle = Peak(), root, layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3)
    return net(*middle, optimizer=optimizer(), metrics=["mae"], **options)


def by_fit(model, given):
    x, y = map(np.concatenate, zip(*given, strict=True))
    seen = []
    spy = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
    history = fit(model, x, y, epochs=2, callbacks=[spy]).history
    assert np.isfinite(keras.tree.flatten(seen)).all()
    return history


def by_train_on_batch(model, given):
    losses = [model.train_on_batch(x, y) for x, y in given * 2]
    assert np.isfinite(losses).all()


def assert_skipping_is_exact(make, use=by_fit):
    model = make()
    with tfinspect.capture(on_error="skip") as run:
        watched = use(model, batches(dirty=True)), state(model)
    model = make()
    plain = use(model, batches(dirty=False)), state(model)
    bad = sorted(LOUD + SILENT)
    assert run.skipped == (*bad, *(20 + step for step in bad))
    assert_identical(watched, plain)
    return run


def accumulating():
    return keras.optimizers.Adam(gradient_accumulation_steps=3)


def scaling():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), dynamic_growth_steps=5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"jit_compile": True},
        {"run_eagerly": True},
        {"steps_per_execution": 4},
        {"optimizer": accumulating},
        {"optimizer": scaling},
    ],
    ids=["graph", "xla", "eager", "grouped", "accumulation", "loss scaling"],
)
def test_a_fit(options):
    run = assert_skipping_is_exact(lambda: build(**options))
    assert "Skipped 8 of 40 steps (20.0%). Warning: that is over 5%" in repr(run)


def test_after_one_batch_with_a_nan_the_next_ones_cost_no_rerun(monkeypatch):
    x, y = data(800)
    bad = [5, 37, 38, 90]
    x[[8 * step for step in bad], 1] = np.nan
    reruns, rerun = [], Compiled.rerun
    monkeypatch.setattr(Compiled, "rerun", lambda *args: reruns.append(1) or rerun(*args))
    counts = []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: counts.append(len(reruns))
    )
    model = build()
    run = watched_fit(model, x, y, {"on_error": "skip"}, callbacks=[spy])
    assert run.skipped == tuple(bad)
    assert counts[-1] - counts[30] <= 3  # Each of the three may be replayed once.
    clean, sound = build(), ~np.isin(np.arange(800) // 8, bad)
    fit(clean, x[sound], y[sound])
    assert_identical(state(model), state(clean))


def test_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(variables, "is_on_host", lambda tensor: False)
    assert_skipping_is_exact(build)


def test_under_a_strategy():
    def make():
        with two_replicas().scope():
            return build()

    assert_skipping_is_exact(make)


def test_train_on_batch():
    assert_skipping_is_exact(build, by_train_on_batch)


def test_a_watched_function():
    def outcome(wrap, dirty):
        model = build()

        @wrap
        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
            weights = model.trainable_weights
            model.optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        for x, y in batches(dirty):
            step(x, y)
        assert not dirty or step.run.skipped == tuple(sorted(LOUD + SILENT))
        return state(model)

    skipping = outcome(lambda step: tfinspect.watch(step, on_error="skip"), dirty=True)
    assert_identical(skipping, outcome(lambda step: step, dirty=False))


def test_what_a_callback_writes_between_steps_is_kept():
    def use(model, given):
        def decay(epoch, logs):
            model.optimizer.learning_rate.assign(0.01 / (1 + epoch))
            model.layers[-1].bias.assign([0.5])

        x, y = map(np.concatenate, zip(*given, strict=True))
        return fit(model, x, y, epochs=2, callbacks=[callback(on_epoch_begin=decay)]).history

    callback = keras.callbacks.LambdaCallback
    assert_skipping_is_exact(build, use)


def test_few_skips_give_their_share_and_no_warning():
    x, y = data(320)
    x[100, 0] = -1.0
    verdict = repr(watched_fit(build(), x, y, {"on_error": "skip"}))
    assert "Skipped 1 of 40 steps (2.5%)." in verdict
    assert "Warning" not in verdict


def test_divergence_is_no_batchs_fault_so_it_stops():
    model = net(optimizer=keras.optimizers.SGD(5.0))
    run = watched_fit(model, *data(), {"on_error": "skip"}, epochs=50)
    assert run.origin.diverged_at is not None
    assert (run.skipped, run.calls[0].stopped, is_finite(model)) == ((), True, True)


@pytest.mark.parametrize(
    ("on_error", "reason"), [("skip", "32 skipped steps"), ("stop", "32 non-finite losses")]
)
def test_a_fit_that_learns_nothing_any_more_is_stopped(on_error, reason):
    x, y = data(800)
    x[40:, 1] = -1.0
    model = net(Apply(keras.ops.log), optimizer=scaling())
    run = watched_fit(model, x, y, {"on_error": on_error})
    assert run.calls[0].step_count == 5 + 32
    assert f"Training stopped after {reason} in a row." in repr(run)
    assert is_finite(model)
    assert model.optimizer.dynamic_scale >= model.optimizer.initial_scale


def test_with_continue_such_a_fit_runs_to_its_end():
    x, y = data(400)
    x[40:, 1] = -1.0
    model = net(Apply(keras.ops.log), optimizer=scaling())
    with tfinspect.capture(on_error="continue") as run:
        fit(model, x, y)
    assert run.calls[0].step_count == 50
