"""Operators that give a tensor's shape, make a tensor of some shape, or change only the shape."""

import math
from typing import Any

import numpy as np

from tilework import tensor as tw
from tilework.dtypes import Array, DType, from_numpy_dtype
from tilework.errors import ArgumentError, AxisError, ShapeError
from tilework.ir import Dim, Expr, ceil_div, element_count, exact_div, normalize_axis, plain_dtype
from tilework.onnx.operators.table import Node, fold, operator
from tilework.onnx.types import element_type
from tilework.onnx.values import MOST_KNOWN, resized
from tilework.tensor import Tensor, TensorSpec
from tilework.tensor.namespace.arguments import distinct_axes
from tilework.tensor.namespace.creation import as_operand, float_for


@fold("Identity")
@operator("Identity", "OptionalGetElement")
def identity(x: Tensor) -> Tensor:
    return x


@operator("OptionalHasElement")
def has_element(x: TensorSpec | None = None) -> Array:
    return np.array(x is not None)


@operator("Shape")
def shape_of(x: TensorSpec, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], object)


@operator("Size")
def size_of(x: TensorSpec) -> Array:
    return np.array(element_count(x.shape), object)


@operator("ConstantOfShape")
def constant_of_shape(shape: list[Dim], *, value: Array | None = None) -> Tensor | Array:
    value = np.zeros((), np.float32) if value is None else value.reshape(())
    sizes: Any = shape
    # Shape arithmetic works on short vectors of integers.
    if value.dtype.kind in "ib" and len(shape) <= 1 and all(_is_small(size) for size in shape):
        return np.full(sizes, value)
    return tw.full(shape, value.item(), dtype=from_numpy_dtype(value.dtype))


@operator("EyeLike")
def eye_like(x: TensorSpec, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return tw.eye(rows, columns, k=k, dtype=element_type(dtype) if dtype else plain_dtype(x.dtype))


@operator("Range")
def range_(
    node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    dtype = plain_dtype(start.dtype)
    start, limit, delta = (x.reshape(()).astype(dtype.compute) for x in (start, limit, delta))
    if dtype.is_float:
        # As in ONNX Runtime, and as for constants: a narrower quotient may round to a whole number.
        wide = float_for(DType.INT64, start.device)
        count = tw.ceil((limit.astype(wide) - start) / delta).astype(DType.INT64)
    else:
        count = -((start.astype(DType.INT64) - limit) // delta)
    (length,) = node.read(tw.where(delta == 0, -1, tw.maximum(count, 0)))
    if node.sizes.less(length, 0):
        raise ArgumentError("its step is 0. Give another.")
    return (tw.arange(length, dtype=dtype.compute) * delta + start).astype(dtype)


@fold("Range")
def known_range(
    node: Node, start: Dim, limit: Dim, delta: float, *, stash_type: int = 1
) -> Tensor | Array:
    bounds: list[Any] = [start, limit, delta]
    dtype = node.dtype
    first, end, step = (x if isinstance(x, Expr) or x % 1 else int(x) for x in bounds)
    if any(isinstance(x, float) for x in (first, end, step)):
        length: Any = max(math.ceil((end - first) / step), 0)
        return (tw.arange(length, dtype=dtype.compute) * step + first).astype(dtype)
    length = node.sizes.at_least(ceil_div(end - first if step > 0 else first - end, abs(step)), 0)
    if dtype.is_integer and _is_small(length):
        return np.array([first + step * place for place in range(length)], object)
    counter = tw.arange(length) if step == 1 else tw.arange(length) * step
    return (counter if first == 0 else counter + as_operand(first)).astype(dtype)


@fold("Reshape")
@operator("Reshape")
def reshape(node: Node, x: Tensor, shape: list[Dim], *, allowzero: int = 0) -> Tensor:
    sizes, count, target = node.sizes, element_count(x.shape), list(shape)
    for axis, own in enumerate(() if allowzero else x.shape[: len(shape)]):
        if target[axis] != own and sizes.equal(target[axis], 0):
            target[axis] = own
    if unknown := [axis for axis, size in enumerate(target) if sizes.equal(size, -1)]:
        rest = element_count(size for axis, size in enumerate(target) if axis != unknown[0])
        inferred = exact_div(count, rest)
        target[unknown[0]] = sizes.floor_divide(count, rest) if inferred is None else inferred
    filled = element_count(target)
    if any(sizes.less(size, 0) for size in target) or not sizes.equal(filled, count):
        given, wanted = ([*map(sizes.example, each)] for each in (x.shape, shape))
        raise ShapeError(f"a tensor of shape {given} cannot become {wanted}. Check the inputs.")
    return (x if filled == count else resized(x.reshape(count), (filled,))).reshape(target)


@fold("Flatten")
@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise AxisError(f"axis {axis} does not exist. Use one in [{-x.ndim}, {x.ndim}].")
    return x.reshape(element_count(x.shape[:axis]), element_count(x.shape[axis:]))


@fold("Squeeze")
@operator("Squeeze")
def squeeze(node: Node, x: Tensor, axes: list[int] | None = None) -> Tensor:
    chosen = {normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)}
    ones = {axis for axis in chosen if node.sizes.equal(x.shape[axis], 1)}
    if axes and ones != chosen:
        raise ShapeError(f"axes {axes} of {list(x.shape)} are not all 1. Check the inputs.")
    narrowed = resized(x, tuple(1 if axis in ones else size for axis, size in enumerate(x.shape)))
    return narrowed.reshape([size for axis, size in enumerate(x.shape) if axis not in ones])


@fold("Unsqueeze")
@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.ndim + len(axes)
    new, sizes = distinct_axes(axes, rank), iter(x.shape)
    return x.reshape([1 if axis in new else next(sizes) for axis in range(rank)])


@fold("Expand")
@operator("Expand")
def expand(node: Node, x: Tensor, shape: list[Dim]) -> Tensor:
    rank, equal = max(x.ndim, len(shape)), node.sizes.equal
    padded = x.reshape((1,) * (rank - x.ndim) + x.shape)
    source, target = [], []
    for own, size in zip(padded.shape, [1] * (rank - len(shape)) + shape, strict=True):
        stays = own != 1 and (size == 1 or equal(own, size) or equal(size, 1))
        source.append(own if stays or not equal(own, 1) else 1)
        target.append(own if stays else size)
    narrowed = resized(padded, tuple(source))
    return narrowed if source == target else x.__array_namespace__().broadcast_to(narrowed, target)


def _is_small(size: Dim) -> bool:
    return isinstance(size, int) and size <= MOST_KNOWN
