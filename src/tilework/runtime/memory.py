"""Buffers, and the memory resources that they come from."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

import numpy as np

from tilework.dtypes import DType, ElementType
from tilework.errors import ArgumentError, DTypeError, IndexOutOfRangeError, OutOfMemoryError
from tilework.runtime.host import Bytes, map_anonymous, usable_memory

# A cache line, and the widest vector.
ALIGNMENT = 64
_LARGEST_POOL = 1 << 30
_SMALLEST_STEP = 4 * ALIGNMENT
# A smaller block is not worth a system call of its own.
_MAPPED_FROM = 128 << 10

Block = TypeVar("Block")

# Each lets go of buffers that are kept only for speed. They are called before memory is refused.
reclaimers: list[Callable[[], None]] = []


class Buffer(ABC):
    """A range of bytes on a device. Its memory is freed when nothing refers to it any more."""

    __slots__ = ("__weakref__", "address", "nbytes")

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
        """Raise unless these bytes lie within the buffer."""
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise IndexOutOfRangeError(
                f"Bytes {offset} to {offset + nbytes} lie outside a buffer of {self.nbytes} bytes."
            )


class HostBuffer(Buffer):
    """A buffer that the host can address. `array` and its views keep the memory alive too."""

    __slots__ = ("_array",)

    def __init__(self, array: Bytes) -> None:
        self._array = array
        self.nbytes = array.nbytes
        self.address = array.ctypes.data

    @property
    def array(self) -> Bytes:
        """Its bytes, without a copy."""
        return self._array

    def write(self, data: Bytes, offset: int = 0) -> None:
        if not self._array.flags.writeable:
            raise ArgumentError("This buffer wraps read-only memory. Write to a copy of it.")
        self.check_range(offset, data.nbytes)
        self._array[offset : offset + data.nbytes] = flat_bytes(data)

    def read(self, nbytes: int | None = None) -> Bytes:
        if nbytes is not None:
            self.check_range(0, nbytes)
        return self._array[: self.nbytes if nbytes is None else nbytes].copy()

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

    @cached_property
    def capacity(self) -> int:
        """The most bytes that it can hand out."""
        return usable_memory()

    @abstractmethod
    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> Buffer:
        """A buffer aligned to 64 bytes, holding anything, for elements of `dtype`."""

    @property
    @abstractmethod
    def usage(self) -> MemoryUsage:
        """How much memory it holds now."""

    @abstractmethod
    def trim(self) -> None:
        """Give pooled memory back to the system."""

    def wrap(self, data: Bytes) -> Buffer:
        """A buffer holding `data`. It is `data` itself, however aligned, where that can be."""
        buffer = self.allocate(data.nbytes)
        buffer.write(data)
        return buffer


class PooledMemory(MemoryResource, Generic[Block]):
    """Keeps freed blocks for the next request of about their size.

    It takes no lock: a block changes hands in one list operation, and the counts are only advice.
    """

    # Whether buffers may add up to more than the capacity, since untouched pages cost nothing.
    overcommits = False

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity
        self._pool = defaultdict[int, list[Block]](list)
        self._used = self._peak = self._pooled = self._allocations = 0

    @abstractmethod
    def reserve(self, nbytes: int) -> Block:
        """Fresh memory, freed with the last reference to it, or else `MemoryError`."""

    @cached_property
    def capacity(self) -> int:
        return usable_memory() if self._capacity is None else self._capacity

    @property
    def usage(self) -> MemoryUsage:
        return MemoryUsage(self._used, self._peak, max(self._pooled, 0), self._allocations)

    def trim(self) -> None:
        self._pool, self._pooled = defaultdict(list), 0

    def take(self, nbytes: int) -> Block:
        """A block, which counts as in use until it is given to `release`."""
        size = _size_class(nbytes)
        try:
            block = self._pool[size].pop()
            self._pooled -= size
        except IndexError:
            block = self._take_fresh(nbytes)
        self._allocations += 1
        self._used += nbytes
        if self._used > self._peak:
            self._peak = self._used
        return block

    def release(self, block: Block, nbytes: int) -> None:
        """Take a block back, and keep it for reuse if the pool has room."""
        self._used -= nbytes
        size = _size_class(nbytes)
        if self._pooled + size > self._pool_limit:
            if size > self._pool_limit:
                return
            # A pool that overflows is full of sizes that are no longer asked for.
            self.trim()
        self._pooled += size
        self._pool[size].append(block)

    def _take_fresh(self, nbytes: int) -> Block:
        with suppress(MemoryError):
            return self._reserve_within_capacity(nbytes)
        for reclaim in reclaimers:
            reclaim()
        self.trim()
        try:
            return self._reserve_within_capacity(nbytes)
        except MemoryError as error:
            raise self._out_of_memory(nbytes) from error

    def _reserve_within_capacity(self, nbytes: int) -> Block:
        # Memory may be backed lazily, so a request that cannot be met would otherwise succeed
        # here, and fail in a kernel or get the process killed.
        if nbytes + (0 if self.overcommits else self._used + self._pooled) > self.capacity:
            raise MemoryError
        size = _size_class(nbytes)
        # A block that is too large to pool has nothing to gain from the waste of a size class.
        return self.reserve(size if size <= self._pool_limit else nbytes + -nbytes % _SMALLEST_STEP)

    @cached_property
    def _pool_limit(self) -> int:
        return min(_LARGEST_POOL, self.capacity // 16)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"Cannot allocate {nbytes / 1e6:,.0f} MB: Tilework's buffers hold "
            f"{self._used / 1e6:,.0f} MB of {self._describe_capacity()}. "
            "Use smaller tensors or a narrower type, or free some memory."
        )

    def _describe_capacity(self) -> str:
        return f"the device's {self.capacity / 1e6:,.0f} MB, which other processes may share"


class _Loan(HostBuffer):
    """The start of a block, which goes back to its pool when this dies."""

    __slots__ = ("_block", "_memory")

    def __init__(self, memory: "HostMemory", block: HostBuffer, nbytes: int) -> None:
        self._memory = memory
        self._block = block
        self._array = block._array
        self.nbytes = nbytes
        self.address = block.address

    def __del__(self) -> None:
        self._memory.release(self._block, self.nbytes)

    def __reduce__(self) -> tuple[type[HostBuffer], tuple[Bytes]]:
        """A copy must not give the block back too."""
        return HostBuffer, (self.array,)

    @property
    def array(self) -> Bytes:
        """NumPy makes this buffer the base of the array, and so of every view of that."""
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = self.address, False
        return {"data": data, "shape": (self.nbytes,), "typestr": "|u1", "version": 3}


class HostMemory(PooledMemory[HostBuffer]):
    """The host's memory. It holds device-only types only if a device reads it directly."""

    overcommits = True

    def __init__(self, *, device_accessible: bool = False, capacity: int | None = None) -> None:
        super().__init__(capacity)
        self.device_accessible = device_accessible

    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> HostBuffer:
        if not (self.device_accessible or dtype is None or _is_host_compatible(dtype)):
            raise DTypeError(
                f"{dtype} is a device-only type, which plain host memory cannot hold. "
                "Allocate it from the device's `device_memory`."
            )
        return _Loan(self, self.take(nbytes), nbytes)

    def wrap(self, data: Bytes) -> HostBuffer:
        return HostBuffer(flat_bytes(data))

    def reserve(self, nbytes: int) -> HostBuffer:
        return HostBuffer(np.frombuffer(self.reserve_bytes(nbytes), np.uint8))

    def reserve_bytes(self, nbytes: int) -> memoryview:
        """New aligned memory. A large block is mapped."""
        if nbytes < _MAPPED_FROM:
            padded = np.empty(nbytes + ALIGNMENT, np.uint8)
            return padded.data[-padded.ctypes.data % ALIGNMENT :]
        try:
            return map_anonymous(nbytes)
        except OSError as error:
            raise MemoryError from error

    def _describe_capacity(self) -> str:
        return f"the {self.capacity / 1e6:,.0f} MB that this process may use"


def _is_host_compatible(dtype: ElementType) -> bool:
    return isinstance(dtype, DType) and dtype.is_host_compatible


@lru_cache(maxsize=1024)
def _size_class(nbytes: int) -> int:
    """Round up to one of eight sizes between powers of two, so that near sizes share blocks."""
    if nbytes < 0:
        raise ArgumentError(f"A buffer cannot have {nbytes} bytes.")
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST_STEP)
    return max(-(-nbytes // step), 1) * step


def flat_bytes(data: Bytes) -> Bytes:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
