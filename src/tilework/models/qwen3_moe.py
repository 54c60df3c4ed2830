"""Qwen 3 with a mixture of experts in place of each MLP."""

from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec

import tilework.tensor as tw
from tilework import nn
from tilework.errors import FormatError
from tilework.models import qwen3
from tilework.models.base import MOST_FEW, Count, Few, activation
from tilework.models.sources import Source
from tilework.nn.experts import Experts, choose_experts
from tilework.tensor import Tensor

_Experts = Annotated[int, msgspec.Meta(ge=0, le=MOST_FEW)]


class Config(qwen3.Config, kw_only=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Few = 24
    num_key_value_heads: Count | None = 4
    head_dim: Few | None = None
    moe_intermediate_size: Count = 768
    num_experts: _Experts = 128
    # What newer versions of transformers call `num_experts`.
    num_local_experts: _Experts | None = None
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @property
    def experts(self) -> int:
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        return self.experts > 0 and not is_dense

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Mixture(nn.Module):
    def __init__(self, config: Config) -> None:
        hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.experts
        self.chosen, self.renormalizes = config.num_experts_per_tok, config.norm_topk_prob
        if self.chosen > count:
            raise FormatError(
                f"The config's num_experts_per_tok ({self.chosen}) is more than its {count} "
                "experts. Correct config.json."
            )
        self.gate = nn.Linear(hidden, count, bias=False)
        self.experts = Experts(count, hidden, inner, activation(config.hidden_act))

    def __call__(self, x: Tensor) -> Tensor:
        scores = self.gate(x)
        choices = choose_experts(scores, self.chosen)
        if self.renormalizes:
            shares = nn.softmax(tw.take_along_axis(scores, choices, axis=1))
        else:
            shares = tw.take_along_axis(nn.softmax(scores), choices, axis=1)
        return self.experts(x, choices, shares)


class Qwen3Moe(qwen3.Qwen3):
    model_types = ("qwen3_moe",)
    config_type = Config
    # A router's small error would send a token to other experts.
    unquantized_keys = (".mlp.gate.weight",)

    def __init__(self, config: Config, *, extended: bool = False) -> None:
        super().__init__(config, extended=extended)
        self.experts = config.experts

    def mlp(self, config: Config, index: int) -> Callable[[Tensor], Tensor]:
        return Mixture(config) if config.has_experts(index) else super().mlp(config, index)

    def sources(self, name: str, shape: tuple[int, ...]) -> Iterator[Source]:
        yield from super().sources(name, shape)
        prefix, _, projection = name.removesuffix(".weight").rpartition(".")
        if not prefix.endswith(".experts"):
            return
        count, rows, columns = self.experts, shape[0] // self.experts, shape[1]
        yield Source([name], (count, rows, columns))
        if projection == "down_proj":
            yield Source([f"{prefix}.down_proj"], (count, rows, columns))
        else:
            half = slice(rows) if projection == "gate_proj" else slice(rows, None)
            yield Source([f"{prefix}.gate_up_proj"], (count, 2 * rows, columns), half)
        yield Source([f"{prefix}.{e}.{projection}.weight" for e in range(count)], (rows, columns))
