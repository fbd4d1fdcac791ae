"""The trail leads from the source to the origin, and only a swap of rows blames a sample."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, data, fit, net, watched_fit, watched_predict

log, total = tf.math.log, tf.reduce_sum


def half(x):
    return tf.cast(x, "float16")


def origin_of(function, values, **options):
    watched = tfinspect.watch(tf.function(lambda x: function(x), autograph=False), **options)
    watched(tf.constant(values))
    return watched.run.origin


CAUSES = {
    "a marker": (lambda x: log(tf.transpose(x) * 2), [[1.0, -9.0]], "data", "Placeholder", "-9"),
    "a constant row": (
        lambda x: x / (tf.reduce_max(x) - tf.reduce_min(x)),
        [3.0, 3.0],
        "data",
        "Placeholder",
        "equal values",
    ),
    "no events": (lambda x: 1 / total(tf.cast(x > 5, "float32")), [1.0], "empty", None, "counts"),
    "no selection": (lambda x: tf.reduce_mean(x[x > 5]), [1.0], "empty", "Where", "is empty"),
    "no members": (
        lambda x: tf.square(tf.math.unsorted_segment_max(x, [0], 2)),
        [1.0],
        "empty",
        "UnsortedSegmentMax",
        "segment that is empty",
    ),
    "a lost epsilon": (lambda x: log(half(x) + 1e-8), [0.0], "constant", "Const", "float16"),
    "underflow": (lambda x: log(total(tf.exp(-x))), [200.0, 300.0], "precision", "Exp", "underfl"),
    "saturation": (lambda x: log(1 - tf.sigmoid(x)), [30.0], "precision", "Sigmoid", "exactly 1"),
    "cancellation": (lambda x: log(tf.sqrt(x + 1e8) - 1e4), [1.0], "precision", "Sub", "cancels"),
    "wrap-around": (
        lambda x: log(tf.cast(tf.cast(x, "uint8") + 1, "float32")),
        [255.0],
        "precision",
        "AddV2",
        "from 256 to 0",
    ),
    "a hand-made softmax": (
        lambda x: tf.exp(x) / total(tf.exp(x)),
        [1.0, 100.0],
        "precision",
        "Placeholder",
        "too large for float32",
    ),
    "beyond float32 too": (lambda x: tf.exp(half(x)), [200.0], "data", "Placeholder", "200"),
    "a relu": (lambda x: log(tf.nn.relu(x)), [-2.0], "range", "Relu", "exactly 0 for -2"),
    "a tanh": (lambda x: tf.sqrt(tf.tanh(x)), [-2.0], "range", "Tanh", "output of Tanh"),
    "a draw": (
        lambda x: x * log(tf.random.stateless_normal([64], [1, 2])),
        [1.0],
        "draw",
        "StatelessRandomNormalV2",
        "random draw",
    ),
    "a loop": (lambda x: log(tf.map_fn(tf.square, x)), [2.0, 0.0], "data", "Placeholder", "from x"),
    "a black image": (
        lambda x: x / tf.reduce_max(x, 1, keepdims=True),
        [[0.0, 0.0], [255.0, 3.0]],
        "data",
        "Placeholder",
        "all 0",
    ),
    "silence": (
        lambda x: log(tf.abs(tf.signal.stft(x, 4, 4))),
        [1.0, 2.0, 4.0, 9.0, 0.0, 0.0, 0.0, 0.0],
        "data",
        "Placeholder",
        "all 0",
    ),
    "unscaled values": (tf.exp, [190.0, 120.0, 150.0, 160.0], "data", "Placeholder", "not scaled"),
    "the log of a mask": (
        lambda x: tf.nn.softmax(x + log(tf.cast(x > 0, "float32"))),
        [[0.0, 0.0], [1.0, 0.0]],
        "empty",
        "Log",
        "hides every position",
    ),
    "an elu": (lambda x: log(tf.nn.elu(x) + 1), [-30.0], "precision", "Elu", "exactly -1"),
    "a clip at 1": (
        lambda x: log(1 - tf.clip_by_value(tf.sigmoid(x), 1e-10, 1 - 1e-10)),
        [30.0],
        "precision",
        "Sigmoid",
        "its limit is 1",
    ),
    "a resized image": (
        lambda x: log(tf.image.resize(x, (3, 3))),
        np.zeros((2, 2, 1), "float32"),
        "data",
        "Placeholder",
        "all 0",
    ),
    "a sparse product": (
        lambda x: log(tf.sparse.sparse_dense_matmul(tf.sparse.eye(2), x)),
        [[0.0], [1.0]],
        "data",
        "Placeholder",
        "all 0",
    ),
    "a whole division": (lambda x: log(x // 10), [3.0], "range", "FloorDiv", "exactly 0"),
    "a base of 1": (lambda x: 1 / (1 - 1.0**x), [3.0], "constant", "Const", "constant 1"),
    "an op without a rule": (
        lambda x: log(tf.linalg.det(x)),
        [[1.0, 2.0], [2.0, 4.0]],
        None,
        "MatrixDeterminant",
        "only as far as",
    ),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_trail_ends_where_the_value_became_unfit(name):
    function, values, cause, source, words = CAUSES[name]
    origin = origin_of(function, values)
    assert origin.cause == cause
    assert source in (None, origin.trail[0].op_type)
    assert words in origin.why
    assert any(check.claim == "cause" and check.cured for check in origin.checks) == bool(cause)
    assert f"\nWhy: {origin.why}\nFix: " in str(origin)
    assert origin.trail[-1] is origin.dump
    for earlier, later in zip(origin.trail, origin.trail[1:], strict=False):
        assert earlier in later.inputs


@pytest.mark.parametrize("seed", range(6))
def test_the_elements_lead_to_the_planted_cell(seed):
    rng = np.random.default_rng(seed)
    moves = [
        lambda h: tf.transpose(h),
        lambda h: h[::-1],
        lambda h: tf.reshape(h, h.shape[::-1]),
        lambda h: tf.concat([tf.ones_like(h), h], 1),
        lambda h: tf.gather(h, rng.permutation(h.shape[0])),
        lambda h: tf.sqrt(h) * 3,
    ]

    def shuffled(x):
        for move in rng.choice(moves, 5):
            x = move(x)
        return log(x)

    x, cell = np.ones((3, 4), "float32"), (int(rng.integers(3)), int(rng.integers(4)))
    x[cell] = 0
    origin = origin_of(shuffled, x)
    assert origin.elements[0] == cell
    pairs = zip(origin.trail[:-1], origin.elements, strict=False)
    assert all(dump.get_tensor()[element] == 0 for dump, element in pairs)


def test_the_trail_needs_no_kept_values():
    function, values, *_ = CAUSES["underflow"]
    assert origin_of(function, values, memory=0).why == origin_of(function, values).why


def test_a_saved_run_has_the_trail_of_whichever_origin_ignoring_gives(tmp_path):
    x, _ = data()
    x[5] = 0
    hide = Apply(lambda h: tf.where(h > 0, h, -np.inf), name="hide")
    run = watched_predict(net(hide, Apply(tf.nn.softmax)), x)
    run.save(tmp_path / "run.tfinspect")
    loaded = tfinspect.load(tmp_path / "run.tfinspect")
    for ignored, last in (((), "SelectV2"), ("hide", "Softmax")):
        loaded.ignored = ignored
        trail = [dump.op_type for dump in loaded.origin.trail]
        assert (loaded.origin.cause, trail[0], trail[-1]) == ("empty", "Placeholder", last)


def test_a_run_from_before_trails_has_no_cause():
    origin = tfinspect.load(Path(__file__).parents[1] / "record/version_1.tfinspect").origin
    assert (origin.cause, origin.why, origin.trail) == (None, "", (origin.dump,))


def test_no_sample_is_blamed_for_a_dropout_mask():
    unit = Apply(lambda h: h / total(h, -1, keepdims=True))
    origin = watched_fit(net(layers.Dropout(0.8, seed=1), unit), *data()).origin
    assert (origin.cause, origin.samples, origin.columns) == ("draw", None, None)
    assert origin.rows


def test_a_sample_is_blamed_in_a_batch_of_one():
    x, y = data(8)
    x[3, 1] = 0
    origin = watched_fit(net(Apply(log)), x, y, batch_size=1).origin
    assert (origin.samples, origin.columns) == ((3,), (1,))


def test_an_offset_of_0_is_no_epsilon_and_an_image_has_channels():
    x = np.ones((8, 2, 2, 3), "float32")
    x[5, 1, 0, 2] = 0
    model = keras.Sequential([keras.Input((2, 2, 3)), layers.Rescaling(1 / 255), Apply(log)])
    origin = watched_predict(model, x).origin
    assert origin.cause == "data"
    assert "channel 2 of x" in origin.why


def test_class_weight_goes_by_its_name():
    x, _ = data()
    y = (np.arange(32) == 9).astype("float32")
    origin = watched_fit(net(), x, y, class_weight={0: 1.0, 1: np.inf}).origin
    assert "in class_weight" in origin.message
    assert "sample_weight" not in str(origin)


def test_python_functions_and_custom_gradients_go_by_their_names():
    @tf.custom_gradient
    def steep(h):
        return h, lambda gradient: gradient / tf.nn.relu(h)

    origin = watched_fit(net(layers.Dense(4), Apply(steep)), *data()).origin
    assert origin.cause == "slope"
    assert "\nCustom gradient in layer" in str(origin)
    assert "IdentityN" not in str(origin)
    origin = origin_of(lambda x: tf.py_function(log, [x], "float32"), [0.0])
    assert origin.cause is None
    assert "\ntf.py_function" in str(origin)
    assert "PyFunc" not in str(origin)


def test_a_label_without_an_alignment_is_told_from_logits_that_rule_it_out():
    def ctc(labels, logits):
        steps = tf.transpose(logits, [1, 0, 2])
        return tf.compat.v1.nn.ctc_loss(tf.sparse.from_dense(labels), steps, [2, 2])

    logits = np.zeros((2, 2, 4), "float32")
    too_long = origin_of(lambda z: ctc(tf.constant([[1, 2], [1, 1]]), z), logits)
    assert "no alignment" in too_long.message
    logits[1, :, 1] = -200
    extreme = origin_of(lambda z: ctc(tf.constant([[1, 2], [1, 2]]), z), logits)
    assert (extreme.cause, extreme.elements[0][::2]) == ("data", (1, 1))
    assert "alignment" not in str(extreme)


def test_statistics_from_adapt_go_by_their_name_in_a_pipeline_too():
    x, y = data()
    space = keras.utils.FeatureSpace(dict.fromkeys(("age", "fare"), "float_normalized"))
    known = {"age": np.float32([1, 2, 3]), "fare": np.float32([1, np.nan, 3])}
    space.adapt(tf.data.Dataset.from_tensor_slices(known))
    rows = tf.data.Dataset.from_tensor_slices(({"age": x[:, 0], "fare": x[:, 1]}, y)).batch(8)
    encoded = rows.map(lambda features, target: (space(features), target))
    origin = watched_fit(net(width=2), encoded, batch_size=None).origin
    assert (origin.cause, origin.samples) == ("weight", None)
    assert 'adapt() for x["fare"]' in origin.message


def test_statistics_from_adapt_name_their_one_bad_column():
    x, y = data()
    scale = layers.Normalization()
    scale.adapt(np.where(np.arange(4) == 2, np.nan, x))
    assert "adapt() for column 2 of x" in watched_fit(net(scale), x, y).origin.message


def test_a_missing_value_that_a_pooling_loses_is_still_the_fault():
    x = np.ones((8, 4, 4, 1), "float32")
    x[5, 3, 3] = np.nan
    stack = [layers.Conv2D(1, 1), layers.MaxPool2D(), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *stack])
    model.compile("sgd", "mse")
    origin = watched_fit(model, x, np.ones(8)).origin
    assert (origin.cause, origin.samples) == ("data", (5,))


def test_an_output_that_overflows_has_no_stable_form():
    x, y = data(8)
    model = keras.Sequential([layers.Dense(1, "exponential", kernel_initializer="ones")])
    model.compile("sgd", "poisson")
    origin = watched_fit(model, 100 * x, abs(y)).origin
    assert origin.cause == "data"
    assert origin.fix.startswith("scale that input")


def test_a_loss_without_a_lower_bound_is_no_matter_of_the_rate():
    model = net(layers.Dense(8), optimizer=keras.optimizers.SGD(0.1), loss=lambda y, p: -(p**2))
    with tfinspect.capture() as run:
        fit(model, *data(), epochs=20)
    assert run.origin.cause == "divergence"
    assert run.origin.fix.startswith("look at why the loss has no lower bound")


def test_a_suspect_that_no_change_cures_is_not_stated():
    """The trail goes to a factor that is 0, but so is the other factor."""
    origin = origin_of(lambda x: log(tf.nn.relu(x) * tf.floor(x / -10)), [-2.0])
    assert origin.cause is None
    assert origin.checks
    assert not any(check.cured for check in origin.checks)
    assert origin.fix.startswith("look at")


def test_a_where_inside_keras_is_not_the_users_mask():
    x, y = data(8)
    x[5, 1] = 0
    ratio = Apply(lambda h: h / h)
    model = keras.Sequential([ratio, layers.Dense(4, "relu"), layers.Dense(1, "sigmoid")])
    model.compile("sgd", lambda y, p: keras.losses.binary_crossentropy(y, p))
    origin = watched_fit(model, x, (y > 0).astype("float32")).origin
    assert (origin.cause, origin.samples, origin.columns) == ("data", (5,), (1,))


def test_a_nan_beside_an_infinity_in_one_column_names_its_sample():
    x, y = data(8)
    x[0, 2], x[3, 2] = np.nan, np.inf
    origin = watched_fit(net(), x, y).origin
    assert (origin.cause, origin.samples, origin.columns) == ("data", (0,), (2,))


@pytest.mark.parametrize("start", ["a first loss of 0", "a huge bias"])
def test_a_bad_sample_is_not_called_divergence_after(start):
    x, y = data(48)
    x[43] = -5
    weights, bias = np.ones(48, "float32"), 0.0
    if start == "a huge bias":
        bias = 2e6
    else:
        weights[:8] = 0
    model = net(
        layers.Dense(4, kernel_initializer="ones"),
        Apply(log),
        layers.Dense(1, bias_initializer=keras.initializers.Constant(bias)),
        Apply(tf.tanh),
        optimizer=keras.optimizers.SGD(1e-3),
    )
    origin = watched_fit(model, x, y, sample_weight=weights).origin
    assert (origin.cause != "divergence", origin.samples) == (True, (43,))


def softmax(z):
    return np.exp(z - z.max(-1, keepdims=True)) / np.exp(z - z.max(-1, keepdims=True)).sum(
        -1, keepdims=True
    )


# A formula, how to draw its input, and what NumPy says of the element at the trail's source.
NUMBERS = {
    "softmax": (
        lambda x: x * log(tf.nn.softmax(x) * 2),
        lambda rng: rng.normal(size=(3, 7)) * 90,
        lambda x, at: [x[at[0]].max() - x[at], softmax(x)[at]],
    ),
    "exp": (
        lambda x: 1 / tf.exp(x),
        lambda rng: rng.uniform(-300, -110, 4),
        lambda x, at: [x[at], np.exp(x[at])],
    ),
    "product": (
        lambda x: log(x * x[::-1]),
        lambda rng: 10 ** rng.uniform(-30, -25, 4),
        lambda x, at: [x[at], x[::-1][at], x[at] * x[::-1][at]],
    ),
    "sigmoid": (
        lambda x: log(1 - tf.sigmoid(x)),
        lambda rng: rng.uniform(20, 30, 4),
        lambda x, at: [x[at], 1],
    ),
    "wrap-around": (
        lambda x: tf.sqrt(tf.cast(tf.cast(x, "int8") * 2, "float32")),
        lambda rng: rng.integers(70, 120, 4),
        lambda x, at: [2 * x[at], 2 * x[at] - 256],
    ),
    "a relu": (
        lambda x: log(tf.maximum(0.0, x)),
        lambda rng: rng.uniform(-9, -1, 4),
        lambda x, at: [0, x[at]],
    ),
    "a shift": (
        lambda x: tf.sqrt(3 * x + 1),
        lambda rng: [1, rng.uniform(-90, -9), 2, 3],
        lambda x, at: [3 * x[at] + 1, x[at]],
    ),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_the_numbers_in_the_why_line_are_what_numpy_gives(name):
    function, draw, oracle = NUMBERS[name]
    watched = tf.function(lambda x: function(x), autograph=False)
    for seed in range(3):
        x = np.asarray(draw(np.random.default_rng(seed)), "float32")
        step = tfinspect.watch(watched)
        step(x)
        origin = step.run.origin
        story = re.sub(r"\([^)]*line \d+\)|column \d+|(float|int)\d+", "", origin.why).rpartition(
            ". "
        )[0]
        said = [
            float(number)
            for number in re.findall(r"-?\d[\d.]*\d(?:e-?\d+)?|-?\d(?:e-?\d+)?", story)
        ]
        np.testing.assert_allclose(said, oracle(x.astype("float64"), origin.elements[0]), rtol=1e-3)
