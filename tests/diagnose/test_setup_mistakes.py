"""Mistakes that give no NaN get their warning, and sound programs that look like them get none."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import tfinspect

ROWS = 16
X = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")
SIGNED = X[:, :1]
YES = (SIGNED > 0).astype("float32")
CLASSES = np.arange(ROWS) % 3
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
TAGS = (X[:, :3] > 0.3).astype("float32")
KNOWN = (np.arange(ROWS) % 4 > 0).astype("float32")
IDS = np.arange(ROWS * 4).reshape(ROWS, 4) * 4
WORDS = np.where(np.arange(4) < 1 + CLASSES[:, None], 1 + IDS % 3, 0)
HALF, BRAIN = "mixed_float16", "mixed_bfloat16"


def head(units=1, activation=None, **options):
    return layers.Dense(units, activation, name="head", **options)


def fit(stack, loss, y, x=X, weights=None, **options):
    """`stack` is one layer, a list of them, or a dict of heads."""
    keras.utils.set_random_seed(0)
    out = features = keras.Input(x.shape[1:], dtype=options.pop("dtype", "float32"))
    if isinstance(stack, dict):
        out = {name: layer(features) for name, layer in stack.items()}
    else:
        for layer in stack if isinstance(stack, list) else [stack]:
            out = layer(out)
    model = keras.Model(features, out)
    model.compile(options.pop("optimizer", "sgd"), loss, **options)
    with tfinspect.capture(memory=0) as run:
        model.fit(x, y, ROWS, sample_weight=weights, shuffle=False, verbose=0)
    return run


def tagger(units, activation):
    return [layers.Embedding(4, 2, mask_zero=True), head(units, activation)]


def embed(rows, policy):
    reshape = layers.Reshape((2, 2), dtype=policy)
    return [reshape, layers.Embedding(rows, 2, name="table"), layers.Flatten(), head()]


def lookup_in_variable(rows):
    class Table(layers.Layer):
        def build(self):
            self.rows = self.add_weight((rows, 1))

        def call(self, ids):
            return tf.gather(self.rows.value, tf.cast(ids[:, 0], "int32"))

    return Table(dtype=BRAIN, name="table")


def one_hot_loss(pick):
    def loss(y, logits):
        return -tf.reduce_sum(
            tf.one_hot(tf.cast(pick(y), "int32"), 3) * ops.log_softmax(logits), -1
        )

    return loss


def without_void(y, logits):
    return one_hot_loss(lambda y: y)(y, logits) * tf.cast(y != 255, "float32")


def without_unknown(y, p):
    return tf.where(y[:, 0] < 0, 0.0, losses.binary_crossentropy(y, p))


def two_heads(activation):
    return {"kind": layers.Dense(3, "softmax"), "price": head(1, activation)}


def custom_step(activation):
    model = keras.Sequential([keras.Input((4,)), head(1, activation)])
    optimizer = keras.optimizers.SGD()

    @tfinspect.watch
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step(tf.constant(X), tf.constant(SIGNED * 5))
    return step.run


def half(function):
    return fit([layers.Lambda(function, dtype=HALF, name="half"), head()], "mse", YES, X * 40)


BCE, CCE, SPARSE = (
    "binary_crossentropy",
    "categorical_crossentropy",
    losses.SparseCategoricalCrossentropy,
)
BOTH = {"kind": CCE, "price": "mae"}, {"kind": ONE_HOT, "price": 20 + SIGNED}
SMOOTH = {"label_smoothing": 0.1}
MISTAKES = {
    "output_mismatch": {
        "tanh, huber, xla": lambda: fit(head(1, "tanh"), "huber", SIGNED * 9, jit_compile=True),
        "relu, eager": lambda: fit(head(1, "relu"), "log_cosh", SIGNED[:, 0], run_eagerly=True),
        "half": lambda: fit(head(1, "sigmoid", dtype=HALF), "msle", 9 + SIGNED),
        "second head": lambda: fit(two_heads("sigmoid"), *BOTH),
        "weighted": lambda: fit(head(1, "sigmoid"), "mape", 9 + SIGNED, weights=KNOWN),
        "one unit": lambda: fit(head(1, "softmax"), BCE, YES),
        "one logit": lambda: fit(head(), losses.CategoricalCrossentropy(True), YES),
        "custom step": lambda: custom_step("sigmoid"),
    },
    "label_mismatch": {
        "signs": lambda: fit(head(), losses.BinaryCrossentropy(True, name="mine"), YES * 2 - 1),
        "smoothed": lambda: fit(head(1, "sigmoid"), losses.BinaryCrossentropy(**SMOOTH), YES + 1),
        "half": lambda: fit(head(1, "sigmoid", dtype=HALF), BCE, CLASSES),
        "focal": lambda: fit(head(1, "sigmoid"), "binary_focal_crossentropy", YES * 255),
        "eager": lambda: fit(head(1, "sigmoid"), BCE, YES + 1, run_eagerly=True),
        "weighted": lambda: fit(head(1, "sigmoid"), BCE, CLASSES + 1, weights=KNOWN),
        "hinge": lambda: fit(head(), "hinge", YES + 1),
        "percentages": lambda: fit(head(3, "softmax"), "kl_divergence", ONE_HOT * 100),
        "tags, xla": lambda: fit(head(3, "softmax"), CCE, TAGS, jit_compile=True),
        "tags, half": lambda: fit(head(3, "softmax", dtype=HALF), CCE, TAGS),
        "tags, binary": lambda: fit(head(3, "softmax"), BCE, TAGS),
        "tags, focal": lambda: fit(head(3, "softmax"), "categorical_focal_crossentropy", TAGS),
        "fractions": lambda: fit(head(3), SPARSE(True), CLASSES / 2),
        "fractions, ignore": lambda: fit(head(3), SPARSE(True, ignore_class=2), CLASSES / 4),
    },
    "no_gradient": {
        "sign, xla": lambda: fit([head(), layers.Lambda(tf.sign)], "mse", YES, jit_compile=True),
        "clipped": lambda: fit(
            head(1, "relu", bias_initializer=keras.initializers.Constant(-9)), BCE, YES
        ),
        "custom step": lambda: custom_step(tf.sign),
    },
    "rounded_ids": {
        "float16": lambda: fit(embed(2050, HALF), "mse", YES, IDS),
        "bfloat16, xla": lambda: fit(embed(258, BRAIN), "mse", YES, IDS, jit_compile=True),
        "variable": lambda: fit(lookup_in_variable(300), "mse", YES, IDS),
    },
    "index_out_of_range": {
        "layer": lambda: fit([layers.CategoryEncoding(3, "one_hot"), head()], "mse", WORDS, WORDS),
        "negative": lambda: fit(head(3), one_hot_loss(lambda y: y - 2), CLASSES, jit_compile=True),
    },
    "float16_overflow": {
        "scaled back": lambda: half(lambda x: tf.tanh(x**3 / 60000)),
    },
}
SOUND = {
    "scaled sigmoid": lambda: fit([head(1, "sigmoid"), layers.Rescaling(50)], "mse", 20 + SIGNED),
    "noisy pixels": lambda: fit(head(1, "sigmoid"), "mse", YES + SIGNED / 50),
    "relu for amounts": lambda: fit(head(1, "relu"), "mse", abs(SIGNED) * 90),
    "two heads": lambda: fit(two_heads(None), *BOTH),
    "custom step": lambda: custom_step(None),
    "missing targets": lambda: fit(head(1, "sigmoid"), "mse", KNOWN * 100 - 99, weights=KNOWN),
    "missing labels": lambda: fit(head(1, "sigmoid"), BCE, KNOWN * 2 - 1, weights=KNOWN),
    "labels dropped in the loss": lambda: fit(head(1, "sigmoid"), without_unknown, CLASSES - 1),
    "labels mapped in the loss": lambda: fit(
        head(1, "sigmoid"), lambda y, p: losses.binary_crossentropy(y * 0.5 + 0.5, p), YES * 2 - 1
    ),
    "masked labels": lambda: fit(
        tagger(1, "sigmoid"), BCE, np.where(WORDS, WORDS % 2, -1)[..., None], WORDS
    ),
    "padded rows": lambda: fit(tagger(3, "softmax"), CCE, np.eye(4)[WORDS][..., 1:], WORDS),
    "padded and smoothed": lambda: fit(
        head(3, "softmax"), losses.CategoricalCrossentropy(**SMOOTH), ONE_HOT * KNOWN[:, None]
    ),
    "soft labels, half": lambda: fit(head(3, "softmax", dtype=HALF), CCE, ONE_HOT * 0.7 + 0.1),
    "tags under sigmoids": lambda: fit(head(3, "sigmoid"), BCE, TAGS),
    "noisy labels": lambda: fit(head(1, "sigmoid"), BCE, YES + abs(SIGNED) / 20),
    "hinge": lambda: fit(head(), "hinge", YES),
    "counts": lambda: fit(head(1, "exponential"), "poisson", CLASSES * 7),
    "ignored class": lambda: fit(head(3), SPARSE(True, ignore_class=-1), CLASSES - 1.0),
    "attention to one key": lambda: fit(
        [layers.Reshape((1, 4)), lambda x: layers.MultiHeadAttention(1, 2)(x, x), head()],
        "mse",
        YES[:, None],
    ),
    "frozen base": lambda: fit([layers.Dense(4, trainable=False), head()], "mse", YES),
    "no weight in the batch": lambda: fit(head(), "mse", YES, weights=KNOWN * 0),
    "already right": lambda: fit(
        head(1, "sigmoid", bias_initializer=keras.initializers.Constant(200)), BCE, YES**0
    ),
    "table that fits": lambda: fit(embed(257, BRAIN), "mse", YES, IDS),
    "integer ids": lambda: fit(embed(3000, HALF), "mse", YES, IDS, dtype="int32"),
    "padding of -1": lambda: fit(head(3), one_hot_loss(lambda y: y), CLASSES - 1),
    "void class": lambda: fit(head(3), without_void, np.where(KNOWN, CLASSES, 255)),
    "gelu": lambda: half(lambda x: ops.gelu(x, approximate=True) / 40),
    "gelu of thousands": lambda: half(lambda x: ops.gelu(x * 60, approximate=True) / 4000),
    "bell": lambda: half(lambda x: tf.exp(-tf.square(x * 9))),
    "classes on the first axis": lambda: fit(
        [head(12), layers.Reshape((3, 4)), layers.Softmax(1)],
        "mse",
        ONE_HOT[..., None].repeat(4, -1),
    ),
    "spelled sigmoid": lambda: half(lambda x: tf.stop_gradient(1 / (1 + tf.exp(-x)))),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(softmax over axis|expected y_pred)")


def warnings(run):
    return [finding for finding in run.findings if finding.severity != "notice"]


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in MISTAKES for name in MISTAKES[k]])
def test_a_mistake_gets_its_warning_also_in_a_loaded_run(kind, name, tmp_path):
    run = MISTAKES[kind][name]()
    warning, *more = warnings(run)
    # Labels of 255 also take the loss below 0.
    assert [each.kind for each in more] == (["not_learning"] if name == "focal" else [])
    assert (warning.kind, warning.severity) == (kind, "warning")
    if layer := {"output_mismatch": "head", "rounded_ids": "table"}.get(kind):
        assert warning.layer == layer
    run.save(tmp_path / "run")
    assert warnings(tfinspect.load(tmp_path / "run")) == [warning, *more]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_gets_none(name):
    assert warnings(SOUND[name]()) == []


def test_one_hot_names_the_rows_of_one_column():
    labels = np.stack([np.full(ROWS, 7), CLASSES + 1], axis=1)
    (warning,) = warnings(fit(head(3), one_hot_loss(lambda y: y[:, 1]), labels))
    assert warning.rows == tuple(np.flatnonzero(CLASSES == 2))
    assert "at least 4" in warning.fix


def test_no_gradient_names_the_flat_op():
    stack = [head(), layers.Lambda(tf.sign, name="decide")]
    (warning,) = warnings(fit(stack, "mse", YES))
    assert (warning.op_type, warning.layer) == ("Sign", "decide")


def test_one_unit_is_called_a_softmax_only_if_it_is_one():
    for activation, title in (("softmax", "Softmax over"), ("sigmoid", "One unit for")):
        (found,) = fit(head(1, activation), "categorical_crossentropy", YES).findings[:1]
        assert (found.kind, found.layer) == ("output_mismatch", "head")
        assert found.title.startswith(title)
