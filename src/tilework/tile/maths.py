"""The tile language's maths functions. docs/numerics.md gives their error bounds."""

import math
from collections.abc import Callable

from tilework.dtypes import DType
from tilework.tile.language import bitcast, where
from tilework.tile.tracer import Operand, Tile, apply, astype, common_type


def _unary(name: str) -> Callable[[Tile], Tile]:
    def function(x: Tile) -> Tile:
        return apply(name, x)

    function.__doc__ = f"`{name}`, element by element."
    return function


def _binary(name: str) -> Callable[[Operand, Operand], Tile]:
    def function(a: Operand, b: Operand) -> Tile:
        return apply(name, a, b)

    function.__doc__ = f"`{name}`, element by element."
    return function


floor, ceil, trunc = map(_unary, ("floor", "ceil", "trunc"))
expm1, log1p, log2, log10 = map(_unary, ("expm1", "log1p", "log2", "log10"))
sin, cos, tan = map(_unary, ("sin", "cos", "tan"))
asin, acos, atan = map(_unary, ("asin", "acos", "atan"))
sinh, cosh, tanh = map(_unary, ("sinh", "cosh", "tanh"))
asinh, acosh, atanh = map(_unary, ("asinh", "acosh", "atanh"))
erf, gelu, silu = map(_unary, ("erf", "gelu", "silu"))
atan2, hypot, logaddexp, pow = map(_binary, ("atan2", "hypot", "logaddexp", "pow"))


def rough_exp(x: Tile) -> Tile:
    """`exp` to 12 bits, for an `x` that is not positive."""
    return apply("rough_exp", x)


def rough_gelu(x: Tile) -> Tile:
    """`gelu` to within 1e-4."""
    return apply("rough_gelu", x)


def sigmoid(x: Tile) -> Tile:
    """`1 / (1 + exp(-x))`, without overflow."""
    small = apply("exp", -abs(x))
    return where(x < 0.0, small, 1.0) / (1.0 + small)


def isnan(x: Tile) -> Tile:
    """Whether each element is NaN."""
    return x != x


def isinf(x: Tile) -> Tile:
    """Whether each element is an infinity."""
    return abs(astype(x, x.dtype.compute)) == math.inf


def isfinite(x: Tile) -> Tile:
    """Whether each element is neither infinite nor NaN."""
    return abs(astype(x, x.dtype.compute)) < math.inf


def _code(x: Tile) -> Tile:
    return bitcast(x, DType[f"UINT{x.dtype.bits}"])


def _sign_bit(x: Tile) -> int:
    return 1 << x.dtype.bits - 1


def _alike(*operands: Operand) -> list[Tile]:
    return [astype(x, common_type(operands)) for x in operands]


def signbit(x: Tile) -> Tile:
    """Whether the sign bit is set, as it is in -0."""
    return _code(x) >= _sign_bit(x)


def copysign(magnitude: Operand, sign: Operand) -> Tile:
    """`magnitude` with the sign bit of `sign`."""
    a, b = _alike(magnitude, sign)
    return bitcast(_code(a) & _sign_bit(a) - 1 | _code(b) & _sign_bit(a), a.dtype)


def nextafter(start: Operand, toward: Operand) -> Tile:
    """The neighbour in the operands' own type, however narrow."""
    a, b = _alike(start, toward)
    code = where((a < b) ^ signbit(a), _code(a) + 1, _code(a) - 1)
    code = where(a == 0.0, _code(b) & _sign_bit(a) | 1, code)
    return where(isnan(a), a, where(isnan(b) | (a == b), b, bitcast(code, a.dtype)))
