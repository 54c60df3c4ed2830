"""Functions of the normal distribution."""

import math
from decimal import Decimal
from functools import reduce
from itertools import accumulate

from tilework.lower.expressions import Expr, apply, fma, where
from tilework.lower.maths.exponentials import exp_parts, underflow
from tilework.lower.maths.floats import at_least, at_most, digits, exact_product, with_sign
from tilework.lower.maths.polynomials import PI, approximate, series

# `a / (a + _KNEE)` maps the tail onto an interval where a short polynomial follows it.
_KNEE = 3


def _scaled_tail(a: Decimal) -> Decimal:
    """The chance of a draw above `a`, times `exp(a * a / 2)`."""
    root = (2 * PI).sqrt()
    if a > 3:
        return 1 / (root * reduce(lambda rest, n: a + n / rest, range(100, 0, -1), a))
    terms = accumulate(range(3, 120, 2), lambda term, n: term / n, initial=Decimal(1))
    return (a * a / 2).exp() / 2 - a * series(a * a, terms) / root


def _erfc(x: Decimal) -> Decimal:
    return 2 * _scaled_tail(x * Decimal(2).sqrt()) * (-x * x).exp()


def _erf_tail(square: Decimal) -> Decimal:
    return (1 - _erfc(square.sqrt())) / square.sqrt() - 1


def _log_erfc(beyond_one: Decimal) -> Decimal:
    return _erfc(1 + beyond_one).ln()


def erf(x: Expr) -> Expr:
    a = abs(x)
    near = fma(a, approximate(_erf_tail, a * a, 0, 1, digits(x) + 2), a)
    # From here on the result rounds to 1.
    end = math.ceil(math.sqrt(digits(x) * math.log(2)) - 0.1)
    logarithm = approximate(_log_erfc, at_most(a, end) - 1.0, 0, end - 1, digits(x) - 1)
    far = 1.0 - apply("ldexp", *exp_parts(logarithm))
    return with_sign(where(a < 1.0, near, far), x)


def _tail_over_share(centred: Decimal) -> Decimal:
    share = centred + Decimal("0.5")
    a = _KNEE * share / (1 - share)
    return (a + _KNEE) * _scaled_tail(a)


def gelu(x: Expr) -> Expr:
    """Made from the tail beyond |x|, so that nothing cancels for a negative `x`."""
    end = math.sqrt(-2 * underflow(x))
    a = at_most(abs(x), end)
    share = a / (a + _KNEE)
    scaled = approximate(_tail_over_share, share - 0.5, -0.5, end / (end + _KNEE) - 0.5, digits(x))
    exponent = exact_product(a, a * -0.5)
    mantissa, power = exp_parts(exponent.high, exponent.low)
    tail = apply("ldexp", share * scaled * mantissa, power)
    return at_least(x, -0.0) - tail


def _root_of_tail(a: Decimal) -> Decimal:
    return (_scaled_tail(a) * (-a * a / 2).exp()) ** Decimal("0.125")


def rough_gelu(x: Expr) -> Expr:
    """To within 1e-4. The tail's eighth root is nearly a quintic, so this needs no `exp`."""
    end = 4.25
    a = at_most(abs(x), end)
    tail = approximate(_root_of_tail, a, 0, end, 13)
    for _ in range(3):
        tail = tail * tail
    return fma(-a, tail, at_least(x, -0.0))
