"""`every=N` and `Run.layers()`, against statistics that are worked out in eager code."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from IPython.core.error import UsageError
from keras import layers

import tfinspect
from tests.models import two_replicas
from tfinspect.experiment import summaries
from tfinspect.magic.arguments import parse

RNG = np.random.default_rng(0)
X, Y = RNG.integers(5, size=(40, 3)), RNG.integers(3, size=40)


def network(optimizer=None, dropout=0.0, **compiling):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(6, "relu", name="hidden", kernel_regularizer="l2")
    block = keras.Sequential([hidden, layers.BatchNormalization(name="norm")], name="block")
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(5, 4, name="embed"),
            layers.GRU(4, name="read"),
            layers.Dropout(dropout, name="drop"),
            block,
            layers.Dense(3, "softmax", name="head"),
        ],
        name="net",
    )
    optimizer = optimizer or keras.optimizers.SGD(0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", **compiling)
    return model


def fit(model):
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    return model


def norm(tensors):
    return np.sqrt(sum(np.square(tf.convert_to_tensor(tensor)).sum() for tensor in tensors))


@pytest.fixture(scope="module")
def expected():
    """The statistics of step 4, by layer."""
    model, outputs = network(), {}
    for start in range(0, 16, 4):
        model.train_on_batch(X[start : start + 4], Y[start : start + 4])
    with tf.GradientTape(persistent=True) as tape:
        h = X[16:20]
        for layer in model.layers:
            h = outputs[layer] = layer(h, training=True)
        loss = model.compute_loss(X[16:20], Y[16:20], h)
    found = {}
    for layer, output in outputs.items():
        if weights := layer.trainable_weights:
            h, gradient = output.numpy(), norm(tape.gradient(loss, weights))
            of_output = [h.mean(), h.std(), h.min(), h.max(), (h == 0).mean()]
            found[layer.name] = [
                *of_output,
                norm(weights),
                gradient,
                0.1 * gradient / norm(weights),
            ]
    return found


def check(run, expected):
    table = run.layers().query("step == 4").set_index("layer")
    columns = ["mean", "std", "min", "max", "zero", "weight_norm", "gradient_norm", "update_ratio"]
    for name, values in expected.items():
        np.testing.assert_allclose(
            table.loc[name, columns].tolist(), values, 2e-3, 1e-5, True, name
        )
    assert table.loc["hidden", "layer_path"] == "net/block/hidden"


def test_every_nth_step_is_measured_also_inside_an_execution_and_saved(expected, tmp_path):
    with tfinspect.capture(every=4) as run:
        fit(network(steps_per_execution=3))
    measured = run.calls[0].layer_steps
    assert sorted(measured) == [0, 4, 8]
    assert measured[4].histograms[measured[4].paths.index("net/head")].sum() == 4 * 3
    check(run, expected)
    run.save(path := tmp_path / "run.tfinspect")
    code = (
        "import sys, tfinspect; print(tfinspect.load(sys.argv[1]).layers().to_csv(), end='');"
        "assert 'tensorflow' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert printed == run.layers().to_csv()


@pytest.mark.parametrize("way", ["eager", "scaled"])
def test_a_recorded_step_is_measured_only_when_asked(expected, way):
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
    model = network(run_eagerly=True) if way == "eager" else network(scaled)
    with tfinspect.capture(steps=4) as run:
        model.fit(X[:20], Y[:20], batch_size=4, shuffle=False, verbose=0)
    assert not run.calls[0].layer_steps
    check(run, expected)


def test_a_mirrored_weight_counts_once_and_its_gradients_add_up():
    def measured():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        with tfinspect.capture(every=1) as run:
            model.fit(X * 1.0, Y * 1.0, batch_size=40, shuffle=False, verbose=0)
        return run.layers()[["weight_norm", "gradient_norm", "update_ratio"]]

    with two_replicas().scope():
        mirrored = measured()
    np.testing.assert_allclose(mirrored, measured(), 1e-4, equal_nan=False)


def test_training_is_unchanged_and_old_steps_are_thinned():
    plain, memory = fit(network(dropout=0.5)), 30_000
    with tfinspect.capture(every=1, memory=memory) as run:
        watched = fit(network(dropout=0.5))
    assert all(map(np.array_equal, plain.get_weights(), watched.get_weights()))
    measured = run.calls[0].layer_steps
    assert {0, 8, 9} < set(measured) < set(range(10))
    assert sum(step.size for step in measured.values()) <= memory // 4


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "10"])
def test_a_bad_value_is_refused(every):
    with pytest.raises((TypeError, ValueError), match="`every` must be"):
        tfinspect.capture(every=every)


@pytest.mark.parametrize("often", [False, True])
def test_an_accelerator_gives_the_same_summaries_as_the_host(often, monkeypatch):
    normal = RNG.normal(size=70_000)
    arrays = [normal, normal * 5e37, normal * 1e-25, normal + 1e3, [2, 2], [0, 1, np.nan], [np.inf]]
    tensors = [tf.constant(array, tf.float32) for array in arrays]
    arguments = tensors, tensors, [tensors[:2]], often
    rows, squares = summaries.Summariser().run(*arguments)
    monkeypatch.setattr(summaries, "is_on_host", lambda tensor: False)
    their_rows, their_squares = summaries.Summariser().run(*arguments)
    np.testing.assert_allclose(rows[:, :6], their_rows[:, :6], 1e-3)
    np.testing.assert_allclose(rows[:, 6:], their_rows[:, 6:], atol=30)
    np.testing.assert_allclose(squares, their_squares, 1e-5)


def test_a_nan_gradient_is_told_from_a_missing_one():
    head = layers.Dense(1, name="head", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), head, layers.Lambda(lambda h: (h * h) ** 0.5)])
    model.compile("sgd", "mse")
    with tfinspect.capture() as run:
        model.fit(X, Y, verbose=0)
    table = run.layers().query("step == 0")
    np.testing.assert_equal(table.gradient_norm.to_numpy(), [np.inf, np.nan])
    assert table.update_ratio.iloc[0] == np.inf


def test_the_option_of_the_magic():
    assert parse("--every 50 model.fit(x)").options == {"every": 50}
    with pytest.raises(UsageError, match="--every 100"):
        parse("--every model.fit(x)")
