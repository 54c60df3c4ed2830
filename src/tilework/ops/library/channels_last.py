"""Convolutions of images [batch, *space, channels].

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
    Dim,
    Node,
    OperationIr,
    Shape,
    TensorType,
    ceil_div,
    element_count,
    exact_div,
    is_nonnegative,
    plain_dtype,
    symbols,
)
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel
from tilework.ops.library import winograd
from tilework.ops.library.convolution import FEW_OUTPUTS, Run, phase_filter, phase_runs
from tilework.ops.library.matmul import narrow_weight, product_kernel, rounds_factors
from tilework.ops.library.windows import arranged, digits, padded, row_major, surrounded, under_tap
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, TileTarget, widen

# Every target's panels of weights divide this.
_WIDEST_PANEL = 64
# A copy of a weight that changes, which the compiler lays out in panels as it does a constant.
PACK = "pack"
_COLOURS = 4
# A dot that is shorter than this spends more on its sums than on its products.
_SHORT_RUN = 16
# What a depthwise kernel writes out: results, and products in all.
_MOST_NEIGHBOURS, MOST_TERMS = 8, 350
# With up to this many terms in a result, writing them out beats a dot.
FEW_TERMS = 12
_TYPES = DType.FP32, DType.FP16, DType.BF16


def is_served(op: OperationIr) -> bool:
    """Narrow groups would leave most lanes idle, and are left to the channels-first kernels."""
    (x, weight), groups = op.inputs(), op.attribute("groups")
    if any(map(symbols, weight.shape)):
        return False
    outputs: Any = op.results[0].shape[1]
    window: Any = weight.shape[2:]
    is_depthwise = 1 < groups == outputs == x.shape[1] and math.prod(window) <= MOST_TERMS
    width = outputs // groups
    is_wide = width > FEW_OUTPUTS if groups == 1 else width in (16, 32) or not width % _WIDEST_PANEL
    return (is_wide or is_depthwise) and x.dtype in _TYPES and 0 not in (*x.shape, *weight.shape)


def to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def distance(image: Shape, place: Sequence[Any], steps: Steps) -> Any:
    """How many points of an image lie that many steps along each of its last axes."""
    ends = enumerate(zip(place, steps, strict=True), start=len(image) - len(place))
    terms = [i * (step * element_count(image[axis:-1])) for axis, (i, step) in ends]
    return sum(terms[1:], start=terms[0])


def neighbour_count(width: Dim, terms: int) -> int:
    """How many neighbours along a line a kernel writes out, if each has this many terms."""
    most = min(_MOST_NEIGHBOURS, MOST_TERMS // terms)
    return next((n for n in range(most, 1, -1) if exact_div(width, n) is not None), 1)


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
    point = partial(distance, x.shape)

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
    """`x` is padded, and the weight is [*window, channels]. One channel of `x` may serve all.

    Neighbours along a line are computed together, so that they share what they load.
    """
    window: Any = weight.shape[:-1]
    *others, width, channels = out.shape
    count = neighbour_count(width, math.prod(window))

    def sums(image: Tile, place: Position, c: Tile) -> Iterator[Tile]:
        first = under_tap(place, [0] * len(place), (*stride[:-1], stride[-1] * count), dilation)
        own = 0 if x.shape[-1] == 1 else c
        element = cache(lambda *steps: widen(x[(image, *map(operator.add, first, steps), own)]))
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
    is_constant: bool,
) -> Node:
    """`x` `is_permuted` if it is only a view of an image whose channels come first."""
    if not (is_constant or rounds_factors(target, precision)):
        precision = Precision.ACCURACY
    sizes: Any = weight.shape
    (outputs, channels, *window), dtype = sizes, plain_dtype(x.dtype)
    ends = zip(x.shape[1:-1], map(span, window, dilation), stride, padding, strict=True)
    space = tuple((size + sum(widths) - reach) // step + 1 for size, reach, step, widths in ends)
    result = TensorType((x.shape[0], *space, outputs), dtype)
    settings: dict[str, Any] = {"stride": stride, "dilation": dilation}
    source = x
    if is_permuted and x.shape[-1] != 1:
        x = arranged(x)
    is_grey = x.shape[-1] == 1 and math.prod(window) <= FEW_TERMS and not is_constant
    if is_grey or (groups > 1 and outputs == groups):
        # A large window would test each element's place many times over.
        is_small = max(window) <= 5 and math.prod(window) <= 3**3
        x = surrounded(x, (*padding, (0, 0)), is_view=is_small and not is_grey)
        weight = _channels_last(weight, 0).reshape(*window, outputs)
        weight = weight if is_constant else arranged(weight)
        return x.builder.custom("depthwise", [x, weight], [result], settings)[0]

    multiply = partial(_multiply, target, precision, is_constant)
    is_dense = groups == 1 and {*stride, *dilation} == {1} and outputs % _WIDEST_PANEL == 0
    size = winograd.best_size(result, weight.shape, target, precision, is_constant)
    if is_dense and size:
        return winograd.convolve(x, weight, padding, result, size, multiply)

    # Neighbouring taps are one run, which a dot takes at once.
    takes_lines = groups == 1 and window[-1] > 1 == dilation[-1]
    is_narrow = precision is not Precision.ACCURACY
    is_short = channels <= _COLOURS and (is_narrow or channels * window[-1] < _SHORT_RUN)
    is_uncut = all(is_nonnegative(width) for widths in padding for width in widths)
    stacks = takes_lines and is_permuted and is_short and is_uncut and dilation == (1, 1)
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
        is_rounded = precision is Precision.BF16 and dtype is DType.FP32
        x = surrounded(x, (*padding, (0, 0)), dtype=DType.BF16 if is_rounded else None)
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
    is_constant: bool,
    x: Node,
    weight: Node,
    result: TensorType,
    **settings: Any,
) -> Node:
    sizes: Any = weight.shape[1], x.shape[-1]
    # A run starts at some point's first channel, which must then start a block too.
    run = math.gcd(sizes[0] // math.prod(settings["window"]), sizes[1])
    weight = narrow_weight(weight, run, target, precision)
    if not is_constant:
        weight = surrounded(weight, [(0, -weight.shape[0] % _WIDEST_PANEL), (0, 0)])
        (weight,) = x.builder.custom(PACK, [weight], [weight.type])
    elif sizes[0] == sizes[1] and {*settings["window"], *settings["stride"]} == {1}:
        return x.apply("linear", x, weight, dtype=result.dtype)
    return x.builder.custom("window_linear", [x, weight], [result], settings)[0]


def _convolve_transposed(
    x: Node,
    weight: Node,
    *,
    result: Shape,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int,
    **settings: Any,
) -> Node:
    """Each run of phases is a plain convolution, which is laid over the others."""
    window: Any = weight.shape[2:]
    y, ones = x.apply("zeros", shape=result, dtype=x.dtype), (1,) * len(window)
    for runs in product(*map(partial(phase_runs, is_merged=groups == 1), window, stride, dilation)):
        if not all(run.taps for run in runs):
            continue
        sizes, widths = [], []
        axes = runs, x.shape[1:-1], result[1:-1], stride, padding
        for run, own, size, step, (cut, _) in zip(*axes, strict=True):
            skipped = _skipped(run, step, cut)
            sizes.append(ceil_div(size + max(cut - run.start - skipped * step, 0), step))
            before = run.behind - skipped
            widths.append((before, sizes[-1] + run.gap * (run.taps - 1) - own - before))
        filter = phase_filter(weight, runs, groups)
        gaps = tuple(run.gap for run in runs)
        settings |= {"stride": ones, "padding": (*widths,), "dilation": gaps, "groups": groups}
        made = TensorType((result[0], *sizes, filter.shape[0]), x.dtype)
        (part,) = x.builder.custom("conv_last", [x, filter], [made], settings)
        if stride == ones:
            return part
        places = {"runs": runs, "stride": stride, "padding": padding}
        (y,) = x.builder.custom("overlay", [y, part], [y.type], places)
    return arranged(y)


def _skipped(run: Run, step: int, cut: int) -> int:
    """How many results of these phases lie wholly in the padding that is cut."""
    return (cut - run.start - run.phases) // step + 1


def _overlay(
    at: Position,
    result: TensorType,
    under: Ref,
    part: Ref,
    *,
    runs: Sequence[Any],
    stride: Steps,
    padding: Padding,
) -> Tile:
    runs, place, phases, is_own = [Run(*each) for each in runs], [], [], True
    axes = at[1:-1], part.shape[1:-1], runs, stride, padding
    for i, size, run, step, (cut, _) in zip(*axes, strict=True):
        place.append(tile.clamp((i + cut) // step - _skipped(run, step, cut), size))
        phases.append(tile.clamp(phase := (i + cut) % step - run.start, run.phases))
        is_own = (phases[-1] == phase) & is_own
    first = row_major(phases, tuple(run.phases for run in runs), tile.INDEX) * result.shape[-1]
    return tile.where(is_own, part[(at[0], *place, first + at[-1])], under[at])


def _conv_last(context: ExecutionContext, precision: Precision) -> Decomposition:
    return Decomposition(partial(_convolve, context.device.target, precision))


IMPLEMENTATIONS: dict[str, Implementation] = {
    **winograd.IMPLEMENTATIONS,
    "depthwise": Kernel(depthwise, writes_rows=True),
    "conv_transpose_last": Decomposition(_convolve_transposed),
    "overlay": Element(_overlay, is_free=True),
    PACK: Element(lambda at, result, x: x[at]),
}
FACTORIES: dict[str, Factory] = {
    "conv_last": _conv_last,
    "window_linear": partial(product_kernel, window_linear),
}
