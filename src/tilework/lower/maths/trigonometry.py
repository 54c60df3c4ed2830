"""The circular functions and their inverses."""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from itertools import pairwise

from tilework.dtypes import DType
from tilework.lower.expressions import (
    Expr,
    apply,
    bitcast,
    branch,
    constant,
    convert,
    differ,
    equal,
    fma,
    unsigned,
    where,
)
from tilework.lower.maths.floats import (
    Pair,
    bits_of,
    digits,
    exact_sum,
    low_bits,
    ordered_sum,
    pieces,
    unless_tiny,
    with_sign,
)
from tilework.lower.maths.polynomials import PI, PRECISE, approximate, scaled_pi, series

_HALF_PI = PRECISE.divide(PI, 2)
# Long numbers are held in limbs of this many bits, which any float holds exactly.
_LIMB = 24
_MASK = (1 << _LIMB) - 1
# The zeros that stand before the digits of 1 / (2 pi), for arguments with a fraction.
_LEADING_LIMBS = 3


def _reduce(a: Expr) -> tuple[Expr, Pair, Expr]:
    """The nearest count of right angles, the angle that is left, and whether those are right."""
    count_bits = 20 if a.dtype is DType.FP64 else 12
    width = digits(a) - count_bits
    first, second, third = pieces(_HALF_PI, width, width)
    count = apply("round", a * (2 / math.pi))
    rest = exact_sum(fma(count, -first, a), count * -second)
    angle = ordered_sum(rest.high, fma(count, -third, rest.low))
    has_cancelled = abs(angle.high) < count * 2.0 ** (5 - 2 * width)
    return low_bits(count), angle, (a >= 2.0**count_bits) | has_cancelled


@cache
def _inverse_turn(count: int) -> list[int]:
    """The first limbs of 1 / (2 pi)."""
    bits = _LIMB * (count - _LEADING_LIMBS)
    number = (1 << 2 * bits + 31) // scaled_pi(bits + 32)
    return [number >> _LIMB * n & _MASK for n in reversed(range(count))]


def _window(start: Expr, count: int, most: int) -> list[Expr]:
    """`count` limbs of 1 / (2 pi) from the bit `start` on, which is at most `most`."""
    index, shift, stages = start // _LIMB, start % _LIMB, (most // _LIMB).bit_length()
    limbs: list[Expr] = [constant(n, start.dtype) for n in _inverse_turn(count + (1 << stages))]
    for step in (1 << stage for stage in reversed(range(stages))):
        is_further = differ(index & step, 0)
        limbs = [where(is_further, b, a) for a, b in zip(limbs, limbs[step:], strict=False)]
    return [
        (apply("shl", a, shift) | apply("shr", b, _LIMB - shift)) & _MASK
        for a, b in pairwise(limbs)
    ]


def _reduce_exactly(a: Expr, wide: DType) -> tuple[Expr, Pair]:
    """Payne and Hanek's reduction, for any `a` from 1/2 up."""
    format, bits = a.dtype.float_format, bitcast(a, unsigned(a.dtype))
    one = 1 << format.mantissa_bits
    mantissa = convert(bits & one - 1 | one, DType.UINT64)
    factors = [mantissa >> low & _MASK for low in range(0, digits(a), _LIMB)]
    # Earlier digits give only whole turns, and these are enough for the worst cancellation.
    offset = _LIMB * _LEADING_LIMBS - format.bias - format.mantissa_bits
    start = convert(bits >> format.mantissa_bits, DType.UINT32) + offset
    window = _window(start, a.dtype.bits // 8, 2 * format.bias + offset)[::-1]
    column: Expr = constant(0, DType.UINT64)
    turns = []
    for place in range(len(window)):
        terms = zip(factors, window[place::-1], strict=False)
        column = sum((f * convert(w, DType.UINT64) for f, w in terms), column >> _LIMB)
        turns.append(convert(column & _MASK, DType.INT32))
    top = turns.pop()
    count = top + (1 << _LIMB - 3) >> _LIMB - 2
    rest = Pair(convert(top - (count << _LIMB - 2), wide), constant(0.0, wide))
    for place, limb in enumerate(reversed(turns), 1):
        rest += convert(limb, wide) * 2.0 ** (-_LIMB * place)
    angle = rest * Pair.of(PRECISE.divide(_HALF_PI, 1 << _LIMB - 2), rest.high)
    high = where(a < math.inf, angle.high, math.nan)
    return convert(count, bits_of(high).dtype), ordered_sum(high, angle.low)


def _alternating(first: int, square: Decimal) -> Decimal:
    terms = (Decimal((-1) ** (n // 2)) / math.factorial(n) for n in range(first, 40, 2))
    return series(square, terms)


_SINE_TAIL, _COSINE_TAIL = partial(_alternating, 3), partial(_alternating, 4)


def _periodic(x: Expr, evaluate: Callable[[Expr, Pair], Expr]) -> Expr:
    """`evaluate` gets the count of right angles in |x|, and the angle that is left."""
    count, angle, is_hard = _reduce(abs(x))
    return branch(is_hard, evaluate(*_reduce_exactly(abs(x), x.dtype)), evaluate(count, angle))


def _sine(count: Expr, angle: Pair) -> Expr:
    x, square = angle.high, angle.high * angle.high
    odd, even = (approximate(f, square, 0, 0.62, digits(x) + 3) for f in (_SINE_TAIL, _COSINE_TAIL))
    parabola = ordered_sum(1.0, square * -0.5)
    sine = x + fma(x * square, odd, angle.low * parabola.high)
    cosine = parabola.high + fma(square * square, even, fma(-x, angle.low, parabola.low))
    return with_sign(where(equal(count & 1, 0), sine, cosine), count << count.dtype.bits - 2)


def _shifted_sine(x: Expr, quarters: int, wide: DType) -> Expr:
    """sin(|x| + quarters * pi / 2). In a wider type, one polynomial over half a turn will do."""
    if x.dtype is wide:
        return _periodic(x, lambda count, angle: _sine(count + quarters, angle))
    a, (first, second) = convert(abs(x), wide), pieces(_HALF_PI, digits(x) + 9)
    halves = apply("round", fma(a, 1 / math.pi, quarters / 2))
    count = fma(halves, 2.0, -quarters)
    rest = fma(count, -second, fma(count, -first, a))
    tail = approximate(_SINE_TAIL, rest * rest, 0, 2.47, digits(x) + 12)
    usual = with_sign(fma(rest * (rest * rest), tail, rest), low_bits(halves) << wide.bits - 1)
    count, angle = _reduce_exactly(abs(x), wide)
    huge = _sine(count + quarters, angle)
    return branch(abs(x) >= 2.0**20, convert(huge, x.dtype), convert(usual, x.dtype))


def sin(x: Expr, wide: DType = DType.FP64) -> Expr:
    return unless_tiny(x, with_sign(_shifted_sine(x, 0, wide), x))


def cos(x: Expr, wide: DType = DType.FP64) -> Expr:
    return _shifted_sine(x, 1, wide)


def _tangent_tail(square: Decimal) -> Decimal:
    return ((1 + square * _SINE_TAIL(square)) / _alternating(0, square) - 1) / square


def _tangent(count: Expr, angle: Pair) -> Expr:
    x, square = angle.high, angle.high * angle.high
    tail = approximate(_tangent_tail, square, 0, 0.62, digits(x) + 2)
    tangent = ordered_sum(x, fma(x * square, tail, fma(square, angle.low, angle.low)))
    inverse = -1.0 / tangent.high
    # A right angle on, it is -1 / tangent, whose low part needs only the first order.
    return where(equal(count & 1, 0), tangent.high, fma(inverse * tangent.low, inverse, inverse))


def tan(x: Expr) -> Expr:
    return unless_tiny(x, with_sign(_periodic(x, _tangent), x))


def _angle(eighths: Expr, t: Expr, tail: Expr) -> Expr:
    """So many eighths of a turn, plus `t * (1 + tail)`."""
    high, low = pieces(PRECISE.divide(PI, 4), digits(t) - 2)
    head = ordered_sum(eighths * high, t)
    return head.high + fma(t, tail, fma(eighths, low, head.low))


def _asin_tail(square: Decimal) -> Decimal:
    terms = (Decimal(math.comb(2 * n, n)) / (4**n * (2 * n + 1)) for n in range(1, 50))
    return series(square, terms)


def _half_angle(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether |x| is above 1/2. If so, `t * (1 + tail)` is acos(|x|), and otherwise asin(|x|)."""
    a = abs(x)
    is_steep = a > 0.5
    square = where(is_steep, fma(a, -0.5, 0.5), a * a)
    t = where(is_steep, 2.0 * apply("sqrt", square), a)
    return is_steep, t, square * approximate(_asin_tail, square, 0, 0.25, digits(x) + 1)


def asin(x: Expr) -> Expr:
    is_steep, t, tail = _half_angle(x)
    eighths = where(is_steep, 2.0, constant(0.0, x.dtype))
    return unless_tiny(x, with_sign(_angle(eighths, where(is_steep, -t, t), tail), x))


def acos(x: Expr) -> Expr:
    is_steep, t, tail = _half_angle(x)
    eighths = where(is_steep, where(x < 0.0, 4.0, constant(0.0, x.dtype)), 2.0)
    return _angle(eighths, with_sign(where(is_steep, t, -t), x), tail)


def _atan_tail(square: Decimal) -> Decimal:
    return series(square, (Decimal((-1) ** n) / (2 * n + 1) for n in range(1, 50)))


def _first_quadrant(rise: Expr, run: Expr) -> tuple[Expr, Expr, Expr]:
    """What `_angle` needs for the slope `rise / run`, neither of which is negative."""
    is_steep = rise > run
    small, large = where(is_steep, run, rise), where(is_steep, rise, run)
    is_equal = equal(small, large)
    # Near the diagonal the angle is measured from there, and the difference is exact.
    is_diagonal = (small + small > large) | is_equal & (large > 0.0)
    scale = where(large > 1.0, 0.5, constant(1.0, rise.dtype))
    above = where(is_diagonal, (small - large) * scale, small)
    below = where(is_diagonal, fma(small, scale, large * scale), large)
    t = where(is_equal, 0.0, above / below)
    eighths = where(is_diagonal, 1.0, where(is_steep, 2.0, constant(0.0, t.dtype)))
    tail = t * t * approximate(_atan_tail, t * t, 0, 0.25, digits(t) + 1)
    return eighths, where(is_steep, -t, t), tail


def atan(x: Expr) -> Expr:
    return unless_tiny(x, with_sign(_angle(*_first_quadrant(abs(x), constant(1.0, x.dtype))), x))


def atan2(y: Expr, x: Expr) -> Expr:
    eighths, t, tail = _first_quadrant(abs(y), abs(x))
    eighths = where(bits_of(x) < 0, 4.0 - eighths, eighths)
    return with_sign(abs(_angle(eighths, with_sign(t, x), tail)), y)


def hypot(a: Expr, b: Expr) -> Expr:
    a, b = abs(a), abs(b)
    large, small = where(a < b, b, a), where(a < b, a, b)
    # A power of two brings the squares into range.
    bias = a.dtype.float_format.bias
    is_huge, is_tiny = large > 2.0 ** (bias // 3), large < 2.0 ** -(bias // 3)
    up, down, one = (constant(2.0 ** (n * (bias * 7 // 10)), a.dtype) for n in (1, -1, 0))
    scale = where(is_huge, down, where(is_tiny, up, one))
    large, small = large * scale, small * scale
    root = apply("sqrt", fma(large, large, small * small))
    result = root * where(is_huge, up, where(is_tiny, down, one))
    return where(equal(a, math.inf) | equal(b, math.inf), math.inf, result)
