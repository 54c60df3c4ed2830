"""Functions that rearrange, join and repeat elements."""

from collections.abc import Iterable, Sequence

from tilework import ir
from tilework.dtypes import DType
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir import Dim, Expr, Shape, as_shape
from tilework.ir.rules import replace_axis
from tilework.tensor.namespace.arguments import (
    Axes,
    distinct_axes,
    expect_integers,
    integer,
    integers,
    resolve_axes,
    resolve_axis,
)
from tilework.tensor.namespace.creation import arange, as_operand, beside, zeros
from tilework.tensor.namespace.indexing import put, read_size, take
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip",
    "matrix_transpose", "moveaxis", "newaxis", "permute_dims", "repeat", "reshape", "roll",
    "squeeze", "stack", "swap_dims", "tile", "unfold", "unstack",
]  # fmt: skip

newaxis = None


def reshape(x: Tensor, /, shape: Dim | Sequence[Dim], *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. No write can tell a view, so `copy` changes nothing."""
    return expect_tensor(x).reshape(shape)


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in this order."""
    return expect_tensor(x).permute_dims(integers(axes, "axes"))


def swap_dims(x: Tensor, axis1: int, axis2: int, /) -> Tensor:
    """`x` with these two axes exchanged."""
    axes = resolve_axis(x, axis1), resolve_axis(x, axis2)
    return x.copy() if axes[0] == axes[1] else apply("swap_dims", x, axes=axes)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    return expect_tensor(x).mT


@rehearsed
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """`x` with the axes `source` at the places `destination`, and the others in their order."""
    sources, destinations = resolve_axes(x, source), resolve_axes(x, destination)
    if len(sources) != len(destinations):
        raise ShapeError(f"Cannot move axes {source} to {destination}. Give each one destination.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return x.permute_dims(order)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape to which all of these broadcast."""
    return ir.broadcast_shapes((), *map(as_shape, shapes))


def broadcast_to(x: Tensor, /, shape: Sequence[Dim]) -> Tensor:
    """`x`, repeated along new leading axes and those of size 1."""
    return apply("broadcast_to", x, shape=as_shape(shape))


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Each tensor, broadcast to the shape that they have together."""
    shape = broadcast_shapes(*(expect_tensor(x).shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


@rehearsed
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with new axes of one element, at these places in the result."""
    rank = expect_tensor(x).ndim + len(integers(axis, "axis"))
    new, sizes = distinct_axes(axis, rank), iter(x.shape)
    return x.reshape([1 if each in new else next(sizes) for each in range(rank)])


@rehearsed
def squeeze(x: Tensor, /, axis: Axes = None) -> Tensor:
    """`x` without these axes of one element, or without all such."""
    axes = resolve_axes(x, axis)
    if axis is not None and any(x.shape[each] != 1 for each in axes):
        raise ShapeError(f"Cannot squeeze axis {axis} of {x.type}. Name only axes of size 1.")
    return x.reshape([size for each, size in enumerate(x.shape) if each not in axes or size != 1])


@rehearsed
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """The elements in reverse order along `axis`, or along all axes."""
    return apply("flip", x, axes=resolve_axes(x, axis))


def unfold(x: Tensor, /, size: int, step: int = 1, *, axis: int = -1) -> Tensor:
    """Windows of `size` elements, every `step` along `axis`, each laid along a new last axis."""
    size, step = integer(size, "size"), integer(step, "step")
    return apply("unfold", x, axis=resolve_axis(x, axis), size=size, step=step)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Join along an axis, or flattened if that is `None`."""
    parts = _tensors(arrays)
    if axis is None:
        return concat([x.reshape(-1) for x in parts])
    return apply("concat", *parts, axis=resolve_axis(parts[0], axis))


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Join along a new axis."""
    parts = _tensors(arrays)
    if odd := [x for x in parts if x.shape != parts[0].shape]:
        raise ShapeError(f"Cannot stack {parts[0].type} and {odd[0].type}. Give them one shape.")
    return concat([expand_dims(x, integer(axis, "axis")) for x in parts], axis=axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A tensor for each index along `axis`, without that axis."""
    axis = resolve_axis(x, axis)
    return tuple(along(x, axis, index) for index in range(len(moveaxis(x, axis, 0))))


@rehearsed
def tile(x: Tensor, repetitions: Sequence[Dim], /) -> Tensor:
    """Whole copies of `x`, side by side. Either argument gains leading ones to match the other."""
    counts = as_shape(repetitions)
    rank = max(expect_tensor(x).ndim, len(counts))
    counts, sizes = ((1,) * (rank - len(each)) + each for each in (counts, x.shape))
    pairs = list(zip(counts, sizes, strict=True))
    spread = x.reshape([each for size in sizes for each in (1, size)])
    copies = broadcast_to(spread, [each for pair in pairs for each in pair])
    return copies.reshape([count * size for count, size in pairs])


def repeat(x: Tensor, repeats: Dim | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, or each element, `repeats` times: one count, or one for each."""
    if axis is None:
        return repeat(reshape(x, -1), repeats, axis=0)
    axis = resolve_axis(x, axis)
    size = x.shape[axis]
    if isinstance(repeats, Tensor | Sequence) or getattr(repeats, "ndim", 0) > 0:
        return take(x, _repeated_indices(beside(x, repeats), size), axis=axis)
    (count,) = as_shape(repeats)
    copies = broadcast_to(expand_dims(x, axis + 1), replace_axis(x.shape, axis, size, count))
    return copies.reshape(replace_axis(x.shape, axis, size * count))


@rehearsed
def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """Move elements toward the end, from where they come back in at the front."""
    shifts = integers(shift, "shift")
    if axis is None:
        return roll(reshape(x, -1), sum(shifts), axis=0).reshape(x.shape)
    axes = [resolve_axis(x, each) for each in integers(axis, "axis")]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"Cannot roll axes {axis} by {shift}. Give one shift, or one for each.")
    rolled = x.copy()
    for place in range(max(len(shifts), len(axes)) if axes and shifts else 0):
        rolled = _roll(rolled, shifts[place % len(shifts)], axes[place % len(axes)])
    return rolled


def along(x: Tensor, axis: int, index: Dim | slice) -> Tensor:
    """`x`, indexed on one axis, which is counted from the front."""
    return x[(*[slice(None)] * axis, index)]


def _roll(x: Tensor, shift: int, axis: int) -> Tensor:
    size = x.shape[axis]
    if isinstance(size, Expr):
        return take(x, (arange(size) - shift) % as_operand(size), axis=axis)
    if size == 0 or (cut := -shift % size) == 0:
        return x
    return concat([along(x, axis, slice(cut, None)), along(x, axis, slice(cut))], axis=axis)


def _repeated_indices(counts: Tensor, size: Dim) -> Tensor:
    """Each index below `size`, as many times as its count says."""
    expect_integers(counts, "`repeats`")
    if counts.shape not in ((), (1,), (size,)):
        raise ShapeError(f"{counts.type} cannot count {size} slices. Give one count, or {size}.")
    counts = broadcast_to(counts.astype(DType.INT64), (size,))
    # One read serves for the total and for the check.
    is_invalid = apply("any", counts < 0, axes=(0,))
    total = read_size(apply("where", is_invalid, -1, apply("sum", counts, axes=(0,))))
    if total < 0:
        raise ArgumentError("Nothing can be repeated a negative number of times. Clip `repeats`.")
    # An output's index is the number of runs that have ended by its position.
    ends = apply("cumulative_sum", counts, axis=0)
    marks = put(zeros(total + 1, dtype=DType.INT64, device=counts.device), ends, 1, accumulate=True)
    return apply("cumulative_sum", marks, axis=0)[:total]


def _tensors(arrays: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(arrays, Iterable):
        raise DTypeError(f"Cannot join a {type(arrays).__name__}. Give a list of tensors.")
    if not (parts := [expect_tensor(x) for x in arrays]):
        raise ArgumentError("There is nothing to join. Give at least one tensor.")
    return parts
