import numpy as np
import pytest
from conformance import assert_close, assert_same, name_of, normal, run

import tilework as tw
from tilework.dtypes import DType, cast


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)], ids=str)
def test_float_reductions_match_numpy(device, axis):
    x = normal(5, 19, 131)
    total, peak = run(device, lambda x: (tw.sum(x, axis=axis), tw.max(x, axis=axis)), x)
    assert_close(total, x.sum(axis, np.float64), scale=np.abs(x).sum(axis))
    assert_same(peak, x.max(axis))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT64], ids=name_of)
def test_integer_reductions_are_exact(device, dtype):
    x = cast(np.random.default_rng(0).integers(-3, 4, (5, 37)), dtype)
    x[0], x[1] = 0, 3
    names = ["sum", "prod", "max", "min", "argmax", "argmin", "any", "all"]
    results = run(device, lambda x: [getattr(tw, name)(x, axis=1) for name in names], x)
    for name, y in zip(names, results, strict=True):
        assert_same(y, getattr(np, name)(x, axis=1))


def test_long_and_narrow_means_stay_accurate(device):
    for x in (np.full(1_000_003, 0.1, np.float32), cast(np.full(5001, 0.1), DType.BF16)):
        np.testing.assert_allclose(float(run(device, tw.mean, x)), float(x[0]), rtol=1e-5)


def test_nan_wins_a_reduction(device):
    x = np.array([[2, np.nan, 9], [-np.inf] * 3, [np.inf, np.nan, np.nan]], np.float32)
    names = ["argmax", "argmin", "max", "min"]
    results = run(device, lambda x: [getattr(tw, name)(x, axis=1) for name in names], x)
    for name, y in zip(names, results, strict=True):
        assert_same(y, getattr(np, name)(x, axis=1))


def test_reducing_nothing_gives_the_identity(device):
    x = np.ones((2, 0), np.float32)
    results = run(device, lambda x: [f(x, axis=1) for f in (tw.sum, tw.prod, tw.any, tw.all)], x)
    assert [y.tolist() for y in results] == [[0, 0], [1, 1], [False, False], [True, True]]


@pytest.mark.parametrize("shape", [(2, 150_001, 1), (2, 1300, 3), (1, 1300, 70)], ids=str)
def test_a_long_axis_gives_its_first_extreme_element(device, shape):
    x = np.clip(normal(*shape), -2, 9)
    x[-1, -300::100, 0] = np.nan

    def extremes(x):
        return *tw.max_with_indices(x, axis=1), tw.argmin(x, axis=1)

    expected = x.max(axis=1), x.argmax(axis=1), x.argmin(axis=1)
    for actual, wanted in zip(run(device, extremes, x), expected, strict=True):
        assert_same(actual, wanted)
