"""DistilBERT: BERT under other names, without token types."""

from collections.abc import Sequence

from msgspec import field

from tilework import nn
from tilework.models import encoder
from tilework.models.base import Count, Few, activation
from tilework.tensor import Tensor


class Config(encoder.Config, kw_only=True):
    hidden_size: Count = field(default=768, name="dim")
    intermediate_size: Count = field(default=3072, name="hidden_dim")
    num_hidden_layers: Few = field(default=6, name="n_layers")
    num_attention_heads: Count = field(default=12, name="n_heads")
    hidden_act: str = field(default="gelu", name="activation")

    def norm(self) -> nn.LayerNorm:
        """It has no setting for epsilon."""
        return nn.LayerNorm(self.hidden_size, 1e-12)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        names = ("q_lin", "k_lin", "v_lin", "out_lin")
        self.attention = dict(zip(names, config.projections(4), strict=True))
        self.sa_layer_norm = config.norm()
        self.ffn = {"lin1": nn.Linear(hidden, inner), "lin2": nn.Linear(inner, hidden)}
        self.output_layer_norm = config.norm()
        self.activation = activation(config.hidden_act)

    def __call__(self, x: Tensor, scope: encoder.Scope) -> Tensor:
        (*qkv, output), (up, down) = self.attention.values(), self.ffn.values()
        x = self.sa_layer_norm(output(scope.attend(x, *qkv)) + scope.wanted(x))
        return self.output_layer_norm(down(self.activation(up(x))) + x)


class DistilBert(encoder.Encoder):
    model_types = ("distilbert",)
    config_type = Config
    prefix = "distilbert"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.transformer = {"layer": [Layer(config) for _ in range(config.num_hidden_layers)]}

    @property
    def layers(self) -> Sequence[Layer]:
        return self.transformer["layer"]
