"""BERT, and the models that share its architecture: MiniLM, E5, BGE and GTE among them."""

from collections.abc import Sequence
from typing import ClassVar

from tilework import nn
from tilework.models import encoder
from tilework.models.base import Count, activation
from tilework.tensor import Tensor


class Config(encoder.Config, kw_only=True):
    type_vocab_size: Count = 2


class Output(nn.Module):
    def __init__(self, config: encoder.Config, features: int) -> None:
        self.dense = nn.Linear(features, config.hidden_size)
        self.LayerNorm = config.norm()

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.self = dict(zip(("query", "key", "value"), config.projections(3), strict=True))
        self.output = Output(config, config.hidden_size)

    def __call__(self, x: Tensor, scope: encoder.Scope) -> Tensor:
        return self.output(scope.attend(x, **self.self), scope.wanted(x))


class Layer(nn.Module):
    def __init__(self, config: encoder.Config, attention: encoder.Layer) -> None:
        self.attention = attention
        self.intermediate = {"dense": nn.Linear(config.hidden_size, config.intermediate_size)}
        self.output = Output(config, config.intermediate_size)
        self.activation = activation(config.hidden_act)

    def __call__(self, x: Tensor, scope: encoder.Scope) -> Tensor:
        x = self.attention(x, scope)
        return self.output(self.activation(self.intermediate["dense"](x)), x)


class Bert(encoder.Encoder):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    config_type = Config
    prefix = "bert"

    def __init__(self, config: Config) -> None:
        super().__init__(config, config.type_vocab_size)
        layers = [Layer(config, Attention(config)) for _ in range(config.num_hidden_layers)]
        self.encoder = {"layer": layers}

    @property
    def layers(self) -> Sequence[Layer]:
        return self.encoder["layer"]
