"""ResNet-50 with a division by zero in step 2: time and peak memory until the origin is known."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time

ROUNDS = 5


def three_steps(watched):
    import keras
    import numpy as np

    class PerHour(keras.Layer):
        def call(self, inputs):
            return inputs[0] / inputs[1]

    images, hours = keras.Input((128, 128, 3)), keras.Input((1,))
    features = keras.applications.ResNet50(False, None, pooling="avg")(images)
    rate = PerHour(name="per_hour")([features, hours])
    model = keras.Model([images, hours], keras.layers.Dense(10)(rate))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rng = np.random.default_rng(0)
    x = [rng.random((48, 128, 128, 3), "float32"), np.ones((48, 1), "float32")]
    x[1][37] = 0.0
    y = rng.integers(10, size=48)
    if not watched:
        # TensorFlow may pause for half a minute as `fit` returns. That must not flatter tfinspect.
        finishing = keras.callbacks.LambdaCallback(on_train_end=lambda logs: finish())
        model.fit(x, y, 16, shuffle=False, verbose=0, callbacks=[finishing])
    import tfinspect

    with tfinspect.capture() as run:
        model.fit(x, y, 16, shuffle=False, verbose=0)
    origin = run.origin
    assert (origin.step, origin.layer, origin.samples) == (2, "per_hour", (37,)), origin
    finish()


def finish():
    print(json.dumps([time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]), flush=True)
    os._exit(0)


def in_new_process(side):
    began = time.time()
    command = [sys.executable, "-m", __name__, side]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    ended, peak = json.loads(output.splitlines()[-1])
    return ended - began, peak / 2**20


def side_by_side(title, baseline, measured_side, in_new_process, rounds):
    """Print the baseline's time and peak memory, then those of the others against it."""
    results = {baseline: [], measured_side: [], "control": []}
    for number in range(rounds):
        for side in list(results)[:: -1 if number % 2 else 1]:
            results[side].append(in_new_process(side))
            print("{}: {:.1f} s, {:.2f} GiB".format(side, *results[side][-1]), file=sys.stderr)
    seconds, peak = map(statistics.median, zip(*results.pop(baseline), strict=True))
    print(f"{title}, {baseline} | {seconds:.1f} s | {peak:.2f} GiB")
    for side, measured in results.items():
        own_seconds, own_peak = map(statistics.median, zip(*measured, strict=True))
        print(f"{title}, {side} | {own_seconds / seconds:.2f} | {own_peak - peak:+.2f} GiB")


def main(rounds=ROUNDS):
    side_by_side("ResNet-50", "plain", "watched", in_new_process, rounds)


if __name__ == "__main__":
    three_steps(sys.argv[1] == "watched")
