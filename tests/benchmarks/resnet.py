"""ResNet-50 with a division by zero in step 2: time and peak memory until the origin is known."""

import sys
from functools import partial

from tests.benchmarks.sides import finish, in_new_process, side_by_side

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


def main(rounds=ROUNDS):
    side_by_side("ResNet-50", "plain", "watched", partial(in_new_process, __name__), rounds)


if __name__ == "__main__":
    three_steps(sys.argv[1] == "watched")
