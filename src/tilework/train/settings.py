"""All the choices that decide what a run learns, and the checks on them."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from tilework.errors import ArgumentError
from tilework.llm.modes import parse_weights
from tilework.llm.options import check_flag, check_integer

SCHEDULES = ("cosine", "linear", "constant")
PRECISIONS = ("fp32", "bf16")


class Arguments(TypedDict, total=False):
    """The fields of `Settings`, as keyword arguments. `None` leaves the default."""

    lora: bool | None
    rank: int | None
    alpha: float | None
    targets: Sequence[str] | None
    weights: str | None
    precision: str | None
    epochs: float | None
    steps: int | None
    batch_size: int | None
    accumulate: int | None
    learning_rate: float | None
    warmup: int | None
    schedule: str | None
    weight_decay: float | None
    clip: float | None
    max_length: int | None
    held_out: float | None
    seed: int | None


@dataclass(frozen=True)
class Settings:
    """The options of a fine-tuning run, named as `tilework finetune` names them."""

    lora: bool = False
    rank: int = 16
    # The adapter's product is scaled by alpha / rank. By default it is twice the rank.
    alpha: float | None = None
    # The last parts of the names of the layers to adapt. By default, all the projections.
    targets: tuple[str, ...] | None = None
    # How the frozen weights under an adapter are held, as for `llm.load`.
    weights: str = "auto"
    precision: str = "fp32"
    epochs: float = 3.0
    # Overrides `epochs`.
    steps: int | None = None
    # The mean number of texts in a batch. By default 8, or fewer if epochs would be short.
    batch_size: int | None = None
    # The batches of one step.
    accumulate: int = 1
    learning_rate: float = 5e-5
    # In steps. By default, a twentieth of them.
    warmup: int | None = None
    schedule: str = "cosine"
    weight_decay: float = 0.0
    # The largest norm of all gradients together, or 0 for any.
    clip: float = 1.0
    # By default 2,048 tokens, or the model's context if that is shorter.
    max_length: int | None = None
    # A share of the lines. By default a tenth, up to 100 of them.
    held_out: float | None = None
    seed: int = 0


_LORA_RATE = 3e-4
_LORA_ONLY = ("rank", "alpha", "targets", "weights")
# The least value of each.
_INTEGERS = {
    "rank": 1,
    "steps": 1,
    "batch_size": 1,
    "accumulate": 1,
    "warmup": 0,
    "max_length": 2,
    "seed": 0,
}
_POSITIVE = math.ulp(0), math.inf, "a positive number"
_NOT_NEGATIVE = 0, math.inf, "a positive number, or 0 for none"
# The least value, the bound above, and how to say so.
_NUMBERS = {
    "alpha": _POSITIVE,
    # Each is laid out before the run, to count its steps.
    "epochs": (math.ulp(0), 10_000, "a positive number below 10,000, or give steps"),
    "learning_rate": _POSITIVE,
    "weight_decay": _NOT_NEGATIVE,
    "clip": _NOT_NEGATIVE,
    "held_out": (0, 1, "a share of the lines, from 0 to below 1"),
}
_CHOICES = {"precision": PRECISIONS, "schedule": SCHEDULES}


def parse_settings(arguments: Arguments) -> Settings:
    given = {name: _parse(name, value) for name, value in arguments.items() if value is not None}
    if "steps" in given and "epochs" in given:
        raise ArgumentError("Both steps and epochs are given. Leave one out.")
    if given.get("lora"):
        rank = given.get("rank", Settings.rank)
        return Settings(**{"learning_rate": _LORA_RATE, "alpha": 2.0 * rank} | given)
    for name in _LORA_ONLY:
        if given.get(name, "auto") != "auto":
            raise ArgumentError(
                f"{name} is only for LoRA: full fine-tuning trains all weights, in FP32. "
                f"Ask for lora, or leave {name} out."
            )
    return Settings(**given)


def _parse(name: str, value: Any) -> Any:
    if name in _INTEGERS:
        return check_integer(name, value, _INTEGERS[name], 2**63 - 1)
    if name in _NUMBERS:
        least, bound, remedy = _NUMBERS[name]
        if not (isinstance(value, numbers.Real) and least <= float(value) < bound):
            raise ArgumentError(f"{name} is {value!r}. Use {remedy}.")
        return float(value)
    if name in _CHOICES:
        if (choice := str(value).lower()) not in _CHOICES[name]:
            raise ArgumentError(f"{name} is {value!r}. Use one of {', '.join(_CHOICES[name])}.")
        return choice
    match name:
        case "lora":
            check_flag(name, value)
            return bool(value)
        case "weights":
            return parse_weights(value)
        case "targets":
            lists = value if isinstance(value, list | tuple | set) else [value]
            return tuple(sorted({x.strip() for names in lists for x in str(names).split(",")}))
    known = ", ".join(Arguments.__annotations__)
    raise ArgumentError(f"Unknown option {name!r}. The options are {known}.")
