"""Gemma 3's language model, alone or out of a checkpoint that also sees images."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

import tilework.tensor as tw
from tilework import nn
from tilework.models import decoder
from tilework.models.base import Count, Few, Positive, wanted
from tilework.models.decoder import MLP, SLIDING, Angles, Attention, Decoder, WindowedConfig
from tilework.nn.kv_cache import Attender
from tilework.tensor import Tensor


class Config(WindowedConfig, kw_only=True):
    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Few = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Few | None = 256
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    # By layer type.
    rope_parameters: dict[str, dict[str, Any] | None] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope_settings(self, layer: int) -> dict[str, Any]:
        kind = self.layer_type(layer)
        own = (self.rope_parameters or {}).get(kind) or {}
        if kind == SLIDING:
            return {"rope_theta": self.rope_local_base_freq, **own}
        return {"rope_theta": self.rope_theta, **own, **(self.rope_scaling or {})}


class Norm(nn.RMSNorm):
    """Its weight is stored less one."""

    def __call__(self, x: Tensor) -> Tensor:
        assert self.weight is not None and self.eps is not None
        return nn.rms_norm(x, self.weight.astype(tw.float32) + 1, eps=self.eps)


class Layer(decoder.Layer):
    """Both halves are normalized on the way out, as well as on the way in."""

    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__(config, attention, MLP(config), Norm)
        self.pre_feedforward_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = Norm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, x: Tensor, angles: Angles, cache: Attender, rows: Tensor | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), angles, cache)
        x = wanted(x + self.post_attention_layernorm(attended), rows)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma3(Decoder):
    model_types = ("gemma3_text",)
    config_type: ClassVar[type[Any]] = Config
    norm_type = Norm

    def __init__(self, config: Config, *, extended: bool = False) -> None:
        super().__init__(config, extended=extended)
        self.embedding_scale: float = config.hidden_size**0.5
        self.logit_cap = config.final_logit_softcapping

    def layer(self, config: Config, index: int) -> Layer:
        bias, scale = config.attention_bias, config.query_pre_attn_scalar**-0.5
        attention = Attention(
            config, index, bias=bias, output_bias=bias, head_norm=Norm, scale=scale
        )
        return Layer(config, attention)

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.embedding_scale


class MultimodalConfig(msgspec.Struct):
    text_config: Config = msgspec.field(default_factory=Config)
    tie_word_embeddings: bool = True


class MultimodalGemma3(Gemma3):
    model_types = ("gemma3",)
    config_type = MultimodalConfig
    foreign_parts = ("vision_tower.", "multi_modal_projector.")

    def __init__(self, config: MultimodalConfig, *, extended: bool = False) -> None:
        # transformers gives this model an output layer of its own, which caps nothing.
        text = msgspec.structs.replace(
            config.text_config,
            tie_word_embeddings=config.tie_word_embeddings,
            final_logit_softcapping=None,
        )
        super().__init__(text, extended=extended)

    def spellings(self, key: str) -> Iterator[str]:
        yield key
        yield f"language_model.{key}"
        yield self.saved_spelling(key)

    def saved_spelling(self, key: str) -> str:
        return key.replace("model.", "model.language_model.", 1)
