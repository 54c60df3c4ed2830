"""Block formats run in NumPy: what the kernels that quantize and dequantize are tested against."""

from collections.abc import Sequence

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
        return x.view(to_numpy_dtype(dtype))

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        if type(a) is float and type(b) is float:
            a = np.float32(a)
        return np.where(condition, a, b)

    def lookup(self, table: tuple[float, ...], codes: Value) -> Value:
        return np.array(table, np.float32)[cast(codes, DType.INT64)]

    def pack(self, codes: Value, bits: int) -> Value:
        runs = codes.reshape(len(codes), -1, 8 // bits)
        return (runs << np.arange(0, 8, bits, dtype=np.uint8)).sum(axis=-1, dtype=np.uint8)

    def block_max(self, x: Value) -> Value:
        return x.max(axis=-1, keepdims=True)

    def block_sum(self, x: Value) -> Value:
        return x.sum(axis=-1, keepdims=True, dtype=x.dtype)


def quantize(array: Array, format: BlockFormat | Quantized) -> Array:
    """The stored bytes of `array`. A bare format runs along the last axis."""
    format, axis, grid = _layout(format, array.shape)
    if format.encode is None:
        raise UnsupportedError(f"The format {format.name} can only be read. Choose another.")
    split = cast(array, DType.FP32).reshape(*grid[: axis + 1], format.group, *grid[axis + 1 :])
    blocks = np.moveaxis(split, axis + 1, -1).reshape(-1, format.group)
    with np.errstate(all="ignore"):
        items = format.encode(NumpyNamespace(), blocks)
    columns = [
        to_storage(items[field.name], field.dtype).reshape(len(blocks), field.nbytes)
        for field in format.fields
    ]
    return np.concatenate(columns, axis=1).reshape(-1)


def dequantize(data: Array, format: BlockFormat | Quantized, shape: Sequence[int]) -> Array:
    """The FP32 array that these bytes stand for."""
    blocked, axis, grid = _layout(format, shape)
    rows = data.reshape(-1, blocked.block_bytes)

    def block(name: str, index: Value = 0) -> Value:
        return _load_field(rows, blocked, name)[:, np.atleast_1d(index)]

    with np.errstate(all="ignore"):
        values = blocked.value(NumpyNamespace(), block, np.arange(blocked.group, dtype=np.int32))
    split: Array = np.moveaxis(values.reshape(*grid, blocked.group), -1, axis + 1)
    return split.reshape(shape)


def is_finite(data: Array, format: BlockFormat) -> bool:
    """False if any stored block was made from NaN or infinity, or overflowed its scale."""
    rows = data.reshape(-1, format.block_bytes)
    floats = (_load_field(rows, format, f.name) for f in format.fields if f.dtype.is_float)
    return all(np.isfinite(items).all() for items in floats)


def _load_field(rows: Array, format: BlockFormat, name: str) -> Array:
    field, start = format.field(name), format.offset(name)
    per_row = field.nbytes * 8 // field.dtype.bits
    return from_storage(rows[:, start : start + field.nbytes], field.dtype, (len(rows), per_row))


def _layout(
    format: BlockFormat | Quantized, shape: Sequence[int]
) -> tuple[BlockFormat, int, list[int]]:
    """The format, its axis counted from the front, and the shape of the array of blocks."""
    quantized = format if isinstance(format, Quantized) else Quantized(format)
    group, axis, grid = quantized.format.group, len(shape) + quantized.axis, list(shape)
    if axis < 0 or grid[axis] % group:
        raise ShapeError(
            f"{quantized} needs axis {quantized.axis} of {grid} to be a multiple of {group}. "
            "Pad the array."
        )
    grid[axis] //= group
    return quantized.format, axis, grid
