"""PyTorch's `MultiheadAttention`."""

import math

import tilework.tensor as tw
from tilework.dtypes import DType
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import plain_dtype
from tilework.nn import activations, functions, init
from tilework.nn.layers import Linear
from tilework.nn.module import Module, parameter
from tilework.tensor import Tensor
from tilework.tensor.tensor import expect_tensor


class MultiheadAttention(Module):
    """It takes [length, batch, width], or that with the `batch_first`, or [length, width].

    Unlike that of `attention`, a boolean mask is true where a key is hidden.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ArgumentError(f"{num_heads} heads cannot share {embed_dim}. Give a divisor.")
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = dropout, batch_first
        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.in_proj_weight: Tensor | None = None
        if set(widths) == {embed_dim}:
            self.in_proj_weight = init.xavier_uniform_(parameter(3 * embed_dim, embed_dim))
        else:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                init.xavier_uniform_(parameter(embed_dim, width)) for width in widths
            )
        self.in_proj_bias = parameter(3 * embed_dim) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result and the attention weights, which are computed only if something uses them."""
        if expect_tensor(query).ndim not in (2, 3):
            raise ShapeError(f"A query cannot be {query.type}. Give it 2 or 3 axes.")
        q, k, v = map(self._heads, self._project(query, key, value))
        dtype, bias = plain_dtype(q.dtype), None
        if attn_mask is not None:
            bias = _as_bias(attn_mask, dtype)
            bias = bias if bias.ndim == 2 else bias.reshape(*q.shape[:-2], *bias.shape[1:])
        if key_padding_mask is not None:
            padding = _as_bias(key_padding_mask, dtype)[..., None, None, :]
            bias = padding if bias is None else bias + padding

        is_dropping = self.training and self.dropout > 0
        weights = self._weights(q, k, bias, is_causal) if need_weights or is_dropping else None
        if weights is not None and is_dropping:
            heads = weights @ v
        else:
            heads = functions.attention(q, k, v, bias, causal=is_causal)
        merged = tw.moveaxis(heads, -2, self._length_axis(query.ndim)).reshape(query.shape)
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return self.out_proj(merged), weights if need_weights else None

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weight, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        parts = [slice(first, first + width) for first in range(0, 3 * width, width)]
        if weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key is value:
            joined = functions.linear(query, weight, bias)
            return [joined[..., part] for part in parts]
        else:
            weights = [weight[part] for part in parts]
        return [
            functions.linear(x, own, None if bias is None else bias[part])
            for x, own, part in zip((query, key, value), weights, parts, strict=True)
        ]

    def _length_axis(self, rank: int) -> int:
        return int(self.batch_first and rank == 3)

    def _heads(self, x: Tensor) -> Tensor:
        """[..., heads, length, width of a head]"""
        split = x.reshape(*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads)
        return tw.moveaxis(split, self._length_axis(x.ndim), -2)

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
        scores = q @ k.mT / math.sqrt(self.embed_dim // self.num_heads)
        scores = scores if bias is None else scores + bias
        if is_causal:
            sees = tw.tril(tw.ones(scores.shape[-2:], dtype=DType.BOOL, device=q.device))
            scores = tw.where(sees, scores, -math.inf)
        return activations.dropout(functions.softmax(scores), self.dropout, self.training)


def _as_bias(mask: Tensor, dtype: DType) -> Tensor:
    is_boolean = expect_tensor(mask).dtype is DType.BOOL
    return (tw.where(mask, -math.inf, 0.0) if is_boolean else mask).astype(dtype)
