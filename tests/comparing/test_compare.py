"""`tfinspect.compare`, on each form of the other side and each kind of difference."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

import tfinspect
from tfinspect.comparing import reference
from tfinspect.inspector import verdict
from tfinspect.record.printing import number

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 4)).astype("float32"), RNG.integers(3, size=16)
IMAGES = RNG.normal(size=(4, 6, 6, 2)).astype("float32")


def chain(*middle, library=keras, shape=(4,), **head):
    first = library.layers.Dense(4, name="first")
    last = library.layers.Dense(3, name="head", **head)
    return library.Sequential([library.Input(shape), first, *middle, last], name="net")


def alike(model, other):
    """Give both the same random weights."""
    weights = [RNG.uniform(0.2, 1, w.shape) * RNG.choice([-1, 1], w.shape) for w in other.weights]
    weights = [w if w.ndim > 1 else abs(w) for w in weights]
    model.set_weights(weights)
    other.set_weights(weights)
    return model, other


def blamed(*arguments):
    (found,) = tfinspect.compare(*arguments).findings
    assert (found.kind, found.severity) == ("difference", "error")
    return found


def agree(*arguments):
    return tfinspect.compare(*arguments).findings == []


def test_a_layer_whose_difference_changes_nothing_is_passed_over(tmp_path):
    model, other = alike(
        *(chain(layers.LayerNormalization(), layers.LeakyReLU(s, name="leak")) for s in (0.3, 0.0))
    )
    model.layers[0].bias.assign_add(np.full(4, 5.0))
    run = tfinspect.compare(model, other, X)
    (found,) = run.findings
    assert (found.layer, found.cause) == ("leak", "setting")
    assert "negative_slope=0.0" in found.fix
    assert [check.cured for check in found.checks] == [True, True]
    table = run.layers().set_index("layer")
    assert table.own_difference["first"] > 0.1 < table.own_difference["leak"]
    assert table.own_difference["head"] < 1e-5 < table.difference["head"]

    run.save(tmp_path / "run.tfinspect")
    loaded = tfinspect.load(tmp_path / "run.tfinspect")
    assert str(loaded) == str(run)
    assert loaded.layers().equals(run.layers())
    assert verdict.verdict(loaded)["lead"]["layer"] == "leak"
    kept = loaded.calls[0].comparison.layers[-1].outputs.arrays
    np.testing.assert_allclose(kept, [model(X), other(X)], atol=1e-5)


def test_units_in_another_order_are_no_difference_and_hide_none():
    model, other = alike(*(chain(layers.Dense(4, "tanh", name="mix")) for _ in range(2)))
    first, mix, head = model.layers
    first.set_weights([weight[..., ::-1] for weight in first.get_weights()])
    mix.kernel.assign(mix.kernel.numpy()[::-1])
    assert agree(model, other, X)
    head.bias.assign_add(np.ones(3))
    assert blamed(model, other, X).layer == "head"


def test_what_became_of_a_weight_is_said():
    model, other = (chain(layers.BatchNormalization(name="norm")) for _ in range(2))
    initial = model.layers[0].kernel.numpy()
    first, norm, _ = alike(model, other)[0].layers
    changes = [
        ("transposed", first, {first.kernel.path: first.kernel.numpy().T}),
        ("as it was initialised", first, {first.kernel.path: initial}),
        ("swapped", norm, {norm.gamma.path: norm.beta.numpy(), norm.beta.path: norm.gamma.numpy()}),
        ("not finite here", first, {first.bias.path: np.full(4, np.nan)}),
    ]
    for words, layer, values in changes:
        pairs = zip(model.weights, other.get_weights(), strict=True)
        model.set_weights([values.get(weight.path, value) for weight, value in pairs])
        found = blamed(model, other, X)
        assert (found.layer, found.cause) == (layer.name, "weight")
        assert words in found.why


class Block(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.inner, self.outer = layers.Dense(4, name="inner"), layers.Dense(4, name="outer")

    def build(self, shape):
        self.inner.build(shape)
        self.outer.build(shape)

    def call(self, h):
        h = ops.tanh(self.inner(h))
        return self.outer(h / 2.0)


class Rewritten(Block):
    def call(self, h):
        h = ops.tanh(self.inner(h))
        return self.outer(h / 4.0)


def test_code_between_sublayers_is_blamed_with_its_line():
    found = blamed(*alike(chain(Rewritten()), chain(Block())), X)
    assert (found.layer, found.cause, found.op_type) == ("block", "code", "RealDiv")
    assert found.line == inspect.getsourcelines(Rewritten.call)[1] + 2


class Scale(layers.Layer):
    def __init__(self):
        super().__init__(name="scale")
        self.factor = 1.0

    def call(self, h, shift=0.0):
        return h * self.factor + shift


def test_an_attribute_that_the_configuration_leaves_out():
    model, other = alike(chain(Scale()), chain(Scale()))
    other.layers[1].factor = 3.0
    found = blamed(model, other, X)
    assert (found.layer, found.cause) == ("scale", "setting")
    assert "factor=3.0" in found.fix


def test_the_calls_and_the_wiring_of_a_functional_model():
    def network(shift=0.0, order=1, skip=False):
        x = keras.Input((4,))
        both = [layers.Dense(2, name="a")(x), layers.Dense(2, name="b")(x)]
        h = Scale()(layers.Concatenate(name="join")(both[::order]), shift=shift)
        model = keras.Model(x, layers.Dense(3, name="head")(h + x if skip else h))
        for seed, name in enumerate(["a", "b", "head"]):
            kernel = model.get_layer(name).kernel
            kernel.assign(np.random.default_rng(seed).normal(size=kernel.shape))
        return model

    model = network()
    found = blamed(model, network(shift=1.0), X)
    assert (found.layer, found.cause) == ("scale", "setting")
    assert "shift=1.0" in found.fix
    found = blamed(model, network(order=-1), X)
    assert (found.layer, found.cause) == ("join", "code")
    assert '"b" and "a" on the other side' in found.why
    assert blamed(model, network(skip=True), X).layer == "head"
    found = blamed(network(skip=True), model, X)
    assert (found.layer, found.cause, found.op_type) == ("head", "code", "AddV2")


def test_a_normalization_that_was_not_adapted():
    model, other = (keras.Sequential([keras.Input((4,)), layers.Normalization()]) for _ in range(2))
    other.layers[0].adapt(X * 3 + 1)
    assert blamed(model, other, X).cause == "weight"
    np.testing.assert_array_equal(model(X), X)


def test_a_difference_that_only_compiling_makes():
    by_eighths = layers.Lambda(lambda h: (h + 1e8) - 1e8, name="coarse")
    rounded = layers.Lambda(lambda h: ops.round(h / 8) * 8, name="rounded")
    model, other = alike(chain(by_eighths), chain(rounded))
    x = 10 * X
    np.testing.assert_array_equal(model(x), other(x))
    assert not np.allclose(model.predict_on_batch(x), other.predict_on_batch(x), atol=0.1)
    for found, layer in (blamed(model, other, x), "coarse"), (blamed(other, model, x), "rounded"):
        assert (found.layer, found.cause) == (layer, "precision")
    model.run_eagerly = True
    assert agree(model, other, x)


def test_a_nan_on_one_side_has_its_origin():
    root, guarded = layers.Lambda(ops.sqrt, name="root"), layers.Lambda(ops.abs, name="root")
    found = blamed(*alike(chain(guarded), chain(root)), X)
    assert (found.layer, found.cause) == ("root", "code")
    assert 'Only the other side has a NaN or an infinity, from Sqrt in layer "root"' in str(found)


def test_a_fused_layer_against_its_parts():
    model = chain(layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5))
    alike(model, model)
    kernel, bias, gamma, beta, mean, variance, *head = model.get_weights()
    scale = gamma / np.sqrt(variance + 1e-3)
    other = keras.Sequential([keras.Input((4,)), layers.Dense(4, "relu"), layers.Dense(3)])
    other.set_weights([kernel * scale, beta + (bias - mean) * scale, *head])
    assert agree(model, other, X)
    assert agree(other, model, X)
    other.layers[1].bias.assign_add(np.ones(3))
    found = blamed(model, other, X)
    assert (found.layer, found.cause) == ("head", "weight")
    other.set_weights([kernel * scale, beta + bias * scale, *head])
    assert blamed(model, other, X).layer == "first"


def test_a_layer_that_only_one_side_has():
    assert blamed(*alike(chain(layers.ReLU(name="bend")), chain()), X).layer == "bend"
    assert '"bend"' in str(blamed(*alike(chain(), chain(layers.ReLU(name="bend"))), X))


def test_several_inputs_and_outputs_and_a_mask():
    def network(mask_zero):
        inputs = {"ids": keras.Input((3,), None, "int32", name="ids")}
        inputs["more"] = keras.Input((4,), name="more")
        h = layers.Embedding(3, 4, mask_zero=mask_zero, name="embed")(inputs["ids"])
        h = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 2, name="attend")(h, h))
        return keras.Model(inputs, {"a": layers.Dense(1)(inputs["more"]), "b": h + inputs["more"]})

    x = {"ids": RNG.integers(3, size=(16, 3)), "more": X}
    found = blamed(*alike(network(False), network(True)), x)
    assert (found.layer, found.cause) == ("embed", "setting")
    assert "other masks" in found.message
    model, other = alike(network(True), network(True))
    model.get_layer("attend").weights[4].assign_add(np.ones((4, 2, 2)))
    found = blamed(model, other, x)
    assert found.layer == "attend"
    assert "value/kernel" in found.why


def test_a_padding_that_changes_a_shape():
    def network(padding):
        middle = layers.Conv2D(4, 3, padding=padding, name="conv"), layers.GlobalAveragePooling2D()
        return chain(*middle, shape=(6, 6, 2))

    found = blamed(*alike(network("valid"), network("same")), IMAGES)
    assert (found.layer, found.cause) == ("conv", "setting")


def test_keras_2_on_either_side():
    def network(library, gate):
        middle = library.layers.BatchNormalization(), library.layers.Activation(gate, name="gate")
        return chain(*middle, library=library)

    old, new = alike(network(tf_keras, "hard_sigmoid"), network(keras, "hard_sigmoid"))
    for found in blamed(old, new, X), blamed(new, old, X):
        assert (found.layer, found.cause) == ("gate", "code")
    assert agree(*alike(network(tf_keras, "gelu"), network(keras, "gelu")), X)
    assert agree(old, "mixed_float16", X)
    assert agree(old, "float64", X)
    before = old.get_weights()
    assert blamed(old, "training", X).cause == "statistics"
    assert all(map(np.array_equal, before, old.get_weights()))


@pytest.mark.parametrize("other", ["mixed_float16", "mixed_bfloat16", "float32", "float64", "xla"])
def test_rounding_is_no_difference(other):
    model = chain(layers.BatchNormalization(), layers.LayerNormalization(), activation="softmax")
    alike(model, model)[0].compile(loss="sparse_categorical_crossentropy")
    run = tfinspect.compare(model, other, X, Y)
    assert run.findings == []
    assert run.headline.status == "healthy"
    comparison = run.calls[0].comparison
    assert (comparison.difference > 1e-5) == other.startswith("mixed")
    assert f"allows {number(comparison.tolerance, 2)}" in str(run)
    assert {layer.dtype_policy.name for layer in model.layers} == {"float32"}


def test_an_overflow_and_its_mending():
    def network(**dtype):
        length = layers.Lambda(lambda h: h / ops.sum(ops.square(h)), name="unit", **dtype)
        return chain(length, layers.Rescaling(1000.0))

    found = blamed(network(), "mixed_float16", 500 * X)
    assert (found.layer, found.cause, found.op_type) == ("unit", "precision", "Square")
    assert agree(network(dtype="float32"), "mixed_float16", 50 * X)


def test_training_mode_leaves_out_noise_and_writes_nothing():
    model = chain(layers.Dropout(0.5), layers.GaussianNoise(1.0), layers.BatchNormalization())
    before = [variable.numpy() for variable in model.variables]
    found = blamed(model, "training", X)
    assert (found.layer, found.cause) == (model.layers[3].name, "statistics")
    assert all(map(np.array_equal, before, (variable.numpy() for variable in model.variables)))
    h = model.layers[0](X).numpy()
    model.layers[3].set_weights([np.ones(4), np.zeros(4), h.mean(0), h.var(0)])
    assert agree(model, "training", X)


def test_recurrent_layers_with_dropout_and_a_mask():
    both_ways = layers.Bidirectional(layers.GRU(2, dropout=0.5))
    model = keras.Sequential([keras.Input((4,)), layers.Embedding(3, 2, mask_zero=True), both_ways])
    ids = RNG.integers(3, size=(4, 4))
    assert agree(model, "training", ids)
    assert agree(model, "float64", ids)
    assert "but for" not in str(tfinspect.compare(model, "mixed_float16", ids))


def test_arrays_from_elsewhere():
    model = chain(layers.Conv2D(4, 3, name="conv"), layers.Flatten(), shape=(6, 6, 2))
    first = model.layers[0](IMAGES).numpy()
    conv = model.layers[1](first).numpy()  # Its shape is the same with channels first.
    hooks = {"first": first.transpose(0, 3, 1, 2), "conv": conv.transpose(0, 3, 1, 2)}
    assert agree(model, hooks | {"head": model(IMAGES)}, IMAGES)
    head = model.layers[3](model.layers[2](conv + 1))
    found = blamed(model, hooks | {"conv": hooks["conv"] + 1, "head": head}, IMAGES)
    assert (found.layer, found.cause) == ("conv", None)
    with pytest.raises(ValueError, match='no layer "cnv"'):
        tfinspect.compare(model, {"cnv": conv}, IMAGES)
    with pytest.raises(ValueError, match=r"has the shape \(4, 6, 6, 4\)"):
        tfinspect.compare(model, {"conv": first}, IMAGES)


def test_the_loss_and_the_gradients():
    def network(function=tf.identity, from_logits=True):
        model = chain(layers.Lambda(lambda h: h + function(h), name="twice"))
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits))
        return model

    assert agree(*alike(network(), network()), X, Y)
    found = blamed(*alike(network(tf.stop_gradient), network()), X, Y)
    assert (found.layer, found.phase, found.cause) == ("twice", "backward", "code")
    found = blamed(*alike(network(from_logits=False), network()), X, Y)
    assert (found.phase, found.cause) == ("loss", "setting")
    assert "from_logits" in found.why


def test_with_no_memory_the_answer_is_the_same_also_inside_a_capture():
    model, other = alike(chain(Rewritten()), chain(Block()))
    with pytest.warns(RuntimeWarning, match="watched nothing"), tfinspect.capture():
        run = tfinspect.compare(model, other, X, memory=0)
    assert str(run) == str(tfinspect.compare(model, other, X))
    assert not any(layer.outputs for layer in run.calls[0].comparison.layers)


def test_compiled_outputs_and_gradients_come_in_groups_that_fit_into_memory(monkeypatch):
    model = chain(layers.ReLU())
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    monkeypatch.setattr(reference, "_SMALLEST_GROUP", 0)
    run = tfinspect.compare(model, "xla", X, Y, memory=1200)
    assert run.findings == []
    assert run.layers().difference.lt(1e-5).tolist() == [True] * 3
    groups = reference.Reference(1200).groups({n: [(16, 4)] for n in range(5)})
    assert groups == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize(
    ("other", "x", "words"),
    [
        ("float8", X, "one of 'mixed_float16'"),
        (3, X, "must be a Keras model"),
        ({}, X, "empty dict"),
        ("xla", X[:, :3], "cannot take this x"),
        ("xla", tf.data.Dataset.range(1), "one batch of arrays"),
        ([layers.Dense(7)], X, "no output in common"),
        ([layers.Lambda(lambda h: h[:, :3])], X, "nothing in common"),
    ],
)
def test_what_does_not_fit_is_refused(other, x, words):
    if isinstance(other, list):
        other = keras.Sequential([keras.Input((4,)), *other])
    with pytest.raises((TypeError, ValueError), match=words):
        tfinspect.compare(chain(), other, x)
