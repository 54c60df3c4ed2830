"""Float operations done on bits.

WGSL lets a compiler assume that no float is NaN or infinite, ignore the sign of zero, and take
subnormals for zero. It has no such freedom with integers.

Sums, products and quotients are left to the hardware, which may flush their subnormals: they are
the inner loops, and would be many times slower here.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from tilework.dtypes import DType
from tilework.lower import maths
from tilework.lower.expressions import (
    Expr,
    apply,
    bitcast,
    constant,
    convert,
    equal,
    operation,
    where,
)
from tilework.lower.maths.floats import bits_of, ldexp, with_sign


def _magnitude(x: Expr) -> Expr:
    bits = bits_of(x)
    return bits & bits.dtype.max


def _is_number(x: Expr) -> Expr:
    mantissa_bits = x.dtype.float_format.mantissa_bits
    infinity = int(bits_of(x).dtype.max) >> mantissa_bits << mantissa_bits
    return _magnitude(x) <= infinity


def _rank(x: Expr) -> Expr:
    """An integer in the same order as the numbers. The two zeros have one rank."""
    magnitude = _magnitude(x)
    return where(bits_of(x) < 0, -magnitude, magnitude)


def _compare(relation: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    return _is_number(a) & _is_number(b) & relation(_rank(a), _rank(b))


def _equal(a: Expr, b: Expr) -> Expr:
    return _is_number(a) if a is b else _compare(equal, a, b)


def _negative(x: Expr) -> Expr:
    bits = bits_of(x)
    return bitcast(bits ^ bits.dtype.min, x.dtype)


def _is_subnormal(x: Expr) -> Expr:
    return _magnitude(x) < 1 << x.dtype.float_format.mantissa_bits


def _unit_exponent(x: Expr) -> int:
    """The smallest subnormal, or unit, is two to this power."""
    format = x.dtype.float_format
    return 1 - format.bias - format.mantissa_bits


def _to_units(x: Expr) -> Expr:
    return with_sign(convert(_magnitude(x), x.dtype), x)


def _from_units(units: Expr, dtype: DType) -> Expr:
    whole = convert(apply("round", abs(units)), DType[f"INT{dtype.bits}"])
    return bitcast(where(bits_of(units) < 0, whole | whole.dtype.min, whole), dtype)


def convert_float(x: Expr, dtype: DType) -> Expr:
    """Between FP32 and FP64."""
    plain = operation("intrinsic", dtype, x, attribute=f"f{dtype.bits}")
    format = DType.FP32.float_format
    if dtype is DType.FP64:
        units = operation("intrinsic", dtype, _to_units(x), attribute="f64")
        return where(_is_subnormal(x), units * format.smallest, plain)
    is_tiny = abs(x) < 2.0 ** (1 - format.bias)
    return where(is_tiny, _from_units(x * (1 / format.smallest), dtype), plain)


def _sqrt(x: Expr) -> Expr:
    is_tiny, (half, odd) = _is_subnormal(x), divmod(_unit_exponent(x), 2)
    scaled = where(is_tiny, _to_units(x) * 2.0**odd, x)
    root = operation("intrinsic", x.dtype, scaled, attribute="sqrt")
    return where(is_tiny, root * 2.0**half, root)


def _whole(name: str, x: Expr) -> Expr:
    is_tiny = _is_subnormal(x) & (_magnitude(x) > 0)
    stand_in = where(is_tiny, with_sign(constant(0.5, x.dtype), x), x)
    return operation("intrinsic", x.dtype, stand_in, attribute=name)


def _round(x: Expr) -> Expr | None:
    """Some releases of lavapipe round FP64's ties towards zero."""
    if x.dtype is not DType.FP64:
        return None
    below = apply("floor", abs(x))
    rest, is_odd = abs(x) - below, apply("floor", below * 0.5) * 2.0 < below
    return with_sign(where((rest > 0.5) | (rest >= 0.5) & is_odd, below + 1.0, below), x)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    units = ldexp(x, exponent - _unit_exponent(x))
    is_tiny = (exponent < 0.0) & (abs(units) < 2.0**x.dtype.float_format.mantissa_bits)
    return where(is_tiny, _from_units(units, x.dtype), ldexp(x, exponent))


def _erf(x: Expr) -> Expr:
    linear = _from_units(_to_units(x) * (2 / math.sqrt(math.pi)), x.dtype)
    return where(_is_subnormal(x), linear, maths.FUNCTIONS["erf"](x))


def _for_floats(native: Callable[..., Expr | None], *operands: Expr) -> Expr | None:
    return native(*operands) if operands[0].dtype.is_float else None


_ON_BITS: dict[str, Callable[..., Expr | None]] = {
    "less": partial(_compare, operator.lt),
    "less_equal": partial(_compare, operator.le),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "abs": lambda x: bitcast(_magnitude(x), x.dtype),
    "negative": _negative,
    "sqrt": _sqrt,
    "floor": partial(_whole, "floor"),
    "ceil": partial(_whole, "ceil"),
    "round": _round,
    "ldexp": _ldexp,
    "erf": _erf,
}
ON_BITS = {name: partial(_for_floats, native) for name, native in _ON_BITS.items()}
