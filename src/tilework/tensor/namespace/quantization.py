"""Converting tensors to and from scaled formats."""

from typing import Literal

from tilework import dtypes
from tilework.dtypes import BlockFormat, DType, Quantized
from tilework.errors import ArgumentError, DTypeError, TileworkError
from tilework.ir import normalize_axis
from tilework.runtime.scales import has_finite_scales
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = ["dequantize", "quantize"]

Granularity = Literal["tensor", "channel", "block"]

_FORMATS = dtypes.PLAIN_FORMATS | {
    (DType.FP8_E4M3, "block"): dtypes.MXFP8,
    (DType.FP8_E5M2, "block"): dtypes.MXFP8_E5M2,
    (DType.FP4_E2M1, "block"): dtypes.MXFP4,
    (DType.INT8, "block"): dtypes.INT8_BLOCKS,
    (DType.INT4, "block"): dtypes.INT4_BLOCKS,
}
# An element type, and the granularity that the name stands for by default.
_SHORT_NAMES = {
    "fp8": (DType.FP8_E4M3, "tensor"),
    "fp4": (DType.FP4_E2M1, "block"),
    "int8": (DType.INT8, "block"),
    "int4": (DType.INT4, "block"),
}


def quantize(
    x: Tensor,
    format: BlockFormat | DType | str,
    /,
    *,
    granularity: Granularity | None = None,
    axis: int | None = None,
) -> Tensor:
    """`x` as narrow codes and their scales, in one tensor.

    `format` names a format, such as "mxfp4", "nvfp4" or "int4", or is an element type, which gets
    a scale for the whole tensor unless `granularity` asks for one for each channel or block.
    Channels are counted along `axis`, by default the first; blocks run along it, by default the
    last. Outside a trace this runs at once, and refuses values that the format cannot hold.
    """
    dtype = _along(_choose_format(format, granularity), axis, expect_tensor(x).ndim)
    result = apply("quantize", x, dtype=dtype)
    if result.device is not None and not has_finite_scales(result.buffer, dtype, x.shape):
        raise ArgumentError(
            f"Cannot quantize to {dtype.format.name}: the tensor holds NaN, infinity, or a value "
            "too large for the format's scales. Replace those values, or keep the tensor as floats."
        )
    return result


def dequantize(x: Tensor, /, *, dtype: DType = DType.FP32) -> Tensor:
    """The values of a quantized tensor."""
    return apply("dequantize", x).astype(dtype)


def _choose_format(format: BlockFormat | DType | str, granularity: str | None) -> BlockFormat:
    default = "tensor"
    if isinstance(format, str):
        format, default = _SHORT_NAMES.get(format.lower()) or (_parse(format), default)
    if isinstance(format, BlockFormat):
        if granularity not in (None, format.granularity):
            raise ArgumentError(
                f"{format.name} has a scale for each {format.granularity}. Leave out `granularity`."
            )
        return format
    if granularity not in (None, "tensor", "channel", "block"):
        raise ArgumentError(f"granularity cannot be {granularity!r}. Use tensor, channel or block.")
    if not isinstance(format, DType) or (format, default) not in _FORMATS:
        raise DTypeError(f"Cannot quantize to {format!r}. {_choices()}")
    return _FORMATS[format, granularity or default]


def _parse(name: str) -> BlockFormat | DType:
    for parse in (BlockFormat.named, DType.parse):
        try:
            return parse(name.lower() if name.isupper() else name)
        except TileworkError:
            continue
    raise ArgumentError(f"Unknown format {name!r}. {_choices()}")


def _choices() -> str:
    types = ", ".join(dict.fromkeys(dtype.value for dtype, _ in _FORMATS))
    return f"Use a format such as 'fp8', 'mxfp4', 'nvfp4' or 'int4', or one of the types {types}."


def _along(format: BlockFormat, axis: int | None, rank: int) -> Quantized:
    if format.granularity == "tensor":
        if axis is not None:
            raise ArgumentError(
                "A scale for the whole tensor has no axis. Pass `granularity='channel'` too."
            )
        return Quantized(format)
    if axis is None:
        axis = 0 if format.granularity == "channel" else -1
    return Quantized(format, normalize_axis(axis, rank) - rank)
