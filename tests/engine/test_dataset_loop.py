"""A `tf.function` that loops over a dataset."""

import re

import keras
import pytest
import tensorflow as tf

import tfinspect
from tests.engine.test_own_code import step_of
from tests.models import assert_identical, data, errors, log_net, net, spoilt, state, where


def epoch_of(model, steps=None):
    model.optimizer.build(model.trainable_weights)

    @tf.function
    def epoch(batches):
        total, count = 0.0, 0
        for x, y in batches:
            total, count = total + step_of(model)(x, y), count + 1
            if count == steps:
                break
        return total

    return epoch


def records(parts):
    return tf.data.Dataset.from_tensor_slices(parts)


def test_the_iteration_is_found_and_the_weights_go_back_to_before_the_loop():
    model = log_net(optimizer="adam")
    epoch = epoch_of(model)
    with tfinspect.capture() as run:
        epoch(records(data()).batch(8))
        before = state(model)
        epoch(records(spoilt()).batch(8).prefetch(2))
    (error,) = errors(run)
    assert where(error) == (1, "forward", "log", "Log", (3,))
    assert "iteration 2," in str(run)
    run.restore()
    assert_identical(state(model), before)


def test_weights_that_grow_are_followed_through_the_iterations():
    model = net(optimizer=keras.optimizers.SGD(1e3))
    with tfinspect.capture() as run:
        epoch_of(model, steps=30)(records(data()).batch(8).repeat())
    assert run.origin.op_type is not None
    assert int(re.search(r"iteration (\d+)", str(run))[1]) > 4


def test_a_shuffle_is_not_moved_and_the_verdict_says_what_it_hides():
    def next_order(watching):
        shuffled = records(spoilt()).shuffle(32, seed=1).batch(8)
        with watching:
            epoch_of(log_net())(shuffled)
        return list(shuffled)

    assert_identical(next_order(tfinspect.capture()), next_order(tf.device(None)))
    assert where(tfinspect.last().origin) == (0, "forward", "log", "Log", (3,))
    assert "which iteration failed is not known" in str(tfinspect.last())


def test_a_loop_that_only_evaluates():
    model, mean = log_net(), keras.metrics.Mean()

    @tf.function
    def evaluate(rows):
        mean.reset_state()
        for x in rows.batch(8):
            mean.update_state(model(x))
        return mean.result()

    with tfinspect.capture() as run:
        evaluate(records(spoilt()[0]))
    assert where(run.origin) == (0, "forward", "log", "Log", (3,))


@pytest.mark.parametrize("source", ["python", "iterator"])
def test_data_that_cannot_be_read_again_is_left_alone(source):
    seen, batches = [], records(spoilt()).batch(8)

    def generate():
        seen.append(1)
        yield from batches

    generated = tf.data.Dataset.from_generator(generate, output_signature=batches.element_spec)
    with tfinspect.capture() as run:
        epoch_of(log_net())(generated if source == "python" else iter(generated))
    assert (run.origin.op_type, seen) == (None, [1])
    assert "in Python" in run.origin.fix
