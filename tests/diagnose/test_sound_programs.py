"""Thirty sound programs of varied kinds, none of which may get a warning.

Four run by default. Set `TFINSPECT_ALL_SOUND=1` to run them all.
"""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers
from keras.optimizers import schedules
from sklearn import datasets

import tfinspect

SPARSE, BINARY = "sparse_categorical_crossentropy", "binary_crossentropy"
PROGRAMS = {}
ALWAYS = ("conditional_gan", "noisy_labels", "overfitting_with_batch_norm", "poisson_counts")


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def standard(x):
    return ((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6)).astype("float32")


def shuffled(load):
    x, y = load(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return x[order].astype("float32"), y[order]


def digits():
    x, y = shuffled(datasets.load_digits)
    return x / 16, y


def table(load):
    x, y = shuffled(load)
    return standard(x), y


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def net(shape, *stack, loss=None, optimizer=None):
    model = keras.Sequential([keras.Input(shape), *stack])
    if loss:
        model.compile(optimizer or optimizers.Adam(0.01), loss)
    return model


def mlp(x, units, activation, loss, optimizer=None):
    stack = layers.Dense(16, "relu"), layers.Dense(units, activation)
    return net(x.shape[1:], *stack, loss=loss, optimizer=optimizer)


def fit(model, *data, **options):
    model.fit(*data, verbose=0, **options)


class Gan(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.classes = classes
        self.maker = net((4 + classes,), layers.Dense(16, "relu"), layers.Dense(4))
        self.judge = net((4 + classes,), layers.Dense(16, "leaky_relu"), layers.Dense(1))
        self.seed = keras.random.SeedGenerator(1)
        self.both = optimizers.Adam(0.002), optimizers.Adam(0.002)
        self.built = True
        self.compile()

    def train_step(self, data):
        real, labels = data
        condition = ops.one_hot(labels, self.classes) if self.classes else real[:, :0]
        code = keras.random.normal(ops.shape(real), seed=self.seed)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.maker(ops.hstack([code, condition]))
            of_real, of_fake = (self.judge(ops.hstack([x, condition])) for x in (real, fake))
            d_loss = ops.mean(ops.softplus(-of_real) + ops.softplus(of_fake))
            g_loss = ops.mean(ops.softplus(-of_fake))
        parts = (self.judge, d_loss), (self.maker, g_loss)
        for optimizer, (part, loss) in zip(self.both, parts, strict=True):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


@program
def gan():
    fit(Gan(0), *table(datasets.load_iris), batch_size=15, epochs=25)


@program
def conditional_gan():
    fit(Gan(3), *table(datasets.load_iris), batch_size=15, epochs=25)


@program
def autoencoder():
    x, _ = digits()
    fit(mlp(x, 64, "sigmoid", BINARY), x, x, epochs=6)


@program
def variational_autoencoder():
    class Sample(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seed = keras.random.SeedGenerator(1)

        def call(self, x):
            mean, log_variance = ops.split(x, 2, axis=-1)
            divergence = ops.square(mean) + ops.exp(log_variance) - 1 - log_variance
            self.add_loss(0.01 * ops.mean(divergence))
            draw = keras.random.normal(ops.shape(mean), seed=self.seed)
            return mean + ops.exp(log_variance / 2) * draw

    x, _ = digits()
    stack = layers.Dense(16), Sample(), layers.Dense(64, "sigmoid")
    fit(net((64,), *stack, loss=BINARY), x, x, epochs=6)


@program
def converged_classifier():
    x, y = table(datasets.load_breast_cancer)
    model = mlp(x, 1, "sigmoid", BINARY, optimizers.Adam(0.03))
    fit(model, x, y, epochs=25)
    fit(model, x, y, epochs=10)


@program
def noisy_labels():
    x, y = digits()
    random = np.random.default_rng(1)
    y = np.where(random.random(len(y)) < 0.6, random.integers(0, 10, len(y)), y)
    fit(mlp(x, 10, "softmax", SPARSE), x, y, epochs=5)


@program
def warm_up():
    x, y = digits()
    rate = schedules.CosineDecay(0.0, 120, warmup_target=0.01, warmup_steps=80)
    fit(mlp(x, 10, "softmax", SPARSE, optimizers.AdamW(rate)), x, y, epochs=4)


@program
def frozen_base():
    x, y = digits()
    base = net((64,), layers.Dense(64, "relu"), layers.BatchNormalization())
    base.trainable = False
    fit(net((64,), base, layers.Dense(10, "softmax"), loss=SPARSE), x, y, epochs=3)


@program
def imbalanced_classes():
    x, y = datasets.make_classification(3000, 10, weights=[0.98], random_state=0)
    model = mlp(x, 1, "sigmoid", BINARY)
    fit(model, standard(x), y, epochs=4, class_weight={0: 1, 1: 20}, validation_split=0.2)


@program
def overfitting_with_batch_norm():
    x, y = digits()
    stack = layers.Dense(64), layers.BatchNormalization(momentum=0.8), layers.ReLU()
    model = net((64,), *stack, layers.Dense(10, "softmax"), loss=SPARSE)
    fit(model, x[:128], y[:128], epochs=8, batch_size=8, validation_data=(x[-64:], y[-64:]))


@program
def overfitting_regression():
    x, y = table(datasets.load_diabetes)
    model = net((10,), layers.Dense(128, "relu"), layers.Dense(1), loss="mse")
    fit(model, x[:80], standard(y)[:80], batch_size=4, epochs=15, validation_split=0.25)


@program
def poisson_counts():
    x = noise(1600, 4)
    y = np.random.default_rng(1).poisson(np.exp(0.3 * x[:, :1])).astype("float32")
    fit(net((4,), layers.Dense(1, "exponential"), loss="poisson"), x, y, epochs=5)


@program
def convnet_with_dropout():
    x, y = digits()
    stack = layers.Conv2D(8, 3, activation="relu"), layers.Flatten(), layers.Dropout(0.3)
    model = net((8, 8, 1), *stack, layers.Dense(10, "softmax"), loss=SPARSE)
    fit(model, x.reshape(-1, 8, 8, 1), y, epochs=3, validation_split=0.1)


@program
def gru_forecast():
    series = np.sin(np.arange(1000) / 7) + 0.1 * noise(1000)
    windows = np.lib.stride_tricks.sliding_window_view(series, 5).astype("float32")[..., None]
    model = net((4, 1), layers.GRU(8), layers.Dense(1), loss="mse")
    fit(model, windows[:, :4], windows[:, 4], epochs=5, shuffle=False, validation_split=0.2)


@program
def padded_text():
    tokens = np.random.default_rng(0).integers(1, 50, (800, 8)) * (np.arange(8) < 6)
    stack = layers.Embedding(50, 8, mask_zero=True), layers.GlobalAveragePooling1D()
    model = net((8,), *stack, layers.Dense(1, "sigmoid"), loss=BINARY)
    fit(model, tokens, (tokens > 44).any(axis=1), epochs=6)


@program
def masked_marker():
    x = noise(640, 5, 2)
    x[::2, 3:] = -999
    stack = layers.Masking(-999.0), layers.GlobalAveragePooling1D(), layers.Dense(1)
    fit(net((5, 2), *stack, loss="mse"), x, x[:, :3, 0].mean(axis=1), epochs=6)


@program
def batches_of_one():
    x, y = table(datasets.load_breast_cancer)
    fit(mlp(x, 1, "sigmoid", BINARY, optimizers.SGD(0.02)), x, y, batch_size=1)


@program
def unscaled_data_at_a_tiny_rate():
    x, y = shuffled(datasets.load_wine)
    model = net((13,), layers.Dense(1), loss="mse", optimizer=optimizers.SGD(1e-7))
    fit(model, x, x[:, -1] / 2 + y, batch_size=8, epochs=8)


@program
def prices_in_dollars():
    x, y = table(datasets.load_diabetes)
    fit(mlp(x, 1, None, "mse", optimizers.Adam(0.3)), x, y * 100, epochs=20)


@program
def mixed_precision():
    x, y = digits()
    stack = layers.Dense(16, "relu", dtype="mixed_bfloat16"), layers.Dense(10, "softmax")
    fit(net((64,), *stack, loss=SPARSE), x, y, epochs=2)


@program
def distillation():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = (net((64,), layers.Dense(10)) for _ in range(2))
            self.built = True

        def train_step(self, x):
            wanted = ops.softmax(self.teacher(x))
            with tf.GradientTape() as tape:
                loss = ops.mean(keras.losses.kl_divergence(wanted, ops.softmax(self.student(x))))
            weights = self.student.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    model = Distiller()
    model.compile(optimizers.Adam(0.01))
    fit(model, digits()[0], epochs=3)


@program
def own_loop():
    x, y = digits()
    model, optimizer = mlp(x, 10, None, None), optimizers.Adam(0.02)

    @tf.function
    def step(images, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for images, labels in tf.data.Dataset.from_tensor_slices((x, y)).batch(32).repeat(6):
        step(images, labels)


@program
def two_heads():
    x, y = digits()
    pixels = keras.Input((64,))
    shared = layers.Dense(16, "relu")(pixels)
    model = keras.Model(pixels, [layers.Dense(10, "softmax")(shared), layers.Dense(1)(shared)])
    model.compile(optimizers.Adam(0.01), [SPARSE, "mae"])
    fit(model, x, [y, noise(len(y), 1)], epochs=5)


@program
def rate_lowered_on_plateaus():
    x, y = table(datasets.load_diabetes)
    lower = keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.3, min_lr=1e-6)
    model = mlp(x, 1, None, "mse")
    fit(model, x, standard(y), batch_size=8, epochs=10, validation_split=0.2, callbacks=[lower])


@program
def cosine_restarts():
    x, y = table(datasets.load_wine)
    optimizer = optimizers.SGD(schedules.CosineDecayRestarts(0.2, 40), momentum=0.9)
    fit(mlp(x, 3, "softmax", SPARSE, optimizer), x, y, batch_size=16, epochs=20)


@program
def skewed_targets():
    x = noise(2000, 4)
    y = np.exp(0.6 * x[:, :1] + 0.6 * noise(2000, 1, seed=1))
    fit(mlp(x, 1, None, "mse"), x, y, epochs=4)


@program
def smoothed_labels_in_groups_of_steps():
    x, y = digits()
    model = mlp(x, 10, "softmax", None)
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.2)
    model.compile(optimizers.Adam(0.02), loss, steps_per_execution=8)
    fit(model, x, np.eye(10)[y], epochs=6)


@program
def pairwise_ranking():
    def ranking(wanted, scores):
        order = ops.sign(wanted - ops.transpose(wanted))
        return ops.mean(ops.softplus(-order * (scores - ops.transpose(scores))), axis=-1)

    x, y = table(datasets.load_diabetes)
    fit(mlp(x, 1, None, ranking), x, standard(y)[:, None], epochs=15)


@program
def sparse_weights_on_raw_columns():
    x, y = shuffled(datasets.load_breast_cancer)
    scale = layers.Normalization()
    scale.adapt(x)
    head = layers.Dense(1, "sigmoid", kernel_regularizer=keras.regularizers.L1(0.05))
    fit(net((30,), scale, head, loss=BINARY), x, y, epochs=15)


@program
def gradient_accumulation_on_batches():
    x, y = digits()
    model = mlp(x, 10, "softmax", SPARSE, optimizers.Adam(0.02, gradient_accumulation_steps=4))
    for start in range(0, 1680, 14):
        model.train_on_batch(x[start : start + 14], y[start : start + 14])


@pytest.mark.parametrize("name", PROGRAMS if os.getenv("TFINSPECT_ALL_SOUND") else ALWAYS)
def test_a_sound_program_gets_no_warning(name):
    with tfinspect.capture() as run:
        PROGRAMS[name]()
    assert max(call.step_count for call in run.calls) >= 100
    assert [str(each) for each in run.findings if each.severity != "notice"] == []
