"""Operators that rearrange, cut and join tensors.

A row that is also a fold uses only what NumPy's arrays and tensors have in common.
"""

import itertools
from typing import Any

from tilework import tensor as tw
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, ceil_div, normalize_axis
from tilework.ir.rules import expect_choice, replace_axis
from tilework.onnx.operators.table import Node, fold, operator
from tilework.onnx.sizes import Sizes
from tilework.tensor import Tensor
from tilework.tensor.namespace import manipulation
from tilework.tensor.namespace.arguments import distinct_axes

# Exporters write a bound at least this large for an open end.
_ENDLESS = (1 << 31) - 1
_GREATEST = _ENDLESS, (1 << 63) - 1


@fold("Transpose")
@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Any:
    return x.T if perm is None else x.__array_namespace__().permute_dims(x, perm)


@fold("Concat")
@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Any:
    # Exporters join an empty constant to a tensor of any shape.
    filled = [x for x in parts if x.shape != (0,) and x.shape[axis] != 0] or [
        max(parts, key=lambda x: x.ndim)
    ]
    return (
        filled[0] if len(filled) == 1 else filled[0].__array_namespace__().concat(filled, axis=axis)
    )


@fold("Split")
@operator("Split")
def split_(
    node: Node, x: Tensor, split: list[Dim] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    axis, count = normalize_axis(axis, x.ndim), len(node.outputs)
    length = x.shape[axis]
    if not split:
        part = ceil_div(length, count)
        is_even = node.sizes.equal(part * count, length)
        split = [part] * (count - 1) + [part if is_even else length - part * (count - 1)]
    *starts, total = itertools.accumulate(split, initial=0)
    is_negative = any(node.sizes.less(size, 0) for size in split)
    if len(split) != count or is_negative or not node.sizes.equal(total, length):
        raise ShapeError(f"{length} elements do not make {count} parts of {split}. Check them.")
    return [_cut(x, axis, start, 1, size) for start, size in zip(starts, split, strict=True)]


@fold("Slice")
@operator("Slice")
def slice_(
    node: Node,
    x: Tensor,
    starts: list[Dim],
    ends: list[Dim],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    sizes, chosen = node.sizes, distinct_axes(axes or range(len(starts)), x.ndim)
    for axis, start, end, step in zip(
        chosen, starts, ends, steps or [1] * len(chosen), strict=True
    ):
        if step == 0:
            raise ArgumentError("a step is 0. Give another.")
        length = x.shape[axis]
        low, high = (0, length) if step > 0 else (-1, length - 1)
        first = _clamp(sizes, start, length, 0, high)
        # To ONNX Runtime the greatest integer is an open end in either direction.
        is_open = step < 0 and any(sizes.equal(end, greatest) for greatest in _GREATEST)
        last = low if is_open else _clamp(sizes, end, length, low, high)
        span = sizes.at_least(last - first if step > 0 else first - last, 0)
        if abs(step) >= _ENDLESS and sizes.less(length, abs(step)):
            # It reaches one element, and would overflow the kernel's indices.
            span, step = sizes.minimum(span, 1), 1
        x = _cut(x, axis, first, step, ceil_div(span, abs(step)))
    return x


def _clamp(sizes: Sizes, bound: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
    is_endless = isinstance(bound, int) and abs(bound) >= _ENDLESS
    if sizes.less(bound, 0):
        is_beyond = is_endless and sizes.less(bound + length, low)
        return sizes.at_most(low if is_beyond else sizes.at_least(bound + length, low), high)
    return high if is_endless and sizes.less(high, bound) else sizes.at_most(bound, high)


def _cut(x: Any, axis: int, start: Any, step: int, size: Any) -> Any:
    """`size` elements along an axis, which the caller has made sure are there."""
    if not isinstance(x, Tensor):
        return x.take(range(start, start + size * step, step), axis)
    if (start, step, size) == (0, 1, x.shape[axis]):
        return x
    starts = replace_axis((0,) * x.ndim, axis, start)
    steps = replace_axis((1,) * x.ndim, axis, step)
    return x.apply("slice", x, starts=starts, steps=steps, shape=replace_axis(x.shape, axis, size))


@operator("Tile")
def tile(x: Tensor, repeats: list[Dim]) -> Tensor:
    if len(repeats) != x.ndim:
        raise ShapeError(f"{len(repeats)} counts cannot repeat {x.ndim} axes. Give one for each.")
    return manipulation.tile(x, repeats)


@operator("Pad")
def pad(
    node: Node,
    x: Tensor,
    pads: list[Dim],
    constant_value: Tensor | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    """A negative width crops."""
    if mode not in ("constant", "reflect", "edge", "wrap"):
        node.refuse(f"mode {mode!r}")
    chosen, sizes = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim), node.sizes
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    crops = {}
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        widths[axis] = front, back = sizes.at_least(before, 0), sizes.at_least(after, 0)
        crops[axis] = front - before, back - after

    def crop(y: Tensor) -> Tensor:
        for axis, (front, back) in crops.items():
            y = _cut(y, axis, front, 1, y.shape[axis] - front - back)
        return y

    if all(pair == (0, 0) for pair in widths):
        return crop(x)
    if mode != "constant":
        return tw.pad(crop(x), widths, mode)
    filling = (
        constant_value.reshape(()) if constant_value is not None and constant_value.size else value
    )
    # One end may lose more elements than there are, if the other gains some.
    return crop(tw.pad(x, widths, constant_values=filling))


@operator("CenterCropPad")
def center_crop_pad(
    node: Node, x: Tensor, shape: list[Dim], *, axes: list[int] | None = None
) -> Tensor:
    chosen = list(range(x.ndim)) if axes is None else axes
    gaps = [size - x.shape[axis] for axis, size in zip(chosen, shape, strict=True)]
    # An odd element is added to the end, or taken from it.
    before = [-(-gap // 2) if node.sizes.less(gap, 0) else gap // 2 for gap in gaps]
    after = [gap - width for gap, width in zip(gaps, before, strict=True)]
    return pad(node, x, before + after, axes=chosen)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    expect_choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, *block, depth, height, width).permute_dims((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape(batch, depth, *block, height, width).permute_dims((0, 1, 4, 2, 5, 3))
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    expect_choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    if not all(map(node.sizes.equal, (rows * blocksize, columns * blocksize), (height, width))):
        raise ShapeError(f"blocks of {blocksize} do not fill the image. Pad it.")
    whole = _cut(_cut(x, 2, 0, 1, rows * blocksize), 3, 0, 1, columns * blocksize)
    blocks = whole.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    moved: Tensor = blocks.permute_dims(order)
    return moved.reshape(batch, channels * blocksize**2, rows, columns)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    def along(vector: Tensor, axis: int) -> Tensor:
        return tw.expand_dims(vector, [each for each in range(x.ndim) if each != axis])

    times, ends = along(tw.arange(x.shape[time_axis]), time_axis), along(lengths, batch_axis)
    return tw.take_along_axis(x, tw.where(times < ends, ends - 1 - times, times), axis=time_axis)
