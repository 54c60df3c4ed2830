"""Phi-3 and Phi-4. Their fused projections are split as they load, and then run as Llama's do."""

from collections.abc import Iterator
from typing import Any

from tilework.models import decoder
from tilework.models.base import Count, Positive
from tilework.models.decoder import MLP, Attention, Decoder, Layer
from tilework.models.lora import DOWN, UP
from tilework.models.sources import Source


class Config(decoder.Config, kw_only=True):
    rotates_partly = True

    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def rope_settings(self, layer: int) -> dict[str, Any]:
        settings = super().rope_settings(layer)
        # The first checkpoints gave longrope these names.
        if settings.get("rope_type", settings.get("type")) in ("su", "yarn"):
            settings["rope_type"] = "longrope"
        return settings


class Phi3(Decoder):
    model_types = ("phi3",)
    config_type = Config

    def __init__(self, config: Config, *, extended: bool = False) -> None:
        super().__init__(config, extended=extended)
        queries = config.num_attention_heads * config.head_width
        keys, inner = config.kv_heads * config.head_width, config.intermediate_size
        # The rows of each part of a fused projection, in order.
        self._fused = {
            "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
            "gate_up_proj": {"gate_proj": inner, "up_proj": inner},
        }

    def layer(self, config: Config, index: int) -> Layer:
        return Layer(config, Attention(config, index), MLP(config))

    def sources(self, name: str, shape: tuple[int, ...]) -> Iterator[Source]:
        yield from super().sources(name, shape)
        for whole, parts in self._fused.items():
            start = 0
            for part, rows in parts.items():
                if name.endswith(f".{part}{DOWN}"):
                    yield Source([name.replace(part, whole)], shape)
                elif name.endswith((f".{part}.weight", f".{part}{UP}")):
                    stored = sum(parts.values()), shape[1]
                    yield Source([name.replace(part, whole)], stored, slice(start, start + rows))
                start += rows
