import numpy as np
import pytest
import torch
from conformance import assert_same, run

import tilework as tw

SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan]
# In units in the last place.
BOUNDS = {
    "exp": 1.5,
    "log": 1,
    "log1p": 2.5,
    "tanh": 1.5,
    "erf": 1.5,
    "sin": 0.501,
    "cos": 0.501,
    "rsqrt": 1.5,
}


def reference(name, x):
    return getattr(torch, name)(torch.from_numpy(x).double()).numpy()


def assert_within(bound, actual, exact):
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        is_special = ~np.isfinite(rounded) | (exact == 0)
        errors = np.abs(actual - exact) / np.spacing(np.abs(rounded))
    assert_same(actual[is_special], rounded[is_special])
    assert errors[~is_special].max() <= bound


@pytest.mark.parametrize("name", BOUNDS)
def test_a_function_is_accurate_over_all_of_fp32(device, name):
    random = np.random.default_rng(0)
    anywhere = random.integers(0, 2**32, 40_000, np.uint32).view(np.float32)
    usual = random.uniform(-1, 1, (3, 20_000)) * [[1], [5], [105]]
    # The last is the FP32 number nearest to a multiple of pi / 2.
    hard = [1, -1, 1e-45, 3.4e38, *np.arange(1, 500) * np.pi / 2, 16367173 * 2.0**72]
    x = np.concatenate([anywhere, np.array([*usual.flat, *hard, *SPECIALS], np.float32)])
    assert_within(BOUNDS[name], run(device, getattr(tw, name), x), reference(name, x))


@pytest.mark.parametrize("name", ["exp", "log"])
def test_exp_and_log_are_accurate_in_fp64(device, name):
    random = np.random.default_rng(0)
    anywhere = random.integers(0, 2**64, 5000, np.uint64).view(np.float64)
    usual = random.uniform(-1, 1, (2, 5000)) * [[2], [750]]
    x = np.concatenate([anywhere, usual.flat, [5e-324, *SPECIALS]])
    # The reference is itself rounded, which costs up to one more unit.
    assert_within(2, run(device, getattr(tw, name), x), reference(name, x))


def test_pow_is_accurate_and_has_the_special_cases_of_c(device):
    edges = [*SPECIALS, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2**24 - 1, 1e30, -1e30]
    random = np.random.default_rng(0)
    usual = np.exp(random.uniform(-5, 5, 5000)), random.uniform(-20, 20, 5000)
    x, y = np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, -1)), usual], 1, dtype="f4")
    with np.errstate(all="ignore"):
        exact = np.pow(x.astype(float), y.astype(float))
    assert_within(0.501, run(device, tw.pow, x, y), exact)


def test_a_function_without_an_fp64_form_says_so():
    with pytest.raises(tw.UnsupportedError, match="Cast its input to FP32"):
        tw.tanh(tw.ones(1, dtype=tw.float64)).numpy()
