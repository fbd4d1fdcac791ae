"""A NaN in any batch is accounted for: as an error, or as dropped by a named op."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, data, errors, net, spoilt, watched_fit, watched_predict
from tfinspect.execute.executable import Executable
from tfinspect.replay import kernels

SWALLOWERS = {
    "fused relu": lambda: [layers.Dense(8, "relu")],
    "pooling": lambda: [layers.Reshape((4, 1)), layers.MaxPool1D(4), layers.Flatten()],
    "pooling of NaNs": lambda: [layers.Dense(4), *SWALLOWERS["pooling"]()],
    "clip": lambda: [Apply(lambda x: tf.clip_by_value(x, 0.0, 3.0))],
    "comparison": lambda: [Apply(lambda x: tf.cast(x > 1.5, x.dtype))],
    "cast to booleans": lambda: [Apply(lambda x: tf.cast(tf.cast(x, "bool"), x.dtype))],
    "buckets": lambda: [layers.Discretization([1.5]), Apply(lambda x: tf.cast(x, "float32"))],
    "a stock where": lambda: [layers.Activation("hard_shrink")],
}
MASKS = {
    "is_nan": lambda x: tf.where(tf.math.is_nan(x), 0.0, x),
    "x == x": lambda x: tf.where(x == x, x, 0.0),
    "comparison": lambda x: tf.where(x > 0, x, 0.0) / tf.reduce_mean(tf.cast(x > 0, x.dtype)),
    "slice": lambda x: x[:, :2],
}


def holed(samples=160):
    x, y = data(samples)
    x[141, 2] = np.nan
    return x, y


def blamed(run):
    return [(e.step, e.phase, e.rows, e.samples, e.columns, e.cause) for e in errors(run)]


THE_HOLE = [(17, "input", (5,), (141,), (2,), "data")]


@pytest.fixture
def replays(monkeypatch):
    """The snapshots that have been replayed."""
    seen, replay = set(), Executable.replay
    monkeypatch.setattr(
        Executable, "replay", lambda *args, **more: (seen.add(args[1]), replay(*args, **more))[1]
    )
    return seen


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in SWALLOWERS),
        ("pooling of NaNs", {"jit_compile": True}),
        ("comparison", {"jit_compile": True}),
        ("comparison", {"run_eagerly": True}),
    ],
    ids=str,
)
def test_a_nan_that_becomes_a_number_is_an_error_at_any_step(name, options):
    run = watched_predict(net(*SWALLOWERS[name](), **options), holed()[0])
    assert blamed(run) == THE_HOLE


@pytest.mark.parametrize("count", [1, 4])
def test_the_same_in_training_evaluation_and_a_scan(count):
    model = net(*SWALLOWERS["comparison"](), steps_per_execution=count)
    assert blamed(watched_fit(model, *holed())) == THE_HOLE
    with tfinspect.capture() as run:
        model.evaluate(*holed(), batch_size=8, verbose=0)
    assert blamed(run) == THE_HOLE
    if count == 1:
        assert blamed(tfinspect.scan(model, *holed(), batch_size=8)) == THE_HOLE


def test_the_same_in_a_custom_step_that_takes_an_iterator():
    step = tfinspect.watch(tf.function(lambda batches: tf.cast(next(batches) > 0, "float32")))
    batches = iter(tf.data.Dataset.from_tensor_slices(holed()[0]).batch(8))
    for _ in range(20):
        step(batches)
    assert [(e.step, e.phase, e.rows) for e in errors(step.run)] == [(17, "input", (5,))]


def test_it_is_found_if_only_the_replays_kernel_swallows_it(monkeypatch):
    run_kernel = kernels.run

    def swallowing(op, inputs, **changed):
        if op.type == "Maximum":
            return [tf.constant(np.fmax(*inputs))]
        return run_kernel(op, inputs, **changed)

    monkeypatch.setattr(kernels, "run", swallowing)
    run = watched_predict(net(Apply(lambda x: tf.maximum(x, 0.5))), holed()[0])
    assert blamed(run) == THE_HOLE


@pytest.mark.parametrize(
    ("name", "options", "watch"),
    [
        *((name, {}, {}) for name in MASKS),
        ("is_nan", {"steps_per_execution": 4}, {}),
        ("is_nan", {}, {"on_error": "skip"}),
    ],
    ids=str,
)
def test_gaps_that_are_masked_in_every_batch_are_one_notice(name, options, watch, replays):
    x, y = data(320)
    x[::8, 2] = np.nan
    run = watched_fit(net(Apply(MASKS[name], name="mask"), **options), x, y, watch)
    assert len(replays) <= 2  # The first step, and the latest one for the warnings.
    (notice,) = (finding for finding in run.findings if finding.kind == "non_finite")
    assert (notice.severity, notice.phase) == ("notice", "input")
    assert 'in layer "mask"' in notice.message


def test_a_masked_column_does_not_excuse_another():
    x, y = holed()
    x[::8, 0] = np.nan
    unmasked = Apply(lambda x: tf.where(tf.math.is_nan(x) & [True, False, False, False], 0.0, x))
    model = net(unmasked, *SWALLOWERS["comparison"]())
    assert blamed(watched_fit(model, x, y)) == THE_HOLE


@pytest.mark.parametrize("name", ["fused relu", "comparison"])
def test_a_weight_of_0_excuses_only_its_own_sample(name):
    (x, y), model = holed(), net(*SWALLOWERS[name]())
    if np.isnan(model.predict(x[141:142], verbose=0)).any():
        pytest.skip("This CPU's fused ReLU hands a NaN on, so the loss is NaN at any weight.")
    x[::8, 2], weights = np.nan, np.ones(160, "float32")
    weights[::8] = 0
    with tfinspect.capture() as run:
        model.evaluate(x, y, sample_weight=weights, batch_size=8, verbose=0)
    assert [(error.step, 5 in error.rows) for error in errors(run)] == [(17, True)]


@pytest.mark.parametrize(
    ("name", "options"),
    [("fused relu", {}), ("comparison", {}), ("pooling", {"jit_compile": True})],
)
def test_a_nan_that_is_born_in_the_model_and_swallowed_is_an_error_at_any_step(name, options):
    model = net(Apply(lambda x: 2 * tf.math.log(x), name="log"), *SWALLOWERS[name](), **options)
    x, y = spoilt(141, 160)
    runs = [watched_predict(model, x)]
    if name == "fused relu":
        runs.append(tfinspect.scan(model, x, batch_size=8))
        with tfinspect.capture() as run:
            model.evaluate(x, y, batch_size=8, verbose=0)
        runs.append(run)
    for run in runs:
        found = [(e.step, e.op_type, e.samples, e.cause) for e in errors(run)]
        assert found == [(17, "Log", (141,), "data")]


@pytest.mark.parametrize("xla", [False, True])
def test_the_test_for_it_changes_no_number_and_passes_over_a_masked_nan(xla):
    def scaled(x):
        return tf.where(x > 0, tf.math.log(x), 0.0) / tf.sqrt(x * x + 1) * 3 + x

    model, x = net(Apply(scaled), layers.Dense(8, "relu"), jit_compile=xla), spoilt(141, 160)[0]
    with tfinspect.capture() as run:
        watched = model.predict(x, batch_size=8, verbose=0)
    assert not any(step.symptom for step in run.steps)
    np.testing.assert_array_equal(watched, model.predict(x, batch_size=8, verbose=0))


def test_nans_in_many_inputs_are_each_an_error():
    inputs = [keras.Input((1,)) for _ in range(8)]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    model.compile("sgd", "mse", jit_compile=False)
    x = np.where(np.eye(16, 8), np.nan, 1).astype("float32")
    run = watched_fit(model, np.hsplit(x, 8), np.ones(16), batch_size=16)
    assert [(f.severity, f.samples) for f in run.findings] == [("error", (n,)) for n in range(8)]


def test_a_nan_label_beside_a_nan_from_a_map_is_an_error_of_its_own():
    x, y = data()
    x[3, 1], y[7] = -1, np.nan
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(32).map(lambda x, y: (x**0.5, y))
    run = watched_fit(net(), batches, batch_size=None)
    assert [(f.severity, f.samples) for f in run.findings] == [("error", (3,)), ("error", (7,))]
