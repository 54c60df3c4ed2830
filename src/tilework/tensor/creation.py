"""Making tensors, and converting between element types."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.dtypes import (
    Array,
    DType,
    from_numpy_dtype,
    to_storage,
)
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir import Dim, Expr, Number, Scalar, as_shape, plain_dtype
from tilework.tensor import stream
from tilework.tensor.tensor import DeviceLike, Tensor, apply, expect_tensor

Sizes = Dim | Sequence[Dim]


def asarray(data: Any, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """A tensor from a tensor, an array, a number or nested lists. It never aliases an array."""
    if dtype is not None and not isinstance(dtype, DType):
        raise DTypeError(f"{dtype!r} is not a dtype. Use one such as `tw.float32`.")
    if isinstance(data, Tensor):
        moved = data if device is None else data.to_device(device)
        return moved if dtype is None else moved.astype(dtype)
    if hasattr(data, "dtype"):
        array = np.asarray(data)
        dtype = dtype or from_numpy_dtype(array.dtype)
    else:
        array, dtype = _from_python(data, dtype)
    return Tensor.from_storage(to_storage(array, dtype), array.shape, dtype, device)


def _from_python(data: Any, dtype: DType | None) -> tuple[Array, DType]:
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError("The nested lists are ragged. Give each the same length.") from error
    own = from_numpy_dtype(array.dtype)
    dtype = dtype or (DType.FP32 if own is DType.FP64 else own)
    if own.is_integer and dtype.is_integer and ((array < dtype.min) | (array > dtype.max)).any():
        raise ArgumentError(f"Not every number fits in {dtype}. Use a wider type.")
    return array, dtype


def astype(x: Tensor, dtype: DType, /) -> Tensor:
    return expect_tensor(x).astype(dtype)


def full(
    shape: Sizes, fill_value: Number, *, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    dtype = dtype or Scalar(fill_value).dtype
    if dtype is DType.BOOL:
        return (ones if fill_value else zeros)(shape, dtype=dtype, device=device)
    return apply("full", fill_value, shape=_shape(shape), dtype=dtype, device=device)


def zeros(shape: Sizes, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    return apply("zeros", shape=_shape(shape), dtype=dtype or DType.FP32, device=device)


def ones(shape: Sizes, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    return apply("ones", shape=_shape(shape), dtype=dtype or DType.FP32, device=device)


def empty(shape: Sizes, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    return apply("empty", shape=_shape(shape), dtype=dtype or DType.FP32, device=device)


def full_like(x: Tensor, /, fill_value: Number, *, dtype: DType | None = None) -> Tensor:
    own = plain_dtype(expect_tensor(x).dtype)
    return full(x.shape, fill_value, dtype=dtype or own, device=x.device)


def zeros_like(x: Tensor, /, *, dtype: DType | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Tensor, /, *, dtype: DType | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype)


def arange(
    start: float | Dim,
    /,
    stop: float | Dim | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """Numbers from `start` up to `stop`, which may be symbolic."""
    first, end = (0, start) if stop is None else (start, stop)
    if step == 0 or isinstance(first, Expr):
        raise ArgumentError("`arange` needs a constant start and a step that is not 0.")
    span: Any = end
    integral = not any(isinstance(x, float | np.floating) for x in (first, end, step))
    length = -((first - span) // step) if integral else math.ceil((span - first) / step)
    length = length if isinstance(length, Expr) else max(length, 0)

    dtype = dtype or (DType.INT64 if integral else DType.FP32)
    if (first, step) == (0, 1):
        return apply("arange", shape=_shape(length), dtype=dtype, device=device)
    wide = DType.INT64 if integral else DType.FP64 if dtype is DType.FP64 else DType.FP32
    counter = apply("arange", shape=_shape(length), dtype=wide, device=device)
    return (counter * step + first).astype(dtype)


def _shape(sizes: Sizes) -> tuple[Dim, ...]:
    shape = as_shape(sizes)
    if not stream.tracing.get() and any(isinstance(size, Expr) for size in shape):
        raise ShapeError(f"{list(shape)} is symbolic. Use symbols only in `jit` and `trace`.")
    return shape
