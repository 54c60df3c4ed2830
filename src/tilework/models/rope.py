"""RoPE's settings, in the places where each version of transformers has saved them."""

import math
from typing import Any, ClassVar, NamedTuple

import msgspec

from tilework.errors import FormatError, UnsupportedError
from tilework.models.base import MOST_COUNT, MOST_FEW, Count, Positive
from tilework.nn.rotary import Rotary

_KINDS = "default, linear, dynamic, llama3, yarn or longrope"


class RopeConfig(msgspec.Struct, kw_only=True):
    # Whether the architecture can leave the end of each head unrotated.
    rotates_partly: ClassVar[bool] = False

    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Positive | None = None
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def rope_settings(self, layer: int) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta, **(self.rope_scaling or self.rope_parameters or {})}


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    rope_theta: Positive
    rope_type: str | None = None
    type: str = "default"
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    # GGUF files give a factor for each pair.
    factor: Positive | list[Positive] | None = None
    attention_factor: Positive | None = None
    # llama3
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    # longrope
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None
    # yarn
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool = False


class Rope(NamedTuple):
    rotary: Rotary
    # The most tokens that these angles serve.
    context: int


def read_rope(config: RopeConfig, layer: int, head_width: int, *, extended: bool) -> Rope:
    """One layer's angles.

    longrope has one set of factors for the original context and another for an `extended` one.
    transformers changes over as a sequence grows, which would make a token depend on later ones.
    """
    given = config.rope_settings(layer)
    try:
        rope = msgspec.convert(given, _Settings)
    except msgspec.ValidationError as error:
        raise UnsupportedError(
            f"The config's RoPE settings are not supported: {error}. Choose a model with {_KINDS} "
            "scaling, and no other settings than transformers has for it."
        ) from error
    width = _rotated_width(config, rope, head_width)
    plain, longest = Rotary.geometric(width, rope.rope_theta), config.max_position_embeddings
    original = (
        config.original_max_position_embeddings or rope.original_max_position_embeddings or longest
    )
    kind = rope.rope_type or rope.type
    match kind, rope:
        # Dynamic scaling starts only beyond the context.
        case "default" | "dynamic", _:
            return Rope(plain, longest)
        case "linear", _Settings(factor=float(factor)):
            return Rope(plain.stretched([factor] * (width // 2)), longest)
        case "linear", _Settings(factor=list(factors)):
            return Rope(plain.stretched(_one_for_each_pair("factor", factors, width)), longest)
        case "llama3", _Settings(
            factor=float(factor), low_freq_factor=float(low), high_freq_factor=float(high)
        ) if low < high:
            return Rope(plain.stretched_by_band(factor, original, low, high), longest)
        case "yarn", _Settings(factor=float() | None as stated) if rope.rope_theta > 1:
            factor = stated or longest / original
            context = max(longest, min(int(factor * original), MOST_COUNT))
            return Rope(_yarn(plain, rope, factor, original), context)
        case "longrope", _Settings(
            factor=float() | None as stated, short_factor=list(short), long_factor=list(long)
        ):
            is_long = extended and longest > original
            name, factors = ("long_factor", long) if is_long else ("short_factor", short)
            growth = math.log(max(stated or longest / original, 1), max(original, 2))
            rotary = plain.stretched(_one_for_each_pair(name, factors, width))
            rotary = rotary.amplified(rope.attention_factor or math.sqrt(1 + growth))
            return Rope(rotary, longest if is_long else min(original, longest))
    raise UnsupportedError(
        f"The config's RoPE scaling, {kind!r} with {', '.join(given)}, is not supported. "
        f"Choose a model with {_KINDS} scaling, and all the factors of that kind."
    )


def _rotated_width(config: RopeConfig, rope: _Settings, head_width: int) -> int:
    share = rope.partial_rotary_factor or config.partial_rotary_factor or 1
    if share != 1 and not config.rotates_partly:
        raise UnsupportedError(
            f"The config's partial_rotary_factor is {share}, but this architecture rotates whole "
            "heads. Choose a checkpoint without it."
        )
    width = int(head_width * share)
    if width % 2 or not 0 < width <= min(head_width, MOST_FEW):
        raise FormatError(
            f"RoPE cannot turn {width} of a head's {head_width} elements in pairs. "
            "Correct head_dim or partial_rotary_factor in config.json."
        )
    return width


def _one_for_each_pair(name: str, factors: list[float], width: int) -> list[float]:
    if len(factors) != width // 2:
        raise FormatError(
            f"RoPE's {name} has {len(factors)} values, but {width // 2} pairs of each head turn. "
            "Correct config.json."
        )
    return factors


def _yarn(plain: Rotary, rope: _Settings, factor: float, original: int) -> Rotary:
    """Pairs that turn often in the original context are left alone, and the slow ones stretched."""
    pairs = len(plain.frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (math.tau * turns), rope.rope_theta)

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    rotary = plain.stretched_by_ramp(factor, max(first, 0), min(last, 2 * pairs - 1))
    if rope.attention_factor:
        return rotary.amplified(rope.attention_factor)
    if rope.mscale and rope.mscale_all_dim:
        return rotary.amplified(amplitude(rope.mscale) / amplitude(rope.mscale_all_dim))
    return rotary.amplified(amplitude(1))
