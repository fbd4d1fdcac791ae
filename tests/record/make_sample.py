"""Saves a small failing run to the path given: `python tests/record/make_sample.py PATH`.

`version_1.tfinspect` beside this script was made that way. It stands for the files that people
already have, so a new format version gets a new file and the old one stays.
"""

import linecache
import sys

import keras
import numpy as np

import tfinspect

MODEL = """\
import keras
import tensorflow as tf


class HidePadding(keras.layers.Layer):
    def call(self, scores):
        return tf.where(scores > 0, scores, -float("inf"))


class Attend(keras.layers.Layer):
    def call(self, scores):
        return tf.nn.softmax(scores)


layers = [HidePadding(name="hide_padding"), Attend(name="attend")]
model = keras.Sequential(
    [keras.Input((3,), name="scores"), *layers, keras.layers.Dense(1, name="head")], name="net"
)
model.compile("sgd", "mse")
"""


def main(path):
    # Under a name of its own, the model's source brings no path of this machine into the file.
    linecache.cache["model.py"] = (len(MODEL), None, MODEL.splitlines(True), "model.py")
    keras.utils.set_random_seed(0)
    scope = {}
    exec(compile(MODEL, "model.py", "exec"), scope)
    x = np.tile(np.float32([1, 2, 0]), (8, 1))
    x[6] = 0
    with tfinspect.capture(save_to=path) as run:
        scope["model"].fit(x, np.ones(8), batch_size=4, shuffle=False, verbose=0)
    return run


if __name__ == "__main__":
    main(sys.argv[1])
