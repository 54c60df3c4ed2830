"""Winograd's convolution by 3 x 3 windows, for channels-last images.

A square of s x s results takes (s + 2)^2 products for each pair of channels, in place of 9 s^2.
The inputs under the square and the window are both evaluated as polynomials at s + 2 points,
multiplied there, and the results are interpolated (Lavin and Gray, 2016).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, Shape, TensorType, ceil_div, element_count
from tilework.ir.image_rules import Padding
from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library.windows import surrounded
from tilework.ops.registry import Precision
from tilework.tile import Ref, Tile, TileTarget, widen

Line = Callable[[Sequence[Tile]], list[Tile]]

# In the time of one multiply-add: a weight's coming from memory, and an element's being transformed
# on its way to or from a product.
_WEIGHT_COST, _TRANSFORM_COST = 20, 24
# A weight that changes is transformed and packed in each run.
_PREPARING_COST = 150
# What the size of an image that is not yet known is taken for.
_MANY_POINTS = 4096


def _window(g: Sequence[Tile], size: int) -> list[Tile]:
    even = g[0] + g[2]
    if size == 2:
        return [g[0], (even + g[1]) * 0.5, (even - g[1]) * 0.5, g[2]]
    far, odd = g[0] / 24 + g[2] / 6, g[1] / 12
    return [g[0] * 0.25, (even + g[1]) / -6, (even - g[1]) / -6, far + odd, far - odd, g[2]]


def _inputs(d: Sequence[Tile]) -> list[Tile]:
    """At 0, 1, -1, then 2 and -2 if there are six, and infinity."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    far, step = d[4] - d[2], d[3] - d[1]
    first, last = far + 4 * (d[0] - d[2]), d[5] - d[3] - 4 * step
    return [first, even + odd, even - odd, far + 2 * step, far - 2 * step, last]


def _results(m: Sequence[Tile]) -> list[Tile]:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd - m[3]]
    far, step = m[3] + m[4], m[3] - m[4]
    return [m[0] + even + far, odd + 2 * step, even + 4 * far, odd + 8 * step + m[5]]


def _both_ways(transform: Line, square: list[list[Tile]]) -> Iterator[tuple[int, int, Tile]]:
    """Each place and value of a square, once transformed along its rows and along its columns."""
    rows = [transform([widen(x) for x in row]) for row in square]
    for j, column in enumerate(zip(*rows, strict=True)):
        yield from ((i, j, x) for i, x in enumerate(transform(column)))


@tile.kernel
def winograd_weights(out: Ref, weight: Ref, *, size: int) -> None:
    """From weight[pairs of channels, 3, 3] to out[points, points, pairs]."""
    for (pair,) in tile.grid(weight.shape[0]):
        with tile.together():
            window = [[weight[pair, i, j] for j in range(3)] for i in range(3)]
            for i, j, value in _both_ways(partial(_window, size=size), window):
                out[i, j, pair] = value


@tile.kernel
def winograd_inputs(out: Ref, x: Ref, *, size: int) -> None:
    """From a padded image to out[batch, *squares, points * points * channels]."""
    points, channels = range(size + 2), x.shape[-1]
    for n, row, column, c in tile.grid(*out.shape[:-1], channels, scalars=2):
        with tile.together():
            under = [[x[n, row * size + i, column * size + j, c] for j in points] for i in points]
            for i, j, value in _both_ways(_inputs, under):
                out[n, row, column, c + (i * len(points) + j) * channels] = value


@tile.kernel
def winograd_results(out: Ref, x: Ref, *, size: int) -> None:
    points, channels = range(size + 2), out.shape[-1]
    for n, row, column, c in tile.grid(*x.shape[:-1], channels, scalars=2):
        with tile.together():
            places = [[c + (i * len(points) + j) * channels for j in points] for i in points]
            products = [[x[n, row, column, place] for place in line] for line in places]
            for i, j, value in _both_ways(_results, products):
                out[n, row * size + i, column * size + j, c] = value


def best_size(
    result: TensorType, weight: Shape, target: TileTarget, precision: Precision, is_constant: bool
) -> int:
    """The side of the square that is expected to be fastest, or 0 for a direct convolution."""
    if weight[2:] != (3, 3) or result.dtype is not DType.FP32 or not target.dot_instructions:
        return 0
    # Larger squares, or bytes, would lose too many digits.
    sizes = {Precision.INT8: [0], Precision.BF16: [0, 2]}.get(precision, [0, 2, 4])
    if not is_constant and (precision is Precision.BF16 or weight[1] < 64):
        return 0
    rate = 2 if precision is Precision.BF16 else 1
    shape: Any = weight[:2]
    outputs, channels = shape

    def cost(size: int) -> float:
        side = max(size, 1)
        batch = result.shape[0] if isinstance(result.shape[0], int) else 1
        squares = element_count([batch, *(ceil_div(n, side) for n in result.shape[1:3])])
        count = squares if isinstance(squares, int) else _MANY_POINTS / side**2
        multiplying = outputs * channels * max(count, _WEIGHT_COST) / rate
        transforming = count * (outputs + channels) * _TRANSFORM_COST if size else 0
        preparing = 0 if is_constant else outputs * channels * _PREPARING_COST
        return float((side + 2) ** 2 * (multiplying + transforming + preparing))

    return min(sizes, key=cost)


def convolve(
    x: Node,
    weight: Node,
    padding: Padding,
    result: TensorType,
    size: int,
    multiply: Callable[..., Node],
) -> Node:
    """`multiply` is a grouped convolution, with a group for each point."""
    (batch, *space, outputs), channels = result.shape, x.shape[-1]
    squares, points = [ceil_div(n, size) for n in space], size + 2

    def step(name: str, x: Node, *shape: Any) -> Node:
        return x.builder.custom(name, [x], [TensorType(shape, x.dtype)], {"size": size})[0]

    weight = step("winograd_weights", weight.reshape(-1, 3, 3), points, points, outputs * channels)
    widths = [
        (a, b + n * size - own) for (a, b), n, own in zip(padding, squares, space, strict=True)
    ]
    x = surrounded(x, (*widths, (0, 0)), is_view=True)
    x = step("winograd_inputs", x, batch, *squares, points**2 * channels)
    products = TensorType((batch, *squares, points**2 * outputs), x.dtype)
    settings = dict.fromkeys(("window", "stride", "dilation"), (1, 1))
    y = multiply(x, weight.reshape(-1, channels), products, groups=points**2, **settings)
    y = step("winograd_results", y, batch, *(n * size for n in squares), outputs)
    if y.shape == result.shape:
        return y
    return y.apply("slice", y, starts=(0,) * 4, steps=(1,) * 4, shape=result.shape)


IMPLEMENTATIONS: dict[str, Implementation] = {
    "winograd_weights": Kernel(winograd_weights, streams=(0,), takes_epilogue=False),
    "winograd_inputs": Kernel(winograd_inputs),
    "winograd_results": Kernel(winograd_results),
}
