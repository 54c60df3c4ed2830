import numpy as np
import pytest
from conformance import assert_same, run

import tilework as tw

EDGES = np.array([0, 1e-45, 3e-41, 1.1754942e-38, 1.1754944e-38, 1, np.inf, np.nan], np.float32)
EDGES = np.concatenate([EDGES, -EDGES])


def test_comparisons_tell_subnormals_infinities_and_nan_apart(gpu):
    names = "less", "less_equal", "equal", "not_equal"
    a, b = np.meshgrid(EDGES, EDGES)
    results = run(gpu, lambda a, b: [getattr(tw, name)(a, b) for name in names], a, b)
    for name, result in zip(names, results, strict=True):
        assert_same(result, getattr(np, name)(a, b))


@pytest.mark.parametrize("name", ["abs", "negative", "floor", "ceil", "round", "trunc", "sqrt"])
def test_exact_functions_keep_subnormals(gpu, name):
    with np.errstate(invalid="ignore"):
        assert_same(run(gpu, getattr(tw, name), EDGES), getattr(np, name)(EDGES))


def test_casts_to_and_from_fp64_keep_subnormals(gpu):
    if "shader-f64" not in gpu.properties.features:
        pytest.skip("The adapter has no FP64.")
    assert_same(run(gpu, lambda x: x.astype(tw.float64), EDGES), EDGES.astype(float))
    units = np.array([0.4, 0.5, 0.6, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1.5])
    x = np.concatenate([units, -units]) * 2.0**-149
    assert_same(run(gpu, lambda x: x.astype(tw.float32), x), x.astype(np.float32))


def test_fp64_rounds_ties_to_even(gpu):
    if "shader-f64" not in gpu.properties.features:
        pytest.skip("The adapter has no FP64.")
    x = np.array([0, 0.4, 0.5, 0.6, 1.5, 2.5, 2**52 - 0.5, 2**52 + 1, 1e300, np.inf, np.nan])
    assert_same(run(gpu, tw.round, x := np.concatenate([x, -x])), np.round(x))


def test_arithmetic_is_not_simplified_as_if_it_were_exact(gpu):
    def formulas(x):
        return [x - x, x * 0.0, x + 0.0, x / x, x * 1.0, (x + 1e8) - 1e8, x - (x + 1e8), 0.0 - x]

    x = np.array([0, -0.0, 1.5, -1.5, np.inf, np.nan], np.float32)
    with np.errstate(invalid="ignore"):
        for actual, expected in zip(run(gpu, formulas, x), formulas(x), strict=True):
            assert_same(actual, expected)
