"""`log`, and the functions that are made of it."""

import math
from decimal import Decimal

from tilework.lower.expressions import (
    Expr,
    apply,
    equal,
    fma,
    where,
)
from tilework.lower.maths.exponentials import LN2, exp_of_pair
from tilework.lower.maths.floats import (
    Pair,
    decompose,
    digits,
    exact_sum,
    ordered_sum,
    pieces,
    unless_tiny,
    with_sign,
)
from tilework.lower.maths.polynomials import PRECISE, approximate, series

# A bound on the square of s = f / (2 + f), for a mantissa 1 + f within a factor of sqrt(2) from 1.
REACH = 0.02944


def atanh_tail(square: Decimal) -> Decimal:
    return series(square, (Decimal(2) / (2 * n + 3) for n in range(24)))


def _log_parts(x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """`power`, `f`, `s` and `t`, such that log(x) = power * log(2) + f + s * t."""
    mantissa, power = decompose(x, math.sqrt(0.5))
    # log(1 + f) = 2 atanh(s) = f - s * (f - tail), which keeps the leading term exact.
    f = mantissa - 1.0
    s = f / (f + 2.0)
    tail = approximate(atanh_tail, s * s, 0, REACH, digits(x) - 2.5)
    return power, f, s, fma(s * s, tail, -f)


def within_domain(x: Expr, result: Expr) -> Expr:
    special = where(equal(x, 0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def log(x: Expr) -> Expr:
    power, f, s, t = _log_parts(x)
    return within_domain(x, fma(power, LN2[0], f + fma(s, t, power * LN2[1])))


def _log_in_base(x: Expr, base: int) -> Expr:
    power, f, s, t = _log_parts(x)
    factor = Pair.of(PRECISE.divide(1, PRECISE.ln(base)), x)
    product = factor * f
    octave = pieces(PRECISE.divide(PRECISE.ln(2), PRECISE.ln(base)), 15)
    head = ordered_sum(power * octave[0], product.high)
    small = fma(s * t, factor.high, fma(power, octave[1], product.low))
    return within_domain(x, head.high + (head.low + small))


def log2(x: Expr) -> Expr:
    return _log_in_base(x, 2)


def log10(x: Expr) -> Expr:
    return _log_in_base(x, 10)


def _log1p(x: Expr, doubled: Expr | None = None) -> Expr:
    """Where `doubled` holds, the logarithm of twice `1 + x`."""
    total = 1.0 + x
    power, f, s, t = _log_parts(total)
    power = power if doubled is None else where(doubled, power + 1.0, power)
    small = fma(power, LN2[1], (x - (total - 1.0)) / total)
    return within_domain(total, fma(power, LN2[0], f + fma(s, t, small)))


def log1p(x: Expr) -> Expr:
    return unless_tiny(x, _log1p(x))


def _log1p_or_far(a: Expr, near: Expr) -> Expr:
    """`log1p(near)`, or log(2a) where that is as good and the square of `a` may overflow."""
    is_far = a > 2.0 ** (digits(a) + 2)
    return _log1p(where(is_far, a, near), doubled=is_far)


def asinh(x: Expr) -> Expr:
    a = abs(x)
    near = a + a * a / (1.0 + apply("sqrt", fma(a, a, 1.0)))
    return unless_tiny(x, with_sign(_log1p_or_far(a, near), x))


def acosh(x: Expr) -> Expr:
    t = x - 1.0
    return where(x < 1.0, math.nan, _log1p_or_far(x, t + apply("sqrt", fma(t, t, t + t))))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    ratio = (a + a) / (1.0 - a)
    return unless_tiny(x, with_sign(0.5 * _log1p(where(a < 0.5, fma(ratio, a, a + a), ratio)), x))


def logaddexp(a: Expr, b: Expr) -> Expr:
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    # Equal infinities have no difference.
    share = where(equal(a, b), 1.0, exp_of_pair(exact_sum(smaller, -larger)))
    return larger + log1p(share)
