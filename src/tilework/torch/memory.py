"""Tensors between PyTorch and Tilework. On the host, neither direction copies."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from tilework.ir import TensorType, as_dtype
from tilework.runtime import Device, HostBuffer
from tilework.runtime.host import Bytes
from tilework.tensor import Tensor
from tilework.tensor.lazy.stream import leaf
from tilework.torch.sizes import example

# The element types that both libraries have, each with a NumPy type that can carry its bits.
CARRIERS = {
    getattr(torch, name): np.dtype(carrier or name)
    for name, carrier in {
        **dict.fromkeys(["bool", "float16", "float32", "float64"]),
        **dict.fromkeys(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        "bfloat16": "int16",
        "float8_e4m3fn": "int8",
        "float8_e5m2": "int8",
    }.items()
}

# Unlike `data_ptr`, this does not count as a write.
address: Callable[[torch.Tensor], int] = methodcaller("const_data_ptr")


class Layout(NamedTuple):
    """How a PyTorch tensor lies in memory. Tilework's side of it has its axes in that order."""

    dtype: torch.dtype
    # From the outermost axis to the innermost.
    order: tuple[int, ...]
    inverse: tuple[int, ...]

    @classmethod
    def of(cls, x: torch.Tensor) -> "Layout":
        sizes, strides = [*map(example, x.shape)], [*map(example, x.stride())]
        order = sorted(range(x.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1))
        return cls(x.dtype, tuple(order), tuple(map(order.index, range(x.ndim))))

    def dense(self, x: torch.Tensor) -> torch.Tensor:
        """`x` in this order without gaps, which takes a copy only if it has some."""
        if self.order != tuple(range(len(self.order))):
            x = x.permute(self.order)
        return x.contiguous()

    def export(self, x: Tensor) -> torch.Tensor:
        """`x` must be a result that nothing else will read."""
        shape: Any = x.shape
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device="cpu").permute(self.inverse)
        buffer = x.buffer
        data = buffer.array if isinstance(buffer, HostBuffer) else buffer.read()
        array = np.ndarray(shape, CARRIERS[self.dtype], data).transpose(self.inverse)
        tensor = torch.from_numpy(array)
        return tensor if tensor.dtype is self.dtype else tensor.view(self.dtype)


def is_dense(x: torch.Tensor) -> bool:
    """Whether the traced tensor has neither gaps nor overlaps."""
    step = 1
    for axis in reversed(Layout.of(x).order):
        size = example(x.shape[axis])
        if size != 1 and example(x.stride(axis)) != step:
            return False
        step *= size
    return True


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """`permute_dims`, or a reshape if only axes of one element move."""
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return x.reshape([x.shape[axis] for axis in order])
    return x.permute_dims(order)


class _Span:
    def __init__(self, start: int, nbytes: int) -> None:
        self.__array_interface__ = {"data": (start, True), "shape": (nbytes,), "typestr": "|u1"}


def bytes_of(x: torch.Tensor) -> Bytes:
    """A dense tensor's memory, which the array does not keep alive.

    `numpy` and DLPack would count as writes, and the first also forbids resizing the tensor.
    """
    nbytes = x.nbytes
    return np.asarray(_Span(address(x), nbytes)) if nbytes else np.empty(0, np.uint8)


def borrow(x: torch.Tensor, device: Device) -> Tensor:
    """A contiguous tensor, for use while the caller holds `x`."""
    spec = TensorType(tuple(x.shape), _DTYPES[x.dtype])
    return Tensor(leaf(spec, device, device.device_memory.wrap(bytes_of(x))))


_DTYPES = {dtype: as_dtype(dtype) for dtype in CARRIERS}
