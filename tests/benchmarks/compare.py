"""Two ResNet-50s: `compare` against the first `predict` of both.

With one changed weight, `compare` searches for it. With none, it also runs both sides compiled.
"""

import sys
import time
from functools import partial

from tests.benchmarks.sides import finish, in_new_process, side_by_side

ROUNDS = 7


def measure(compared, changed):
    import keras
    import numpy as np

    import tfinspect

    model, other = (keras.applications.ResNet50(False, None, pooling="avg") for _ in range(2))
    other.set_weights(model.get_weights())
    kernel = other.get_layer("conv4_block3_2_conv").kernel
    if changed:
        kernel.assign(kernel.numpy().swapaxes(0, 1))
    x = np.random.default_rng(0).random((8, 128, 128, 3), "float32")
    began = time.time()
    if compared:
        found = [(each.layer, each.cause) for each in tfinspect.compare(model, other, x).findings]
        assert found == [("conv4_block3_2_conv", "weight")] * changed, found
    else:
        model.predict(x, verbose=0)
        other.predict(x, verbose=0)
    finish(began)


def main(rounds=ROUNDS):
    for pair in ("differ", "agree"):
        run = partial(in_new_process, __name__, pair)
        side_by_side(f"Two ResNet-50s that {pair}", "first predict", "compare", run, rounds)


if __name__ == "__main__":
    measure(sys.argv[2] == "compare", sys.argv[1] == "differ")
