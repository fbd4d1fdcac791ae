"""Plant one change in a random model, and ask `compare` for its layer and its cause.

`TFINSPECT_PLANTED=200` tries that many models, and then small nets of `keras.applications` too.
"""

import os

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfinspect

COUNT = int(os.environ.get("TFINSPECT_PLANTED", "0"))
CAUSES = ("weight", "setting", "code")
APPLICATIONS = {
    "MobileNet": {"alpha": 0.25},
    "MobileNetV2": {"alpha": 0.35},
    "MobileNetV3Small": {"minimalistic": True},
}


class Gate(layers.Layer):
    def call(self, h):
        return h * ops.sigmoid(h)


class OtherGate(layers.Layer):
    def call(self, h):
        return h * ops.tanh(h)


class Residual(layers.Layer):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, h):
        return h + self.inner(h)


# A class, its settings, and one other setting. Each takes and gives the shape (6, 4).
KINDS = [
    (layers.Dense, {"units": 4, "activation": "tanh"}, {"activation": "softsign"}),
    (layers.Conv1D, {"filters": 4, "kernel_size": 3, "padding": "same"}, {"padding": "causal"}),
    (layers.LayerNormalization, {}, {"epsilon": 0.1}),
    (layers.BatchNormalization, {}, {"epsilon": 0.1}),
    (layers.PReLU, {}, {}),
    (layers.SimpleRNN, {"units": 4, "return_sequences": True}, {"go_backwards": True}),
    (layers.AveragePooling1D, {"pool_size": 2, "strides": 1, "padding": "same"}, {"pool_size": 3}),
    (Gate, {}, {}),
]
FITS = {"weight": range(6), "setting": [0, 1, 2, 3, 5, 6], "code": [7]}


def build(plan, prefix, place=None, cause=None):
    """The model, and its layer at each place of the plan."""
    h = x = keras.Input((6, 4))
    made = []
    for at, (kind, form) in enumerate(plan):
        cls, settings, changed = KINDS[kind]
        cls = OtherGate if (at, cause) == (place, "code") else cls
        settings = settings | changed if (at, cause) == (place, "setting") else settings
        made.append(layer := cls(**settings, name=prefix and f"{prefix}{at}"))
        if form == "shared":
            h = layer(layer(h))
        elif form == "nested":
            h = keras.Sequential([keras.Input((6, 4)), layer])(h)
        elif form == "subclassed":
            h = Residual(layer)(h)
        else:
            h = layers.Add()([h, layer(h)]) if form == "skip" else layer(h)
    return keras.Model(x, [h, layers.Dense(2)(h)]), made


def move_a_weight(layer, rng):
    weight = layer.weights[rng.integers(len(layer.weights))]
    weight.assign(weight.numpy() + rng.uniform(0.1, 0.6, weight.shape))
    return weight.name


def check(model, other, x, layer, cause, named):
    (found,) = tfinspect.compare(model, other, x).findings
    assert (found.kind, found.layer, found.cause) == ("difference", layer.name, cause), found
    assert named in found.why, found
    assert all(experiment.cured for experiment in found.checks), found


@pytest.mark.parametrize("seed", range(COUNT or 6))
def test_a_random_model(seed):
    rng, cause = np.random.default_rng(seed), CAUSES[seed % 3]
    forms = ["plain", "plain", "shared", "nested", "subclassed", "skip"]
    plan = [[rng.integers(len(KINDS)), rng.choice(forms)] for _ in range(rng.integers(2, 6))]
    place = rng.integers(len(plan))
    plan[place][0] = rng.choice(FITS[cause])
    own, theirs = [(None, None), ("a", "a"), ("a", "b"), (None, "b")][rng.integers(4)]
    (other, _), (same, _) = build(plan, theirs), build(plan, own)
    model, made = build(plan, own, place, cause)
    for weight in other.weights:
        is_scale = weight.name in ("gamma", "moving_variance")
        weight.assign(rng.uniform(*((0.5, 1.5) if is_scale else (-0.6, 0.6)), weight.shape))
    same.set_weights(other.get_weights())
    model.set_weights(other.get_weights())
    x = rng.normal(size=(5, 6, 4)).astype("float32")
    assert tfinspect.compare(same, other, x).findings == []
    named = {"setting": "".join(KINDS[plan[place][0]][2]), "code": "Tanh"}.get(cause)
    check(model, other, x, made[place], cause, named or move_a_weight(made[place], rng))


@pytest.mark.parametrize("name", APPLICATIONS if COUNT else [])
def test_an_application(name):
    rng = np.random.default_rng(0)
    settings = {"input_shape": (32, 32, 3), "include_top": False, "weights": None}
    model, other = (
        getattr(keras.applications, name)(**settings, **APPLICATIONS[name]) for _ in range(2)
    )
    x = rng.uniform(0, 255, (8, 32, 32, 3)).astype("float32")
    for layer in other.layers:  # Until its statistics fit, the signal dies out on the way.
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    other(x, training=True)
    model.set_weights(other.get_weights())
    assert tfinspect.compare(model, other, x).findings == []

    def any_of(cls):
        found = [layer for layer in model.layers if isinstance(layer, cls)]
        return found[rng.integers(len(found))]

    check(model, other, x, layer := any_of(layers.Conv2D), "weight", move_a_weight(layer, rng))
    model.set_weights(other.get_weights())
    layer = any_of(layers.BatchNormalization)
    before, layer.epsilon = layer.epsilon, 0.5
    check(model, other, x, layer, "setting", "epsilon")
    layer.epsilon, layer = before, any_of(layers.ReLU)
    layer.call = lambda h: ops.softplus(h)
    check(model, other, x, layer, "code", "Softplus")
