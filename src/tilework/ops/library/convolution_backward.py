"""The gradients of convolutions. An image's is another convolution, and a filter's is a product.

That product sums over every point of the batch. It is cut into parts whose number follows from the
shapes alone, which gives every thread work and an order of terms that does not depend on them.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, TensorType, ceil_div, element_count, is_nonnegative, plain_dtype
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library.channels_last import distance, neighbour_count, to_last
from tilework.ops.library.convolution import FEW_OUTPUTS
from tilework.ops.library.matmul import rounds_factors
from tilework.ops.library.windows import arranged, cropped, digits, surrounded, under_tap
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Ref, Tile, widen

# About how many elements the parts' sums have together, and the fewest points in a part.
_PARTIAL_SUMS, _FEWEST_POINTS = 1 << 19, 256
# With fewer channels, interleaving the factors of a 16-bit instruction costs more than it saves.
_FEWEST_ROUNDED = 8


def _conv_backward(gradient: Node, x: Node, weight: Node, **settings: Any) -> Sequence[Node]:
    spans = map(span, weight.shape[2:], settings["dilation"])
    extra = []
    for size, reach, step, widths in zip(
        x.shape[2:], spans, settings["stride"], settings["padding"], strict=True
    ):
        unseen = (size + sum(widths) - reach) % step
        extra.append(unseen if isinstance(unseen, int) else step - 1)
    name = f"conv_transpose{len(extra)}d"
    spread = x.apply(name, gradient.astype(x.dtype), weight, output_padding=(*extra,), **settings)
    return cropped(spread, x.shape[2:]), _filter_gradient(x, gradient, weight, settings)


def _conv_transpose_backward(
    gradient: Node, x: Node, weight: Node, *, output_padding: Steps, **settings: Any
) -> Sequence[Node]:
    gathered = x.apply(f"conv{x.ndim - 2}d", gradient.astype(x.dtype), weight, **settings)
    return cropped(gathered, x.shape[2:]), _filter_gradient(gradient, x, weight, settings)


def _filter_gradient(x: Node, gradient: Node, weight: Node, settings: dict[str, Any]) -> Node:
    if 0 in (x.size, gradient.size):
        return x.apply("zeros", shape=weight.shape, dtype=weight.dtype)
    settings = {**settings, "result": weight.type.shape, "dtype": weight.dtype}
    return x.builder.custom("filter_gradient", [x, gradient], [weight.type], settings)[0]


def _share(part: Tile, parts: Dim, length: Dim, size: int | None = None) -> Any:
    """The loop over one of equal parts of a range."""
    each = ceil_div(length, parts)
    return tile.loop(tile.minimum((part + 1) * each, length), start=part * each, size=size)


@tile.kernel
def window_products(
    out: Ref, x: Ref, gradient: Ref, *, window: Steps, stride: Steps, dilation: Steps
) -> None:
    """out[part, group, (*tap, channel), output], from a padded image and its result's gradient."""
    sizes: Any = out.shape
    parts, channels, outputs = sizes[0], sizes[2] // math.prod(window), sizes[3]
    places, image, gradient = gradient.shape[:-1], x.rows(), gradient.rows()
    reach = distance(x.shape, [taps - 1 for taps in window], dilation)
    last_start = tile.astype(image.shape[0] - 1 - reach, tile.INDEX)
    for part, group, m, n in tile.grid(*out.shape, scalars=2):
        total = tile.var((m, n), tile.astype(0, plain_dtype(out.dtype)))
        tap = distance(x.shape, digits(m // channels, window), dilation)
        # This proves that no element needs a check of its own, so that all are read in place.
        with tile.when(last_start >= 0):
            for k in _share(part, parts, gradient.shape[0]):
                first = tile.var((k,), distance(x.shape, digits(k, places), (1, *stride)))
                point = tile.clamp(first.value, last_start + 1) + tap
                factor = image[point, group * channels + m % channels]
                total += tile.dot(factor, gradient[k, group * outputs + n], k)
        out[part, group, m, n] = total.value


@tile.kernel
def window_sums(
    out: Ref, x: Ref, gradient: Ref, *, window: Steps, stride: Steps, dilation: Steps, groups: int
) -> None:
    """out[part, (*tap, channel), output] for groups that are too narrow for a dot."""
    sizes: Any = x.shape[-1], *gradient.shape
    channels, (*lines, width, outputs) = sizes[0] // groups, sizes[1:]
    count = neighbour_count(width, 1)
    steps = *lines, width // count
    for part, m, n in tile.grid(*out.shape, scalars=1):
        *tap, channel = digits(m, (*window, channels))
        source = (
            n if outputs == sizes[0] == groups else n // (outputs // groups) * channels + channel
        )
        total = tile.var((m, n), tile.astype(0, plain_dtype(out.dtype)))
        for step in _share(part, out.shape[0], element_count(steps), size=1):
            image, *line, first = digits(step, steps)
            terms = [
                widen(x[(image, *under_tap(place, tap, stride, dilation), source)])
                * widen(gradient[(image, *place, n)])
                for place in ((*line, first * count + i) for i in range(count))
            ]
            total += sum(terms[1:], start=terms[0])
        out[part, m, n] = total.value


def _part_count(points: Dim, elements: Dim) -> int:
    most = _PARTIAL_SUMS // elements if isinstance(elements, int) else 1
    if isinstance(points, int):
        most = min(most, points // _FEWEST_POINTS // 2)
    return 1 << most.bit_length()


def _from_channels_last(
    is_rounded: bool,
    x: Node,
    gradient: Node,
    *,
    result: Any,
    dtype: DType,
    padding: Padding,
    groups: int,
    **settings: Any,
) -> Node:
    outputs, channels, *window = result
    rows, wide = math.prod(window) * channels, dtype.compute
    parts = _part_count(element_count(gradient.shape[:-1]), rows * outputs)
    settings |= {"window": (*window,), "groups": groups}
    widths, order = (*padding, (0, 0)), (len(window), *range(len(window)))
    if groups > 1 and is_nonnegative(FEW_OUTPUTS - outputs // groups):
        sums = TensorType((parts, rows, outputs), wide)
        x = surrounded(x, widths, is_view=True)
        (y,) = x.builder.custom("window_sums", [x, gradient], [sums], settings)
        y = x.apply("sum", y, axes=(0,)).reshape(*window, channels, outputs)
        return y.permute_dims((y.ndim - 1, *order)).astype(dtype)
    is_narrow = dtype is DType.BF16 or (is_rounded and wide is DType.FP32)
    factor = DType.BF16 if is_narrow and is_nonnegative(channels - _FEWEST_ROUNDED) else wide
    sums = TensorType((parts, groups, rows, outputs // groups), wide)
    x = surrounded(x, widths, dtype=factor)
    (y,) = x.builder.custom("window_products", [x, gradient], [sums], settings)
    y = x.apply("sum", y, axes=(0,)).reshape(groups, *window, channels, outputs // groups)
    return y.permute_dims((0, y.ndim - 1, *(1 + a for a in order))).reshape(result).astype(dtype)


def _from_channels_first(x: Node, gradient: Node, **settings: Any) -> Node:
    images = [arranged(each.permute_dims(to_last(x.ndim))) for each in (x, gradient)]
    result = TensorType(settings["result"], settings["dtype"])
    return x.builder.custom("filter_gradient_last", images, [result], settings)[0]


def _filter_gradient_last(context: ExecutionContext, precision: Precision) -> Decomposition:
    return Decomposition(
        partial(_from_channels_last, rounds_factors(context.device.target, precision))
    )


def _alike(x: Node, gradient: Node) -> Sequence[Node]:
    return x, gradient.astype(plain_dtype(x.dtype))


IMPLEMENTATIONS: dict[str, Implementation] = {
    **{f"conv{n}d_backward": Decomposition(_conv_backward) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d_backward": Decomposition(_conv_transpose_backward) for n in (1, 2, 3)},
    "filter_gradient": Decomposition(_from_channels_first),
    "window_products": Kernel(window_products, prepare=_alike),
    "window_sums": Kernel(window_sums),
}
FACTORIES: dict[str, Factory] = {"filter_gradient_last": _filter_gradient_last}
