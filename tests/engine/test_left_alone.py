"""Watching, and looking at a run, change nothing that is the user's."""

import collections
import gc
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.models import Apply, assert_identical, at_batch, data, fit, log_net, net, spoilt, state
from tfinspect.execute import batch
from tfinspect.graph.own_random import own_random_streams
from tfinspect.monitor.pace import Pace
from tfinspect.replay import step as replayed
from tfinspect.replay.recorder import Recorder


class TwoHeads(keras.Model):
    """Its steps run the same ops, each time on the other head's variables."""

    def __init__(self):
        super().__init__()
        self.heads, self.turn = [layers.Dense(1), layers.Dense(1)], 0
        for head in self.heads:
            head.build((None, 4))
        self.built = True

    def train_step(self, data):
        head, self.turn = self.heads[self.turn % 2], self.turn + 1
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(head(data[0]) - data[1]))
        head.kernel.assign_sub(0.01 * tape.gradient(loss, head.kernel))
        return {"loss": loss}


def test_replaying_eager_steps_does_not_train():
    model = TwoHeads()
    model.compile(run_eagerly=True)
    with tfinspect.capture(steps=range(4)) as run:
        fit(model, *data())
    before = model.get_weights()
    assert all(step.dumps and not step.trace.notes for step in run.steps)
    assert_identical(model.get_weights(), before)


def test_a_snapshot_has_no_handle_and_a_replay_takes_none():
    counter, table = tf.Variable(0), layers.IntegerLookup(vocabulary=[5])

    @tfinspect.watch
    @tf.function
    def step(x, passed, iterator):
        count = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=9, T=tf.int32)
        passed.assign_add(x)
        return tf.math.log(x + tf.cast(table(next(iterator)) + tf.cast(count, "int64"), "float32"))

    passed, iterator = tf.Variable(0.0), iter(tf.data.Dataset.range(9))
    step(tf.constant(-1.0), passed, iterator)
    kept = step.run.source.shelf.get(step.run.origin.recorded)
    snapshot = kept.snapshot
    held = batch.tensors_in([snapshot.batch, snapshot.inputs, snapshot.variables, snapshot.draws])
    assert step.run.origin.op_type == "Log"
    assert tf.resource not in {tensor.dtype for tensor in held}
    kept.executable.rerun(snapshot)
    assert (int(counter), float(passed), int(next(iterator))) == (1, -1.0, 1)
    with pytest.raises(TypeError, match="never a handle"):
        replayed.replay(kept.executable.program, [counter.handle], {}, [], {}, Recorder(0))


def test_a_second_trace_leaves_the_random_streams_to_other_threads():
    def draws():
        return random.random(), np.random.rand()

    keras.utils.set_random_seed(1)
    expected = draws(), draws()
    keras.utils.set_random_seed(1)
    with own_random_streams(), ThreadPoolExecutor(1) as pool:
        draws()
        meanwhile = pool.submit(draws).result()
    assert (meanwhile, draws()) == expected


def test_a_layer_that_draws_while_it_is_traced_again():
    def outcome(callbacks):
        keras.utils.set_random_seed(0)
        model = net(Apply(lambda x: x * np.random.rand() * random.random()))
        fit(model, *data())
        fit(model, *data(), callbacks=callbacks)
        return state(model), np.random.rand(), random.random()

    assert_identical(outcome([tfinspect.Callback()]), outcome([]))


def test_each_threads_capture_gets_its_own_fit():
    barrier = threading.Barrier(2)

    def trial(model, given):
        with tfinspect.capture(stop=False) as run:
            barrier.wait(60)
            fit(model, *given)
            barrier.wait(60)
        return run.origin is not None, len(run.calls)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(trial, [log_net(), log_net()], [spoilt(), data()]))
    assert results == [(True, 1), (False, 1)]


def test_threads_without_a_capture_share_one_model():
    model, x = net(), data()[0]
    expected = model.predict_on_batch(x)
    with tfinspect.capture() as run, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model.predict_on_batch, [x] * 64))
    assert_identical(results, [expected] * 64)
    assert sum(call.step_count + call.folded_steps for call in run.calls) == 64


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_fit_of_another_dtype_inside_a_fit(by_callback):
    model, (x, y) = net(), data()
    doubles = tf.data.Dataset.from_tensor_slices((x.astype("float64"), y)).batch(8)
    again = at_batch(1, lambda: model.fit(doubles, verbose=0, shuffle=False))
    with tfinspect.capture():
        fit(model, x, y, callbacks=[again, tfinspect.Callback()] if by_callback else [again])
    assert int(model.optimizer.iterations) == 8


def test_running_functions_eagerly_takes_effect_between_two_batches():
    seen = []
    model = net(Apply(lambda x: seen.append(tf.executing_eagerly()) or x))
    with tfinspect.capture():
        model.train_on_batch(*data())
        tf.config.run_functions_eagerly(True)
        try:
            model.train_on_batch(*data())
        finally:
            tf.config.run_functions_eagerly(False)
    assert seen[-1]


def test_a_batch_of_any_structure_goes_to_disk_and_back():
    Pair = collections.namedtuple("Pair", "ragged words")
    pair = Pair(tf.ragged.constant([[1.0], []]), tf.constant([b"a", b"\xff"]))
    weight = tf.Variable(tf.ones(3, "bfloat16"))
    step = tfinspect.watch(
        tf.function(lambda p: weight.assign_add(weight)), memory=0, steps=range(4)
    )
    for _ in range(4):
        step(pair)
    first = step.run.steps[0]
    assert step.run.source.shelf.get(first).is_spilled
    assert first.batch[0].words.tolist() == [b"a", b"\xff"]
    step.run.restore(0)
    assert weight.numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize("heavy", ["result", "strings"])
def test_results_and_strings_count_towards_the_memory(monkeypatch, heavy):
    sizes, is_due = [], Pace.is_due
    monkeypatch.setattr(Pace, "is_due", lambda *a: sizes.append(a[3]) or is_due(*a))
    step = tfinspect.watch(tf.function(lambda text: tf.ones(25_000 if heavy == "result" else 1)))
    step(tf.constant(b"x" * (100_000 if heavy == "strings" else 1)))
    assert 100_000 <= sizes[0] < 101_000


def test_a_loop_of_single_batches_does_not_keep_its_model_alive():
    with tfinspect.capture():
        model = net()
        model.predict_on_batch(data()[0])
        reference = weakref.ref(model)
        del model
        keras.backend.clear_session()
        assert reference() is None


def test_the_run_of_a_dropped_function_lets_its_weights_go():
    def watch_and_drop():
        model = net()
        step = tfinspect.watch(tf.function(lambda x: model(x)))
        step(data()[0])
        return step.run, weakref.ref(model.weights[0].value.handle)

    run, kernel = watch_and_drop()
    keras.backend.clear_session()
    assert run.findings == []
    gc.collect()
    assert kernel() is None


def test_a_script_that_dies_in_another_callback_still_saves_its_run(tmp_path):
    script = """
import keras, numpy as np, tfinspect
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
model.fit(np.ones((8, 1)), np.ones(8), callbacks=[tfinspect.Callback(save_to="run"), fail])
"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"ZeroDivisionError" in ended.stderr
    assert tfinspect.load(tmp_path / "run").calls[0].raised


def test_a_thread_that_looks_at_the_run_amid_a_collection_does_not_freeze_the_fit():
    """The sidebar looks twice a second. Here a slow collection starts at each of its allocations
    in turn, while TensorFlow's threads enter and leave Python to run the generator."""
    script = """
import gc, threading, time
import keras, numpy as np, tfinspect

def batches():
    while looker.ident is None or looker.is_alive():
        yield np.ones((8, 1)), np.ones(8)

def look():
    gc.freeze()
    gc.callbacks.append(lambda *_: threading.current_thread() is looker and time.sleep(0.002))
    for turn in range(300):
        time.sleep(0.001)
        gc.set_threshold(gc.get_count()[0] + turn % 30)
        answers.append(run.source.active)
        gc.set_threshold(700)

looker, answers = threading.Thread(target=look), []
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
start = lambda batch, logs: batch == 3 and looker.start()
with tfinspect.capture() as run:
    model.fit(batches(), verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=start)])
assert answers == [True] * 300 and not run.source.active, answers
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
