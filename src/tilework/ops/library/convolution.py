"""Convolutions of any rank, as matrix products whose second factor is never in memory."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tilework import tile
from tilework.ir import Dim, Node, Shape, TensorType, ceil_div, element_count, plain_dtype
from tilework.ir import image_rules as rules
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel
from tilework.ops.library.resampling import neighbours, read_or_zero
from tilework.ops.library.windows import Tap, cropped, digits, fold_window, padded, under_tap
from tilework.tile import Ref, Tile, widen
from tilework.tile.ir import INDEX


def _filter(
    out: Ref, weight: Ref, points: Dim, patch: Callable[[Tile, Tile, Tile, Tile], Tile]
) -> None:
    """out[n, group, m, point] is the sum of weight[group, m, k] * patch(n, group, k, point)."""
    for n, group, m, point in tile.grid(*out.shape[:3], points, scalars=2):
        total = tile.var((m, point), tile.astype(0, plain_dtype(weight.dtype).compute))
        for k in tile.loop(weight.shape[2]):
            total += tile.dot(weight[group, m, k], patch(n, group, k, point), k)
        out[n, group, m, point] = total.value


def _as_matrices(weight: Node, groups: int) -> Node:
    """weight[groups, outputs, channels * taps], in the type that products are summed in."""
    shape = groups, weight.shape[0] // groups, element_count(weight.shape[1:])
    return weight.astype(plain_dtype(weight.dtype).compute).reshape(shape)


@tile.kernel
def dense_conv(
    out: Ref, x: Ref, weight: Ref, *, window: Steps, stride: Steps, dilation: Steps
) -> None:
    """A convolution of x[batch, channels, *phases, *plane], as `_in_phases` lays it out.

    Results are numbered as the plane's elements are. So each tap reads one unbroken run, whatever
    the width of the image, and the windows that wrap around an edge give results to be dropped.
    """
    rank, channels = len(window), x.shape[1] // out.shape[1]
    plane = x.shape[-rank:]
    pitches = [element_count(plane[axis + 1 :]) for axis in range(rank)]
    x = x.reshape((*x.shape[:-rank], element_count(plane)))

    def patch(n: Tile, group: Tile, k: Tile, point: Tile) -> Tile:
        channel, *tap = digits(k, (channels, *window))
        phases, shift = [], tile.astype(0, INDEX)
        for t, taps, step, gap, pitch in zip(tap, window, stride, dilation, pitches, strict=True):
            phases.append(t * gap if gap * (taps - 1) < step else t * gap % step)
            shift += t * gap // step * pitch
        return x[(n, group * channels + channel, *phases, point + shift)]

    reach = _reach(window, stride, dilation)
    _filter(
        out, weight, x.shape[-1] - sum(r * p for r, p in zip(reach, pitches, strict=True)), patch
    )


def _reach(window: Steps, stride: Steps, dilation: Steps) -> list[int]:
    """How many whole strides lie between a window's first tap and its last."""
    return [d * (taps - 1) // s for taps, s, d in zip(window, stride, dilation, strict=True)]


def _in_phases(x: Node, spans: Shape, stride: Steps, padding: Padding) -> Node:
    """`x` padded, with element i of an axis at place i // stride of the phase i % stride."""
    sizes = x.shape[2:]
    plane = [ceil_div(n + sum(p), s) for n, p, s in zip(sizes, padding, stride, strict=True)]
    filled = zip(sizes, plane, stride, padding, strict=True)
    x = padded(x, [(before, count * s - n - before) for n, count, s, (before, _) in filled])
    if max(stride) == 1:
        return x.reshape(*x.shape[:2], *stride, *plane)
    x = x.reshape(*x.shape[:2], *(n for pair in zip(plane, stride, strict=True) for n in pair))
    x = x.permute_dims([0, 1, *range(3, x.ndim, 2), *range(2, x.ndim, 2)])
    x = cropped(x, (*map(min, stride, spans), *plane))
    return x.builder.custom("gather_phases", [x], [x.type])[0]


@tile.kernel
def depthwise_conv(
    out: Ref, x: Ref, weight: Ref, *, window: Steps, stride: Steps, dilation: Steps
) -> None:
    """Each output channel reads one channel of the padded `x`, which leaves a dot no work."""
    for n, m, *at in tile.grid(*out.shape):

        def term(tap: Tap, n: Tile = n, m: Tile = m, at: Sequence[Tile] = at) -> Tile:
            channel = m // (out.shape[1] // x.shape[1])
            element = x[(n, channel, *under_tap(at, tap, stride, dilation))]
            return widen(element) * widen(weight[(m, 0, *tap)])

        dtype = plain_dtype(out.dtype).compute
        out[(n, m, *at)] = fold_window("add", term, (n, m, *at), window, stride, dtype)


def _conv(
    x: Node, weight: Node, *, stride: Steps, padding: Padding, dilation: Steps, groups: int
) -> Node:
    result = rules.conv(
        x.type, weight.type, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    if 0 in (x.size, weight.size):
        return x.apply("zeros", shape=result.shape, dtype=result.dtype)
    window: Any = weight.shape[2:]
    settings = {"window": window, "stride": stride, "dilation": dilation}
    if weight.shape[1] == 1 and weight.shape[0] in (groups, 2 * groups):
        operands = [padded(x, padding), weight]
        return x.builder.custom("depthwise_conv", operands, [result], settings)[0]
    x = _in_phases(x, tuple(map(span, window, dilation)), stride, padding)
    weight = _as_matrices(weight, groups)
    first, *others = x.shape[-len(window) :]
    plane = first - _reach(window, stride, dilation)[0], *others
    flat = TensorType((x.shape[0], *weight.shape[:2], element_count(plane)), x.dtype)
    (y,) = x.builder.custom("dense_conv", [x, weight], [flat], settings)
    return cropped(y.reshape(*result.shape[:2], *plane), result.shape[2:])


class _Run(NamedTuple):
    """Neighbouring phases of a transposed convolution's result that are made in the same way."""

    phases: int
    # The first tap of the first phase. Each further phase starts one tap later.
    first: int
    # How many taps each phase has. With none, it is zero.
    taps: int
    # How many strides the first tap lies from the start of the window.
    shift: int


def _runs(taps: int, stride: int, dilation: int) -> list[_Run]:
    def describe(phase: int) -> tuple[int, int, int]:
        own = [t for t in range(taps) if t * dilation % stride == phase]
        return (own[0] - phase, len(own), own[0] * dilation // stride) if own else (0, 0, 0)

    return [
        _Run(len(phases), phases[0] + lead, count, shift)
        for (lead, count, shift), group in groupby(range(stride), describe)
        for phases in [list(group)]
    ]


def _phases_of_transpose(
    x: Node, weight: Node, runs: Sequence[_Run], sizes: Shape, stride: Steps, dilation: Steps
) -> Node:
    """[batch, groups, outputs, *phases, *sizes], from weight[groups, outputs, channels, *window]."""
    groups: Any = weight.shape[0]
    shape = x.shape[0], *weight.shape[:2], *(run.phases for run in runs), *sizes
    if not all(run.taps for run in runs):
        return x.apply("zeros", shape=shape, dtype=x.dtype)
    padding, gaps = [], []
    for axis, (run, size, step, gap) in enumerate(zip(runs, sizes, stride, dilation, strict=True)):
        apart = step // math.gcd(step, gap)
        gaps.append(gap * apart // step)
        padding.append(
            (run.shift + gaps[-1] * (run.taps - 1), size - x.shape[2 + axis] - run.shift)
        )
        # Each phase takes every `apart`th tap, last first.
        taps = slice(run.first, run.first + apart * (run.taps - 1) + run.phases)
        weight = weight[(slice(None),) * (3 + axis) + (taps,)]
        weight = weight.apply("unfold", weight, axis=3 + axis, size=run.phases, step=apart)
    window = range(3, 3 + len(runs))
    weight = weight.apply("flip", weight, axes=tuple(window))
    weight = weight.permute_dims([0, 1, *range(window.stop, weight.ndim), 2, *window])
    weight = weight.reshape(-1, *weight.shape[-1 - len(runs) :])
    (weight,) = x.builder.custom("gather_phases", [weight], [weight.type])
    y = _conv(
        padded(x, padding),
        weight,
        stride=(1,) * len(runs),
        padding=((0, 0),) * len(runs),
        dilation=tuple(gaps),
        groups=groups,
    )
    return y.reshape(shape)


def _conv_transpose(x: Node, weight: Node, **settings: Any) -> Node:
    """Results a stride apart come from the same taps, so each such phase is a plain convolution."""
    result = rules.conv_transpose(x.type, weight.type, **settings)
    if 0 in (x.size, weight.size):
        return x.apply("zeros", shape=result.shape, dtype=result.dtype)
    stride, dilation, groups = settings["stride"], settings["dilation"], settings["groups"]
    window: Any = weight.shape[2:]
    rank = len(window)
    ends = zip(
        x.shape[2:], map(span, window, dilation), stride, settings["output_padding"], strict=True
    )
    sizes = tuple(size - 1 + ceil_div(reach + extra, step) for size, reach, step, extra in ends)
    weight = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    weight = weight.apply("swap_dims", weight, axes=(1, 2))

    def phases(*chosen: _Run) -> Node:
        axis = len(chosen)
        if axis == rank:
            return _phases_of_transpose(x, weight, chosen, sizes, stride, dilation)
        parts = [phases(*chosen, run) for run in _runs(window[axis], stride[axis], dilation[axis])]
        return x.apply("concat", *parts, axis=3 + axis) if len(parts) > 1 else parts[0]

    y = phases().permute_dims([0, 1, 2, *(3 + a + side for a in range(rank) for side in (rank, 0))])
    y = y.reshape(*result.shape[:2], *(n * step for n, step in zip(sizes, stride, strict=True)))
    return cropped(y, result.shape[2:], tuple(before for before, _ in settings["padding"]))


@tile.kernel
def deformed_conv(
    out: Ref,
    x: Ref,
    weight: Ref,
    offsets: Ref,
    mask: Ref | None = None,
    *,
    window: Steps,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    offset_groups: int,
    width: Dim,
) -> None:
    channels, taps = x.shape[1] // out.shape[1], math.prod(window)

    def patch(n: Tile, group: Tile, k: Tile, point: Tile) -> Tile:
        channel, *tap = digits(k, (channels, *window))
        channel += group * channels
        moved = channel // (x.shape[1] // offset_groups) * taps + k % taps
        regular = under_tap((point // width, point % width), tap, stride, dilation)
        places = []
        for axis, (place, (before, _)) in enumerate(zip(regular, padding, strict=True)):
            offset = widen(offsets[n, 2 * moved + axis, point])
            places.append(tile.astype(place - before, offset.dtype) + offset)
        rows, columns = (neighbours(place, "linear") for place in places)
        terms = [read_or_zero(x, n, channel, i, j) * (a * b) for i, a in rows for j, b in columns]
        value = sum(terms[1:], start=terms[0])
        return value if mask is None else value * widen(mask[n, moved, point])

    _filter(out, weight, out.shape[3], patch)


def _deform_conv(x: Node, weight: Node, *fields: Node, groups: int, **settings: Any) -> Node:
    batch, _, height, width = fields[0].shape
    shape = batch, weight.shape[0], height, width
    if 0 in (x.size, weight.size):
        return x.apply("zeros", shape=shape, dtype=x.dtype)
    settings |= {"window": weight.shape[2:], "width": width}
    weight = _as_matrices(weight, groups)
    flat = TensorType((batch, *weight.shape[:2], height * width), x.dtype)
    operands = [x, weight, *(each.reshape(*each.shape[:2], height * width) for each in fields)]
    return x.builder.custom("deformed_conv", operands, [flat], settings)[0].reshape(shape)


IMPLEMENTATIONS: dict[str, Implementation] = {
    **{f"conv{rank}d": Decomposition(_conv) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": Decomposition(_conv_transpose) for rank in (1, 2, 3)},
    "deform_conv2d": Decomposition(_deform_conv),
    "dense_conv": Kernel(dense_conv),
    "depthwise_conv": Kernel(depthwise_conv),
    "deformed_conv": Kernel(deformed_conv),
    # It is not marked as free, so a kernel that reads it many times finds it in memory.
    "gather_phases": Element(lambda at, result, x: x[at]),
}
