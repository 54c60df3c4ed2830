"""Convolution and pooling. An image is [batch, channels, *space], and its sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilework import nn
from tilework import tensor as tw
from tilework.errors import ShapeError
from tilework.ir import Dim, element_count
from tilework.ir.image_rules import span
from tilework.onnx.operators.activations import named_activation
from tilework.onnx.operators.arguments import (
    MICROSOFT,
    expect_supported,
    is_wanted,
    on_axis,
    plus,
    widened,
)
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.values import resized
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand

_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


class Windows(NamedTuple):
    """Where the windows lie. Each list has an entry for every spatial axis."""

    shape: list[int]
    strides: list[int]
    dilations: list[int]
    padding: list[tuple[Dim, Dim]]
    node: Node

    @property
    def is_constant(self) -> bool:
        return all(isinstance(width, int) for widths in self.padding for width in widths)

    def padded(self, x: Tensor, value: Tensor | float = 0) -> Tensor:
        if all(widths == (0, 0) for widths in self.padding):
            return x
        return tw.pad(x, [(0, 0), (0, 0), *self.padding], constant_values=value)

    def patches(self, padded: Tensor) -> Tensor:
        """[batch, channels, *the result's space, *window]"""
        for axis, (taps, stride, gap) in enumerate(zip(*self[:3], strict=True), start=2):
            padded = tw.unfold(padded, taps * gap - gap + 1, stride, axis=axis)[..., ::gap]
        return padded

    def apply(self, name: str, x: Tensor, fill: float, *operands: Any, **options: Any) -> Any:
        """Call `nn`'s function of this name and rank. It takes only constant paddings."""
        x, padding = (x, self.padding) if self.is_constant else (self.padded(x, fill), 0)
        if (function := getattr(nn, f"{name}{len(self.shape)}d", None)) is None:
            self.node.refuse(f"an input of {x.ndim} dimensions")
        return function(
            x, *operands, stride=self.strides, padding=padding, dilation=self.dilations, **options
        )


def place_windows(
    node: Node,
    x: Tensor,
    weight: Tensor | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: str = "NOTSET",
    **others: Any,
) -> Windows:
    """Read the attributes that every sliding operator has. Rows pass on all that they lack."""
    for name in others:
        node.refuse(f"the attribute {name}")
    expect_supported(node, "auto_pad", auto_pad, _AUTO_PADS)
    rank = x.ndim - 2
    shape = list(map(node.sizes.fixed, kernel_shape if weight is None else weight.shape[2:]))
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    if {len(shape), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"The windows do not fit {x.type}. Describe each spatial axis.")
    padding: list[tuple[Dim, Dim]] = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad == "VALID":
        padding = [(0, 0)] * rank
    elif auto_pad != "NOTSET":
        axes = zip(x.shape[2:], map(span, shape, dilations), strides, strict=True)
        totals = (node.sizes.maximum(reach - 1 - (n - 1) % stride, 0) for n, reach, stride in axes)
        padding = [_halves(total, auto_pad) for total in totals]
    return Windows(shape, strides, dilations, padding, node)


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@operator("Conv")
def conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    **placing: Any,
) -> Tensor:
    windows = place_windows(node, x, weight, **placing)
    y: Tensor = windows.apply("conv", x, 0, weight, bias, groups=group)
    return y


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y, given = plus(conv(node, x, weight, bias, **attributes), residual), iter(activation_params)
    return named_activation(node, activation, lambda _: next(given, None))(y) if activation else y


@operator("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    auto_pad: str = "NOTSET",
    **placing: Any,
) -> Tensor:
    expect_supported(node, "auto_pad", auto_pad, _AUTO_PADS)
    windows, space = place_windows(node, x, weight, **placing), x.shape[2:]
    extras, missing = output_padding or [0] * len(space), [0] * len(space)
    if output_shape or auto_pad.startswith("SAME"):
        enlarged = [size * stride for size, stride in zip(space, windows.strides, strict=True)]
        wanted = output_shape[-len(space) :] if output_shape else enlarged
        axes = zip(space, *windows[:3], extras, strict=True)
        whole = [(n - 1) * step + span(taps, gap) + extra for n, taps, step, gap, extra in axes]
        totals = [node.sizes.fixed(n - goal) for n, goal in zip(whole, wanted, strict=True)]
        windows = windows._replace(padding=[_halves(max(total, 0), auto_pad) for total in totals])
        missing = [max(-total, 0) for total in totals]
    y: Tensor = windows.apply("conv_transpose", x, 0, weight, output_padding=extras, groups=group)
    y = windows._replace(padding=[(0, count) for count in missing]).padded(y)
    return y if bias is None else y + on_axis(bias, 1, y.ndim)


@operator("DeformConv")
def deform_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **placing: Any,
) -> Tensor:
    """The shapes give both numbers of groups."""
    windows = place_windows(node, x, weight, **placing)
    y: Tensor = windows.apply("deform_conv", x, 0, offset, weight, bias, mask=mask)
    return y


@operator("MaxPool")
def max_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **placing: Any
) -> list[Tensor]:
    windows, floats = place_windows(node, x, **placing), x.astype(tw.result_type(x, 0.0))
    if not is_wanted(node, 1):
        y = windows.apply("max_pool", floats, -tw.inf, windows.shape, ceil_mode=ceil_mode)
        return [y.astype(dtype_of(x))]
    fixed: Any = [tuple(map(node.sizes.fixed, widths)) for widths in windows.padding]
    y, places = windows._replace(padding=fixed).apply(
        "max_pool", floats, -tw.inf, windows.shape, ceil_mode=ceil_mode, return_indices=True
    )
    space = x.shape[2:]
    if storage_order:
        places = tw.take(tw.arange(element_count(space)).reshape(space[::-1]).T.flatten(), places)
    planes = tw.arange(element_count(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(space))
    return [y.astype(dtype_of(x)), planes * as_operand(element_count(space)) + places]


@operator("AveragePool")
def average_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **placing: Any
) -> Tensor:
    windows = place_windows(node, x, **placing)
    if ceil_mode and count_include_pad and max(windows.dilations) > 1:
        # The standard's tests then count the taps that overhang, and ONNX Runtime does not.
        node.refuse("dilations, ceil_mode and count_include_pad together")

    def pool(image: Tensor) -> Tensor:
        options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
        mean: Tensor = windows.apply("avg_pool", image, 0, windows.shape, **options)
        return mean

    if count_include_pad or windows.is_constant:
        return pool(x)
    # Symbolic padding is part of the image by the time it is pooled, so it has been counted.
    return pool(x) / pool(tw.ones((1, 1, *x.shape[2:]), dtype=dtype_of(x)))


@operator("LpPool")
def lp_pool(node: Node, x: Tensor, *, p: int = 2, ceil_mode: int = 0, **placing: Any) -> Tensor:
    windows, powers = place_windows(node, x, **placing), abs(widened(x)) ** p
    total: Tensor = windows.apply(
        "avg_pool", powers, 0, windows.shape, ceil_mode=ceil_mode, divisor_override=1
    )
    return (total ** (1 / p)).astype(dtype_of(x))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return tw.mean(x, axis=range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return tw.max(x, axis=range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = tw.sum(abs(widened(x)) ** p, axis=range(2, x.ndim), keepdims=True)
    return (total ** (1 / p)).astype(dtype_of(x))


@operator("MaxUnpool")
def max_unpool(
    node: Node, x: Tensor, indices: Tensor, output_shape: list[Dim] | None = None, **placing: Any
) -> Tensor:
    windows = place_windows(node, x, **placing)
    axes = zip(x.shape[2:], windows.shape, windows.strides, windows.padding, strict=True)
    space = [(size - 1) * stride + taps - sum(widths) for size, taps, stride, widths in axes]
    shape = output_shape or [*x.shape[:2], *space]
    zeros = tw.zeros(element_count(shape), dtype=dtype_of(x))
    return tw.put(zeros, indices.flatten(), x.flatten()).reshape(shape)


@operator("Col2Im")
def columns_to_image(
    node: Node, x: Tensor, image_shape: list[Dim], block_shape: list[int], **placing: Any
) -> Tensor:
    """Each element is added to the place that its patch was taken from."""
    count, rank = element_count(image_shape), len(image_shape)
    numbers = tw.arange(count).reshape(1, 1, *image_shape)
    windows = place_windows(node, numbers, kernel_shape=block_shape, **placing)
    # What falls on the padding goes to one more element, which is then dropped.
    places = windows.patches(windows.padded(numbers, as_operand(count)))[0, 0]
    places = tw.moveaxis(places, range(rank, 2 * rank), range(rank)).flatten()
    planes = x.shape[0], x.shape[1] // math.prod(block_shape)
    terms = x.reshape(*planes, math.prod(block_shape) * x.shape[2])
    if not node.sizes.equal(places.size, terms.shape[2]):
        raise ShapeError(f"{x.type} does not hold the patches of {image_shape}. Check the strides.")
    zeros = tw.zeros((*planes, count + 1), dtype=dtype_of(x))
    sums = tw.put(zeros, resized(places, terms.shape[2:]), terms, axis=2, accumulate=True)
    return sums[..., :count].reshape(*planes, *image_shape)
