"""Converting tensors to and from scaled formats."""

from tilework.dtypes import BlockFormat, Quantized, is_finite
from tilework.errors import ArgumentError
from tilework.ir import normalize_axis
from tilework.tensor import stream
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = ["dequantize", "quantize"]


def quantize(x: Tensor, format: BlockFormat | str, /, *, axis: int = -1) -> Tensor:
    """`x` in a block format, such as "int4" or "int8", with its blocks along `axis`.

    Outside a trace this runs at once, and refuses values that the format cannot hold.
    """
    format = BlockFormat.named(format) if isinstance(format, str) else format
    rank = expect_tensor(x).ndim
    result = apply("quantize", x, dtype=Quantized(format, normalize_axis(axis, rank) - rank))
    if result.device is not None and not is_finite(stream.read(result.value), format):
        raise ArgumentError(
            f"Cannot quantize to {format.name}: the tensor holds NaN, infinity, or a value too "
            "large for the format's scales. Replace those values, or keep the tensor as floats."
        )
    return result


def dequantize(x: Tensor, /) -> Tensor:
    """The FP32 values of a quantized tensor."""
    return apply("dequantize", x)
