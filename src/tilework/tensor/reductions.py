"""Reductions. Without an `axis`, each reduces the whole tensor."""

from tilework.dtypes import DType
from tilework.tensor.manipulation import Axes, reshape, resolve_axes
from tilework.tensor.tensor import Tensor, apply, expect_tensor


def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    return _reduce("sum", _widen(x, dtype), axis, keepdims)


def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    return _reduce("prod", _widen(x, dtype), axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("mean", x, axis, keepdims)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", x, axis, keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("all", x, axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("any", x, axis, keepdims)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _search("argmax", x, axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _search("argmin", x, axis, keepdims)


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return apply(name, x, axes=resolve_axes(x, axis), keepdims=keepdims)


def _search(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is not None:
        return apply(name, x, axis=axis, keepdims=keepdims)
    flat = apply(name, reshape(x, -1), axis=0)
    return reshape(flat, (1,) * x.ndim) if keepdims else flat


def _widen(x: Tensor, dtype: DType | None) -> Tensor:
    """Integers and booleans are summed and multiplied in 64 bits, unless `dtype` says otherwise."""
    own = expect_tensor(x).dtype
    if dtype is None and isinstance(own, DType) and not own.is_float:
        dtype = DType.UINT64 if own.is_integer and not own.is_signed else DType.INT64
    return x if dtype is None else x.astype(dtype)
