"""The models that the benchmarks time, each with one batch of data."""

import keras
import numpy as np
from keras import layers

RNG = np.random.default_rng(0)


def dense(*widths):
    hidden = [layers.Dense(width, "relu") for width in widths[1:]]
    return keras.Sequential([keras.Input(widths[:1]), *hidden, layers.Dense(10)])


def convnet():
    blocks = [
        layer
        for filters in (16, 32)
        for layer in (layers.Conv2D(filters, 3, 2), layers.BatchNormalization(), layers.ReLU())
    ]
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks, layers.Flatten(), layers.Dense(10)])


def transformer():
    tokens = keras.Input((32,), dtype="int32")
    h = layers.Embedding(20_000, 64)(tokens)
    for _ in range(2):
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, 16)(h, h))
        h = layers.LayerNormalization()(h + layers.Dense(64)(layers.Dense(128, "relu")(h)))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(h)))


# Name: how to build it, the batch size, and the steps in one timed round.
MODELS = {
    "tiny": (lambda: dense(20, 32), 32, 120),
    "MLP": (lambda: dense(784, 512, 256), 128, 30),
    "convnet": (convnet, 32, 30),
    "transformer": (transformer, 16, 12),
}


def compiled(name, **options):
    model = MODELS[name][0]()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def data_for(name, rounds=1):
    build, batch, steps = MODELS[name]
    like = build().inputs[0]
    shape = (batch * steps * rounds, *like.shape[1:])
    x = RNG.integers(20_000, size=shape) if "int" in like.dtype else RNG.random(shape)
    # A fit on labels that it cannot learn is not healthy, and gets experiments on why.
    y, flat = RNG.integers(10, size=len(x)), x.reshape(len(x), -1)
    if "int" in like.dtype:
        flat[:, 0] = y
    else:
        flat += np.arange(flat.shape[1]) % 10 == y[:, None]
    return x.astype(like.dtype), y.astype("int32")
