"""The gradients of reading an image between its elements.

Where places come from data, a gradient is in ordinary operations, which have gradients in turn.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tilework import tile
from tilework.ir import Dim, Node, Shape, TensorType, element_count, plain_dtype
from tilework.ir.image_rules import Padding, Steps
from tilework.ir.rules import replace_axis
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel
from tilework.ops.library import resampling
from tilework.ops.library.reductions import size_as
from tilework.ops.library.resampling import CUBIC_SLOPE, cubic_far, cubic_near, sources
from tilework.tile import Position, Ref, Tile, where, widen

# Interpolation


def _end_source(
    at: Position, result: TensorType, places: Ref, *, end: int, length: Dim, filter: Any
) -> Tile:
    """The first or the last of the elements that a result is made from."""
    return tile.clamp(sources(places[at], *filter)[end][0], length)


@tile.kernel
def resample_backward(
    out: Ref, gradient: Ref, places: Ref, starts: Ref, stops: Ref, *, axis: int, filter: Any
) -> None:
    """Each element gathers from the results between its start and its stop."""
    for at in tile.grid(*out.shape):
        own, total = at[axis], tile.var(at, tile.astype(0, plain_dtype(out.dtype)))
        for step in tile.loop(tile.max(stops[own] - starts[own], own), size=1):
            i = tile.var((own,), starts[own] + step)
            place = places[tile.clamp(i.value, places.shape[0])]
            weight = sum(
                where(tile.clamp(index, out.shape[axis]) == own, each, 0.0)
                for index, each in sources(place, *filter)
            )
            kept = tile.var((own,), tile.astype(weight, plain_dtype(out.dtype)))
            term = gradient[(*at[:axis], tile.clamp(i.value, places.shape[0]), *at[axis + 1 :])]
            total += where(i.value < stops[own], widen(term) * kept.value, 0.0)
        out[at] = total.value


def _interpolate_backward(
    gradient: Node, x: Node, *, mode: str, rounding: str, cubic_slope: float, **mapping: Any
) -> Node:
    dtype, filter = plain_dtype(x.dtype), (mode, rounding, cubic_slope)
    for axis, _, places in reversed([*resampling.resized_axes(x, mode=mode, **mapping)]):
        length, table = x.shape[axis], TensorType(places.shape, tile.INDEX)
        elements, ends = x.apply("arange", shape=(length,), dtype=tile.INDEX), []
        # Places only ever rise, so the results that an element goes into are neighbours.
        for end, side in ((-1, "left"), (0, "right")):
            settings = {"end": end, "length": length, "filter": filter}
            (ordered,) = x.builder.custom("end_source", [places], [table], settings)
            ends.append(x.apply("searchsorted", ordered, elements, side=side))
        result = TensorType(replace_axis(gradient.shape, axis, length), dtype.compute)
        (gradient,) = x.builder.custom(
            "resample_backward",
            [gradient, places, *ends],
            [result],
            {"axis": axis, "filter": filter},
        )
    return gradient.astype(dtype)


# Warping


class _Taps(NamedTuple):
    """Along one axis, the elements around each place. All are floats, with the taps last."""

    indices: Node
    weights: Node
    # How fast the weights change with the place.
    slopes: Node


def _where(condition: Node, a: Node | float, b: Node | float) -> Node:
    return condition.apply("where", condition, a, b)


def _sum(x: Node, *axes: int) -> Node:
    return x.apply("sum", x, axes=axes)


def _count(like: Node, length: Dim) -> Node:
    return like.apply("arange", shape=(length,), dtype=tile.INDEX).astype(plain_dtype(like.dtype))


def _taps(places: Node, mode: str) -> _Taps:
    places = places[..., None]
    ones, zeros = (
        places.apply(x, shape=places.shape, dtype=places.dtype) for x in ("ones", "zeros")
    )
    if mode == "nearest":
        return _Taps(places.apply("round", places), ones, zeros)
    steps = _count(places, 2) if mode == "linear" else _count(places, 4) - 1
    indices, sign = places.apply("floor", places) + steps, _where(steps > 0, -ones, ones)
    d = (places - indices) * sign
    if mode == "linear":
        return _Taps(indices, 1 - d, -sign)
    a, is_near = CUBIC_SLOPE, (steps == 0) | (steps == 1)
    slopes = _where(is_near, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * (d - 2) * (3 * d - 4))
    return _Taps(indices, _where(is_near, cubic_near(d, a), cubic_far(d, a)), slopes * sign)


def _sampling_backward(gradient: Node, x: Node, rows: _Taps, columns: _Taps) -> Sequence[Node]:
    """For samples[batch, channels, points] of x[batch, channels, height, width], amid zeros.

    Gives the samples, and then the gradients of `x`, of their rows and of their columns.
    """
    batch, channels, height, width = x.shape
    i, j = rows.indices[:, None, :, :, None], columns.indices[:, None, :, None, :]
    is_inside = (i >= 0) & (i < size_as(i, height)) & (j >= 0) & (j < size_as(j, width))
    row, column = (_where(is_inside, each, 0.0).astype(tile.INDEX) for each in (i, j))
    numbers = row * size_as(row, width) + column
    taps, count = (batch, channels, *numbers.shape[2:]), element_count(numbers.shape[2:])
    numbers, planes = numbers.reshape(batch, 1, count), x.reshape(batch, channels, height * width)

    def outer(a: Node, b: Node) -> Node:
        return a[:, None, :, :, None] * b[:, None, :, None, :]

    weights, gradient = outer(rows.weights, columns.weights), gradient[..., None, None]
    values = x.apply("take_along_axis", planes, numbers, axis=2).reshape(taps)
    values = _where(is_inside, values, 0.0)
    shares = _where(is_inside, gradient * weights, 0.0).reshape(batch, channels, count)
    zeros = x.apply("zeros", shape=planes.shape, dtype=x.dtype)
    spread = x.apply("put_along_axis", zeros, numbers, shares, axis=2, accumulate=True)
    pulls = _sum(gradient * values, 1)[:, None]
    return (
        _sum(values * weights, 3, 4),
        spread.reshape(x.shape),
        _sum(pulls * outer(rows.slopes, columns.weights), 1, 3, 4),
        _sum(pulls * outer(rows.weights, columns.slopes), 1, 3, 4),
    )


def _folded(places: Node, last: Node, padding: str, align_corners: bool) -> tuple[Node, Node]:
    """Places brought into the image, and how fast they move. As in PyTorch, not at its border."""
    rate = places.apply("ones", shape=places.shape, dtype=places.dtype)
    if padding == "zeros":
        return places, rate
    if padding == "reflection":
        mirror, width = (0.0, last) if align_corners else (-0.5, last + 1)
        period = 2 * places.apply("maximum", width, 1.0)
        distance = abs(places - mirror)
        within = distance - places.apply("floor", distance / period) * period
        rate = _where((places < mirror) != (within > width), -rate, rate)
        places = _where(within > width, period - within, within) + mirror
    rate = _where((places > 0) & (places < last), rate, 0.0)
    return _where(places > 0, _where(places < last, places, last), 0.0), rate


def _grid_taps(coordinates: Node, size: Dim, mode: str, padding: str, align_corners: bool) -> _Taps:
    last = size_as(coordinates, size - 1)
    scale = (last if align_corners else last + 1) / 2
    places = (coordinates + 1) * scale - (0.0 if align_corners else 0.5)
    fold = partial(_folded, last=last, padding=padding, align_corners=align_corners)
    if mode == "cubic":
        indices, weights, slopes = _taps(places, mode)
        return _Taps(fold(indices)[0], weights, slopes * scale)
    places, rate = fold(places)
    indices, weights, slopes = _taps(places, mode)
    return _Taps(indices, weights, slopes * (rate * scale)[..., None])


def _grid_sample_backward(gradient: Node, x: Node, grid: Node, **settings: Any) -> Sequence[Node]:
    dtype, points = plain_dtype(x.dtype), element_count(grid.shape[1:3])
    gradient, x, pairs = (each.astype(dtype.compute) for each in (gradient, x, grid))
    pairs = pairs.reshape(grid.shape[0], points, 2)
    rows, columns = (_grid_taps(pairs[..., 1 - i], x.shape[2 + i], **settings) for i in (0, 1))
    gradient = gradient.reshape(*x.shape[:2], points)
    _, image, down, across = _sampling_backward(gradient, x, rows, columns)
    moves = x.apply("concat", across[..., None], down[..., None], axis=2)
    return image.astype(dtype), moves.reshape(grid.shape).astype(dtype)


def _deform_conv_backward(
    gradient: Node,
    *operands: Node,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int,
    offset_groups: int,
) -> Sequence[Node]:
    dtype = plain_dtype(operands[0].dtype)
    gradient, x, weight, offsets, *mask = (t.astype(dtype.compute) for t in (gradient, *operands))
    sizes: Any = *x.shape[:2], *weight.shape
    batch, channels, outputs, _, *window = sizes
    space, taps = gradient.shape[2:], element_count(window)
    # Each offset group is an image of its own, which is sampled once for each tap of each result.
    images, points = batch * offset_groups, taps * element_count(space)
    moves = offsets.reshape(images, *window, 2, *space)

    def along(axis: int) -> _Taps:
        def steps(lengths: Shape, step: Steps) -> Node:
            return (_count(x, lengths[axis]) * step[axis]).reshape(lengths[axis], *[1] * (1 - axis))

        regular = steps(window, dilation)[..., None, None] + steps(space, stride) - padding[axis][0]
        return _taps((moves[:, :, :, axis] + regular).reshape(images, points), "linear")

    matrices = weight.reshape(groups, outputs // groups, channels // groups * taps)
    gradient = gradient.reshape(batch, *matrices.shape[:2], element_count(space))
    patches = matrices.mT @ gradient
    pulls = patches.reshape(images, channels // offset_groups, points)
    scale = mask[0].reshape(images, 1, points) if mask else 1.0
    planes = x.reshape(*pulls.shape[:2], *x.shape[2:])
    samples, image, *pair = _sampling_backward(pulls * scale, planes, along(0), along(1))
    results = (
        image,
        _sum(gradient @ (samples * scale).reshape(patches.shape).mT, 0),
        x.apply("concat", *(t.reshape(images, taps, element_count(space)) for t in pair), axis=2),
        _sum(pulls * samples, 1),
    )
    return [y.reshape(x.shape).astype(dtype) for x, y in zip(operands, results, strict=False)]


IMPLEMENTATIONS: dict[str, Implementation] = {
    "interpolate_backward": Decomposition(_interpolate_backward),
    "end_source": Element(_end_source),
    "resample_backward": Kernel(resample_backward),
    "grid_sample_backward": Decomposition(_grid_sample_backward),
    "deform_conv2d_backward": Decomposition(_deform_conv_backward),
}
