"""Searching a real run's dumps from code."""

import re
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfinspect


class Mask(keras.layers.Layer):
    def call(self, x):
        return tf.where(x > 0, x, -np.inf, name="masked")


def fit(**options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((3,)),
        keras.layers.Dense(4, name="hidden"),
        keras.layers.Dropout(0.5),
        Mask(name="mask"),
        keras.layers.Activation("sigmoid", name="squash"),
    ]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    with tfinspect.capture(steps=[2, 3], **options) as run:
        model.fit(x, np.ones((32, 4)), batch_size=8, shuffle=False, verbose=0)
    return run


@pytest.fixture(scope="module")
def run():
    return fit()


def everything(dump, tensor):
    return True


def test_dumps_come_in_order_of_execution_across_steps(run):
    assert {0, 2, 3} <= {step.number for step in run.steps}
    assert run.find(everything) == [dump for step in run.steps for dump in step.dumps]


def test_has_inf_or_nan_agrees_with_the_values(run):
    found = run.find(tfinspect.has_inf_or_nan)
    assert found == run.find(lambda dump, tensor: tfinspect.has_inf_or_nan(None, tensor))
    assert found[0].layer == "mask"
    assert all(np.isinf(dump.get_tensor()).any() for dump in found)


def test_first_n_is_as_in_tfdbg(run):
    dumps = run.find(everything)
    assert run.find(everything, first_n=3) == dumps[:3]
    assert run.find(everything, first_n=0) == run.find(everything, first_n=-1) == dumps


def test_excluded_names_are_matched_from_their_start(run):
    def names(**options):
        return {dump.node_name for dump in run.find(everything, **options)}

    (masked,) = (name for name in names() if name.endswith("/masked"))
    assert masked in names(exclude_node_names="masked")
    for exclude in (".*/masked$", re.compile(".*/masked$"), ["other", f"{masked}$"]):
        assert names() - names(exclude_node_names=exclude) == {masked}


def test_ignored_layers_are_left_out():
    run = fit(ignore="mask")
    assert "mask" not in {dump.layer for dump in run.find(everything)}
    run.ignored = ()
    assert "mask" in {dump.layer for dump in run.find(everything)}


def test_only_the_values_that_a_predicate_uses_are_fetched(run, monkeypatch):
    fetched, fetch = [], tfinspect.Dump.get_tensor
    monkeypatch.setattr(tfinspect.Dump, "get_tensor", lambda d: fetched.append(d) or fetch(d))
    assert run.find(tfinspect.has_inf_or_nan)
    sigmoids = run.find(lambda dump, tensor: dump.op_type == "Sigmoid" and tensor.shape == (8, 4))
    assert fetched == []
    assert run.find(lambda dump, tensor: dump.op_type == "Sigmoid" and tensor.max() <= 1) == fetched
    assert fetched == sigmoids != []


def test_a_value_outside_the_budget_is_recomputed_as_it_was(run):
    def values(run):
        dumps = run.find(lambda dump, tensor: dump.step.number == 2 and dump.layer is not None)
        return [dump.get_tensor() for dump in dumps]

    kept, recomputed = values(run), values(fit(memory=0))
    assert len(kept) > 10
    np.testing.assert_equal(recomputed, kept)


def test_inputs_and_consumers_mirror_each_other(run):
    (sigmoid,) = run.find(lambda dump, tensor: dump.op_type == "Sigmoid", first_n=1)
    (masked,) = sigmoid.inputs
    assert sigmoid in masked.consumers
    assert {dump.phase for dump in sigmoid.consumers} >= {"loss", "backward"}
    np.testing.assert_allclose(sigmoid.get_tensor(), tf.sigmoid(masked.get_tensor()), rtol=1e-6)


def test_a_loop_gives_one_dump_for_each_iteration():
    @tf.function
    def double(x):
        for _ in tf.range(4):
            x = tf.multiply(x, 2.0, name="doubled")
        return x

    watched = tfinspect.watch(double)
    watched(tf.constant(1.0))
    found = watched.run.find(lambda dump, tensor: dump.node_name.endswith("doubled"))
    assert [(d.iteration, d.get_tensor()) for d in found] == [(0, 2), (1, 4), (2, 8), (3, 16)]


def test_the_table_has_a_row_for_each_dump(run):
    frame = run.to_frame()
    assert list(frame["dump"]) == run.find(everything)
    assert list(frame.query("neginf + posinf + nan > 0")["dump"]) == run.find(
        tfinspect.has_inf_or_nan
    )
    row = frame.query("op_type == 'Sigmoid' and step == 2").iloc[0]
    assert (row["call"], row["layer"], row["shape"]) == ("fit", "squash", (8, 4))
    assert row["max"] == row["dump"].get_tensor().max()
    assert list(run.to_frame([]).columns) == list(frame.columns)


def test_the_table_says_that_it_needs_pandas(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        run.to_frame()


def test_bad_arguments_are_named(run):
    with pytest.raises(TypeError, match=r"function of \(dump, tensor\), but received 'softmax'"):
        run.find("softmax")
    with pytest.raises(TypeError, match="first_n must be a whole number"):
        run.find(everything, first_n="3")
    with pytest.raises(ValueError, match="must be a regular expression"):
        run.find(everything, exclude_node_names="*/mask")
