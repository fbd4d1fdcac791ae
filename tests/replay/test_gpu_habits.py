"""What a GPU's kernels do differently, imitated on a CPU."""

import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.models import errors
from tfinspect.execute.compiled.step import compiled
from tfinspect.private import tf_private


@pytest.fixture
def kernel(monkeypatch):
    """Lets a test stand in for one kernel, wherever a replay runs it by itself."""

    def install(op_type, stand_in):
        def run_op(name, count, inputs, attrs):
            def real(tensors=inputs):
                return original(name, count, tensors, attrs)

            return stand_in(real, inputs) if name == op_type else real()

        original = tf_private.run_op
        monkeypatch.setattr(tf_private, "run_op", run_op)

    return install


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_is_a_draw_only_with_dropout_and_is_never_tapped(dropout):
    @tf.function
    def step(x, state, params):
        given = {"input_h": state, "input_c": state, "params": params, "sequence_lengths": [2]}
        return tf.raw_ops.CudnnRNNV3(input=x, **given, dropout=dropout).output

    inputs = [tf.ones((2, 1, 3)), tf.ones((1, 1, 3)), tf.ones(96)]
    executable = compiled(step, step.get_concrete_function(*inputs), inputs, "function", None)
    assert executable.needed_taps == []
    assert executable.reruns_exactly == (not dropout)


@pytest.mark.parametrize("in_branch", [False, True])
def test_raw_bytes_in_reserve_outputs_are_not_recorded(kernel, in_branch):
    kernel("FusedBatchNormV3", lambda real, _: [*real()[:5], tf.fill([4], np.nan)])

    def normalise(x):
        return tf.compat.v1.nn.fused_batch_norm(x, tf.ones(2), tf.zeros(2))[0]

    @tfinspect.watch
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(x[0, 0, 0, 0] < 1, lambda: normalise(x), lambda: x) if in_branch else None
            loss = tf.reduce_sum(tf.sqrt(normalise(x) if y is None else y))
        return tape.gradient(loss, x)

    step(tf.reshape(tf.range(8.0), (4, 1, 1, 2)))
    assert [(f.severity, f.op_type) for f in step.run.findings] == [("error", "Sqrt")]
    dumps = step.run.steps[0].dumps
    assert {d.output_slot for d in dumps if d.op_type == "FusedBatchNormV3"} == {0, 1, 2}
    assert not any(d.shape == (4,) and d.summary.nan for d in dumps)


@pytest.mark.parametrize("pinned", [False, True])
def test_an_op_is_replayed_on_its_own_device(kernel, pinned):
    devices = []

    def noted(real, inputs):
        devices.append(real()[0].backing_device[-5:])
        return real()

    def log(x):
        with tf.device("CPU:1" if pinned else None):
            return tf.math.log(x)

    kernel("Log", noted)
    with tf.device("CPU:0" if pinned else "CPU:1"):
        x = tf.identity(tf.constant([1.0, -1.0]))
    step = tfinspect.watch(tf.function(log))
    step(x)
    assert (step.run.origin.op_type, set(devices)) == ("Log", {"CPU:1"})


def test_a_bad_index_under_xla_is_clamped_though_the_plain_kernel_gives_0(kernel):
    kernel("GatherV2", lambda real, inputs: [tf.zeros(inputs[1].shape)])
    read = tf.function(lambda ids: tf.math.log(tf.gather([1.0, 2.0, 3.0], ids)), jit_compile=True)
    step = tfinspect.watch(read)
    step(tf.constant([0, 7]))
    (error,) = errors(step.run)
    assert error.dump.get_tensor().tolist() == [1.0, 3.0]
    assert step.run.findings == [error]


def test_a_label_for_which_the_kernel_gives_nan_is_one_error():
    """A GPU's plain kernel does that, as XLA's does. The CPU's raises."""

    def loss(logits, labels):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    def as_on_a_gpu(name, count, inputs, attrs):
        if name == "SparseSoftmaxCrossEntropyWithLogits":
            return [compiled_loss(*inputs), tf.zeros((4, 10))]
        return run_op(name, count, inputs, attrs)

    compiled_loss, run_op = tf.function(loss, jit_compile=True), tf_private.run_op
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf_private, "run_op", as_on_a_gpu)
        patch.setattr(
            tf_private, "call_function", lambda _, inputs, *rest: [compiled_loss(*inputs)]
        )
        step = tfinspect.watch(tf.function(loss))
        step(tf.zeros((4, 10)), tf.constant([1, 2, 10, 3]))
        assert [(error.kind, error.rows) for error in errors(step.run)] == [("non_finite", (2,))]


def test_an_infinite_gradient_that_xlas_relu_drops_is_not_blamed_for_a_later_nan():
    @tfinspect.watch
    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            length = tf.sqrt(tf.reduce_sum(x * x, -1))
            loss = tf.reduce_sum(length) + tf.reduce_sum(tf.nn.relu(x - 2) ** 0.5)
        return tape.gradient(loss, x)

    step(tf.constant([[1.0, 3.0], [0.0, 0.0]]))
    assert [(error.op_type, error.rows) for error in errors(step.run)] == [("Sqrt", (1,))]


def test_what_xla_leaves_unwritten_for_the_other_branch_is_not_recorded(kernel):
    asked = []
    kernel("FakeParam", lambda real, _: asked.append(1) or [real()[0] * np.nan])

    @tfinspect.watch
    @tf.function(jit_compile=True)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(x[0] > 9, lambda: tf.tanh(x) * x, lambda: 2 * x)
        return tape.gradient(y, x)

    step(tf.ones(4))
    assert not any(dump.summary.non_finite for dump in step.run.steps[0].dumps)
    assert asked
