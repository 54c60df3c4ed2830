"""MPNet: RoBERTa, with a learned bias for the distance from each query to each key."""

from collections.abc import Sequence

import numpy as np

import tilework.tensor as tw
from tilework import nn
from tilework.dtypes import Array
from tilework.models import bert, encoder
from tilework.models.base import Count
from tilework.models.encoder import Texts
from tilework.models.roberta import positions_after
from tilework.tensor import Tensor

# transformers takes neither from the config.
_PADDING = 1
# The least distance in each bucket: from 8 on there are two for each doubling.
_BUCKET_EDGES = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


class Config(encoder.Config, kw_only=True):
    vocab_size: Count = 30527
    relative_attention_num_buckets: Count = 32


def _buckets(length: int) -> Array:
    """For each distance within a text. Keys that follow the query have a second set of buckets."""
    distances = np.arange(1 - length, length)
    buckets = np.searchsorted(_BUCKET_EDGES, abs(distances), side="right") - 1
    return (buckets + (distances > 0) * len(_BUCKET_EDGES)).astype(np.int32)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.attn = dict(zip("qkvo", config.projections(4), strict=True))
        self.LayerNorm = config.norm()

    def __call__(self, x: Tensor, scope: encoder.Scope) -> Tensor:
        *qkv, output = self.attn.values()
        return self.LayerNorm(output(scope.attend(x, *qkv)) + scope.wanted(x))


class Stack(nn.Module):
    def __init__(self, config: Config) -> None:
        layers, heads = range(config.num_hidden_layers), config.num_attention_heads
        self.layer = [bert.Layer(config, Attention(config)) for _ in layers]
        self.relative_attention_bias = nn.Embedding(config.relative_attention_num_buckets, heads)


class MPNet(encoder.Encoder):
    model_types = ("mpnet",)
    config_type = Config
    prefix = "mpnet"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.context -= _PADDING + 1
        self.encoder = Stack(config)

    @property
    def layers(self) -> Sequence[bert.Layer]:
        return self.encoder.layer

    def positions(self, texts: Texts) -> Tensor:
        return positions_after(_PADDING, texts)

    def attention_bias(self) -> Tensor:
        return self.encoder.relative_attention_bias(tw.asarray(_buckets(self.context))).T
