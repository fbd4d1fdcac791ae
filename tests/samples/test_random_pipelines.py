"""On pipelines built at random, `fit` and `scan` name the planted record, or say why they cannot.

The test writes the data, so it knows the record's position and line. Whether training meets the
record is found by iterating the pipeline plainly. TFINSPECT_PIPELINES sets how many are tried.
"""

import gzip
import itertools
import os
import random
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

import tfinspect
from tests.samples.test_scan import errors, log, net
from tfinspect.diagnose.samples import evidence_of

pytestmark = pytest.mark.xdist_group("random-pipelines")

Dataset = tf.data.Dataset

COUNT = int(os.environ.get("TFINSPECT_PIPELINES", "8"))
RECORDS, BATCH_SIZE, STEPS = 24, 4, 40


class Planted(NamedTuple):
    """A dataset of rows with two numbers, and the right name of its one bad record."""

    data: Dataset
    sample: int
    source: str | None = None


def from_arrays(rng, rows, bad, folder):
    kind = rng.choice(["slices", "columns", "lookup", "blocks", "generator"])
    if kind == "slices":
        return Planted(Dataset.from_tensor_slices(rows), bad)
    if kind == "columns":
        columns = Dataset.zip(tuple(map(Dataset.from_tensor_slices, rows.T)))
        return Planted(columns.map(lambda a, b: tf.stack([a, b])), bad)
    if kind == "lookup":
        return Planted(Dataset.range(RECORDS).map(lambda at: tf.gather(rows, at)), bad)
    if kind == "generator":
        spec = tf.TensorSpec([2])
        return Planted(Dataset.from_generator(lambda: iter(rows), output_signature=spec), bad)
    blocks = Dataset.from_tensor_slices(rows.reshape(-1, 6, 2))
    data = blocks.unbatch() if rng.random() < 0.5 else blocks.flat_map(Dataset.from_tensor_slices)
    return Planted(data, bad, f"element {bad // 6}, item {bad % 6}")


def opened(rng, paths, reader):
    """The records of all the files, read in one of the ways that people use."""
    kind = rng.choice(["list", "flat_map", "interleave", "parallel", "shuffled"])
    files = Dataset.from_tensor_slices(paths)
    if kind == "list":
        return reader(paths)
    if kind == "flat_map":
        return files.flat_map(reader)
    if kind == "interleave":
        return files.interleave(reader, 2, rng.randint(1, 3))
    if kind == "parallel":
        return files.interleave(reader, 3, num_parallel_calls=2, deterministic=rng.random() < 0.5)
    return Dataset.list_files(paths).interleave(reader, 2)


def from_files(rng, rows, bad, folder):
    """Three files. `write` fills one, and gives the place of each of its rows and its length."""
    write, reader, parse = rng.choice([text_files, csv_files, csv_files, binary_files])(rng)
    cuts = [0, *sorted(rng.sample(range(2, RECORDS, 2), 2)), RECORDS]
    paths, names, first = [str(folder / f"part_{n}") for n in range(3)], [], 0
    for path, start, stop in zip(paths, cuts, cuts[1:], strict=False):
        places, length = write(path, rows[start:stop])
        names += [(first + position, f"{path}, {place}") for position, place in places]
        first += length
    return Planted(parse(opened(rng, paths, reader)), *names[bad])


def save(path, text, compression):
    with (gzip.open if compression else open)(path, "wb") as file:
        file.write(text.encode())


def text_files(rng):
    header, end, packed = rng.randint(0, 1), rng.choice(["\n", "\r\n"]), rng.choice(["", "GZIP"])

    def write(path, rows):
        lines = ["a,b"] * header + [f"{a},{b}" for a, b in rows]
        save(path, end.join(lines) + rng.choice(["", end]), packed)
        return [(at, f"line {at + 1}") for at in range(header, len(lines))], len(lines)

    def reader(paths):
        return tf.data.TextLineDataset(paths, packed).filter(lambda line: line != "a,b")

    return write, reader, lambda d: d.map(lambda text: tf.stack(tf.io.decode_csv(text, [0.0] * 2)))


def csv_files(rng):
    header, quotes, is_damaged = (rng.random() < chance for chance in (0.5, 0.7, 0.4))
    end, comma = rng.choice(["\n", "\r\n", "\r"]), rng.choice(",;\t")
    packed = rng.choice(["", "GZIP"])
    quoted = [f'"two{end}lines"', f'"a{comma} b"', f'"say ""hi""{end}{end}"']
    notes = ["plain", "", *(quoted if quotes else ['"opened', '12" pizza'])]
    damage = ["", "too few", comma.join("1234"), comma.join(["x", "not a number", "1"])]
    damage += [comma.join(['stray"quote', "1", "1"])] if quotes else []

    def write(path, rows):
        text, places, count = comma.join(["note", "a", "b"]) + end if header else "", [], 0
        for a, b in rows:
            if is_damaged and rng.random() < 0.3:
                text, count = text + rng.choice(damage) + end, count + 1
            places.append((count, f"line {text.count(end) + 1}"))
            text, count = text + comma.join([rng.choice(notes), str(a), str(b)]) + end, count + 1
        save(path, text, packed)
        return places, count

    def reader(paths):
        options = {"header": header, "field_delim": comma, "use_quote_delim": quotes}
        cells = tf.data.experimental.CsvDataset(paths, ["", 0.0, 0.0], packed, **options)
        return cells.ignore_errors() if is_damaged else cells

    return write, reader, lambda data: data.map(lambda note, a, b: tf.stack([a, b]))


def binary_files(rng):
    """TFRecords, which may hold two rows each or be cut off, or records of a fixed length."""
    kind = rng.choice(["whole", "cut off", "pairs", "fixed"])

    def write(path, rows):
        if kind == "fixed":
            rows.tofile(path)
        else:
            records = list(rows.reshape(-1, 4) if kind == "pairs" else rows)
            with tf.io.TFRecordWriter(path) as writer:
                for record in records + records[:1] * (kind == "cut off"):
                    writer.write(record.tobytes())
        if kind == "cut off":
            os.truncate(path, os.path.getsize(path) - 3)
        if kind == "pairs":
            places = [(at // 2, f"record {at // 2}, item {at % 2}") for at in range(len(rows))]
            return places, len(rows) // 2
        return [(at, f"record {at}") for at in range(len(rows))], len(rows) + (kind == "cut off")

    def reader(paths):
        if kind == "fixed":
            return tf.data.FixedLengthRecordDataset(paths, 8)
        records = tf.data.TFRecordDataset(paths)
        return records.ignore_errors() if kind == "cut off" else records

    def parse(data):
        shape = [2, 2] if kind == "pairs" else [2]
        data = data.map(lambda record: tf.reshape(tf.io.decode_raw(record, tf.float32), shape))
        return data.unbatch() if kind == "pairs" else data

    return write, reader, parse


def jitter(x):
    return x + tf.random.uniform(tf.shape(x), 0, 0.01)


def mixup(x):
    return 0.7 * x + 0.3 * tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0])))


ON_BATCHES = {
    "scale": lambda x: x * 2,
    "jitter": jitter,
    "reverse": lambda x: x[::-1],
    "roll": lambda x: tf.roll(x, 1, 0),
    "blend": lambda x: 0.7 * x + 0.3 * tf.reverse(x, [0]),
    "mixup": mixup,
    "add the mean": lambda x: x + 0.1 * tf.reduce_mean(x, 0),
    "drop a row": lambda x: x[1:],
}


def zipped(data, other):
    return Dataset.zip((data, other)).map(lambda row, weight: row * weight)


def ones(count):
    return Dataset.from_tensor_slices(tf.ones([count]))


STAGES = {
    "shuffle": lambda data, n, rng: data.shuffle(n * 3),
    "fixed shuffle": lambda data, n, rng: data.shuffle(n * 3, n, reshuffle_each_iteration=False),
    "filter": lambda data, n, rng: (
        data.enumerate().filter(lambda at, _: at != n).map(lambda _, x: x)
    ),
    "filter by value": lambda data, n, rng: data.filter(lambda x: x[0] % (n + 3) != 0),
    "random filter": lambda data, n, rng: data.filter(lambda _: tf.random.uniform([]) < 0.9),
    "map": lambda data, n, rng: data.map(lambda x: x * 2, rng.choice([None, 2])),
    "sloppy map": lambda data, n, rng: data.map(lambda x: x * 2, 2, deterministic=False),
    "jitter": lambda data, n, rng: data.map(jitter),
    "cache": lambda data, n, rng: data.cache(),
    "prefetch": lambda data, n, rng: data.prefetch(2),
    "repeat": lambda data, n, rng: data.repeat(2),
    "take": lambda data, n, rng: data.take(RECORDS - n),
    "skip": lambda data, n, rng: data.skip(n - 2),
    "shard": lambda data, n, rng: data.shard(2, n % 2),
    "rebatch": lambda data, n, rng: data.batch(n).unbatch(),
    "map on batches": lambda data, n, rng: (
        data.batch(n).map(rng.choice(list(ON_BATCHES.values()))).unbatch()
    ),
    "zip": lambda data, n, rng: zipped(data, ones(RECORDS)),
    "zip, shorter": lambda data, n, rng: zipped(data, ones(RECORDS - n).shuffle(n)),
    "zip, repeated": lambda data, n, rng: zipped(data, ones(n).repeat()),
    "concatenate": lambda data, n, rng: Dataset.from_tensors([1.0, 1.0]).concatenate(data),
}


@tf.autograph.experimental.do_not_convert  # AutoGraph would take a quarter of the time.
def random_pipeline(rng, folder):
    """The bad record holds a NaN, or a negative number that a map or the model cannot take."""
    rows = np.float32([(1 + number, rng.uniform(1, 2)) for number in range(RECORDS)])
    bad, fault = rng.randrange(RECORDS), rng.choice(["stored", "map", "model"])
    rows[bad, 1] = np.nan if fault == "stored" else -1000
    planted = rng.choice([from_arrays, from_files, from_files])(rng, rows, bad, folder)
    data, names = planted.data, rng.sample(list(STAGES), rng.randint(1, 4))
    for name in names:
        data = STAGES[name](data, rng.randint(3, 6), rng)
    data = data.map(tf.sqrt) if fault == "map" else data
    is_endless = rng.random() < 0.3
    data = (data.repeat() if is_endless else data).map(lambda x: (x, 1.0))
    data = rng.choice([data.batch, data.padded_batch])(BATCH_SIZE, drop_remainder=is_endless)
    if rng.random() < 0.3:
        names.append(last := rng.choice([name for name in ON_BATCHES if name != "drop a row"]))
        data = data.map(lambda x, y: (ON_BATCHES[last](x), y))
    print(fault, names, planted[1:], "endless" if is_endless else "")
    return planted._replace(data=data), is_endless


@pytest.fixture(scope="module")
def model():
    return net(log(), columns=2)


@pytest.fixture(scope="module")
def outcomes(request):
    counts = Counter()
    yield counts
    if "TFINSPECT_PIPELINES" in os.environ:
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print("", *(f"{key}: {counts[key]}" for key in sorted(counts)), sep="\n")


def outcome(run, planted, reasons):
    """Fails if any other record is named, or if none is and no reason is given."""
    named = []
    for error in errors(run):
        of_scan = [(one.sample, one.source) for one in error.bad_samples]
        named += of_scan or itertools.zip_longest(error.samples or (), error.sources or ())
    for sample, source in named:
        if sample is not None:
            assert (sample, source) == planted[1:]
        elif source and re.search(r", (line|record) \d", source):
            assert planted.source in source.split(" with ")
    if any(sample is not None for sample, _ in named):
        return "named"
    assert any(reason and reason in str(run) for reason in reasons)
    return "declined"


@pytest.mark.parametrize("seed", range(COUNT))
def test_the_planted_record_is_named_or_a_reason_is_given(seed, model, outcomes, tmp_path):
    planted, is_endless = random_pipeline(random.Random(seed), tmp_path)
    weights, data = model.get_weights(), planted.data

    run = tfinspect.scan(model, data)
    if errors(run):
        outcomes[f"scan {outcome(run, planted, run.calls[0].scan.notes)}"] += 1
    elif run.unwatched:
        outcomes["scan said that data was unread"] += 1
    else:
        batches = data.repeat(2).take(STEPS).as_numpy_iterator()
        assert all((x > 0).all() for x, _ in batches)
        outcomes["scan rightly found nothing"] += 1

    with tfinspect.capture() as run:
        model.fit(data, steps_per_epoch=STEPS if is_endless else None, verbose=0, shuffle=False)
    model.set_weights(weights)
    if errors(run):
        reasons = [evidence.untraced for evidence in map(evidence_of, errors(run)) if evidence]
        outcomes[f"fit {outcome(run, planted, reasons)}"] += 1
    else:
        outcomes["fit did not meet the record"] += 1
