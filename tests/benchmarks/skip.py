"""A fit that skips 1% of its batches, against a plain fit of clean data.

The fits take turns epoch by epoch, and each epoch has one bad batch. The first fault is also
replayed, once, so the first epoch's extra time is given apart.
"""

import contextlib
import statistics
import time

import keras
import numpy as np
import tensorflow as tf

import tfinspect
from tests.benchmarks import zoo
from tests.benchmarks.sides import ratio
from tests.benchmarks.steps import Side, take_turns

STEPS = 100
# A NaN or a huge value can be seen before its step runs. A blank sample shows only by what it does.
CASES = [("MLP", np.nan), ("MLP", 3e38), ("MLP", 0.0), ("convnet", 3e38), ("convnet", 0.0)]


def compiled(name, bad):
    """For a blank sample to do harm, the model divides each one by its largest value."""
    model = zoo.compiled(name)
    if bad != 0:
        return model
    axes = tuple(range(1, len(model.inputs[0].shape)))
    scale = keras.layers.Lambda(lambda x: x / tf.reduce_max(x, axes, keepdims=True))
    scaled = keras.Sequential([keras.Input(model.inputs[0].shape[1:]), scale, model])
    scaled.compile("adam", model.loss)
    return scaled


def main(rounds=25):
    print("Model | Bad value | Plain epoch, s | Control | Skipping | First epoch, extra s")
    for name, bad in CASES:
        batch, steps = zoo.MODELS[name][1:]
        x, y = (part[: batch * STEPS] for part in zoo.data_for(name, -(-STEPS // steps)))
        dirty = x.copy()
        dirty[len(x) // 2] = bad
        skipping = tfinspect.Callback(on_error="skip")
        sides, first_epochs = [], []
        for data, callbacks in (x, []), (x, []), (dirty, [skipping]):
            model, began = compiled(name, bad), time.perf_counter()
            setting = lambda callbacks=callbacks: contextlib.nullcontext(callbacks)  # noqa: E731
            sides.append(Side(setting, model, (data, y), batch, rounds))
            first_epochs.append(time.perf_counter() - began)
        take_turns(sides, rounds)
        assert len(skipping.run.skipped) == rounds + 1
        plain, control, own = (side.seconds for side in sides)
        cells = f"{statistics.median(plain):.2f}", ratio(control, plain), ratio(own, plain)
        extra = first_epochs[2] - min(first_epochs[:2])
        print(" | ".join([name, str(bad), *cells, f"{extra:.1f}"]), flush=True)
