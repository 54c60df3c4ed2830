"""How NumPy arrays hold each type, and the reference for casts between types."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilework.dtypes.dtype import DType, FloatFormat
from tilework.errors import DTypeError, ShapeError

Array = NDArray[Any]

# ml_dtypes' own `float8_e4m3` has infinities; ours is its `float8_e4m3fn`.
_ML_DTYPES_NAMES = {
    DType.BF16: "bfloat16",
    DType.FP8_E4M3: "float8_e4m3fn",
    DType.FP8_E5M2: "float8_e5m2",
    DType.FP4_E2M1: "float4_e2m1fn",
    DType.INT4: "int4",
    DType.UINT4: "uint4",
}
_BY_NUMPY_NAME = {_ML_DTYPES_NAMES.get(dtype, dtype.value): dtype for dtype in DType}
# So many elements' temporaries stay in a core's cache.
_CHUNK = 1 << 15


@cache
def to_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The type of arrays that hold `dtype`. No library has E3M0, so FP32 arrays hold it."""
    if dtype in _ML_DTYPES_NAMES:
        import ml_dtypes  # Slow to import, so only those who use its types pay.

        scalar_type: type[np.generic] = getattr(ml_dtypes, _ML_DTYPES_NAMES[dtype])
        return np.dtype(scalar_type)
    return np.dtype(np.float32 if dtype is DType.FP4_E3M0 else dtype.value)


def from_numpy_dtype(dtype: DTypeLike) -> DType:
    """The `DType` of a NumPy or ml_dtypes type."""
    return _from_numpy_dtype(np.dtype(dtype))


@cache
def _from_numpy_dtype(dtype: np.dtype[Any]) -> DType:
    name = dtype.name
    if name not in _BY_NUMPY_NAME:
        raise DTypeError(
            f"Tilework has no type for NumPy's {name}. "
            f"Convert the array to one of {', '.join(map(str, DType))}."
        )
    return _BY_NUMPY_NAME[name]


def to_bits(array: Array, dtype: DType) -> Array:
    """Each element's code in `dtype`, as an unsigned integer."""
    if dtype is DType.FP4_E3M0:
        return _round_to_codes(np.asarray(array), dtype)
    codes = cast(array, dtype).view(_code_type(dtype))
    return np.asarray(codes & 0xF) if dtype.is_packed else codes


def from_bits(codes: Array, dtype: DType) -> Array:
    """The values that these codes stand for."""
    codes = np.asarray(codes).astype(_code_type(dtype), copy=False)
    if dtype is DType.FP4_E3M0:
        magnitudes = _magnitudes(dtype.float_format).astype(np.float32)
        return np.asarray(np.concatenate([magnitudes, -magnitudes])[codes])
    return codes.view(to_numpy_dtype(dtype))


def to_storage(array: Array, dtype: DType) -> Array:
    """The row-major bytes of `array` as `dtype`. They may share its memory."""
    codes = np.ascontiguousarray(to_bits(array, dtype)).reshape(-1)
    if not dtype.is_packed:
        return codes.view(np.uint8)
    packed = codes[0::2].copy()
    packed[: codes.size // 2] |= codes[1::2] << 4
    return packed


def from_storage(data: Array, dtype: DType, shape: Sequence[int]) -> Array:
    """The array that the first bytes of `data` hold. It may share their memory."""
    count = math.prod(shape)
    nbytes = dtype.nbytes(count)
    if data.size < nbytes:
        raise ShapeError(f"{dtype}{list(shape)} takes {nbytes} bytes, but there are {data.size}.")
    data = np.ascontiguousarray(data)
    if not dtype.is_packed:
        return np.ndarray(shape, to_numpy_dtype(dtype), data)
    data = data.reshape(-1)[:nbytes]
    codes = np.stack([data & 0xF, data >> 4], axis=-1).reshape(-1)[:count]
    return from_bits(codes.reshape(shape), dtype)


def cast(array: Array, dtype: DType) -> Array:
    """The result that every device's cast must give.

    To a float: round once, to nearest, ties to even. A format without infinity saturates, and one
    without NaN gives zero for it. From a float to an integer: truncate and saturate, with zero for
    NaN. Between integers: wrap.
    """
    array = np.asarray(array)
    source = from_numpy_dtype(array.dtype)
    if source is dtype:
        return array.astype(to_numpy_dtype(dtype), copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        array = array.astype(to_numpy_dtype(source.compute), copy=False)
        if dtype.is_float and dtype.bits <= 8:
            return from_bits(_round_to_codes(array, dtype), dtype)
        if dtype.is_float and dtype.bits == 16:
            return _to_single(array).astype(to_numpy_dtype(dtype))
        if dtype.is_integer and source.is_float:
            array = _truncate(array.astype(np.float64), dtype)
        array = array.astype(to_numpy_dtype(dtype.compute))
    return from_bits(array & 0xF, dtype) if dtype.is_packed else array


def _code_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.alignment}")


def _to_single(array: Array) -> Array:
    """To FP32, rounding to odd, so that a second rounding is as good as the only one."""
    if np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32, copy=False)
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
        # FP64 lacks room for the low 11 bits of a large integer: keep only whether any is set.
        low = array & 0x7FF
        odd = np.where(low == 0, array, (array - low) | 0x800)
        array = np.where(np.abs(array.astype(np.float64)) < 2.0**53, array, odd)
    nearest = array.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(array.astype(np.float64)))
    return np.asarray(toward_zero | (nearest != array)).view(np.float32)


def _round_to_codes(array: Array, dtype: DType) -> Array:
    """For a float of at most 8 bits, which depends only on an FP32's top half, rounded to odd."""
    with np.errstate(over="ignore", invalid="ignore"):
        bits = _to_single(array).view(np.uint32).reshape(-1)
    table, codes = _codes_by_top_half(dtype), np.empty(bits.size, np.uint8)
    for start in range(0, bits.size, _CHUNK):
        part = bits[start : start + _CHUNK]
        table.take((part | (part & 0xFFFF) + 0xFFFF) >> 16, out=codes[start : start + _CHUNK])
    return codes.reshape(array.shape)


@cache
def _magnitudes(format: FloatFormat) -> Array:
    """Values by code. Infinity's code gets the value that it would have if it were finite."""
    codes = np.arange(format.largest_code + 1 + format.has_infinity)
    exponent, mantissa = np.divmod(codes, 1 << format.mantissa_bits)
    significand = np.where(exponent > 0, mantissa + (1 << format.mantissa_bits), mantissa)
    return np.asarray(significand * format.smallest * 2.0 ** np.maximum(exponent - 1, 0))


@cache
def _codes_by_top_half(dtype: DType) -> Array:
    with np.errstate(invalid="ignore"):
        values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    magnitudes = _magnitudes(dtype.float_format)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    # The two searches differ only at a tie.
    below = np.searchsorted(midpoints, np.abs(values), side="left")
    above = np.searchsorted(midpoints, np.abs(values), side="right")
    codes = np.where(below % 2 == 0, below, above)

    sign_bit = 1 << (dtype.bits - 1)
    sign = np.where(np.signbit(values), sign_bit, 0)
    nan = sign | (sign_bit - 1) if dtype.float_format.has_nan else 0
    return np.where(np.isnan(values), nan, sign | codes).astype(_code_type(dtype))


def _truncate(values: Array, dtype: DType) -> Array:
    wide = to_numpy_dtype(dtype.compute)
    # One past the maximum is a power of two, so unlike the maximum it is exact in FP64.
    too_high = values >= float(dtype.max + 1)
    inside = np.where(too_high | np.isnan(values), 0.0, np.maximum(values, dtype.min))
    return np.where(too_high, wide.type(dtype.max), inside.astype(wide))
