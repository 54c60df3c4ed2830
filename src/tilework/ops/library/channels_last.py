"""Convolutions of images [batch, *space, channels] by constant weights.

A result's channels are a row of a matrix product, whose left factor is read where it lies in the
image and whose right factor is packed. So they take the types and the epilogues that `linear` does.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import product
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import (
    Node,
    OperationIr,
    TensorType,
    ceil_div,
    element_count,
    exact_div,
    plain_dtype,
)
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library import winograd
from tilework.ops.library.convolution import FEW_OUTPUTS
from tilework.ops.library.matmul import narrow_weight, product_kernel
from tilework.ops.library.windows import arranged, digits, padded, surrounded, under_tap
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, TileTarget, widen

# Every target's panels of weights divide this.
_WIDEST_PANEL = 64
_COLOURS = 4
# A dot that is shorter than this spends more on its sums than on its products.
_SHORT_RUN = 16
# What a depthwise kernel writes out: results, and products in all.
_MOST_NEIGHBOURS, _MOST_TERMS = 8, 350
_TYPES = DType.FP32, DType.FP16, DType.BF16


def is_served(op: OperationIr) -> bool:
    """Narrow groups would leave most lanes idle, and are left to the channels-first kernels."""
    (x, weight), groups = op.inputs(), op.attribute("groups")
    outputs: Any = weight.shape[0]
    window: Any = weight.shape[2:]
    is_depthwise = 1 < groups == outputs == x.shape[1] and math.prod(window) <= _MOST_TERMS
    width = outputs // groups
    is_wide = width > FEW_OUTPUTS if groups == 1 else width in (16, 32) or not width % _WIDEST_PANEL
    return (is_wide or is_depthwise) and x.dtype in _TYPES and 0 not in (*x.shape, *weight.shape)


@tile.kernel
def window_linear(
    out: Ref, x: Ref, weight: Ref, *, window: Steps, stride: Steps, dilation: Steps, groups: int
) -> None:
    """`x` is padded, and the weight is [outputs, *window, run]: each tap starts a run of `x`."""
    sizes: Any = out.shape[-1], weight.shape[1], x.shape[-1]
    taps, channels = math.prod(window), sizes[2]
    outputs, run = sizes[0] // groups, sizes[1] // taps
    points, flat = element_count(x.shape[:-1]), x.reshape((element_count(x.shape),))
    last_start = tile.astype(points - ceil_div(run, channels), tile.INDEX)

    def point(place: Sequence[Tile], steps: Steps) -> Tile:
        """How many points of `x` lie that many steps along each of its last axes."""
        ends = enumerate(zip(place, steps, strict=True), start=len(x.shape) - len(place))
        terms = [i * (step * element_count(x.shape[axis:-1])) for axis, (i, step) in ends]
        return sum(terms[1:], start=terms[0])

    def term(start: Tile, tap: Tile | int, k: Tile, group: Tile, column: Tile) -> Tile:
        factor = flat[tile.clamp(start, last_start + 1) * channels + group * run + k]
        return tile.dot(factor, weight[column, tap * run + k], k)

    rows = out.rows()
    for m, group, n in tile.grid(rows.shape[0], groups, outputs, scalars=range(1, 2)):
        column = n if groups == 1 else group * outputs + n
        # This proves that no run needs a check of its own, which dot instructions cannot make.
        with tile.when(last_start >= 0) if weight.is_packed else nullcontext():
            first = tile.var((m,), point(digits(m, out.shape[:-1]), (1, *stride)))
            if taps == 1 and weight.is_packed:
                rows[m, column] = term(first.value, 0, tile.axis(run), group, column)
            else:
                total = tile.var((m, n), 0.0)
                for tap in tile.loop(taps, size=1):
                    start = first.value + point(digits(tap, window), dilation)
                    for k in tile.loop(run):
                        total += term(start, tap, k, group, column)
                rows[m, column] = total.value


@tile.kernel
def depthwise(out: Ref, x: Ref, weight: Ref, *, stride: Steps, dilation: Steps) -> None:
    """`x` is padded, and the weight is [*window, channels].

    Neighbours along a line are computed together, so that they share what they load.
    """
    window: Any = weight.shape[:-1]
    *others, width, channels = out.shape
    most = min(_MOST_NEIGHBOURS, _MOST_TERMS // math.prod(window))
    count = next((n for n in range(most, 1, -1) if exact_div(width, n) is not None), 1)

    def sums(image: Tile, place: Position, c: Tile) -> Iterator[Tile]:
        first = under_tap(place, [0] * len(place), (*stride[:-1], stride[-1] * count), dilation)
        element = cache(lambda *steps: widen(x[(image, *map(operator.add, first, steps), c)]))
        factor = cache(lambda tap: widen(weight[(*tap, c)]))
        totals = [tile.astype(0, DType.FP32)] * count
        for tap, i in product(product(*map(range, window)), range(count)):
            *steps, last = map(operator.mul, tap, dilation)
            totals[i] += element(*steps, last + i * stride[-1]) * factor(tap)
        return iter(totals)

    for image, *place, c in tile.grid(*others, width // count, channels):
        with tile.together():
            for i, total in enumerate(sums(image, (*place,), c)):
                out[(image, *place[:-1], place[-1] * count + i, c)] = total


def _convolve(
    target: TileTarget,
    precision: Precision,
    x: Node,
    weight: Node,
    *,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int,
    is_permuted: bool,
) -> Node:
    """`x` `is_permuted` if it is only a view of an image whose channels come first."""
    sizes: Any = weight.shape
    (outputs, channels, *window), dtype = sizes, plain_dtype(x.dtype)
    ends = zip(x.shape[1:-1], map(span, window, dilation), stride, padding, strict=True)
    space = tuple((size + sum(widths) - reach) // step + 1 for size, reach, step, widths in ends)
    result = TensorType((x.shape[0], *space, outputs), dtype)
    settings: dict[str, Any] = {"stride": stride, "dilation": dilation}
    source = x
    if is_permuted:
        x = arranged(x)
    if groups > 1 and outputs == groups:
        # A large window would test each element's place many times over.
        x = surrounded(x, (*padding, (0, 0)), is_view=max(window) <= 3)
        weight = _channels_last(weight, 0).reshape(*window, outputs)
        return x.builder.custom("depthwise", [x, weight], [result], settings)[0]

    multiply = partial(_multiply, target, precision)
    is_dense = groups == 1 and {*stride, *dilation} == {1} and outputs % _WIDEST_PANEL == 0
    if is_dense and (size := winograd.best_size(result, weight.shape, target, precision)):
        return winograd.convolve(x, weight, padding, result, size, multiply)

    # Neighbouring taps are one run, which a dot takes at once.
    takes_lines = groups == 1 and window[-1] > 1 == dilation[-1]
    is_narrow = precision is not Precision.ACCURACY
    is_short = channels <= _COLOURS and (is_narrow or channels * window[-1] < _SHORT_RUN)
    stacks = takes_lines and is_permuted and is_short and dilation == (1, 1)
    if stacks:
        weight = weight.reshape(outputs, -1, 1, window[1])
    taps = (*weight.shape[2:-1], 1) if takes_lines else tuple(window)
    weight = _channels_last(weight, 1).reshape(outputs, element_count(taps), -1)
    # A dot instruction for 16-bit factors takes pairs.
    if takes_lines and is_narrow and weight.shape[-1] % 2:
        weight = surrounded(weight, [(0, 1)])
        padding = (*padding[:-1], (padding[-1][0], padding[-1][1] + 1))
    if stacks:
        x, settings["stride"] = _stack_lines(source, window[0], stride[0], padding), (1, stride[1])
    else:
        x = surrounded(x, (*padding, (0, 0)))
    return multiply(x, weight.reshape(outputs, -1), result, window=taps, groups=groups, **settings)


def _stack_lines(x: Node, count: int, step: int, padding: Padding) -> Node:
    """The lines under a window as further channels, so that a dot has enough to sum."""
    image = padded(x.permute_dims((0, 3, 1, 2)), padding)
    lines = x.apply("unfold", image, axis=2, size=count, step=step).permute_dims((0, 2, 3, 1, 4))
    return arranged(lines.reshape(*lines.shape[:3], x.shape[-1] * count))


def _channels_last(weight: Node, axis: int) -> Node:
    return weight.permute_dims([*(a for a in range(weight.ndim) if a != axis), axis])


def _multiply(
    target: TileTarget,
    precision: Precision,
    x: Node,
    weight: Node,
    result: TensorType,
    **settings: Any,
) -> Node:
    sizes: Any = weight.shape[1], x.shape[-1]
    # A run starts at some point's first channel, which must then start a block too.
    run = math.gcd(sizes[0] // math.prod(settings["window"]), sizes[1])
    weight = narrow_weight(weight, run, target, precision)
    if sizes[0] == sizes[1] and {*settings["window"], *settings["stride"]} == {1}:
        return x.apply("linear", x, weight, dtype=result.dtype)
    return x.builder.custom("window_linear", [x, weight], [result], settings)[0]


def _fixed_conv(context: ExecutionContext, precision: Precision) -> Decomposition:
    target = context.device.target

    def build(x: Node, weight: Node, **settings: Any) -> Node:
        return _convolve(target, precision, x, weight, **settings)

    return Decomposition(build)


IMPLEMENTATIONS: dict[str, Implementation] = {
    **winograd.IMPLEMENTATIONS,
    "depthwise": Kernel(depthwise, writes_rows=True),
}
FACTORIES: dict[str, Factory] = {
    "fixed_conv": _fixed_conv,
    "window_linear": partial(product_kernel, window_linear),
}
