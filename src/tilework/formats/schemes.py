"""A config's `quantization_config`: which schemes can be read, and what their scales cover."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tilework.errors import UnsupportedError
from tilework.formats.text_files import checked

_Count = Annotated[int, msgspec.Meta(gt=0)]

_FORMATS = (
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}


@dataclass(frozen=True)
class Scheme:
    """What the layers may use. Each layer's own tensors show which of these it does use."""

    # The rows and columns under one scale, besides a whole row or a whole matrix.
    spans: tuple[tuple[int, int], ...] = ()
    integer_bits: frozenset[int] = frozenset()
    # Whether some layers have zero points, and whether some have none.
    is_asymmetric: bool = False
    is_symmetric: bool = True


class _Method(msgspec.Struct):
    quant_method: str | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[_Count, _Count] | None = (128, 128)


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[_Count, _Count] | None = None
    sub_block_structure: object = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None


def take_scheme(settings: dict[str, Any], path: Path) -> Scheme | None:
    """Remove the scheme from a model's settings, and check that it can be read."""
    # compressed-tensors once had a key of its own.
    older = settings.pop("compression_config", None)
    if not (given := settings.pop("quantization_config", None) or older):
        return None
    method = checked(given, _Method, path)
    name = "bitsandbytes" if method.load_in_4bit or method.load_in_8bit else method.quant_method
    match name:
        case "fp8":
            block = checked(given, _Fp8, path).weight_block_size
            return Scheme(spans=(block,) if block else ())
        case "fbgemm_fp8":
            return Scheme()
        case "compressed-tensors":
            return _compressed_scheme(checked(given, _Compressed, path))
    raise refusal(f"the quantization method {_METHOD_NAMES.get(str(name), repr(name))}")


def _compressed_scheme(config: _Compressed) -> Scheme:
    if (config.sparsity_config or {}).get("format", "dense") != "dense":
        raise refusal("compressed sparsity (sparsity_config)")
    if config.moe_sparsity_config:
        raise refusal("sparsity among experts (moe_sparsity_config)")
    if (config.transform_config or {}).get("config_groups"):
        raise refusal("transforms (transform_config)")
    groups = list((config.config_groups or {}).values())
    for format in (config.format, *(group.format for group in groups)):
        if format is not None and format not in _FORMATS:
            raise refusal(f"the format {format!r}")

    layers = [group.weights for group in groups if group.weights]
    for weights in layers:
        # The other orderings only guide calibration, and leave the columns in their groups.
        if weights.actorder not in (None, False, "weight", "static"):
            raise refusal("activation ordering (actorder)")
        if weights.sub_block_structure:
            raise refusal("sub-blocks (sub_block_structure)")
        if weights.type not in ("int", "float") or weights.num_bits not in (4, 8):
            raise refusal(f"{weights.num_bits}-bit {weights.type} weights")
        if weights.type == "float" and not weights.symmetric:
            raise refusal("float weights with zero points")
    spans = [weights.block_structure or (1, weights.group_size or 0) for weights in layers]
    return Scheme(
        spans=tuple(span for span in spans if span[1] > 0),
        integer_bits=frozenset(weights.num_bits for weights in layers if weights.type == "int"),
        is_asymmetric=any(not weights.symmetric for weights in layers),
        is_symmetric=any(weights.symmetric for weights in layers),
    )


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The checkpoint uses {what}, which Tilework cannot read. Choose the original model, "
        "a GGUF file, or an FP8 or compressed-tensors checkpoint without it."
    )
