"""Llama 1 to 3, and the models that share its layout, such as SmolLM2."""

from tilework.models import decoder
from tilework.models.decoder import MLP, Attention, Decoder, Layer


class Config(decoder.Config, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class Llama(Decoder):
    model_types = ("llama",)
    config_type = Config

    def layer(self, config: Config, index: int) -> Layer:
        bias = config.attention_bias
        attention = Attention(config, index, bias=bias, output_bias=bias)
        return Layer(config, attention, MLP(config, bias=config.mlp_bias))
