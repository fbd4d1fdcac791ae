"""A healthy fit with the defaults and with `every=100`, over a plain one.

The fits take turns as in `steps`, 100 steps at a time. What is paid once in a call is given apart:
its first 100 steps, with all tracing and compiling, and the time after its last step.
"""

import contextlib
import statistics
import time

import numpy as np

import tfinspect
from tests.benchmarks import steps, zoo

EVERY = 100
ROUNDS = {"tiny": 21, "MLP": 13, "convnet": 13, "transformer": 7}
SIDES = {
    "plain": list,
    "control": list,
    "defaults": lambda: [tfinspect.Callback()],
    "every=100": lambda: [tfinspect.Callback(every=EVERY)],
}


class Side(steps.Side):
    def __init__(self, callbacks, *arguments):
        began = time.perf_counter()
        super().__init__(lambda: contextlib.nullcontext(callbacks), *arguments)
        self.once = time.perf_counter() - began

    def fit(self, *arguments):
        super().fit(*arguments)
        self.once += time.perf_counter() - self.began - self.seconds[-1]


def learnable_data(name):
    """One epoch of `EVERY` steps. The class follows from the first input, so the loss falls."""
    _, batch, count = zoo.MODELS[name]
    x = zoo.data_for(name, rounds=EVERY // count + 1)[0][: EVERY * batch]
    first = x.reshape(len(x), -1)[:, 0]
    return x, (first.argsort().argsort() * 10 // len(x)).astype(np.int32)


def row(name):
    data, batch = learnable_data(name), zoo.MODELS[name][1]
    zoo.compiled(name).fit(*(part[:batch] for part in data), verbose=0)  # No side comes first.
    callbacks = {side: make() for side, make in SIDES.items()}
    sides = [Side(own, zoo.compiled(name), data, batch, ROUNDS[name]) for own in callbacks.values()]
    steps.take_turns(sides)
    for side in sides:
        side.thread.join()
    (call,) = callbacks["every=100"][0].run.calls
    assert len(call.layer_steps) > ROUNDS[name]
    plain, *others = sides
    return [
        f"{statistics.median(plain.seconds) / EVERY * 1e3:.2f}",
        *(steps.ratio(side.seconds, plain.seconds) for side in others),
        f"{plain.once:.2f}",
        *(f"{side.once - plain.once:+.2f}" for side in others),
    ]


def main():
    others = " | ".join([*SIDES][1:])
    print(f"Model | Plain step, ms | {others} | Plain, once in a call, s | {others}")
    with tfinspect.capture(every=1):  # What a process pays once, such as imports, is left out.
        zoo.compiled("tiny").fit(*(part[:64] for part in zoo.data_for("tiny")), verbose=0)
    for name in ROUNDS:
        print(" | ".join([name, *row(name)]), flush=True)
