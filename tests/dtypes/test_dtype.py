import itertools

import ml_dtypes
import numpy as np
import pytest

from tilework.dtypes import DType, promote, to_numpy_dtype
from tilework.errors import ArgumentError

IN_NUMPY = [dtype for dtype in DType if dtype.is_host_compatible or dtype is DType.FP16]


def test_every_name_parses_back_in_any_case():
    assert len(DType) == 19
    for dtype in DType:
        assert str(dtype) == dtype.name
        assert DType.parse(str(dtype)) is DType.parse(str(dtype).lower()) is dtype


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("float32", DType.FP32),
        ("torch.bfloat16", DType.BF16),
        ("torch.float8_e4m3fn", DType.FP8_E4M3),
        ("torch.long", DType.INT64),
        ("np.bool_", DType.BOOL),
        ("half", DType.FP16),
        ("F8_E5M2", DType.FP8_E5M2),
        ("F4", DType.FP4_E2M1),
        ("I8", DType.INT8),
        ("U32", DType.UINT32),
    ],
)
def test_other_libraries_spellings_parse(text, dtype):
    assert DType.parse(text) is dtype


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(ArgumentError, match=r"'float7'.*FP32.*UINT4"):
        DType.parse("float7")


@pytest.mark.parametrize("dtype", [d for d in DType if d not in (DType.BOOL, DType.FP4_E3M0)])
def test_traits_match_ml_dtypes(dtype):
    info = (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(to_numpy_dtype(dtype))
    assert (dtype.bits, dtype.min, dtype.max) == (info.bits, info.min, info.max)
    if dtype.is_float:
        assert dtype.float_format.smallest == float(info.smallest_subnormal)


def test_narrow_types_are_device_only():
    device_only = {str(dtype) for dtype in DType if not dtype.is_host_compatible}
    floats = {"FP16", "BF16", "FP8_E4M3", "FP8_E5M2", "FP4_E2M1", "FP4_E3M0"}
    assert device_only == floats | {"INT4", "UINT4"}


def test_four_bit_types_take_half_a_byte_rounded_up():
    assert [DType.INT4.nbytes(count) for count in range(5)] == [0, 1, 1, 2, 2]
    assert (DType.FP4_E2M1.alignment, DType.BF16.alignment, DType.BOOL.alignment) == (1, 2, 1)


def test_promotion_matches_numpy():
    for a, b in itertools.product(IN_NUMPY, repeat=2):
        assert to_numpy_dtype(promote(a, b)) == np.promote_types(a.value, b.value), (a, b)


def test_promotion_of_narrow_types_loses_no_value():
    assert promote(DType.FP16, DType.BF16) is DType.FP32
    assert promote(DType.FP8_E4M3, DType.FP8_E5M2) is DType.FP16
    assert promote(DType.FP4_E2M1, DType.FP4_E3M0) is DType.FP8_E4M3
    assert promote(DType.INT4, DType.UINT4) is DType.INT8
    assert all(promote(a, b) is promote(b, a) for a, b in itertools.product(DType, repeat=2))
