"""No finding depends on what the user called a model, a layer, a variable or an argument."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect

PLAIN = {"model": "net", "layers": ["first", "middle", "last"], "weight": "gain", "arguments": "ab"}
# Words that mean something to Keras or to tfinspect.
LOADED = [
    "query",
    "key",
    "loss",
    "y",
    "x",
    "record",
    "learning_rate",
    "dynamic_scale",
    "adam",
    "y_1",
]
FAULTS = ["nan", "zero", "large targets", "large inputs", "faint gradient", "negative weight"]


class Gain(layers.Layer):
    def __init__(self, weight, start, **options):
        super().__init__(**options)
        self.gain = self.add_weight((), keras.initializers.Constant(start), name=weight)

    def call(self, h):
        return h * tf.sqrt(self.gain)


def findings(fault, is_custom, names, seed):
    """What a run says, with each name put back to its plain one."""
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(1, 2, (32, 3)).astype("float32"), rng.normal(size=(32, 1)).astype("float32")
    row = rng.integers(32)
    x[row, 1] = {"nan": np.nan, "zero": 0}.get(fault, 1)
    x, y = x * (300 if fault == "large inputs" else 1), y + (3e4 if fault == "large targets" else 0)
    first, middle, last = names["layers"]
    faint = keras.initializers.Constant(1e-9) if fault == "faint gradient" else "glorot_uniform"
    stack = [
        keras.Input((3,)),
        *([layers.Lambda(tf.math.log, name="taken")] if fault == "zero" else []),
        layers.Dense(4, name=first),
        Gain(
            names["weight"], -1 if fault == "negative weight" else 1, name=middle, trainable=False
        ),
        layers.Dense(1, kernel_initializer=faint, name=last),
    ]
    model = keras.Sequential(stack, name=names["model"])
    optimizer = keras.optimizers.SGD(1e-12 if fault == "faint gradient" else 0.02)
    model.compile(optimizer, "mse")

    def step(**batch):
        inputs, targets = (batch[name] for name in names["arguments"])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs) - targets))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    compiled = tf.function(step)
    with tfinspect.capture() as run:
        for start in range(0, 32, 4) if is_custom else ():
            batch = x[start : start + 4], y[start : start + 4]
            compiled(**dict(zip(names["arguments"], batch, strict=True)))
        if not is_custom:
            model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    plain = dict(zip(names["layers"], PLAIN["layers"], strict=True))
    return [
        (
            f.kind,
            f.step,
            f.phase,
            plain.get(f.layer, f.layer),
            f.op_type,
            f.rows,
            f.samples,
            f.cause,
            f.fix.split()[:3] if '"' not in f.fix else None,
        )
        for f in run.findings
    ]


@pytest.mark.parametrize("seed", range(len(FAULTS) * 2))
def test_renaming_changes_no_finding(seed):
    fault, is_custom = FAULTS[seed % len(FAULTS)], seed >= len(FAULTS)
    words = [str(word) for word in np.random.default_rng(seed).permutation(LOADED)]
    others = [word for word in words if word not in ("key", "query")]
    loaded = {
        "model": others[0],
        "layers": [("key", "query")[seed % 2], *others[1:3]],
        "weight": others[3],
        "arguments": ("y_in", "x_wanted"),
    }
    expected = findings(fault, is_custom, PLAIN, seed)
    assert expected
    assert findings(fault, is_custom, loaded, seed) == expected
