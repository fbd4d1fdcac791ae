"""`scan` on arrays, frames, PyDatasets and generators. The bad samples are planted."""

import gc
import itertools
import random
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfinspect
from tfinspect.experiment.bench import Bench


def table(rows=100, columns=4):
    rng = np.random.default_rng(0)
    return rng.uniform(1, 2, (rows, columns)).astype("float32"), rng.normal(size=(rows, 1))


def net(*first, loss="mse", columns=4, **options):
    model = keras.Sequential([keras.Input((columns,)), *first, layers.Dense(1)], name="net")
    model.compile("adam", loss, **options)
    return model


def log(name="log"):
    return layers.Lambda(lambda v: tf.math.log(v), name=name)


def errors(run):
    return [finding for finding in run.findings if finding.severity == "error"]


def listed(run, *columns):
    return [tuple(row) for row in run.bad_samples()[list(columns)].to_numpy(object)]


@pytest.mark.parametrize("xla", [False, True])
def test_different_faults_in_one_batch_are_told_apart(xla):
    x, y = table()
    x[[3, 70], 1], x[[5, 99], [2, 0]], y[6] = np.nan, 0, np.inf
    run = tfinspect.scan(net(log(), jit_compile=xla), x, y)
    found = {f.samples: (f.phase, f.op_type) for f in errors(run)}
    assert found == {(3, 70): ("input", None), (5, 99): ("forward", "Log"), (6,): ("input", None)}
    assert listed(run, "sample", "column") == [(3, 1), (5, 2), (6, None), (70, 1), (99, 0)]
    np.testing.assert_array_equal(run.bad_samples()["value"], [np.nan, 0, np.inf, np.nan, 0])
    assert list(run.bad_samples()) == ["sample", "source", "column", "value", "finding"]
    assert "in scan" in str(run)
    assert "2 of 100 samples: 5 and 99" in str(run)


def test_two_ops_with_the_same_symptom_keep_their_own_samples():
    def both(v):
        left = tf.math.log(v[:, :2])
        right = tf.math.log(v[:, 2:])
        return left + right

    x, y = table()
    x[[1, 40], 0], x[[2, 80], 3] = -1, -1
    first, second = errors(tfinspect.scan(net(layers.Lambda(both)), x, y))
    assert (first.samples, second.samples, second.line - first.line) == ((1, 40), (2, 80), 1)


def test_a_fault_that_shows_only_in_the_gradients():
    x, y = table()
    x[[0, 77]] = 0
    length = layers.Lambda(lambda v: tf.reduce_sum(v * v, axis=1, keepdims=True) ** 0.5)
    (error,) = errors(tfinspect.scan(net(layers.Dense(3), length), x, y))
    assert (error.phase, error.samples) == ("backward", (0, 77))


def test_a_fault_of_a_whole_batch_is_counted_and_names_no_sample():
    def per_event(events, risk):
        return tf.reduce_sum(events * risk) / tf.reduce_sum(events)

    x, _ = table(64)
    events = np.zeros((64, 1), "float32")
    events[[2, 17, 33, 41, 49, 57]] = 1
    x[12, 0] = np.nan
    run = tfinspect.scan(net(loss=per_event), x, events, batch_size=8)
    assert [(f.samples, f.count) for f in errors(run)] == [((12,), 1), (None, 2)]
    assert listed(run, "sample") == [(12,)]


def test_every_batch_may_be_bad():
    x, y = table(96)
    x[::3, 2], x[1::8, 0] = np.nan, 0
    run = tfinspect.scan(net(log()), x, y)
    assert sorted(run.bad_samples()["sample"]) == sorted({*range(0, 96, 3), *range(1, 96, 8)})


def test_a_missing_value_that_the_model_fills_in_is_not_blamed():
    fill = layers.Lambda(lambda v: tf.where(tf.math.is_nan(v), 1.0, v))
    x, y = table()
    x[::2, 0], x[[10, 51], 3] = np.nan, 0
    assert listed(tfinspect.scan(net(fill, log()), x, y), "sample", "column") == [(10, 3), (51, 3)]


@pytest.mark.parametrize("xla", [False, True])
def test_indices_out_of_range(xla):
    ids = np.random.default_rng(0).integers(0, 10, (50, 4))
    ids[7, 1], ids[44, 3] = 10, 12
    model = net(layers.Embedding(10, 2), layers.Flatten(), jit_compile=xla)
    run = tfinspect.scan(model, ids, np.ones(50))
    assert [f.kind for f in errors(run)] == ["index_out_of_range"]
    assert listed(run, "sample", "column", "value") == [(7, 1, 10), (44, 3, 12)]


def test_a_scan_changes_nothing():
    def train(scans):
        keras.utils.set_random_seed(1)
        noise = layers.Lambda(lambda v: v + tf.random.normal(tf.shape(v)))
        model = net(layers.BatchNormalization(), layers.Dropout(0.3), noise, metrics=["mae"])
        x, y = table()
        for _ in range(2):
            if scans:
                assert tfinspect.scan(model, np.where(x > 1.99, np.nan, x), y).origin
            model.train_on_batch(x, y)
        variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        return [*(v.numpy() for v in variables), random.random(), np.random.rand()]

    np.testing.assert_equal(train(scans=True), train(scans=False))


def test_frames_as_people_have_them():
    x, y = table(40, 3)
    frame = pd.DataFrame(x, columns=["age", "<b>", "rooms"])
    frame.index = pd.to_datetime(["2024-01-01", "2024-01-02"]).repeat(20)
    frame["rooms"] = pd.array([None if row == 25 else 2 for row in range(40)], "Float64")
    frame.iloc[3, 1] = np.inf
    run = tfinspect.scan(net(columns=3), frame, pd.Series(y[:, 0], frame.index))
    assert listed(run, "sample", "source", "column") == [
        (3, "2024-01-01 00:00:00", "<b>"),
        (25, "2024-01-02 00:00:00", "rooms"),
    ]

    inputs = {name: keras.Input((), name=name) for name in ("age", "rooms")}
    model = keras.Model(inputs, keras.ops.log(inputs["age"]) + inputs["rooms"])
    series = {"age": pd.Series([1.0, 0.0, 2.0]), "rooms": pd.Series([1.0, 2, 3], dtype="category")}
    run = tfinspect.scan(model, series)
    assert listed(run, "sample", "source", "column") == [(1, None, "age")]
    assert (run.origin.call, run.origin.sources) == ("predict", None)


def test_ignored_infinities_hide_no_fault():
    mask = layers.Lambda(lambda v: tf.concat([v, v * 0 - np.inf], 1), name="mask")
    model = keras.Sequential([keras.Input((4,)), mask])
    x, _ = table()
    assert not errors(tfinspect.scan(model, x, ignore="mask"))
    x[50, 0] = np.nan
    assert listed(tfinspect.scan(model, x, ignore="mask"), "sample") == [(50,)]


def test_bad_weights_blame_no_sample():
    model = net()
    model.weights[0].assign(np.full((4, 1), np.nan))
    (error,) = errors(tfinspect.scan(model, *table()))
    assert (error.phase, error.samples, error.count) == ("weights", None, 4)


class Shelves(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 10

    def __getitem__(self, index):
        np.random.rand()
        return self.x[index * 10 : index * 10 + 10], self.y[index * 10 : index * 10 + 10]


def test_a_py_dataset():
    x, y = table()
    x[42, 1] = np.nan
    model, stream = net(), np.random.get_state()
    assert tfinspect.scan(model, Shelves(x, y)).origin.sources == ("index 4, row 2",)
    np.testing.assert_equal(np.random.get_state(), stream)


def test_an_endless_generator_is_refused_and_can_be_bounded():
    x, y = table()
    x[42, 1] = np.nan

    def batches():
        while True:
            for start in range(0, 100, 10):
                yield x[start : start + 10], y[start : start + 10]

    with pytest.raises(ValueError, match="islice"):
        tfinspect.scan(net(), batches())
    assert tfinspect.scan(net(), itertools.islice(batches(), 10)).origin.samples == (42,)


def test_an_interrupt_gives_the_result_so_far(tmp_path):
    x, y = table()
    x[[12, 95], 1] = np.nan

    def batches():
        for start in range(0, 100, 10):
            if start == 30:
                raise KeyboardInterrupt
            yield x[start : start + 10], y[start : start + 10]

    run = tfinspect.scan(net(), batches())
    assert run.origin.samples == (12,)
    assert run.unwatched == ("The scan was interrupted after 30 samples.",)
    run.save(tmp_path / "scan.tfinspect")
    loaded = tfinspect.load(tmp_path / "scan.tfinspect")
    assert str(loaded) == str(run)
    assert listed(loaded, "sample", "source", "column") == [(12, "batch 1, row 2", 1)]


def test_a_clean_scan_says_so_and_keeps_nothing_alive():
    model, (x, y) = net(), table()
    run, held = tfinspect.scan(model, x, y), [weakref.ref(model), weakref.ref(x)]
    assert str(run).startswith("No errors")
    assert run.bad_samples().empty
    assert run.steps[0].dumps
    del model, x
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_an_ordinary_fit_lists_the_samples_of_its_step():
    x, y = table()
    x[[3, 9], 2] = -4, -7
    frame = pd.DataFrame(x, [f"id{row}" for row in range(100)], list("abcd"))
    with tfinspect.capture() as run:
        net(log()).fit(frame, y, shuffle=False, verbose=0)
    assert run.origin.sources == ("id3", "id9")
    assert listed(run, "source", "column", "value") == [("id3", "c", -4), ("id9", "c", -7)]


@pytest.mark.parametrize(
    ("arguments", "options", "says"),
    [
        ((np.ones((4, 4)), np.ones(5)), {}, "same number of samples"),
        ((np.ones((0, 4)), np.ones(0)), {}, "nothing to scan"),
        (([[1.0] * 4], [1.0]), {}, "np.array"),
        ((np.ones((4, 4)),), {"batch_size": 0}, "at least 1"),
        ((np.ones((4, 5)), np.ones(4)), {}, "shape"),
        ((iter([]), np.ones(4)), {}, "leave out"),
    ],
)
def test_bad_arguments(arguments, options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        tfinspect.scan(net(), *arguments, **options)


def test_missing_values_and_infinities_are_two_faults():
    x, y = table(32)
    x[[3, 20], 1], x[[5, 28], 1] = np.nan, np.inf
    missing, infinite = errors(tfinspect.scan(net(), x, y, batch_size=8))
    assert (missing.samples, infinite.samples) == ((3, 20), (5, 28))
    assert "impute" in missing.fix
    assert "infinities" in infinite.fix


def samples(run):
    return list(run.bad_samples()["sample"])


@pytest.mark.parametrize("waits", [True, False])
def test_sorted_data_whose_first_batches_are_all_bad(waits, monkeypatch):
    if not waits:
        monkeypatch.setattr("tfinspect.scanning.scanner._WAITING_BYTES_MOST", 0)
    x, y = table(56)
    x[:48, 1] = -1
    assert samples(tfinspect.scan(net(log()), x, y, batch_size=4)) == list(range(48))


def test_batches_of_one_sequence_each():
    stack = [keras.Input((None, 1)), log(), layers.GlobalAveragePooling1D()]
    sequences = [np.full((1, length, 1), 2, "float32") for length in range(2, 8)]
    sequences[0][0, 1] = sequences[4][0, 0] = -1
    assert samples(tfinspect.scan(keras.Sequential(stack), ((s,) for s in sequences))) == [0, 4]


def test_a_missing_value_is_listed_even_after_adapt_took_it_in():
    x, y = table()
    x[21, 2] = np.nan
    scale = layers.Normalization()
    scale.adapt(x)
    run = tfinspect.scan(net(scale), x, y, batch_size=8)
    assert samples(run) == [21]
    assert "hold NaN already" in " ".join(run.unwatched)


@pytest.mark.parametrize("has_targets", [True, False])
def test_many_rows_with_known_faults_take_a_few_runs_for_each_batch(monkeypatch, has_targets):
    (x, y), rng = table(640), np.random.default_rng(1)
    rows = np.sort(rng.choice(np.arange(32, 640), 300, replace=False))
    columns, values = rng.integers(4, size=300), rng.choice([np.nan, 0.0], 300)
    x[rows, columns] = values
    runs, run_step = [], Bench.run
    monkeypatch.setattr(Bench, "run", lambda *given: runs.append(1) or run_step(*given))
    run = tfinspect.scan(net(log()), x, y if has_targets else None)
    assert listed(run, "sample", "column") == list(zip(rows, columns, strict=True))
    found = {finding.op_type: finding.samples for finding in errors(run)}
    assert found == {None: tuple(rows[np.isnan(values)]), "Log": tuple(rows[values == 0])}
    assert len(runs) < 300


def test_of_rows_that_look_alike_only_the_cells_that_do_harm_are_named():
    def loss(targets, outputs):
        kept = targets[:, 0] < 100
        return tf.reduce_mean(tf.boolean_mask(outputs, kept)) + tf.zeros_like(targets)

    x, y = table(160)
    x[32::4, 1] = x[32::8, 2] = x[32::12, 0] = np.nan
    y[64::16] = 1000.0
    hides_first = layers.Lambda(lambda v: v[:, 1:])
    for each, harmless in (("mse", []), (loss, range(64, 160, 16))):
        model = net(hides_first, loss=each)
        model.layers[-1].kernel.trainable = False  # Its gradient would meet the dropped rows.
        model.compile("sgd", each)
        tallies = tfinspect.scan(model, x, y).calls[0].scan.tallies
        found = sorted((bad.sample, bad.columns) for tally in tallies for bad in tally.samples)
        rows = [row for row in range(32, 160, 4) if row not in harmless]
        assert found == [(row, (1,) if row % 8 else (1, 2)) for row in rows]
