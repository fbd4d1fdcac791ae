"""How memory and replay time grow with steps, calls, runs and loop length."""

import contextlib
import ctypes
import gc
import statistics
import subprocess
import sys
import time

import keras
import numpy as np
import psutil

import tfinspect
from tests.benchmarks import zoo


def resident():
    """In MiB, after the allocator has given back what is free."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    return psutil.Process().memory_info().rss / 2**20


def memory():
    model, (x, y) = zoo.compiled("MLP"), zoo.data_for("MLP")

    def fit(**options):
        model.fit(x[:1280], y[:1280], 128, verbose=0, **options)

    def over_steps(watching):
        marks = {}
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: epoch in (99, 999) and marks.update({epoch: resident()})
        )
        with watching():
            fit(epochs=1000, callbacks=[note])
        return marks[999] - marks[99]

    def over_fits(outer, inner):
        with outer():
            for number in range(100):
                with inner():
                    fit()
                if number == 49:
                    early = resident()
            return resident() - early

    plain, watched = contextlib.nullcontext, tfinspect.capture
    fit()
    print("Growth of memory, MiB | Plain | Watched")
    print(f"1,000 to 10,000 steps | {over_steps(plain):+.0f} | {over_steps(watched):+.0f}")
    control = over_fits(plain, plain)
    print(f"50 to 100 fits in one capture | {control:+.0f} | {over_fits(watched, plain):+.0f}")
    print(f"50 to 100 runs | {control:+.0f} | {over_fits(plain, watched):+.0f}")


def replay():
    print("LSTM time steps | Replay, s | Per time step, ms | Dumps | Values kept, MiB")
    for length in (100, 1000):
        model = keras.Sequential([keras.layers.LSTM(32), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        with tfinspect.capture() as run:
            model.fit(np.random.rand(16, length, 8), np.zeros(16), verbose=0)
        (step,) = run.steps
        began = time.perf_counter()
        count = len(step.dumps)
        seconds = time.perf_counter() - began
        kept = run.source.shelf.get(step).values_size / 2**20
        print(f"{length} | {seconds:.1f} | {seconds / length * 1e3:.1f} | {count} | {kept:.0f}")


LOAD = """
import time, IPython
shell = IPython.InteractiveShell.instance()
began = time.perf_counter()
shell.run_line_magic("load_ext", "tfinspect")
print(time.perf_counter() - began)
"""


def load():
    times = [float(subprocess.check_output([sys.executable, "-c", LOAD])) for _ in range(5)]
    print(f"%load_ext tfinspect | {statistics.median(times):.2f} s")
