import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, name_of, normal, run
from torch.nn import functional

import tilework as tw
from tilework.dtypes import DType


def doubles(*arrays):
    return [torch.from_numpy(x.astype(np.float64)) for x in arrays]


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, DType.FP32), (963, DType.FP32), (37, DType.BF16)], ids=name_of
)
def test_norms_match_torch_and_a_row_ignores_its_neighbours(device, width, dtype):
    x, weight, bias = (normal(*s, width, seed=i, dtype=dtype) for i, s in enumerate([[21], [], []]))

    def norms(x, weight, bias):
        return tw.nn.rms_norm(x, weight), tw.nn.layer_norm(x, weight, bias), tw.nn.softmax(x)

    whole = run(device, norms, x, weight, bias, symbolic={0: {0: "rows"}})
    alone = run(device, norms, x[20:], weight, bias, symbolic={0: {0: "rows"}})
    x, weight, bias = doubles(x, weight, bias)
    expected = (
        functional.rms_norm(x, [width], weight, eps=1e-5),
        functional.layer_norm(x, [width], weight, bias, eps=1e-5),
        x.softmax(-1),
    )
    for y, row, reference in zip(whole, alone, expected, strict=True):
        assert_close(y, reference.numpy())
        assert_same(row, y[20:])


def test_layer_norm_survives_a_large_mean(device):
    x = np.arange(32, dtype=np.float32)[None] + 30_000
    y = run(device, tw.nn.layer_norm, x, np.ones(32, np.float32), np.zeros(32, np.float32))
    assert_close(y, functional.layer_norm(*doubles(x), [32]).numpy())


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_takes_any_axis_huge_scores_and_masks(device, axis):
    x = normal(3, 19, 35) + 1000
    x[1, 2, 3] = -np.inf
    y = run(device, lambda x: tw.nn.softmax(x, axis), x)
    assert_close(y, doubles(x)[0].softmax(axis).numpy())


def test_softmax_takes_a_row_of_any_length(device):
    for length in (5, 50_021):
        x = normal(2, length)
        y = run(device, tw.nn.softmax, x, symbolic={0: {1: "length"}})
        assert_close(y, doubles(x)[0].softmax(-1).numpy())


@pytest.mark.parametrize("shape", [(140_001,), (700, 37)], ids=str)
def test_softmax_takes_rows_that_outgrow_the_cache(device, shape):
    x = normal(*shape) + 1000
    y = run(device, lambda x: tw.nn.softmax(x, 0), x)
    assert_close(y, doubles(x)[0].softmax(0).numpy())
