"""The types in which a model's weights can be held."""

from dataclasses import dataclass

from tilework.dtypes import (
    INT4_BLOCKS,
    INT6_BLOCKS,
    INT8_BLOCKS,
    MXFP4,
    PLAIN_FORMATS,
    DType,
    ElementType,
    Quantized,
)
from tilework.errors import ArgumentError


@dataclass(frozen=True)
class WeightMode:
    """How a model's matrices are stored. `None` keeps the checkpoint's own type."""

    matrices: ElementType | None
    # The output layer, and with it a tied embedding. Its errors reach the logits undamped.
    output: ElementType | None
    # Whether the output layer takes its input as two 8-bit terms. With one, that input's rounding
    # is a third of all the error of `int8`.
    refines_output: bool = False


_FP8_ROWS = Quantized(PLAIN_FORMATS[DType.FP8_E4M3, "channel"], axis=-2)

WEIGHT_MODES = {
    "auto": WeightMode(None, output=None),
    "fp32": WeightMode(DType.FP32, output=DType.FP32),
    "fp16": WeightMode(DType.FP16, output=DType.FP16),
    "bf16": WeightMode(DType.BF16, output=DType.BF16),
    "fp8": WeightMode(_FP8_ROWS, output=Quantized(INT8_BLOCKS)),
    "int8": WeightMode(Quantized(INT8_BLOCKS), output=Quantized(INT8_BLOCKS), refines_output=True),
    "fp4": WeightMode(Quantized(MXFP4), output=Quantized(INT6_BLOCKS)),
    "int4": WeightMode(Quantized(INT4_BLOCKS), output=Quantized(INT6_BLOCKS)),
}


def parse_weights(weights: str) -> str:
    """The key in `WEIGHT_MODES`."""
    if (name := str(weights).lower()) not in WEIGHT_MODES:
        raise ArgumentError(f"Unknown weights {weights!r}. Use one of {', '.join(WEIGHT_MODES)}.")
    return name
