"""`retry` and `restore(into=...)` give a recorded step's state to another model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import tfinspect
from tests.models import Apply, assert_identical, data, fit, spoilt, state, watched_fit, where
from tfinspect.experiment import pairing
from tfinspect.record import NotKeptError


def safe_log(x):
    return keras.ops.log(keras.ops.maximum(x, 0.01))


def build(log=keras.ops.log, *more, units=4, optimizer="adam", **options):
    """Its layers are numbered anew each time."""
    middle = layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(units)
    stack = [keras.Input((4,)), Apply(log, name="log"), *middle, *more, layers.Dense(1)]
    model = keras.Sequential(stack)
    model.compile(optimizer, "mse", **{"jit_compile": False, **options})
    return model


@pytest.fixture(params=["live", "loaded"])
def broken(request, tmp_path):
    """The run of a fit that failed in step 9, and the state from before that."""
    model, path = build(), tmp_path / "nan.tfinspect"
    run = watched_fit(model, *spoilt(75, 96), {"save_to": path})
    return run if request.param == "live" else tfinspect.load(path), state(model)


def test_it_tells_a_fix_from_none_and_leaves_the_model_alone(broken):
    run, _ = broken
    again, mended = build(), build(safe_log)
    mended.optimizer.build(mended.trainable_weights)
    before = state(mended)
    assert where(run.retry(again).origin) == where(run.origin) == (9, "forward", "log", "Log", (3,))
    proof = run.retry(mended)
    assert proof.origin is None
    assert str(proof).startswith("This step is now finite")
    assert [step.number for step in proof.steps] == [9]
    assert_identical(state(mended), before)


def test_training_resumes_exactly_where_it_broke(broken):
    run, before = broken
    mended, (x, y) = build(safe_log), spoilt(75, 96)
    run.restore(into=mended)
    assert_identical(state(mended), before)
    fit(mended, x[72:], y[72:])
    keras.utils.set_random_seed(0)
    never_broken = build(safe_log)
    fit(never_broken, x, y)
    assert_identical(state(mended), state(never_broken))


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("mixed_bfloat16", {}),
        ("float32", {"jit_compile": True}),
        ("float32", {"run_eagerly": True}),
    ],
)
def test_across_a_change_of_policy_or_compilation(broken, policy, options):
    run, before = broken
    keras.mixed_precision.set_global_policy(policy)
    assert where(run.retry(build(**options)).origin) == where(run.origin)
    mended = build(safe_log, **options)
    assert run.retry(mended).origin is None
    run.restore(into=mended)
    assert_identical(mended.get_weights()[0], before[0])


def test_a_new_variable_keeps_its_value_and_is_named(broken):
    run, before = broken
    mended = build(safe_log, layers.PReLU("ones", name="extra"))
    with pytest.warns(UserWarning, match='no match for "[^"]*extra/alpha"'):
        run.restore(into=mended)
    assert mended.get_layer("extra").alpha.numpy().tolist() == [1] * 4
    assert_identical(mended.get_weights()[0], before[0])


def test_a_model_that_does_not_fit_is_refused_untouched(broken):
    run, _ = broken
    wider = build(units=5)
    before = wider.get_weights()
    message = rf'"{wider.layers[4].kernel.path}" has the shape \(4, 5\), but .* has \(4, 4\)'
    with pytest.raises(ValueError, match=message):
        run.restore(into=wider)
    with pytest.raises(ValueError, match=message):
        run.retry(wider)
    assert_identical(wider.get_weights(), before)
    with pytest.raises(TypeError, match="needs a Keras model"):
        run.retry("model")


def test_a_lower_learning_rate_is_part_of_the_fix(broken):
    slower = build(optimizer=keras.optimizers.Adam(1e-5))
    broken[0].restore(into=slower)
    assert float(slower.optimizer.learning_rate) == pytest.approx(1e-5)
    assert int(slower.optimizer.iterations) == 9


def test_a_rare_draw_is_drawn_again():
    def jitter(x):
        return tf.math.log(x * (1 + 0.33 * tf.random.normal(tf.shape(x))))

    run = watched_fit(build(jitter), *data(), epochs=200)
    assert where(run.retry(build(jitter)).origin) == where(run.origin)


def test_a_bad_index_in_a_prediction():
    def embedding(size):
        return keras.Sequential([keras.Input((1,)), Apply(size), layers.Embedding(3, 2)])

    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        embedding(tf.identity).predict(np.array([[0], [7]]), verbose=0)
    assert [f.rows for f in run.retry(embedding(tf.identity)).findings] == [(1,)]
    assert run.retry(embedding(lambda ids: ids % 3)).findings == []


def test_a_state_that_was_too_large_to_save_says_what_would_keep_it(tmp_path):
    watched_fit(build(), *spoilt(), {"save_to": tmp_path / "run", "memory": 100})
    with pytest.raises(NotKeptError, match=r"did not fit.*--memory 1MiB"):
        tfinspect.load(tmp_path / "run").retry(build())


def numbered(kind, number):
    return f"{kind}_{number}" if number else kind


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["dense", "conv2d", "block/dense"]), min_size=1, max_size=14),
    st.integers(0, 12),
    st.randoms(),
)
def test_a_rebuilt_models_variables_are_paired_by_position(kinds, offset, random):
    def paths(first):
        names = [numbered(kind, first + kinds[:i].count(kind)) for i, kind in enumerate(kinds)]
        weights = [f"{numbered('net', first)}/{name}/kernel" for name in names]
        return weights + [f"adam/{path.replace('/', '_')}_momentum" for path in weights]

    old, new = paths(0), paths(offset)
    shuffled = dict.fromkeys(random.sample(old, len(old)), (4, 4))
    classes = "Net", "Block", "Dense", "Conv2D"
    pairs = pairing.pair_variables(shuffled, dict.fromkeys(new, (4, 4)), classes, new)
    assert pairs == dict(zip(new, old, strict=True))


def paired(theirs, own):
    """Layers by name, each with a kernel of the shape that its name's length gives."""
    shapes = [
        {f"net/{name}/kernel": (len(name.split("_")[0]),) for name in names.split()}
        for names in (theirs, own)
    ]
    pairs = pairing.pair_variables(*shapes, ["Dense"], shapes[1])
    return " ".join(pairs[path].split("/")[1] if path in pairs else "-" for path in shapes[1])


@pytest.mark.parametrize(
    ("theirs", "own", "partners"),
    [
        ("hidden_1 hidden_2 hidden_3", "hidden_2 hidden_3", "hidden_2 hidden_3"),
        ("hidden_1 hidden_2 out", "hidden_2 out hidden_3", "hidden_2 out hidden_1"),
        ("dense_2 dense_3 dense_4", "dense dense_1 dense_2", "dense_2 dense_3 dense_4"),
        ("dense dense_1 dense_2", "dense dense_2", "dense dense_2"),
        ("first out", "other widest out", "first - out"),
    ],
)
def test_layers_are_paired_by_path_then_by_keras_numbers_then_by_shape(theirs, own, partners):
    assert paired(theirs, own) == partners


def test_two_pairings_that_fit_are_refused_and_named():
    with pytest.raises(ValueError, match=r'"net/dense_3" could be "net/dense" or "net/dense_1"'):
        paired("dense dense_1 dense_2", "dense_3 dense_4")


def test_each_retry_sees_the_code_as_it_is_then():
    floor = [0.0]
    model = build(lambda x: keras.ops.log(keras.ops.maximum(x, floor[0])))
    run = watched_fit(model, *spoilt())
    floor[0] = 0.01
    assert run.retry(model).origin is None
    floor[0] = 0.0
    assert run.retry(model).origin is not None


def test_a_new_model_with_a_train_step_and_no_call_takes_the_weights():
    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.net = layers.Dense(1, name="inner")
            self.compile("adam")

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.net(tf.math.log(x)))
            self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
            return {"size": loss}

    broken, fresh = Trainer(), Trainer()
    watched_fit(broken, spoilt()[0]).restore(into=fresh)
    assert_identical(state(fresh), state(broken))
