import numpy as np
import pytest
from conformance import assert_same, normal, run

import tilework as tw
from tilework.dtypes import DType, cast
from tilework.tensor.tensor import apply, apply_many


def with_ties(shape, dtype):
    x = np.round(normal(*shape, dtype=DType.FP64) * 20)
    if dtype.is_float:
        x.flat[::7] = np.resize([np.nan, -np.inf, -0.0, np.inf, -np.nan], x.flat[::7].shape)
        return cast(x, dtype)
    return cast(x.astype(np.int64) << dtype.bits - 8, dtype)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((19, 5), 1, DType.FP32),
        ((2, 700, 20), 1, DType.UINT32),
        ((3, 1000), 1, DType.INT64),
        ((33_000,), 0, DType.FP32),
    ],
    ids=str,
)
def test_sorting_is_stable_with_nan_last(device, shape, axis, dtype):
    x = with_ties(shape, dtype)
    values, order = run(device, lambda x: [apply(f, x, axis=axis) for f in ("sort", "argsort")], x)
    np.testing.assert_array_equal(values, np.sort(x, axis), strict=True)
    assert_same(order, np.argsort(x, axis, kind="stable"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [x for x in DType if x is not DType.BOOL], ids=str)
def test_every_type_sorts_both_ways(dtype):
    x = cast(np.round(normal(300) * 3) if dtype.bits < 16 else with_ties((300,), dtype), dtype)
    wide, tensor = x.astype(np.float64), tw.asarray(x, dtype=dtype)
    np.testing.assert_array_equal(apply("sort", tensor).numpy().astype(np.float64), np.sort(wide))
    downwards = 299 - np.argsort(wide[::-1], kind="stable")[::-1]
    assert_same(apply("argsort", tensor, descending=True).numpy(), downwards)


@pytest.mark.parametrize("rank", [1, 2])
def test_one_program_sorts_any_length(device, rank):
    symbolic = {0: {axis: f"n{axis}" for axis in range(rank)}}
    sort = tw.jit(lambda x: apply("sort", x), symbolic=symbolic)
    for shape in [(1, 0), (3, 1), (17, 65), (2, 2049)]:
        x = normal(*shape[-rank:])
        assert_same(sort(tw.asarray(x, device=device)).numpy(), np.sort(x))


@pytest.mark.parametrize(("length", "k"), [(40, 5), (9001, 7)])
def test_top_k_gives_the_earliest_of_equals(device, length, k):
    x = np.round(normal(3, length) * 4)
    values, indices = run(device, lambda x: apply_many("top_k", x, k=k), x)
    assert_same(indices, np.argsort(-x, kind="stable")[:, :k])
    assert_same(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("length", [0, 64, 1000])
def test_searching_finds_either_end_of_a_run(device, length):
    ordered, values = np.sort(with_ties((length,), DType.FP32)), with_ties((9, 31), DType.FP32)
    sides = ("left", "right")
    found = run(
        device, lambda *xs: [apply("searchsorted", *xs, side=s) for s in sides], ordered, values
    )
    for side, places in zip(sides, found, strict=True):
        assert_same(places, np.searchsorted(ordered, values, side))
