"""Python's division of floats. The remainder is exact, whatever the ratio."""

import math

from tilework.lower.expressions import Expr, apply, branch, differ, equal, fma, where
from tilework.lower.maths.floats import (
    Pair,
    bits_of,
    decompose,
    digits,
    exact_product,
    power_of_two,
    with_sign,
)


def _subtract_multiple(x: Expr, count: Expr, modulus: Expr) -> Expr:
    """Exact, if `count` is whole and leaves less than `modulus`."""
    product = exact_product(count, modulus)
    return x - product.high - product.low


def _any_modulo(a: Expr, b: Expr) -> Expr:
    """With whole mantissas, `a` is its own times a power of two, which is found by squaring."""
    unit = 2.0 ** (digits(a) - 1)
    (a_mantissa, a_power), (b_mantissa, b_power) = decompose(a, 1.0), decompose(b, 1.0)
    modulus, gap = b_mantissa * unit, a_power - b_power

    def nearest(x: Expr) -> Expr:
        return _subtract_multiple(x, apply("round", x / modulus), modulus)

    def residue(product: Pair) -> Expr:
        return nearest(product.high) + product.low

    format = a.dtype.float_format
    widest = math.log2(format.largest) - math.log2(format.smallest)
    steps = math.ceil(math.log2(widest / (digits(a) - 2)))
    done = apply("floor", gap * 2.0**-steps)
    power = power_of_two(done)
    for step in reversed(range(steps)):
        done, before = apply("floor", gap * 2.0**-step), done
        power = nearest(residue(exact_product(power, power)) * (fma(before, -2.0, done) + 1.0))
    rest = residue(exact_product(power, nearest(a_mantissa * unit)))
    rest = apply("ldexp", where(rest < 0.0, rest + modulus, rest) / unit, b_power)
    return where((a < math.inf) & (b > 0.0), where(a < b, a, rest), math.nan)


def _modulo(x: Expr, y: Expr) -> Expr:
    """The remainder of the magnitudes."""
    a, b = abs(x), abs(y)
    count = apply("floor", a / b)
    rest = _subtract_multiple(a, count, b)
    is_easy = (count < 2.0 ** (digits(a) - 1)) & (a + b < a.dtype.float_format.largest / 2)
    # The quotient may have been rounded up to a whole number.
    return branch(~is_easy, _any_modulo(a, b), where(rest < 0.0, rest + b, rest))


def _wraps(x: Expr, y: Expr, rest: Expr) -> Expr:
    return ((bits_of(x) ^ bits_of(y)) < 0) & differ(rest, 0.0)


def remainder(x: Expr, y: Expr) -> Expr:
    rest = _modulo(x, y)
    return with_sign(abs(where(_wraps(x, y, rest), abs(y) - rest, rest)), y)


def floor_divide(x: Expr, y: Expr) -> Expr:
    rest, quotient = _modulo(x, y), x / y
    near = (x - with_sign(rest, x)) / y
    near = where(_wraps(x, y, rest), near - 1.0, near)
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1.0, whole)
    is_plain = differ(rest, rest) | equal(abs(y), math.inf)
    return where(is_plain, quotient, with_sign(abs(whole), quotient))
