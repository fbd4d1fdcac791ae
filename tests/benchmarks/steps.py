"""Steady step time, over that of a plain call.

Each side is one long fit on a thread of its own, and the fits take turns epoch by epoch. So the
machine's changes of pace hit all sides alike, and set-up and the first epoch are left out.
"""

import contextlib
import statistics
import tempfile
import threading
import time

import keras
import tensorflow as tf

import tfinspect
from tests.benchmarks import zoo

ROUNDS = 31
PEER_ROUNDS = 5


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


def take_turns(sides):
    for number in range(ROUNDS):
        for side in sides[:: 1 if number % 2 else -1]:
            if not side.failed:
                side.take_turn()


def ratio(seconds, plain):
    return f"{statistics.median(a / b for a, b in zip(seconds, plain, strict=False)):.2f}"


def fit_row(name, options, peers):
    data, (_, batch, steps) = zoo.data_for(name), zoo.MODELS[name]
    sides = {}
    for side, setting in (SIDES | peers).items():
        rounds = PEER_ROUNDS if side in peers else ROUNDS
        sides[side] = Side(setting, zoo.compiled(name, **options), data, batch, rounds)
    take_turns(list(sides.values()))
    plain = sides.pop("plain").seconds
    cells = ["fails" if side.failed else ratio(side.seconds, plain) for side in sides.values()]
    return [f"{statistics.median(plain) / steps * 1e3:.2f}", *cells]


def whole_calls(calls, steps):
    """Times a plain call, a control and one under `capture`, which includes tfinspect's set-up."""
    seconds = [[], [], []]
    for number in range(ROUNDS + 1):
        for side in range(3)[:: 1 if number % 2 else -1]:
            began = time.perf_counter()
            with CAPTURES[side]():
                calls[side]()
            seconds[side].append(time.perf_counter() - began)
    assert tfinspect.last().calls[0].step_count == steps
    plain, control, watched = (times[1:] for times in seconds)
    step = statistics.median(plain) / steps * 1e3
    return [f"{step:.2f}", ratio(control, plain), ratio(watched, plain)]


def predict_row(name, options):
    x, batch = zoo.data_for(name, rounds=4)[0], zoo.MODELS[name][1]
    model = zoo.compiled(name, **options)
    return whole_calls([lambda: model.predict(x, batch, verbose=0)] * 3, len(x) // batch)


def main(peers=True):
    print("Call | Model | Plain step, ms | Control |", " | ".join([*SIDES, *PEERS][2:]))
    for name in zoo.MODELS:
        for jit in (False, True):
            label, options = name + ", XLA" * jit, {"jit_compile": jit}
            row = fit_row(name, options, PEERS if peers else {})
            print(" | ".join(["fit", label, *row]), flush=True)
            print(" | ".join(["predict", label, *predict_row(name, options)]), flush=True)


def modes():
    """The compile options under which watching does cost time."""
    print("Option | Model | Plain step, ms | Control | tfinspect | TerminateOnNaN")
    for name, options in (
        ("tiny", {"steps_per_execution": 30}),
        ("MLP", {"steps_per_execution": 30}),
        ("MLP", {"run_eagerly": True}),
    ):
        print(" | ".join([str(options), name, *fit_row(name, options, {})]), flush=True)
    (x, y), batch = zoo.data_for("tiny", rounds=25), zoo.MODELS["tiny"][1]
    models = [zoo.compiled("tiny", steps_per_execution=30) for _ in range(3)]
    fits = [lambda model=model: model.fit(x, y, batch, verbose=0) for model in models]
    row = whole_calls(fits, len(x) // batch)
    print(" | ".join([f"The first, as whole calls of {len(x) // batch} steps", "tiny", *row]))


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
    """A custom loop around a `tf.function`: its steady steps, then whole short loops."""
    print("Model | Plain step, ms | Control | tfinspect | Short loop, steps | Control | tfinspect")
    for name, (_, batch, steps) in zoo.MODELS.items():
        data = zoo.data_for(name)
        sides = [LoopSide(each, zoo.compiled(name), data, batch, ROUNDS) for each in CAPTURES]
        take_turns(sides)
        assert tfinspect.last().calls[0].step_count == steps * (ROUNDS + 1)
        plain, control, own = (side.seconds for side in sides)
        step = statistics.median(plain) / steps * 1e3
        steady = f"{step:.2f}", ratio(control, plain), ratio(own, plain)
        batches = batches_of(zoo.data_for(name, rounds=4), batch)
        short = whole_calls([custom_epoch(zoo.compiled(name), batches) for _ in sides], steps * 4)
        print(" | ".join([name, *steady, str(steps * 4), *short[1:]]), flush=True)
