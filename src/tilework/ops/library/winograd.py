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
from tilework.ir import Dim, Node, Shape, TensorType, ceil_div, element_count, symbols
from tilework.ir.image_rules import Padding
from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library.windows import cropped, surrounded
from tilework.ops.registry import Precision
from tilework.tile import Ref, Tile, TileTarget, widen

Line = Callable[[Sequence[Tile]], list[Tile]]

# In the time of one multiply-add: a weight's coming from memory, and an element's being transformed
# on its way to or from a product.
_WEIGHT_COST, _TRANSFORM_COST = 20, 24
# A weight that changes is transformed and packed in each run.
_PREPARING_COST = 150
# With fewer channels, the transforms of a whole batch cost more in memory than they save.
_FEWEST_TRAINED = 64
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


def _results_backward(y: Sequence[Tile]) -> list[Tile]:
    """The transpose of `_results`."""
    if len(y) == 2:
        return [y[0], y[0] + y[1], y[0] - y[1], -y[1]]
    even, odd, far, step = y[0] + y[2], y[1] + y[3], y[0] + 4 * y[2], 2 * y[1] + 8 * y[3]
    return [y[0], even + odd, even - odd, far + step, far - step, y[3]]


def _window_backward(u: Sequence[Tile]) -> list[Tile]:
    """The transpose of `_window`."""
    even, odd = u[1] + u[2], u[1] - u[2]
    if len(u) == 4:
        return [u[0] + even * 0.5, odd * 0.5, u[3] + even * 0.5]
    far, step = u[3] + u[4], u[3] - u[4]
    return [u[0] * 0.25 + (far * 0.25 - even) / 6, (step * 0.5 - odd) / 6, (far - even) / 6 + u[5]]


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
def winograd_weights_backward(out: Ref, x: Ref, *, size: int) -> None:
    """From x[points, points, pairs of channels] to out[3, 3, pairs]."""
    points = range(size + 2)
    for (pair,) in tile.grid(x.shape[2]):
        with tile.together():
            square = [[x[i, j, pair] for j in points] for i in points]
            for i, j, value in _both_ways(_window_backward, square):
                out[i, j, pair] = value


@tile.kernel
def winograd_inputs(out: Ref, x: Ref, *, size: int, is_gradient: bool = False) -> None:
    """From a padded image, or a result's gradient, to out[batch, *squares, points^2 * channels]."""
    transform, side = (
        (_results_backward, range(size)) if is_gradient else (_inputs, range(size + 2))
    )
    channels = x.shape[-1]
    for n, row, column, c in tile.grid(*out.shape[:-1], channels, scalars=2):
        with tile.together():
            under = [[x[n, row * size + i, column * size + j, c] for j in side] for i in side]
            for i, j, value in _both_ways(transform, under):
                out[n, row, column, c + (i * (size + 2) + j) * channels] = value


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
    is_known = weight[2:] == (3, 3) and not any(map(symbols, weight))
    if not is_known or result.dtype is not DType.FP32 or not target.dot_instructions:
        return 0
    # Larger squares, or bytes, would lose too many digits.
    sizes = {Precision.INT8: [0], Precision.BF16: [0, 2]}.get(precision, [0, 2, 4])
    rate = 2 if precision is Precision.BF16 else 1
    shape: Any = weight[:2]
    outputs, channels = shape
    if not is_constant and (rate > 1 or min(shape) < _FEWEST_TRAINED):
        return 0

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


def _step(name: str, x: Node, size: int, *shape: Dim) -> Node:
    return x.builder.custom(name, [x], [TensorType(shape, x.dtype)], {"size": size})[0]


def _transformed(name: str, x: Node, padding: Padding, space: Shape, size: int) -> Node:
    """`x`, padded further until whole squares cover results of this `space`."""
    squares = [ceil_div(n, size) for n in space]
    widths = [
        (a, b + n * size - own) for (a, b), n, own in zip(padding, squares, space, strict=True)
    ]
    x = surrounded(x, (*widths, (0, 0)), is_view=True)
    return _step(name, x, size, x.shape[0], *squares, (size + 2) ** 2 * x.shape[-1])


def _pointwise(size: int) -> dict[str, Any]:
    """The attributes of a convolution that has a group for each point."""
    return {**dict.fromkeys(("window", "stride", "dilation"), (1, 1)), "groups": (size + 2) ** 2}


def convolve(
    x: Node,
    weight: Node,
    padding: Padding,
    result: TensorType,
    size: int,
    multiply: Callable[..., Node],
) -> Node:
    """`multiply` is a grouped convolution."""
    (batch, *space, outputs), channels, points = result.shape, x.shape[-1], size + 2
    pairs = weight.reshape(-1, 3, 3)
    weight = _step("winograd_weights", pairs, size, points, points, pairs.shape[0])
    x = _transformed("winograd_inputs", x, padding, (*space,), size)
    products = TensorType((*x.shape[:-1], points**2 * outputs), x.dtype)
    y = multiply(x, weight.reshape(-1, channels), products, **_pointwise(size))
    y = _step("winograd_results", y, size, batch, *(n * size for n in x.shape[1:3]), outputs)
    return cropped(y, result.shape)


def filter_gradient(
    x: Node, gradient: Node, padding: Padding, size: int, multiply: Callable[..., Node]
) -> Node:
    """[outputs, channels, 3, 3]. `multiply` gives the gradient of a grouped filter."""
    space, pair = gradient.shape[1:3], (gradient.shape[-1], x.shape[-1])
    x = _transformed("winograd_inputs", x, padding, space, size)
    gradient = _transformed("winograd_gradients", gradient, ((0, 0),) * 2, space, size)
    y = multiply(x, gradient, **_pointwise(size)).reshape(size + 2, size + 2, element_count(pair))
    y = _step("winograd_weights_backward", y, size, 3, 3, y.shape[2])
    return y.reshape(3, 3, *pair).permute_dims((2, 3, 0, 1))


IMPLEMENTATIONS: dict[str, Implementation] = {
    "winograd_weights": Kernel(winograd_weights, streams=(0,), takes_epilogue=False),
    "winograd_weights_backward": Kernel(winograd_weights_backward, takes_epilogue=False),
    "winograd_gradients": Kernel(winograd_inputs, options={"is_gradient": True}),
    "winograd_inputs": Kernel(winograd_inputs),
    "winograd_results": Kernel(winograd_results),
}
