"""Tensors to and from other libraries and other processes.

Nothing may change a tensor's bytes. So they are shared only with a reader that cannot write them,
or where the caller says `copy=False`, and so promises not to.
"""

from typing import Any

import numpy as np

from tilework.dtypes import Array, DType, ElementType, from_numpy_dtype, from_storage, storage_bytes
from tilework.errors import ArgumentError, DTypeError, ExchangeError
from tilework.formats import dlpack
from tilework.runtime import HostBuffer, HostMemory, get_device
from tilework.tensor.namespace.creation import asarray
from tilework.tensor.tensor import DeviceLike, Tensor, evaluate

__all__ = ["from_dlpack"]

# For each ufunc that `array + tensor` and the like come to, the tensor's reflected method.
_REFLECTED = {
    "add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv",
    "floor_divide": "rfloordiv", "remainder": "rmod", "divmod": "rdivmod", "power": "rpow",
    "matmul": "rmatmul", "left_shift": "rlshift", "right_shift": "rrshift", "bitwise_and": "rand",
    "bitwise_or": "ror", "bitwise_xor": "rxor", "less": "gt", "less_equal": "ge", "greater": "lt",
    "greater_equal": "le", "equal": "eq", "not_equal": "ne",
}  # fmt: skip
_ARRAYS = (np.ndarray, np.generic)


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor from another library's array, or from a DLPack capsule.

    The array is copied, since its owner could write to it later. With `copy=False` it is shared
    instead: Tilework never writes to it, and nor may you while the tensor is in use.
    """
    if isinstance(x, Tensor):
        if copy is False and device is not None and get_device(device) is not x.device:
            raise _needs_copy("the tensor is on another device")
        return asarray(x, device=device, copy=True)
    if isinstance(x, np.ndarray):
        # NumPy cannot export ml_dtypes' types, or every stride and byte order.
        array, dtype, shape = x, from_numpy_dtype(x.dtype), x.shape
        if dtype.is_packed or not x.dtype.isnative:
            if copy is False:
                raise _needs_copy(f"NumPy stores {x.dtype} another way than Tilework does")
            return asarray(x, device=device)
    else:
        array, dtype, shape = host_view(x, copy)
    if copy is not False:
        return Tensor.from_storage(array, shape, dtype, device)
    memory = get_device(device).device_memory
    if not isinstance(memory, HostMemory):
        raise _needs_copy(f"{get_device(device)} has memory of its own")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise _needs_copy("the array is not contiguous and aligned")
    return Tensor.from_buffer(memory.wrap(array), shape, dtype, device)


def host_view(x: Any, copy: bool | None = None) -> tuple[Array, DType, tuple[int, ...]]:
    """Another library's array: its storage on the host, its dtype and its shape."""
    try:
        capsule = _capsule_of(x, copy)
    except BufferError as error:
        raise ExchangeError(str(error)) from error
    return dlpack.from_capsule(capsule)


def to_dlpack(
    x: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = True,
) -> Any:
    """`Tensor.__dlpack__`. Shared memory is marked read-only where the capsule can say so.

    NumPy heeds the mark, and passes `copy=None` to let us choose. PyTorch writes regardless of it,
    and passes nothing unless its caller did, which is why `copy` defaults to true.
    """
    if stream is not None:
        raise ArgumentError("A tensor is exported in the host's memory. Leave out `stream`.")
    if not isinstance(x.dtype, DType):
        raise ExchangeError("DLPack has no quantized types. Call `dequantize` first.")
    evaluate(x)
    if tuple(dl_device or dlpack_device(x)) != dlpack.HOST:
        raise ExchangeError(
            f"This tensor is on {x.device}, and can be exported only to the host's memory. "
            "Move it there first, with `to_device`."
        )
    is_versioned = max_version is not None and max_version[0] >= 1
    data = stored_bytes(x, copy if is_versioned or copy is False else True)
    if not is_versioned and copy is False:
        # A legacy capsule has no mark, and NumPy makes none from a read-only array.
        data = _host_array(x)
    return dlpack.to_capsule(data, x.dtype, _shape(x), max_version)


def dlpack_device(x: Tensor) -> tuple[int, int]:
    device = get_device(x.device)
    is_host = isinstance(device.device_memory, HostMemory)
    return dlpack.HOST if is_host else (dlpack.PRIVATE, device.id.index)


def to_numpy(x: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    """`Tensor.__array__`: a read-only view where there can be one, unless `copy` is true."""
    if isinstance(x.dtype, DType) and not x.dtype.is_packed:
        array = from_storage(stored_bytes(x, copy), x.dtype, _shape(x))
    elif copy is False:
        raise _needs_copy(f"NumPy cannot read {x.dtype} as it is stored")
    else:
        array = x.numpy()
    if copy is False and dtype is not None and array.dtype != dtype:
        raise _needs_copy(f"the tensor is {x.dtype}")
    return np.asarray(array, dtype)


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """`Tensor.__array_ufunc__`. Operators are recorded, and NumPy computes the rest itself."""
    reflected, first = _REFLECTED.get(ufunc.__name__), inputs[0]
    if reflected and method == "__call__" and not options and isinstance(first, _ARRAYS):
        # NumPy turns a scalar into an array to compare it, and a scalar must promote nothing.
        return getattr(inputs[1], f"__{reflected}__")(first if first.ndim else first.item())
    written = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(x, Tensor) for x in written):
        raise DTypeError("NumPy cannot write to a tensor. Assign its result, as in `x[...] = y`.")

    def plain(x: Any) -> Any:
        return np.asarray(x) if isinstance(x, Tensor) else x

    return getattr(ufunc, method)(*map(plain, inputs), **{k: plain(v) for k, v in options.items()})


def reduce(x: Tensor) -> tuple[Any, ...]:
    """`Tensor.__reduce__`: its stored bytes, its type and its device's name."""
    return restore, (stored_bytes(x), x.shape, x.dtype, str(x.device))


def restore(data: Array, shape: tuple[int, ...], dtype: ElementType, device: str) -> Tensor:
    """Pickles refer to this function by its name."""
    return Tensor.from_storage(data, shape, dtype, device)


def stored_bytes(x: Tensor, copy: bool | None = None) -> Array:
    """On the host: a read-only view, or else a copy. `copy` may insist on either."""
    if copy or (copy is None and not isinstance(x.buffer, HostBuffer)):
        return x.buffer.read(_nbytes(x))
    # An array on a read-only memoryview cannot be made writable again.
    return np.frombuffer(_host_array(x).data.toreadonly(), np.uint8)


def _host_array(x: Tensor) -> Array:
    if not isinstance(buffer := x.buffer, HostBuffer):
        raise _needs_copy(f"the tensor is on {x.device}")
    return buffer.array[: _nbytes(x)]


def _capsule_of(x: Any, copy: bool | None) -> Any:
    if not hasattr(x, "__dlpack__"):
        return x
    options: dict[str, Any] = {"max_version": (1, 0)}
    if x.__dlpack_device__()[0] not in dlpack.HOST_TYPES:
        if copy is False:
            raise _needs_copy("the array is not in the host's memory")
        options["dl_device"] = dlpack.HOST
    try:
        return x.__dlpack__(**options)
    except TypeError:
        # A producer older than DLPack 1.0 takes no options.
        return x.__dlpack__()


def _shape(x: Tensor) -> tuple[int, ...]:
    """No size of a tensor that has data is symbolic."""
    shape: Any = x.shape
    return tuple(shape)


def _nbytes(x: Tensor) -> int:
    return storage_bytes(x.dtype, _shape(x))


def _needs_copy(reason: str) -> ExchangeError:
    return ExchangeError(f"The memory cannot be shared, as {reason}. Leave out `copy=False`.")
