"""The tensor that a predicate gets acts as its array, and costs nothing until it is used."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest

from tests.record.strategies import HeldSource
from tfinspect.record.query import LazyTensor

MATRIX = np.array([[1.0, np.nan, 3.0], [-4.0, 0.0, np.inf]])
USES = {
    "ufunc": lambda t: np.isnan(t),
    "reduction": lambda t: np.nanmin(t, axis=1),
    "method": lambda t: t.reshape(-1).argsort(),
    "attribute": lambda t: (t.T, t.dtype, t.nbytes),
    "operators": lambda t: (t > 0, 1 - t, -t, abs(t), t @ t.T, t == t, t == "text", MATRIX + t),
    "index": lambda t: (t[0], t[:, -1], t[t > 0]),
    "sequence": lambda t: (len(t), list(t), 3.0 in t),
    "in a list": lambda t: (np.concatenate([t, t]), np.array([t, t])),
    "as a keyword": lambda t: np.clip(MATRIX, a_min=t, a_max=None),
    "conversion": lambda t: (np.asarray(t), np.array(t, "float16"), np.ma.masked_invalid(t).sum()),
    "copy": lambda t: (copy.deepcopy(t), pickle.loads(pickle.dumps(t))),
    "text": lambda t: (str(t), repr(t), f"{t}"),
    "pandas": lambda t: pd.DataFrame(t).to_numpy(),
}


def lazy(value):
    source = HeldSource()
    return LazyTensor(source.add_chain([value]).dumps[0]), source.fetched


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_gives_what_the_array_gives_and_fetches_once(use):
    tensor, fetched = lazy(MATRIX)
    with np.errstate(all="ignore"):
        np.testing.assert_equal(use(tensor), use(MATRIX))
    assert len(fetched) == 1


def test_a_scalar_converts_as_a_scalar():
    tensor, _ = lazy(np.array(2))
    assert (int(tensor), float(tensor), complex(tensor), bool(tensor)) == (2, 2.0, 2 + 0j, True)
    assert ("abc"[tensor], math.isfinite(tensor), f"{tensor:03}") == ("c", True, "002")


def test_its_type_and_shape_need_no_value():
    tensor, fetched = lazy(MATRIX)
    assert isinstance(tensor, np.ndarray)
    assert (tensor.shape, tensor.ndim, tensor.size) == ((2, 3), 2, 6)
    assert fetched == []
