"""Low-rank adapters beside a model's linear layers.

They are never merged into the weights, which would round most of a small change away again if
those are narrow.
"""

from collections.abc import Mapping

from tilework import nn
from tilework.dtypes import DType
from tilework.errors import FormatError, UnsupportedError
from tilework.formats.adapters import Scaling
from tilework.formats.stored import StoredTensor
from tilework.formats.text_files import REPAIR
from tilework.models.base import LanguageModel
from tilework.tensor import Tensor

DOWN, UP = ".lora_A.weight", ".lora_B.weight"


class AdaptedLinear(nn.Linear):
    """Its parameters have the names that PEFT gives them."""

    def __init__(self, layer: nn.Linear, rank: int, scale: float) -> None:
        vars(self).update(vars(layer))
        self.lora_A = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, layer.out_features, bias=False)
        self.scale = scale

    def __call__(self, x: Tensor, *, dtype: DType | None = None) -> Tensor:
        return super().__call__(x, dtype=dtype) + self.lora_B(self.lora_A(x) * self.scale)


def projections(model: LanguageModel) -> dict[str, str]:
    """The layers that can be adapted, each with the name that it has in transformers.

    Several have the same one there if they are parts of a fused projection.
    """
    names = {}
    for name, layer in model.named_modules().items():
        if isinstance(layer, nn.Linear) and layer is not model.lm_head:
            (key,) = model.saved_as(f"{name}.weight", (layer.out_features, layer.in_features)).keys
            names[name] = key.removesuffix(".weight")
    return names


def adapt(model: LanguageModel, ranks: Mapping[str, int], scaling: Scaling) -> None:
    """Put an adapter beside each of these layers. Their parameters have yet to be loaded."""
    modules, saved = model.named_modules(), projections(model)
    for name, rank in ranks.items():
        parent, _, attribute = name.rpartition(".")
        layer = getattr(modules[parent], attribute)
        adapted = AdaptedLinear(layer, rank, scaling.factor(saved[name], rank))
        setattr(modules[parent], attribute, adapted)


def stored_ranks(model: LanguageModel, tensors: Mapping[str, StoredTensor]) -> dict[str, int]:
    """The layers that a checkpoint has adapters for. None of its adapters may go unused."""
    ranks, unused = {}, {key for key in tensors if ".lora_" in key}
    for name, saved in projections(model).items():
        for spelling in (*model.spellings(name), *model.spellings(saved)):
            if down := tensors.get(spelling + DOWN):
                if len(down.shape) != 2 or 0 in down.shape:
                    raise FormatError(f"{down.key} in {down.path} is not a matrix. {REPAIR}")
                ranks[name] = down.shape[0]
                unused -= {spelling + DOWN, spelling + UP}
    if unused := {key for key in unused if not model.is_foreign(key)}:
        raise UnsupportedError(
            f"The adapter has {min(unused)}, but only the projections in this model's layers can "
            "be adapted. Check that it is for this model, or merge it into its model with PEFT."
        )
    return ranks
