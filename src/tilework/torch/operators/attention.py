"""Attention, and the fused forms that `torch.nn`'s transformer layers take in evaluation."""

import math
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.errors import UnsupportedError
from tilework.ir import as_dtype
from tilework.tensor import Tensor
from tilework.torch.operators.table import Call, fitted, row
from tilework.torch.sizes import example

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
    if dropout:
        raise UnsupportedError("it has dropout")
    if (group := example(call.traced(0).shape[1]) // example(call.traced(1).shape[1])) > 1:
        if not (isinstance(q.shape[1], int) and isinstance(k.shape[1], int)):
            raise UnsupportedError("it has symbolic numbers of heads")
        k, v = (tw.repeat(x, group, axis=1) for x in (k, v))
    length, scale = k.shape[-2], _default_scale(q) if scale is None else scale
    k, v = (fitted(x, (*q.shape[:-2], length, q.shape[-1])) for x in (k, v))
    mask = None if attn_mask is None else fitted(attn_mask, (*q.shape[:-1], length))

    is_seen = tw.tril(tw.ones((q.shape[-2], length), dtype=tw.bool)) if causal else None
    scores = _scores(q, k, is_seen, scale)
    scores = scores if mask is None else scores + mask
    peak = tw.max(scores, axis=-1)
    total = peak + tw.log(tw.sum(tw.exp(scores - peak[..., None]), axis=-1))
    y = nn.attention(q, k, v, mask, scale=scale, causal=causal)
    return [y, tw.where(peak == -math.inf, 0.0, total)]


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
