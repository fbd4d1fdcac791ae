import json

import ml_dtypes
import numpy as np
import pytest

from tests import models
from tfinspect.record import summarise
from tfinspect.record.histogram import figure, histogram


def of(values, dtype=None):
    array = np.array(values, dtype)
    answer = histogram(array, summarise(array))
    json.dumps(answer, allow_nan=False)
    return answer


def test_counts_are_numpys():
    values = np.random.default_rng(0).normal(size=200_000)
    assert of(values)["counts"] == np.histogram(values, 40)[0].tolist()


def test_each_non_finite_value_has_a_bar_of_its_own():
    answer = of([1, 2, np.nan, np.nan, np.inf, -np.inf], "float32")
    assert [tuple(bar.values()) for bar in answer["special"]] == [("−∞", 1), ("+∞", 1), ("NaN", 2)]
    assert sum(answer["counts"]) == 2


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([-1.7e308, 0, 1.7e308], "float64"),
        ([5e-324, 1e-323], "float64"),
        ([1, 1 + 2**-52], "float64"),
        ([-3e38, 3e38], "float32"),
        ([-65504, 1, 65504], "float16"),
        ([0.5, 1, 300], ml_dtypes.bfloat16),
        ([0, 2**63 - 1, -(2**63)], "int64"),
        ([1j, 3 + 4j], "complex64"),
        (7.5, "float32"),
    ],
)
def test_every_finite_value_is_counted_once(values, dtype):
    assert sum(of(values, dtype)["counts"]) == np.size(values)


@pytest.mark.parametrize(
    ("values", "dtype", "bars"),
    [
        ([3, 5, 5], "int32", {"3": 1, "4": 0, "5": 2}),
        ([True, True, False], "bool", {"False": 1, "True": 2}),
        ([b"a", b"\xff", b"a"], object, {"a": 2, "\\xff": 1}),
        ([2, 2, np.nan], "float32", {"2": 2}),
        ([np.nan], "float32", {}),
        ([], "float32", {}),
    ],
)
def test_discrete_values_get_a_named_bar_each(values, dtype, bars):
    answer = of(values, dtype)
    assert dict(zip(answer["labels"], answer["counts"], strict=True)) == bars


def test_a_narrow_range_gets_enough_digits():
    assert len({tick["text"] for tick in of([1000.001, 1000.002])["ticks"]}) == 3


def test_a_dump_gives_its_histogram_as_a_plotly_figure():
    x, _ = models.data(8)
    x[2, :3] = -1, -1, 0
    dump = models.watched_predict(models.log_net(), x).origin.dump
    drawn, values = dump.histogram(), dump.get_tensor()
    finite, special = drawn.data
    assert list(finite.y) == np.histogram(values[np.isfinite(values)], 40)[0].tolist()
    assert dict(zip(special.hovertext, special.y, strict=True)) == {"−∞": 1, "NaN": 2}
    assert drawn.layout.title.text == dump.tensor_name


def test_markup_stays_text_in_a_figure():
    words = np.array([b"<b>bold</b>"], object)
    assert "<b>" not in str(figure(words, summarise(words), "<b>name</b>").to_dict())
