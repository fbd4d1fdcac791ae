"""A scan's time beside that of a plain epoch, and its memory as the data grows."""

import statistics
import threading
import time

import numpy as np
import psutil
import tensorflow as tf

import tfinspect
from tests.benchmarks import zoo
from tests.benchmarks.growth import resident
from tests.benchmarks.sides import in_turns, ratio

ROUNDS = 5
BAD_SHARE = 0.01
CASES = [("tiny", 32, 3000, False), ("tiny", 32, 3000, True), ("MLP", 128, 500, False)]


def seconds(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def data_with_faults(name, size, batches):
    """Clean arrays, and the inputs again with one NaN in every hundredth batch."""
    x, y = zoo.data_for(name)
    x, y = np.resize(x, (size * batches, *x.shape[1:])), np.resize(y, size * batches)
    rng, dirty = np.random.default_rng(0), x.copy()
    bad = rng.choice(batches, int(batches * BAD_SHARE), replace=False) * size + size // 3
    dirty[bad, rng.integers(x.shape[1], size=len(bad))] = np.nan
    return x, y, dirty, sorted(bad)


def piped(x, y, size):
    slices = tf.data.Dataset.from_tensor_slices((x, y))
    return slices.map(lambda x, y: (x * 0.5, y)).shuffle(1000).batch(size).prefetch(2)


def speed():
    """The epoch's step is compiled beforehand. The scan's time includes all of its set-up."""
    print("Model | Batches | Plain epoch, s | Control | Scan")
    for name, size, batches, in_pipeline in CASES:
        model, (x, y, dirty, bad) = zoo.compiled(name), data_with_faults(name, size, batches)
        clean, faulty = ((piped(a, y, size),) if in_pipeline else (a, y) for a in (x, dirty))
        options = {} if in_pipeline else {"batch_size": size}
        fit = {"verbose": 0, "shuffle": not in_pipeline, **options}
        model.fit(x[: size * 2], y[: size * 2], size, verbose=0)
        plain, scan, control = [], [], []
        for _ in range(ROUNDS):
            plain.append(seconds(model.fit, *clean, **fit))
            scan.append(seconds(tfinspect.scan, model, *faulty, **options))
            assert list(tfinspect.last().origin.samples) == bad
            control.append(seconds(model.fit, *clean, **fit))
        label = name + ", tf.data" * in_pipeline
        cells = f"{statistics.median(plain):.1f}", ratio(control, plain), ratio(scan, plain)
        print(" | ".join([label, str(batches), *cells]), flush=True)


def many_bad(bad_count=10_000, rounds=3):
    """CPU time, on all threads, of a scan with that many samples that hold a NaN.

    Each row has a scan of the same data without them, and that once more as a control.
    """
    print(
        "Samples | Bad | Clean scan, s | Control | With the bad, s | For each bad one, ms | Added"
    )
    model, rng = zoo.compiled("tiny"), np.random.default_rng(0)
    for count in (2 * bad_count, 10 * bad_count):
        x, y = (part[:count] for part in zoo.data_for("tiny", count // 3840 + 1))
        model.fit(x[:64], y[:64], verbose=0)
        dirty, bad = x.copy(), np.sort(rng.choice(count, bad_count, replace=False))
        dirty[bad, rng.integers(x.shape[1], size=bad_count)] = np.nan
        tfinspect.scan(model, x[:640], y[:640])
        times = [[], [], []]
        for side in in_turns([0, 1, 2], rounds):
            began = time.process_time()
            found = tfinspect.scan(model, dirty if side == 2 else x, y).bad_samples()
            times[side].append(time.process_time() - began)
            assert list(found["sample"]) == list(bad) * (side == 2)
        clean, _, own = map(statistics.median, times)
        each, added = own / bad_count * 1e3, (own - clean) / bad_count * 1e3
        cells = f"{clean:.2f}", ratio(times[1], times[0]), *(f"{c:.2f}" for c in (own, each, added))
        print(" | ".join([str(count), str(bad_count), *cells]), flush=True)


def peak_growth(function):
    """In MiB, over what the process held before."""
    start, peak, done = resident(), 0, threading.Event()
    worker = threading.Thread(target=lambda: (function(), done.set()))
    worker.start()
    while worker.is_alive():
        peak = max(peak, psutil.Process().memory_info().rss / 2**20)
        done.wait(0.01)
    return peak - start


def memory():
    """The records are computed as they are read, so the process never holds them all."""
    model, size = zoo.compiled("MLP"), 128

    def records(numbers):
        is_sound = tf.cast(numbers % int(size / BAD_SHARE) != 5, tf.float32)
        return tf.ones([784]) / is_sound[:, None], numbers % 10

    def scan(batches):
        tfinspect.scan(model, tf.data.Dataset.range(batches * size).batch(size).map(records))

    scan(2)
    print("Batches | Data, MiB | Peak growth of memory, MiB")
    for batches in (100, 1000):
        growth = peak_growth(lambda batches=batches: scan(batches))
        assert len(tfinspect.last().origin.samples) == batches * BAD_SHARE
        print(f"{batches} | {batches * size * 784 * 4 / 2**20:.0f} | {growth:.0f}")
