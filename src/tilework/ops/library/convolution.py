"""Convolutions of any rank, as matrix products whose second factor is never in memory."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from tilework import tile
from tilework.ir import (
    Dim,
    Node,
    Shape,
    TensorType,
    ceil_div,
    element_count,
    is_nonnegative,
    plain_dtype,
)
from tilework.ir import image_rules as rules
from tilework.ir.image_rules import Padding, Steps, span
from tilework.ops.implementation import Decomposition, Implementation, Kernel
from tilework.ops.library import planes
from tilework.ops.library.planes import Axis
from tilework.ops.library.resampling import read_bilinear
from tilework.ops.library.windows import Tap, arranged, cropped, digits, fold_window, under_tap
from tilework.tile import Position, Ref, Tile, widen

# With up to this many outputs in a group, as in a depthwise convolution, taps are summed directly.
FEW_OUTPUTS = 4


def _filter(
    out: Ref, weight: Ref, points: Dim, patch: Callable[[Tile, Tile, Tile, Tile], Tile]
) -> None:
    """out[n, group, m, point] is the sum of weight[group, m, k] * patch(n, group, k, point)."""
    for n, group, m, point in tile.grid(*out.shape[:3], points, scalars=2):
        total = tile.var((m, point), tile.astype(0, plain_dtype(weight.dtype).compute))
        for k in tile.loop(weight.shape[2]):
            total += tile.dot(weight[group, m, k], patch(n, group, k, point), k)
        out[n, group, m, point] = total.value


def _group_size(x: Ref, out: Ref) -> Dim:
    """The channels of `x` in each group of `out`."""
    groups: Any = out.shape[1]
    size: Dim = x.shape[1] // groups
    return size


def _as_matrices(weight: Node, groups: int) -> Node:
    """weight[groups, outputs, channels * taps], in the type that products are summed in."""
    shape = groups, weight.shape[0] // groups, element_count(weight.shape[1:])
    return weight.astype(plain_dtype(weight.dtype).compute).reshape(shape)


@tile.kernel
def dense_conv(out: Ref, weight: Ref, x: Ref, *coordinates: Ref, axes: Sequence[Any]) -> None:
    """A convolution of an image that `planes.lay_out` gave."""
    axes = [Axis(*each) for each in axes]
    channels = _group_size(x, out)

    def patch(n: Tile, group: Tile, k: Tile, point: Tile) -> Tile:
        channel, *tap = digits(k, (channels, *(a.taps for a in axes)))
        return planes.read(x, coordinates, axes, (n, group * channels + channel, point), tap)

    _filter(out, weight, planes.point_count(axes), patch)


@tile.kernel
def direct_conv(out: Ref, weight: Ref, x: Ref, *coordinates: Ref, axes: Sequence[Any]) -> None:
    """The same without a dot, which would have too few outputs to repay staging its factor."""
    axes = [Axis(*each) for each in axes]
    window, dtype = tuple(a.taps for a in axes), plain_dtype(weight.dtype)
    channels = _group_size(x, out)
    weight = weight.reshape((*weight.shape[:2], channels, *window))

    def term(at: Position, channel: Tile | int, tap: Tap) -> Tile:
        n, group, m, point = at
        element = planes.read(x, coordinates, axes, (n, group * channels + channel, point), tap)
        return widen(element) * weight[(group, m, channel, *tap)]

    for at in tile.grid(*out.shape[:3], planes.point_count(axes)):
        if channels == 1:
            out[at] = fold_window("add", partial(term, at, 0), at, window, dtype)
            continue
        total = tile.var(at, tile.astype(0, dtype))
        for channel in tile.loop(channels, size=1):
            total += fold_window("add", partial(term, at, channel), at, window, dtype)
        out[at] = total.value


def _conv(
    x: Node, weight: Node, *, stride: Steps, padding: Padding, dilation: Steps, groups: int
) -> Node:
    shape, dtype = rules.conv(
        x.type, weight.type, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    if 0 in (x.size, weight.size):
        return x.apply("zeros", shape=shape, dtype=dtype)
    sizes = x.shape[2:], shape[2:], weight.shape[2:]
    axes = tuple(map(Axis, *sizes, stride, dilation, *zip(*padding, strict=True)))
    weight = _as_matrices(weight, groups)
    plane = shape[2], *(a.places for a in axes[1:])
    flat = TensorType((shape[0], *weight.shape[:2], element_count(plane)), dtype)
    name = "direct_conv" if is_nonnegative(FEW_OUTPUTS - weight.shape[1]) else "dense_conv"
    (y,) = x.builder.custom(name, [weight, *planes.lay_out(x, axes)], [flat], {"axes": axes})
    return cropped(y.reshape(*shape[:2], *plane), shape[2:])


class Run(NamedTuple):
    """Neighbouring phases of a transposed convolution's result that are made in the same way."""

    # The first of them, and their number.
    start: int
    phases: int
    # The first tap of the first phase. Each further phase starts one tap later.
    first: int
    # How many taps each phase has. With none, it is zero.
    taps: int
    # How far apart a phase's taps are: in the window, and in the image.
    apart: int
    gap: int
    # How many elements of the image a phase reaches back.
    behind: int


def phase_runs(taps: int, stride: int, dilation: int, is_merged: bool = True) -> list[Run]:
    apart = stride // math.gcd(stride, dilation)
    gap = dilation * apart // stride

    def describe(phase: int) -> tuple[int, ...]:
        own = [t for t in range(taps) if t * dilation % stride == phase]
        key = (own[0] - phase, len(own), own[-1] * dilation // stride) if own else (0, 0, 0)
        return *key, 0 if is_merged else phase

    return [
        Run(phases[0], len(phases), phases[0] + lead, count, apart, gap, behind)
        for (lead, count, behind, _), group in groupby(range(stride), describe)
        for phases in [list(group)]
    ]


def phase_filter(weight: Node, runs: Sequence[Run], groups: int) -> Node:
    """The filter whose outputs are [groups, *phases, outputs], from a transposed convolution's."""
    weight = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    for axis, run in enumerate(runs, start=3):
        # Each phase takes every `apart`th tap, last first.
        taps = slice(run.first, run.first + run.apart * (run.taps - 1) + run.phases)
        weight = weight[(slice(None),) * axis + (taps,)]
        weight = weight.apply("unfold", weight, axis=axis, size=run.phases, step=run.apart)
    window = range(3, 3 + len(runs))
    weight = weight.apply("flip", weight, axes=tuple(window))
    weight = arranged(weight.permute_dims([0, *range(window.stop, weight.ndim), 2, 1, *window]))
    return weight.reshape(-1, *weight.shape[-1 - len(runs) :])


def _phases_of_transpose(
    x: Node, weight: Node, runs: Sequence[Run], sizes: Shape, groups: int
) -> Node:
    """[batch, groups, *phases, outputs, *sizes]"""
    shape = x.shape[0], groups, *(run.phases for run in runs), weight.shape[1], *sizes
    if not all(run.taps for run in runs):
        return x.apply("zeros", shape=shape, dtype=x.dtype)
    padding = tuple(
        (run.behind, size - own - run.behind + run.gap * (run.taps - 1))
        for run, size, own in zip(runs, sizes, x.shape[2:], strict=True)
    )
    y = x.apply(
        f"conv{len(runs)}d",
        x,
        phase_filter(weight, runs, groups),
        stride=(1,) * len(runs),
        padding=padding,
        dilation=tuple(run.gap for run in runs),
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

    def phases(*chosen: Run) -> Node:
        axis = len(chosen)
        if axis == rank:
            return _phases_of_transpose(x, weight, chosen, sizes, groups)
        runs = phase_runs(window[axis], stride[axis], dilation[axis])
        parts = [phases(*chosen, run) for run in runs]
        return x.apply("concat", *parts, axis=2 + axis) if len(parts) > 1 else parts[0]

    interleaved = (axis + side for axis in range(2, 2 + rank) for side in (rank + 1, 0))
    y = phases().permute_dims([0, 1, 2 + rank, *interleaved])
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
    channels, taps = _group_size(x, out), math.prod(window)

    def patch(n: Tile, group: Tile, k: Tile, point: Tile) -> Tile:
        channel, *tap = digits(k, (channels, *window))
        channel += group * channels
        moved = channel // (x.shape[1] // offset_groups) * taps + k % taps
        regular = under_tap((point // width, point % width), tap, stride, dilation)
        places = []
        for axis, (place, (before, _)) in enumerate(zip(regular, padding, strict=True)):
            offset = widen(offsets[n, 2 * moved + axis, point])
            places.append(tile.astype(place - before, offset.dtype) + offset)
        value = read_bilinear(x, n, channel, *places)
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
    **planes.IMPLEMENTATIONS,
    **{f"conv{rank}d": Decomposition(_conv) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": Decomposition(_conv_transpose) for rank in (1, 2, 3)},
    "deform_conv2d": Decomposition(_deform_conv),
    "dense_conv": Kernel(dense_conv),
    "direct_conv": Kernel(direct_conv),
    "deformed_conv": Kernel(deformed_conv),
}
