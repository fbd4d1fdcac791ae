"""Two ResNet-50s with one changed weight: `compare` against the first `predict` of both."""

import json
import os
import resource
import subprocess
import sys
import time

from tests.benchmarks.resnet import side_by_side

ROUNDS = 5


def measure(compared):
    import keras
    import numpy as np

    import tfinspect

    model, other = (keras.applications.ResNet50(False, None, pooling="avg") for _ in range(2))
    other.set_weights(model.get_weights())
    kernel = other.get_layer("conv4_block3_2_conv").kernel
    kernel.assign(kernel.numpy().swapaxes(0, 1))
    x = np.random.default_rng(0).random((8, 128, 128, 3), "float32")
    began = time.perf_counter()
    if compared:
        (found,) = tfinspect.compare(model, other, x).findings
        assert (found.layer, found.cause) == ("conv4_block3_2_conv", "weight"), found
    else:
        model.predict(x, verbose=0)
        other.predict(x, verbose=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([time.perf_counter() - began, peak / 2**20]), flush=True)
    os._exit(0)


def in_new_process(side):
    command = [sys.executable, "-m", __name__, side]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main(rounds=ROUNDS):
    side_by_side("Two ResNet-50s", "first predict", "compare", in_new_process, rounds)


if __name__ == "__main__":
    measure(sys.argv[1] == "compare")
