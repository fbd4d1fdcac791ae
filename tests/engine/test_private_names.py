"""If one of these fails, a release of TensorFlow or Keras has moved a private name."""

import inspect
import warnings

import keras
import pytest
import tensorflow as tf
import tf_keras

import tfinspect
from tests.models import Apply, assert_identical, data, fit, net, state
from tfinspect.private import keras_private, tf_private

pytestmark = pytest.mark.xdist_group("private-names")


def test_keras_still_keeps_its_step_where_we_look():
    model = net()
    model.make_train_function()
    compiled = tf.types.experimental.PolymorphicFunction
    assert isinstance(keras_private.one_step(model.train_function), compiled)
    assert isinstance(keras_private.many_steps(model.train_function), compiled)
    assert keras_private.is_inner_model(model._functional, model)


@pytest.mark.parametrize(
    "name", [keras_private.AFTER_LAST_BATCH, keras_private.VALIDATION_FLAG, "for epoch in"]
)
def test_keras_fit_still_uses(name):
    assert name in inspect.getsource(keras.Model.fit)


def test_tensorflow_still_names_the_op_it_differentiates():
    landmarks = tf_private.landmarks()
    assert {"attr_tuple", "op_name"} <= set(landmarks.tape_gradient_of_op.co_varnames)
    for code in landmarks.graph_gradient_of_op:
        assert "op" in code.co_varnames + code.co_cellvars


def test_tensorflow_still_lets_us_call_a_trace_by_name():
    function, x = tf.function(lambda x: {"twice": 2 * x}), tf.constant([1.0, 2.0])
    seen = []
    with tf_private.observing_traces(seen.append, lambda attrs, outputs: None):
        concrete = tf_private.concrete_for(function, (x,), {})
    assert "Mul" in [op.type for op in seen]
    inputs = tf_private.flat_arguments(function, concrete, (x,), {})
    outputs = tf_private.call_function(tf_private.function_name(concrete), inputs, 1, concrete)
    assert tf_private.view(tf_private.results_packer(concrete)(outputs)["twice"]).tolist() == [2, 4]
    tf_private.redirect(concrete, lambda flat: flat)
    assert function(x)["twice"].numpy().tolist() == [1, 2]


def noisy(x):
    return x + tf.random.normal(tf.shape(x))


def plain_fit(**options):
    model = net(Apply(noisy), Apply(tf.function(tf.tanh)), **options)
    return model, lambda: fit(model, *data())


def fit_after_an_unwatched_one():
    model, train = plain_fit()
    train()
    return model, train


def custom_loop():
    model = net()
    add = tf.function(lambda x: model.weights[0].value.assign_add(tf.reduce_mean(x, 0)[:, None]))
    step = tfinspect.watch(add)
    return model, lambda: [step(x) for x in (data()[0][:4], data()[0][4:8])]


def seeded_loop():
    """On older Keras a seeded fit keeps to Keras's own trace, so only this redirects one."""
    step = tfinspect.watch(tf.function(noisy))
    return net(), lambda: step(tf.ones(4))


def predictions_in_groups():
    model = net(steps_per_execution=2)
    return model, lambda: model.predict(data()[0], batch_size=8, verbose=0)


def own_step(wrap):
    model, x = net(), tf.constant(data()[0])

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    step()
    return model, lambda: (step(), step())


def fit_of_keras_2():
    tf_keras.utils.set_random_seed(0)
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, lambda: fit(model, *data())


def fit_in_keras_loop():
    """With no draw in it, the step stays inside Keras's compiled loop."""
    model = net(steps_per_execution=2)
    return model, lambda: fit(model, *data())


def recurrent_fit():
    """Its loop is long enough to be replayed at full speed, in the search for warnings."""
    model = net(keras.layers.RepeatVector(20), keras.layers.SimpleRNN(2))
    return model, lambda: fit(model, *data())


PROGRAMS = [
    plain_fit,
    fit_after_an_unwatched_one,
    custom_loop,
    lambda: plain_fit(steps_per_execution=2),
    lambda: plain_fit(run_eagerly=True),
    predictions_in_groups,
    lambda: own_step(tf.function),
    lambda: own_step(lambda step: step),
    fit_of_keras_2,
    seeded_loop,
    fit_in_keras_loop,
    recurrent_fit,
]
NEVER_RAISING = {"classes", "are_symbolic", "call_frame"}
"""They read public attributes, and compare a name."""
FOR_EXPERIMENTS = {
    "step_on_batch",
    "is_compiled",
    "has_stock_step",
    "found_no_loss",
    "loss_scale",
    "build_optimizer",
    "inner_functions_retraced",
    "rate_schedule",
    "layers_of",
    "is_stock",
    "is_graph",
    "is_op_layer",
    "mask_of",
    "set_mask",
    "has_logits",
    "twin_of",
    "layers_with_own_policy",
    "new_loss",
}
"""A short, healthy fit does not reach these."""
PRIVATE_NAMES = [
    (module, name)
    for module in (tf_private, keras_private)
    for name, value in vars(module).items()
    if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    if callable(value) and not inspect.isclass(value)
    if name not in NEVER_RAISING | FOR_EXPERIMENTS
]


def outcome_of(program):
    keras.utils.set_random_seed(0)
    model, train = program()
    with warnings.catch_warnings(record=True) as caught, tfinspect.capture():
        warnings.simplefilter("always")
        train()
    return state(model), [str(w.message) for w in caught if "tfinspect" in str(w.message)]


def spy_on(function, name, used):
    def spy(*args, **kwargs):
        used.add(name)
        return function(*args, **kwargs)

    return spy


@pytest.fixture(scope="module")
def users():
    """For each name, the first program that needs it, and the weights which that ends with."""
    found = {}
    for program in PROGRAMS:
        used = set()
        with pytest.MonkeyPatch.context() as patch:
            for module, name in PRIVATE_NAMES:
                patch.setattr(module, name, spy_on(getattr(module, name), name, used))
            weights, _ = outcome_of(program)
        found = dict.fromkeys(used, (program, weights)) | found
    return found


@pytest.mark.usefixtures("forgiving")
@pytest.mark.parametrize(("module", "name"), PRIVATE_NAMES, ids=[n for _, n in PRIVATE_NAMES])
def test_when_a_private_name_is_gone_the_fit_finishes_with_one_warning(
    monkeypatch, caplog, users, module, name
):
    def gone(*args, **kwargs):
        raise AttributeError(f"{name} has been renamed")

    program, weights = users[name]
    monkeypatch.setattr(module, name, gone)
    own_weights, said = outcome_of(program)
    assert_identical(own_weights, weights)
    assert len(said) == 1
    assert f"{name} has been renamed" in caplog.text


@pytest.mark.usefixtures("forgiving")
@pytest.mark.parametrize("name", ["call_function", "view"])
def test_keras_loop_takes_each_batch_once_when_a_private_name_is_gone(monkeypatch, name):
    weights, _ = outcome_of(fit_in_keras_loop)
    monkeypatch.delattr(tf_private, name)
    own_weights, said = outcome_of(fit_in_keras_loop)
    assert_identical(own_weights, weights)
    assert len(said) == 1


@pytest.mark.usefixtures("forgiving")
def test_when_the_method_after_the_last_batch_is_gone(monkeypatch):
    monkeypatch.setattr(keras_private, "AFTER_LAST_BATCH", "renamed")
    assert len(outcome_of(plain_fit)[1]) == 1
