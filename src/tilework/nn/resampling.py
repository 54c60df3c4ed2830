"""Resizing and warping, with PyTorch's arguments. An image is [batch, channels, *space]."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, as_shape
from tilework.ir.rules import expect_choice
from tilework.nn.arguments import for_each_axis
from tilework.tensor.tensor import Tensor, apply, expect_tensor

_NEAREST = {
    "nearest": {"coordinates": "asymmetric", "rounding": "floor"},
    "nearest-exact": {"coordinates": "half_pixel", "rounding": "half_up"},
}
# The filter of each, and the number of spatial axes that it is for.
_SMOOTH = {
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}


def interpolate(
    x: Tensor,
    size: Dim | Sequence[Dim] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the spatial axes to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic".
    """
    expect_choice("mode", mode, [*_NEAREST, *_SMOOTH, "area"])
    rank = expect_tensor(x).ndim - 2
    if rank not in (1, 2, 3) or (mode in _SMOOTH and rank != _SMOOTH[mode][1]):
        raise ShapeError(
            f"The mode {mode!r} cannot resize {x.type}. Give [batch, channels, *space], with one "
            'spatial axis for "linear", two for "bilinear" or "bicubic", and at most three.'
        )
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs either `size` or `scale_factor`. Give just one.")
    if align_corners is not None and mode not in _SMOOTH:
        raise ArgumentError(f"The mode {mode!r} has no `align_corners`. Leave it out.")
    scale = None
    if size is None:
        factors = for_each_axis("scale_factor", scale_factor, rank)
        size = tuple(map(_scaled, x.shape[2:], factors))
        scale = None if recompute_scale_factor else tuple(map(float, factors))
    size = as_shape(for_each_axis("size", size, rank))
    if mode == "area":
        return apply(f"adaptive_avg_pool{rank}d", x, size=size)
    coordinates = "align_corners" if align_corners else "half_pixel"
    settings = _NEAREST.get(mode) or {"mode": _SMOOTH[mode][0], "coordinates": coordinates}
    return apply("interpolate", x, size=size, scale=scale, **settings)


def _scaled(size: Dim, factor: float) -> Dim:
    if not isinstance(factor, Real) or not 0 < factor < math.inf:
        raise ArgumentError(f"scale_factor cannot be {factor!r}. Use a positive number.")
    if isinstance(size, int):
        return math.floor(size * factor)
    ratio = Fraction(float(factor)).limit_denominator()
    return size * ratio.numerator // ratio.denominator


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read x[N, C, H, W] at the points grid[N, rows, columns, 2]: across then down, in [-1, 1].

    `mode` is "nearest", "bilinear" or "bicubic"; `padding_mode` "zeros", "border" or "reflection".
    """
    expect_choice("mode", mode, ("nearest", "bilinear", "bicubic"))
    mode, aligns = mode.removeprefix("bi"), bool(align_corners)
    return apply("grid_sample", x, grid, mode=mode, padding=padding_mode, align_corners=aligns)
