import gc
import os
import sys

import pytest

from tfinspect import guard

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_configure():
    import tensorflow as tf

    # Two logical devices let MirroredStrategy run anywhere. They must be set first of all.
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(autouse=True)
def prompt_collection():
    """Freeing a `tf.data` iterator can take as long as it has lived, so none is left to age."""
    gc.collect()
    gc.freeze()  # Or each collection would walk through all of TensorFlow's modules.


@pytest.fixture(autouse=True)
def fresh_keras():
    keras = sys.modules["tensorflow"].keras
    keras.backend.clear_session(free_memory=False)
    keras.mixed_precision.set_global_policy("float32")
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def no_silent_faults(request, monkeypatch):
    """In the product a fault of tfinspect's own is only a warning. In a test it must fail."""
    swallowed, log = [], guard.swallow
    monkeypatch.setattr(guard, "swallow", lambda error: (swallowed.append(error), log(error)))
    yield
    if swallowed and "forgiving" not in request.fixturenames:
        raise swallowed[0]


@pytest.fixture
def forgiving():
    """Lets a test provoke faults of tfinspect's own."""
