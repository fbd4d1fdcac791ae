"""The faults that everybody meets, crossed with stock models, losses, calls and compilers.

`EVERYDAY=all pytest tests/engine/test_everyday_faults.py` runs the whole grid. oneDNN is chosen
when TensorFlow loads, so run it once more with `TF_ENABLE_ONEDNN_OPTS=0`.
"""

import itertools
import os
import subprocess
import sys
from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfinspect
from tests.models import Apply, errors

SAMPLES, BATCH, TIME, WIDTH, CLASSES = 16, 8, 4, 3, 3


def on_series(*stack):
    return lambda series, ids: keras.Sequential([*stack, layers.Flatten()])(series)


def with_embedding(series, ids):
    both = [layers.Embedding(5, 2)(ids), layers.Dense(4, "relu")(series)]
    return layers.GlobalAveragePooling1D()(layers.Concatenate()(both))


MODELS = {
    "relu": lambda: on_series(layers.Flatten(), layers.Dense(6, "relu")),
    "tanh": lambda: on_series(layers.Flatten(), layers.Dense(6, "tanh")),
    "gelu": lambda: on_series(layers.Flatten(), layers.Dense(6, "gelu")),
    "batch norm": lambda: on_series(layers.Dense(4), layers.BatchNormalization(), layers.ReLU()),
    "pooling": lambda: on_series(layers.Conv1D(4, 2, activation="relu"), layers.MaxPool1D()),
    "embedding": lambda: with_embedding,
    "lstm": lambda: on_series(layers.LSTM(3)),
}
# The head's units and activation, and the labels for class numbers.
LOSSES = {
    "mse": (1, None, lambda classes: classes[:, None]),
    "binary_crossentropy": (1, "sigmoid", lambda classes: classes[:, None] % 2),
    "categorical_crossentropy": (CLASSES, "softmax", lambda classes: np.eye(CLASSES)[classes]),
    "sparse_categorical_crossentropy": (CLASSES, "softmax", lambda classes: classes),
}
CALLS = ("fit", "evaluate", "predict", "scan")


class Fault(NamedTuple):
    part: str
    value: float
    fills_row: bool = False


FAULTS = {
    "a missing feature": Fault("series", np.nan),
    "an infinite feature": Fault("series", np.inf),
    "a marker under a log": Fault("amounts", -999.0),
    "a missing label": Fault("y", np.nan, fills_row=True),
    "zeros under a log": Fault("amounts", 0.0, fills_row=True),
    "zeros under a division": Fault("counts", 0.0, fills_row=True),
}
GRID = list(itertools.product(MODELS, LOSSES, (False, True)))
SAMPLED = [
    ("relu", "binary_crossentropy", False),
    ("pooling", "categorical_crossentropy", True),
    ("embedding", "sparse_categorical_crossentropy", False),
    ("batch norm", "mse", False),
]
IS_WHOLE = os.getenv("EVERYDAY") == "all"


def build(kind, loss, xla):
    shapes = {"series": (TIME, WIDTH), "amounts": (WIDTH,), "counts": (WIDTH,), "ids": (TIME,)}
    given = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    shares = Apply(lambda counts: counts / ops.sum(counts, -1, keepdims=True))(given["counts"])
    body = MODELS[kind]()(given["series"], given["ids"])
    unused = layers.Lambda(lambda ids: 0 * ids)(given["ids"])
    joined = layers.Concatenate()([body, Apply(ops.log)(given["amounts"]), shares, unused])
    model = keras.Model(list(given.values()), layers.Dense(*LOSSES[loss][:2])(joined))
    model.compile(keras.optimizers.SGD(1e-3), loss, jit_compile=xla)
    return model


def planted(fault, loss, rng):
    """The data, the bad sample and the bad column."""
    sample, column = int(rng.integers(SAMPLES)), int(rng.integers(WIDTH))
    parts = {
        "series": rng.normal(size=(SAMPLES, TIME, WIDTH)),
        "amounts": rng.uniform(1, 2, (SAMPLES, WIDTH)),
        "counts": rng.uniform(1, 2, (SAMPLES, WIDTH)),
        "ids": rng.integers(5, size=(SAMPLES, TIME)),
        "y": LOSSES[loss][2](rng.integers(CLASSES, size=SAMPLES)),
    }
    parts = {name: part.astype("float32") for name, part in parts.items()}
    when = (int(rng.integers(TIME)),) if fault.part == "series" else ()
    parts[fault.part][sample if fault.fills_row else (sample, *when, column)] = fault.value
    y = parts.pop("y")
    return list(parts.values()), y, sample, None if fault.fills_row else column


def watched(model, call, x, y):
    """The run, and the numbers that Keras gave."""
    if call == "scan":
        return tfinspect.scan(model, x, y, batch_size=BATCH), None
    with tfinspect.capture() as run:
        if call == "predict":
            results = model.predict(x, batch_size=BATCH, verbose=0)
        elif call == "evaluate":
            results = model.evaluate(x, y, batch_size=BATCH, verbose=0)
        else:
            results = model.fit(x, y, batch_size=BATCH, verbose=0).history["loss"]
    return run, results


def check(model, loss, name, call, rng):
    """What is wrong with the verdict, if anything is."""
    fault = FAULTS[name]
    x, y, sample, column = planted(fault, loss, rng)
    try:
        run, results = watched(model, call, x, y)
    except Exception as error:  # A NaN label is no class, and the CPU's kernel says so.
        if not (fault.part == "y" and "valid range" in str(error)):
            raise
        run, results = tfinspect.last(), np.nan
    if not (found := errors(run)):
        # An infinity that a tanh or a sigmoid levels off does no harm to a prediction.
        is_harmless = call in ("predict", "evaluate") and not np.isnan(fault.value)
        return None if is_harmless and np.isfinite(results).all() else "no error"
    seen = [(error.samples, error.cause) for error in found]
    if set(seen) != {((sample,), "data")}:
        return f"{seen}, but sample {sample} was planted"
    if column is not None and found[0].columns != (column,):
        return f"columns {found[0].columns}, but {column} was planted"
    return None if all(np.isfinite(w).all() for w in model.get_weights()) else "ruined weights"


@pytest.mark.parametrize(("kind", "loss", "xla"), GRID if IS_WHOLE else SAMPLED)
def test_the_sample_the_column_and_the_cause_are_those_planted(kind, loss, xla):
    rng = np.random.default_rng(GRID.index((kind, loss, xla)))
    pairs = [(n, c) for n in FAULTS for c in CALLS if (FAULTS[n].part, c) != ("y", "predict")]
    if not IS_WHOLE:  # The commonest fault in every call, and each other one once.
        pairs = [
            pair for at, pair in enumerate(pairs) if at < len(CALLS) or at % 4 == len(kind) % 4
        ]
    model = build(kind, loss, xla)
    verdicts = {pair: check(model, loss, *pair, rng) for pair in pairs}
    assert {pair: wrong for pair, wrong in verdicts.items() if wrong} == {}


@pytest.mark.skipif(IS_WHOLE, reason="The whole grid is run once for each setting.")
def test_without_onednn():
    test = f"{__file__}::test_the_sample_the_column_and_the_cause_are_those_planted"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test, "-k", "relu"]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "1 passed" in done.stdout, done.stdout
