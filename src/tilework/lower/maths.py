"""Transcendental functions as polynomials. `exp` and `log` do FP64 as well as FP32."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.lower.expressions import (
    Expr,
    apply,
    bitcast,
    constant,
    convert,
    differ,
    equal,
    fma,
    lift,
    operation,
    unsigned,
    where,
)

# The high part has few bits, so its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = lift(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Interpolation at Chebyshev's points, which is within a bit of the best polynomial."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


def _signed(dtype: DType) -> DType:
    return DType[f"INT{dtype.bits}"]


def _require_single(name: str, x: Expr) -> None:
    if x.dtype is not DType.FP32:
        raise UnsupportedError(f"`{name}` does not run in {x.dtype}. Cast its input to FP32.")


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    """`magnitude` must have no sign of its own."""
    bits = unsigned(sign.dtype)
    return bitcast(bitcast(magnitude, bits) | bitcast(sign, bits) & 1 << bits.bits - 1, sign.dtype)


def ldexp(x: Expr, exponent: Expr) -> Expr:
    """`x * 2**exponent`, in two steps so that neither factor overflows."""
    format = x.dtype.float_format
    whole = convert(where(equal(exponent, exponent), exponent, 0.0), _signed(x.dtype))
    for part in (whole >> 1, whole - (whole >> 1)):
        x = x * bitcast(part + format.bias << format.mantissa_bits, x.dtype)
    return x


def exp(x: Expr) -> Expr:
    format = x.dtype.float_format
    low, high = math.log(format.smallest) - 1, math.log(format.largest) + 1
    # Written so that NaN passes through.
    x = where(x < low, low, x)
    x = where(x > high, high, x)
    exponent = apply("round", x * math.log2(math.e))
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    terms = 8 if x.dtype is DType.FP32 else 14
    return apply(
        "ldexp", _polynomial(rest, [1 / math.factorial(n) for n in range(terms)]), exponent
    )


def log(x: Expr) -> Expr:
    format, integer = x.dtype.float_format, _signed(x.dtype)
    shift = format.mantissa_bits
    is_tiny = x < format.smallest * 2.0**shift
    bits = bitcast(where(is_tiny, x * 2.0**shift, x), integer)
    # x = mantissa * 2**exponent, with the mantissa within a factor of sqrt(2) from 1.
    exponent = bits - bitcast(constant(math.sqrt(0.5), x.dtype), integer) >> shift
    f = bitcast(bits - (exponent << shift), x.dtype) - 1.0
    power = convert(where(is_tiny, exponent - shift, exponent), x.dtype)
    # log(1 + f) = 2 atanh(s) = f - s * (f - tail), which keeps the leading term exact.
    s = f / (f + 2.0)
    terms = 4 if x.dtype is DType.FP32 else 10
    tail = s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(terms)])
    result = fma(power, _LN2_HIGH, fma(power, _LN2_LOW, fma(s, tail - f, f)))
    special = where(equal(x, 0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def pow(x: Expr, y: Expr, wide: DType = DType.FP64) -> Expr:
    """A target without FP64 passes FP32, whose error grows with the result's logarithm."""
    _require_single("pow", x)
    result = convert(exp(log(convert(abs(x), wide)) * convert(y, wide)), x.dtype)
    result = where(equal(y, 0.0) | equal(abs(x), 1.0) & (equal(y, y) | (x > 0.0)), 1.0, result)
    is_whole = equal(apply("floor", y), y)
    is_odd = is_whole & differ(apply("floor", y * 0.5), y * 0.5)
    has_no_value = (x < 0.0) & (x > -math.inf) & ~is_whole
    return where(has_no_value, math.nan, where(is_odd, copysign(result, x), result))


def _tanh_tail(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def tanh(x: Expr) -> Expr:
    _require_single("tanh", x)
    a = abs(x)
    near = fma(a * (a * a), _polynomial(a * a, _fit(_tanh_tail, 0, 0.4, 4)), a)
    return copysign(where(a < 0.625, near, 1.0 - 2.0 / (exp(a + a) + 1.0)), x)


def _erf_tail(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log_erfc(beyond_one: float) -> float:
    return math.log(math.erfc(1 + beyond_one))


def erf(x: Expr) -> Expr:
    _require_single("erf", x)
    a = abs(x)
    near = fma(a, _polynomial(a * a, _fit(_erf_tail, 0, 1, 6)), a)
    far = 1.0 - exp(_polynomial(where(a > 4.0, 4.0, a) - 1.0, _fit(_log_erfc, 0, 3, 8)))
    return copysign(abs(where(a < 1.0, near, far)), x)


@cache
def _inverse_pi() -> list[int]:
    """The binary digits of 1 / pi in words of 32, after two words of zeros."""
    one = 1 << 320

    def arccot(n: int) -> int:
        return sum((one // ((2 * k + 1) * n ** (2 * k + 1))) * (1 - k % 2 * 2) for k in range(80))

    digits = one * one // (16 * arccot(5) - 4 * arccot(239))
    return [digits >> 320 - end & 0xFFFFFFFF for end in range(-32, 225, 32)]


def _half_turns(x: Expr) -> Expr:
    """|x| / pi modulo 2, in units of 2**-63, for |x| from 2**-32 up. No step rounds."""
    wide, bits = DType.UINT64, bitcast(abs(x), DType.UINT32)
    mantissa = convert(bits & 0x7FFFFF | 0x800000, wide)
    # Earlier digits of 1 / pi give only whole turns, and the next 96 give all that matters.
    start = (bits >> 23) - (150 + 1 - 64)
    words = [lookup(start >> 5, _inverse_pi()[i:][:6], wide) for i in range(4)]
    shift = convert(32 - (start & 31), wide)
    high, middle, low = (
        (first << 32 | second) >> shift & 0xFFFFFFFF for first, second in pairwise(words)
    )
    return (mantissa * high << 32) + mantissa * middle + (mantissa * low >> 32)


def _sine(x: Expr, quarters: int, wide: DType) -> Expr:
    """sin(|x| + quarters * pi / 2), reduced exactly however large `x` is."""
    turns = _half_turns(x)
    nearest = turns + (1 << 61) >> 62
    rest = bitcast(turns - (nearest << 62), DType.INT64)
    # The angle that is left is at most pi / 4. It is held as the sum of two floats.
    whole = convert(rest, wide)
    unit, unit_high = math.pi / 2**63, float(np.array(math.pi, wide.value)) / 2**63
    small = fma(whole, unit - unit_high, convert(rest - convert(whole, DType.INT64), wide) * unit)
    high = whole * unit_high
    low = fma(whole, unit_high, -high) + small
    is_small = abs(x) < 0.75
    high, low = where(is_small, convert(abs(x), wide), high), where(is_small, 0.0, low)
    quadrant = where(is_small, 0, convert(nearest, DType.UINT32)) + quarters

    square = high * high
    odd, even = (
        _polynomial(square, [(-1) ** (n + 1) / math.factorial(2 * n + first) for n in range(6)])
        for first in (3, 2)
    )
    sine, cosine = (
        high + fma(high * square, odd, fma(square, -0.5 * low, low)),
        1.0 + fma(square, even, -(high * low)),
    )
    result = convert(where(equal(quadrant & 1, 0), sine, cosine), x.dtype)
    result = where(equal(quadrant & 2, 0), result, -result)
    return where(bitcast(abs(x), DType.UINT32) < 0x7F800000, result, math.nan)


def sin(x: Expr, wide: DType = DType.FP64) -> Expr:
    """A target without FP64 passes FP32, which costs 0.6 ULP."""
    _require_single("sin", x)
    result = _sine(x, 0, wide)
    return where(bitcast(x, DType.INT32) < 0, -result, result)


def cos(x: Expr, wide: DType = DType.FP64) -> Expr:
    _require_single("cos", x)
    return _sine(x, 1, wide)


# The natives of a target that has no FP64.
WITHOUT_FP64 = {
    function.__name__: partial(function, wide=DType.FP32) for function in (sin, cos, pow)
}


def lookup(codes: Expr, table: Sequence[float], dtype: DType) -> Expr:
    if dtype.is_float and len(table) == 16 and all(entry in range(-128, 128) for entry in table):
        # Four bytes to a word make it four choices and a shift, rather than sixteen choices.
        codes = where(bitcast(codes, unsigned(codes.dtype)) < 16, codes, 0)
        words = np.array(table, np.int8).view("<i4").tolist()
        word = lookup(codes >> 2, words, codes.dtype)
        return convert(apply("shl", word, 24 - (codes & 3) * 8) >> 24, dtype)
    result: Expr = constant(table[0], dtype)
    for code, entry in enumerate(table[1:], 1):
        result = operation("where", dtype, equal(codes, code), constant(entry, dtype), result)
    return result
