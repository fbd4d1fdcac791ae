"""Steady step time, over that of a plain call.

Each side is one long fit on a thread of its own, and the fits take turns epoch by epoch. So the
machine's changes of pace hit all sides alike, and set-up and the first epoch are left out.
Only the public API is used, so that another release of the package can be timed too.
"""

import contextlib
import itertools
import statistics
import tempfile
import threading
import time

import keras
import tensorflow as tf

import tfinspect
from tests.benchmarks import zoo
from tests.benchmarks.sides import in_turns, ratio

ROUNDS = 31
PEER_ROUNDS = 5
WHOLE_ROUNDS = 15
WHOLE_COLUMNS = "Plain step, ms | Control | tfinspect | Without the replay for warnings"


@contextlib.contextmanager
def check_numerics():
    tf.debugging.enable_check_numerics()
    try:
        yield []
    finally:
        tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def debugger_v2():
    with tempfile.TemporaryDirectory() as folder:
        tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH", -1)
        try:
            yield []
        finally:
            tf.debugging.experimental.disable_dump_debug_info()


SIDES = {
    "plain": lambda: contextlib.nullcontext([]),
    "control": lambda: contextlib.nullcontext([]),
    "tfinspect": lambda: contextlib.nullcontext([tfinspect.Callback()]),
    "TerminateOnNaN": lambda: contextlib.nullcontext([keras.callbacks.TerminateOnNaN()]),
}
PEERS = {"check_numerics": check_numerics, "Debugger V2": debugger_v2}
CAPTURES = [contextlib.nullcontext, contextlib.nullcontext, tfinspect.capture]


class Side(keras.callbacks.Callback):
    def __init__(self, setting, model, data, batch, rounds):
        super().__init__()
        self.seconds, self.failed = [], False
        self.turn, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.thread = threading.Thread(target=self.fit, args=(setting, model, data, batch, rounds))
        self.thread.start()
        self.done.acquire()

    def fit(self, setting, model, data, batch, rounds):
        try:
            with setting() as callbacks:
                model.fit(*data, batch, rounds + 1, verbose=0, callbacks=[*callbacks, self])
        except tf.errors.OpError:
            self.failed = True
        self.done.release()

    def on_epoch_begin(self, epoch, logs=None):
        if epoch:
            self.done.release()
            self.turn.acquire()
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        if epoch:
            self.seconds.append(time.perf_counter() - self.began)

    def take_turn(self):
        if self.thread.is_alive() and len(self.seconds) < self.params["epochs"] - 1:
            self.turn.release()
            self.done.acquire()


def take_turns(sides, rounds=ROUNDS):
    for side in in_turns(sides, rounds):
        if not side.failed:
            side.take_turn()


def fit_row(name, options, settings=SIDES, rounds=ROUNDS):
    data, (_, batch, steps) = zoo.data_for(name), zoo.MODELS[name]
    sides = [Side(s, zoo.compiled(name, **options), data, batch, rounds) for s in settings.values()]
    take_turns(sides, rounds)
    plain = sides[0].seconds
    cells = ["fails" if side.failed else ratio(side.seconds, plain) for side in sides[1:]]
    return [f"{statistics.median(plain) / steps * 1e3:.2f}", *cells]


def rewinding(model):
    """Gives a function that puts the model back as it is now, so that all fits learn alike."""
    state = [(v, v.numpy()) for v in (*model.variables, *model.optimizer.variables)]
    return lambda: [variable.assign(value) for variable, value in state]


def whole_calls(model, call, steps, rounds):
    """Times a call plainly, as a control, and under `capture` with all that this adds.

    The last cell leaves out the block's end, where a healthy step is replayed for warnings.
    """
    model.optimizer.build(model.trainable_weights)
    seconds, checked, rewind = [[], [], []], [], rewinding(model)
    for side in in_turns([0, 1, 2], rounds + 1):
        rewind()
        began = time.perf_counter()
        with CAPTURES[side]() as run:
            call()
            if run is not None:
                _ = run.steps  # This checks the latest steps.
                checked.append(time.perf_counter() - began)
        seconds[side].append(time.perf_counter() - began)
    assert tfinspect.last().calls[0].step_count == steps
    plain, *others = (times[1:] for times in (*seconds, checked))
    return [f"{statistics.median(plain) / steps * 1e3:.2f}", *(ratio(s, plain) for s in others)]


def predict_row(name, options):
    x, batch = zoo.data_for(name, rounds=4)[0], zoo.MODELS[name][1]
    model = zoo.compiled(name, **options)
    steps = len(x) // batch
    return whole_calls(model, lambda: model.predict(x, batch, verbose=0), steps, WHOLE_ROUNDS)[:3]


def variants():
    for name, jit in itertools.product(zoo.MODELS, (False, True)):
        yield name + ", XLA" * jit, name, {"jit_compile": jit}


def main():
    print("Call | Model | Plain step, ms | Control | tfinspect | TerminateOnNaN")
    for label, name, options in variants():
        print(" | ".join(["fit", label, *fit_row(name, options)]), flush=True)
        print(" | ".join(["predict", label, *predict_row(name, options)]), flush=True)


def peers():
    """TensorFlow's own debuggers."""
    print("Model | Plain step, ms | Control |", " | ".join(PEERS))
    settings = {side: SIDES[side] for side in ("plain", "control")} | PEERS
    for label, name, options in variants():
        print(" | ".join([label, *fit_row(name, options, settings, PEER_ROUNDS)]), flush=True)


def short_epochs(epochs=9, rounds=31):
    """The transformer in epochs of 12 steps, from a fit's second epoch to the end of its last.

    Whether a fit's steps have page faults depends on its model's and its thread's memory. So here
    all sides share one model and one thread, and many fits take turns.
    """
    print("Model | Plain step, ms | Control | tfinspect")
    data, (_, batch, steps) = zoo.data_for("transformer"), zoo.MODELS["transformer"]
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    for jit in (False, True):
        model, seconds = zoo.compiled("transformer", jit_compile=jit), [[], [], []]
        model.fit(*data, batch, verbose=0, callbacks=[tfinspect.Callback()])
        rewind = rewinding(model)
        for side in in_turns([0, 1, 2], rounds):
            rewind()
            watching = [tfinspect.Callback()] if side == 2 else []
            model.fit(*data, batch, epochs, verbose=0, callbacks=[*watching, clock])
            seconds[side].append(ends[-1] - ends[-epochs])
        plain, control, own = seconds
        step = f"{statistics.median(plain) / steps / (epochs - 1) * 1e3:.2f}"
        cells = "transformer" + ", XLA" * jit, step, ratio(control, plain), ratio(own, plain)
        print(" | ".join(cells), flush=True)


def modes():
    """The compile options under which watching does cost time."""
    print("Option | Model | Plain step, ms | Control | tfinspect | TerminateOnNaN")
    for name, options in (
        ("tiny", {"steps_per_execution": 30}),
        ("MLP", {"steps_per_execution": 30}),
        ("MLP", {"run_eagerly": True}),
    ):
        print(" | ".join([str(options), name, *fit_row(name, options)]), flush=True)


def grouped(rounds=31):
    """Whole fits of the tiny model with `steps_per_execution=30`."""
    print(f"Steps | {WHOLE_COLUMNS}")
    (x, y), batch = zoo.data_for("tiny", rounds=25), zoo.MODELS["tiny"][1]
    model, steps = zoo.compiled("tiny", steps_per_execution=30), len(x) // batch
    row = whole_calls(model, lambda: model.fit(x, y, batch, verbose=0), steps, rounds)
    print(" | ".join([str(steps), *row]))


def custom_epoch(model, batches):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return lambda: [step(x, y) for x, y in batches]


class LoopSide(Side):
    def fit(self, setting, model, data, batch, rounds):
        self.set_params({"epochs": rounds + 1})
        run_epoch = custom_epoch(model, batches_of(data, batch))
        with setting():
            for epoch in range(rounds + 1):
                self.on_epoch_begin(epoch)
                run_epoch()
                self.on_epoch_end(epoch)
        self.done.release()


def batches_of(data, batch):
    return list(tf.data.Dataset.from_tensor_slices(data).batch(batch))


def loop():
    """The steady steps of a custom loop around a `tf.function`."""
    print("Model | Plain step, ms | Control | tfinspect")
    for name, (_, batch, steps) in zoo.MODELS.items():
        data = zoo.data_for(name)
        sides = [LoopSide(each, zoo.compiled(name), data, batch, ROUNDS) for each in CAPTURES]
        take_turns(sides)
        assert tfinspect.last().calls[0].step_count == steps * (ROUNDS + 1)
        plain, control, own = (side.seconds for side in sides)
        step = f"{statistics.median(plain) / steps * 1e3:.2f}"
        print(" | ".join([name, step, ratio(control, plain), ratio(own, plain)]), flush=True)


def short_loop(rounds=21):
    """Whole short loops around a `tf.function` that is already traced."""
    print(f"Model | Steps | {WHOLE_COLUMNS}")
    for name, (_, batch, _) in zoo.MODELS.items():
        batches = batches_of(zoo.data_for(name, rounds=4), batch)
        model = zoo.compiled(name)
        row = whole_calls(model, custom_epoch(model, batches), len(batches), rounds)
        print(" | ".join([name, str(len(batches)), *row]), flush=True)
