"""A real run that is saved here and opened elsewhere."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.record import make_sample
from tests.record.strategies import content
from tfinspect.record import NotKeptError

SAMPLE = Path(__file__).parent / "record" / "version_1.tfinspect"
WITHOUT_TENSORFLOW = """
import json, sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import tfinspect

run = tfinspect.load(sys.argv[1])
before = str(run)
run.ignored = "hide_padding"
found = [dump.tensor_name for dump in run.find(tfinspect.has_inf_or_nan)]
print(json.dumps([before, str(run), run.origin.layer, found]))
"""


def test_a_process_without_tensorflow_gets_the_same_findings(tmp_path):
    run = make_sample.main(tmp_path / "nan.tfinspect")
    before = str(run)
    assert run.origin.layer == "hide_padding"
    run.ignored = "hide_padding"
    found = [dump.tensor_name for dump in run.find(tfinspect.has_inf_or_nan)]

    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, tmp_path / "nan.tfinspect"]
    elsewhere = subprocess.run(command, capture_output=True, text=True, check=False)
    assert elsewhere.returncode == 0, elsewhere.stderr
    assert json.loads(elsewhere.stdout) == [before, str(run), "attend", found]


def test_a_file_of_version_1_still_loads():
    run = tfinspect.load(SAMPLE)
    assert tfinspect.last() is run
    origin = run.origin
    assert (origin.layer, origin.step, origin.file, origin.line) == (
        "hide_padding",
        1,
        "model.py",
        7,
    )
    run.ignored = "hide_padding"
    origin = run.origin
    assert (origin.op_type, origin.rows, origin.samples) == ("Softmax", (2,), (6,))
    assert np.isnan(origin.dump.get_tensor()).all(axis=1).tolist() == [False, False, True, False]
    assert origin.recorded.batch[0][2].tolist() == [0, 0, 0]
    with pytest.raises(NotKeptError, match="saved run has no model"):
        run.restore()


def test_tensorflows_dtypes_round_trip(tmp_path):
    @tf.function
    def mixed(x, words):
        casts = [tf.cast(x, dtype) for dtype in ("bfloat16", "float16", "complex64", "uint8")]
        total = tf.TensorArray(x.dtype, 2).unstack(x).stack()
        return casts, total, x > 1, tf.strings.upper(words)

    watched = tfinspect.watch(mixed)
    watched(tf.constant([1.0, 2.0]), tf.constant([b"a\x00", "é".encode()]))
    watched.run.save(tmp_path / "run")
    loaded = tfinspect.load(tmp_path / "run")
    assert content(loaded.source) == content(watched.run.source)
    dtypes = {dump.get_tensor().dtype.name for dump in loaded.find(lambda dump, tensor: True)}
    assert dtypes >= {"bfloat16", "float16", "complex64", "uint8", "bool", "object"}


def test_a_small_budget_keeps_the_origin_and_says_what_it_left_out(tmp_path):
    layers = [
        keras.Input((2,)),
        keras.layers.Lambda(tf.math.log, name="log"),
        keras.layers.Dense(512, name="wide"),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    x = np.float32([[1, 2], [3, -4]])
    with tfinspect.capture(memory=2000, ignore="wide") as run:
        model.fit(x, np.ones(2), shuffle=False, verbose=0)
    run.save(str(tmp_path / "run"))

    loaded = tfinspect.load(str(tmp_path / "run"))
    assert (loaded.ignored, loaded.findings) == (("wide",), run.findings)
    np.testing.assert_equal(loaded.origin.dump.inputs[0].get_tensor(), x)
    loaded.ignored = ()
    assert loaded.find(tfinspect.has_inf_or_nan)
    with pytest.raises(NotKeptError, match="was not kept in this saved run"):
        loaded.find(lambda dump, tensor: tensor.shape == (2, 512) and tensor.any())


def test_save_to_saves_when_the_call_raises(tmp_path):
    def fail(batch, logs):
        if batch == 1:
            raise KeyError("mine")

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    failing = keras.callbacks.LambdaCallback(on_train_batch_end=fail)
    with pytest.raises(KeyError, match="mine"), tfinspect.capture(save_to=tmp_path / "run"):
        model.fit(np.ones((8, 2)), np.ones(8), batch_size=2, callbacks=[failing], verbose=0)
    (call,) = tfinspect.load(tmp_path / "run").calls
    assert (call.raised, call.step_count) == ("KeyError", 2)
