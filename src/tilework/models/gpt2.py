"""GPT-2."""

from collections.abc import Sequence

import msgspec

import tilework.tensor as tw
from tilework import nn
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
from tilework.nn.kv_cache import Attender
from tilework.tensor import Tensor


class Config(msgspec.Struct):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_inner: Count | None = None
    n_layer: Few = 12
    n_head: Count = 12
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @property
    def head_width(self) -> int:
        return divide(self, "n_embd", "n_head")


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.width = config.head_width
        self.scale = self.width**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.scale /= layer + 1

    def __call__(self, x: Tensor, cache: Attender) -> Tensor:
        qkv = self.c_attn(x).reshape(x.shape[0], 3, -1, self.width)
        attended = cache.attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], scale=self.scale)
        return self.c_proj(attended.reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = nn.Linear(config.n_embd, inner)
        self.c_proj = nn.Linear(inner, config.n_embd)
        self.activation = activation(config.activation_function)

    def __call__(self, x: Tensor) -> Tensor:
        return self.c_proj(self.activation(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)

    def __call__(self, x: Tensor, cache: Attender, rows: Tensor | None) -> Tensor:
        x = wanted(x + self.attn(self.ln_1(x), cache), rows)
        return x + self.mlp(self.ln_2(x))


class Stack(nn.Module):
    def __init__(self, config: Config) -> None:
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.h = [Block(config, layer) for layer in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)


class GPT2(LanguageModel):
    model_types = ("gpt2",)
    config_type = Config
    embedding_key = "transformer.wte.weight"
    unquantized_keys = ("transformer.wpe.weight",)
    transposed_keys = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")

    def __init__(self, config: Config, *, extended: bool = False) -> None:
        self.geometry = Geometry(
            config.n_positions, config.n_layer, config.n_head, config.head_width
        )
        self.transformer = Stack(config)
        head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.lm_head = None if config.tie_word_embeddings else head

    def __call__(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Attender], rows: Tensor
    ) -> Tensor:
        stack = self.transformer
        x = stack.wte(tokens, dtype=tw.float32) + stack.wpe(positions, dtype=tw.float32)
        for block, cache in zip(stack.h, caches, strict=True):
            x = self.run(block, x, cache, rows if block is stack.h[-1] else None)
        return stack.ln_f(x)
