"""Buffers, and the memory resources that they come from."""

import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilework.dtypes import DType, ElementType
from tilework.errors import ArgumentError, DTypeError, IndexOutOfRangeError, OutOfMemoryError
from tilework.runtime.host import Bytes, map_anonymous, usable_memory
from tilework.runtime.locks import ForkSafeLock

# A cache line, and the widest vector.
ALIGNMENT = 64
# From this size malloc maps fresh pages for each request, and faulting them in costs more than
# most kernels do.
_POOLED_FROM = 128 << 10
_LARGEST_POOL = 1 << 30


class Buffer(ABC):
    """A range of bytes on a device. Its memory is freed when nothing refers to it any more."""

    nbytes: int
    address: int

    @abstractmethod
    def write(self, data: Bytes, offset: int = 0) -> None:
        """Copy `data` in from the host, starting at `offset`."""

    @abstractmethod
    def read(self, nbytes: int | None = None) -> Bytes:
        """Copy the first `nbytes`, or all, out to the host."""

    @abstractmethod
    def view(self, offset: int, nbytes: int) -> "Buffer":
        """A part of this buffer that shares its memory and keeps it alive."""

    def copy_from(self, other: "Buffer") -> None:
        """Copy all of `other`, which may be on any device, to the start of this buffer."""
        self.write(other.array if isinstance(other, HostBuffer) else other.read())

    def check_range(self, offset: int, nbytes: int) -> None:
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise IndexOutOfRangeError(
                f"Bytes {offset} to {offset + nbytes} lie outside a buffer of {self.nbytes} bytes."
            )


class HostBuffer(Buffer):
    """A buffer that the host can address. `array` and its views keep the memory alive too."""

    def __init__(self, array: Bytes) -> None:
        self.array = array
        self.nbytes = array.nbytes
        self.address = array.ctypes.data

    def write(self, data: Bytes, offset: int = 0) -> None:
        if not self.array.flags.writeable:
            raise ArgumentError("This buffer wraps read-only memory. Write to a copy of it.")
        self.check_range(offset, data.nbytes)
        self.array[offset : offset + data.nbytes] = _flat_bytes(data)

    def read(self, nbytes: int | None = None) -> Bytes:
        if nbytes is not None:
            self.check_range(0, nbytes)
        return self.array[:nbytes].copy()

    def view(self, offset: int, nbytes: int) -> "HostBuffer":
        self.check_range(offset, nbytes)
        return HostBuffer(self.array[offset : offset + nbytes])


@dataclass(frozen=True)
class MemoryUsage:
    """Bytes as they were asked for, whether touched or not. Wrapped memory is not counted."""

    used_bytes: int
    peak_bytes: int
    pooled_bytes: int
    allocations: int


class MemoryResource(ABC):
    """One kind of a device's memory."""

    @abstractmethod
    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> Buffer:
        """A buffer aligned to 64 bytes, holding anything, for elements of `dtype`."""

    @property
    @abstractmethod
    def usage(self) -> MemoryUsage: ...

    @abstractmethod
    def trim(self) -> None:
        """Give pooled memory back to the system."""

    def wrap(self, data: Bytes) -> Buffer:
        """A buffer holding `data`. It is `data` itself, however aligned, where that can be."""
        buffer = self.allocate(data.nbytes)
        buffer.write(data)
        return buffer


class HostMemory(MemoryResource):
    """The host's memory. It holds device-only types only if a device reads it directly."""

    def __init__(self, *, device_accessible: bool = False, capacity: int | None = None) -> None:
        self.device_accessible = device_accessible
        self._capacity = capacity
        # Re-entrant, since the garbage collector may release a buffer in the middle of any call.
        self._lock = ForkSafeLock()
        self._pool: dict[int, list[memoryview]] = {}
        self._used = self._peak = self._pooled = self._allocations = 0

    @cached_property
    def capacity(self) -> int:
        return usable_memory() if self._capacity is None else self._capacity

    @property
    def usage(self) -> MemoryUsage:
        with self._lock:
            return MemoryUsage(self._used, self._peak, self._pooled, self._allocations)

    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> HostBuffer:
        if nbytes < 0:
            raise ArgumentError(f"A buffer cannot have {nbytes} bytes.")
        if dtype is not None and not self._holds(dtype):
            raise DTypeError(
                f"{dtype} is a device-only type, which plain host memory cannot hold. "
                "Allocate it from the device's `device_memory`."
            )
        with self._lock:
            block = self._take_block(nbytes)
            self._used += nbytes
            self._peak = max(self._peak, self._used)
            self._allocations += 1
        # NumPy makes this array the base of every view of it, so it is the last to die.
        array = np.frombuffer(block, np.uint8, nbytes)
        weakref.finalize(array, self._release, block, nbytes).atexit = False
        return HostBuffer(array)

    def wrap(self, data: Bytes) -> HostBuffer:
        return HostBuffer(_flat_bytes(data))

    def trim(self) -> None:
        with self._lock:
            self._pool, self._pooled = {}, 0

    def _holds(self, dtype: ElementType) -> bool:
        return self.device_accessible or (isinstance(dtype, DType) and dtype.is_host_compatible)

    def _take_block(self, nbytes: int) -> memoryview:
        if nbytes < _POOLED_FROM:
            padded = np.empty(nbytes + ALIGNMENT, np.uint8)
            return padded.data[-padded.ctypes.data % ALIGNMENT :]
        # Pages are mapped lazily, so a request that can never be met would otherwise succeed
        # here, and get the process killed later.
        if nbytes > self.capacity:
            raise self._out_of_memory(nbytes)
        size = _size_class(nbytes)
        if blocks := self._pool.get(size):
            self._pooled -= size
            return blocks.pop()
        try:
            return map_anonymous(size)
        except OSError as error:
            if not self._pooled:
                raise self._out_of_memory(nbytes) from error
        self.trim()
        return self._take_block(nbytes)

    def _release(self, block: memoryview, nbytes: int) -> None:
        with self._lock:
            self._used -= nbytes
            if nbytes < _POOLED_FROM:
                return
            bound = min(_LARGEST_POOL, self.capacity // 16)
            if len(block) > bound:
                return
            # A pool that overflows is full of sizes that are no longer asked for.
            if self._pooled + len(block) > bound:
                self.trim()
            self._pool.setdefault(len(block), []).append(block)
            self._pooled += len(block)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"Cannot allocate {nbytes / 1e6:,.0f} MB: this process may use "
            f"{self.capacity / 1e6:,.0f} MB, and its buffers hold {self._used / 1e6:,.0f} MB. "
            "Use smaller tensors or a narrower type, or raise the memory limit."
        )


def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes between powers of two, so that near sizes share blocks."""
    step = 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


def _flat_bytes(data: Bytes) -> Bytes:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
