"""Each health rule fires on its fault, and none on a model that is set up well."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn import datasets

import tfinspect

HALF = "mixed_float16"
RAW_TUMOURS, BENIGN = datasets.load_breast_cancer(return_X_y=True)
TUMOURS = (RAW_TUMOURS - RAW_TUMOURS.mean(axis=0)) / RAW_TUMOURS.std(axis=0)
PATIENTS, PROGRESS = datasets.load_diabetes(return_X_y=True)
IMAGES, DIGITS = datasets.load_digits().images / 16, datasets.load_digits().target
SOFTMAX_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(stack, x, y, loss, optimizer="adam", epochs=2, **options):
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    model.compile(optimizer, loss)
    last_step = epochs * -(-len(x) // 32) - 1
    with tfinspect.capture(steps=[last_step], **options) as run:
        model.fit(x, y, epochs=epochs, verbose=0)
    assert run.origin is None
    assert run.steps[-1].number == last_step
    return run


def classify(stack, x=TUMOURS, **options):
    head = layers.Dense(1, "sigmoid", dtype="float32", name="head")
    return fit([*stack, head], x, BENIGN, "binary_crossentropy", **options)


def warnings(run):
    return [finding for finding in run.findings if finding.severity == "warning"]


def only_warning(run, kind, layer):
    (warning,) = warnings(run)
    assert (warning.kind, warning.layer) == (kind, layer)
    assert warning.fix
    assert warning.dump in warning.recorded.dumps
    return warning


def test_dead_relu_names_the_first_dead_layer_also_in_a_loaded_run(tmp_path):
    dead = layers.Dense(8, "relu", bias_initializer=keras.initializers.Constant(-50), name="dead")
    run = classify([layers.Dense(8, "relu"), dead, layers.Dense(8, "relu")], memory=0)
    assert "outputs are 0" in only_warning(run, "dead_relu", "dead").message
    run.save(tmp_path / "run")
    assert tfinspect.load(tmp_path / "run").findings == run.findings


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_saturated_activation(activation):
    run = classify([layers.Dense(16, activation, name="hidden")], RAW_TUMOURS)
    assert "scale the inputs" in only_warning(run, "saturated_activation", "hidden").fix


def test_vanishing_gradient():
    stack = [layers.Dense(16, "sigmoid", name=f"deep_{depth}") for depth in range(12)]
    run = classify(stack, optimizer="sgd")
    assert "head" in only_warning(run, "vanishing_gradient", "deep_0").message


def test_exploding_gradient_from_large_weights():
    large = {"kernel_initializer": keras.initializers.RandomNormal(stddev=3)}
    (warning,) = warnings(classify([layers.Dense(32, "relu", **large) for _ in range(6)]))
    assert warning.kind == "exploding_gradient"
    assert "smaller weights" in warning.fix


def test_exploding_gradient_from_a_loss_that_climbs_but_is_still_finite():
    optimizer = keras.optimizers.SGD(0.12)
    run = fit([layers.Dense(1, name="line")], TUMOURS, BENIGN, "mse", optimizer, epochs=1)
    assert "The loss grew" in only_warning(run, "exploding_gradient", "line").message


@pytest.mark.parametrize(("epochs", "outcome"), [(1, "still skips"), (2, "round to 0")])
def test_loss_scale_collapse(epochs, outcome):
    root = layers.Lambda(lambda x: tf.sqrt(x * 0), dtype=HALF, name="root")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    run = classify([layers.Dense(4, dtype=HALF), root], optimizer=optimizer, epochs=epochs)
    assert outcome in only_warning(run, "loss_scale_collapse", "root").message


def test_float16_overflow_in_the_variance_of_normalization():
    standardise = layers.Normalization(dtype=HALF, name="standardise")
    standardise.adapt(RAW_TUMOURS)
    run = classify([standardise], RAW_TUMOURS)
    assert "65504" in only_warning(run, "float16_overflow", "standardise").message
    run.ignored = "standardise"
    assert warnings(run) == []


def test_float16_overflow_in_an_op():
    shrink = layers.Lambda(lambda x: x / (1 + tf.square(x)), dtype=HALF, name="shrink")
    run = classify([shrink], RAW_TUMOURS)
    assert only_warning(run, "float16_overflow", "shrink").op_type == "Square"


class Transformer(layers.Layer):
    def __init__(self):
        super().__init__()
        self.position = layers.Embedding(8, 16)
        self.attention = layers.MultiHeadAttention(2, 8, dropout=0.1)
        self.expand, self.project = layers.Dense(32, "gelu"), layers.Dense(16)
        self.first_norm, self.second_norm = layers.LayerNormalization(), layers.LayerNormalization()

    def call(self, x):
        x += self.position(tf.range(8))
        x = self.first_norm(x + self.attention(x, x))
        return self.second_norm(x + self.project(self.expand(x)))


DIGIT_MODELS = {
    "mlp": lambda: [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(32, "tanh")],
    "convnet": lambda: [
        layers.Reshape((8, 8, 1)),
        layers.Conv2D(8, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Conv2D(16, 3, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.2),
    ],
    "lstm": lambda: [layers.LSTM(24)],
    "transformer": lambda: [
        layers.Dense(16),
        Transformer(),
        layers.GlobalAveragePooling1D(),
    ],
}


@pytest.mark.parametrize("stack", DIGIT_MODELS.values(), ids=DIGIT_MODELS)
def test_no_warning_on_a_sound_model(stack):
    optimizer = keras.optimizers.Adam(0.01)
    run = fit([*stack(), layers.Dense(10)], IMAGES, DIGITS, SOFTMAX_LOSS, optimizer, epochs=4)
    assert np.mean(run.calls[0].losses[-10:]) < 1
    assert warnings(run) == []


def test_no_warning_on_a_confident_classifier():
    stack = [layers.Dense(16, "tanh"), layers.Dense(16, "swish")]
    run = classify(stack, optimizer=keras.optimizers.Adam(0.03), epochs=30)
    assert warnings(run) == []


def test_no_warning_on_large_targets():
    stack = [layers.Dense(32, "relu"), layers.Dense(1)]
    assert warnings(fit(stack, PATIENTS * 20, PROGRESS * 1e4, "mse")) == []


def test_no_warning_on_a_head_that_starts_at_zero():
    stack = [layers.Dense(8, "relu"), layers.Dense(1, kernel_initializer="zeros")]
    assert warnings(fit(stack, TUMOURS[:32], BENIGN[:32], "mse", epochs=1)) == []


def test_no_warning_on_attention_whose_scores_start_flat():
    class SelfAttention(layers.MultiHeadAttention):
        def build(self, shape):
            super().build(shape, shape)

        def call(self, x):
            return super().call(x, x)

        def compute_output_spec(self, x):
            return keras.KerasTensor(x.shape)

    stack = [SelfAttention(2, 4), layers.Flatten(), layers.Dense(10)]
    assert warnings(fit(stack, IMAGES[:32] / 200, DIGITS[:32], SOFTMAX_LOSS, "sgd", 1)) == []


def test_no_warning_on_mixed_precision_with_a_mask_and_a_scale_that_settles():
    def attend(x):
        return tf.nn.softmax(x + tf.cast(tf.one_hot(0, 8) * -1e9, x.dtype))

    stack = [
        layers.Dense(8, dtype=HALF),
        layers.Lambda(attend, dtype=HALF),
        layers.Dense(1, dtype=HALF),
    ]
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
    run = fit(stack, PATIENTS * 20, PROGRESS, "mse", optimizer)
    assert any(
        run.steps[0].dumps[birth.dump].phase == "backward" for birth in run.steps[0].trace.births
    )
    assert warnings(run) == []
