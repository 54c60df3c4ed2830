"""The blocks of BERT and its descendants, over a flat batch of texts with no padding."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import msgspec

import tilework.tensor as tw
from tilework import nn
from tilework.models.base import Architecture, Count, Few, Positive, divide, wanted
from tilework.tensor import Tensor


class Texts(NamedTuple):
    """Text b is tokens[starts[b] : starts[b + 1]]."""

    tokens: Tensor
    # Each token's index within its own text.
    places: Tensor
    starts: Tensor


class Config(msgspec.Struct, kw_only=True):
    """Each architecture overrides what its transformers class names or sets differently."""

    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Few = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps)

    def projections(self, count: int) -> list[nn.Linear]:
        return [nn.Linear(self.hidden_size, self.hidden_size) for _ in range(count)]


class Scope(NamedTuple):
    """What a layer's queries see, and which tokens have one."""

    starts: Tensor
    head_width: int
    # [heads, distances], as `nn.ragged_attention` takes it.
    bias: Tensor | None
    # Each text's first token, if the layer's other results are not needed.
    rows: Tensor | None = None

    def wanted(self, x: Tensor) -> Tensor:
        return wanted(x, self.rows)

    def attend(self, x: Tensor, query: nn.Linear, key: nn.Linear, value: nn.Linear) -> Tensor:
        projected = query(self.wanted(x)), key(x), value(x)
        q, k, v = (each.reshape(each.shape[0], -1, self.head_width) for each in projected)
        query_starts = None if self.rows is None else tw.arange(q.shape[0] + 1, dtype=tw.int32)
        attended = nn.ragged_attention(q, k, v, self.starts, self.bias, query_starts=query_starts)
        return attended.reshape(q.shape[0], -1)


Layer: TypeAlias = Callable[[Tensor, Scope], Tensor]


class Embeddings(nn.Module):
    def __init__(self, config: Config, token_types: int = 0) -> None:
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(token_types, width) if token_types else None
        self.LayerNorm = config.norm()

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.word_embeddings(tokens)
        if self.token_type_embeddings:
            # Only the second text of a pair has another type.
            x = x + self.token_type_embeddings.weight[0]
        return self.LayerNorm(x + self.position_embeddings(positions))


class Encoder(Architecture):
    """Every token sees all of its own text, and nothing else."""

    # What comes before each key in a checkpoint that was saved with a head.
    prefix: str

    def __init__(self, config: Config, token_types: int = 0) -> None:
        self.width = config.hidden_size
        self.head_width = divide(config, "hidden_size", "num_attention_heads")
        # The most tokens of one text.
        self.context = config.max_position_embeddings
        self.embeddings = Embeddings(config, token_types)

    @property
    @abstractmethod
    def layers(self) -> Sequence[Layer]: ...

    def positions(self, texts: Texts) -> Tensor:
        return texts.places

    def attention_bias(self) -> Tensor | None:
        return None

    def __call__(self, texts: Texts, *, first_only: bool = False) -> Tensor:
        """The last hidden states of all tokens, or of each text's first."""
        x = self.embeddings(texts.tokens, self.positions(texts))
        scope = Scope(texts.starts, self.head_width, self.attention_bias())
        *layers, last = self.layers
        for layer in layers:
            x = layer(x, scope)
        return last(x, scope._replace(rows=texts.starts[:-1]) if first_only else scope)

    def spellings(self, key: str) -> Iterator[str]:
        # The first checkpoints came from TensorFlow, and have its names.
        old = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return iter((key, old, f"{self.prefix}.{key}", f"{self.prefix}.{old}"))
