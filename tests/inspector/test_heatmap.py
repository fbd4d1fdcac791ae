import json

import ml_dtypes
import numpy as np
import pytest

from tfinspect.inspector.tensor import heatmap
from tfinspect.record import summarise


def of(array, **window):
    answer = heatmap(array, summarise(array), columns=6, **window)
    json.dumps(answer, allow_nan=False)
    return answer


@pytest.fixture
def cube():
    values = np.arange(3 * 500 * 700, dtype="float32").reshape(3, 500, 700)
    values[1, 333, 444], values[2, 499, 699] = np.nan, -np.inf
    return values


def test_it_opens_at_the_first_bad_element(cube):
    answer = of(cube)
    assert (answer["at"], answer["value"]) == ([1, 333, 444], "NaN")
    assert answer["texts"][answer["rows"].index(333)][answer["columns"].index(444)] == "NaN"


def test_the_next_bad_element_goes_round(cube):
    second = of(cube, at=[1, 333, 444], next_bad=True)
    assert (second["at"], second["texts"][-1][-1]) == ([2, 499, 699], "−∞")
    assert of(cube, at=second["at"], next_bad=True)["at"] == [1, 333, 444]


def test_any_two_axes_can_be_shown_and_an_index_is_kept_in_range(cube):
    answer = of(cube, at=[0, 9999, -4], axes=[0, 2])
    assert answer["at"] == [0, 499, 0]
    assert [row[1] for row in answer["texts"]][:2] == [str(int(n)) for n in cube[:2, 499, 1]]


@pytest.mark.parametrize("transposed", [False, True])
def test_the_whole_slice_is_small_and_keeps_a_single_nan(cube, transposed):
    plane = cube[1, 330:340] if transposed else cube[1]
    answer = of(plane, whole=True)
    assert sum(row.count("NaN") for row in answer["texts"]) == 1
    assert len(json.dumps(answer)) < 150_000


@pytest.mark.parametrize(
    ("values", "dtype", "texts"),
    [
        (-2.5, "float32", [["−2.5"]]),
        (b"<b>", object, [["<b>"]]),
        ([True, False], "bool", [["True", "False"]]),
        ([[2**62], [-1]], "int64", [[str(2**62)], ["−1"]]),
        ([1 - 2j, complex(np.nan, 1)], "complex64", [["1−2j", "NaN+1j"]]),
        ([0.5, np.inf], ml_dtypes.bfloat16, [["0.5", "+∞"]]),
        ([[[[1e-20]]]], "float32", [["1e−20"]]),
    ],
)
def test_every_dtype_and_rank_has_its_numbers(values, dtype, texts):
    assert of(np.array(values, dtype))["texts"] == texts


def test_an_empty_tensor_has_no_heatmap():
    assert of(np.zeros((3, 0))) is None
