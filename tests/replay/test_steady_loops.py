"""A loop that is replayed at full speed gives the record that it gives op by op."""

import dataclasses
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, watched_fit
from tfinspect.record import summarise
from tfinspect.replay import recorder, steady
from tfinspect.replay.interpreter import Interpreter

LENGTH = 44
SEEDS = int(os.environ.get("TFINSPECT_LOOP_SEEDS", "2"))


def sums(x):
    """A loop over the time axis that slices, so each iteration takes other columns."""
    total = x[:, 0]
    for time in tf.range(tf.shape(x)[1]):
        total = tf.tanh(total + x[:, time])
    return total


def swapped(x):
    return tf.transpose(x, [1, 0, 2])


# Each has its layers, and whether its loops are of the kind that can run at full speed.
LOOPS = {
    "LSTM": (lambda: [layers.LSTM(2)], True),
    "behind a layer": (lambda: [layers.Dense(2), layers.SimpleRNN(2, return_sequences=True)], True),
    "masked": (lambda: [layers.Masking(), layers.GRU(2, go_backwards=True)], True),
    "ReLU": (lambda: [layers.SimpleRNN(2, "relu", dropout=0.3)], True),
    "scan": (
        lambda: [Apply(lambda x: swapped(tf.scan(tf.multiply, swapped(x))))],
        True,
    ),
    "slices": (lambda: [Apply(tf.autograph.to_graph(sums))], False),
}


def spoil(x, y, rng):
    """Put one or two faults at random places of the batch."""
    for _ in range(rng.integers(1, 3)):
        row, time = rng.integers(len(x)), rng.integers(LENGTH)
        if rng.random() < 0.3:
            y[row] = rng.choice([np.nan, np.inf])
        else:
            x[row, time, rng.integers(2)] = rng.choice([np.nan, np.inf, -np.inf])


def record_of(kept):
    """A new replay's values, and all else in it but the finite numbers."""
    trace = kept.replay(1 << 30)
    values = [kept.value(dump) for dump in trace.dumps]
    assert [dump.summary for dump in trace.dumps] == list(map(summarise, values))
    dumps = [
        (d.node, d.output_slot, d.iterations, d.shape, d.dtype, d.input_indexes, d.births)
        for d in trace.dumps
    ]
    births = [repr(dataclasses.replace(birth, operands=())) for birth in trace.births]
    return values, [*dumps, *births, *trace.harms, *trace.notes]


def assert_same_both_ways(run, monkeypatch):
    """Gives the fraction of the ops that the interpreter was spared."""
    kept, ran, run_op = run.source.shelf.get(run.steps[-1]), [], Interpreter._run_op
    with monkeypatch.context() as patch:
        patch.setattr(Interpreter, "_run_op", lambda *given: ran.append(1) or run_op(*given))
        fast, hurried = record_of(kept), len(ran)
        patch.setattr(Interpreter, "may_hurry", lambda *_: False)
        slow = record_of(kept)
    for one, other in zip(fast[1], slow[1], strict=True):
        assert one == other
    for one, other in zip(fast[0], slow[0], strict=True):
        # oneDNN rounds a product in a graph otherwise than one that runs alone.
        assert one.tobytes() == other.tobytes() or np.allclose(one, other, 1e-3, 1e-5, True)
    return 1 - hurried / (len(ran) - hurried)


@pytest.mark.parametrize("name", LOOPS)
def test_the_record_is_the_same_wherever_the_fault_lies(name, monkeypatch):
    make, is_steady = LOOPS[name]
    model = keras.Sequential([keras.Input((LENGTH, 2)), *make(), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    spared = []
    for seed in range(SEEDS):
        rng = np.random.default_rng([seed, len(name)])
        x, y = rng.uniform(0.5, 1.5, (4, LENGTH, 2)), rng.normal(size=4)
        x[1, 30:] = 0
        spoil(x, y, rng)
        spared.append(assert_same_both_ways(watched_fit(model, x, y), monkeypatch))
    assert (max(spared) > 0.3) == is_steady


def doubling(x, turns):
    for _ in tf.range(turns):
        x = x * 2
    return x


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_overflow_late_in_a_loop_is_found_in_its_own_iteration(jit_compile, monkeypatch):
    step = tfinspect.watch(tf.function(doubling, jit_compile=jit_compile))
    step(tf.constant([[2.0**-100], [1.0]]), tf.constant(200))
    origin = step.run.origin
    assert (origin.op_type, origin.dump.iteration, origin.rows) == ("Mul", 127, (1,))
    assert assert_same_both_ways(step.run, monkeypatch) > 0.7


def test_a_crowded_loop_leaves_out_the_same_iterations(monkeypatch):
    monkeypatch.setattr(recorder, "DUMPS_MOST", 400)
    step = tfinspect.watch(tf.function(doubling))
    step(tf.constant([[1.0]]), tf.constant(200))
    assert step.run.origin.recorded.trace.notes
    assert assert_same_both_ways(step.run, monkeypatch) > 0.7


def test_a_value_that_was_not_kept_is_computed_again_from_the_middle_of_a_loop():
    step = tfinspect.watch(tf.function(doubling), memory=1)
    step(tf.constant([[1.0]]), tf.constant(130))
    products = [dump for dump in step.run.origin.recorded.dumps if dump.op_type == "Mul"]
    assert steady.FIRST_TRY < 60 < len(products) == 130
    assert products[60].get_tensor().tolist() == [[2.0**61]]
