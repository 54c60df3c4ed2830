"""The gradients of convolutions. An image's is another convolution, and a filter's is a product."""

import math
import operator
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import product
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import (
    Dim,
    Node,
    Shape,
    TensorType,
    element_count,
    exact_div,
    is_nonnegative,
    plain_dtype,
)
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library import winograd
from tilework.ops.library.channels_last import (
    FEW_TERMS,
    MOST_TERMS,
    distance,
    neighbour_count,
    to_last,
)
from tilework.ops.library.convolution import FEW_OUTPUTS
from tilework.ops.library.matmul import rounds_factors
from tilework.ops.library.point_sums import add_up, share, summed_in_parts
from tilework.ops.library.windows import arranged, cropped, digits, surrounded, under_tap
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, TileTarget, widen

# The channels in a vector, and the outputs that repay a copy of each patch.
_LANES, _MANY_OUTPUTS = 16, 48


def _conv_backward(gradient: Node, x: Node, weight: Node, **settings: Any) -> Sequence[Node]:
    spans = map(span, weight.shape[2:], settings["dilation"])
    extra = []
    for size, reach, step, widths in zip(
        x.shape[2:], spans, settings["stride"], settings["padding"], strict=True
    ):
        unseen = (size + sum(widths) - reach) % step
        extra.append(unseen if isinstance(unseen, int) else step - 1)
    name = f"conv_transpose{len(extra)}d"
    spread = x.apply(
        name, gradient.astype(plain_dtype(x.dtype)), weight, output_padding=(*extra,), **settings
    )
    return cropped(spread, x.shape[2:]), _filter_gradient(x, gradient, weight, settings)


def _conv_transpose_backward(
    gradient: Node, x: Node, weight: Node, *, output_padding: Steps, **settings: Any
) -> Sequence[Node]:
    gathered = x.apply(
        f"conv{x.ndim - 2}d", gradient.astype(plain_dtype(x.dtype)), weight, **settings
    )
    return cropped(gathered, x.shape[2:]), _filter_gradient(gradient, x, weight, settings)


def _filter_gradient(x: Node, gradient: Node, weight: Node, settings: dict[str, Any]) -> Node:
    if 0 in (x.size, gradient.size):
        return x.apply("zeros", shape=weight.shape, dtype=weight.dtype)
    settings = {**settings, "result": weight.shape, "dtype": weight.dtype}
    return x.builder.custom("filter_gradient", [x, gradient], [weight.type], settings)[0]


def _jumps(image: Shape, window: Steps, dilation: Steps) -> list[tuple[int, Dim]]:
    """After each so many taps, the next lies so many points further than it would otherwise."""
    covered: Dim = 0
    jumps, taps = [], 1
    for axis in reversed(range(len(window))):
        if window[axis] > 1:
            step = dilation[axis] * element_count(image[axis + 2 : -1])
            jumps.append((taps, step - covered))
            taps, covered = taps * window[axis], step * window[axis]
    return jumps


@tile.kernel
def window_products(
    out: Ref, x: Ref, gradient: Ref, *, window: Steps, stride: Steps, dilation: Steps, turned: bool
) -> None:
    """out[part, group, output, (*tap, channel)], from a padded image and its result's gradient.

    The last two axes are swapped if it is `turned`.
    """
    sizes: Any = out.shape
    outputs, patch = sizes[:1:-1] if turned else sizes[2:]
    channels = patch // math.prod(window)
    places, image, gradient = gradient.shape[:-1], x.rows(), gradient.rows()
    reach = distance(x.shape, [taps - 1 for taps in window], dilation)
    jumps = _jumps(x.shape, window, dilation)
    last_start = tile.astype(image.shape[0] - 1 - reach, tile.INDEX)
    for part, group, m, n in tile.grid(*out.shape, scalars=2):
        output, element = (n, m) if turned else (m, n)
        offset = sum(element // (channels * taps) * jump for taps, jump in jumps if jump != 0)
        channel = element if patch == channels else element % channels
        total = tile.var((m, n), tile.astype(0, plain_dtype(out.dtype)))
        # This proves that no element needs a check of its own, so that all can be read in place.
        with tile.when(last_start >= 0):
            for k in share(part, sizes[0], gradient.shape[0]):
                first = distance(x.shape, digits(k, places), (1, *stride))
                # Read in place, each point is found again for each block of results.
                first = tile.var((k,), first).value if turned else first
                point = tile.clamp(first, last_start + 1) + offset
                factor = image[point, group * channels + channel]
                total += tile.dot(gradient[k, group * outputs + output], factor, k)
        out[part, group, m, n] = total.value


@tile.kernel
def window_sums(
    out: Ref, x: Ref, gradient: Ref, *, window: Steps, stride: Steps, dilation: Steps, groups: int
) -> None:
    """out[part, (*tap, channel), output] for groups or patches too small for a dot."""
    sizes: Any = out.shape[1], x.shape[-1] // groups, out.shape[2] // groups
    patch, channels, outputs = sizes
    count = neighbour_count(gradient.shape[-2], patch)

    def terms(point: Position, n: Tile) -> list[Tile]:
        image, *corner = point[0], *under_tap(point[1:], [0] * len(window), stride, dilation)
        first = 0 if groups == 1 else n if channels == outputs == 1 else n // outputs * channels
        element = cache(
            lambda *steps: widen(x[(image, *map(operator.add, (*corner, first), steps))])
        )
        pulls = [widen(gradient[(*point[:-1], point[-1] + i, n)]) for i in range(count)]
        totals = []
        for *tap, channel in product(*map(range, window), range(channels)):
            *steps, last = map(operator.mul, tap, dilation)
            under = (element(*steps, last + i * stride[-1], channel) for i in range(count))
            totals.append(reduce(operator.add, map(operator.mul, under, pulls)))
        return totals

    add_up(out, gradient.shape[:-1], count, terms)


def _products(
    x: Node, gradient: Node, padding: Padding = (), *, is_rounded: bool = False, **settings: Any
) -> Node:
    """[groups, outputs, (*tap, channel)]"""
    sizes: Any = x.shape[-1], gradient.shape[-1]
    channels, outputs = (size // settings["groups"] for size in sizes)
    patch, dtype = math.prod(settings["window"]) * channels, plain_dtype(x.dtype)
    # Patches are copied for a dot if their channels fill vectors, and it repays the copy.
    fills = exact_div(channels, _LANES) or (patch == channels and is_nonnegative(patch - _LANES))
    is_narrow = fills and (dtype is DType.BF16 or (is_rounded and dtype.compute is DType.FP32))
    turned = not (is_narrow or (fills and is_nonnegative(outputs - _MANY_OUTPUTS)))
    x = surrounded(x, (*padding, (0, 0)), dtype=DType.BF16 if is_narrow else dtype.compute)
    shape = settings["groups"], *((patch, outputs) if turned else (outputs, patch))
    y = summed_in_parts("window_products", [x, gradient], shape, turned=turned, **settings)
    return y.mT if turned else y


def _from_channels_last(
    target: TileTarget,
    precision: Precision,
    x: Node,
    gradient: Node,
    *,
    result: Any,
    dtype: DType,
    padding: Padding,
    **settings: Any,
) -> Node:
    (outputs, channels, *window), groups = result, settings["groups"]
    patch, is_rounded = math.prod(window) * channels, rounds_factors(target, precision)
    if {groups, *settings["stride"], *settings["dilation"]} == {1} and not is_rounded:
        size = winograd.best_size(gradient.type, result, target, Precision.ACCURACY, False)
        if size and x.dtype is DType.FP32:
            return winograd.filter_gradient(x, gradient, padding, size, _products).astype(dtype)
    settings["window"] = (*window,)
    is_thin = groups > 1 and is_nonnegative(FEW_OUTPUTS - outputs // groups)
    if is_nonnegative((MOST_TERMS if is_thin else FEW_TERMS) - patch):
        x = surrounded(x, (*padding, (0, 0)), is_view=is_thin and max(window) <= 3)
        y = summed_in_parts("window_sums", [x, gradient], (patch, outputs), **settings).mT
    else:
        y = _products(x, gradient, padding, is_rounded=is_rounded, **settings)
    y = y.reshape(outputs, *window, channels)
    return y.permute_dims((0, y.ndim - 1, *range(1, y.ndim - 1))).astype(dtype)


def _from_channels_first(x: Node, gradient: Node, **settings: Any) -> Node:
    images = [arranged(each.permute_dims(to_last(x.ndim))) for each in (x, gradient)]
    result = TensorType(settings["result"], settings["dtype"])
    return x.builder.custom("filter_gradient_last", images, [result], settings)[0]


def _filter_gradient_last(context: ExecutionContext, precision: Precision) -> Decomposition:
    return Decomposition(partial(_from_channels_last, context.device.target, precision))


def _alike(x: Node, gradient: Node) -> Sequence[Node]:
    return x, gradient.astype(plain_dtype(x.dtype))


IMPLEMENTATIONS: dict[str, Implementation] = {
    **{f"conv{n}d_backward": Decomposition(_conv_backward) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d_backward": Decomposition(_conv_transpose_backward) for n in (1, 2, 3)},
    "filter_gradient": Decomposition(_from_channels_first),
    "window_products": Kernel(window_products, prepare=_alike),
    "window_sums": Kernel(window_sums, streams=(1,), takes_epilogue=False),
}
FACTORIES: dict[str, Factory] = {"filter_gradient_last": _filter_gradient_last}
