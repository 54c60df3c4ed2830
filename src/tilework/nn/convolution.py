"""Convolutions, with PyTorch's arguments. An image is [batch, channels, *space]."""

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import exact_div, plain_dtype
from tilework.ir.image_rules import Padding, Steps
from tilework.nn.arguments import PerAxis, Widths, batched, batched_like, integers, of_rank, widths
from tilework.tensor.tensor import Tensor, apply, expect_tensor


def _conv(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Widths | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Slide weight[outputs, channels / groups, *window] over `x`, and add bias[outputs].

    `padding` may also be "valid" or "same", or have a pair (before, after) for an axis.
    """
    steps, gaps = integers("stride", stride, rank), integers("dilation", dilation, rank)
    if isinstance(padding, str):
        padding = named_padding(padding, expect_tensor(weight), steps, gaps)
    image, pairs = batched(x, rank), widths(padding, rank)
    name = f"conv{rank}d"
    y = apply(name, image, weight, stride=steps, padding=pairs, dilation=gaps, groups=groups)
    return batched_like(_biased(y, bias), x)


def named_padding(name: str, weight: Tensor, stride: Steps, dilation: Steps) -> Padding:
    if name not in ("valid", "same"):
        raise ArgumentError(f'padding cannot be {name!r}. Use "valid", "same" or integers.')
    if name == "valid" or weight.ndim != len(stride) + 2:
        return ((0, 0),) * len(stride)
    if set(stride) != {1}:
        raise ArgumentError('padding="same" needs a stride of 1. Give the widths instead.')
    window = integers("the window", weight.shape[2:], len(stride))  # type: ignore[arg-type]
    totals = (gap * (taps - 1) for taps, gap in zip(window, dilation, strict=True))
    return tuple((total // 2, total - total // 2) for total in totals)


def _conv_transpose(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Widths = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """Spread each element of `x` by weight[channels, outputs / groups, *window], and add `bias`."""
    y = apply(
        f"conv_transpose{rank}d",
        batched(x, rank),
        weight,
        stride=integers("stride", stride, rank),
        padding=widths(padding, rank),
        output_padding=integers("output_padding", output_padding, rank),
        dilation=integers("dilation", dilation, rank),
        groups=groups,
    )
    return batched_like(_biased(y, bias), x)


def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Widths = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """torchvision's: each tap is moved by `offset`, read bilinearly and scaled by `mask`.

    `offset` is [batch, groups * taps * 2, *result's space], with the pairs as (down, right), and
    `mask` is [batch, groups * taps, *result's space]. The shapes give both numbers of groups.
    """
    if any(expect_tensor(each).ndim != 4 for each in (x, offset, weight)):
        raise ShapeError("deform_conv2d needs 4 dimensions in x, offset and weight. Reshape them.")
    y = apply(
        "deform_conv2d",
        *(x, weight, offset),
        *([] if mask is None else [mask]),
        stride=integers("stride", stride, 2),
        padding=widths(padding, 2),
        dilation=integers("dilation", dilation, 2),
        groups=exact_div(x.shape[1], weight.shape[1]) or 1,
        offset_groups=exact_div(offset.shape[1], 2 * weight.shape[2] * weight.shape[3]) or 1,
    )
    return _biased(y, bias)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    if expect_tensor(bias).shape != y.shape[1:2]:
        raise ShapeError(f"The bias is {bias.type}. Give one for each of {y.shape[1]} channels.")
    return y + bias.astype(plain_dtype(y.dtype)).reshape(y.shape[1], *[1] * (y.ndim - 2))


conv1d, conv2d, conv3d = (of_rank(_conv, rank) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    of_rank(_conv_transpose, rank) for rank in (1, 2, 3)
)
