"""Operations whose result at a position depends on their inputs at that position alone."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tilework import tile
from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.ir import TensorType
from tilework.ops.implementation import Element, Implementation, Reads, pointwise
from tilework.tile import Position, Ref, Tile, apply, where


def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + tile.exp(-x))


def silu(x: Tile) -> Tile:
    return x / (1.0 + tile.exp(-x))


def _gelu(x: Tile, *, approximate: str) -> Tile:
    if approximate == "tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel for negative y.
        return x * sigmoid(x * (1.0 + 0.044715 * x * x) * math.sqrt(8 / math.pi))
    return x * 0.5 * (1.0 + apply("erf", x * math.sqrt(0.5)))


def _log1p(x: Tile) -> Tile:
    # The quotient makes up for what rounding the sum lost.
    rounded = 1.0 + x
    is_plain = (rounded == 1.0) | (x == math.inf)
    return where(is_plain, x, tile.log(rounded) * (x / (rounded - 1.0)))


def _sign(x: Tile) -> Tile:
    return where(x > 0, 1, where(x < 0, tile.astype(-1, x.dtype), x))


def _pow(x: Tile, y: Tile) -> Tile:
    if x.dtype.is_float:
        return apply("pow", x, y)
    # A negative power of anything but 1 or -1 truncates to zero.
    result = tile.astype((y >= 0) | (abs(x) == 1), x.dtype)
    for bit in range(x.dtype.bits):
        result, x = where((y >> bit & 1) == 1, result * x, result), x * x
    return result


def _on_integers(name: str, a: Tile, b: Tile) -> Tile:
    if a.dtype.is_float:
        raise UnsupportedError(f"`{name}` runs only on integers. Use `floor` of the quotient.")
    return apply(name, a, b)


def _same(at: Position, result: TensorType, x: Ref) -> Tile:
    """The compiler casts, or encodes, each result to its type."""
    return x[at]


def _where(at: Position, result: TensorType, condition: Ref, a: Ref, b: Ref) -> Tile:
    return where(*(x.broadcast(at) for x in (condition, a, b)))


def _constant(value: int) -> Element:
    return Element(lambda at, result: tile.astype(value, DType.INT32), Reads.SAME_PLACE, True)


_PRIMITIVES = (
    "add subtract multiply divide negative abs minimum maximum less less_equal equal not_equal "
    "sqrt exp log sin cos tanh erf round floor ceil trunc"
)
_FORMULAS: dict[str, Callable[..., Tile]] = {
    **{name: partial(apply, name) for name in _PRIMITIVES.split()},
    **{name: partial(_on_integers, name) for name in ("floor_divide", "remainder")},
    **{
        f"{kind}_{name}": partial(apply, name)
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    "logical_not": operator.invert,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "clip": lambda x, low, high: tile.minimum(tile.maximum(x, low), high),
    "sign": _sign,
    "pow": _pow,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / tile.sqrt(x),
    "log1p": _log1p,
    "relu": lambda x: tile.maximum(x, 0.0),
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": _gelu,
}

IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name: pointwise(formula) for name, formula in _FORMULAS.items()},
    **dict.fromkeys(("cast", "quantize", "dequantize"), Element(_same, Reads.SAME_PLACE)),
    "where": Element(_where, Reads.SAME_PLACE),
    "empty": _constant(0),
    "zeros": _constant(0),
    "ones": _constant(1),
    "full": Element(lambda at, result, value: value[()], Reads.SAME_PLACE, is_free=True),
}
