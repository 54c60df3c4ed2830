"""PyTorch's transformer layers. Their masks are those of `MultiheadAttention`."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from tilework.ir.rules import expect_choice
from tilework.nn import activations, functions
from tilework.nn.containers import ModuleList
from tilework.nn.layers import LayerNorm, Linear
from tilework.nn.module import Module
from tilework.nn.multihead import MultiheadAttention
from tilework.tensor import Tensor

Branch: TypeAlias = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Branch] = {"relu": functions.relu, "gelu": functions.gelu}


class _Layer(Module):
    has_memory: ClassVar[bool] = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Branch = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        if not callable(activation):
            expect_choice("activation", activation, tuple(_ACTIVATIONS))
        self.dropout, self.norm_first = dropout, norm_first
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        if self.has_memory:
            self.multihead_attn = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first
            )
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        if self.has_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def _residual(self, x: Tensor, norm: Branch, branch: Branch) -> Tensor:
        x = x + self._drop(branch(norm(x) if self.norm_first else x))
        return x if self.norm_first else norm(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self._drop(self.activation(self.linear1(x))))

    def _drop(self, x: Tensor) -> Tensor:
        return activations.dropout(x, self.dropout, self.training)


def _attending(
    layer: MultiheadAttention,
    memory: Tensor | None,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Branch:
    def attend(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        return layer(x, keys, keys, padding, False, mask, is_causal=bool(is_causal))[0]

    return attend


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each with a residual and a norm."""

    def __call__(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, self.norm1, attend)
        return self._residual(x, self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to `memory` and a feed-forward network, each with a residual."""

    has_memory = True

    def __call__(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        other = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(self._residual(tgt, self.norm1, own), self.norm2, other)
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Module):
    """Copies of one layer, which each get its arguments, and then perhaps a norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def _run(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *arguments, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of an encoder layer in turn, and then perhaps a norm."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def __call__(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._run(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """Copies of a decoder layer in turn, and then perhaps a norm."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def __call__(self, tgt: Tensor, memory: Tensor, *masks: Any, **options: Any) -> Tensor:
        return self._run(tgt, memory, *masks, **options)
