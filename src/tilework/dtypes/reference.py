"""Block formats run in NumPy: what the kernels that quantize and dequantize are tested against."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilework.dtypes.blocks import BlockFormat, Quantized, Value
from tilework.dtypes.dtype import DType
from tilework.dtypes.host import Array, cast, from_storage, to_numpy_dtype, to_storage
from tilework.errors import ShapeError, UnsupportedError


class NumpyNamespace:
    """A `Namespace` over arrays whose last axis is the block."""

    abs = staticmethod(np.abs)
    round = staticmethod(np.rint)
    minimum = staticmethod(np.minimum)
    maximum = staticmethod(np.maximum)
    astype = staticmethod(cast)

    def bitcast(self, x: Value, dtype: DType) -> Value:
        """A view of the array as `dtype`."""
        return x.view(to_numpy_dtype(dtype))

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        """As NumPy's, but two Python floats give FP32."""
        if type(a) is float and type(b) is float:
            a = np.float32(a)
        return np.where(condition, a, b)

    def lookup(self, table: tuple[float, ...], codes: Value) -> Value:
        """`table[codes]`, in FP32."""
        return np.array(table, np.float32)[cast(codes, DType.INT64)]

    def pack(self, codes: Value, bits: int) -> Value:
        """Codes of `bits` bits in bytes, the first lowest."""
        runs = codes.reshape(len(codes), -1, 8 // bits)
        return (runs << np.arange(0, 8, bits, dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)

    def run_sums(self, x: Value, run: int) -> Value:
        """The sum of each `run` neighbours."""
        return x.reshape(len(x), -1, run).sum(axis=-1, dtype=x.dtype)

    def block_max(self, x: Value) -> Value:
        """Each block's largest element."""
        return x.max(axis=-1, keepdims=True)

    def block_sum(self, x: Value) -> Value:
        """Each block's sum, in its own type."""
        return x.sum(axis=-1, keepdims=True, dtype=x.dtype)


def quantize(array: Array, format: BlockFormat | Quantized) -> Array:
    """The stored bytes of `array`. A bare format runs along the last axis."""
    dtype = _checked(format, array.shape)
    format, xp = dtype.format, NumpyNamespace()
    if format.encode is None:
        raise UnsupportedError(f"The format {format.name} can only be read. Choose another.")
    array, scales = cast(array, DType.FP32), np.empty(0, np.float32)
    with np.errstate(all="ignore"):
        if format.outer:
            peaks = np.abs(array).max(dtype.scale_span(array.ndim), keepdims=True, initial=0)
            scales = format.outer.scale(xp, peaks)
            array = array / scales
        items = format.encode(xp, _as_blocks(array, dtype))
    return np.concatenate([to_storage(scales, DType.FP32), _join_fields(items, format)])


def dequantize(data: Array, format: BlockFormat | Quantized, shape: Sequence[int]) -> Array:
    """The FP32 array that these bytes stand for."""
    dtype = _checked(format, shape)
    format, grid = dtype.format, dtype.block_grid(shape)
    scales, blocks = np.split(data, [dtype.scale_bytes(shape)])

    def block(name: str, index: Value = 0) -> Value:
        return _load_field(blocks, format, name, math.prod(grid))[:, np.atleast_1d(index)]

    with np.errstate(all="ignore"):
        values = format.value(NumpyNamespace(), block, np.arange(format.group, dtype=np.int32))
        split = values.reshape(*grid, format.group)
        array: Array = np.moveaxis(split, -1, _item_axis(dtype)).reshape(shape)
        if format.outer:
            span = dtype.scale_span(len(shape))
            sizes = [1 if axis in span else size for axis, size in enumerate(shape)]
            array = np.asarray(array * from_storage(scales, DType.FP32, sizes))
    return array


def is_finite(scales: Array, format: BlockFormat) -> bool:
    """False if a stored tensor was made from NaN or infinity, or overflowed a scale.

    `scales` are the bytes of its outer scales if it has any, and else of its blocks.
    """
    if format.outer:
        return bool(np.isfinite(scales.view(np.float32)).all())
    rows = scales.reshape(-1, format.block_bytes)
    for field in format.fields:
        if field.count == 1 and (field.dtype.is_float or field.nan is not None):
            start = format.offset(field.name)
            codes = rows[:, start : start + field.nbytes].view(f"u{field.nbytes}")
            if field.nan is None:
                spoiled = codes << 1 > field.dtype.float_format.largest_code << 1
            else:
                spoiled = codes == field.nan
            if spoiled.any():
                return False
    return True


def _item_axis(dtype: Quantized) -> int:
    """Where a block's elements lie once its axis is split in two."""
    return dtype.axis if dtype.format.group > 1 else -1


def _as_blocks(array: Array, dtype: Quantized) -> Array:
    sizes, group = list(dtype.block_grid(array.shape)), dtype.format.group
    sizes.insert(len(sizes) + 1 + _item_axis(dtype), group)
    return np.moveaxis(np.reshape(array, sizes), _item_axis(dtype), -1).reshape(-1, group)


def _join_fields(items: Mapping[str, Array], format: BlockFormat) -> Array:
    columns = [to_storage(items[field.name], field.dtype) for field in format.fields]
    rows = [x.reshape(-1, field.nbytes) for x, field in zip(columns, format.fields, strict=True)]
    return np.concatenate(rows, axis=1).reshape(-1)


def _load_field(data: Array, format: BlockFormat, name: str, blocks: int) -> Array:
    field, start = format.field(name), format.offset(name)
    items = data.reshape(-1, format.block_bytes)[:, start : start + field.nbytes]
    per_block = min(8 * field.nbytes, format.block_bits) // field.dtype.bits
    return from_storage(items, field.dtype, (blocks, per_block))


def _checked(format: BlockFormat | Quantized, shape: Sequence[int]) -> Quantized:
    dtype = format if isinstance(format, Quantized) else Quantized(format)
    group, axis = dtype.format.group, len(shape) + dtype.axis
    if dtype.format.granularity != "tensor" and (axis < 0 or shape[axis] % group):
        raise ShapeError(
            f"{dtype} needs axis {dtype.axis} of {list(shape)} to be a multiple of {group}. "
            "Pad the array."
        )
    return dtype
