"""Tensors that follow from their coordinates: evenly spaced numbers, grids and triangles."""

from tilework.dtypes import DType
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, as_dtype, as_shape
from tilework.tensor.namespace.arguments import integer
from tilework.tensor.namespace.creation import arange, finite_number, float_for
from tilework.tensor.namespace.elementwise import floor, where
from tilework.tensor.namespace.manipulation import broadcast_arrays
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import DeviceLike, Tensor, expect_tensor

__all__ = ["eye", "linspace", "meshgrid", "tril", "triu"]


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers. Each counts from the nearer end, so both ends are exact."""
    first, last, num = float(finite_number(start)), float(finite_number(stop)), integer(num, "num")
    if num < 0:
        raise ArgumentError(f"There cannot be {num} numbers. Make `num` 0 or more.")
    dtype = as_dtype(dtype or DType.FP32)
    steps = max(num - 1 if endpoint else num, 1)
    # Halving first keeps the span finite. A single step is never taken: both ends are given.
    step = (last / 2 - first / 2) / steps * 2 if steps > 1 else 0.0
    counter, wide = arange(num, device=device), float_for(dtype, device)
    rising = counter.astype(wide) * step + first
    falling = (counter - steps).astype(wide) * step + last
    numbers = where(counter <= steps // 2, rising, falling)
    return (floor(numbers) if dtype.is_integer else numbers).astype(dtype)


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector, repeated along the axes of the others. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"`indexing` cannot be {indexing!r}. Use 'xy' or 'ij'.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        expect_tensor(x).reshape([x.size if each == axis else 1 for each in range(len(axes))])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return broadcast_arrays(*lines)


def eye(
    n_rows: Dim,
    n_cols: Dim | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """Ones on diagonal `k`, which is above the main one if positive, and zeros elsewhere."""
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    if any(isinstance(size, int) and size < 0 for size in (rows, columns)):
        raise ShapeError(f"There is no {rows} by {columns} matrix. No size may be negative.")
    return (_diagonals(rows, columns, device) == _diagonal(k)).astype(dtype or DType.FP32)


@rehearsed
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix, with zeros above diagonal `k`."""
    return where(_diagonals_of(x) <= _diagonal(k), x, False)


@rehearsed
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix, with zeros below diagonal `k`."""
    return where(_diagonals_of(x) >= _diagonal(k), x, False)


def _diagonal(k: int) -> int:
    """No matrix reaches a diagonal beyond INT64, so those are all alike."""
    return max(-int(DType.INT64.max), min(integer(k, "k"), int(DType.INT64.max)))


def _diagonals_of(x: Tensor) -> Tensor:
    if expect_tensor(x).ndim < 2:
        raise ShapeError(f"{x.type} holds no matrix. Give it at least two dimensions.")
    return _diagonals(x.shape[-2], x.shape[-1], x.device)


def _diagonals(rows: Dim, columns: Dim, device: DeviceLike) -> Tensor:
    """The number of the diagonal that each element lies on."""
    return arange(columns, device=device) - arange(rows, device=device)[:, None]
