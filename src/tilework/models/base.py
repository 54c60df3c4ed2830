"""What every architecture provides, and the settings that they share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec

import tilework.tensor as tw
from tilework import nn
from tilework.errors import FormatError, UnsupportedError
from tilework.models.sources import Source
from tilework.nn.kv_cache import Attender
from tilework.tensor import Tensor

MOST_COUNT, MOST_FEW = (1 << 31) - 1, 4096
Count = Annotated[int, msgspec.Meta(gt=0, le=MOST_COUNT)]
# Of layers or experts, or a head's width: building a model takes time for each.
Few = Annotated[int, msgspec.Meta(gt=0, le=MOST_FEW)]
# Within the range of FP32.
Positive = Annotated[float, msgspec.Meta(ge=1e-37, le=1e38)]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": nn.silu,
    "swish": nn.silu,
    "relu": nn.relu,
    "gelu": nn.gelu,
    "gelu_new": functools.partial(nn.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(nn.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Geometry:
    """The sizes that shape a model's KV cache."""

    context: int
    layers: int
    kv_heads: int
    head_width: int


class Architecture(nn.Module, ABC):
    """A module whose parameters a checkpoint holds."""

    # The values of `model_type` in config.json that this class runs. The catalog finds it by them.
    model_types: ClassVar[tuple[str, ...]] = ()
    # The struct that config.json is read as, with transformers' names and defaults.
    config_type: ClassVar[type[Any]]
    # The endings of the keys of the matrices that checkpoints hold as [inputs, outputs].
    transposed_keys: ClassVar[tuple[str, ...]] = ()
    # What the keys hold of the parts of a checkpoint that are not run, such as a vision tower.
    foreign_parts: ClassVar[tuple[str, ...]] = ()

    def is_foreign(self, key: str) -> bool:
        return any(part in key for part in self.foreign_parts)

    def spellings(self, key: str) -> Iterator[str]:
        """What a checkpoint may call a tensor."""
        yield key

    def saved_spelling(self, key: str) -> str:
        """The one of those that transformers' modules go by."""
        return key

    def sources(self, name: str, shape: tuple[int, ...]) -> Iterator[Source]:
        """The ways in which a checkpoint may hold a parameter.

        The first is as one tensor, and the last is as transformers saves it.
        """
        yield Source([name], shape, is_transposed=name.endswith(self.transposed_keys))

    def saved_as(self, name: str, shape: tuple[int, ...]) -> Source:
        return [*self.sources(name, shape)][-1]


class LanguageModel(Architecture):
    """A decoder over a flat batch of tokens. Its activations are FP32, whatever its weights are."""

    # The parameter that embeds tokens, and that is also the output layer if `lm_head` is None.
    embedding_key: ClassVar[str]
    # The endings of the keys of the matrices that keep the checkpoint's type in every mode.
    unquantized_keys: ClassVar[tuple[str, ...]] = ()

    geometry: Geometry
    lm_head: nn.Linear | None
    logit_cap: float | None = None
    # Whether a gradient runs each layer again, rather than keep the layer's activations.
    recomputes = False

    @abstractmethod
    def __init__(self, config: Any, *, extended: bool = False) -> None:
        """If the model has a second form for long contexts, `extended` chooses it."""

    @abstractmethod
    def __call__(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Attender], rows: Tensor
    ) -> Tensor:
        """The last hidden states [R, width] of tokens[rows], which the output layer takes."""

    @property
    def output_key(self) -> str:
        return self.embedding_key if self.lm_head is None else "lm_head.weight"

    def spellings(self, key: str) -> Iterator[str]:
        """A checkpoint that was saved without a head lacks the first part."""
        yield key
        yield key.partition(".")[2]

    def run(self, layer: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return (tw.recompute(layer) if self.recomputes else layer)(*arguments)

    def capped(self, logits: Tensor) -> Tensor:
        """The model's logits, from the result of its output layer."""
        cap = self.logit_cap
        return logits if cap is None else tw.tanh(logits / cap) * cap


def wanted(x: Tensor, rows: Tensor | None) -> Tensor:
    """Past the last layer's attention, only the rows that give a result are worth computing."""
    return x if rows is None else tw.take(x, rows, axis=0)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(
            f"The config asks for the activation {name!r}. "
            f"Choose a model that uses one of {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def divide(config: object, whole: str, parts: str) -> int:
    """The quotient of two settings, which must be exact."""
    quotient, remainder = divmod(getattr(config, whole), getattr(config, parts))
    if remainder:
        raise FormatError(
            f"The config's {whole} ({getattr(config, whole)}) is not a multiple of its {parts} "
            f"({getattr(config, parts)}). Correct config.json."
        )
    return int(quotient)
