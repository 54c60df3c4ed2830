import ml_dtypes
import numpy as np
import pytest
from conformance import assert_same, name_of, run

import tilework as tw
from tilework.dtypes import DType, cast, from_bits, to_numpy_dtype

NARROW_FLOATS = [dtype for dtype in DType if dtype.is_float and dtype.bits < 32]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]


def cast_to_each(device, x, dtypes):
    results = run(device, lambda x: [x.astype(dtype) for dtype in dtypes], x)
    return zip(dtypes, results, strict=True)


def round_by_ml_dtypes(x, dtype):
    """With Tilework's rules for what a format cannot hold. `x` must be exact in FP32."""
    if dtype is DType.FP4_E3M0:  # No library has it.
        return cast(x, dtype)
    with np.errstate(all="ignore"):
        x, type = x.astype(np.float32), to_numpy_dtype(dtype)
        if dtype in (DType.FP8_E4M3, DType.FP4_E2M1):
            largest = float(ml_dtypes.finfo(type).max)
            x = x.clip(-largest, largest)
        return (np.where(np.isnan(x), 0, x) if dtype is DType.FP4_E2M1 else x).astype(type)


@pytest.mark.parametrize("source", [DType.FP16, DType.BF16, DType.INT16], ids=name_of)
def test_every_16_bit_value_rounds_as_in_ml_dtypes(device, source):
    x = from_bits(np.arange(2**16), source)
    for dtype, y in cast_to_each(device, x, [*NARROW_FLOATS, DType.FP32]):
        assert_same(y, round_by_ml_dtypes(x, dtype))


def test_fp32_rounds_as_in_ml_dtypes_around_every_tie(device):
    bits = np.arange(2**20, dtype=np.uint32) << 12
    x = np.concatenate([bits[::8] - 1, bits[::8], bits[::8] + 1, bits[1::14]]).view(np.float32)
    for dtype, y in cast_to_each(device, x, NARROW_FLOATS):
        assert_same(y, round_by_ml_dtypes(x, dtype))


@pytest.mark.parametrize(
    "dtype", [d for d in DType if d.bits in (4, 8) and d is not DType.BOOL], ids=name_of
)
def test_no_code_is_lost_on_the_way_through_fp32(device, dtype):
    values = from_bits(np.arange(2**dtype.bits), dtype)
    wide = tw.asarray(values, dtype=dtype, device=device).astype(tw.float32)
    assert_same(wide.numpy(), values.astype(np.float32))
    assert_same(wide.astype(dtype).numpy(), values)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (DType.FP8_E4M3, [448, 465, 1000, np.inf], [448] * 4),
        (DType.FP8_E5M2, [57344, 61440], [57344, np.inf]),
        (DType.FP4_E2M1, [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [0, 1, 1, 2, 2, 4, 4]),
    ],
    ids=["E4M3 overflow", "E5M2 overflow", "E2M1 ties"],
)
def test_overflow_and_ties_follow_the_rules(device, dtype, values, expected):
    y = run(device, lambda x: x.astype(dtype), np.array(values, np.float32))
    assert y.astype(float).tolist() == expected


def test_wide_numbers_are_rounded_once(device):
    # Each is next to a tie, on which rounding to FP32 first would land.
    ties = np.array([1 + odd * 2.0**-bits for bits in (2, 3, 4, 8, 11) for odd in (1, 3)])
    doubles = np.concatenate([ties + 2.0**-40, ties - 2.0**-40, -ties, [1e300, -1e-300, np.nan]])
    for dtype, y in cast_to_each(device, doubles, NARROW_FLOATS):
        assert_same(y, cast(doubles, dtype))
    for type, power in [(np.int32, 30), (np.int64, 62), (np.uint64, 63)]:
        low, step = 2**power, 2 ** (power - 7)
        x = np.array([low + step // 2 + 1, low + step // 2, low + step * 3 // 2 - 1], type)
        y = run(device, lambda x: x.astype(tw.bfloat16), x)
        assert y.astype(float).tolist() == [low + step, low, low + step]
    x = np.array([2**62 + 2**38 + 1, -(2**62) - 2**38 - 1])
    assert run(device, lambda x: x.astype(tw.float32), x).tolist() == [
        2**62 + 2**39,
        -(2**62) - 2**39,
    ]


@pytest.mark.parametrize("type", [np.float32, np.float64])
def test_floats_truncate_and_saturate_to_integers(device, type):
    edges = np.array([0.9, 1.5, *(2.0**n for n in (3, 4, 7, 8, 15, 16, 31, 32, 63, 64))], type)
    x = np.concatenate([edges, np.nextafter(edges, type(0)), [np.inf]], dtype=type)
    x = np.concatenate([x, -x, [np.nan]], dtype=type)
    for dtype, y in cast_to_each(device, x, INTEGERS):
        expected = [int(min(max(value, dtype.min), dtype.max)) for value in x[:-1].tolist()]
        assert y.tolist() == [*expected, 0]


def test_integers_wrap(device):
    x = np.array([0, 7, 8, -9, 200, -200, 2**31, -(2**40) - 1, 2**63 - 1])
    for dtype, y in cast_to_each(device, x, [*INTEGERS, DType.BOOL]):
        assert_same(y, x.astype(to_numpy_dtype(dtype)))


def test_nibbles_are_stored_at_odd_sizes(device):
    for shape in [(1, 1), (3, 5), (7, 33), (3, 5471)]:
        x = np.random.default_rng(0).integers(-8, 8, shape, np.int8)
        y = run(device, lambda x: x.T.astype(tw.int4), x, symbolic={0: {0: "m", 1: "n"}})
        assert_same(y, x.T.astype(ml_dtypes.int4))
