import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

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
    net,
    two_replicas,
    watched_fit,
    where,
)


@pytest.fixture(scope="module")
def strategy():
    return two_replicas()


def mirrored(strategy, **options):
    with strategy.scope():
        middle = Apply(tf.math.log, name="log"), layers.Dense(4), layers.BatchNormalization()
        return net(*middle, optimizer="adam", metrics=["mae"], **options)


def copies(model):
    return [np.array(copy) for v in model.variables for copy in v.value.values]


def test_a_healthy_fit_is_identical(strategy):
    def outcome(watching):
        keras.utils.set_random_seed(0)
        model = mirrored(strategy)
        with watching as run:
            history = fit(model, *data(48), epochs=2).history
            predictions = model.predict(data()[0], 8, verbose=0)
        if run:
            assert errors(run) == []
            assert {dump.node.replica for dump in run.steps[0].dumps} >= {0, 1}
            assert run.steps[0].batch[0].shape == (8, 4)
        return history, predictions, copies(model)

    assert_identical(outcome(tfinspect.capture()), outcome(contextlib.nullcontext()))


def test_the_replica_is_named_and_every_copy_is_restored(strategy):
    x, y = data()
    x[22, 1] = -1.0
    model = mirrored(strategy)
    origin = watched_fit(model, x, y).origin
    assert (*where(origin), origin.samples) == (2, "forward", "log", "Log", (6,), (22,))
    assert origin.replica == 1
    assert "on replica 1" in origin.message
    keras.utils.set_random_seed(0)
    reference = mirrored(strategy)
    fit(reference, x[:16], y[:16])
    assert_identical(copies(model), copies(reference))


def test_rows_on_both_replicas_are_one_finding(strategy):
    x, y = data()
    x[[17, 22], 1] = -1.0
    (error,) = errors(watched_fit(mirrored(strategy), x, y))
    assert (error.rows, error.samples) == ((1, 6), (17, 22))


def test_a_metric_that_one_replica_spoils(strategy):
    def ratio(y_true, y_pred):
        return y_true / y_true

    x, y = data()
    y[13] = 0.0
    with strategy.scope():
        model = net(metrics=[ratio])
    run = watched_fit(model, x, y, epochs=2)
    assert [where(error) for error in errors(run)] == [(1, "metric", None, "RealDiv", (5,))]
    assert (run.calls[0].step_count, run.origin.count) == (8, 2)


def test_a_custom_loop_over_a_distributed_dataset(strategy):
    x, y = data()
    x[22, 1] = -1.0
    model = mirrored(strategy)
    with strategy.scope():
        model.optimizer.build(model.trainable_weights)

    def replica_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x, training=True) - y)) / 8
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    @tfinspect.watch
    @tf.function
    def step(batch):
        return strategy.reduce("SUM", strategy.run(replica_step, batch), None)

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
    for batch in strategy.experimental_distribute_dataset(dataset):
        step(batch)
    assert where(step.run.origin) == (2, "forward", "log", "Log", (6,))


def test_two_workers_each_find_their_part_and_neither_hangs():
    with socket.socket() as first, socket.socket() as second:
        for free in (first, second):
            free.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{free.getsockname()[1]}" for free in (first, second)]
    workers = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("worker.py")],
            stdout=subprocess.PIPE,
            env=os.environ
            | {
                "CUDA_VISIBLE_DEVICES": "",
                "TF_CONFIG": json.dumps(
                    {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
                ),
            },
        )
        for index in range(2)
    ]
    try:
        clean, guilty = (
            json.loads(w.communicate(timeout=180)[0].splitlines()[-1]) for w in workers
        )
    finally:
        for worker in workers:
            worker.kill()
    assert guilty[:3] == [5, "Log", [3]]
    assert clean[:2] == [5, "CollectiveReduceV2"]
    assert "came from another worker" in clean[3]
