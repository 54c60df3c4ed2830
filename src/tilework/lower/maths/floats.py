"""What the functions are built from: the parts of a float, and arithmetic that loses nothing."""

import itertools
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from tilework.dtypes import DType
from tilework.lower.expressions import (
    Expr,
    Operand,
    apply,
    bitcast,
    constant,
    convert,
    fma,
    lift,
    where,
)


def digits(x: Expr) -> int:
    """The binary digits in its type's significand."""
    return x.dtype.float_format.mantissa_bits + 1


def bits_of(x: Expr) -> Expr:
    return bitcast(x, DType[f"INT{x.dtype.bits}"])


def with_sign(magnitude: Expr, sign: Expr) -> Expr:
    """`magnitude`, negated if the sign bit of `sign` is set."""
    bits = bits_of(sign)
    return bitcast(bits_of(magnitude) ^ bits & bits.dtype.min, magnitude.dtype)


def at_most(x: Expr, limit: float) -> Expr:
    """NaN passes through. It is one instruction on most processors."""
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    return where(x < limit, limit, x)


def unless_tiny(x: Expr, result: Expr) -> Expr:
    """For a function that is `x` itself near zero, where subnormals and -0 need care."""
    return where(abs(x) < 2.0 ** -digits(x), x, result)


def low_bits(whole: Expr) -> Expr:
    """An integer whose low bits are those of a small whole number. It needs no conversion."""
    return bits_of(whole + 1.5 * 2.0 ** (digits(whole) - 1))


def power_of_two(exponent: Expr) -> Expr:
    """For a whole `exponent` that a normal number can have."""
    format = exponent.dtype.float_format
    return bitcast(low_bits(exponent) + format.bias << format.mantissa_bits, exponent.dtype)


def ldexp(x: Expr, exponent: Expr) -> Expr:
    """`x * 2**exponent`, in two steps so that neither factor overflows."""
    half = apply("floor", exponent * 0.5)
    return x * power_of_two(half) * power_of_two(exponent - half)


def decompose(x: Expr, least: float) -> tuple[Expr, Expr]:
    """A mantissa from `least` up to twice that, and its power of two, for a positive `x`."""
    format = x.dtype.float_format
    shift = format.mantissa_bits
    # A subnormal is counted in units of the smallest, with no arithmetic on it that could flush.
    anchor = constant(2.0**shift, x.dtype)
    is_tiny = bits_of(x) < 1 << shift
    bits = bits_of(where(is_tiny, bitcast(bits_of(x) | bits_of(anchor), x.dtype) - anchor, x))
    exponent = bits - bits_of(constant(least, x.dtype)) >> shift
    power = convert(convert(exponent, DType.INT32), x.dtype)
    mantissa = bitcast(bits - (exponent << shift), x.dtype)
    return mantissa, where(is_tiny, power + math.log2(format.smallest), power)


def pieces(number: Decimal, *widths: int) -> list[float]:
    """Floats that add up to `number`: one of so many digits for each width, and then the rest.

    A piece of few digits has an exact product with a small whole number.
    """
    rest, result = Fraction(number), []
    for width in widths:
        mantissa, exponent = math.frexp(rest)
        result.append(math.ldexp(round(mantissa * 2**width), exponent - width))
        rest -= Fraction(result[-1])
    return [*result, float(rest)]


def product_error(a: Expr, b: Expr, product: Expr) -> Expr:
    """What rounding took from `a * b`, by Dekker's method. A true `fma` is the native for it."""

    def halves(x: Expr) -> tuple[Expr, Expr]:
        dropped = 1 << (digits(x) + 1) // 2
        high = bitcast(bits_of(x) + dropped // 2 & -dropped, x.dtype)
        return high, x - high

    error = -product
    for first, second in itertools.product(halves(a), halves(b)):
        error = error + first * second
    return error


@dataclass(frozen=True)
class Pair:
    """A number of about twice the precision: `high` plus a much smaller `low`."""

    high: Expr
    low: Expr

    @staticmethod
    def of(number: Decimal, like: Expr) -> "Pair":
        return Pair(*(constant(piece, like.dtype) for piece in pieces(number, digits(like))))

    @property
    def rounded(self) -> Expr:
        return self.high + self.low

    def __add__(self, other: "Pair | Expr") -> "Pair":
        high, low = (
            (other, self.low) if isinstance(other, Expr) else (other.high, self.low + other.low)
        )
        total = exact_sum(self.high, high)
        return Pair(total.high, total.low + low)

    def __mul__(self, other: "Pair | Expr") -> "Pair":
        high = other if isinstance(other, Expr) else other.high
        product = exact_product(self.high, high)
        low = fma(self.low, high, product.low)
        return Pair(
            product.high, low if isinstance(other, Expr) else fma(self.high, other.low, low)
        )

    def __truediv__(self, other: "Pair") -> "Pair":
        inverse = 1.0 / other.high
        high = self.high * inverse
        back = other * high
        return Pair(high, (self.high - back.high + (self.low - back.low)) * inverse)


def exact_sum(a: Expr, b: Expr) -> Pair:
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def ordered_sum(large: Operand, small: Expr) -> Pair:
    """`exact_sum` in half the steps, if `large` is zero or has at least the exponent of `small`."""
    total = large + small
    return Pair(total, lift(large, small.dtype) - total + small)


def exact_product(a: Expr, b: Expr) -> Pair:
    product = a * b
    return Pair(product, apply("product_error", a, b, product))
