"""How many copies of a large model's state a healthy watched fit adds, in memory and on disk."""

import contextlib
import json
import resource
import sys
from functools import partial

from tests.benchmarks.sides import in_new_process

ROWS, WIDTH, UNITS, SAMPLES = 1_000_000, 128, 5000, 640
MEBIBYTES = {"embedding, SGD": ROWS * WIDTH * 4 / 2**20, "dense, Adam": UNITS**2 * 12 / 2**20}


def compiled(name):
    """The model and its inputs."""
    import keras
    import numpy as np

    rng = np.random.default_rng(0)
    if name == "dense, Adam":
        large, x = keras.layers.Dense(UNITS), rng.normal(size=(SAMPLES, UNITS)).astype("float32")
    else:
        large, x = keras.layers.Embedding(ROWS, WIDTH), rng.integers(ROWS, size=(SAMPLES, 1))
    model = keras.Sequential(
        [keras.Input(x.shape[1:], dtype=x.dtype.name), large, keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.get(name.split()[-1]), "mse")
    model.optimizer.learning_rate = 1e-6
    return model, x


def one_fit(name, watched):
    import numpy as np
    import psutil

    import tfinspect
    from tests.benchmarks.growth import resident

    model, x = compiled(name)
    model.fit(x[:32], np.ones(32), verbose=0)
    for slot in model.optimizer.variables[2:]:  # As a new optimizer has them.
        slot.assign(np.zeros(slot.shape, slot.dtype))
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # The peak starts anew, without that of building the model.
    written = psutil.Process().io_counters().write_chars
    with tfinspect.capture() if watched else contextlib.nullcontext():
        model.fit(x, np.ones(SAMPLES), verbose=0)
    written = psutil.Process().io_counters().write_chars - written
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, resident(), written / 2**20


def main():
    # oneDNN's allocator keeps what is freed, so the process would not show it.
    measured = partial(in_new_process, __name__, environment={"TF_ENABLE_ONEDNN_OPTS": "0"})
    print("Extra copies of the state | At the peak | After the call | Written to disk")
    for name, size in MEBIBYTES.items():
        plain = measured(name, "plain")
        for side in ("control", "watched"):
            extra = (own - base for own, base in zip(measured(name, side), plain, strict=True))
            cells = (f"{each / size:.2f}" for each in extra)
            print(" | ".join([f"{name}: {side}", *cells]), flush=True)


if __name__ == "__main__":
    print(json.dumps(one_fit(sys.argv[1], sys.argv[2] == "watched")))
