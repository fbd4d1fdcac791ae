"""An LSTM of 1,000 time steps with a log of 0 in its loss: time until the cause is known."""

import sys
import time
from functools import partial

from tests.benchmarks.sides import finish, in_new_process, side_by_side

ROUNDS = 7
SOURCES = {"target": "data", "prediction": "range"}
"""Where the 0 comes from, and the cause that has to be found. The second takes experiments."""


def seven_steps(source, watched):
    import keras
    import numpy as np
    from keras import layers, ops

    keras.utils.set_random_seed(0)
    sequence, offset = keras.Input((1000, 8)), keras.Input((1,))
    level = layers.Dense(1)(layers.LSTM(32)(sequence)) + offset
    model = keras.Model([sequence, offset], layers.ReLU()(level))
    model.compile("adam", lambda y, p: ops.mean(ops.square(ops.log(y) - ops.log(p)), axis=-1))
    rng = np.random.default_rng(0)
    x = [rng.random((112, 1000, 8), "float32"), rng.uniform(4, 6, (112, 1)).astype("float32")]
    y = rng.uniform(4, 6, (112, 1)).astype("float32")
    if source == "target":
        y[100] = 0
    else:
        x[1][100] = -5
    began = time.time()
    if not watched:
        finishing = keras.callbacks.LambdaCallback(on_train_end=lambda logs: finish(began))
        model.fit(x, y, 16, shuffle=False, verbose=0, callbacks=[finishing])
    import tfinspect

    with tfinspect.capture() as run:
        model.fit(x, y, 16, shuffle=False, verbose=0)
    origin = run.origin
    assert (origin.step, origin.samples, origin.cause) == (6, (100,), SOURCES[source]), origin
    finish(began)


def main(rounds=ROUNDS):
    for source in SOURCES:
        title = f"LSTM, a 0 in the {source}"
        side_by_side(title, "plain", "watched", partial(in_new_process, __name__, source), rounds)


if __name__ == "__main__":
    seven_steps(sys.argv[1], sys.argv[2] == "watched")
