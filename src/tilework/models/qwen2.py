"""Qwen 2 and 2.5: Llama with biases on the queries, keys and values."""

from tilework.models.base import Count
from tilework.models.decoder import MLP, Attention, Decoder, Layer, WindowedConfig


class Config(WindowedConfig, kw_only=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    # The layers below this one see everything.
    max_window_layers: int = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        window = super().window(layer)
        return window if self.use_sliding_window else None


class Qwen2(Decoder):
    model_types = ("qwen2",)
    config_type = Config

    def layer(self, config: Config, index: int) -> Layer:
        return Layer(config, Attention(config, index, bias=True), MLP(config))
