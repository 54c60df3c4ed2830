"""Casts under the numerical rules, from integer arithmetic and the conversions all hardware has."""

from collections.abc import Container

from tilework.dtypes import DType
from tilework.lower.expressions import (
    Expr,
    bitcast,
    cast,
    constant,
    convert,
    differ,
    equal,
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
        name = f"widen_{source}"
        return cast(operation(name, _FP32, x) if name in natives else _widen(x), dtype)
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


def _widen(x: Expr) -> Expr:
    if x.dtype.is_integer:
        nibble = bitcast(x, x.dtype.compute)
        return (nibble ^ 8) - 8 if x.dtype.is_signed else nibble
    format, width = x.dtype.float_format, x.dtype.bits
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


def _round(x: Expr, dtype: DType) -> Expr:
    format, sign_bit = dtype.float_format, 1 << dtype.bits - 1
    shift = 23 - format.mantissa_bits
    rebiased = bitcast(abs(x), _BITS) - (127 - format.bias << 23)
    code = rebiased + ((1 << shift - 1) - 1) + (rebiased >> shift & 1) >> shift
    if format.bias != 127:
        # Adding a number whose last place is the smallest subnormal lets the hardware round.
        anchor = constant(format.smallest * 2.0**23, _FP32)
        subnormal = bitcast(abs(x) + anchor, _BITS) - bitcast(anchor, _BITS)
        code = where(abs(x) < 2.0 ** (1 - format.bias), subnormal, code)
        code = minimum(code, format.largest_code + format.has_infinity)
    sign = bitcast(x, _BITS) >> 32 - dtype.bits & sign_bit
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
