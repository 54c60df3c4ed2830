"""Attention, and the fused forms that `torch.nn`'s transformer layers take in evaluation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from tilework import nn
from tilework import tensor as tw
from tilework.errors import UnsupportedError
from tilework.ir import as_dtype, exact_div
from tilework.tensor.tensor import Tensor, apply, apply_many
from tilework.torch.operators.table import Call, fitted, row

# The kind of mask that has a row for each item of the batch, rather than for each query.
_KEY_PADDING = 1


def _scores(q: Tensor, k: Tensor, is_seen: Tensor | None, scale: float) -> Tensor:
    """For results beside the attention itself, which are dropped unless something reads them."""
    scores = tw.matmul(q, k.mT, dtype=as_dtype(q.dtype).compute) * scale
    return scores if is_seen is None else tw.where(is_seen, scores, -math.inf)


def _default_scale(q: Tensor) -> float:
    if not isinstance(depth := q.shape[-1], int):
        raise UnsupportedError("its heads have a symbolic width")
    return 1 / math.sqrt(depth)


def _operands(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None
) -> tuple[list[Tensor], Callable[[Tensor], Tensor]]:
    """With the query heads that share a key head on an axis of their own, and what puts them so."""
    if dropout:
        raise UnsupportedError("it has dropout")
    (batch, query_heads, length, width), (heads, keys) = q.shape, k.shape[1:3]
    if (group := exact_div(query_heads, heads)) is None:
        raise UnsupportedError("it has symbolic numbers of heads")

    def grouped(x: Tensor) -> Tensor:
        if group == 1 or x.ndim < 4:
            return x
        sizes = (heads, group) if x.shape[1] == query_heads else (x.shape[1], 1)
        return x.reshape(x.shape[0], *sizes, *x.shape[2:])

    operands = [q, *(fitted(x, (batch, heads, keys, width)) for x in (k, v))]
    operands += [] if mask is None else [fitted(mask, (batch, query_heads, length, keys))]
    return [*map(grouped, operands)], grouped


@row("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    """Also the logarithm of each softmax's divisor, for a backward pass."""
    operands, _ = _operands(q, k, v, dropout, attn_mask)
    options: Any = {"scale": _default_scale(q) if scale is None else scale, "causal": causal}
    y, statistics = apply_many("attention_with_statistics", *operands, **options)
    peak, weight = statistics[..., 0], statistics[..., 1]
    if not any(item.args[1] == 1 and item.users for item in call.node.users):
        y = apply("attention", *operands, **options)
    return [y, tw.where(weight == 0.0, 0.0, peak - tw.log(weight))]


@row("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call,
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    divisors: Tensor,
    dropout: float,
    causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Sequence[Tensor]:
    operands, grouped = _operands(q, k, v, dropout, attn_mask)
    # A score as high as the divisor's logarithm would have a weight of 1.
    statistics = tw.where(tw.arange(2) == 0, fitted(divisors, q.shape[:-1])[..., None], 1.0)
    known = map(grouped, (fitted(g, q.shape), fitted(y, q.shape), statistics))
    scale = _default_scale(q) if scale is None else scale
    return apply_many("attention_backward", *known, *operands, scale=scale, causal=causal)[:3]


def _of_width(call: Call, x: Tensor, width: int) -> Tensor:
    """Tracing may leave the number of features symbolic. Comparing it makes PyTorch guard it."""
    for node in call.node.args[:3]:
        if isinstance(node, fx.Node) and node.meta["val"].shape[-1] != width:
            raise UnsupportedError(f"an input does not have {width} features")
    return fitted(x, (*x.shape[:-1], width))


@row("_native_multi_head_attention")
def _multi_head(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> list[Tensor]:
    def project(x: Tensor, part: int) -> Tensor:
        rows = slice(part * width, (part + 1) * width)
        y = nn.linear(x, in_weight[rows], in_bias[rows])
        return tw.swap_dims(y.reshape(*x.shape[:2], heads, width // heads), 1, 2)

    query, key, value = (_of_width(call, x, width) for x in (query, key, value))
    q, k, v = map(project, (query, key, value), range(3))
    if mask is not None:
        # Any mask counts as booleans here, and is true where a key is hidden.
        mask = mask[:, None, None] if mask_kind == _KEY_PADDING else mask
        mask = fitted(tw.logical_not(mask), (*q.shape[:-1], k.shape[-2]))
    y = nn.attention(q, k, v, mask)
    if mask is not None:
        y = tw.where(tw.any(mask, axis=-1, keepdims=True), y, math.nan)
    y = nn.linear(tw.swap_dims(y, 1, 2).reshape(query.shape), out_weight, out_bias)
    shares = nn.softmax(_scores(q, k, mask, _default_scale(q)))
    return [y, tw.mean(shares, axis=1) if averages else shares]


@row("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Tensor, *arguments: Any) -> Tensor:
    projections, (is_gelu, norms_first, eps) = arguments[:6], arguments[6:9]
    first_norm, second_norm, up, down = (arguments[at : at + 2] for at in range(9, 17, 2))
    mask, mask_kind = (*arguments[17:], None, None)[:2]
    x = _of_width(call, x, arguments[0])

    def attend(x: Tensor) -> Tensor:
        settings: Any = *projections, mask, False, False, mask_kind
        return _multi_head(call, x, x, x, *settings)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = nn.linear(x, *up)
        return nn.linear(nn.gelu(hidden) if is_gelu else nn.relu(hidden), *down)

    for block, norm in (attend, first_norm), (feed_forward, second_norm):
        if norms_first:
            x = x + block(nn.layer_norm(x, *norm, eps=eps))
        else:
            x = nn.layer_norm(x + block(x), *norm, eps=eps)
    return x
