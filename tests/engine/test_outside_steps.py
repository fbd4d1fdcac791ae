"""What other code writes between the steps: target networks, split steps and eager metrics."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.models import assert_identical, data, errors, is_finite, net, state
from tfinspect.calls.decide import Action, Trouble, decide
from tfinspect.options import Options


def batches(bad=(), count=12):
    x, y = data(8 * count)
    y[[8 * step for step in bad]] = np.inf  # Unlike a NaN, it gives no sign by itself.
    return list(zip(tf.split(x, count), tf.split(y, count), strict=True))


@pytest.mark.parametrize(
    ("trouble", "actions"),
    [
        (Trouble(False, False, False, True), "GO_ON GO_ON GO_ON"),
        (Trouble(True, False, False, True), "GO_ON RAISE GO_ON"),
        (Trouble(True, False, True, True), "GO_ON RAISE SKIP"),
        (Trouble(True, True, True, True), "STOP RAISE SKIP"),
        (Trouble(True, True, False, True), "STOP RAISE STOP"),
        (Trouble(True, True, False, False), "GO_ON RAISE GO_ON"),
    ],
)
def test_what_each_option_does(trouble, actions):
    chosen = (decide(trouble, Options.of(on_error=word)) for word in ("stop", "raise", "skip"))
    assert " ".join(action.name for action in chosen) == actions
    assert decide(trouble, Options.of(on_error="continue")) is Action.GO_ON


@pytest.mark.parametrize(
    ("on_error", "every", "gives_loss"),
    [("stop", 1, False), ("stop", 1, True), ("skip", 1, False), ("skip", 10, False)],
)
def test_a_target_network_is_neither_blamed_nor_left_ruined(on_error, every, gives_loss):
    model, target = net(), net()

    @tf.function
    def learn(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((y + 0.9 * target(x) - model(x)) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss if gives_loss else None

    with tfinspect.capture(on_error=on_error) as run:
        for number, batch in enumerate(batches([9]), 1):
            learn(*batch)
            for slow, fast in zip(target.weights, model.weights, strict=True):
                if number % every == 0:
                    slow.assign(0.9 * slow + 0.1 * fast)
    assert [(error.step, error.phase) for error in errors(run)] == [(9, "input")]
    skips = on_error == "skip"
    assert (run.skipped, is_finite(model), is_finite(target)) == ((9,) * skips, skips, skips)


def gradients_of(model):
    @tf.function
    def gradients(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        return tape.gradient(loss, model.weights)

    return gradients


def by_optimizer(model, gradients):
    model.optimizer.apply_gradients(zip(gradients, model.weights, strict=True))


def by_hand(model, gradients):
    for weight, gradient in zip(model.weights, gradients, strict=True):
        weight.assign_sub(0.01 * gradient)


@pytest.mark.parametrize("update", [by_optimizer, by_hand])
def test_gradients_that_are_applied_outside_their_function(update):
    def train(given, watching):
        keras.utils.set_random_seed(0)
        model = net(optimizer="adam")
        gradients = gradients_of(model)
        with watching as run:
            for batch in given:
                update(model, gradients(*batch))
        return run, state(model)

    apply = keras.Optimizer.apply
    run, skipping = train(batches([0, 2, 4], 5), tfinspect.capture(on_error="skip"))
    assert (run.skipped, run.unwatched, keras.Optimizer.apply) == ((0, 2, 4), (), apply)
    assert_identical(skipping, train(batches(count=5)[1::2], tf.device(None))[1])
    run, _ = train(batches([2], 5), tfinspect.capture())
    assert [(error.step, error.phase) for error in errors(run)] == [(2, "input")]


def test_a_function_that_applies_bad_gradients_has_no_error_of_its_own():
    model = net()
    apply = tf.function(lambda gradients: by_optimizer(model, gradients))
    gradients = gradients_of(model)
    with tfinspect.capture(on_error="skip") as run:
        for batch in batches([2], 4):
            apply(gradients(*batch))
    assert ([error.model for error in errors(run)], is_finite(model)) == (["net"], True)


def test_a_skipped_batch_does_not_reach_a_metric_that_is_updated_after_the_step():
    model, metric = net(), keras.metrics.MeanAbsoluteError()
    with tfinspect.capture(on_error="skip") as run:
        for x, y in batches([2], 4):
            with tf.GradientTape() as tape:
                predicted = model(x)
                loss = tf.reduce_mean((predicted - y) ** 2)
            by_optimizer(model, tape.gradient(loss, model.weights))
            metric.update_state(y, predicted)
    assert (run.skipped, np.isfinite(metric.result()), metric.count.numpy()) == ((2,), True, 24)
