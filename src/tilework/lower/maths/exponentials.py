"""`exp`, and the functions that are made of it."""

import math
from decimal import Decimal

from tilework.lower.expressions import Expr, apply, fma, where
from tilework.lower.maths.floats import (
    Pair,
    at_least,
    at_most,
    digits,
    exact_sum,
    ordered_sum,
    pieces,
    power_of_two,
    unless_tiny,
    with_sign,
)
from tilework.lower.maths.polynomials import PRECISE, approximate

LN2 = pieces(PRECISE.ln(2), 15)
# A little more than log(2) / 2.
_REACH = 0.3467


def underflow(x: Expr) -> float:
    """Below this, `exp` rounds to zero even when it is multiplied by its argument."""
    return math.log(x.dtype.float_format.smallest) - 8


def _overflow(x: Expr) -> float:
    """`exp` overflows here, but has the same power of two as just before it does."""
    return math.log(x.dtype.float_format.largest) + 0.25


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """The nearest multiple of log(2), and what is left, without the low piece of log(2)."""
    exponent = apply("round", x * math.log2(math.e))
    return exponent, fma(exponent, -LN2[0], x)


def _split(x: Expr, low: Expr | None = None) -> tuple[Expr, Expr]:
    exponent, rest = _reduce(x)
    return exponent, fma(exponent, -LN2[1], rest if low is None else rest + low)


def _exp_tail(x: Decimal) -> Decimal:
    return (x.exp() - 1 - x) / (x * x)


def _tail(rest: Expr, bits: float) -> Expr:
    return approximate(_exp_tail, rest, -_REACH, _REACH, bits)


def exp_parts(x: Expr, low: Expr | None = None) -> tuple[Expr, Expr]:
    """`exp(x + low)` as a number near 1 and a power of two, for `x` within range."""
    exponent, rest = _split(x, low)
    tail = _tail(rest, digits(x) - 0.5)
    return fma(fma(tail, rest, 1.0), rest, 1.0), exponent


def exp(x: Expr) -> Expr:
    return apply("ldexp", *exp_parts(at_most(at_least(x, underflow(x)), _overflow(x))))


def _power_of_two(x: Decimal) -> Decimal:
    return 2**x


def rough_exp(x: Expr) -> Expr:
    """To 12 bits, for an `x` that is not positive."""
    power = at_least(x, underflow(x)) * math.log2(math.e)
    exponent = apply("round", power)
    return apply("ldexp", approximate(_power_of_two, power - exponent, -0.5, 0.5, 13), exponent)


def exp_of_pair(x: Pair) -> Expr:
    """All but the last rounding is small, so a result that a float can hold is exact."""
    high = at_most(at_least(x.high, underflow(x.high)), _overflow(x.high))
    low = where(abs(x.high) < -underflow(high), x.low, 0.0)
    exponent, head = _reduce(high)
    rest = exact_sum(head, fma(exponent, -LN2[1], low))
    r, linear = rest.high, ordered_sum(1.0, rest.high)
    small = fma(r * r, _tail(r, digits(r) + 2), fma(rest.low, linear.high, linear.low))
    return apply("ldexp", linear.high + small, exponent)


def expm1(x: Expr) -> Expr:
    exponent, r = _split(at_most(at_least(x, -40.0), _overflow(x)))
    # Halves, because the power of two overflows before the result does.
    scale = power_of_two(exponent - 1.0)
    linear = ordered_sum(scale - 0.5, scale * r)
    half = linear.high + fma(scale, r * r * _tail(r, digits(x) + 2), linear.low)
    return unless_tiny(x, half + half)


def _sinh_tail(square: Decimal) -> Decimal:
    x = square.sqrt()
    return ((x.exp() - (-x).exp()) / (2 * x) - 1) / square


def _cosh_tail(square: Decimal) -> Decimal:
    x = square.sqrt()
    return ((x.exp() + (-x).exp()) / 2 - 1) / square


def _hyperbolic(x: Expr, sign: float) -> Expr:
    """`(exp(|x|) + sign * exp(-|x|)) / 2`, from the formula for a sum of two arguments."""
    exponent, r = _split(at_most(abs(x), _overflow(x) + math.log(2)))
    up, down = power_of_two(exponent - 2.0), power_of_two(-2.0 - at_most(exponent, 64.0))
    value, slope = fma(down, sign, up), fma(down, -sign, up)
    square = r * r
    odd, even = (
        approximate(tail, square, 0, _REACH**2, digits(x) + 2) for tail in (_sinh_tail, _cosh_tail)
    )
    linear = ordered_sum(value, slope * r)
    half = linear.high + fma(square, fma(slope * r, odd, value * even), linear.low)
    return half + half


def sinh(x: Expr) -> Expr:
    return unless_tiny(x, with_sign(_hyperbolic(x, -1.0), x))


def cosh(x: Expr) -> Expr:
    return _hyperbolic(x, 1.0)


def _tanh_tail(square: Decimal) -> Decimal:
    x = square.sqrt()
    return ((1 - 2 / ((2 * x).exp() + 1)) / x - 1) / square


def tanh(x: Expr) -> Expr:
    a = abs(x)
    near = fma(a * (a * a), approximate(_tanh_tail, a * a, 0, 0.4, digits(x) + 1), a)
    far = 1.0 - 2.0 / (apply("ldexp", *exp_parts(at_most(a + a, 40.0))) + 1.0)
    return unless_tiny(x, with_sign(where(a < 0.625, near, far), x))


def silu(x: Expr) -> Expr:
    negative = at_least(-abs(x), underflow(x))
    mantissa, exponent = exp_parts(negative)
    # The product is scaled last, since it is normal for a while after the exponential is not.
    above = where(x < 0.0, apply("ldexp", negative * mantissa, exponent), x)
    return above / (1.0 + apply("ldexp", mantissa, exponent))
