"""Over the stock layers, losses and optimizers, a replayed step is the real step, and healthy."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, optimizers

import tfinspect

ROWS = 4
FLAT, SEQUENCE, IMAGE, VOLUME = (6,), (6, 3), (8, 8, 3), (4, 4, 4, 2)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}
MERGES = "Add Average Concatenate Maximum Minimum Multiply Subtract"
VOCABULARY = {"vocabulary": [1, 2]}

# Class name: (arguments, keywords, input shape). What is missing takes none, and an image.
ARGUMENTS = {
    "Activation": (["gelu"], {}, FLAT),
    "AlphaDropout": ([0.3], {}, FLAT),
    "Bidirectional": (lambda: [layers.GRU(2)], {}, SEQUENCE),
    "CategoryEncoding": ([4], {}, FLAT),
    "CenterCrop": ([4, 4], {}, IMAGE),
    "Dense": ([3], {}, FLAT),
    "Discretization": ([[0.2, 0.5]], {}, FLAT),
    "Dot": ([1], {}, FLAT),
    "Dropout": ([0.3], {}, FLAT),
    "EinsumDense": (["ab,bc->ac", 3], {}, FLAT),
    "Embedding": ([4, 2], {}, FLAT),
    "Equalization": ([(0, 1), 8], {}, IMAGE),
    "GaussianDropout": ([0.3], {}, FLAT),
    "GaussianNoise": ([0.3], {}, FLAT),
    "GroupNormalization": ([3], {}, IMAGE),
    **dict.fromkeys(["GroupQueryAttention", "GroupedQueryAttention"], ([2, 2, 1], {}, SEQUENCE)),
    "RandomGaussianBlur": ([], {"value_range": (0, 1)}, IMAGE),
    "Hashing": ([5], {}, FLAT),
    "IntegerLookup": ([], VOCABULARY, FLAT),
    "Lambda": ([tf.tanh], {}, FLAT),
    "MelSpectrogram": ([16, 8], {"num_mel_bins": 4}, (64,)),
    "MultiHeadAttention": ([2, 2], {"dropout": 0.1}, SEQUENCE),
    "Normalization": ([], {"mean": 0.5, "variance": 2.0}, FLAT),
    "Permute": ([(2, 1)], {}, SEQUENCE),
    "Pipeline": (lambda: [[layers.Rescaling(2.0)]], {}, IMAGE),
    "RandomColorJitter": ([(0, 1), 0.2, 0.2, 0.2, 0.2], {}, IMAGE),
    "RandomCrop": ([4, 4], {}, IMAGE),
    "RandomPosterization": ([4, (0, 1)], {}, IMAGE),
    "RandomShear": ([0.2, 0.2], {}, IMAGE),
    "RandomTranslation": ([0.2, 0.2], {}, IMAGE),
    "RepeatVector": ([2], {}, FLAT),
    "Rescaling": ([2.0], {}, IMAGE),
    "Reshape": ([(2, 3)], {}, FLAT),
    "Resizing": ([4, 4], {}, IMAGE),
    "ReversibleEmbedding": ([4, 2], {}, FLAT),
    "SpectralNormalization": (lambda: [layers.Dense(2)], {}, FLAT),
    "STFTSpectrogram": (["log", 8, 4, 8], {}, (32, 1)),
    "TernaryDense": ([3], {}, FLAT),
    "TimeDistributed": (lambda: [layers.Dense(2)], {}, SEQUENCE),
    "RNN": (
        lambda: [[layers.LSTMCell(2), layers.GRUCell(2), layers.SimpleRNNCell(2)]],
        {},
        SEQUENCE,
    ),
    **{name: ([2], {"dropout": 0.2}, SEQUENCE) for name in ("GRU", "LSTM", "SimpleRNN")},
    **{name: ([], {}, SEQUENCE) for name in ("Attention", "AdditiveAttention", "Masking")},
}
TAKE_TWO = {*MERGES.split(), "Dot", "Attention", "AdditiveAttention"}
LEFT_OUT = {
    "Layer": "abstract",
    "Wrapper": "abstract",
    "InputLayer": "computes nothing",
    **dict.fromkeys(["GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells"], "run inside RNN"),
    **dict.fromkeys(["FlaxLayer", "JaxLayer", "TorchModuleWrapper"], "need another framework"),
    "TFSMLayer": "needs a SavedModel; its graph is an ordinary call",
    **dict.fromkeys(["AugMix", "RandAugment"], "take minutes to trace; their parts are swept"),
    "MaxNumBoundingBoxes": "only pads boxes in a data pipeline",
    **dict.fromkeys(["StringLookup", "TextVectorization", "HashedCrossing"], "see test_strings"),
}


def stock(module, base):
    classes = {c: n for n, c in vars(module).items() if inspect.isclass(c) and issubclass(c, base)}
    return sorted(
        cls.__name__ if hasattr(module, cls.__name__) else n for cls, n in classes.items()
    )


def construct(name):
    cls = getattr(layers, name)
    if name in ARGUMENTS:
        arguments, keywords, shape = ARGUMENTS[name]
        return cls(*(arguments() if callable(arguments) else arguments), **keywords), shape
    shape = next((shape for rank, shape in BY_RANK.items() if rank in name), IMAGE)
    usual = {"filters": 2, "kernel_size": 2, "pool_size": 2, "rate": 0.3, "output_size": 2}
    usual |= {"factor": 0.2, "height_factor": 0.2, "cropping": 1}
    parameters = inspect.signature(cls.__init__).parameters
    keywords = {
        k: v
        for k, v in usual.items()
        if k in parameters and (k != "factor" or parameters[k].default is inspect.Parameter.empty)
    }
    if "value_range" in parameters:
        keywords["value_range"] = (0, 1)
    return cls(**keywords), (3, *shape) if "ConvLSTM" in name else shape


class Around(keras.Layer):
    """Gives the layer a weight before it, so that its gradient is replayed too."""

    def __init__(self, layer):
        super().__init__(name=f"around_{layer.name}")
        self.layer = layer
        self.gain = self.add_weight(shape=(), initializer="ones")

    def build(self, shape):
        """Without this, Keras would trace the layer once more only to build it."""

    def call(self, x):
        name, x = type(self.layer).__name__, x * self.gain
        if name in ("CategoryEncoding", "Hashing", "IntegerLookup") or "Embedding" in name:
            x = tf.cast(x * 4, "int64")
        if name.startswith(("Rand", "Aug", "Cut", "Mix", "Equal", "Contrast", "AutoContrast")):
            x = tf.stop_gradient(x)  # Augmentation comes before any weight, and has no gradient.
        if "Attention" in name and name not in TAKE_TWO:
            y = self.layer(x, x)
        else:
            y = self.layer([x, x * x] if name in TAKE_TWO else x)
        return tf.reshape(tf.cast(y, "float32"), (ROWS, -1)) * self.gain


class SideBySide(keras.Model):
    """Several layers under one head, since a step takes longer to trace than most layers do.

    Each has its own input, weight and rows of the head's kernel, so a wrong value still shows.
    """

    def __init__(self, members):
        super().__init__()
        self.members, self.head = [Around(layer) for layer in members], layers.Dense(1)

    def build(self, shapes):
        """As in `Around`."""

    def call(self, xs):
        outputs = [member(x) for member, x in zip(self.members, xs, strict=True)]
        return self.head(tf.concat(outputs, 1))


def assert_replay_is_real(model, x, y):
    def variables():
        return [*model.variables, *model.optimizer.variables]

    with tfinspect.capture(steps=1) as run:
        model.train_on_batch(x, y)
        before = [variable.numpy() for variable in variables()]
        real_loss = model.train_on_batch(x, y)
    assert [f for f in run.findings if f.severity == "error" or f.kind == "unstable_pattern"] == []
    step = run.steps[-1]
    assert step.trace.notes == ()
    loss = [dump for dump in step.dumps if dump.op_type == "Identity"][-1]
    np.testing.assert_allclose(loss.get_tensor(), real_loss, rtol=1e-4, atol=1e-6)
    last_seen = {dump.node.variable: dump for dump in step.dumps if "Gather" not in dump.op_type}
    changed = [v for v, old in zip(variables(), before, strict=True) if (v.numpy() != old).any()]
    assert changed
    for variable in changed:
        real, own = variable.numpy(), (variable.path, variable.value.name.removesuffix(":0"))
        # The record numbers variables that share a name. Each of those may match only once.
        namesakes = {n: d for n, d in last_seen.items() if n and n.split(" (")[0] in own}
        equal = [
            name
            for name, dump in namesakes.items()
            if dump.shape == real.shape and np.allclose(dump.get_tensor(), real, 1e-4, 1e-6)
        ]
        assert equal, f"{variable.path} differs from {namesakes}"
        del last_seen[equal[0]]


LAYERS = [name for name in stock(layers, keras.Layer) if name not in LEFT_OUT]


@pytest.mark.parametrize(
    "names", [LAYERS[at : at + 6] for at in range(0, len(LAYERS), 6)], ids="-".join
)
def test_layers(names):
    members, shapes = zip(*map(construct, names), strict=True)
    if "Normalization" in names:  # Keras cannot build it from given statistics inside a trace.
        members[names.index("Normalization")].build((None, *FLAT))
    model = SideBySide(members)
    model.compile("sgd", "mse", jit_compile=False)
    rng = np.random.default_rng(0)
    xs = [rng.uniform(0.1, 0.9, (ROWS, *shape)).astype("float32") for shape in shapes]
    assert_replay_is_real(model, xs, np.ones((ROWS, 1), "float32"))


def test_strings():
    class Text(keras.Model):
        def __init__(self):
            super().__init__()
            self.split = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
            self.lookup = layers.StringLookup(vocabulary=["a b"])
            self.cross, self.embed = layers.HashedCrossing(4), layers.Embedding(4, 1)

        def call(self, text):
            ids = [self.split(text), self.lookup(text), self.cross((text, text))]
            return tf.reduce_sum(self.embed(tf.concat(ids, 1)), 1)

    model = Text()
    model.compile("sgd", "mse", jit_compile=False)
    assert_replay_is_real(model, tf.constant([["a b"], ["b c"]]), np.ones((2, 1), "float32"))


@pytest.mark.parametrize("name", [n for n in stock(losses, losses.Loss) if n != "Loss"])
def test_loss(name):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(ROWS, 6, 3)).astype("float32"), np.array([1, 2, 1, 2], "int32")
    model = keras.Sequential([layers.Dense(3, "softmax")])
    if name == "CTC":
        y = labels[:, None]
    else:
        by_label = name.startswith("Sparse") or name in (
            "Circle",
            "CategoricalGeneralizedCrossEntropy",
        )
        x, y = x[:, 0], labels if by_label else np.eye(3, dtype="float32")[labels]
    model.compile("sgd", getattr(losses, name)(), jit_compile=False)
    assert_replay_is_real(model, x, y)


@pytest.mark.parametrize(
    "name", [n for n in stock(optimizers, optimizers.Optimizer) if n != "Optimizer"]
)
def test_optimizer(name):
    model = keras.Sequential(
        [keras.Input((2,)), layers.Embedding(4, 3), layers.Flatten(), layers.Dense(2)]
    )
    if name == "LossScaleOptimizer":
        optimizer = optimizers.LossScaleOptimizer(optimizers.Adam())
    elif name == "MultiOptimizer":
        optimizer = optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD()))
    else:
        optimizer = getattr(optimizers, name)()
    model.compile(optimizer, "mse", jit_compile=False)
    x = np.array([[0, 1], [2, 1], [1, 1], [0, 2]], "int32")
    assert_replay_is_real(model, x, np.ones((ROWS, 2), "float32"))
