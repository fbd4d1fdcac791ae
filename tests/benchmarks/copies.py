"""How many copies of a large model's state a healthy watched fit adds: a 488 MiB embedding, SGD."""

import contextlib
import json
import os
import resource
import subprocess
import sys

ROWS, WIDTH = 1_000_000, 128
MEBIBYTES = ROWS * WIDTH * 4 / 2**20


def one_fit(watched):
    import keras
    import numpy as np
    import psutil

    import tfinspect
    from tests.benchmarks.growth import resident

    table = keras.layers.Embedding(ROWS, WIDTH, "zeros")
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    ids = np.random.default_rng(0).integers(ROWS, size=(1280, 1))
    model.fit(ids[:32], np.ones(32), verbose=0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # The peak starts anew, without that of building the model.
    written = psutil.Process().io_counters().write_chars
    with tfinspect.capture() if watched else contextlib.nullcontext():
        model.fit(ids, np.ones(1280), verbose=0)
    written = psutil.Process().io_counters().write_chars - written
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, resident(), written / 2**20


def main():
    def measured(side):
        command = [sys.executable, "-m", __name__, side]
        # oneDNN's allocator keeps what is freed, so the process would not show it.
        environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
        output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
        return json.loads(output.splitlines()[-1])

    plain = measured("plain")
    print("Extra copies of the state | At the peak | After the call | Written to disk")
    for side in ("control", "watched"):
        extra = (own - base for own, base in zip(measured(side), plain, strict=True))
        print(" | ".join([side, *(f"{each / MEBIBYTES:.2f}" for each in extra)]))


if __name__ == "__main__":
    print(json.dumps(one_fit(sys.argv[1] == "watched")))
