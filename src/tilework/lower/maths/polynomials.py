"""Polynomials that stand for functions. Each is fitted when first used, so none is a table here."""

from collections.abc import Callable, Iterable
from decimal import Context, Decimal, localcontext
from functools import cache, reduce
from itertools import zip_longest
from math import cos, pi

from tilework.lower.expressions import Expr, fma, lift

Function = Callable[[Decimal], Decimal]

# Far more digits than FP64 has, so that the functions being fitted may cancel freely.
PRECISE = Context(prec=60)
_POINTS = 36


def scaled_pi(bits: int) -> int:
    """Pi times `2**bits`, from Machin's formula."""

    def arccot(n: int) -> int:
        powers = range(1, bits // 2, 2)
        return sum((-1) ** (k // 2) * ((1 << bits + 32) // (k * n**k)) for k in powers)

    return 16 * arccot(5) - 4 * arccot(239) >> 32


PI = PRECISE.divide(scaled_pi(200), 1 << 200)


def series(x: Decimal, coefficients: Iterable[Decimal]) -> Decimal:
    return reduce(lambda total, term: total * x + term, reversed(list(coefficients)))


def approximate(function: Function, x: Expr, low: float, high: float, bits: float) -> Expr:
    """`function(x)` to within `2**-bits`, for `x` from `low` to `high`."""
    *rest, last = _fit(function, low, high, bits)
    return reduce(lambda total, term: fma(total, x, term), reversed(rest), lift(last, x.dtype))


@cache
def _fit(function: Function, low: float, high: float, bits: float) -> list[float]:
    """Start from a polynomial that is much too good, and lower its degree while it stays good."""
    with localcontext(PRECISE):
        middle, radius = Decimal(high + low) / 2, Decimal(high - low) / 2
        angles = (pi * (n + 0.5) / _POINTS for n in range(_POINTS))
        fit = _interpolate(function, [middle + radius * Decimal(cos(angle)) for angle in angles])
        # Chebyshev's polynomials, which stay within 1 here, cancel a term at the least cost.
        basis = [[Decimal(1)], [-middle / radius, 1 / radius]]
        while len(basis) < _POINTS:
            doubled = [2 * c / radius for c in _times_difference(basis[-1], middle)]
            basis.append(_subtract(doubled, basis[-2]))
        allowance = Decimal(2.0**-bits)
        while (allowance := allowance - abs(weight := fit[-1] / basis[-1][-1])) > 0:
            fit = _subtract(fit, [weight * c for c in basis.pop()])[:-1]
        return [float(c) for c in fit]


def _interpolate(function: Function, points: list[Decimal]) -> list[Decimal]:
    """By Newton's divided differences."""
    values = [function(point) for point in points]
    for done, point in enumerate(points):
        for i in range(done + 1, len(points)):
            values[i] = (values[i] - values[done]) / (points[i] - point)
    result = [values.pop()]
    while values:
        result = _times_difference(result, points[len(values) - 1])
        result[0] += values.pop()
    return result


def _times_difference(polynomial: list[Decimal], root: Decimal) -> list[Decimal]:
    return _subtract([Decimal(0), *polynomial], [root * c for c in polynomial])


def _subtract(a: list[Decimal], b: list[Decimal]) -> list[Decimal]:
    return [x - y for x, y in zip_longest(a, b, fillvalue=Decimal(0))]
