"""Buffers, and the memory resources that they come from."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from tilework.dtypes import DType, ElementType
from tilework.errors import ArgumentError, DTypeError, IndexOutOfRangeError, OutOfMemoryError
from tilework.runtime.host import Bytes, map_anonymous, usable_memory
from tilework.runtime.locks import ForkSafeLock

# A cache line, and the widest vector.
ALIGNMENT = 64
_LARGEST_POOL = 1 << 30
_SMALLEST_STEP = 4 * ALIGNMENT

Block = TypeVar("Block")

# Each lets go of buffers that are kept only for speed. They are called before memory is refused.
reclaimers: list[Callable[[], None]] = []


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
        self.array[offset : offset + data.nbytes] = flat_bytes(data)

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


class PooledMemory(MemoryResource, Generic[Block]):
    """Keeps freed blocks for the next request of about their size."""

    # Smaller requests are cheap enough to make afresh.
    pooled_from = 0
    # Whether buffers may add up to more than the capacity, since untouched pages cost nothing.
    overcommits = False

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity
        # Re-entrant, since the garbage collector may release a buffer in the middle of any call.
        self._lock = ForkSafeLock()
        self._pool: dict[int, list[Block]] = {}
        self._used = self._peak = self._pooled = self._allocations = 0

    @abstractmethod
    def reserve(self, nbytes: int) -> Block:
        """Fresh memory, freed with the last reference to it, or else `MemoryError`."""

    @cached_property
    def capacity(self) -> int:
        return usable_memory() if self._capacity is None else self._capacity

    @property
    def usage(self) -> MemoryUsage:
        with self._lock:
            return MemoryUsage(self._used, self._peak, self._pooled, self._allocations)

    def trim(self) -> None:
        with self._lock:
            self._pool, self._pooled = {}, 0

    def take(self, nbytes: int) -> Block:
        if nbytes < 0:
            raise ArgumentError(f"A buffer cannot have {nbytes} bytes.")
        if nbytes < self.pooled_from:
            return self.reserve(nbytes)
        with suppress(MemoryError):
            return self._take(nbytes)
        for reclaim in reclaimers:
            reclaim()
        self.trim()
        try:
            return self._take(nbytes)
        except MemoryError as error:
            raise self._out_of_memory(nbytes) from error

    def _take(self, nbytes: int) -> Block:
        size = self._block_size(nbytes)
        with self._lock:
            if blocks := self._pool.get(size):
                self._pooled -= size
                return blocks.pop()
            # Memory may be backed lazily, so a request that cannot be met would otherwise succeed
            # here, and fail in a kernel or get the process killed.
            if nbytes + (0 if self.overcommits else self._used + self._pooled) > self.capacity:
                raise MemoryError
            return self.reserve(size)

    @property
    def _pool_limit(self) -> int:
        return min(_LARGEST_POOL, self.capacity // 16)

    def _block_size(self, nbytes: int) -> int:
        """A block that is too large to pool has nothing to gain from the waste of a size class."""
        size = _size_class(nbytes)
        return size if size <= self._pool_limit else nbytes + -nbytes % _SMALLEST_STEP

    def lend(self, holder: object, block: Block, nbytes: int) -> None:
        """Count a block that `take` gave as in use, for as long as `holder` lives."""
        with self._lock:
            self._used += nbytes
            self._peak = max(self._peak, self._used)
            self._allocations += 1
        weakref.finalize(holder, self._release, block, nbytes).atexit = False

    def _release(self, block: Block, nbytes: int) -> None:
        with self._lock:
            self._used -= nbytes
            if nbytes < self.pooled_from:
                return
            size, bound = _size_class(nbytes), self._pool_limit
            if size > bound:
                return
            # A pool that overflows is full of sizes that are no longer asked for.
            if self._pooled + size > bound:
                self.trim()
            self._pool.setdefault(size, []).append(block)
            self._pooled += size

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"Cannot allocate {nbytes / 1e6:,.0f} MB: Tilework's buffers hold "
            f"{self._used / 1e6:,.0f} MB of {self._describe_capacity()}. "
            "Use smaller tensors or a narrower type, or free some memory."
        )

    def _describe_capacity(self) -> str:
        return f"the device's {self.capacity / 1e6:,.0f} MB, which other processes may share"


class HostMemory(PooledMemory[memoryview]):
    """The host's memory. It holds device-only types only if a device reads it directly."""

    # From this size malloc maps fresh pages for each request, and faulting them in costs more than
    # most kernels do.
    pooled_from = 128 << 10
    overcommits = True

    def __init__(self, *, device_accessible: bool = False, capacity: int | None = None) -> None:
        super().__init__(capacity)
        self.device_accessible = device_accessible

    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> HostBuffer:
        if dtype is not None and not self._holds(dtype):
            raise DTypeError(
                f"{dtype} is a device-only type, which plain host memory cannot hold. "
                "Allocate it from the device's `device_memory`."
            )
        block = self.take(nbytes)
        # NumPy makes this array the base of every view of it, so it is the last to die.
        array = np.frombuffer(block, np.uint8, nbytes)
        self.lend(array, block, nbytes)
        return HostBuffer(array)

    def wrap(self, data: Bytes) -> HostBuffer:
        return HostBuffer(flat_bytes(data))

    def reserve(self, nbytes: int) -> memoryview:
        if nbytes < self.pooled_from:
            padded = np.empty(nbytes + ALIGNMENT, np.uint8)
            return padded.data[-padded.ctypes.data % ALIGNMENT :]
        try:
            return map_anonymous(nbytes)
        except OSError as error:
            raise MemoryError from error

    def _describe_capacity(self) -> str:
        return f"the {self.capacity / 1e6:,.0f} MB that this process may use"

    def _holds(self, dtype: ElementType) -> bool:
        return self.device_accessible or (isinstance(dtype, DType) and dtype.is_host_compatible)


def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes between powers of two, so that near sizes share blocks."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST_STEP)
    return max(-(-nbytes // step), 1) * step


def flat_bytes(data: Bytes) -> Bytes:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
