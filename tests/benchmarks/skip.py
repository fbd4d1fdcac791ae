"""A fit that skips 1% of its batches, against a plain fit of clean data.

The fits take turns epoch by epoch, and each epoch has one bad batch. The first fault is also
replayed, once, so the first epoch's extra time is given apart.
"""

import contextlib
import itertools
import statistics
import time

import numpy as np

import tfinspect
from tests.benchmarks import zoo
from tests.benchmarks.steps import ROUNDS, Side, ratio, take_turns

STEPS = 100


def main():
    print("Model | Bad value | Plain epoch, s | Control | Skipping | First epoch, extra s")
    # A NaN can be seen before its step runs. A huge value shows only by what it does.
    for name, bad in itertools.product(("MLP", "convnet"), (np.nan, 3e38)):
        batch, steps = zoo.MODELS[name][1:]
        x, y = (part[: batch * STEPS] for part in zoo.data_for(name, -(-STEPS // steps)))
        dirty = x.copy()
        dirty[len(x) // 2] = bad
        skipping = tfinspect.Callback(on_error="skip")
        sides, first_epochs = [], []
        for data, callbacks in (x, []), (x, []), (dirty, [skipping]):
            model, began = zoo.compiled(name), time.perf_counter()
            setting = lambda callbacks=callbacks: contextlib.nullcontext(callbacks)  # noqa: E731
            sides.append(Side(setting, model, (data, y), batch, ROUNDS))
            first_epochs.append(time.perf_counter() - began)
        take_turns(sides)
        assert len(skipping.run.skipped) == ROUNDS + 1
        plain, control, own = (side.seconds for side in sides)
        cells = f"{statistics.median(plain):.2f}", ratio(control, plain), ratio(own, plain)
        extra = first_epochs[2] - min(first_epochs[:2])
        print(" | ".join([name, str(bad), *cells, f"{extra:.1f}"]), flush=True)
