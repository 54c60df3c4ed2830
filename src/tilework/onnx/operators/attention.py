"""The standard's Attention and RotaryEmbedding, and the parts that ONNX Runtime's forms share.

Heads are [batch, heads, length, width].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.errors import ShapeError
from tilework.ir import Dim, evaluate
from tilework.onnx.operators.arguments import expect_supported, is_wanted, widened
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, heads * width]."""
    return tw.swap_dims(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return tw.swap_dims(x, 1, 2).reshape(batch, length, heads * width)


def after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else tw.concat([past, x], axis=2)


def by_batch(numbers: Tensor) -> Tensor:
    """One number for each sample, shaped to broadcast against scores."""
    return numbers.reshape(numbers.size, 1, 1, 1)


@dataclass(frozen=True)
class Attention:
    """Queries over keys and values, which may have fewer heads, and what is hidden from them."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    softcap: float = 0.0
    # Booleans that are true where a query sees a key, or floats to add to the scores.
    mask: Tensor | None = None
    is_causal: bool = False

    def masked(self, mask: Tensor | None) -> Self:
        """With this mask as well as its own."""
        if mask is None or self.mask is None:
            return self if mask is None else replace(self, mask=mask)
        return replace(self, mask=_combine(self.mask, mask))

    def key_places(self) -> Tensor:
        return tw.arange(self.k.shape[2])

    def within(self, first: Tensor | Dim, before: int = -1, after: int = -1) -> Self:
        """Each query sees this many keys on either side of its place, or all if it is negative.

        The first query's place among the keys is `first`.
        """
        if (before, after) == (-1, 0) and isinstance(first, int) and first == 0:
            return replace(self, is_causal=True)
        offset = first if isinstance(first, Tensor) else as_operand(first)
        ahead = self.key_places() - (tw.arange(self.q.shape[2])[:, None] + offset)
        seen = self.masked(ahead >= -before if before >= 0 else None)
        return seen.masked(ahead <= after if after >= 0 else None)

    def stages(self) -> Iterator[Tensor]:
        """The scores: as they are, capped, masked, and as weights. Fused attention has none."""
        k, _ = self._repeated()
        yield (scores := widened(self.q) @ widened(k).mT * self._scale())
        yield (scores := tw.tanh(scores / self.softcap) * self.softcap if self.softcap else scores)
        scores = scores if self.mask is None else _combine(scores, self.mask)
        if self.is_causal:
            scores = _combine(scores, tw.tril(tw.ones(scores.shape[2:], dtype=DType.BOOL)))
        yield scores
        is_blind = tw.all(scores == -tw.inf, axis=-1, keepdims=True)
        yield tw.where(is_blind, 0.0, nn.softmax(scores))

    def stage(self, number: int) -> Tensor:
        return list(self.stages())[number].astype(dtype_of(self.q))

    def result(self) -> Tensor:
        k, v = self._repeated()
        if self.softcap:
            return (list(self.stages())[-1] @ widened(v)).astype(dtype_of(self.q))
        y = nn.attention(self.q, k, v, self.mask, scale=self._scale(), causal=self.is_causal)
        return y.astype(dtype_of(self.q))

    def _scale(self) -> float:
        return 1 / math.sqrt(evaluate(self.q.shape[3], {})) if self.scale is None else self.scale

    def _repeated(self) -> tuple[Tensor, Tensor]:
        if self.q.shape[1] == self.k.shape[1]:
            return self.k, self.v
        group = self.q.shape[1] // evaluate(self.k.shape[1], {})
        return tw.repeat(self.k, group, axis=1), tw.repeat(self.v, group, axis=1)


def _combine(a: Tensor, b: Tensor) -> Tensor:
    """Two masks as one, or scores under a mask."""
    if a.dtype is DType.BOOL:
        return a & b if b.dtype is DType.BOOL else _combine(b, a)
    return tw.where(b, a, -tw.inf) if b.dtype is DType.BOOL else a + b


@operator("Attention", since=23)
def attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
) -> tuple[Tensor | None, ...]:
    expect_supported(node, "qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    dtype, is_merged = dtype_of(q), q.ndim == 3
    if is_merged:
        if not (q_num_heads and kv_num_heads):
            raise ShapeError(f"{q.type} has no axis of heads. Set q_num_heads and kv_num_heads.")
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = after(past_key, k), after(past_value, v)
    if mask is not None:
        mask = _mask_for(node, mask, k.shape[2], dtype)
    if element_type(softmax_precision) is DType.FP64:
        q = q.astype(DType.FP64)

    heads = Attention(q, k, v, scale, max(softcap, 0), mask)
    first: Tensor | Dim = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        heads = heads.masked(heads.key_places() < by_batch(lengths))
        first = by_batch(lengths) - as_operand(q.shape[2])
    heads = heads.within(first, left_window_size, 0 if is_causal else right_window_size)
    y = heads.result().astype(dtype)
    scores = heads.stage(qk_matmul_output_mode).astype(dtype) if is_wanted(node, 3) else None
    return merge_heads(y) if is_merged else y, k, v, scores


def _mask_for(node: Node, mask: Tensor, keys: Dim, dtype: DType) -> Tensor:
    """A mask that is too short hides the keys that it does not reach."""
    mask = mask.astype(dtype) if dtype_of(mask).is_integer else mask
    if not mask.ndim or not node.sizes.less(mask.shape[-1], keys):
        return mask
    widths = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
    return tw.pad(mask, widths, constant_values=False if mask.dtype is DType.BOOL else -tw.inf)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_interleaved: int) -> Tensor:
    """Turn pairs of each head's first elements by the angles of cos[batch or 1, length, pairs]."""
    (batch, heads, length, width), pairs = x.shape, cos.shape[-1]
    if not is_interleaved:
        tokens = tw.swap_dims(x, 1, 2).reshape(batch * length, heads, width)
        tables = (tw.broadcast_to(each, (batch, length, pairs)) for each in (cos, sin))
        turned = nn.rope(tokens, *(each.reshape(batch * length, pairs) for each in tables))
        return tw.swap_dims(turned.reshape(batch, length, heads, width), 1, 2)
    a, b = (widened(x[..., first : 2 * pairs : 2]) for first in (0, 1))
    cos, sin = cos[:, None], sin[:, None]
    turned = tw.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(dtype_of(x))
    turned = turned.reshape(batch, heads, length, 2 * pairs)
    return tw.concat([turned, x[..., 2 * pairs :]], axis=-1)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if x.ndim == 3 and not num_heads:
        raise ShapeError(f"{x.type} has no axis of heads. Set num_heads.")
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = cos[..., :pairs], sin[..., :pairs]
    if positions is not None:
        cos, sin = nn.embedding(cos, positions), nn.embedding(sin, positions)
    y = rotate(heads, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y
