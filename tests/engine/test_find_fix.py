"""`Run.find_fix`: which edits are proposed, which are turned down, and what is left behind."""

import ast
import gc
import itertools
import linecache
import subprocess
import sys
import textwrap
import weakref
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from IPython.core.compilerop import CachingCompiler

import tfinspect
from tfinspect.causes.edits.formulas import stable_forms
from tfinspect.causes.edits.source import Script
from tfinspect.causes.edits.spelling import Spelling

pytestmark = pytest.mark.xdist_group("find-fix")

IMPORTS = "import keras\nimport tensorflow as tf\nfrom keras import layers\n"
X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = (X[:, :1] > 0).astype("float32")
WITH_ZEROS = np.where(np.arange(16)[:, None] == 10, 0, X).astype("float32")
_cells = itertools.count(1000)


def cell(source, imports=IMPORTS):
    """Run source as IPython does: known only to `linecache`, and one statement at a time."""
    text = imports + textwrap.dedent(source)
    file, names = CachingCompiler().cache(text, next(_cells)), {"__name__": "__main__"}
    keras.utils.set_random_seed(0)
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), file, "exec"), names)
    return SimpleNamespace(**names, file=file, names=names)


def failed_fit(model, x=WITH_ZEROS, y=Y):
    with tfinspect.capture() as run:
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    assert run.origin is not None
    return run


def applied(edit):
    lines, before = "".join(linecache.getlines(edit.file)).split("\n"), edit.before.split("\n")
    assert lines[edit.line - 1 :][: len(before)] == before
    lines[edit.line - 1 : edit.line - 1 + len(before)] = edit.after.split("\n")
    return "\n".join(lines)


LENGTH = """
class Length(layers.Layer):
    @tf.function
    def call(self, x):
        return tf.sqrt(  # größe
            tf.reduce_sum(x * x, axis=-1, keepdims=True)
        )

def build():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, use_bias=False), Length()])
    model.compile("sgd", "mse")
    return model
"""


@pytest.fixture(scope="module")
def length():
    user = cell(LENGTH)
    user.model = user.build()
    user.run = failed_fit(user.model, y=Y + 1)
    user.weights, user.code = user.model.get_weights(), user.Length.call.python_function.__code__
    user.edit = user.run.find_fix()
    user.latest = tfinspect.last()
    return user


@pytest.fixture(scope="module", autouse=True)
def other_tests_hidden():
    """A search finds functions through the collector. It is to see only those of these tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def prompt_collection():
    """Unlike conftest's it freezes nothing, which would hide the functions of `length` too."""
    gc.collect()


def test_an_edit_to_a_compiled_method_over_several_lines_cures_the_fit(length):
    edit = length.edit
    assert (edit.file, edit.line, length.run.why_no_fix) == (length.file, 9, None)
    assert edit.after.strip() == "tf.maximum(tf.reduce_sum(x * x, axis=-1, keepdims=True), 1e-12)"
    assert str(edit).split("\n")[1:] == [f"-{edit.before}", f"+{edit.after}", edit.checked]
    for claim in ("healthy rows give the same", "extremes", "30 more steps"):
        assert claim in edit.checked
    mended = cell(applied(edit), imports="").build()
    assert np.isfinite(mended.train_on_batch(WITH_ZEROS[8:], Y[8:] + 1))
    assert all(np.isfinite(weight).all() for weight in mended.get_weights())


def test_a_search_leaves_the_model_its_code_and_the_latest_run_as_they_were(length):
    assert length.latest is length.run
    assert length.Length.call.python_function.__code__ is length.code
    assert all(map(np.array_equal, length.weights, length.model.get_weights()))
    assert not [name for name in linecache.cache if name.startswith("<edit")]
    assert length.run.retry(length.model).origin is not None


def test_an_interrupt_in_the_middle_of_a_trace_takes_the_edit_out(length, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    call = type(length.Length.call)._call
    monkeypatch.setattr("tfinspect.api.fixes._Steps.traced_with_edit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        length.run.find_fix()
    assert length.Length.call.python_function.__code__ is length.code
    assert type(length.Length.call)._call is call


def test_a_loaded_run_needs_a_model_and_says_so(length, tmp_path, capsys):
    length.run.save(tmp_path / "run")
    loaded = tfinspect.load(tmp_path / "run")
    assert loaded.find_fix() is None
    assert "pass it to find_fix" in loaded.why_no_fix
    assert loaded.why_no_fix in capsys.readouterr().err
    assert loaded.find_fix(length.build()).after == length.edit.after


def test_a_line_that_has_changed_since_the_run_is_not_edited(length, monkeypatch):
    size, _, lines, name = linecache.cache[length.file]
    monkeypatch.setitem(linecache.cache, length.file, (size, None, ["\n", *lines], name))
    assert "has changed since the run" in length.run.search_fix().reason


def test_the_step_of_a_dropped_function_is_mended_and_its_model_is_not_kept_alive():
    user = cell("""
        def train(model, x, y):
            @tf.function
            def step(x, optimizer, *, y):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(y * model(x) ** 2)
                    loss /= tf.reduce_sum(y)
                weights = model.trainable_weights
                optimizer.apply(tape.gradient(loss, weights), weights)
                return loss

            optimizer = keras.optimizers.SGD()
            for labels in (y, 0 * y):
                step(x, optimizer, y=labels)
    """)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    with tfinspect.capture() as run:
        user.train(model, X, Y)
    gc.collect()
    assert run.find_fix().after.strip() == "loss = tf.math.divide_no_nan(loss, tf.reduce_sum(y))"
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert "no longer exists" in run.search_fix().reason


def test_one_of_two_lambdas_is_edited_for_a_prediction_in_keras_2():
    source = """
        pair = [layers.Lambda(lambda v: v * v), layers.Lambda(lambda v: v / K.sum(v, 1, True))]
        model = keras.Sequential([keras.Input((3,)), *pair])
    """
    user = cell(source, "import tf_keras as keras\nfrom tf_keras import backend as K, layers\n")
    with tfinspect.capture() as run:
        user.model.predict(WITH_ZEROS, verbose=0)
    edit = run.find_fix()
    assert edit.after == edit.before.replace(
        "K.sum(v, 1, True)", "K.maximum(K.sum(v, 1, True), 1e-7)"
    )
    assert "values that are valid" in edit.checked


def test_an_epsilon_is_edited_where_the_layer_is_made():
    user = cell("""
        norm = layers.LayerNormalization(epsilon=0.0)
        model = keras.Sequential([keras.Input((3,)), norm])
    """)
    with tfinspect.capture() as run:
        user.model.predict(WITH_ZEROS, verbose=0)
    assert run.find_fix().after == "norm = layers.LayerNormalization(epsilon=1e-7)"
    assert user.norm.epsilon == 0


def test_a_layer_that_overflows_in_half_precision_gets_a_dtype(length):
    """`length` is a decoy: its source makes a `Dense(2)` too, but one without a bias."""
    user = cell("""
        wide = layers.Dense(2, kernel_initializer="ones", dtype="mixed_float16", name="wide")
        model = keras.Sequential([keras.Input((3,)), wide, layers.Dense(2)])
    """)
    with tfinspect.capture() as run:
        user.model.predict(np.where(WITH_ZEROS == 0, 3e4, X), verbose=0)
    assert 'dtype="float32", name="wide"' in run.find_fix().after
    assert user.wide.compute_dtype == "float16"


CROSS_ENTROPY = """
def loss(y, z):
    p = tf.sigmoid(z)
    return -tf.reduce_mean(y * tf.math.log(p) + (1 - y) * tf.math.log(1 - p), axis=-1)

model = keras.Sequential([keras.Input((3,)), layers.Dense(1, kernel_initializer="ones")])
model.compile("sgd", loss)
"""


def test_a_stable_form_comes_first_but_not_where_it_hides_bad_labels():
    x = np.where(np.arange(16)[:, None] == 10, 8, X).astype("float32")
    model = cell(CROSS_ENTROPY).model
    edit = failed_fit(model, x).find_fix()
    assert edit.after.count("log_sigmoid") == 2
    assert "p =" in edit.before
    assert "p =" not in edit.after
    assert "float64" in edit.checked

    model = cell(CROSS_ENTROPY).model
    run = failed_fit(model, x, 16 * Y)
    assert run.find_fix() is None
    assert "label" in run.why_no_fix.lower()

    retried = run.retry(cell(applied(edit), imports="").model)
    assert repr(retried).startswith("This step is now finite, but has")
    assert retried.findings[0].kind == "label_mismatch"


def test_a_stable_form_is_found_where_even_float64_fails():
    user = cell("model = keras.Sequential([layers.Lambda(lambda v: tf.math.log(1 + tf.exp(v)))])")
    with tfinspect.capture() as run:
        user.model.predict(np.float32([[80], [1000]]), verbose=0)
    assert "lambda v: tf.nn.softplus(v)" in run.find_fix().after


def test_a_nan_in_the_data_gets_no_edit(length):
    model = length.build()
    with tfinspect.capture() as run:
        model.predict(np.where(WITH_ZEROS == 0, np.nan, X), verbose=0)
    assert run.search_fix() == (None, run.why_no_fix)
    assert "data is not finite" in run.why_no_fix


def test_a_guard_that_changes_healthy_rows_or_leaves_huge_results_is_turned_down():
    user = cell("model = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda v: v**-0.5)])")
    with tfinspect.capture() as run:
        user.model.predict(np.abs(WITH_ZEROS), verbose=0)
    assert "far above its usual size" in run.search_fix().reason
    with tfinspect.capture() as run:
        user.model.predict(np.abs(WITH_ZEROS) * 1e-14, verbose=0)
    assert "healthy rows change" in run.search_fix().reason


FORMULAS = [
    "tf.math.log(tf.nn.softmax(z, axis=-1) + 1e-12)",
    "p = ops.sigmoid(z); q = 1.0 - p; ops.log(q)",
    "z = tf.sigmoid(z); tf.math.log(z + 1e-12) + 2 * tf.math.log(1 - z)",
    "K.log(K.softmax(z))",
    "K.log(1 - K.sigmoid(z))",
    "tf.math.log(1 / (1 + tf.exp(-z)))",
    "2 * tf.math.log(tf.exp(z) + 1)",
    "ops.log1p(ops.exp(z))",
    "tf.math.log(tf.reduce_mean(tf.exp(z), axis=1))",
    "e = tf.exp(z); e / tf.reduce_sum(e, axis=-1, keepdims=True)",
    "ops.log(ops.exp(z) + ops.exp(-z))",
    "-tf.math.log(tf.exp(z) + tf.exp(2 * z))",
    "tf.math.log(1 - tf.tanh(z) ** 2)",
    "tf.math.log(tf.exp(z * z) - 1)",
    "tf.math.log(tf.math.cosh(z))",
    "tf.exp(z) / (1 + tf.exp(z))",
    "(tf.exp(z) - tf.exp(-z)) / (tf.exp(z) + tf.exp(-z))",
    "tf.math.log(tf.reduce_prod(tf.sigmoid(z), axis=-1))",
]


def rewritten(formula):
    """The function that returns a formula, before and after its rewriting, and its new text."""
    *assignments, result = formula.split("; ")
    body = "".join(f"    {line}\n" for line in (*assignments, f"return {result}"))
    libraries = {"tf": tf, "ops": keras.ops, "K": tf_keras.backend}
    names = {name: module for name, module in libraries.items() if f"{name}." in formula}
    script = Script(CachingCompiler().cache(f"def f(z):\n{body}", next(_cells)))
    text = script.changed(stable_forms(Spelling(script, names), ast.walk(script.tree)))
    old, new = dict(names), dict(names)
    exec(script.text, old)
    exec(text, new)
    return old["f"], new["f"], text


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_stable_form_gives_the_same_numbers_and_stays_finite(formula):
    old, new, text = rewritten(formula)
    z, far = tf.constant(X), tf.constant([[-300.0, 300.0, 1.0]])
    np.testing.assert_allclose(new(z), old(z), rtol=2e-3, atol=1e-4, err_msg=text)
    assert np.isfinite(new(far)).all(), text
    assert not np.allclose(old(far), new(far))


def test_a_log_is_taken_before_its_logits_are_overwritten():
    text = rewritten("p = tf.sigmoid(z); z = 2 * z; tf.math.log(p) + z")[2]
    assert (
        text
        == "def f(z):\n    log_p = tf.math.log_sigmoid(z)\n    z = 2 * z\n    return log_p + z\n"
    )


def test_the_command_line_prints_an_edit_for_a_model_that_the_script_has_dropped(tmp_path):
    script = tmp_path / "train.py"
    text = f"{IMPORTS}{LENGTH}build().fit(tf.eye(4, 3), tf.ones((4, 1)), verbose=0)\n"
    script.write_text(text := f"{text}import gc; gc.collect()\n", "utf-8")
    command = [sys.executable, "-m", "tfinspect", "--find-fix", str(script)]
    ended = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert "found a fix, in train.py line 9:\n-" in ended.stderr
    assert (ended.returncode, script.read_text("utf-8")) == (1, text)
