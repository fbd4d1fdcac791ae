"""Every form of the magic, in a real kernel of today and in one as old as Colab's."""

import pytest

from tests.live_kernel import colab_environment, live_kernel

SLOW_TO_IMPORT = ("tensorflow", "keras", "ml_dtypes", "pandas", "ipywidgets")
SET_UP = """
import keras, numpy as np, tensorflow as tf, tfinspect

class Log(keras.layers.Layer):
    def call(self, x):
        return tf.math.log(x)

def build(layer=None):
    layers = [keras.Input((2,)), layer or Log(name="log"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    return model

def fit(x, layer=None, **options):
    return build(layer).fit(x, good[:, 0], batch_size=4, shuffle=False, verbose=0, **options)

good = np.full((12, 2), 2, "float32")
bad = good.copy()
bad[5, 1] = -1
"""


# One worker takes all the tests of a kernel, so that no other has to start it too.
HOSTS = [pytest.param(host, marks=pytest.mark.xdist_group(host)) for host in ("current", "colab")]


@pytest.fixture(scope="module", params=HOSTS)
def started(request, tmp_path_factory):
    old = request.param == "colab"
    environment = colab_environment(tmp_path_factory.mktemp("packages")) if old else {}
    with live_kernel(tmp_path_factory.mktemp("magic"), **environment) as kernel:
        kernel.run("%load_ext tfinspect\nimport sys, IPython")
        assert kernel.evaluate("IPython.__version__ == '7.34.0'") == old
        imported = kernel.evaluate(f"[name for name in {SLOW_TO_IMPORT} if name in sys.modules]")
        greeting = kernel.run("%tfinspect").text
        kernel.run(SET_UP)
        yield kernel, imported, greeting


@pytest.fixture
def kernel(started):
    return started[0]


def test_loading_imports_nothing_slow_and_says_how_to_begin(started):
    _, imported, greeting = started
    assert imported == []
    assert "no run yet" in greeting


def test_a_cell_shows_the_origin_at_its_own_line_and_gives_its_value(kernel):
    shown = kernel.run(
        "%%tfinspect\n"
        "\n"
        "class Root(keras.layers.Layer):\n"
        "    def call(self, x):\n"
        "        return tf.sqrt(x)\n"
        "history = fit(bad, Root(name='root'))\n"
        "'{epoch}.keras'"
    )
    assert shown.inspectors == 1
    assert f'Sqrt in layer "root", Cell [{shown.count}] line 5:  return tf.sqrt(x)' in shown.text
    assert shown.text.count("NaN in fit, step 1") == 1
    assert shown.value == "'{epoch}.keras'"
    assert kernel.evaluate("list(history.history)") == ["loss"]


def test_a_statement_keeps_its_line_and_its_value_can_be_assigned(kernel):
    shown = kernel.run(
        "a = 1\nkept = %tfinspect fit(bad, keras.layers.Lambda(lambda x: tf.sqrt(x)))"
    )
    assert f"Cell [{shown.count}] line 2" in shown.text
    assert kernel.evaluate("type(kept).__name__") == "History"


def test_the_bare_magic_shows_the_latest_run_again(kernel):
    kernel.run("%tfinspect fit(bad)")
    shown = kernel.run("%tfinspect")
    assert shown.inspectors == 1
    assert 'Log in layer "log"' in shown.text


def test_options_reach_the_run(kernel):
    kernel.run(
        "%%tfinspect --ignore log --no-stop --steps 2 --memory 1MiB --save-to 'my run'\nfit(bad)"
    )
    kernel.run("run = tfinspect.last()")
    assert kernel.evaluate("run.ignored, run.source.memory") == (("log",), 1 << 20)
    assert kernel.evaluate("run.calls[0].stopped, run.steps[-1].number") == (False, 2)
    assert kernel.evaluate("tfinspect.load('my run').origin == run.origin")


def test_code_runs_as_it_does_under_time(kernel):
    assert kernel.run("%tfinspect -1").value == "-1"
    assert kernel.run("%tfinspect 1 + 1;").value is None
    assert kernel.run("%%tfinspect\n1 + 1;  # quiet").value is None
    nested = kernel.run("%%tfinspect\nsaid = %sx echo hi\nhere = %pwd\nsaid[0], bool(here)")
    assert nested.value == "('hi', True)"
    assert "Wall time" in kernel.run("%%tfinspect\n%%time\n1").text
    assert kernel.run("def f(n):\n    m = %tfinspect n + 1\n    return m\nf(2)").value == "3"


def test_a_cell_without_a_keras_call_says_so(kernel):
    kernel.run("%tfinspect fit(bad)")
    shown = kernel.run("%%tfinspect\nanswer = 42")
    assert "nothing was watched" in shown.text.lower()
    assert "NaN" not in shown.text


def test_an_inner_watcher_has_the_run_that_is_shown(kernel):
    shown = kernel.run("%tfinspect fit(bad, callbacks=[tfinspect.Callback()])")
    assert shown.inspectors == 1
    assert any('Log in layer "log"' in text for text in shown.of_type("text/plain"))


@pytest.mark.parametrize("error", ["KeyError", "RuntimeError", "KeyboardInterrupt"])
def test_an_exception_passes_through_and_the_run_is_still_shown(kernel, error):
    shown = kernel.attempt(f"%%tfinspect\nbefore = '{error}'\nfit(bad)\nraise {error}('mine')")
    assert shown.error.ename == error
    assert "extension.py" not in "".join(shown.error.traceback)
    assert 'Log in layer "log"' in shown.text
    assert kernel.evaluate("before") == error


@pytest.mark.parametrize(
    ("first_line", "message"),
    [
        ("%%tfinspect --ignroe a", "Did you mean --ignore?"),
        ("%%tfinspect --ignore a b", "'b' is not an option"),
        ("%%tfinspect --on", "take no code"),
        ("%tfinspect --on --off", "--off takes no other options"),
        ("%%tfinspect --save-to .", "is a folder"),
        ("%tfinspect --ignore a", "need code to watch"),
    ],
)
def test_bad_usage_runs_nothing(kernel, first_line, message):
    shown = kernel.attempt(f"{first_line}\nran = True")
    assert message in shown.text
    assert kernel.evaluate("'ran' in globals()") is False


def test_a_syntax_error_runs_nothing_and_names_its_line(kernel):
    shown = kernel.attempt("%%tfinspect\nran = True\nfit(]")
    assert (shown.error.ename, shown.inspectors) == ("SyntaxError", 0)
    assert "line 3" in shown.error.evalue
    assert kernel.evaluate("'ran' in globals()") is False


@pytest.mark.parametrize("line", ["%tfinspect ran = True", "%tfinspect --on"])
def test_a_keras_that_cannot_be_watched_is_refused_with_the_reason(kernel, line):
    kernel.run("import keras; own = keras.backend.backend; keras.backend.backend = lambda: 'jax'")
    shown = kernel.attempt(line)
    kernel.run("keras.backend.backend = own")
    assert "UsageError: tfinspect watches Keras on TensorFlow only" in shown.text
    assert kernel.evaluate("'ran' in globals()") is False


def test_on_watches_every_call_and_shows_only_errors(kernel):
    kernel.run("%tfinspect --on\n%tfinspect --on --ignore log")
    assert kernel.run("fit(good); healthy = tfinspect.last()").inspectors == 0
    assert kernel.evaluate("healthy.calls[0].step_count, healthy.ignored") == (3, ("log",))
    shown = kernel.run("fit(bad); failed = tfinspect.last()")
    assert shown.inspectors == 1
    assert "NaN in fit, step 1" in shown.text
    assert kernel.run("%tfinspect fit(bad)").inspectors == 1
    assert "is off" in kernel.run("%tfinspect --off\nlatest = tfinspect.last()").text
    assert kernel.run("fit(bad);").inspectors == 0
    assert kernel.evaluate("tfinspect.last() is latest and failed is not healthy")
    assert "was not on" in kernel.run("%tfinspect --off").text


def test_on_outlasts_a_reload_and_an_unload_says_that_it_ends(kernel):
    kernel.run("%tfinspect --on --ignore log\n%reload_ext tfinspect")
    assert kernel.run("fit(bad);").inspectors == 1
    assert kernel.evaluate("tfinspect.last().ignored") == ("log",)
    assert "is off" in kernel.run("%unload_ext tfinspect").text
    assert "was not on" in kernel.run("%load_ext tfinspect\n%tfinspect --off").text


@pytest.fixture
def on(kernel):
    kernel.run("%tfinspect --on --save-to on.tfinspect")
    yield kernel
    kernel.run("%tfinspect --off")


def test_on_keeps_a_saved_fault_from_later_runs_that_have_none_of_their_own(on):
    saved = "(lambda run: (run.calls[0].kind, bool(run.origin)))(tfinspect.load('on.tfinspect'))"
    on.run("model = fit(good).model")
    assert on.evaluate(saved) == ("fit", False)
    on.run("fit(bad); model.evaluate(good, good[:, 0], verbose=0)")
    on.run("model.weights[0].assign(good[:2, :1] * np.nan); model.predict(good, verbose=0);")
    assert on.evaluate(saved) == ("fit", True)
    on.run("build().predict(bad, verbose=0);")
    assert on.evaluate(saved) == ("predict", True)


def test_on_counts_a_loop_of_faulty_predictions_in_one_inspector(on):
    on.run("model = fit(good).model; trained = tfinspect.last()")
    shown = on.run("for _ in range(15):\n    model.predict(bad, verbose=0)")
    assert shown.inspectors == 1
    assert "(15 times)" in shown.of_type("text/html")[0]
    assert on.evaluate("trained in tfinspect.history.recent().values()")
    assert on.run("model.predict(bad, verbose=0);").inspectors == 1


def test_on_saves_the_final_verdict_of_a_loop_of_batches(on):
    shown = on.run("model = build()\nfor _ in range(5): model.predict_on_batch(bad)")
    assert shown.inspectors == 1
    assert "(5 times)" in shown.of_type("text/html")[0]


@pytest.mark.parametrize("magic", ["%%tfinspect\n", ""])
@pytest.mark.parametrize(
    "call", ["fit({}, callbacks=[callback]);", "for _ in range(3): logged(tf.constant({}))"]
)
def test_a_watcher_from_an_earlier_cell_shows_its_error(on, magic, call):
    on.run("callback, logged = tfinspect.Callback(), tfinspect.watch(tf.function(Log()))")
    on.run(call.format("good"))
    on.run("fit(good);")
    shown = on.run(magic + call.format("bad"))
    assert shown.inspectors == 1
    assert shown.text.count("NaN in") == 1
    assert on.evaluate("tfinspect.last().origin.op_type") == "Log"
    assert on.run(magic + call.format("bad")).inspectors == 1
    assert "Nothing was watched" not in on.run(magic + call.format("good")).text
