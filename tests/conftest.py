import functools
import gc
import os
import sys

import pytest

from tfinspect import guard

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        return  # This process only hands out the tests.
    gc.disable()  # Collections take a fifth of the import's time, and find next to nothing.
    import tensorflow as tf

    gc.freeze()
    gc.enable()

    # Two logical devices let MirroredStrategy run anywhere. They must be set first of all.
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """A group's tests share a dear fixture, or take long. They start first, not at the end."""
    items.sort(key=lambda item: item.get_closest_marker("xdist_group") is None)


def with_roomy_stack(test, /, **fixtures):
    """Calls a test from a frame so large that Python makes room for all the frames below it.

    Python keeps frames in blocks of 16 KiB, and maps and unmaps one whenever the stack crosses
    a block's edge. Tracing does that so often that it costs a tenth of the tests' time.
    """
    return test(**fixtures)


with_roomy_stack.__code__ = with_roomy_stack.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    pyfuncitem.obj = functools.partial(with_roomy_stack, test)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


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
