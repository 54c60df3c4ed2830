"""Llama, and the models that share its layout, such as SmolLM2."""

from collections.abc import Sequence

import tilework.tensor as tw
from tilework import nn
from tilework.models.base import (
    Count,
    Geometry,
    LanguageModel,
    Positive,
    activation,
    divide,
    wanted,
)
from tilework.models.rope import RopeConfig, read_rotary
from tilework.nn.kv_cache import LayerCache
from tilework.tensor import Tensor

Angles = tuple[Tensor, Tensor]


class Config(RopeConfig):
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @property
    def head_width(self) -> int:
        return self.head_dim or divide(self, "hidden_size", "num_attention_heads")

    @property
    def kv_heads(self) -> int:
        if self.num_key_value_heads is not None:
            divide(self, "num_attention_heads", "num_key_value_heads")
        return self.num_key_value_heads or self.num_attention_heads


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.width = config.head_width
        hidden, bias = config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * self.width, bias)
        self.k_proj = nn.Linear(hidden, config.kv_heads * self.width, bias)
        self.v_proj = nn.Linear(hidden, config.kv_heads * self.width, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.width, hidden, bias)

    def __call__(self, x: Tensor, angles: Angles, cache: LayerCache) -> Tensor:
        tokens = x.shape[0]
        q, k, v = (
            projection(x).reshape(tokens, -1, self.width)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        attended = cache.attend(nn.rope(q, *angles), nn.rope(k, *angles), v)
        return self.o_proj(attended.reshape(tokens, -1))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(hidden, inner, config.mlp_bias)
        self.up_proj = nn.Linear(hidden, inner, config.mlp_bias)
        self.down_proj = nn.Linear(inner, hidden, config.mlp_bias)
        self.activation = activation(config.hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def __call__(self, x: Tensor, angles: Angles, cache: LayerCache, rows: Tensor | None) -> Tensor:
        x = wanted(x + self.self_attn(self.input_layernorm(x), angles, cache), rows)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [DecoderLayer(config) for _ in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary = read_rotary(config, config.head_width)

    def __call__(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[LayerCache], rows: Tensor
    ) -> Tensor:
        x = self.embed_tokens(tokens, dtype=tw.float32)
        angles = self.rotary(positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, angles, cache, rows if layer is self.layers[-1] else None)
        return self.norm(x)


class Llama(LanguageModel):
    config_type = Config
    embedding_key = "model.embed_tokens.weight"

    def __init__(self, config: Config) -> None:
        self.geometry = Geometry(
            config.max_position_embeddings,
            config.num_hidden_layers,
            config.kv_heads,
            config.head_width,
        )
        self.model = Decoder(config)
        head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head = None if config.tie_word_embeddings else head

    def __call__(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[LayerCache], rows: Tensor
    ) -> Tensor:
        return self.model(tokens, positions, caches, rows)
