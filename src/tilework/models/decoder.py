"""The blocks of Llama and its descendants. An architecture says how to put a layer together."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import tilework.tensor as tw
from tilework import nn
from tilework.errors import FormatError, UnsupportedError
from tilework.models.base import (
    Count,
    Few,
    Geometry,
    LanguageModel,
    Positive,
    activation,
    divide,
    wanted,
)
from tilework.models.rope import RopeConfig, read_rope
from tilework.nn.kv_cache import Attender
from tilework.nn.rotary import Rotary
from tilework.tensor import Tensor

Angles: TypeAlias = tuple[Tensor, Tensor]
SLIDING, FULL = "sliding_attention", "full_attention"


class Config(RopeConfig, kw_only=True):
    """Each architecture overrides the defaults in which its transformers class differs."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Few = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Few | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False

    @property
    def head_width(self) -> int:
        return self.head_dim or divide(self, "hidden_size", "num_attention_heads")

    @property
    def kv_heads(self) -> int:
        if self.num_key_value_heads is not None:
            divide(self, "num_attention_heads", "num_key_value_heads")
        return self.num_key_value_heads or self.num_attention_heads

    def window(self, layer: int) -> int | None:
        """How many tokens a query sees, itself included, if not all."""
        return None


class WindowedConfig(Config, kw_only=True):
    """Some layers see only the latest tokens: those that `layer_types` names, or else by a rule."""

    sliding_window: Count | None = 4096
    layer_types: list[str] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return True

    def layer_type(self, layer: int) -> str:
        if self.layer_types is None:
            return SLIDING if self.slides_by_default(layer) else FULL
        if len(self.layer_types) != self.num_hidden_layers:
            raise FormatError(
                f"The config has {len(self.layer_types)} layer_types, but num_hidden_layers is "
                f"{self.num_hidden_layers}. Correct config.json."
            )
        if (kind := self.layer_types[layer]) not in (SLIDING, FULL):
            raise UnsupportedError(
                f"The config's layer_types has {kind!r}. "
                f"Choose a model whose layers are {FULL} or {SLIDING}."
            )
        return kind

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_type(layer) == SLIDING else None


class Attention(nn.Module):
    def __init__(
        self,
        config: Config,
        layer: int,
        *,
        bias: bool = False,
        output_bias: bool = False,
        head_norm: type[nn.RMSNorm] | None = None,
        scale: float | None = None,
    ) -> None:
        hidden, width = config.hidden_size, config.head_width
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * width, bias)
        self.k_proj = nn.Linear(hidden, config.kv_heads * width, bias)
        self.v_proj = nn.Linear(hidden, config.kv_heads * width, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * width, hidden, output_bias)
        self.q_norm = head_norm(width, config.rms_norm_eps) if head_norm else None
        self.k_norm = head_norm(width, config.rms_norm_eps) if head_norm else None
        self.width, self.scale, self.window = width, scale, config.window(layer)

    def __call__(self, x: Tensor, angles: Angles, cache: Attender) -> Tensor:
        tokens = x.shape[0]
        q, k, v = (
            projection(x).reshape(tokens, -1, self.width)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = nn.rope(q, *angles), nn.rope(k, *angles)
        attended = cache.attend(q, k, v, scale=self.scale, window=self.window)
        return self.o_proj(attended.reshape(tokens, -1))


class MLP(nn.Module):
    def __init__(self, config: Config, *, bias: bool = False) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(hidden, inner, bias)
        self.up_proj = nn.Linear(hidden, inner, bias)
        self.down_proj = nn.Linear(inner, hidden, bias)
        self.activation = activation(config.hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(
        self,
        config: Config,
        attention: Attention,
        mlp: Callable[[Tensor], Tensor],
        norm: type[nn.RMSNorm] = nn.RMSNorm,
    ) -> None:
        self.input_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: Tensor, angles: Angles, cache: Attender, rows: Tensor | None) -> Tensor:
        x = wanted(x + self.self_attn(self.input_layernorm(x), angles, cache), rows)
        return x + self.mlp(self.post_attention_layernorm(x))


class Stack(nn.Module):
    def __init__(self, config: Config, layers: list[Layer], norm: type[nn.RMSNorm]) -> None:
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = layers
        self.norm = norm(config.hidden_size, config.rms_norm_eps)


class Decoder(LanguageModel):
    embedding_key = "model.embed_tokens.weight"
    norm_type: ClassVar[type[nn.RMSNorm]] = nn.RMSNorm

    def __init__(self, config: Config, *, extended: bool = False) -> None:
        layers, width = range(config.num_hidden_layers), config.head_width
        ropes = [read_rope(config, layer, width, extended=extended) for layer in layers]
        context = min(rope.context for rope in ropes)
        self.geometry = Geometry(context, len(layers), config.kv_heads, width)
        self.rotaries: Sequence[Rotary] = tuple(rope.rotary for rope in ropes)
        self.model = Stack(config, [self.layer(config, layer) for layer in layers], self.norm_type)
        head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head = None if config.tie_word_embeddings else head

    @abstractmethod
    def layer(self, config: Any, index: int) -> Layer:
        """One layer, built from this architecture's `config_type`."""

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.embed_tokens(tokens, dtype=tw.float32)

    def __call__(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Attender], rows: Tensor
    ) -> Tensor:
        x, layers = self.embed(tokens), self.model.layers
        angles = {rotary: rotary(positions) for rotary in dict.fromkeys(self.rotaries)}
        for layer, rotary, cache in zip(layers, self.rotaries, caches, strict=True):
            x = self.run(layer, x, angles[rotary], cache, rows if layer is layers[-1] else None)
        return self.model.norm(x)
