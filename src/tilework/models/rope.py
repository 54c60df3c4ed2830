"""RoPE's settings, in the places where each version of transformers has saved them."""

from typing import Any

import msgspec

from tilework.errors import UnsupportedError
from tilework.models.base import Count, Positive
from tilework.nn.rotary import Rotary


class RopeConfig(msgspec.Struct, kw_only=True):
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _Parameters(msgspec.Struct, forbid_unknown_fields=True):
    rope_theta: Positive
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: float = 1.0


def read_rotary(config: RopeConfig, head_width: int) -> Rotary:
    given = config.rope_scaling or config.rope_parameters or {}
    settings = {"rope_theta": config.rope_theta, **given}
    kind = settings.pop("rope_type", settings.pop("type", "default"))
    refusal = UnsupportedError(
        f"The config's RoPE settings are not supported: {given}. Choose a model that rotates "
        "whole heads, with default, linear or llama3 scaling and all the factors of that kind."
    )
    try:
        rope = msgspec.convert(settings, _Parameters)
    except msgspec.ValidationError as error:
        raise refusal from error
    if rope.partial_rotary_factor != 1:
        raise refusal

    rotary = Rotary.geometric(head_width, rope.rope_theta)
    match kind, rope.factor, rope.low_freq_factor, rope.high_freq_factor:
        case "default", _, _, _:
            return rotary
        case "linear", float(factor), _, _:
            return rotary.stretched(factor)
        case "llama3", float(factor), float(low), float(high) if low < high:
            context = (
                config.original_max_position_embeddings
                or rope.original_max_position_embeddings
                or config.max_position_embeddings
            )
            return rotary.stretched_by_band(factor, context, low, high)
    raise refusal
