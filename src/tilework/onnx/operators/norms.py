"""Normalization, with the forms that ONNX Runtime fuses with residuals and embeddings."""

from collections.abc import Callable
from functools import partial

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import element_count, normalize_axis
from tilework.onnx.operators.arguments import (
    MICROSOFT,
    expect_at_most,
    expect_supported,
    is_wanted,
    on_axis,
    plus,
    widened,
)
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of

Outputs = tuple[Tensor | None, ...]

# `LRN` writes out a term for each channel of its window.
_WIDEST_RESPONSE = 1024


def _normalize(
    norm: Callable[..., Tensor], x: Tensor, axis: int, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`norm` over the axes from `axis` on. It applies the parameters if they span no others."""
    axis = normalize_axis(axis, x.ndim)
    inner, parameters = x.shape[axis:], [scale] if bias is None else [scale, bias]
    rows = x.reshape(*x.shape[:axis], element_count(inner))
    if any(each.ndim > len(inner) for each in parameters):
        return plus(norm(rows).reshape(x.shape) * scale, bias)
    flat = (each if each.shape == inner else tw.broadcast_to(each, inner) for each in parameters)
    return norm(rows, *(each.flatten() for each in flat)).reshape(x.shape)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Kernels compute in FP32 at least, so only a wider type needs asking for."""
    return x.astype(DType.FP64) if element_type(stash_type) is DType.FP64 else x


def _statistics(x: Tensor, axis: int, epsilon: float, is_centred: bool) -> tuple[Tensor, Tensor]:
    """The mean, and the reciprocal of the deviation from it or from zero."""
    axes, x = range(normalize_axis(axis, x.ndim), x.ndim), widened(x)
    mean = tw.mean(x, axis=axes, keepdims=True)
    squares = (x - mean if is_centred else x) ** 2
    return mean, tw.rsqrt(tw.mean(squares, axis=axes, keepdims=True) + epsilon)


@operator("LayerNormalization")
def layer_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Outputs:
    stashed = _stashed(x, stash_type)
    y = _normalize(partial(nn.layer_norm, eps=epsilon), stashed, axis, scale, bias)
    statistics = _statistics(stashed, axis, epsilon, True) if is_wanted(node, 1, 2) else ()
    return y.astype(dtype_of(x)), *(each.astype(element_type(stash_type)) for each in statistics)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Outputs:
    stashed = _stashed(x, stash_type)
    y = _normalize(partial(nn.rms_norm, eps=epsilon), stashed, axis, scale)
    statistics = _statistics(stashed, axis, epsilon, False)[1:] if is_wanted(node, 1) else ()
    return y.astype(dtype_of(scale)), *(s.astype(element_type(stash_type)) for s in statistics)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The parameters are for each channel, or before opset 21 for each group."""
    batch, sample = x.shape[0], element_count(x.shape[1:])
    groups = widened(_stashed(x, stash_type)).reshape(batch, num_groups, sample // num_groups)
    y = nn.layer_norm(groups, eps=epsilon).reshape(x.shape)
    scale, bias = (
        on_axis(tw.repeat(each, x.shape[1] // len(each)), 1, x.ndim) for each in (scale, bias)
    )
    return (y * scale + bias).astype(dtype_of(x))


@operator("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    scale, bias = on_axis(scale, 1, x.ndim), on_axis(bias, 1, x.ndim)
    y = _normalize(partial(nn.layer_norm, eps=epsilon), widened(x), 2, scale, bias)
    return y.astype(dtype_of(x))


@operator("BatchNormalization")
def batch_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Outputs:
    expect_supported(node, "spatial", spatial, (1,))
    if not training_mode:
        if is_wanted(node, 1, 2, 3, 4):
            node.refuse("running statistics as outputs, but no training_mode")
        return (nn.batch_norm(x, mean, variance, scale, bias, eps=epsilon),)
    axes = (0, *range(2, x.ndim))
    seen = tw.mean(widened(x), axis=axes), tw.var(widened(x), axis=axes)
    running = (
        (old * momentum + new * (1 - momentum)).astype(dtype_of(old))
        for old, new in zip((mean, variance), seen, strict=True)
    )
    return nn.batch_norm(x, *seen, scale, bias, eps=epsilon), *running


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> Tensor:
    over = (0, 2, 3) if axes is None else axes or None
    centred = widened(x) - tw.mean(widened(x), axis=over, keepdims=True)
    deviation = tw.sqrt(tw.mean(centred**2, axis=over, keepdims=True))
    return (centred / (deviation + epsilon)).astype(dtype_of(x))


@operator("LpNormalization")
def lp_normalization(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    expect_supported(node, "p", p, (1, 2))
    if 0 in x.shape:
        return x
    # With the peak at 1, no square overflows or vanishes.
    peak = tw.max_abs(widened(x), axis=axis, keepdims=True)
    unit = widened(x) / tw.where(tw.isfinite(peak) & (peak != 0), peak, 1.0)
    total = tw.sum(abs(unit) if p == 1 else unit**2, axis=axis, keepdims=True)
    norm = total if p == 1 else tw.sqrt(total)
    return tw.where(peak == 0, 0.0, unit / norm).astype(dtype_of(x))


@operator("LRN")
def local_response_normalization(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    expect_at_most(node, _WIDEST_RESPONSE, channels=size)
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = tw.pad(widened(x) ** 2, widths)
    total = sum(squares[:, first : first + x.shape[1]] for first in range(size))
    return (x / (total * (alpha / size) + bias) ** beta).astype(dtype_of(x))


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Tensor:
    channels = -1 if channels_last else 1
    image = tw.moveaxis(x, channels, 1)
    y = group_normalization(image, scale, bias, num_groups=groups, epsilon=epsilon)
    return tw.moveaxis(nn.silu(y) if activation else y, 1, channels)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    total = plus(x, bias) + skip
    statistics = _statistics(total, -1, epsilon, True) if is_wanted(node, 1, 2) else (None, None)
    return nn.layer_norm(total, scale, shift, eps=epsilon), *statistics, total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    if is_wanted(node, 1, 2):
        node.refuse("its statistics as outputs")
    total = plus(x, bias) + skip
    return nn.rms_norm(total, scale, eps=epsilon), None, None, total


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Outputs:
    """The second output is each text's length. `mask_index_type` says only whether it is used."""
    places = tw.arange(ids.shape[1]) if position_ids is None else position_ids
    total = nn.embedding(words, ids) + nn.embedding(positions, places)
    if segments is not None and segment_ids is not None:
        total = total + nn.embedding(segments, segment_ids)
    lengths = tw.sum(tw.zeros_like(ids) if mask is None else mask == 1, axis=1, dtype=DType.INT32)
    return nn.layer_norm(total, scale, bias, eps=epsilon), lengths, total
