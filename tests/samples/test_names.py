"""A record is named only if it reads back, and data that a scan did not read is said to be so."""

import itertools
import zlib

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers
from keras.src.legacy.preprocessing.image import ImageDataGenerator

import tfinspect
from tests.samples.test_rescan import fitted
from tests.samples.test_scan import Shelves, listed, net, table
from tfinspect.samples import readback, readers
from tfinspect.samples.pipeline.reader import Pipeline

Dataset = tf.data.Dataset


def bad_names(reader):
    """The sample and the source of each row that holds a NaN. This needs no model."""
    return [
        lot.name(row)[:2]
        for lot in reader.lots()
        for row in range(lot.size - lot.fillers)
        if np.isnan(tf.nest.flatten(lot.data)[0][row]).any()
    ]


def numbers(count, bad=None):
    values = np.arange(1, count + 1, dtype="float32")[:, None]
    return Dataset.from_tensor_slices(np.where(values - 1 == bad, np.float32("nan"), values))


@pytest.mark.parametrize(
    ("text", "options", "sample", "line"),
    [
        ("a,1\rb,2\rc,nan\r", {}, 2, 3),
        ('"a\r\nb",1\r\n"c\r",2\r\nd,nan', {}, 2, 5),
        ('a,1\n"b"x,2\nc"c,3\n"d",4\ne,nan\n', {}, 2, 5),
        ('"a,1\nb",2\nc,nan\n', {"use_quote_delim": False}, 2, 3),
        ("x" * 140_000 + ',1\n\n"b",nan\n', {}, 2, 3),
        ('"two\nlines";v\n"a;";nan\n', {"header": True, "field_delim": ";"}, 0, 3),
        ('\ufeff"name",v\na,nan\n', {"header": True}, 1, 2),
        ('"a\nb",1\nc,nan\n', {"compression_type": "ZLIB"}, 1, 3),
    ],
    ids=["CR", "CRLF", "stray quotes", "no quoting", "long cell", "header", "BOM", "ZLIB"],
)
def test_a_csv_line_is_counted_as_its_reader_counts(text, options, sample, line, tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes(zlib.compress(text.encode()) if "ZLIB" in options.values() else text.encode())
    cells = tf.data.experimental.CsvDataset(str(path), ["", 0.0], **options).ignore_errors()
    data = cells.map(lambda _, value: value).batch(2)
    assert bad_names(Pipeline(data)) == [(sample, f"{path}, line {line}")]


def test_a_record_after_a_file_that_is_cut_off(tmp_path):
    paths = [tmp_path / name for name in "ab"]
    for path, values in zip(paths, ([1, 2, 3], [4, np.nan]), strict=True):
        with tf.io.TFRecordWriter(str(path)) as writer:
            for value in np.float32(values):
                writer.write(value.tobytes())
    paths[0].write_bytes(paths[0].read_bytes()[:-3])
    records = tf.data.TFRecordDataset(paths).ignore_errors()
    data = records.map(lambda record: tf.io.decode_raw(record, tf.float32))
    assert bad_names(Pipeline(data.batch(2))) == [(4, f"{paths[1]}, record 1")]
    assert bad_names(Pipeline(data.unbatch().batch(2))) == [(4, f"{paths[1]}, record 1, item 0")]


@pytest.mark.parametrize(
    ("change", "samples"),
    [
        (lambda x: x * 2, [5]),
        (lambda x: x + tf.random.normal(tf.shape(x)), [5]),
        (lambda x: x + tf.reverse(x, [0]), [5, None]),
        (
            lambda x: tf.matmul(tf.eye(4)[::-1], tf.where(tf.math.is_nan(x), 0.0, x)) ** -1 * 0,
            [None],
        ),
        (lambda x: (x - tf.reduce_mean(x, 0)) / tf.math.reduce_std(x, 0), [None, 5, None, None]),
        (lambda x: x[1:], [None]),
    ],
    ids=["rowwise", "noise", "mixup", "moved by a product", "batch statistics", "fewer rows"],
)
def test_a_row_of_a_map_on_batches_is_named_only_if_it_reads_back(change, samples):
    batches = numbers(8, bad=5).batch(4).map(change)
    for data in batches, batches.unbatch().batch(3):
        reader = Pipeline(data)
        assert [sample for sample, _ in bad_names(reader)] == samples
        assert bool(reader.doubts) == (None in samples)


def test_a_record_that_is_cut_into_pieces_keeps_its_position():
    crops = numbers(4, bad=2).map(lambda x: tf.stack([x, [1.0], [1.0]])).unbatch()
    assert bad_names(Pipeline(crops.batch(4))) == [(2, "element 2, item 0")]


def test_a_row_that_holds_several_records_is_not_named_after_the_first():
    rows = numbers(12, bad=7)
    assert bad_names(Pipeline(rows.batch(3).batch(2))) == [(None, "the batch from element 6")]
    windows = rows.window(3)
    whole = windows.flat_map(lambda window: window.batch(3)).batch(2)
    assert bad_names(Pipeline(whole)) == [(6, "window from element 6")]
    apart = windows.flat_map(lambda window: window).batch(2)
    assert bad_names(Pipeline(apart)) == [(None, "the window from element 6, item 1")]


def test_a_zip_is_read_until_every_record_that_training_can_meet_has_come():
    def names(first, second):
        return bad_names(Pipeline(Dataset.zip(first, second).map(tf.add).batch(5)))

    short, long = numbers(10), numbers(40, bad=25)
    assert names(short.repeat(), long.repeat()) == [(None, "element 5 with element 25")]
    assert names(long.shuffle(40), short) == [(None, "element 25 with element 5")]
    assert names(long, short.shuffle(10)) == []
    assert len(names(long, short.shuffle(10).repeat())) == 1
    assert names(long.shuffle(40), numbers(40)) == [(25, None)]


def test_a_repeat_that_a_zip_ends_stays_before_a_stage_with_no_rule():
    pairs = Dataset.zip(numbers(12, bad=9), numbers(2).repeat()).map(tf.add)
    data = pairs.concatenate(numbers(1))
    assert bad_names(Pipeline(data.batch(4))) == [(None, "element 9 after concatenate")]
    assert Pipeline(data.concatenate(numbers(1).repeat()).batch(4)).unread


def test_a_fixed_shuffle_drops_its_own_remainder():
    data = numbers(10, bad=9).shuffle(10, 1, reshuffle_each_iteration=False)
    assert bad_names(Pipeline(data.batch(4, drop_remainder=True))) == [(9, None)]


def test_what_may_not_have_been_read_is_said(tmp_path):
    rows = numbers(8)
    cached = rows.cache(str(tmp_path / "cache"))
    whole = [cached, rows.shuffle(8).take(4), rows.take(4).concatenate(rows.shuffle(8))]
    whole.append(rows.enumerate().filter(lambda number, _: number % 4 != 0).shuffle(8))
    assert not any(Pipeline(data.batch(2)).unread for data in whole)
    list(cached)
    partial = [
        cached,
        rows.filter(lambda _: tf.random.uniform([]) < 0.5),
        rows.shuffle(8).enumerate().filter(lambda number, _: number % 4 != 0),
        rows.shuffle(8).take_while(lambda x: x[0] < 4),
        rows.shuffle(8).take(4).concatenate(rows),
    ]
    assert all(Pipeline(data.batch(2)).unread for data in partial)
    run = tfinspect.scan(
        net(columns=1), partial[1].map(lambda x: (x, x)).repeat(9).batch(2).take(4)
    )
    assert "may not have been read" in run.unwatched[0]
    assert "No errors" not in str(run)


def test_a_nan_that_a_stage_with_no_rule_may_have_made_is_not_called_stored():
    def in_batches(_, rows):
        return rows.batch(4).map(lambda x: (tf.math.log(2.5 - x), x))

    data = numbers(4).group_by_window(lambda _: np.int64(0), in_batches, 4)
    assert tfinspect.scan(net(columns=1), data).origin.cause is None


def test_a_fit_trusts_a_rows_place_only_if_the_order_is_certain():
    model, (x, y) = net(columns=2), table(16, 2)
    x[11, 0] = np.nan
    halves = Dataset.from_tensor_slices((x.reshape(2, 8, 2), y.reshape(2, 8, 1)))
    draws = itertools.count()

    def jitter(x, y):
        noise = tf.numpy_function(lambda: np.float32(next(draws)), [], tf.float32)
        return x + tf.ensure_shape(noise, []), y

    for deterministic, samples in (True, (11,)), (False, None):
        rows = halves.interleave(
            lambda *half: Dataset.from_tensor_slices(half), 2, 1, 2, deterministic
        )
        assert fitted(model, rows.map(jitter).batch(4)).origin.samples == samples


def test_a_sparse_row_is_known_by_its_own_values():
    x = np.eye(16, dtype="float32")
    x[11, 11] = np.nan
    model = keras.Sequential([keras.Input((16,), sparse=True), layers.Dense(1)])
    model.compile("sgd", "mse")
    with tfinspect.capture() as run:
        model.fit(scipy.sparse.csr_matrix(x), np.ones(16), batch_size=4, verbose=0)
    assert run.origin.samples == (11,)
    rows = readback.WantedRows({"x": tf.sparse.from_dense(x), "y": tf.ones(16)})
    assert rows.find(rows.row(11)) == [11]


def test_a_shuffling_py_dataset_gives_positions_in_its_arrays_or_none():
    class Shuffling(Shelves):
        def __getitem__(self, index):
            rows = self.order[index * 10 : index * 10 + 10]
            return self.x[rows] * self.scale, self.y[rows]

    class InPlace(Shelves):
        def on_epoch_end(self):
            self.x, self.y = self.x[::-1], self.y[::-1]

    x, y = table(30)
    x[7, 1] = np.nan
    dataset = Shuffling(x, y)
    dataset.order = np.arange(30)[::-1]
    for dataset.scale, sample in (1, 7), (2, None):
        assert bad_names(readers.Batches(dataset)) == [(sample, "index 2, row 2")]
    assert bad_names(readers.Batches(InPlace(x, y))) == [(None, "index 0, row 7")]


def test_an_image_generator_is_read_in_the_order_of_its_array_and_left_as_it_was():
    x = np.ones((20, 2, 2, 1), "float32")
    x[7] = np.nan
    read, unread = (ImageDataGenerator().flow(x, np.arange(20), 8, seed=1) for _ in range(2))
    assert bad_names(readers.Batches(read)) == [(7, None)]
    np.testing.assert_equal(*([*itertools.islice(flow, 3)] for flow in (read, unread)))


def test_a_maps_arguments_go_by_the_users_names_and_a_rebuilt_batch_is_said_to_be():
    model, (x, y) = net(columns=2), table(8, 2)
    y = np.float32(abs(y))
    y[5] = -3
    rows = Dataset.from_tensor_slices((x, y))
    run = tfinspect.scan(model, rows.map(lambda row, price: (row, tf.sqrt(price))).batch(4))
    assert "the record's y" in run.origin.why
    assert "rebuilt" not in str(run)

    def parse(row, price):
        return row * tf.sqrt(price), row[:, 0]

    run = tfinspect.scan(model, rows.batch(4).map(parse).unbatch().batch(2))
    assert listed(run, "sample", "value") == [(5, -3)]
    assert "the record's price" in run.origin.why
    assert "rebuilt batch" in run.origin.recorded.trace.notes[-1]


def test_lines_that_are_numbered_inside_an_interleave(tmp_path):
    def without_header(path):
        numbered = tf.data.TextLineDataset(path).enumerate().filter(lambda number, _: number > 0)
        return numbered.map(lambda _, line: tf.strings.to_number(line))

    (path := tmp_path / "data.txt").write_text("amount\n1\nnan\n")
    data = Dataset.from_tensor_slices([str(path)]).interleave(without_header)
    assert bad_names(Pipeline(data.batch(2))) == [(2, f"{path}, line 3")]


def test_the_header_of_a_single_listed_file_stays_skipped(tmp_path):
    (path := tmp_path / "data.txt").write_text("amount\n1\nnan\n")
    lines = Dataset.list_files(str(path)).flat_map(tf.data.TextLineDataset).skip(1)
    assert bad_names(Pipeline(lines.map(tf.strings.to_number).batch(2))) == [(2, f"{path}, line 3")]
