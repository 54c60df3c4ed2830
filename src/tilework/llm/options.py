"""What a user may ask of a model, and the checks on it."""

import math
import numbers
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, cast

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ops import DEFAULT_VARIANT, OperationRegistry

# Is given a stage's name, and the part of it that is done if that is known.
Progress: TypeAlias = Callable[[str, float | None], None]


KV_DTYPES = (DType.FP32, DType.FP16, DType.BF16)


def check_variant(variant: str) -> None:
    # A warm start with the default must not import the kernel library.
    if variant == DEFAULT_VARIANT:
        return
    registry = OperationRegistry.instance()
    known = {entry.variant for entry in registry.entries()}
    names = sorted(known.union(meta.variant for meta in registry.fused()))
    if variant not in names:
        raise ArgumentError(f"Unknown variant {variant!r}. Use one of {', '.join(names)}.")


def parse_kv_dtype(kv_dtype: DType | str | None) -> DType | None:
    if kv_dtype is None:
        return None
    if (dtype := DType.parse(str(kv_dtype))) not in KV_DTYPES:
        names = ", ".join(map(str, KV_DTYPES))
        raise ArgumentError(f"The KV cache cannot hold {dtype}. Use one of {names}.")
    return dtype


def check_integer(name: str, value: Any, least: float, most: float = math.inf) -> int:
    """The value as Python's own integer, since NumPy's wrap in arithmetic."""
    if not (_is_number(value, numbers.Integral) and least <= value <= most):
        bounds = f"{least} up" if most == math.inf else f"{least} to {most}"
        raise ArgumentError(f"{name} is {value!r}. Use a whole number from {bounds}.")
    return int(value)


def _is_number(value: object, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


@dataclass(frozen=True)
class Sampling:
    """How a request's next token is chosen. The noise depends only on the seed and the position."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class GenerationArguments(TypedDict, total=False):
    """The fields of `GenerationOptions`, as keyword arguments."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


@dataclass(frozen=True)
class GenerationOptions:
    # Generation also ends when the context is full.
    max_tokens: int = 256
    # 0 always takes the likeliest token.
    temperature: float = 0.0
    # Sample among this many of the likeliest tokens; 0 or None for all.
    top_k: int | None = None
    # Sample among the fewest likeliest tokens whose probabilities add up to this.
    top_p: float = 1.0
    # None draws a new one for each prompt.
    seed: int | None = None
    # The text ends before the first of these.
    stop: str | Sequence[str] | None = None
    # Go on past the model's end tokens.
    ignore_eos: bool = False

    @classmethod
    def parse(cls, arguments: GenerationArguments) -> "GenerationOptions":
        known = GenerationArguments.__annotations__
        for name in arguments.keys() - known.keys():
            raise ArgumentError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
        return cls(**arguments)

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_tokens", check_integer("max_tokens", self.max_tokens, 0))
        if not (_is_number(self.temperature) and 0 <= self.temperature <= DType.FP32.max):
            raise ArgumentError(
                f"temperature is {self.temperature!r}. Use 0 for greedy, or a positive number."
            )
        if self.top_k is not None:
            check_integer("top_k", self.top_k, 0, DType.INT32.max)
        if not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise ArgumentError(f"top_p is {self.top_p!r}. Use a number above 0, up to 1 for all.")
        if self.seed is not None:
            check_integer("seed", self.seed, DType.INT64.min, DType.INT64.max)
        if not all(isinstance(stop, str) and stop for stop in self.stops()):
            raise ArgumentError(
                f"stop is {self.stop!r}. Use a non-empty string, or a list of them."
            )
        if self.ignore_eos not in (False, True):
            raise ArgumentError(f"ignore_eos is {self.ignore_eos!r}. Use True or False.")

    def stops(self) -> tuple[str, ...]:
        if self.stop is None:
            return ()
        is_many = isinstance(self.stop, Collection) and not isinstance(self.stop, str)
        return tuple(self.stop) if is_many else (cast(str, self.stop),)

    def sampling(self) -> Sampling:
        seed = int.from_bytes(os.urandom(7)) if self.seed is None else self.seed
        return Sampling(self.temperature, self.top_k or 0, self.top_p, seed)
