"""What differs on a GPU, imitated on the CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.models import (
    assert_identical,
    data,
    fit,
    is_finite,
    length_net,
    log_net,
    net,
    spoilt,
    state,
    watched_fit,
)
from tfinspect.execute import variables
from tfinspect.execute.compiled.step import Compiled
from tfinspect.monitor.pace import Pace
from tfinspect.private import tf_private
from tfinspect.replay import kernels


@pytest.fixture
def on_device(monkeypatch):
    """Every tensor seems to be on an accelerator until it is moved to the host."""
    moved = []
    monkeypatch.setattr(variables, "is_on_host", lambda t: any(t is other for other in moved))
    monkeypatch.setattr(variables, "to_host", lambda t: moved.append(tf.identity(t)) or moved[-1])
    return moved


@pytest.fixture
def long_windows(monkeypatch):
    monkeypatch.setattr(Pace, "is_due", lambda self, steps, *rest: len(steps) >= 8)


def reruns_give(monkeypatch, change):
    rerun = Compiled.rerun

    def changed(*arguments):
        own = rerun(*arguments)
        floats = {path: change(v) for path, v in own.state.items() if "kernel" in path}
        return own._replace(state=own.state | floats)

    monkeypatch.setattr(Compiled, "rerun", changed)


def real_weights_before(step):
    keras.utils.set_random_seed(0)
    model, (x, y) = log_net(), data(160)
    fit(model, x[: 8 * step], y[: 8 * step])
    return model.get_weights()


@pytest.mark.usefixtures("long_windows")
def test_a_close_run_forward_finds_the_origin_but_restores_only_real_weights(monkeypatch):
    reruns_give(monkeypatch, lambda value: value * (1 + 1e-6))
    model = log_net()
    run = watched_fit(model, *spoilt(13 * 8, 160))
    assert (run.origin.step, run.origin.op_type, run.calls[0].restored) == (13, "Log", 8)
    assert_identical(model.get_weights(), real_weights_before(8))


@pytest.mark.usefixtures("long_windows")
@pytest.mark.parametrize("factor", [2.0, np.nan])
def test_a_run_forward_that_drifts_invents_nothing(monkeypatch, factor):
    reruns_give(monkeypatch, lambda value: value * factor)
    model = log_net()
    run = watched_fit(model, *spoilt(13 * 8, 160))
    (error,) = (finding for finding in run.findings if finding.severity != "warning")
    assert (error.step, error.op_type) == (13, None)
    assert "gave other results than they really had" in error.message
    assert_identical(model.get_weights(), real_weights_before(8))


@pytest.mark.usefixtures("long_windows")
def test_a_nan_in_the_batch_is_the_origin_even_if_the_run_forward_drifts(monkeypatch):
    reruns_give(monkeypatch, lambda value: value * 2)
    model, (x, y) = log_net(), data(160)
    x[13 * 8 + 1, 2] = np.nan
    origin = watched_fit(model, x, y).origin
    assert (origin.step, origin.phase, origin.samples) == (13, "input", (105,))
    assert_identical(model.get_weights(), real_weights_before(8))


@pytest.mark.usefixtures("on_device", "long_windows")
def test_a_callback_between_batches_never_sees_a_nan_loss_with_its_weights():
    seen, model = [], log_net()
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(is_finite(model))
    )
    watched_fit(model, *spoilt(10 * 8, 160), callbacks=[spy])
    assert seen == [True] * 11


@pytest.mark.usefixtures("on_device", "long_windows")
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_between_batches_never_sees_weights_that_a_finite_loss_hides(
    tmp_path, weights_only
):
    x, y = data(160)
    x[83] = 0.0
    path = tmp_path / ("net.weights.h5" if weights_only else "net.keras")
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=weights_only, save_freq=11)
    model = length_net()
    model.layers[1].get_config = dict
    assert watched_fit(model, x, y, callbacks=[checkpoint]).origin.step == 10
    model.load_weights(path)
    assert is_finite(model)


def out_of_memory():
    raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


@pytest.mark.usefixtures("long_windows")
@pytest.mark.parametrize("failing_step", [0, 8, 11])
def test_a_step_with_no_room_beside_its_snapshot_runs_again(monkeypatch, on_device, failing_step):
    call, steps = tf_private.call_function, iter(range(1000))

    def short_of_memory(*arguments):
        outputs = call(*arguments)  # The step has written its variables by the time it fails.
        return out_of_memory() if next(steps) == failing_step else outputs

    monkeypatch.setattr(tf_private, "call_function", short_of_memory)
    model = log_net(optimizer="adam")
    run = watched_fit(model, *spoilt(19 * 8, 160))
    assert on_device
    assert (run.origin.step, run.origin.op_type) == (19, "Log")
    keras.utils.set_random_seed(0)
    reference, (x, y) = log_net(optimizer="adam"), data(160)
    fit(reference, x[: 19 * 8], y[: 19 * 8])
    assert_identical(state(model), state(reference))


@pytest.mark.usefixtures("long_windows", "on_device")
@pytest.mark.parametrize("failing", [2, 6], ids=["a whole group", "the last and short one"])
def test_a_group_of_steps_with_no_room_runs_again_on_the_same_batches(monkeypatch, failing):
    call, executions = tf_private.call_function, iter(range(1000))

    def short_of_memory(*arguments):
        results = call(*arguments)
        return out_of_memory() if next(executions) == failing else results

    monkeypatch.setattr(tf_private, "call_function", short_of_memory)
    model = net(optimizer="adam", steps_per_execution=3)
    assert watched_fit(model, *data(160)).calls[0].step_count == 20
    keras.utils.set_random_seed(0)
    reference = net(optimizer="adam", steps_per_execution=3)
    fit(reference, *data(160))
    assert_identical(state(model), state(reference))


@pytest.mark.usefixtures("on_device")
def test_a_step_that_is_too_large_by_itself_raises(monkeypatch):
    monkeypatch.setattr(tf_private, "call_function", lambda *arguments: out_of_memory())
    with pytest.raises(tf.errors.ResourceExhaustedError):
        watched_fit(log_net(), *data())


@pytest.mark.usefixtures("long_windows")
def test_no_room_for_a_rerun_costs_neither_the_stop_nor_the_restore(monkeypatch):
    monkeypatch.setattr(kernels, "new_variable", lambda *arguments: out_of_memory())
    model = log_net()
    run = watched_fit(model, *spoilt(13 * 8, 160))
    assert (run.origin.step, run.calls[0].step_count) == (13, 14)
    assert_identical(model.get_weights(), real_weights_before(8))


def test_a_copy_of_a_variable_is_on_its_own_device():
    with tf.device("CPU:1"):
        value = tf.Variable([1.0, 2.0]).read_value()
    assert kernels.new_variable(value).device.endswith("CPU:1")


@pytest.mark.usefixtures("long_windows")
def test_an_xla_step_on_a_device_is_located_from_snapshots_on_the_host(monkeypatch):
    call, steps = tf_private.call_function, iter(range(1000))

    def to_host(tensor):
        with tf.device("CPU:0"):
            return tf.identity(tensor)

    monkeypatch.setattr(variables, "is_on_host", lambda t: t.backing_device.endswith("CPU:0"))
    monkeypatch.setattr(variables, "to_host", to_host)
    monkeypatch.setattr(
        tf_private, "call_function", lambda *a: out_of_memory() if next(steps) == 2 else call(*a)
    )
    x, y = spoilt(13 * 8, 160)
    with tf.device("CPU:1"), tfinspect.capture() as run:
        model = log_net(jit_compile=True)
        for start in range(0, 160, 8):
            model.train_on_batch(x[start : start + 8], y[start : start + 8])
    assert (run.origin.step, run.origin.op_type) == (13, "Log")


def test_a_tpu_strategy_is_refused():
    model = log_net()
    model._distribute_strategy = object.__new__(tf.distribute.TPUStrategy)
    with pytest.raises(RuntimeError, match="cannot watch a TPUStrategy"), tfinspect.capture():
        fit(model, *data())
    with pytest.raises(RuntimeError, match="cannot watch a TPUStrategy"):
        tfinspect.Callback().set_model(model)
