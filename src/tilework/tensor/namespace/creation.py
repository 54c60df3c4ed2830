"""Making tensors, and converting between element types."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tilework.dtypes import Array, DType, from_numpy_dtype, to_numpy_dtype, to_storage
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir import Dim, Expr, Number, Scalar, as_dtype, as_shape, dims, is_nonnegative, symbol
from tilework.runtime import HostBuffer, get_device
from tilework.tensor.lazy import stream
from tilework.tensor.methods import sibling
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.data_types import result_type
from tilework.tensor.tensor import DeviceLike, Tensor, apply, evaluate, expect_tensor

__all__ = [
    "arange", "asarray", "astype", "bitcast", "empty", "empty_like", "full", "full_like", "ones",
    "ones_like", "zeros", "zeros_like",
]  # fmt: skip

Sizes = Dim | Sequence[Dim]

# From this many elements on, converting or transposing on the device repays a compilation.
_WORTH_A_KERNEL = 1 << 18


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a tensor, an array, a buffer, a number, or nested lists of those.

    It never shares memory that its source could write to, so `copy=False` takes only a tensor.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Tensor):
        moved = obj if device is None else obj.to_device(device)
        if copy is not False:
            return moved.copy() if dtype is None else astype(moved, dtype)
        if moved.device is obj.device and dtype in (None, obj.dtype):
            return obj
    if copy is False:
        raise ArgumentError("Making this tensor takes a copy. Leave out `copy=False`.")
    if hasattr(obj, "__dlpack__") and not isinstance(obj, np.ndarray):
        # Only DLPack carries another library's narrow types, or its tensors on a device.
        imported = sibling("exchange").from_dlpack(obj, device=get_device(device), copy=True)
        return asarray(imported, dtype=dtype)
    if isinstance(obj, list | tuple) and (tensors := list(_tensors_in(obj))):
        return _from_tensors(obj, tensors, dtype, device)
    array, own = _from_host(obj, dtype)
    return _upload(array, dtype or own, device)


def beside(x: Tensor, value: Any, dtype: DType | None = None) -> Tensor:
    """`value` as a tensor that can be an operand with `x`. A number is bound at run time."""
    if isinstance(value, Tensor):
        stream.common_device([x.value, value.value])
        return value if dtype is None else value.astype(dtype)
    if isinstance(value, int | float | np.generic):
        return full((), value, dtype=dtype, device=x.device)
    return asarray(value, dtype=dtype, device=x.device)


def as_operand(size: Dim) -> Tensor | int:
    """A size as a number to compute with, even if it is symbolic."""
    if not isinstance(size, Expr):
        return size
    if is_nonnegative(size):
        return arange(size + 1)[size]
    if is_nonnegative(-size):
        return -as_operand(-size)
    # No tensor can have a length that may be negative, but no symbol is.
    return dims.evaluate(size, {name: as_operand(symbol(name)) for name in dims.symbols(size)})


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """`x` converted. With `copy=False` that is `x` itself, if it needs no change."""
    moved = expect_tensor(x) if device is None else expect_tensor(x).to_device(device)
    if as_dtype(dtype) is not x.dtype:
        return moved.astype(dtype)
    return x if not copy and moved.device is x.device else moved.copy()


def bitcast(x: Tensor, dtype: DType, /) -> Tensor:
    """The bits of each element, read as another type of the same width."""
    return apply("bitcast", expect_tensor(x), dtype=as_dtype(dtype))


def full(
    shape: Sizes, fill_value: Any, *, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """A tensor that holds `fill_value` everywhere, by default in that value's type."""
    if isinstance(fill_value, np.generic):
        fill_value, dtype = fill_value.item(), dtype or from_numpy_dtype(fill_value.dtype)
    if not isinstance(fill_value, int | float):
        filling = asarray(fill_value, dtype=dtype, device=device)
        return apply("broadcast_to", filling, shape=_shape(shape))
    dtype = as_dtype(dtype or Scalar(fill_value).dtype)
    if dtype is DType.BOOL:
        return (ones if fill_value else zeros)(shape, dtype=dtype, device=device)
    return apply("full", fill_value, shape=_shape(shape), dtype=dtype, device=device)


def zeros(shape: Sizes, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """A tensor of zeros, FP32 by default."""
    return _create("zeros", shape, dtype or DType.FP32, device)


def ones(shape: Sizes, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """A tensor of ones, FP32 by default."""
    return _create("ones", shape, dtype or DType.FP32, device)


def empty(shape: Sizes, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """A tensor whose elements are unspecified, FP32 by default."""
    return _create("empty", shape, dtype or DType.FP32, device)


def full_like(
    x: Tensor, /, fill_value: Number, *, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """`full`, with the shape and by default the type and device of `x`."""
    own = dtype_of(x)
    return full(x.shape, fill_value, dtype=dtype or own, device=device or x.device)


def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """`zeros`, with the shape and by default the type and device of `x`."""
    return _create_like("zeros", x, dtype, device)


def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """`ones`, with the shape and by default the type and device of `x`."""
    return _create_like("ones", x, dtype, device)


def empty_like(x: Tensor, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """`empty`, with the shape and by default the type and device of `x`."""
    return _create_like("empty", x, dtype, device)


def arange(
    start: float | Dim,
    /,
    stop: float | Dim | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """Numbers from `start` up to `stop`. Integer bounds may be symbolic."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, end, stride = map(_bound, bounds)
    integral = not any(isinstance(x, float) for x in (first, end, stride))
    is_symbolic = isinstance(first, Expr) or isinstance(end, Expr)
    if stride == 0 or isinstance(stride, Expr) or (is_symbolic and not integral):
        raise ArgumentError("`arange` needs a constant step that is not 0, and whole with symbols.")
    if integral:
        length = -((first - end if stride > 0 else end - first) // abs(stride))
    else:
        length = math.ceil((end - first) / stride)
    length = length if isinstance(length, Expr) else max(length, 0)

    dtype = as_dtype(dtype or (DType.INT64 if integral else DType.FP32))
    if (first, stride) == (0, 1):
        return _create("arange", length, dtype, device)
    is_huge = not is_symbolic and max(abs(first), abs(end)) > DType.INT64.max
    if integral and not (dtype.is_float and is_huge):
        # Wrapping arithmetic is exact for every result that fits, UINT64's among them.
        offset = as_operand(first) if isinstance(first, Expr) else _wrap(first)
        counter = _create("arange", length, DType.INT64, device)
        return (counter * _wrap(stride) + offset).astype(dtype)
    counter = _create("arange", length, float_for(dtype, device), device)
    # A lone element has taken no step, and that step may not even be finite in its type.
    return (counter * (0.0 if length == 1 else float(stride)) + float(first)).astype(dtype)


def float_for(dtype: DType, device: DeviceLike) -> DType:
    """The type in which to compute fractions that end as `dtype`."""
    if dtype.is_float:
        return dtype.compute
    # FP32 cannot tell large integers apart, but not every device has more.
    return DType.FP32 if DType.FP64 in get_device(device).properties.missing_dtypes else DType.FP64


def finite_number(given: Any) -> Any:
    number = given.item() if isinstance(given, np.generic | Tensor) else given
    if not (isinstance(number, int) or (isinstance(number, float) and math.isfinite(number))):
        raise ArgumentError(f"A range cannot be made from {given!r}. Use finite numbers.")
    return number


def _bound(given: Any) -> Any:
    return given if isinstance(given, Expr) else finite_number(given)


def _wrap(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _create(name: str, shape: Sizes, dtype: DType, device: DeviceLike) -> Tensor:
    return apply(name, shape=_shape(shape), dtype=as_dtype(dtype), device=device)


def _create_like(name: str, x: Tensor, dtype: DType | None, device: DeviceLike) -> Tensor:
    return _create(name, expect_tensor(x).shape, dtype or dtype_of(x), device or x.device)


def _shape(sizes: Sizes) -> tuple[Dim, ...]:
    shape = as_shape(sizes)
    if not stream.tracing.get() and any(isinstance(size, Expr) for size in shape):
        raise ShapeError(f"{list(shape)} is symbolic. Use symbols only in `jit` and `trace`.")
    return shape


def _tensors_in(items: Sequence[Any]) -> Iterator[Tensor]:
    # Looking at the types first keeps a long list of numbers out of a Python loop.
    if any(issubclass(kind, Tensor | list | tuple) for kind in set(map(type, items))):
        for item in items:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, list | tuple):
                yield from _tensors_in(item)


def _from_tensors(
    items: Sequence[Any], tensors: list[Tensor], dtype: DType | None, device: DeviceLike
) -> Tensor:
    """Stack nested lists that hold these tensors, without reading any."""

    def leaves(item: Any) -> list[Any]:
        if isinstance(item, list | tuple):
            return [leaf for each in item for leaf in leaves(each)]
        return [item if isinstance(item, Tensor | int | float) else _from_host(item, None)[1]]

    dtype = dtype or result_type(*leaves(items))
    anchor = tensors[0] if device is None else tensors[0].to_device(device)
    parts = [
        asarray(item, dtype=dtype, device=device)
        if isinstance(item, Tensor)
        else beside(anchor, item, dtype)
        for item in items
    ]
    if any(part.shape != parts[0].shape for part in parts):
        raise ShapeError("The nested lists are ragged. Give each the same length.")
    return apply("concat", *(part.reshape(1, *part.shape) for part in parts), axis=0)


def _from_host(data: Any, dtype: DType | None) -> tuple[Array, DType]:
    """`data` as an array, without a copy if it has memory, and the type that it defaults to."""
    try:
        array = np.asarray(memoryview(data) if isinstance(data, bytes) else data)
    except ValueError as error:
        raise ShapeError("The nested lists are ragged. Give each the same length.") from error
    first = data
    while isinstance(first, list | tuple | range):
        first = first[0] if first else 0.0
    if isinstance(first, np.generic) or not isinstance(first, int | float):
        return array, from_numpy_dtype(array.dtype)

    # NumPy gives floats for a list that mixes integers of 64 bits with smaller ones.
    may_have_rounded = isinstance(first, int) and dtype in (DType.INT64, DType.UINT64)
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and may_have_rounded):
        array = _from_large_numbers(np.asarray(data, object), dtype)
    own = from_numpy_dtype(array.dtype)
    if own.is_integer and dtype is not None and dtype.is_integer and array.size:
        _expect_fit(int(array.min()), int(array.max()), dtype)
    return array, DType.FP32 if own is DType.FP64 else own


def _from_large_numbers(numbers: Array, dtype: DType | None) -> Array:
    """Python's numbers, where NumPy finds no type that holds them exactly."""
    if not all(isinstance(number, int | float) for number in numbers.flat):
        raise DTypeError("A tensor holds only real numbers. Remove or convert the other items.")
    dtype = dtype or result_type(*numbers.flat)
    if not dtype.is_integer:
        return numbers.astype(np.float64)
    _expect_fit(min(numbers.flat), max(numbers.flat), dtype)
    return numbers.astype(to_numpy_dtype(dtype.compute))


def _expect_fit(least: Any, greatest: Any, dtype: DType) -> None:
    if not dtype.min <= least <= greatest <= dtype.max:
        raise ArgumentError(f"Not every number fits in {dtype}. Use a wider type.")


def _upload(array: Array, dtype: DType, device: DeviceLike) -> Tensor:
    home, own = get_device(device), from_numpy_dtype(array.dtype)
    is_large = array.size >= _WORTH_A_KERNEL
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    if is_large and order != sorted(order):
        # Copied in the order of its memory. The permutation fuses into whatever reads it.
        return _upload(array.transpose(order), dtype, home).permute_dims(np.argsort(order).tolist())

    # NumPy's own casts follow our rules, except to narrow types and from floats to integers.
    is_plain = own.is_host_compatible and dtype.is_host_compatible
    is_plain = (is_plain and not (own.is_float and dtype.is_integer)) or own is dtype
    if is_large and not is_plain and own not in home.properties.missing_dtypes:
        borrowed = home.device_memory.wrap(to_storage(array, own))
        evaluate(converted := Tensor.from_buffer(borrowed, array.shape, own, home).astype(dtype))
        return converted

    buffer = home.device_memory.allocate(dtype.nbytes(array.size), dtype)
    if is_plain and isinstance(buffer, HostBuffer) and not dtype.is_packed:
        # One pass gathers the strides, swaps the bytes and converts.
        target = buffer.array.view(to_numpy_dtype(dtype)).reshape(array.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(target, array, casting="unsafe")
    else:
        buffer.write(to_storage(array, dtype))
    return Tensor.from_buffer(buffer, array.shape, dtype, home, owned=True)
