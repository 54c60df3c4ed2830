"""Mistral and Ministral: Llama with a sliding window."""

from tilework.models.base import Count
from tilework.models.decoder import MLP, Attention, Decoder, Layer, WindowedConfig


class Config(WindowedConfig, kw_only=True):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


class Mistral(Decoder):
    model_types = ("mistral", "ministral")
    config_type = Config

    def layer(self, config: Config, index: int) -> Layer:
        return Layer(config, Attention(config, index), MLP(config))
