import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_configure():
    import tensorflow as tf

    # Two logical devices let MirroredStrategy run anywhere. They must be set first of all.
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture(autouse=True)
def fresh_keras():
    keras = sys.modules["tensorflow"].keras
    keras.backend.clear_session(free_memory=False)
    keras.mixed_precision.set_global_policy("float32")
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def no_silent_faults(request, monkeypatch):
    """In the product a fault of tfinspect's own is only a warning. In a test it must fail."""
    if "forgiving" in request.fixturenames:
        return
    from tfinspect.watch.guard import Guard

    monkeypatch.setattr(Guard, "__exit__", lambda *details: False)


@pytest.fixture
def forgiving():
    """Leaves tfinspect's guard as it is in the product."""
