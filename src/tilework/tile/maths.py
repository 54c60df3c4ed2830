"""The tile language's maths functions. docs/numerics.md gives their error bounds."""

import math
from collections.abc import Callable

from tilework.dtypes import DType
from tilework.tile.language import bitcast, where
from tilework.tile.tracer import Operand, Tile, apply, astype, common_type


def _unary(name: str) -> Callable[[Tile], Tile]:
    return lambda x: apply(name, x)


def _binary(name: str) -> Callable[[Operand, Operand], Tile]:
    return lambda a, b: apply(name, a, b)


floor, ceil, trunc = map(_unary, ("floor", "ceil", "trunc"))
expm1, log1p, log2, log10 = map(_unary, ("expm1", "log1p", "log2", "log10"))
sin, cos, tan = map(_unary, ("sin", "cos", "tan"))
asin, acos, atan = map(_unary, ("asin", "acos", "atan"))
sinh, cosh, tanh = map(_unary, ("sinh", "cosh", "tanh"))
asinh, acosh, atanh = map(_unary, ("asinh", "acosh", "atanh"))
erf, gelu, silu = map(_unary, ("erf", "gelu", "silu"))
rough_exp, rough_gelu = map(_unary, ("rough_exp", "rough_gelu"))
atan2, hypot, logaddexp, pow = map(_binary, ("atan2", "hypot", "logaddexp", "pow"))


def sigmoid(x: Tile) -> Tile:
    small = apply("exp", -abs(x))
    return where(x < 0.0, small, 1.0) / (1.0 + small)


def isnan(x: Tile) -> Tile:
    return x != x


def isinf(x: Tile) -> Tile:
    return abs(astype(x, x.dtype.compute)) == math.inf


def isfinite(x: Tile) -> Tile:
    return abs(astype(x, x.dtype.compute)) < math.inf


def _code(x: Tile) -> Tile:
    return bitcast(x, DType[f"UINT{x.dtype.bits}"])


def _sign_bit(x: Tile) -> int:
    return 1 << x.dtype.bits - 1


def _alike(*operands: Operand) -> list[Tile]:
    return [astype(x, common_type(operands)) for x in operands]


def signbit(x: Tile) -> Tile:
    return _code(x) >= _sign_bit(x)


def copysign(magnitude: Operand, sign: Operand) -> Tile:
    a, b = _alike(magnitude, sign)
    return bitcast(_code(a) & _sign_bit(a) - 1 | _code(b) & _sign_bit(a), a.dtype)


def nextafter(start: Operand, toward: Operand) -> Tile:
    """The neighbour in the operands' own type, however narrow."""
    a, b = _alike(start, toward)
    code = where((a < b) ^ signbit(a), _code(a) + 1, _code(a) - 1)
    code = where(a == 0.0, _code(b) & _sign_bit(a) | 1, code)
    return where(isnan(a), a, where(isnan(b) | (a == b), b, bitcast(code, a.dtype)))
