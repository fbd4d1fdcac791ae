"""How a finding names its place."""

import keras

import tfinspect
from tests import models


def test_a_layer_with_a_namesake_goes_by_its_path():
    def block(name, function):
        return keras.Sequential([models.Apply(function, name="act")], name=name)

    model = models.net(block("first", keras.ops.negative), block("second", keras.ops.log))
    origin = models.watched_predict(model, models.data()[0]).origin
    assert 'Log in layer "net/second/act"' in str(origin)
    assert origin.layer == "act"


def test_the_model_is_named_only_among_several():
    x, faulty = -models.data()[0], models.log_net()
    other = keras.Sequential([keras.layers.Dense(1)], name="other")
    with tfinspect.capture() as run:
        faulty.predict(x, verbose=0)
        assert "model" not in str(run.origin).splitlines()[0]
        other.predict(x, verbose=0)
    assert str(run.origin).splitlines()[0].endswith('model "net"')
