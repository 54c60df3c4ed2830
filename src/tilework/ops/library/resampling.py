"""Reading an image between its elements."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, TypeVar

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import (
    Dim,
    Node,
    Shape,
    TensorType,
    ceil_div,
    element_count,
    exact_div,
    is_nonnegative,
    plain_dtype,
)
from tilework.ir.rules import replace_axis
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel
from tilework.tile import Position, Ref, Tile, where, widen

T = TypeVar("T", Tile, Node)

# PyTorch's and OpenCV's: the slope of the cubic filter at a distance of 1.
CUBIC_SLOPE = -0.75
# Further out than any image reaches, and yet safe to step from in 32 bits.
_FAR = 2.0**30
# These repeat each element when they enlarge by a power of two, which FP32 divides by exactly.
_REPEATING = ("nearest", "asymmetric", "floor"), ("nearest", "half_pixel", "half_up")
# The points of a grid that one task takes through all channels.
_POINTS = 64


def _floor(x: Tile) -> Tile:
    return tile.apply("floor", x)


def _index(x: Tile) -> Tile:
    return tile.astype(tile.minimum(tile.maximum(x, -_FAR), _FAR), DType.INT32)


def cubic_near(d: T, slope: float) -> T:
    """The cubic filter at a distance of up to 1."""
    return ((slope + 2) * d - (slope + 3)) * d * d + 1


def cubic_far(d: T, slope: float) -> T:
    return slope * (d - 1) * (d - 2) * (d - 2)


def _neighbours(place: Tile, mode: str, slope: float = CUBIC_SLOPE) -> list[tuple[Tile, Tile]]:
    """The indices around a fractional place, and the weight of each."""
    if mode == "nearest":
        return [(_index(tile.round(place)), tile.astype(1, place.dtype))]
    below, t = _index(_floor(place)), place - _floor(place)
    if mode == "linear":
        return [(below, 1 - t), (below + 1, t)]
    near, far = partial(cubic_near, slope=slope), partial(cubic_far, slope=slope)
    weights = far(1 + t), near(t), near(1 - t), far(2 - t)
    return [(below + step, weight) for step, weight in enumerate(weights, start=-1)]


def _is_inside(x: Ref, i: Tile, j: Tile) -> Tile:
    return (i >= 0) & (i < x.shape[2]) & (j >= 0) & (j < x.shape[3])


def read_bilinear(x: Ref, n: Tile, channel: Tile, row: Tile, column: Tile) -> Tile:
    """x[n, channel, row, column] at a fractional place. Zeros surround the image."""
    terms = []
    for (i, a), (j, b) in product(_neighbours(row, "linear"), _neighbours(column, "linear")):
        element = x[n, channel, tile.clamp(i, x.shape[2]), tile.clamp(j, x.shape[3])]
        terms.append(where(_is_inside(x, i, j), widen(element), 0.0) * (a * b))
    return _sum(terms)


def _sum(terms: Sequence[Tile]) -> Tile:
    return sum(terms[1:], start=terms[0])


def _ratio(a: Dim, b: Dim, dtype: DType) -> Tile:
    """a / b, or 0 if b is. Constants are divided here, as some GPUs' division is not exact."""
    if isinstance(a, int) and isinstance(b, int):
        return tile.astype(a / b if b else 0.0, dtype)
    divisor = tile.astype(b, dtype)
    return where(divisor == 0, 0.0, tile.astype(a, dtype) / divisor)


def _source_places(
    at: Position, result: TensorType, *, length: Dim, coordinates: str, scale: float | None
) -> Tile:
    dtype, (size,) = plain_dtype(result.dtype), result.shape
    i = tile.astype(at[0], dtype)
    if coordinates == "align_corners":
        return i * _ratio(length - 1, size - 1, dtype)
    step = _ratio(length, size, dtype) if scale is None else 1 / scale
    return i * step if coordinates == "asymmetric" else (i + 0.5) * step - 0.5


def sources(place: Tile, mode: str, rounding: str, slope: float) -> list[tuple[Tile, Tile]]:
    """The indices that interpolation reads for a place, before clamping, and their weights."""
    if mode == "nearest":
        sign = 1 if rounding in ("floor", "half_up") else -1
        place = sign * _floor(sign * place + (0.5 if rounding.startswith("half") else 0.0))
    elif mode == "linear":
        place = tile.maximum(place, 0.0)
    return _neighbours(place, mode, slope)


@tile.kernel
def resample(
    out: Ref, x: Ref, places: Ref, *, axis: int, mode: str, rounding: str, cubic_slope: float
) -> None:
    """Read one axis at `places`. Beyond its ends lie its end elements."""
    for at in tile.grid(*out.shape):
        terms = []
        for index, weight in sources(places[at[axis]], mode, rounding, cubic_slope):
            kept = tile.var((at[axis],), index).value, tile.var((at[axis],), weight).value
            element = x[(*at[:axis], tile.clamp(kept[0], x.shape[axis]), *at[axis + 1 :])]
            terms.append(element if mode == "nearest" else widen(element) * kept[1])
        out[at] = _sum(terms)


def _repeat_each(at: Position, result: TensorType, x: Ref, *, axis: int, times: int) -> Tile:
    return x[(*at[:axis], at[axis] // times, *at[axis + 1 :])]


def resized_axes(
    x: Node, *, size: Shape, scale: tuple[float, ...] | None, coordinates: str, mode: str
) -> Iterator[tuple[int, int | None, Node]]:
    """Each axis that changes, by what whole factor if any, and where its results are read.

    The last needs gathers, so its turn is when the tensor is smallest.
    """
    axes = range(2, x.ndim)
    grows = is_nonnegative(element_count(size[:-1]) - element_count(x.shape[2:-1]))
    # PyTorch finds nearest elements in FP32, whatever the type.
    exact = DType.FP32 if mode == "nearest" else plain_dtype(x.dtype).compute
    for axis in reversed(axes) if grows else axes:
        length, count, factor = x.shape[axis], size[axis - 2], scale and scale[axis - 2]
        ratio = exact_div(count, length)
        times = ratio if isinstance(ratio, int) and factor in (None, ratio) else None
        if times != 1:
            mapping = {"length": length, "coordinates": coordinates, "scale": factor}
            table = TensorType((count,), exact)
            yield axis, times, x.builder.custom("source_places", [], [table], mapping)[0]


def _interpolate(x: Node, *, mode: str, rounding: str, cubic_slope: float, **mapping: Any) -> Node:
    y, dtype = x, plain_dtype(x.dtype)
    between = dtype if mode == "nearest" else dtype.compute
    repeats = (mode, mapping["coordinates"], rounding) in _REPEATING
    settings = {"mode": mode, "rounding": rounding, "cubic_slope": cubic_slope}
    for axis, times, places in resized_axes(x, mode=mode, **mapping):
        result = TensorType(replace_axis(y.shape, axis, places.shape[0]), between)
        if repeats and times in (2, 4):
            (y,) = x.builder.custom("repeat_each", [y], [result], {"axis": axis, "times": times})
        else:
            (y,) = x.builder.custom("resample", [y, places], [result], {**settings, "axis": axis})
    return y.astype(dtype)


def _folded(place: Tile, size: Dim, padding: str, align_corners: bool) -> Tile:
    """Bring a place into the image, unless zeros surround that."""
    if padding == "zeros":
        return place
    last = tile.astype(size - 1, place.dtype)
    if padding == "reflection":
        mirror, width = (0.0, last) if align_corners else (-0.5, last + 1)
        distance = abs(place - mirror)
        within = distance - _floor(distance / (2 * width)) * (2 * width)
        place = where(width == 0, 0.0, tile.minimum(within, 2 * width - within) + mirror)
    return where(place > 0, tile.minimum(place, last), 0.0)


def _grid_neighbours(
    coordinate: Tile, size: Dim, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tile, Tile]]:
    extent = tile.astype(size, coordinate.dtype)
    place = (coordinate + 1) * ((extent - 1 if align_corners else extent) / 2)
    place = place if align_corners else place - 0.5
    if mode != "cubic":
        return _neighbours(_folded(place, size, padding, align_corners), mode)
    return [
        (_index(_folded(tile.astype(i, place.dtype), size, padding, align_corners)), weight)
        for i, weight in _neighbours(place, mode)
    ]


@tile.kernel
def grid_sample(
    out: Ref, x: Ref, grid: Ref, *, mode: str, padding: str, align_corners: bool
) -> None:
    (batch, channels, height, width), points = x.shape, element_count(out.shape[2:])
    flat = x.reshape((batch, channels, height * width))
    out, grid = out.reshape((batch, channels, points)), grid.reshape((batch, points, 2))
    for n, part in tile.grid(batch, ceil_div(points, _POINTS), scalars=2):
        stop = tile.minimum((part + 1) * _POINTS, points)
        for point in tile.loop(stop, start=part * _POINTS, size=_POINTS):
            columns, rows = (
                _grid_neighbours(widen(grid[n, point, axis]), size, mode, padding, align_corners)
                for axis, size in enumerate((width, height))
            )
            # Variables, so that all channels share the work. The number -1 stands for a zero.
            keep = partial(tile.var, (point,))
            taps = [
                (keep(where(_is_inside(x, i, j), i * width + j, -1)), keep(a * b))
                for i, a in rows
                for j, b in columns
            ]
            for channel in tile.loop(channels, size=1):
                terms = []
                for number, weight in taps:
                    element = widen(flat[n, channel, tile.clamp(number.value, height * width)])
                    terms.append(where(number.value < 0, 0.0, element) * weight.value)
                out[n, channel, point] = _sum(terms)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "interpolate": Decomposition(_interpolate),
    "source_places": Element(_source_places),
    "repeat_each": Element(_repeat_each, is_free=True),
    "resample": Kernel(resample),
    "grid_sample": Kernel(grid_sample),
}
