"""Qwen 3, which normalizes each head's queries and keys."""

from collections.abc import Callable
from typing import Any

from tilework import nn
from tilework.models import qwen2
from tilework.models.base import Few
from tilework.models.decoder import MLP, Attention, Decoder, Layer
from tilework.tensor import Tensor


class Config(qwen2.Config, kw_only=True):
    head_dim: Few | None = 128
    attention_bias: bool = False


class Qwen3(Decoder):
    model_types = ("qwen3",)
    config_type = Config

    def layer(self, config: Config, index: int) -> Layer:
        bias = config.attention_bias
        attention = Attention(config, index, bias=bias, output_bias=bias, head_norm=nn.RMSNorm)
        return Layer(config, attention, self.mlp(config, index))

    def mlp(self, config: Any, index: int) -> Callable[[Tensor], Tensor]:
        return MLP(config)
