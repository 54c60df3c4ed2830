"""`pow`, whose logarithm needs more digits than its operands have."""

import math
from decimal import Decimal

from tilework.dtypes import DType
from tilework.lower.expressions import (
    Expr,
    apply,
    branch,
    constant,
    convert,
    differ,
    equal,
    fma,
    where,
)
from tilework.lower.maths.exponentials import exp_of_pair
from tilework.lower.maths.floats import (
    Pair,
    at_least,
    at_most,
    decompose,
    digits,
    ordered_sum,
    pieces,
    with_sign,
)
from tilework.lower.maths.logarithms import REACH, atanh_tail
from tilework.lower.maths.polynomials import PRECISE, approximate


def _far_tail(square: Decimal) -> Decimal:
    return (atanh_tail(square) - Decimal(2) / 3) / square


def _precise_log(x: Expr) -> Pair:
    """Ten digits more than `x` has, which is what a power near overflow multiplies away."""
    mantissa, power = decompose(x, math.sqrt(0.5))
    s = Pair(mantissa - 1.0, constant(0.0, x.dtype)) / ordered_sum(1.0, mantissa)
    square = s * s
    far = approximate(_far_tail, square.high, 0, REACH, digits(x) + 2)
    tail = Pair.of(PRECISE.divide(2, 3), x) + square.rounded * far
    total = Pair(s.high + s.high, s.low + s.low) + square * s * tail
    # The low piece of log(2) is too large to be rounded when multiplied.
    first, second, third = pieces(PRECISE.ln(2), *[min(digits(x) - 8, 40)] * 2)
    total = total + ordered_sum(power * first, power * second)
    return ordered_sum(total.high, fma(power, third, total.low))


def _log2_slope(square: Decimal) -> Decimal:
    return (2 + square * atanh_tail(square)) / Decimal(2).ln()


def _exp2_slope(x: Decimal) -> Decimal:
    return ((x * Decimal(2).ln()).exp() - 1) / x


def _in_wider_type(a: Expr, y: Expr, wide: DType) -> Expr:
    mantissa, power = (convert(part, wide) for part in decompose(a, math.sqrt(0.5)))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    logarithm = fma(s, approximate(_log2_slope, s * s, 0, REACH, digits(a) + 17), power)
    exponent = at_most(at_least(logarithm * convert(y, wide), -200.0), 200.0)
    whole = apply("round", exponent)
    rest = exponent - whole
    near_one = fma(rest, approximate(_exp2_slope, rest, -0.5, 0.5, digits(a) + 10), 1.0)
    return convert(apply("ldexp", near_one, whole), a.dtype)


def _with_special_cases(x: Expr, y: Expr, size: Expr) -> Expr:
    """C's rules. `size` is right for |x| if that is finite and not zero."""
    a = abs(x)
    extreme = where((a > 1.0) ^ (y < 0.0), math.inf, constant(0.0, x.dtype))
    size = where(equal(a, 0.0) | equal(a, math.inf), extreme, size)
    size = where(equal(x, x) & equal(y, y), size, math.nan)
    size = where(equal(y, 0.0) | equal(a, 1.0) & (equal(y, y) | (x > 0.0)), 1.0, size)
    is_whole = equal(apply("floor", y), y)
    is_odd = is_whole & differ(apply("floor", y * 0.5), y * 0.5)
    has_no_value = (x < 0.0) & (x > -math.inf) & ~is_whole
    return where(has_no_value, math.nan, where(is_odd, with_sign(size, x), size))


def pow(x: Expr, y: Expr, wide: DType = DType.FP64) -> Expr:
    a = abs(x)
    size = exp_of_pair(_precise_log(a) * y) if x.dtype is wide else _in_wider_type(a, y, wide)
    is_ordinary = (x > 0.0) & (x < math.inf) & (abs(y) < 2.0**64)
    general = branch(~is_ordinary, _with_special_cases(x, y, size), size)
    # The commonest exponents are given at run time like any other, and cost far less.
    is_root = equal(y, 0.5) & (x >= 0.0)
    return branch(is_root, apply("sqrt", a), branch(differ(y, 2.0) & ~is_root, general, x * x))
