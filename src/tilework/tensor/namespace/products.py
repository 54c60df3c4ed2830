"""Products that sum over shared axes. All of them run as `matmul`, or as a fused sum."""

from collections.abc import Sequence

from tilework.dtypes import DType
from tilework.errors import ShapeError
from tilework.ir import as_dtype, element_count
from tilework.tensor.namespace.arguments import Axes, integer, integers, resolve_axes, resolve_axis
from tilework.tensor.namespace.data_types import result_type
from tilework.tensor.namespace.manipulation import expand_dims, moveaxis, roll
from tilework.tensor.namespace.reductions import sum
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = ["cross", "matmul", "tensordot", "vecdot"]


def matmul(x1: Tensor, x2: Tensor, /, *, dtype: DType | None = None) -> Tensor:
    """`x1 @ x2`. `dtype` asks for a wider result, such as INT32 from INT8 operands."""
    return apply("matmul", x1, x2, dtype=None if dtype is None else as_dtype(dtype))


@rehearsed
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    shared = max(resolve_axis(x, axis) - x.ndim for x in (x1, x2))
    a, b = (moveaxis(x, axis, shared) for x in (x1, x2))
    if a.shape[shared] != b.shape[shared]:
        raise ShapeError(f"{x1.type} and {x2.type} differ along axis {axis}. Make them equal.")
    return sum_of_products(a, b, shared)


def sum_of_products(a: Tensor, b: Tensor, axes: Axes) -> Tensor:
    """A narrow type's products are not rounded before they are summed."""
    dtype = result_type(a, b)
    wide = dtype.compute
    return sum(a.astype(wide) * b.astype(wide), axis=axes, dtype=wide).astype(dtype)


@rehearsed
def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sum over pairs of axes: two lists of them, or the last `axes` of `x1` and first of `x2`."""
    if not isinstance(axes, Sequence):
        count = integer(axes, "axes")
        if not 0 <= count <= min(expect_tensor(x1).ndim, expect_tensor(x2).ndim):
            raise ShapeError(f"{x1.type} and {x2.type} cannot share {count} axes. Lower `axes`.")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ShapeError(f"`axes` cannot be {axes}. Give one list of axes for each operand.")
    left, right = (
        resolve_axes(x, integers(each, "axes")) for x, each in zip((x1, x2), axes, strict=True)
    )
    if [x1.shape[axis] for axis in left] != [x2.shape[axis] for axis in right]:
        raise ShapeError(f"Axes {axes} of {x1.type} and {x2.type} differ. Pair equal sizes.")
    count = len(left)
    return contract(
        moveaxis(x1, left, range(-count, 0)), moveaxis(x2, right, range(count)), 0, count
    )


def contract(a: Tensor, b: Tensor, batch_rank: int, summed_rank: int) -> Tensor:
    """a[*batch, *rows, *summed] and b[*batch, *summed, *columns] give [*batch, *rows, *columns]."""
    batch, rows = a.shape[:batch_rank], a.shape[batch_rank : a.ndim - summed_rank]
    columns = b.shape[batch_rank + summed_rank :]
    if summed_rank == 0:
        spread = expand_dims(b, range(batch_rank, a.ndim))
        return a.reshape((*a.shape, *[1] * len(columns))) * spread
    inner = element_count(a.shape[a.ndim - summed_rank :])
    if not rows and not columns:
        return vecdot(a.reshape((*batch, inner)), b.reshape((*batch, inner)))
    left = a.reshape((*batch, element_count(rows), inner))
    right = b.reshape((*batch, inner, element_count(columns)))
    return matmul(left, right).reshape((*batch, *rows, *columns))


@rehearsed
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the 3-vectors along `axis`. The other axes broadcast."""
    rank = max(expect_tensor(x1).ndim, expect_tensor(x2).ndim)
    a, b = (expand_dims(x, range(rank - x.ndim)) for x in (x1, x2))
    axis = resolve_axis(a, axis)
    if result_type(a, b).is_float:
        return apply("cross", a, b, axis=axis)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ShapeError(f"Both operands must have 3 elements along axis {axis}.")
    return roll(a * roll(b, -1, axis=axis) - roll(a, -1, axis=axis) * b, -1, axis=axis)
