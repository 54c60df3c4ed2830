import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilework.dtypes import (
    DType,
    cast,
    from_bits,
    from_numpy_dtype,
    from_storage,
    to_bits,
    to_numpy_dtype,
    to_storage,
)
from tilework.errors import DTypeError, ShapeError

NARROW_FLOATS = [dtype for dtype in DType if dtype.is_float and dtype.bits < 32]


def floats(values, dtype):
    return cast(np.array(values), dtype).astype(np.float64).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("dtype", [d for d in NARROW_FLOATS if d is not DType.FP4_E3M0])
def test_every_16_bit_value_rounds_as_in_ml_dtypes(source, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(source).astype(np.float32)
    numbers = values[~np.isnan(values)]
    saturated = (
        numbers if dtype.float_format.has_infinity else np.clip(numbers, dtype.min, dtype.max)
    )
    expected = saturated.astype(to_numpy_dtype(dtype))
    assert cast(numbers, dtype).tobytes() == expected.tobytes()
    nans = cast(values[np.isnan(values)], dtype).astype(np.float32)
    assert np.isnan(nans).all() if dtype.float_format.has_nan else not nans.any()


def test_overflow_saturates_only_without_an_infinity():
    assert floats([448, 465, 1000, np.inf], DType.FP8_E4M3) == [448] * 4
    assert floats([57344, 61440], DType.FP8_E5M2) == [57344, np.inf]


def test_ties_take_the_even_code():
    assert floats([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], DType.FP4_E2M1) == [0, 1, 1, 2, 2, 4, 4]
    ties = [0.125, 0.375, 0.75, 1.5, 3, 6, 12]
    assert floats(ties, DType.FP4_E3M0) == [0, 0.5, 0.5, 2, 2, 8, 8]


def test_e3m0_has_the_documented_magnitudes():
    assert from_bits(np.arange(8), DType.FP4_E3M0).tolist() == [0, 0.25, 0.5, 1, 2, 4, 8, 16]


def test_wide_values_are_rounded_once():
    assert floats([1 + 2**-8 + 2**-40], DType.BF16) == [1 + 2**-7]
    assert floats([2**62 + 2**54 + 1, -(2**62 + 2**54 + 1)], DType.BF16) == [
        2**62 + 2**55,
        -(2**62 + 2**55),
    ]


@pytest.mark.parametrize("dtype", [d for d in DType if d.bits <= 16 and d is not DType.BOOL])
def test_no_code_is_lost(dtype):
    codes = np.arange(1 << dtype.bits)
    values = cast(from_bits(codes, dtype), DType.FP64)
    assert_array_equal(to_bits(values, dtype)[~np.isnan(values)], codes[~np.isnan(values)])


@pytest.mark.parametrize("dtype", [d for d in DType if d.is_integer])
def test_floats_truncate_and_saturate_to_integers(dtype):
    result = cast(np.array([2.9, -2.9, np.nan, 1e30, -np.inf], np.float32), dtype)
    assert result.tolist() == [2, max(-2, dtype.min), 0, dtype.max, dtype.min]


def test_integers_wrap():
    assert cast(np.array([300, -1]), DType.UINT8).tolist() == [44, 255]
    assert cast(np.array([8, -9, 17]), DType.INT4).tolist() == [-8, 7, 1]


def test_the_even_element_is_the_low_nibble():
    assert to_storage(np.array([1, -2, 3]), DType.INT4).tolist() == [0xE1, 0x03]


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_storage_round_trips(dtype, shape):
    array = cast(np.random.default_rng(0).normal(0, 3, shape), dtype)
    stored = to_storage(array, dtype)
    assert stored.shape == (dtype.nbytes(array.size),)
    restored = from_storage(stored, dtype, shape)
    assert (restored.dtype, restored.tolist()) == (array.dtype, array.tolist())


def test_strided_and_big_endian_arrays_are_stored_row_major():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    assert to_storage(array, DType.INT32).view("<i4").tolist() == [0, 3, 1, 4, 2, 5]


def test_unusable_arrays_are_refused():
    for foreign in (np.complex64, ml_dtypes.float8_e4m3):
        with pytest.raises(DTypeError, match="no type"):
            from_numpy_dtype(foreign)
    with pytest.raises(ShapeError, match="8 bytes"):
        from_storage(np.zeros(7, np.uint8), DType.FP32, (2,))
