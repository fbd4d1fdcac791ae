"""If one of these fails, a release of TensorFlow or Keras has moved a private name."""

import inspect

import keras
import pytest
import tensorflow as tf

from tests.models import net
from tfinspect.private import keras_private, tf_private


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
    assert tf_private.view(tf_private.pack_results(concrete, outputs)["twice"]).tolist() == [2, 4]
    tf_private.redirect(concrete, lambda flat: flat)
    assert function(x)["twice"].numpy().tolist() == [1, 2]
