"""`python -m tfinspect`, in real processes."""

import json
import signal
import subprocess
import sys

import pytest

import tfinspect

TRAIN = """
import os, sys
assert "tensorflow" not in sys.modules
os.environ["TF_USE_LEGACY_KERAS"] = sys.argv[2]
import numpy as np, tensorflow as tf
keras = tf.keras
assert ("tf_keras" in keras.Model.__module__) == (sys.argv[2] == "1")
x = np.ones((32, 4), "float32")
x[19, 2] = float(sys.argv[1])
model = keras.Sequential([keras.layers.Lambda(lambda x: tf.math.log(x)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, np.ones((32, 1)), batch_size=8, shuffle=False, verbose=0)
"""
REPORT = """
import json, sys
print(json.dumps([sys.argv, sys.path, __name__, __file__, sys.modules["__main__"].__file__]))
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, script=""):
        (tmp_path / "src").mkdir(exist_ok=True)
        (tmp_path / "src/train.py").write_text(script)
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_fault_gives_status_1_and_a_run_that_can_be_printed(python):
    options = ["--save-to", "my run", "--memory=64MiB", "--steps", "1"]
    done = python("-m", "tfinspect", *options, "src/train.py", "-1", "0", script=TRAIN)
    assert done.returncode == 1
    assert done.stderr.count("NaN in fit, step 2") == 1
    shown = python("-m", "tfinspect", "my run")
    assert shown.returncode == 0
    assert "sample 19" in shown.stdout
    assert "train.py" in shown.stdout


def test_sigterm_leaves_a_verdict_and_a_saved_run(python, tmp_path):
    ending = "keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: os.kill(os.getpid(), 15))"
    script = TRAIN.replace("verbose=0", f"verbose=0, epochs=9, callbacks=[{ending}]")
    options = ["--on-error", "skip", "--save-to", "run"]
    done = python("-m", "tfinspect", *options, "src/train.py", "-1", "0", script=script)
    assert (done.returncode, done.stderr.count("NaN in fit")) == (-signal.SIGTERM, 1)
    assert "Skipped 1 of 4 steps" in done.stderr
    assert tfinspect.load(tmp_path / "run").skipped == (2,)


def test_a_healthy_script_that_chooses_keras_2_gives_status_0(python):
    done = python("-m", "tfinspect", "src/train.py", "1", "1", script=TRAIN)
    assert (done.returncode, done.stdout) == (0, "")
    assert "No errors" in done.stderr


@pytest.mark.parametrize("name", [["src/train.py"], ["-m", "src.train"]], ids=["file", "module"])
def test_the_script_sees_what_it_would_see_unwatched(python, name):
    arguments = [*name, "--help", "--", "--steps", "a b"]
    watched = python("-m", "tfinspect", "--no-stop", *arguments, script=REPORT)
    assert json.loads(watched.stdout) == json.loads(python(*arguments, script=REPORT).stdout)
    assert "watched nothing" in watched.stderr


@pytest.mark.parametrize(
    "script", ["def f():\n    1 / 0\nf()", "x = (", "raise SystemExit(3)", "exit('no data')"]
)
def test_the_traceback_and_the_status_are_the_scripts_own(python, script):
    plain = python("src/train.py", script=script)
    watched = python("-m", "tfinspect", "src/train.py", script=script)
    assert watched.returncode == plain.returncode != 0
    assert watched.stderr.partition("tfinspect watched nothing")[0] == plain.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["lost.py"], "no file lost.py"),
        (["--memory", "lots", "src/train.py"], "--memory 512MiB"),
        (["--on-error", "halt", "src/train.py"], "stop, continue, raise, skip"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(python, arguments, words):
    done = python("-m", "tfinspect", *arguments, script="print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
