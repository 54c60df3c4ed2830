"""Reading an image at the points of a grid."""

import math
from itertools import product
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import Dim, element_count
from tilework.onnx.operators.arguments import (
    MICROSOFT,
    expect_at_most,
    expect_supported,
    on_axis,
    widened,
)
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand

# Each doubles the neighbours of a point.
_MOST_DIMENSIONS = 6


@operator("GridSample")
@operator("GridSample", domain=MICROSOFT)
def grid_sample(
    node: Node,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = mode.removeprefix("bi")
    expect_supported(node, "mode", mode, ("nearest", "linear", "cubic")[: 3 if x.ndim == 4 else 2])
    expect_supported(node, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    floats = x.astype(tw.result_type(x, 0.0))
    if x.ndim == 4:
        name = mode if mode == "nearest" else f"bi{mode}"
        y = nn.grid_sample(floats, grid, name, padding_mode, bool(align_corners))
        return y.astype(dtype_of(x))

    batch, channels, *space = x.shape
    expect_at_most(node, _MOST_DIMENSIONS, dimensions=len(space))
    points = widened(grid).reshape(batch, 1, element_count(grid.shape[1:-1]), len(space))
    neighbours = [
        _neighbours(points[..., -1 - axis], as_operand(size), mode, padding_mode, align_corners)
        for axis, size in enumerate(space)
    ]
    flat, total = widened(floats).reshape(batch, channels, element_count(space)), tw.zeros(())
    for corner in product(*neighbours):
        number: Any = 0
        for size, (index, _) in zip(space, corner, strict=True):
            number = number * as_operand(size) + index
        weight = math.prod(weight for _, weight in corner)
        total = total + tw.where(weight == 0, 0.0, tw.take_along_axis(flat, number) * weight)
    return total.reshape(batch, channels, *grid.shape[1:-1]).astype(dtype_of(x))


def _neighbours(
    coordinate: Tensor, size: Tensor | int, mode: str, padding: str, align_corners: int
) -> list[tuple[Tensor, Any]]:
    """Along one axis, the indices around coordinates in [-1, 1], and the weight of each."""
    extent = tw.full((), size, dtype=dtype_of(coordinate))
    if padding == "reflection":
        coordinate = 1 - abs((coordinate + 1) % 4 - 2)
    share = (coordinate + 1) / 2
    place = share * (extent - 1) if align_corners else share * extent - 0.5
    place = place if padding == "zeros" else tw.clip(place, 0.0, extent - 1)

    def tap(at: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
        index = tw.clip(at.astype(DType.INT64), 0, size - 1)
        return index, tw.where((at >= 0) & (at < extent), weight, 0.0)

    if mode == "nearest":
        return [tap(tw.round(place), 1.0)]
    below = tw.floor(place)
    return [tap(below, 1 - (place - below)), tap(below + 1, place - below)]


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: list[Dim], *, align_corners: int = 0) -> Tensor:
    rank, matrix = len(size) - 2, widened(theta)
    matrix = matrix.reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    points = matrix[..., rank]
    for axis, length in enumerate(size[2:]):
        i, count = tw.arange(length, dtype=dtype_of(matrix)), as_operand(length)
        line = 2 * i / tw.maximum(count - 1, 1) - 1 if align_corners else (2 * i + 1) / count - 1
        points = points + on_axis(line, axis, rank + 1) * matrix[..., rank - 1 - axis]
    return points.astype(dtype_of(theta))
