"""Resize, which works on one axis at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilework import tensor as tw
from tilework.dtypes import Array, DType
from tilework.errors import ArgumentError
from tilework.ir import Dim, exact_div, normalize_axis
from tilework.onnx.operators.arguments import expect_supported, on_axis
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
# The roundings with which a whole scale repeats each element.
_REPEATING = {"asymmetric": ["floor"], "half_pixel": ["round_prefer_floor", "round_prefer_ceil"]}
_POLICIES = "stretch", "not_larger", "not_smaller"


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

    def shrink(self, node: Node) -> float:
        """The scale as a number, or 1 if it enlarges."""
        return min(self.scale or node.sizes.fixed(self.new) / node.sizes.fixed(self.old), 1)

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
        outer = zip(old[:-2], sizes, strict=False)
        kept = [n if node.sizes.equal(n, size) else size for n, size in outer]
        return [(size, None) for size in (*kept, *sizes[len(kept) :])]
    lengths = [node.sizes.fixed(n) for n in old]
    ratios = (node.sizes.fixed(size) / n for size, n in zip(sizes, lengths, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(n * scale + 0.5), scale) for n in lengths]


def _read(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """At whole places. Beyond the ends of the axis lie its end elements."""
    indices = tw.clip(places.astype(DType.INT64), 0, as_operand(x.shape[axis]) - 1)
    return tw.take(x, indices, axis=axis)


@dataclass(frozen=True)
class _Filter:
    """How to read between elements."""

    mode: str
    rounding: str
    slope: float
    excludes_outside: bool

    def read(self, x: Tensor, places: Tensor, axis: int, shrink: float) -> Tensor:
        """The filter is `1 / shrink` times as wide as usual."""
        if self.mode == "nearest":
            return _read(x, _ROUNDINGS[self.rounding](places), axis)
        reach = math.ceil((1 if self.mode == "linear" else 2) / shrink)
        taps = tw.floor(places) + tw.arange(1 - reach, reach + 1, dtype=DType.FP32)[:, None]
        weights = self._weights(abs(taps - places) * shrink)
        if self.excludes_outside:
            weights = tw.where((taps >= 0) & (taps < as_operand(x.shape[axis])), weights, 0.0)
        weights = weights / tw.sum(weights, axis=0)
        weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
        return tw.sum(_read(x, taps, axis) * weights, axis=axis)

    def is_plain(self, stretch: _Stretch, coordinates: str) -> bool:
        """Whether the operation `interpolate`, which has faster kernels, gives the same."""
        if stretch.axis < 2 or stretch.new == 0 or self.excludes_outside:
            return False
        if self.mode != "nearest":
            return coordinates in _PLAIN_COORDINATES
        # It multiplies by the reciprocal of the scale, which may tip a tie unless that is exact.
        is_exact = exact_div(stretch.new, stretch.old) in (2, 4) and stretch.scale in (None, 2, 4)
        return is_exact and self.rounding in _REPEATING.get(coordinates, ())

    def _weights(self, distance: Tensor) -> Tensor:
        if self.mode == "linear":
            return tw.maximum(1 - distance, 0.0)
        near = ((self.slope + 2) * distance - (self.slope + 3)) * distance**2 + 1
        far = self.slope * (distance - 1) * (distance - 2) ** 2
        return tw.where(distance <= 1, near, tw.where(distance < 2, far, 0.0))

    def interpolate(self, x: Tensor, stretches: list[_Stretch], coordinates: str) -> Tensor:
        size, scale = list(x.shape[2:]), [1.0] * (x.ndim - 2)
        for each in stretches:
            size[each.axis - 2], scale[each.axis - 2] = each.new, each.scale or 0
        return apply(
            "interpolate",
            x,
            size=tuple(size),
            scale=tuple(scale) if all(scale) else None,
            mode=self.mode,
            coordinates="asymmetric" if self.mode == "nearest" else coordinates,
            cubic_slope=self.slope,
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
    expect_supported(node, "keep_aspect_ratio_policy", policy, _POLICIES)
    axes = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    factors = [] if scales is None else list(map(float, scales))
    new = _new_sizes(node, [x.shape[axis] for axis in axes], factors, sizes or [], policy)
    is_cropped, regions = coordinates == "tf_crop_and_resize", [(0, 1)] * len(axes)
    if is_cropped and roi is not None and roi.size:
        regions = list(zip(*roi.reshape(2, -1).tolist(), strict=True))
    stretches = [
        _Stretch(axis, x.shape[axis], size, scale, (start, end))
        for axis, (size, scale), (start, end) in zip(axes, new, regions, strict=True)
    ]
    if not (stretches := [each for each in stretches if not each.is_idle]):
        return x
    if coordinates == "pytorch_half_pixel" and all(node.sizes.less(1, s.new) for s in stretches):
        coordinates = "half_pixel"
    filter, dtype = _Filter(mode, nearest_mode, cubic_coeff_a, bool(exclude_outside)), dtype_of(x)
    if dtype.is_float and not antialias and all(filter.is_plain(s, coordinates) for s in stretches):
        return filter.interpolate(x, stretches, coordinates)

    for stretch in stretches:
        places, axis = stretch.places(coordinates), stretch.axis
        x = filter.read(x, places, axis, stretch.shrink(node) if antialias else 1)
        if is_cropped:
            is_outside = (places < 0) | (places > as_operand(stretch.old) - 1)
            x = tw.where(on_axis(is_outside, axis, x.ndim), extrapolation_value, x)
    return (x if dtype.is_float else tw.round(x)).astype(dtype)


@operator("Upsample", "Resize")
def upsample(node: Node, x: Tensor, scales: Array, *, mode: str = "nearest") -> Tensor:
    """Before opset 11, places were asymmetric."""
    return resize(
        node,
        x,
        scales=scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor" if min(scales) >= 1 else "ceil",
    )
