import ml_dtypes
import numpy as np
import pytest

from tfinspect.record import Summary, summarise


@pytest.mark.parametrize("seed", range(20))
def test_a_summary_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float16, np.float32, np.float64, ml_dtypes.bfloat16][seed % 4]
    scale = 10.0 ** rng.integers(-2, 3) if dtype is np.float16 else 10.0 ** rng.integers(-30, 36)
    values = rng.normal(2 * scale, scale, size=rng.choice([2, 50, 200_000]))
    special = rng.random(values.size) < rng.choice([0, 0.1])
    values[special] = rng.choice([np.nan, np.inf, -np.inf, 0.0], special.sum())
    summary = summarise(values.astype(dtype))
    exact = values.astype(dtype).astype(np.float64)
    finite = exact[np.isfinite(exact)]
    counts = [np.isnan(exact), exact == np.inf, exact == -np.inf, exact == 0]
    assert [summary.nan, summary.posinf, summary.neginf, summary.zero] == [c.sum() for c in counts]
    assert (summary.min, summary.max) == (finite.min(), finite.max())
    assert [summary.mean, summary.std] == pytest.approx([finite.mean(), finite.std()], 1e-4, 0)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.zeros((0, 3)), Summary(0)),
        (np.array([b"a"], object), Summary(1)),
        (np.array(-np.inf), Summary(1, neginf=1)),
        (np.array([np.nan, np.nan]), Summary(2, nan=2)),
        (np.array([True, False]), Summary(2, 0, 0, 0, 1, 0, 1, 0.5, 0.5)),
        (np.array([3 + 4j, complex(np.inf, np.nan)]), Summary(2, 1, 0, 0, 0, 5, 5, 5, 0)),
    ],
)
def test_odd_tensors(array, expected):
    assert summarise(array) == expected
