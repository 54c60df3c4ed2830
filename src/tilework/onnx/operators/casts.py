"""Conversions between element types, and of small codes to and from streams of bits."""

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import Dim, ceil_div, plain_dtype
from tilework.onnx.operators.arguments import expect_at_most, widened
from tilework.onnx.operators.table import Node, operator
from tilework.onnx.types import element_type
from tilework.tensor import Tensor, TensorSpec
from tilework.tensor.namespace.arguments import dtype_of

# Halfway from E4M3's largest value to the next that it would have. The tie rounds down.
_E4M3_OVERFLOW = 464.0


def convert(x: Tensor, dtype: DType, saturate: int = 1) -> Tensor:
    """Here `saturate` decides what overflow in FP8 gives, where for Tilework the type does."""
    if dtype is DType.FP8_E5M2 and saturate:
        x = tw.clip(widened(x), -dtype.max, dtype.max)
    elif dtype is DType.FP8_E4M3 and not saturate:
        x = tw.where(abs(widened(x)) > _E4M3_OVERFLOW, tw.nan, widened(x))
    elif dtype.is_integer and dtype.bits < 32 and dtype_of(x).is_float:
        # The standard leaves overflow open. Its reference wraps, but gives 0 in four bits.
        x = x.astype(DType.INT32)
        x = tw.where(x.astype(dtype) == x, x, 0) if dtype.is_packed else x
    return x.astype(dtype)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`round_mode` is only for E8M0, which `element_type` refuses."""
    return convert(x, element_type(to), saturate)


@operator("CastLike")
def cast_like(x: Tensor, like: TensorSpec, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, plain_dtype(like.dtype), saturate)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    bits = x.astype(DType.UINT8) if x.dtype is DType.BOOL else x
    return bits.astype(dtype) if dtype is DType.BOOL else tw.bitcast(bits, dtype)


def _split_digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    """Along the last axis, each number as `count` digits, the lowest first."""
    digits = numbers.astype(DType.INT64)[..., None] // radix ** tw.arange(count) % radix
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * count)


def _join_digits(digits: Tensor, radix: int, count: int) -> Tensor:
    """The inverse of `_split_digits`. A last number that is short of digits gets zeros."""
    *outer, length = digits.shape
    numbers = ceil_div(length, count)
    filled = tw.pad(digits, [*[(0, 0)] * len(outer), (0, numbers * count - length)])
    places = radix ** tw.arange(count)
    return tw.sum(filled.reshape(*outer, numbers, count).astype(DType.INT64) * places, axis=-1)


def _grouping(node: Node, bits: int | None, radix: int, group_size: int) -> tuple[int, int, int]:
    """The codes' radix, how many make a group, and the bits that a group takes."""
    expect_at_most(node, DType.INT64.bits, bits=bits or 0, codes=group_size)
    radix = radix if bits is None else 2**bits
    return radix, group_size, (radix**group_size - 1).bit_length()


@operator("Pack")
def pack(
    node: Node,
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int = 2,
    group_size: int = 1,
    output_type: int = 2,
) -> Tensor:
    radix, group, width = _grouping(node, bits, radix, group_size)
    dtype = element_type(output_type)
    stream = _split_digits(_join_digits(tw.moveaxis(x, axis, -1), radix, group), 2, width)
    return tw.moveaxis(_join_digits(stream, 2, dtype.bits).astype(dtype), -1, axis)


@operator("Unpack")
def unpack(
    node: Node,
    x: Tensor,
    count: Dim,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int = 2,
    group_size: int = 1,
) -> Tensor:
    radix, group, width = _grouping(node, bits, radix, group_size)
    stream = _split_digits(tw.moveaxis(x, axis, -1), 2, dtype_of(x).bits)
    codes = _split_digits(_join_digits(stream, 2, width), radix, group)
    return tw.moveaxis(codes[..., :count].astype(DType.UINT8), -1, axis)
