"""Resizing and warping."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import tilework as tw
from tilework import nn
from tilework.dtypes import Array, DType
from tilework.errors import ArgumentError
from tilework.ir import Dim, element_count, normalize_axis
from tilework.onnx.operators.arguments import MICROSOFT, expect_supported, on_axis, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand
from tilework.tensor.tensor import apply

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": tw.floor,
    "ceil": tw.ceil,
    "round_prefer_floor": lambda place: tw.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: tw.floor(place + 0.5),
}
# Those of ONNX's coordinates that the operation `interpolate` has too.
_PLAIN_COORDINATES = "asymmetric", "half_pixel", "align_corners"
_COORDINATES = (
    *_PLAIN_COORDINATES,
    *("pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


@dataclass(frozen=True)
class _Stretch:
    """One axis of a resizing."""

    axis: int
    old: Dim
    new: Dim
    # None if it is the ratio of the sizes.
    scale: float | None
    # The part of the axis that is cropped, in fractions of its length.
    region: tuple[float, float]

    @property
    def is_idle(self) -> bool:
        return self.old == self.new and self.scale in (None, 1) and self.region == (0, 1)

    def places(self, coordinates: str) -> Tensor:
        """Where each element of the result is read."""
        i = tw.arange(self.new, dtype=DType.FP32)
        old, new = (tw.full((), as_operand(n), dtype=DType.FP32) for n in (self.old, self.new))
        scale = new / old if self.scale is None else self.scale
        match coordinates:
            case "asymmetric":
                return i / scale
            case "align_corners":
                return i * (old - 1) / tw.maximum(new - 1, 1.0)
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / scale
            case "tf_crop_and_resize":
                start, end = self.region
                along = i * (end - start) * (old - 1) / (new - 1)
                return start * (old - 1) + tw.where(new > 1, along, (end - start) * (old - 1) / 2)
            case "pytorch_half_pixel":
                return tw.where(new > 1, (i + 0.5) / scale - 0.5, 0.0)
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (old * scale)) + (i + 0.5) / scale - 0.5
        return (i + 0.5) / scale - 0.5


def _scaled(node: Node, size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise ArgumentError(f"An axis cannot be resized by {scale}. Use a positive scale.")
    return node.sizes.scale(size, scale)


def _new_sizes(
    node: Node, old: list[Dim], scales: list[float], sizes: list[Dim], policy: str
) -> list[tuple[Dim, float | None]]:
    """For each axis that is resized, its size and its scale."""
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(old):
        raise ArgumentError(f"Resize needs either scales or sizes. Give {len(old)} of just one.")
    if scales:
        return [(_scaled(node, n, scale), scale) for n, scale in zip(old, scales, strict=True)]
    if policy == "stretch":
        # The batch and the channels are all but always kept, however their sizes are written.
        kept = [
            n if node.sizes.equal(n, size) else size
            for n, size in zip(old[:-2], sizes, strict=False)
        ]
        return [(size, None) for size in (*kept, *sizes[len(kept) :])]
    lengths = [node.sizes.fixed(n) for n in old]
    ratios = (node.sizes.fixed(size) / n for size, n in zip(sizes, lengths, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(n * scale + 0.5), scale) for n in lengths]


def _filter(distance: Tensor, mode: str, slope: float) -> Tensor:
    if mode == "linear":
        return tw.maximum(1 - distance, 0.0)
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return tw.where(distance <= 1, near, tw.where(distance < 2, far, 0.0))


def _read(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """At whole places. Beyond the ends of the axis lie its end elements."""
    return tw.take(
        x, tw.clip(places.astype(DType.INT64), 0, as_operand(x.shape[axis]) - 1), axis=axis
    )


@operator("Resize", since=11)
def resize(
    node: Node,
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: list[Dim] | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    coordinates, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    expect_supported(node, "mode", mode, ("nearest", "linear", "cubic"))
    expect_supported(node, "coordinate_transformation_mode", coordinates, _COORDINATES)
    expect_supported(node, "nearest_mode", nearest_mode, _ROUNDINGS)
    expect_supported(
        node, "keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")
    )
    axes = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    old, is_cropped = [x.shape[axis] for axis in axes], coordinates == "tf_crop_and_resize"
    new = _new_sizes(
        node, old, [] if scales is None else list(map(float, scales)), sizes or [], policy
    )
    regions = (
        roi.reshape(2, -1).T.tolist()
        if is_cropped and roi is not None and roi.size
        else [(0, 1)] * len(axes)
    )
    stretches = [
        _Stretch(axis, x.shape[axis], size, scale, (start, end))
        for axis, (size, scale), (start, end) in zip(axes, new, regions, strict=True)
    ]
    stretches = [each for each in stretches if not each.is_idle]
    if coordinates == "pytorch_half_pixel" and all(node.sizes.less(1, s.new) for s in stretches):
        coordinates = "half_pixel"
    if not (antialias or exclude_outside) and _is_plain(
        x, stretches, mode, coordinates, nearest_mode
    ):
        return _interpolate(x, stretches, mode, coordinates, cubic_coeff_a)

    y = x if mode == "nearest" else x.astype(tw.result_type(widened(x), 0.0))
    for stretch in stretches:
        places, axis = stretch.places(coordinates), stretch.axis
        if mode == "nearest":
            y = _read(y, _ROUNDINGS[nearest_mode](places), axis)
        else:
            shrink = (
                min(
                    stretch.scale or node.sizes.fixed(stretch.new) / node.sizes.fixed(stretch.old),
                    1,
                )
                if antialias
                else 1
            )
            y = _blend(y, places, axis, mode, cubic_coeff_a, shrink, exclude_outside)
        if is_cropped:
            is_outside = (places < 0) | (places > as_operand(stretch.old) - 1)
            y = tw.where(on_axis(is_outside, axis, x.ndim), extrapolation_value, y)
    return (y if dtype_of(x).is_float else tw.round(y)).astype(dtype_of(x))


def _blend(
    x: Tensor,
    places: Tensor,
    axis: int,
    mode: str,
    slope: float,
    shrink: float,
    exclude_outside: int,
) -> Tensor:
    """Read between elements, through a filter that is `1 / shrink` times as wide as usual."""
    reach = math.ceil((1 if mode == "linear" else 2) / shrink)
    taps = tw.floor(places) + tw.arange(1 - reach, reach + 1, dtype=DType.FP32)[:, None]
    weights = _filter(abs(taps - places) * shrink, mode, slope)
    if exclude_outside:
        weights = tw.where((taps >= 0) & (taps < as_operand(x.shape[axis])), weights, 0.0)
    weights = weights / tw.sum(weights, axis=0)
    terms = _read(x, taps, axis) * weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return tw.sum(terms, axis=axis)


def _is_plain(
    x: Tensor, stretches: list[_Stretch], mode: str, coordinates: str, rounding: str
) -> bool:
    """Whether the operation `interpolate`, which has faster kernels, gives the same."""
    if not (dtype_of(x).is_float and x.ndim > 2 and all(each.axis > 1 for each in stretches)):
        return False
    if mode != "nearest":
        return coordinates in _PLAIN_COORDINATES and 0 not in (each.new for each in stretches)
    # It multiplies by the reciprocal of the scale, which may tip a tie unless that is exact.
    doubles = all(s.new in (2 * s.old, 4 * s.old) and s.scale in (None, 2, 4) for s in stretches)
    repeats = (
        rounding == "floor"
        if coordinates == "asymmetric"
        else coordinates == "half_pixel" and rounding.startswith("round")
    )
    return doubles and repeats


def _interpolate(
    x: Tensor, stretches: list[_Stretch], mode: str, coordinates: str, slope: float
) -> Tensor:
    size, scale = list(x.shape[2:]), [1.0] * (x.ndim - 2)
    for each in stretches:
        size[each.axis - 2], scale[each.axis - 2] = each.new, each.scale or 0
    return apply(
        "interpolate",
        x,
        size=tuple(size),
        scale=tuple(scale) if all(scale) else None,
        mode=mode,
        coordinates="asymmetric" if mode == "nearest" else coordinates,
        cubic_slope=slope,
    )


@operator("Upsample", "Resize")
def upsample(node: Node, x: Tensor, scales: Array, *, mode: str = "nearest") -> Tensor:
    """Before opset 11, places were asymmetric."""
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    rounding = "floor" if min(scales) >= 1 else "ceil"
    return resize(node, x, None, scales, nearest_mode=rounding, **options)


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
        return nn.grid_sample(floats, grid, name, padding_mode, bool(align_corners)).astype(
            dtype_of(x)
        )

    batch, channels, *space = x.shape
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
    place = (
        (coordinate + 1) / 2 * (extent - 1)
        if align_corners
        else ((coordinate + 1) * extent - 1) / 2
    )
    place = place if padding == "zeros" else tw.clip(place, 0.0, extent - 1)
    taps = [tw.round(place)] if mode == "nearest" else [tw.floor(place), tw.floor(place) + 1]
    return [
        (
            tw.clip(tap.astype(DType.INT64), 0, size - 1),
            tw.where(
                (tap >= 0) & (tap < extent), 1.0 if mode == "nearest" else 1 - abs(tap - place), 0.0
            ),
        )
        for tap in taps
    ]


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
