"""Convolutions of images [batch, *space, channels] by constant weights.

A result's channels are a row of a matrix product, whose left factor is read where it lies in the
image and whose right factor is packed. So they take the types and the epilogues that `linear` does.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Node, OperationIr, TensorType, ceil_div, element_count, plain_dtype
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library import winograd
from tilework.ops.library.matmul import narrow_weight, product_kernel
from tilework.ops.library.windows import Tap, digits, fold_window, surrounded, under_tap
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, TileTarget, widen

# Every target's panels of weights divide this.
_WIDEST_PANEL = 64
_TYPES = DType.FP32, DType.FP16, DType.BF16


def is_served(op: OperationIr) -> bool:
    """Narrow groups would leave most lanes idle, and are left to the channels-first kernels."""
    (x, weight), groups = op.inputs(), op.attribute("groups")
    outputs: Any = weight.shape[0]
    is_depthwise = groups == outputs == x.shape[1]
    is_wide = groups == 1 or is_depthwise or outputs // groups % _WIDEST_PANEL == 0
    return is_wide and x.dtype in _TYPES and 0 not in (*x.shape, *weight.shape)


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

    for group, m, n in tile.grid(groups, element_count(out.shape[:-1]), outputs, scalars=1):
        column = n if groups == 1 else group * outputs + n

        def term(
            start: Tile, tap: Tile | int, k: Tile, group: Tile = group, n: Tile = column
        ) -> Tile:
            factor = flat[tile.clamp(start, last_start + 1) * channels + group * run + k]
            return tile.dot(factor, weight[n, tap * run + k], k)

        # This proves to the compiler that no run needs a check of its own.
        with tile.when(last_start >= 0):
            first = tile.var((m,), point(digits(m, out.shape[:-1]), (1, *stride)))
            if taps == 1 and weight.is_packed:
                out.rows()[m, column] = term(first.value, 0, tile.axis(run))
                continue
            total = tile.var((m, n), 0.0)
            for tap in tile.loop(taps, size=1):
                for k in tile.loop(run):
                    total += term(first.value + point(digits(tap, window), dilation), tap, k)
            out.rows()[m, column] = total.value


@tile.kernel
def depthwise(out: Ref, x: Ref, weight: Ref, *, stride: Steps, dilation: Steps) -> None:
    """`x` is padded, and the weight is [*window, channels]."""
    window: Any = weight.shape[:-1]

    def term(at: Position, tap: Tap) -> Tile:
        element = x[(at[0], *under_tap(at[1:-1], tap, stride, dilation), at[-1])]
        return widen(element) * widen(weight[(*tap, at[-1])])

    for at in tile.grid(*out.shape):
        out[at] = fold_window("add", partial(term, at), at, window, DType.FP32)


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
) -> Node:
    sizes: Any = weight.shape
    (outputs, channels, *window), dtype = sizes, plain_dtype(x.dtype)
    ends = zip(x.shape[1:-1], map(span, window, dilation), stride, padding, strict=True)
    space = tuple((size + sum(widths) - reach) // step + 1 for size, reach, step, widths in ends)
    result = TensorType((x.shape[0], *space, outputs), dtype)
    settings: dict[str, Any] = {"stride": stride, "dilation": dilation}
    if groups > 1 and outputs == groups:
        x, weight = surrounded(x, (*padding, (0, 0)), is_view=True), _channels_last(weight, 0)
        weight = weight.reshape(*window, outputs)
        return x.builder.custom("depthwise", [x, weight], [result], settings)[0]

    multiply = partial(_multiply, target, precision)
    is_dense = groups == 1 and {*stride, *dilation} == {1} and outputs % _WIDEST_PANEL == 0
    if is_dense and (size := winograd.best_size(result, weight.shape, target, precision)):
        return winograd.convolve(x, weight, padding, result, size, multiply)

    # Neighbouring taps are one run, which a dot takes at once.
    takes_lines = groups == 1 and window[-1] > 1 == dilation[-1]
    # A dot instruction for 16-bit factors takes pairs.
    extra = channels % 2 if takes_lines and precision is not Precision.ACCURACY else 0
    weight = _channels_last(surrounded(weight, ((0, extra), *[(0, 0)] * len(window))), 1)
    x = surrounded(x, (*padding, (0, extra)))
    taps = (*window[:-1], 1) if takes_lines else tuple(window)
    return multiply(x, weight.reshape(outputs, -1), result, window=taps, groups=groups, **settings)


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
