"""Each kind of trouble with no NaN is found with its reason, and `strict` makes it an error."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from IPython.core.error import UsageError
from keras import layers, ops, optimizers

import tfinspect
from tfinspect import __main__ as command_line
from tfinspect.learning import stalled
from tfinspect.magic.arguments import parse
from tfinspect.monitor.spikes import RecentLosses

X = np.random.default_rng(0).normal(size=(640, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
CLASSES = X[:, :3].argmax(axis=1)
SPARSE = "sparse_categorical_crossentropy"


def net(*stack, loss="mse", optimizer=None, **compiling):
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(optimizer or optimizers.SGD(0.05), loss, **compiling)
    return model


def head(units=1, activation=None, **settings):
    return layers.Dense(units, activation, name="head", **settings)


def fit(model, x=X, y=Y, options=None, **fitting):
    with tfinspect.capture(**options or {}) as run:
        model.fit(x, y, verbose=0, shuffle=False, **fitting)
    return run


def found(run, kind):
    (finding,) = [each for each in run.findings if each.kind == kind]
    assert finding.why
    assert finding.fix
    return finding


def with_outlier(*samples):
    x = X.copy()
    x[list(samples), 2] = -9999 - np.arange(len(samples))
    return x


def test_mispaired_targets_also_in_a_loaded_run(tmp_path):
    stack = layers.Dense(32, "relu"), head()
    run = fit(net(*stack), np.tile(X, (3, 1)), np.random.default_rng(1).normal(size=1920), epochs=2)
    finding = found(run, "not_learning")
    assert finding.cause is None
    assert "paired" in finding.fix
    run.save(tmp_path / "run")
    assert found(tfinspect.load(tmp_path / "run"), "not_learning").checks == finding.checks


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("signal", {"activation": "relu", "bias_initializer": keras.initializers.Constant(-50)}),
        ("weight", {"kernel_initializer": "zeros"}),
        ("penalty", {"kernel_regularizer": keras.regularizers.L2(1e4)}),
    ],
)
def test_the_layer_that_keeps_a_model_from_learning(cause, settings):
    last = head(kernel_initializer="zeros" if cause == "weight" else "glorot_uniform")
    stack = layers.Dense(8, name="hidden", **settings), last
    run = fit(net(*stack, optimizer=optimizers.Adam(0.02)), epochs=16 if cause == "penalty" else 6)
    finding = found(run, "not_learning")
    assert (finding.cause, finding.layer) == (cause, "hidden")
    assert run.findings[-1] == finding


@pytest.mark.parametrize(("bias", "causes"), [(0, ["weight"]), (-50, [])])
def test_where_the_model_may_have_learnt_a_little_only_a_cure_counts(bias, causes, monkeypatch):
    monkeypatch.setattr(stalled, "_is_no_better", lambda pairing: False)
    starts = keras.initializers.Constant(bias)
    hidden = layers.Dense(8, "relu", kernel_initializer="zeros", bias_initializer=starts)
    run = fit(net(hidden, head()), epochs=6)
    assert [each.cause for each in run.findings if each.kind == "not_learning"] == causes


@pytest.mark.parametrize(("rate", "kinds"), [(1e-5, ["low_learning_rate"]), (1.2e-4, [])])
def test_a_loss_that_creeps_down_is_no_finding_unless_the_rate_is_far_too_low(rate, kinds):
    model = net(head(kernel_initializer="zeros"), optimizer=optimizers.SGD(rate))
    x, y = np.tile(X[:64], (120, 1)), np.tile(Y[:64] + 1.5, (120, 1))
    run = fit(model, x / 2, y, batch_size=64)
    assert stalled.is_level(run.calls[0].losses)
    assert [each.kind for each in run.findings] == kinds


@pytest.mark.parametrize(("factor", "words"), [(1e-5, "scale the inputs up"), (0, "x is 0 in")])
def test_inputs_that_carry_no_signal(factor, words):
    run = fit(net(layers.Dense(8), head()), abs(X * factor), abs(X[:, :1]), epochs=6)
    assert words in str(found(run, "not_learning"))


def test_a_signal_that_fades_in_frozen_layers():
    fading = [(layers.Rescaling(0.1), layers.BatchNormalization(trainable=False)) for _ in range(5)]
    finding = found(fit(net(*sum(fading, ()), head()), epochs=6), "not_learning")
    assert finding.cause == "signal"
    assert "frozen batch normalization" in finding.fix


@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
def test_nothing_is_trainable():
    model = net(head(trainable=False, kernel_initializer="zeros"))
    assert found(fit(model, epochs=6), "not_learning").cause == "weight"


def test_a_cross_entropy_below_zero():
    run = fit(net(head(1, "sigmoid"), loss="binary_crossentropy"), y=np.sign(Y), epochs=2)
    assert [each.kind for each in run.findings] == ["label_mismatch", "not_learning"]


@pytest.mark.parametrize("compiling", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}])
def test_a_spike_from_one_sample(compiling):
    run = fit(net(head(), **compiling), with_outlier(613), options={"on_error": "skip"})
    spike = found(run, "loss_spike")
    assert (spike.step, spike.rows, spike.samples, spike.columns) == (19, (5,), (613,), (2,))
    assert (spike.cause, spike.severity, spike.recorded.number) == ("data", "warning", 19)
    assert run.skipped == ()


def test_a_spike_from_an_update():
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: [0.05, 15.0][epoch])
    run = fit(net(head()), X[:384], Y[:384], epochs=2, callbacks=[rates])
    spike = found(run, "loss_spike")
    assert (spike.step, spike.cause, spike.rows) == (13, "divergence", None)


def test_strict_skips_spikes_as_if_their_batches_had_never_come():
    model, plain = net(head()), net(head())
    plain.set_weights(model.get_weights())
    options = {"on_error": "skip", "strict": "loss_spike"}
    run = fit(model, with_outlier(330, 400), options=options)
    others = np.delete(np.arange(640).reshape(20, 32), [10, 12], axis=0).ravel()
    plain.fit(X[others], Y[others], shuffle=False, verbose=0)
    assert run.skipped == (10, 12)
    assert found(run, "loss_spike").severity == "error"
    np.testing.assert_array_equal(model.get_weights()[0], plain.get_weights()[0])


def test_one_wrong_answer_of_a_good_model_is_at_most_a_mild_spike():
    def leap(loss, rows=32):
        recent = RecentLosses()
        for earlier in (0.7, *[0.001] * 30):
            assert recent.add(earlier, rows) is None
        return recent.add(loss, rows)

    assert leap(0.1) is None
    assert leap(0.3).is_mild
    assert not leap(3.0).is_mild


@pytest.mark.parametrize(("x", "y", "part"), [(255, 1, "inputs"), (1, 255, "targets")])
def test_validation_on_another_scale(x, y, part):
    run = fit(net(head()), epochs=2, validation_data=(X[:64] * x, Y[:64] * y))
    finding = found(run, "validation_gap")
    assert finding.cause == "data"
    assert f"scale the validation {part}" in finding.fix


def test_validation_cut_from_sorted_data():
    order = np.argsort(CLASSES, kind="stable")
    model = net(head(3, "softmax"), loss=SPARSE)
    run = fit(model, X[order], CLASSES[order], epochs=3, validation_split=0.4)
    assert "validation_split" in found(run, "validation_gap").fix


def test_validation_cut_from_sorted_amounts():
    amounts = Y[:, 0] + 2 * np.random.default_rng(1).normal(size=640)
    order = np.argsort(amounts)
    run = fit(net(head()), X[order], amounts[order], epochs=2, validation_split=0.2, batch_size=512)
    assert found(run, "validation_gap").cause == "data"


def test_moving_statistics_that_lag():
    stack = layers.BatchNormalization(name="norm"), head()
    gap = found(fit(net(*stack), X + 70, epochs=2, validation_split=0.2), "validation_gap")
    assert (gap.cause, gap.layer) == ("statistics", "norm")


@pytest.mark.parametrize("rate", [1e-9, optimizers.schedules.CosineDecay(0.01, 5)])
def test_a_low_learning_rate(rate):
    run = fit(net(head(), optimizer=optimizers.SGD(rate)), epochs=5)
    assert [each.kind for each in run.findings] == ["low_learning_rate"]
    assert bool(run.findings[0].checks) == isinstance(rate, float)


def test_a_marker_in_a_pipeline():
    x = X.copy()
    x[::10, 3] = 999
    batches = tf.data.Dataset.from_tensor_slices((x, Y)).batch(32)
    run = fit(net(head(), optimizer=optimizers.SGD(1e-6)), batches, None)
    assert found(run, "odd_input").columns == (3,)


def test_scan_finds_markers_and_samples_with_a_huge_loss():
    model = net(head())
    spike = found(tfinspect.scan(model, with_outlier(7, 500), Y), "loss_spike")
    assert (spike.samples, spike.columns) == ((7, 500), (2,))
    x = X.copy()
    x[::10, 3] = 999
    assert found(tfinspect.scan(model, x, Y), "odd_input").columns == (3,)
    assert tfinspect.scan(model, X, Y).findings == []


def test_inputs_that_are_left_unscaled_and_rounded_away():
    stack = layers.Normalization(name="scale", dtype="mixed_bfloat16"), head()
    run = fit(net(*stack), X[:32] + np.array([0, 0, 1004, 0]), Y[:32])
    assert found(run, "odd_input").layer == "scale"
    assert found(run, "rounded_inputs").columns == (2,)


def own_logit_loss(labels, scores):
    return tf.nn.sigmoid_cross_entropy_with_logits(labels, scores)


@pytest.mark.parametrize(
    ("activations", "loss", "y", "words"),
    [
        ([None], "binary_crossentropy", Y > 0, "from_logits"),
        ([None], "categorical_crossentropy", np.eye(3)[CLASSES], "from_logits"),
        (["sigmoid"], own_logit_loss, (Y > 0) * 1.0, "for logits"),
        (["softmax", "softmax"], SPARSE, CLASSES, "second one"),
    ],
)
def test_an_output_that_the_loss_misreads(activations, loss, y, words):
    units = 3 if len(activations) > 1 else y.shape[1]
    stack = head(units, activations[0]), *map(layers.Activation, activations[1:])
    finding = found(fit(net(*stack, loss=loss), X[:32], y[:32]), "output_mismatch")
    assert finding.layer == "head"
    assert words in str(finding)


class Distance(keras.losses.Loss):
    def call(self, wanted, given):
        return ops.mean(ops.abs(wanted - given), axis=-1)


def test_strict_raises_for_a_broadcast_also_in_a_loaded_run(tmp_path):
    options = {"strict": True, "on_error": "raise", "save_to": tmp_path / "run"}
    with pytest.raises(tfinspect.NumericError):
        fit(net(head(), loss=Distance()), X[:32], Y[:32, 0], options)
    finding = found(tfinspect.load(tmp_path / "run"), "broadcast")
    assert finding.severity == "error"
    assert "wanted - given" in finding.site.text


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("cut", [tf.sign, tf.stop_gradient])
def test_a_layer_that_never_trains_is_told_unasked(cut, capsys):
    stack = layers.Dense(8), layers.Dense(8, name="last"), layers.Lambda(cut), head()
    run = fit(net(*stack))
    assert "never trains" in capsys.readouterr().err
    assert found(run, "no_gradient").layer == "last"


def test_an_unknown_kind_is_refused_before_anything_runs():
    with pytest.raises(ValueError, match="Did you mean 'loss_spike'"):
        tfinspect.capture(strict=["loss_spikes"])
    with pytest.raises(TypeError, match="strict"):
        tfinspect.Callback(strict=3)


@pytest.mark.parametrize(
    ("line", "strict", "code"),
    [
        ("--strict", True, ""),
        ("--strict model.fit(x)", True, "model.fit(x)"),
        ("--strict a, b = train()", True, "a, b = train()"),
        ("--strict for x in xs: f(x)", True, "for x in xs: f(x)"),
        ("--strict broadcast, odd_input h = f()", ["broadcast", "odd_input"], "h = f()"),
        ("--strict=broadcast --no-stop", ["broadcast"], ""),
    ],
)
def test_the_magic_tells_kinds_from_code(line, strict, code):
    arguments = parse(line)
    assert (arguments.options["strict"], arguments.code) == (strict, code)
    with pytest.raises(UsageError):
        parse("--strict=")


def test_the_command_line_tells_kinds_from_the_script():
    split = command_line._without_strict
    assert split(["--strict", "t.py", "--strict"]) == (["--strict"], ["t.py", "--strict"])
    words = ["--steps", "3", "--strict", "broadcast", "-m", "train"]
    assert split(words) == (["--strict", "broadcast"], ["--steps", "3", "-m", "train"])
