"""Functions that rearrange and select elements, and the matrix product."""

from collections.abc import Sequence

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, as_shape, normalize_axis
from tilework.tensor.tensor import Tensor, apply, expect_tensor

Axes = int | Sequence[int] | None


def resolve_axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    """Counted from the front. `None` means every axis."""
    rank = expect_tensor(x).ndim
    if axis is None:
        return tuple(range(rank))
    axes = axis if isinstance(axis, Sequence) else (axis,)
    return tuple(normalize_axis(each, rank) for each in axes)


def reshape(x: Tensor, /, shape: Dim | Sequence[Dim]) -> Tensor:
    return expect_tensor(x).reshape(shape)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    return expect_tensor(x).permute_dims(axes)


def matrix_transpose(x: Tensor, /) -> Tensor:
    return expect_tensor(x).mT


def broadcast_to(x: Tensor, /, shape: Sequence[Dim]) -> Tensor:
    return apply("broadcast_to", x, shape=as_shape(shape))


def expand_dims(x: Tensor, /, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    axes = resolve_axes(x, axis)
    if any(x.shape[each] != 1 for each in axes):
        raise ShapeError(f"Cannot squeeze axis {axis} of {x.type}. Name only axes of size 1.")
    return reshape(x, [size for each, size in enumerate(x.shape) if each not in axes])


def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    return apply("flip", x, axes=resolve_axes(x, axis))


def concat(tensors: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    if axis is None:
        return concat([reshape(x, -1) for x in tensors])
    return apply("concat", *tensors, axis=axis)


def stack(tensors: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    return concat([expand_dims(x, axis) for x in tensors], axis=axis)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"`take` from {x.type} is ambiguous. Give an `axis`.")
    return apply("take", x, indices, axis=axis or 0)


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    return apply("matmul", x1, x2)
