"""Arithmetic on shapes and small constants, which the host does once, as the model is traced.

Only what is exact, or rounds just as a kernel would, is done here.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.dtypes import Array, DType, cast
from tilework.ir import Dim, plain_dtype
from tilework.onnx.operators.table import Node, fold
from tilework.onnx.sizes import Sizes
from tilework.onnx.types import element_type
from tilework.onnx.values import MOST_KNOWN, Host
from tilework.tensor import TensorSpec


def _truncating_divide(sizes: Sizes, a: Dim, b: Dim) -> Dim:
    quotient = sizes.floor_divide(_magnitude(sizes, a), _magnitude(sizes, b))
    return quotient if sizes.less(a, 0) == sizes.less(b, 0) else -quotient


def _magnitude(sizes: Sizes, a: Dim) -> Dim:
    return -a if sizes.less(a, 0) else a


# For each operator, NumPy's function for numbers, and the function of one element for sizes.
_ELEMENTWISE: dict[str, tuple[Any, Callable[..., Any] | None]] = {
    "Add": (np.add, lambda _, a, b: a + b),
    "Sub": (np.subtract, lambda _, a, b: a - b),
    "Mul": (np.multiply, lambda _, a, b: a * b),
    "Div": (np.divide, _truncating_divide),
    "Neg": (np.negative, lambda _, a: -a),
    "Abs": (np.abs, _magnitude),
    "Min": (np.minimum, Sizes.at_most),
    "Max": (np.maximum, Sizes.at_least),
    "Equal": (np.equal, Sizes.equal),
    "Less": (np.less, Sizes.less),
    "Greater": (np.greater, lambda sizes, a, b: sizes.less(b, a)),
    "LessOrEqual": (np.less_equal, lambda sizes, a, b: not sizes.less(b, a)),
    "GreaterOrEqual": (np.greater_equal, lambda sizes, a, b: not sizes.less(a, b)),
    "Not": (np.logical_not, None),
    "And": (np.logical_and, None),
    "Or": (np.logical_or, None),
    "Xor": (np.logical_xor, None),
    "Sqrt": (np.sqrt, None),
    "Reciprocal": (np.reciprocal, None),
    "Floor": (np.floor, None),
    "Ceil": (np.ceil, None),
}
# These types hold every size below this bound.
_WHOLE_BELOW = {DType.INT32: 1 << 31, DType.FP32: 1 << 24, DType.FP64: 1 << 53}
# Multiplied out, a product of sums has terms without number.
_MOST_FACTORS = 8
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")


@fold(*_ELEMENTWISE)
def elementwise(node: Node, *operands: Any) -> Any:
    on_numbers, on_sizes = _ELEMENTWISE[node.operator]
    if len(operands) != on_numbers.nin or not node.dtype.is_host_compatible or _is_large(*operands):
        return None
    is_symbolic = any(x.dtype == object for x in operands)
    if not (is_symbolic or (node.operator == "Div" and node.dtype.is_integer)):
        return on_numbers(*operands)
    if on_sizes is None:
        return None
    results = _each(functools.partial(on_sizes, node.sizes), *operands)
    return results.astype(bool) if node.operator in _COMPARISONS else results


@fold("Mod")
def mod(node: Node, x: Any, y: Any, *, fmod: int = 0) -> Array | None:
    divide = _truncating_divide if fmod else Sizes.floor_divide
    remainder = lambda a, b: a - divide(node.sizes, a, b) * b  # noqa: E731
    return _each(remainder, x, y) if node.dtype.is_integer and not _is_large(x, y) else None


@fold("Where")
def where(condition: Any, x: Any, y: Any) -> Array | None:
    return None if _is_large(condition, x, y) else np.where(condition, x, y)


@fold("ReduceProd", "ReduceSum")
def reduce(node: Node, x: Any, axes: list[int] | None = None, *, keepdims: int = 1) -> Any:
    if not node.dtype.is_integer or (x.dtype == object and x.size > _MOST_FACTORS):
        return None
    combine: Any = np.multiply if node.operator == "ReduceProd" else np.add
    chosen = tuple(axes) if axes else None
    return np.asarray(combine.reduce(x.astype(object), chosen, keepdims=bool(keepdims)), object)


@fold("Cast")
def cast_to(node: Node, x: Any, *, to: int, saturate: int = 1) -> Any:
    return _cast(node, x, element_type(to))


@fold("CastLike")
def cast_like(node: Node, x: Any, like: TensorSpec, *, saturate: int = 1) -> Any:
    return _cast(node, x, plain_dtype(like.dtype))


def _cast(node: Node, x: Array, dtype: DType) -> Array | Host | None:
    if x.dtype != object:
        # ONNX has rules of its own for the narrowest types.
        is_plain = dtype.is_host_compatible or dtype.bits == 16
        return cast(x, dtype) if is_plain and node.dtype.bits >= 8 else None
    if dtype is DType.BOOL:
        return _each(lambda size: not node.sizes.equal(size, 0), x).astype(bool)
    is_exact = dtype is DType.INT64 or (
        dtype in _WHOLE_BELOW and all(node.sizes.less(size, _WHOLE_BELOW[dtype]) for size in x.flat)
    )
    return Host(x, dtype) if is_exact else None


def _is_large(*operands: Array) -> bool:
    return np.broadcast(*operands).size > MOST_KNOWN


def _each(function: Callable[..., Any], *operands: Array) -> Array:
    """`function` of each element, given as one of Python's integers or a symbolic size."""
    objects = [x.astype(object) for x in operands]
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*objects), object)
