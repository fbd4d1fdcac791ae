"""Records are followed through `tf.data`. The oracle is a list of the planted ones."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tests.samples.test_rescan import fitted
from tests.samples.test_scan import Shelves, errors, listed, log, net, table
from tfinspect.diagnose import given_row
from tfinspect.monitor import recording

pytestmark = pytest.mark.xdist_group("pipelines")

Dataset = tf.data.Dataset


def write_lines(path, rows, header=""):
    path.write_text(header + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def model():
    model = net(columns=2)
    model.train_on_batch(np.ones((2, 2)), np.ones(2))
    return model


def test_a_scan_moves_no_shuffle_or_seed_on_and_fills_no_cache(model, tmp_path):
    def epochs(scans):
        keras.utils.set_random_seed(3)
        noise = layers.GaussianNoise(0.1)
        data = Dataset.from_tensor_slices(table(24, 2)).cache(str(tmp_path / f"cache{scans}"))
        data = data.shuffle(9).map(lambda x, y: (noise(x, training=True) + tf.random.normal([]), y))
        grouped = data.bucket_by_sequence_length(lambda x, y: 0, [1], [4, 4])
        for each in (data.batch(4), grouped) if scans else ():
            tfinspect.scan(model, each)
        assert not list(tmp_path.glob(f"cache{scans}*"))
        return [list(data.as_numpy_iterator()) for _ in range(2)], tf.random.normal([]).numpy()

    np.testing.assert_equal(epochs(scans=True), epochs(scans=False))


def test_python_in_a_pipeline_draws_from_streams_of_its_own(model):
    def jitter(x):
        return np.float32(x + np.random.rand())

    def apply(x, y):
        return tf.ensure_shape(tf.numpy_function(jitter, [x], tf.float32), [2]), y

    stream = np.random.get_state()
    tfinspect.scan(model, Dataset.from_tensor_slices(table(24, 2)).map(apply).batch(4))
    np.testing.assert_equal(np.random.get_state(), stream)


def test_a_fixed_split_scans_only_its_own_side(model):
    x, y = table(40, 2)
    x[::4, 1], x[:, 0] = np.nan, np.arange(40)
    train = Dataset.from_tensor_slices((x, y)).shuffle(40, 5, False).take(25).batch(5)
    own = sorted(int(row[0]) for rows, _ in train for row in rows if np.isnan(row[1]))
    assert 0 < len(own) < 10
    assert list(tfinspect.scan(model, train).origin.samples) == own


def payments(folder):
    rows = np.float32([(1 + number, 0.5) for number in range(40)])
    rows[[7, 27], 0], rows[33, 1] = (-35.5, -2), np.nan
    paths = [write_lines(folder / f"{n}.csv", rows[n * 20 :][:20], "amount,hour\n") for n in (0, 1)]

    def parse(line):
        amount, hour = tf.io.decode_csv(line, [0.0, 0.0])
        return tf.stack([tf.math.log1p(amount), hour]), 1.0

    files = Dataset.list_files(paths, seed=0)
    return files.interleave(lambda path: tf.data.TextLineDataset(path).skip(1), 2).map(parse), paths


def test_a_scan_tells_a_stored_nan_from_one_that_a_map_makes(model, tmp_path):
    data, paths = payments(tmp_path)
    run = tfinspect.scan(model, data.shuffle(9).batch(8))
    made, stored = errors(run)
    assert (made.phase, made.op_type, made.file, made.cause) == ("input", "Log1p", __file__, "data")
    assert made.sources == (f"{paths[0]}, line 9", f"{paths[1]}, line 9")
    assert (stored.op_type, stored.sources) == (None, (f"{paths[1]}, line 15",))
    assert listed(run, "sample", "value")[:2] == [(8, -35.5), (29, -2)]
    assert "impute" not in str(made)
    assert given_row(made).text == "-35.5,0.5"


def test_the_value_of_a_nan_that_a_map_makes_is_the_operand(model):
    x = np.ones((16, 2), "float32")
    x[[3, 12], 1] = -4, -9
    data = Dataset.from_tensor_slices(x).map(lambda row: (row**0.5, 1.0))
    assert listed(tfinspect.scan(model, data.batch(8)), "sample", "value") == [(3, -4), (12, -9)]


def test_a_fit_finds_the_op_and_the_record_unasked(tmp_path):
    data, paths = payments(tmp_path)
    run = fitted(net(columns=2), data.take(16).shuffle(30, seed=1).batch(1))
    origin = run.origin
    assert (origin.phase, origin.op_type, origin.cause) == ("input", "Log1p", "data")
    assert "log1p(amount)" in origin.site.text
    assert origin.sources[0] in (f"{path}, line 9" for path in paths)
    assert origin.sources[0] in str(origin)
    assert origin.dump.inputs[0].get_tensor() in (-35.5, -2)
    assert [dump.op_type for dump in origin.trail] == ["DecodeCSV", "Log1p"]
    run.save(tmp_path / "run.tfinspect")
    assert str(tfinspect.load(tmp_path / "run.tfinspect").origin) == str(origin)


def test_a_fault_in_the_model_gets_its_record_through_padding():
    lengths = np.random.default_rng(0).integers(2, 9, 30)
    texts = [" ".join(["3"] * (length - 1) + [str(1 + n % 7)]) for n, length in enumerate(lengths)]
    texts[17] = "3 99"
    data = Dataset.from_tensor_slices(texts).shuffle(30, seed=0)
    data = data.map(lambda text: (tf.strings.to_number(tf.strings.split(text), tf.int32), 1.0))
    model = net(layers.Embedding(9, 2), layers.GlobalAveragePooling1D(), columns=None)
    with pytest.raises(tf.errors.InvalidArgumentError), tfinspect.capture() as run:
        model.fit(data.padded_batch(4), verbose=0, shuffle=False)
    assert errors(run)[0].samples == (17,)
    assert errors(tfinspect.scan(model, data.padded_batch(4)))[0].samples == (17,)


def test_a_map_on_whole_batches_blames_only_the_record_that_it_spreads(model):
    x, y = table(40, 2)
    x[21, 0] = np.nan
    data = Dataset.from_tensor_slices((x, y)).batch(8)
    data = data.map(lambda x, y: (tf.reverse(x - tf.reduce_mean(x, 0), [0]), y))
    assert listed(tfinspect.scan(model, data), "sample", "column") == [(21, 0)]
    assert fitted(net(columns=2), data).origin.samples in (None, (21,))


def test_random_augmentation_hides_the_row_from_a_fit_but_not_from_a_scan():
    x, y = table(40, 2)
    x[21, 0] = -5
    data = Dataset.from_tensor_slices((x, y)).shuffle(40)
    data = data.map(lambda x, y: (tf.sqrt(x + tf.random.uniform([2])), y)).batch(8)
    model = net(columns=2)
    run = fitted(model, data)
    assert run.origin.samples is None
    assert "random augmentation" in str(run)
    assert "tfinspect.scan" in str(run)
    assert "impute" not in str(run)
    origin = tfinspect.scan(model, data).origin
    assert (origin.op_type, origin.samples) == ("Sqrt", (21,))


def test_the_search_keeps_to_its_time(monkeypatch):
    monkeypatch.setattr(recording, "SEARCH_SECONDS", 0.0)
    monkeypatch.setattr(recording, "SEARCH_FRACTION", 0.0)
    x, y = table(40, 2)
    x[39, 0] = np.nan
    run = fitted(net(columns=2), Dataset.from_tensor_slices((x, y)).batch(4))
    assert run.origin.samples is None
    assert "time allowed" in str(run)


def test_a_generator_is_never_read_twice(model):
    x, y = table(12, 2)
    x[5, 0], starts = np.nan, []

    def records():
        starts.append(1)
        yield from zip(x, y, strict=True)

    def endless():
        while True:
            yield from records()

    specs = tf.TensorSpec([2]), tf.TensorSpec([1])
    data = Dataset.from_generator(records, output_signature=specs).batch(4)
    assert "cannot be read twice" in str(fitted(net(columns=2), data))
    assert len(starts) == 1
    assert tfinspect.scan(model, data.repeat()).origin.samples == (5,)
    assert len(starts) == 2
    data = Dataset.from_generator(endless, output_signature=specs).batch(4)
    with pytest.raises(ValueError, match="take"):
        tfinspect.scan(model, data)
    assert tfinspect.scan(model, data.take(3)).origin.samples == (5,)


def test_the_trace_ends_at_a_stage_with_no_rule(model):
    x, y = table(12, 2)
    x[5, 0] = np.nan
    data = Dataset.from_tensor_slices((x, y)).scan(0, lambda n, pair: (n + 1, pair)).batch(4)
    for run in tfinspect.scan(model, data), fitted(net(columns=2), data):
        assert (run.origin.samples, run.origin.sources) == (None, ("element 5 after scan",))
        assert "trace ends at the pipeline's scan stage" in str(run)


def both_ways(model, data):
    """The origins of a scan and of an ordinary fit."""
    return tfinspect.scan(model, data).origin, fitted(model, data).origin


def test_images_from_a_directory(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 255, (10, 6, 6, 3), np.uint8)
    pictures[7] = 128
    for number, picture in enumerate(pictures):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (folder / f"{number}.png").write_bytes(tf.io.encode_png(picture).numpy())
    data = keras.utils.image_dataset_from_directory(tmp_path, image_size=(6, 6), batch_size=4)

    def standardise(x, y):
        x = x - tf.reduce_mean(x, [1, 2, 3], keepdims=True)
        return x / tf.math.reduce_std(x, [1, 2, 3], keepdims=True), y

    model = keras.Sequential([keras.Input((6, 6, 3)), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    for origin in both_ways(model, data.map(standardise)):
        assert (origin.op_type, origin.cause) == ("RealDiv", "data")
        assert origin.sources == (str(tmp_path / "b" / "7.png"),)
        assert data.file_paths[origin.samples[0]] == origin.sources[0]
        np.testing.assert_array_equal(given_row(origin).image, pictures[7])


def test_texts_from_a_directory(tmp_path):
    for number in range(10):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text("!?" if number == 4 else f"good {number}")
    words = layers.TextVectorization(output_mode="count", vocabulary=["good"], dtype="float32")
    data = keras.utils.text_dataset_from_directory(tmp_path, batch_size=3)
    data = data.map(lambda text, y: (tf.cast(words(text), tf.float32), y))
    share = layers.Lambda(lambda counts: counts / tf.reduce_sum(counts, 1, keepdims=True))
    for origin in both_ways(net(share, columns=2), data):
        assert [Path(source).name for source in origin.sources] == ["4.txt"]


def test_windows_of_a_time_series():
    series, targets = table(30, 2)
    series[12, 0] = np.nan
    data = keras.utils.timeseries_dataset_from_array(series, targets, 3, batch_size=4, shuffle=True)
    windows = Dataset.from_tensor_slices(series).window(3, 1, drop_remainder=True)
    by_hand = windows.flat_map(lambda window: window.batch(3)).map(lambda w: (w, 1.0)).batch(4)
    for each in data, by_hand:
        model = keras.Sequential([keras.Input((3, 2)), layers.Flatten(), layers.Dense(1)])
        model.compile("sgd", "mse")
        scanned, seen = both_ways(model, each)
        assert scanned.samples == (10, 11, 12)
        assert set(seen.samples) <= {10, 11, 12}


def test_make_csv_dataset(tmp_path):
    rows = [
        (1.5 + n, "nan" if n == 22 else 0.5, '"two\nlines"' if n == 3 else "x", 1)
        for n in range(23)
    ]
    path = write_lines(tmp_path / "homes.csv", rows, "size,age,note,price\n")
    data = tf.data.experimental.make_csv_dataset(path, 5, None, [0.0, 0.0, "", 0.0], "price")
    data = data.map(lambda row, y: ({name: row[name] for name in ("size", "age")}, y))
    inputs = {name: keras.Input((), name=name) for name in ("size", "age")}
    model = keras.Model(inputs, layers.Dense(1)(keras.ops.stack(list(inputs.values()), 1)))
    model.compile("adam", "mse")
    run = tfinspect.scan(model, data)
    assert listed(run, "sample", "source", "column") == [(22, f"{path}, line 25", "age")]
    assert fitted(model, data, steps_per_epoch=10).origin.sources == (f"{path}, line 25",)


def test_a_py_dataset_and_validation_data_in_a_fit():
    x, y = table()
    dirty = x.copy()
    dirty[42, 1] = 0
    assert fitted(net(log()), Shelves(dirty, y)).origin.sources == ("index 4, row 2",)
    held_out = Dataset.from_tensor_slices((dirty, y)).batch(16)
    assert fitted(net(log()), x, y, validation_data=held_out).origin.samples == (42,)


def test_positions_are_those_of_the_source_behind_other_stages(model):
    x, y = table(64, 2)
    x[21, 1] = np.nan
    rows = Dataset.from_tensor_slices((x, y))
    blocks = Dataset.from_tensor_slices((x.reshape(8, 8, 2), y.reshape(8, 8, 1)))
    pipelines = [
        rows.skip(3).enumerate().map(lambda _, pair: pair).batch(8),
        rows.batch(5).unbatch().batch(8),
        Dataset.range(2).interleave(lambda shard: rows.shard(2, shard), 2).batch(8),
        blocks,
        blocks.unbatch().batch(8),
        blocks.interleave(lambda *pair: Dataset.from_tensor_slices(pair), 3).batch(8),
    ]
    assert [tfinspect.scan(model, data).origin.samples for data in pipelines] == [(21,)] * 6


def test_a_map_on_the_rows_of_a_ragged_tensor():
    rows = tf.ragged.constant([[1.0, -1.0] if n == 11 else [1.0] * (1 + n % 4) for n in range(20)])
    data = Dataset.from_tensor_slices(rows).shuffle(20).map(lambda v: (tf.sqrt(v), 1.0))
    total = layers.Lambda(lambda v: tf.reduce_sum(v, 1, keepdims=True))
    for origin in both_ways(net(total, columns=None), data.padded_batch(4)):
        assert (origin.op_type, origin.samples, origin.cause) == ("Sqrt", (11,), "data")


def test_a_model_that_preprocesses_its_arrays_in_a_pipeline():
    class Task(keras.Sequential):
        """Does what keras-hub's models do."""

        preprocessor = staticmethod(tf.math.log)

        def preprocess_samples(self, x, y=None, sample_weight=None):
            return self.preprocessor(x), y

        def fit(self, x, y, **options):
            data = Dataset.from_tensor_slices((x, y)).batch(8).map(self.preprocess_samples)
            return super().fit(data.prefetch(2), **options)

    model, (x, y) = Task([keras.Input((4,)), layers.Dense(1)]), table()
    model.compile("sgd", "mse")
    x[42, 1] = 0
    for origin in tfinspect.scan(model, x, y).origin, fitted(model, x, y).origin:
        assert (origin.phase, origin.op_type, origin.samples) == ("input", "Log", (42,))
