"""Operations whose result at a position depends on their inputs at that position alone."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import TensorType
from tilework.ops.implementation import Element, Implementation, Reads, pointwise
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, apply, where
from tilework.tile.ir import ARITHMETIC, COMPARISONS, FLOAT_OPERATIONS, ROUGH_FUNCTIONS


def gelu(x: Tile, *, approximate: str) -> Tile:
    if approximate == "tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y), which does not cancel for negative y.
        return x * tile.sigmoid(x * (1.0 + 0.044715 * x * x) * math.sqrt(8 / math.pi))
    return tile.gelu(x)


def _rough_gelu(x: Tile, *, approximate: str) -> Tile:
    is_rough = approximate == "none" and x.dtype is DType.FP32
    return tile.rough_gelu(x) if is_rough else gelu(x, approximate=approximate)


def _gelu(context: ExecutionContext, precision: Precision) -> Element:
    return pointwise(_rough_gelu if precision in (Precision.BF16, Precision.INT8) else gelu)


def _sign(x: Tile) -> Tile:
    return where(x > 0, 1, where(x < 0, tile.astype(-1, x.dtype), abs(x)))


def _same(at: Position, result: TensorType, x: Ref) -> Tile:
    """The compiler casts, or encodes, each result to its type."""
    return x[at]


def _where(at: Position, result: TensorType, condition: Ref, a: Ref, b: Ref) -> Tile:
    return where(*(x.broadcast(at) for x in (condition, a, b)))


def _constant(value: int) -> Element:
    return Element(lambda at, result: tile.astype(value, DType.INT32), Reads.SAME_PLACE, True)


def _on_bits(formula: Callable[..., Tile]) -> Element:
    """`formula` gets its inputs in their own type, and not widened."""
    return Element(
        lambda at, result, *inputs: formula(*(x.broadcast(at) for x in inputs)), Reads.SAME_PLACE
    )


def _bitcast(at: Position, result: TensorType, x: Ref, *, dtype: DType) -> Tile:
    return tile.bitcast(x[at], dtype)


_PRIMITIVES = (ARITHMETIC | COMPARISONS | FLOAT_OPERATIONS) - ROUGH_FUNCTIONS - {"gelu"}
_FORMULAS: dict[str, Callable[..., Tile]] = {
    **{name: partial(apply, name) for name in sorted(_PRIMITIVES)},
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
    "isnan": tile.isnan,
    "isinf": tile.isinf,
    "isfinite": tile.isfinite,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / tile.sqrt(x),
    "relu": lambda x: tile.maximum(x, 0.0),
    "sigmoid": tile.sigmoid,
}

IMPLEMENTATIONS: dict[str, Implementation] = {
    **{name: pointwise(formula) for name, formula in _FORMULAS.items()},
    "cast": Element(_same, Reads.SAME_PLACE),
    "signbit": _on_bits(tile.signbit),
    "copysign": _on_bits(tile.copysign),
    "nextafter": _on_bits(tile.nextafter),
    "bitcast": Element(_bitcast, Reads.SAME_PLACE),
    "where": Element(_where, Reads.SAME_PLACE),
    "empty": _constant(0),
    "zeros": _constant(0),
    "ones": _constant(1),
    "full": Element(lambda at, result, value: value[()], Reads.SAME_PLACE, is_free=True),
}
FACTORIES: dict[str, Factory] = {"gelu": _gelu}
