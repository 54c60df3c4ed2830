"""Shape rules of convolution, pooling and resampling. Images are [batch, channels, *space]."""

import math
from collections.abc import Sized
from typing import TypeAlias

from tilework.errors import ArgumentError, ShapeError
from tilework.ir.conditions import falls_short
from tilework.ir.dims import Dim, Shape, exact_div
from tilework.ir.rules import expect_choice, expect_rank, expect_shape, plain_dtype, with_indices
from tilework.ir.values import TensorType

# One number for each spatial axis.
Steps: TypeAlias = tuple[int, ...]
# For each spatial axis, the widths before it and after it.
Padding: TypeAlias = tuple[tuple[int, int], ...]

_MODES = "nearest", "linear", "cubic"


def span(taps: Dim, dilation: int) -> Dim:
    """The distance that a window covers."""
    return dilation * (taps - 1) + 1


def conv(
    x: TensorType,
    weight: TensorType,
    *,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int = 1,
) -> TensorType:
    """The weight is [output channels, input channels / groups, *window]."""
    window = _filter_window(x, weight, groups)
    if weight.shape[1] * groups != x.shape[1]:
        raise ShapeError(
            f"the weight takes {weight.shape[1] * groups} channels in {groups} group(s), "
            f"but x has {x.shape[1]}. Make it [outputs, channels / groups, *window]."
        )
    _expect_windows(x, window, stride, padding, dilation)
    space = map(_window_count, x.shape[2:], map(span, window, dilation), stride, padding)
    return TensorType((x.shape[0], weight.shape[0], *space), x.dtype)


def conv_transpose(
    x: TensorType,
    weight: TensorType,
    *,
    stride: Steps,
    padding: Padding,
    output_padding: Steps,
    dilation: Steps,
    groups: int = 1,
) -> TensorType:
    """The weight is [input channels, output channels / groups, *window].

    `padding` is cut from the result, and `output_padding` is added to its end.
    """
    window = _filter_window(x, weight, groups)
    if weight.shape[0] != x.shape[1]:
        raise ShapeError(
            f"the weight takes {weight.shape[0]} channels, but x has {x.shape[1]}. "
            "Make it [channels, outputs / groups, *window]."
        )
    _expect_windows(x, window, stride, padding, dilation)
    _expect_at_least(0, x, output_padding=output_padding)
    if any(
        extra >= max(s, d) for extra, s, d in zip(output_padding, stride, dilation, strict=True)
    ):
        raise ArgumentError("output_padding must be less than the stride or the dilation.")
    space = tuple(
        (size - 1) * step + reach - sum(widths) + extra
        for size, reach, step, widths, extra in zip(
            x.shape[2:], map(span, window, dilation), stride, padding, output_padding, strict=True
        )
    )
    if any(falls_short(size, 1) for size in space):
        raise ShapeError(f"the result would be {list(space)}, which is empty. Use less padding.")
    return TensorType((x.shape[0], weight.shape[1] * groups, *space), x.dtype)


def deform_conv(
    x: TensorType,
    weight: TensorType,
    offsets: TensorType,
    mask: TensorType | None = None,
    *,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int = 1,
    offset_groups: int = 1,
) -> TensorType:
    """A convolution in which each tap is moved by `offsets`, down and right, and scaled by `mask`.

    The channels of `offsets` are [offset_groups, *window, 2], and those of `mask` lack the pair.
    """
    result = conv(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
    _expect_groups("offset_groups", offset_groups, x.shape[1])
    taps = offset_groups * weight.shape[2] * weight.shape[3]
    expect_shape("the offsets", offsets, (x.shape[0], 2 * taps, *result.shape[2:]))
    if mask is not None:
        expect_shape("the mask", mask, (x.shape[0], taps, *result.shape[2:]))
    return result


def max_pool(
    x: TensorType,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    ceil_mode: bool = False,
) -> TensorType:
    """With `ceil_mode`, a last window may overhang the padding, if it starts before that."""
    _expect_windows(x, window, stride, padding, dilation)
    spans = tuple(map(span, window, dilation))
    if any(falls_short(reach, max(p) + 1) for p, reach in zip(padding, spans, strict=True)):
        raise ArgumentError("a window would hold only padding. Pad by less than its width.")
    if ceil_mode:
        padding = tuple(
            (before, min(after + step - 1, gap * (taps - 1)))
            for (before, after), step, taps, gap in zip(
                padding, stride, window, dilation, strict=True
            )
        )
    return resize(x, size=tuple(map(_window_count, x.shape[2:], spans, stride, padding)))


def max_pool_with_indices(
    x: TensorType,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    ceil_mode: bool = False,
) -> list[TensorType]:
    """An index is a row-major number within one channel of `x`."""
    values = max_pool(
        x, window=window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )
    return with_indices(values)


def avg_pool(
    x: TensorType,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> TensorType:
    """Each window's sum over `divisor`, or else over the number of its taps that count."""
    if divisor == 0:
        raise ArgumentError("the divisor cannot be 0. Leave it out for the mean.")
    return max_pool(
        x, window=window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )


def resize(x: TensorType, *, size: Shape) -> TensorType:
    _expect_image(x)
    _expect_at_least(1, x, size=size)
    return TensorType((*x.shape[:2], *size), x.dtype)


def interpolate(
    x: TensorType,
    *,
    size: Shape,
    mode: str = "nearest",
    coordinates: str = "asymmetric",
    scale: tuple[float, ...] | None = None,
    rounding: str = "floor",
    cubic_slope: float = -0.75,
) -> TensorType:
    """Along an axis that grows by the factor s, element i of the result is read at:

    - "asymmetric": i / s
    - "half_pixel": (i + 0.5) / s - 0.5
    - "align_corners": i * (old size - 1) / (new size - 1)

    s is `scale`, or else the ratio of the sizes. `rounding` picks the nearest element.
    """
    expect_choice("mode", mode, _MODES)
    expect_choice("coordinates", coordinates, ("asymmetric", "half_pixel", "align_corners"))
    expect_choice("rounding", rounding, ("floor", "ceil", "half_down", "half_up"))
    if scale is not None:
        _expect_spatial(x, scale=scale)
        if not all(0 < factor < math.inf for factor in scale):
            raise ArgumentError(f"the scale cannot be {list(scale)}. Use positive numbers.")
    return resize(x, size=size)


def grid_sample(
    x: TensorType,
    grid: TensorType,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> TensorType:
    """Read x[N, C, H, W] at the points grid[N, rows, columns, 2]: across then down, in [-1, 1]."""
    expect_choice("mode", mode, _MODES)
    expect_choice("padding", padding, ("zeros", "border", "reflection"))
    _expect_image(x)
    expect_rank("the grid", grid, 4)
    expect_shape("the grid", grid, (x.shape[0], *grid.shape[1:3], 2))
    return TensorType((*x.shape[:2], *grid.shape[1:3]), x.dtype)


def moments(x: TensorType) -> list[TensorType]:
    """The mean of each channel, and the mean square of its distance from that."""
    expect_rank("x", x, 2, or_more=True)
    return [TensorType(x.shape[1:2], plain_dtype(x.dtype).compute)] * 2


def _window_count(size: Dim, reach: Dim, step: int, widths: tuple[int, int]) -> Dim:
    padded = size + sum(widths)
    if falls_short(padded, reach):
        raise ShapeError(
            f"a window that spans {reach} does not fit in {padded}, so the result would be empty. "
            "Use a smaller window, or more padding."
        )
    return (padded - reach) // step + 1


def _filter_window(x: TensorType, weight: TensorType, groups: int) -> Shape:
    expect_rank("the weight", weight, len(x.shape))
    _expect_groups("groups", groups, weight.shape[0])
    return weight.shape[2:]


def _expect_groups(name: str, groups: int, channels: Dim) -> None:
    if type(groups) is not int or groups < 1 or exact_div(channels, groups) is None:
        raise ShapeError(f"{name} cannot be {groups!r}. Use a divisor of the {channels} channels.")


def _expect_windows(
    x: TensorType, window: Shape, stride: Steps, padding: Padding, dilation: Steps
) -> None:
    _expect_image(x)
    if not all(isinstance(taps, int) for taps in window):
        raise ShapeError(f"the window cannot be {list(window)}. Give it constant sizes.")
    if not all(isinstance(widths, tuple) and len(widths) == 2 for widths in padding):
        raise ArgumentError(f"the padding cannot be {padding}. Give (before, after) for each axis.")
    _expect_at_least(1, x, window=window, stride=stride, dilation=dilation)
    _expect_at_least(0, x, padding=tuple(map(min, padding)))


def _expect_image(x: TensorType) -> None:
    expect_rank("x", x, 3, or_more=True)
    if any(falls_short(size, 1) for size in x.shape[2:]):
        raise ShapeError("x has an empty spatial axis. Only its batch or channels may be empty.")


def _expect_at_least(least: int, x: TensorType, **settings: Shape) -> None:
    _expect_spatial(x, **settings)
    for name, setting in settings.items():
        if any(not isinstance(n, Dim) or falls_short(n, least) for n in setting):
            raise ArgumentError(
                f"the {name} cannot be {list(setting)}. Use integers of {least} or more."
            )


def _expect_spatial(x: TensorType, **settings: Sized) -> None:
    for name, setting in settings.items():
        if len(setting) != len(x.shape) - 2:
            raise ShapeError(
                f"the {name} has {len(setting)} entries. Give one for each of the "
                f"{len(x.shape) - 2} spatial axes."
            )
