"""A fit that skips 1% of its batches, against a plain fit of clean data.

The fits take turns epoch by epoch. Skips are rare and costly, so this compares total times, from
the first step to the last, and not medians.
"""

import contextlib
import time

import numpy as np

import tfinspect
from tests.benchmarks import zoo
from tests.benchmarks.steps import Side

EPOCHS = 30
STEPS = 100


def main():
    print("Model | Plain, s | Control | Skipping | Skipped")
    for name in ("MLP", "convnet"):
        batch, steps = zoo.MODELS[name][1:]
        x, y = (part[: batch * STEPS] for part in zoo.data_for(name, -(-STEPS // steps)))
        dirty = x.copy()
        dirty[len(x) // 2] = np.nan
        skipping = tfinspect.Callback(on_error="skip")
        sides, first_epochs = [], []
        for data, callbacks in (x, []), (x, []), (dirty, [skipping]):
            model, began = zoo.compiled(name), time.perf_counter()
            setting = lambda callbacks=callbacks: contextlib.nullcontext(callbacks)  # noqa: E731
            sides.append(Side(setting, model, (data, y), batch, EPOCHS - 1))
            first_epochs.append(time.perf_counter() - began)
        for number in range(EPOCHS):
            for side in sides[:: 1 if number % 2 else -1]:
                side.take_turn()
        totals = zip(first_epochs, sides, strict=True)
        plain, control, own = (first + sum(side.seconds) for first, side in totals)
        share = f"{len(skipping.run.skipped)} of {EPOCHS * STEPS}"
        print(f"{name} | {plain:.1f} | {control / plain:.2f} | {own / plain:.2f} | {share}")
