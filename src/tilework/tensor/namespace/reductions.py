"""Reductions and running totals. Without an `axis`, a reduction takes the whole tensor."""

import builtins
import math
from typing import Any, NamedTuple

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import Expr, element_count
from tilework.ir.rules import replace_axis
from tilework.tensor.namespace.arguments import Axes, dtype_of, integer, resolve_axes, resolve_axis
from tilework.tensor.namespace.creation import as_operand, beside
from tilework.tensor.namespace.data_types import result_type
from tilework.tensor.namespace.elementwise import sqrt, square, where
from tilework.tensor.namespace.manipulation import along, broadcast_to, concat, reshape
from tilework.tensor.namespace.padding import pad
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, apply, apply_many

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_max", "cumulative_min",
    "cumulative_prod", "cumulative_sum", "diff", "max", "max_abs", "max_with_indices", "mean",
    "min", "min_with_indices", "prod", "std", "sum", "var",
]  # fmt: skip


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


@rehearsed
def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The sum, along `axis` or overall. That of integers has 64 bits by default."""
    x = _widen(x, dtype)
    return _reduce("any" if x.dtype is DType.BOOL else "sum", x, axis, keepdims)


@rehearsed
def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The product, along `axis` or overall. That of integers has 64 bits by default."""
    x = _widen(x, dtype)
    return _reduce("all" if x.dtype is DType.BOOL else "prod", x, axis, keepdims)


@rehearsed
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean, along `axis` or overall. That of integers is FP32."""
    return _reduce("mean", x, axis, keepdims)


@rehearsed
def var(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The sum of squared deviations, over the count less `correction`; NaN if none is left."""
    return _variance(x, axis, correction, keepdims).astype(result_type(x, 0.0))


@rehearsed
def std(
    x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`."""
    variance = _variance(x, axis, correction, keepdims)
    # The root has no slope at zero, where the gradient is to be zero and not NaN.
    root = where(is_flat := variance == 0, 0.0, sqrt(where(is_flat, 1.0, variance)))
    return root.astype(result_type(x, 0.0))


@rehearsed
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, along `axis` or overall. NaN wins."""
    return _reduce("max", as_numbers(x), axis, keepdims).astype(dtype_of(x))


@rehearsed
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, along `axis` or overall. NaN wins."""
    return _reduce("min", as_numbers(x), axis, keepdims).astype(dtype_of(x))


def max_abs(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest magnitude."""
    return _reduce("max_abs", as_numbers(x), axis, keepdims).astype(dtype_of(x))


@rehearsed
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero, along `axis` or overall."""
    return _reduce("all", x, axis, keepdims)


@rehearsed
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero, along `axis` or overall."""
    return _reduce("any", x, axis, keepdims)


@rehearsed
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero, along `axis` or overall."""
    return sum(_widen(x, DType.BOOL), axis=axis, keepdims=keepdims)


@rehearsed
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, along `axis` or in the flattened tensor."""
    return _search("argmax", x, axis, keepdims)[0]


@rehearsed
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, along `axis` or in the flattened tensor."""
    return _search("argmin", x, axis, keepdims)[0]


def max_with_indices(
    x: Tensor, /, *, axis: int | None = None, keepdims: bool = False
) -> ValuesAndIndices:
    """`max` and `argmax`."""
    values, indices = _search("max_with_indices", x, axis, keepdims)
    return ValuesAndIndices(values.astype(dtype_of(x)), indices)


def min_with_indices(
    x: Tensor, /, *, axis: int | None = None, keepdims: bool = False
) -> ValuesAndIndices:
    """`min` and `argmin`."""
    values, indices = _search("min_with_indices", x, axis, keepdims)
    return ValuesAndIndices(values.astype(dtype_of(x)), indices)


@rehearsed
def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The sum so far, along `axis`. `include_initial` puts a 0 first."""
    x = _widen(x, dtype)
    name = "cumulative_max" if x.dtype is DType.BOOL else "cumulative_sum"
    return _scan(name, x, axis, 0 if include_initial else None)


@rehearsed
def cumulative_prod(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The product so far, along `axis`. `include_initial` puts a 1 first."""
    x = _widen(x, dtype)
    name = "cumulative_min" if x.dtype is DType.BOOL else "cumulative_prod"
    return _scan(name, x, axis, 1 if include_initial else None)


def cumulative_max(x: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The largest element so far, along `axis`."""
    return _scan("cumulative_max", x, axis)


def cumulative_min(x: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The smallest element so far, along `axis`."""
    return _scan("cumulative_min", x, axis)


@rehearsed
def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over. For booleans, whether they differ."""
    axis = resolve_axis(x, axis)
    if integer(n, "n") < 0:
        raise ArgumentError(f"There is no difference of order {n}. Make `n` 0 or more.")
    parts = [_edge(x, part, axis) for part in (prepend, x, append) if part is not None]
    result = concat(parts, axis=axis) if len(parts) > 1 else x.copy()
    for _ in range(n):
        later, earlier = along(result, axis, slice(1, None)), along(result, axis, slice(-1))
        result = later != earlier if result.dtype is DType.BOOL else later - earlier
    return result


def as_numbers(x: Tensor) -> Tensor:
    """Booleans have no order of their own in the IR, so they are compared as 0 and 1."""
    return x.astype(DType.UINT8) if dtype_of(x) is DType.BOOL else x


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return apply(name, x, axes=resolve_axes(x, axis), keepdims=bool(keepdims))


def _search(name: str, x: Tensor, axis: int | None, keepdims: bool) -> tuple[Tensor, ...]:
    if axis is not None:
        return apply_many(name, as_numbers(x), axis=resolve_axis(x, axis), keepdims=bool(keepdims))
    results = _search(name, reshape(x, -1), 0, False)
    return tuple(each.reshape((1,) * x.ndim) for each in results) if keepdims else results


def _scan(name: str, x: Tensor, axis: int | None, initial: int | None = None) -> Tensor:
    numbers = as_numbers(x) if x.ndim else as_numbers(x).reshape(1)
    axis = resolve_axis(numbers, axis)
    totals = apply(name, numbers, axis=axis).astype(dtype_of(x))
    if initial is None:
        return totals
    widths = [(int(each == axis), 0) for each in range(totals.ndim)]
    return pad(totals, widths, constant_values=initial)


def _widen(x: Tensor, dtype: DType | None) -> Tensor:
    """Integers and booleans are summed and multiplied in 64 bits, unless `dtype` says otherwise."""
    own = dtype_of(x)
    if dtype is None and not own.is_float:
        dtype = DType.UINT64 if own.is_integer and not own.is_signed else DType.INT64
    return x if dtype is None else x.astype(dtype)


def _variance(x: Tensor, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    axes = resolve_axes(x, axis)
    offsets = _from_first(x, axes)
    deviations = offsets - mean(offsets, axis=axes, keepdims=True)
    total = sum(square(deviations), axis=axes, keepdims=keepdims)
    count = element_count(x.shape[each] for each in axes)
    if isinstance(count, Expr):
        freedom = beside(x, as_operand(count), dtype_of(total)) - correction
        return where(freedom > 0, total / freedom, math.nan)
    return total / (count - correction if count > builtins.max(correction, 0) else math.nan)


def _from_first(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Each element less the first along `axes`, so that a large mean costs the spread no digits."""
    dtype = dtype_of(x)
    key = tuple(slice(1) if axis in axes else slice(None) for axis in range(x.ndim))
    if dtype.is_float or dtype.bits < 32:
        x = x.astype(result_type(x, 0.0).compute)
        return x - x[key]
    # FP32 would round the integers themselves. Their distance always fits in UINT64.
    difference = x.astype(DType.UINT64) - x[key].astype(DType.UINT64)
    is_below = x < x[key]
    distance = where(is_below, -difference, difference).astype(DType.FP32)
    return where(is_below, -distance, distance)


def _edge(x: Tensor, part: Any, axis: int) -> Tensor:
    """What `diff` joins to `x`. A single number fills one slice."""
    edge = beside(x, part, result_type(x, part) if isinstance(part, int | float) else None)
    return edge if edge.ndim else broadcast_to(edge, replace_axis(x.shape, axis, 1))
