"""Casts under the numerical rules, from integer arithmetic and the conversions all hardware has."""

from collections.abc import Container

from tilework.dtypes import DType, promote
from tilework.lower.expressions import (
    Expr,
    bitcast,
    cast,
    convert,
    differ,
    equal,
    maximum,
    minimum,
    operation,
    unsigned,
    where,
)

_FP32, _BITS = DType.FP32, DType.UINT32


def expand_cast(x: Expr, dtype: DType, natives: Container[str]) -> Expr:
    """A target's natives `widen_FP16`, `round_FP16` and so on convert to and from FP32."""
    source = x.dtype
    if source.compute is not source:
        wide = _widen(x, natives)
        if dtype is DType.BF16 and promote(source, dtype) is dtype:
            return _upper_half(bitcast(cast(wide, _FP32), _BITS))
        return cast(wide, dtype)
    if dtype is DType.BOOL:
        return differ(x, 0)
    if dtype.is_float and dtype.compute is not dtype:
        name, single = f"round_{dtype}", _to_single(x)
        return operation(name, dtype, single) if name in natives else _round(single, dtype)
    if dtype is _FP32 and source.is_integer:
        # Some targets take 64-bit integers there by way of FP64, which must not round too.
        return convert(_with_sticky_bit(x, 53, 11), _FP32)
    whole = _truncate(x, dtype) if source.is_float and dtype.is_integer else x
    wide = convert(whole, dtype.compute)
    return bitcast(wide & 15, dtype) if dtype.is_packed else wide


def _widen(x: Expr, natives: Container[str]) -> Expr:
    if f"widen_{x.dtype}" in natives:
        return operation(f"widen_{x.dtype}", _FP32, x)
    if x.dtype.is_integer:
        nibble = bitcast(x, x.dtype.compute)
        return (nibble ^ 8) - 8 if x.dtype.is_signed else nibble
    format, width = x.dtype.float_format, x.dtype.bits
    if width < 16 and "widen_FP16" in natives:
        return _widen_through_half(x)
    code = convert(bitcast(x, unsigned(x.dtype)), _BITS)
    shift = 23 - format.mantissa_bits
    if format.bias == 127:
        return bitcast(code << shift, _FP32)
    magnitude = code & (1 << width - 1) - 1
    subnormal = convert(bitcast(magnitude, DType.INT32), _FP32) * format.smallest
    bits = (magnitude << shift) + (127 - format.bias << 23)
    bits = where(magnitude < 1 << format.mantissa_bits, bitcast(subnormal, _BITS), bits)
    if format.has_nan:
        bits = where(magnitude > format.largest_code, magnitude << shift | 0x7F800000, bits)
    return bitcast(bits | code >> width - 1 << 31, _FP32)


def _widen_through_half(x: Expr) -> Expr:
    """With its fields moved to their places in FP16, a number lacks only the right bias."""
    format, code = x.dtype.float_format, convert(bitcast(x, DType.UINT8), DType.INT16)
    spare = 5 - format.exponent_bits
    bits = code << 16 - x.dtype.bits >> spare & (-0x8000 | 0x7FFF >> spare)
    if format.has_nan and not format.has_infinity:
        bits = where(equal(code & 0x7F, 0x7F), bits | 0x7E00, bits)
    return cast(bitcast(bits, DType.FP16), _FP32) * 2.0 ** (15 - format.bias)


def _upper_half(bits: Expr) -> Expr:
    return bitcast(convert(bits >> 16, DType.UINT16), DType.BF16)


def _round(x: Expr, dtype: DType) -> Expr:
    bits = bitcast(x, _BITS)
    if dtype is DType.BF16:
        return _upper_half(where(equal(x, x), bits + 0x7FFF + (bits >> 16 & 1), bits | 0x7FFF0000))
    format, sign_bit = dtype.float_format, 1 << dtype.bits - 1
    shift, least_normal = 23 - format.mantissa_bits, 128 - format.bias << 23
    # The magnitudes of floats are in the order of their bits.
    limit = least_normal - (1 << 23) + (format.largest_code + format.has_infinity << shift)
    size = minimum(bits & 0x7FFFFFFF, limit)
    # The hardware rounds a sum with a number whose last place is the result's. Its low bits start
    # as the code of the power of two below `x`, less the leading 1, so they end as the code of `x`.
    power = maximum(size & 0x7F800000, least_normal)
    anchor = power + (power >> shift) + ((shift << 23) - (least_normal >> shift))
    code = bitcast(bitcast(size, _FP32) + bitcast(anchor, _FP32), _BITS)
    sign = bits >> 32 - dtype.bits & sign_bit
    code = where(equal(x, x), code | sign, sign | sign_bit - 1 if format.has_nan else 0)
    return bitcast(convert(code, unsigned(dtype)), dtype)


def _to_single(x: Expr) -> Expr:
    """To FP32, rounding to odd, so that a second rounding is as good as the only one."""
    if x.dtype is not DType.FP64:
        return convert(_with_sticky_bit(x, 24, 8) if x.dtype.is_integer else x, _FP32)
    nearest = convert(x, _FP32)
    back = convert(nearest, DType.FP64)
    toward_zero = bitcast(nearest, _BITS) - convert(abs(back) > abs(x), _BITS)
    return bitcast(toward_zero | convert(differ(back, x), _BITS), _FP32)


def _with_sticky_bit(x: Expr, digits: int, step: int) -> Expr:
    """An integer of at most `digits` significant bits, the last set if any below it was."""
    size = bitcast(abs(x), unsigned(x.dtype))
    for lost in range(step, x.dtype.bits - digits + step, step):
        sticky = where(equal(x & (1 << lost) - 1, 0), x, x >> lost << lost | 1 << lost)
        x = where(size >= 1 << digits + lost - step, sticky, x)
    return x


def _truncate(x: Expr, dtype: DType) -> Expr:
    """Toward zero and saturating, with zero for NaN."""
    low, high = dtype.min, dtype.max
    x = where(equal(x, x), x, 0.0)
    x = where(x < float(low), float(low), x)
    if dtype.bits < 32:
        return convert(where(x > float(high), float(high), x), DType.INT32)
    # The maximum has no exact float, but the number after it has.
    too_high = x >= float(high + 1)
    return where(too_high, high, convert(where(too_high, 0.0, x), dtype))
