"""The attention operators that ONNX Runtime's optimizers and model builders write."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilework import nn
from tilework import tensor as tw
from tilework.ir import Dim
from tilework.onnx.operators.arguments import (
    MICROSOFT,
    expect_absent,
    expect_supported,
    is_wanted,
    plus,
)
from tilework.onnx.operators.attention import (
    Attention,
    after,
    by_batch,
    merge_heads,
    rotary_embedding,
    rotate,
    split_heads,
)
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand

Outputs = tuple[Tensor | None, ...]


def _split(x: Tensor, first: Dim, second: Dim) -> tuple[Tensor, Tensor, Tensor]:
    """Three parts of the last axis, given the sizes of two."""
    return x[..., :first], x[..., first : first + second], x[..., first + second :]


def _expect_idle(node: Node, attributes: dict[str, Any]) -> None:
    """ONNX Runtime writes out the defaults of features that a node does not use."""
    for name, value in attributes.items():
        if not name.endswith("norm_epsilon"):
            expect_supported(node, name, value, (0, "NONE"))


def _hide_padding(node: Node, heads: Attention, mask: Tensor | None, penalty: float) -> Attention:
    """`mask` has ones where a key is seen, or has where each text ends and then where it starts."""
    if mask is None:
        return heads
    batch, places = heads.q.shape[0], heads.key_places()
    if mask.ndim in (2, 3):
        seen = (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    elif mask.ndim == 1 and node.sizes.equal(mask.size, batch):
        seen = places < by_batch(mask)
    elif mask.ndim == 1 and node.sizes.equal(mask.size, 2 * batch):
        seen = (places < by_batch(mask[:batch])) & (places >= by_batch(mask[batch : 2 * batch]))
    else:
        node.refuse(f"a mask of shape {list(mask.shape)}")
    return heads.masked(tw.where(seen, 0.0, penalty))


def attend_projected(
    node: Node,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    **others: Any,
) -> Outputs:
    """Self-attention, from queries, keys and values that lie side by side."""
    _expect_idle(node, others)
    widths: Sequence[Dim] = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    q, k, v = (split_heads(x, num_heads) for x in _split(projected, widths[0], widths[1]))
    if past is not None:
        k, v = after(past[0], k), after(past[1], v)
    heads = Attention(q, k, v, scale or None, mask=score_bias)
    heads = _hide_padding(node, heads, mask, mask_filter_value)
    if unidirectional:
        heads = heads.within(k.shape[2] - q.shape[2], after=0)
    return merge_heads(heads.result()), tw.stack([k, v]) if is_wanted(node, 1) else None


@operator("Attention", domain=MICROSOFT)
def projecting_attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attributes: Any,
) -> Outputs:
    expect_absent(node, past_sequence_length=past_length)
    return attend_projected(node, plus(x @ weight, bias), mask, past, score_bias, **attributes)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Outputs:
    expect_absent(node, past_sequence_length=past_length, cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unpack(q)
    elif v is None:
        k, v = _unpack(k)
    hidden = q.shape[2]
    biases = (None,) * 3 if bias is None else _split(bias, hidden, hidden)
    # Keys and values that come as heads are a cache, which has had its bias.
    q, k, v = (
        x if x.ndim == 4 else split_heads(plus(x, own), num_heads)
        for x, own in zip((q, k, v), biases, strict=True)
    )
    k, v = after(past_key, k), after(past_value, v)
    heads = Attention(q, k, v, scale or None, mask=score_bias)
    heads = _hide_padding(node, heads, mask, mask_filter_value)
    if unidirectional:
        heads = heads.within(0 if past_key is None else past_key.shape[2], after=0)
    return merge_heads(heads.result()), k, v, heads.stage(2) if is_wanted(node, 3) else None


def _unpack(x: Tensor) -> list[Tensor]:
    """From [batch, length, heads, parts, width]."""
    batch, length, heads, _, width = x.shape
    return [part.reshape(batch, length, heads * width) for part in tw.unstack(x, axis=3)]


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Dim,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *unsupported: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    **others: Any,
) -> Outputs:
    """Each sample's keys lie at the start of its cache, and end at `last_places`."""
    _expect_idle(node, others)
    if any(x is not None for x in unsupported):
        node.refuse("a quantized cache, or norms of its queries and keys")
    if k is None or v is None:
        width = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = _split(q, num_heads * width, kv_num_heads * width)
    q, k, v = map(split_heads, (q, k, v), (num_heads, kv_num_heads, kv_num_heads))
    ends = by_batch(last_places) + 1
    # A first prompt that is padded on the right ends before its queries do.
    first = tw.maximum(ends - as_operand(q.shape[2]), 0)
    if do_rotary and cos is not None and sin is not None:
        places = first[:, 0, 0] + tw.arange(q.shape[2]) if positions is None else positions
        angles = nn.embedding(cos, places), nn.embedding(sin, places)
        q, k = (rotate(x, *angles, rotary_interleaved) for x in (q, k))
    k, v = (_cached(node, *pair, first, total_length) for pair in ((past_key, k), (past_value, v)))

    heads = Attention(q, k[:, :, :total_length], v[:, :, :total_length], scale or None, softcap)
    heads = heads.masked(heads.key_places() < ends)
    heads = heads.within(first, max(local_window_size - 1, -1), 0 if causal else -1)
    heads = heads.masked(None if score_bias is None else score_bias[..., :total_length])
    if sinks is not None or smooth_softmax == 1:
        heads = _with_sinks(heads, tw.zeros(num_heads) if sinks is None else sinks)
    return merge_heads(heads.result()), k, v


def _cached(node: Node, past: Tensor | None, new: Tensor, first: Tensor, least: Dim) -> Tensor:
    """`past` with `new` written from `first` on and zeros after it, and no shorter than `least`."""
    past = new[:, :, :0] if past is None else past
    old, count = past.shape[2], new.shape[2]
    places = tw.arange(node.sizes.maximum(old, least))[:, None]
    sources = tw.where(places < first, places, places - first + as_operand(old))
    is_used = places < first + as_operand(count)
    rows = tw.take_along_axis(after(past, new), tw.where(is_used, sources, 0), axis=2)
    return tw.where(is_used, rows, 0.0)


def _with_sinks(heads: Attention, sinks: Tensor) -> Attention:
    """A sink is one more key, with a score of its own and a value of zero."""
    k, v = (tw.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (heads.k, heads.v))
    scores = heads.masked(tw.zeros((heads.q.shape[1], 1, 1), dtype=dtype_of(sinks))).mask
    assert scores is not None
    column = tw.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return replace(heads, k=k, v=v, mask=tw.concat([scores, column], axis=-1))


@operator("RotaryEmbedding", domain=MICROSOFT)
def offset_rotary_embedding(
    node: Node,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    """`positions` may be just the first token's."""
    expect_supported(node, "scale", scale, (1,))
    expect_supported(node, "is_packed_batching", is_packed_batching, (0,))
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + tw.arange(x.shape[-2])
    if x.ndim == 3 and not num_heads:
        num_heads = node.sizes.fixed(x.shape[2]) // node.sizes.fixed(2 * cos.shape[1])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
