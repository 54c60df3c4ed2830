"""Memory that the host reaches only through a driver."""

import itertools
import os
import weakref
from abc import abstractmethod
from typing import Generic, TypeVar

import numpy as np

from tilework.dtypes import ElementType
from tilework.errors import DeviceError
from tilework.runtime.host import Bytes
from tilework.runtime.memory import Buffer, PooledMemory, flat_bytes

# What the driver gives for an allocation. Dropping the last reference to it frees the memory.
Block = TypeVar("Block")

# A part of a pinned transfer: large enough to fill the bus, and small enough to keep pinned.
TRANSFER_BYTES = 4 << 20
# Far enough apart that no buffer reaches the next.
_addresses = itertools.count(1 << 40, 1 << 40)


def expect_process(starter: int) -> None:
    """A child has none of the driver's threads, and would wait for them for ever."""
    if os.getpid() != starter:
        raise DeviceError(
            "The GPU was listed or opened before `fork`, and its driver does not survive that. "
            "Start processes with `spawn`, or use the device only in the child."
        )


class DeviceBuffer(Buffer, Generic[Block]):
    def __init__(
        self,
        memory: "DeviceMemory[Block]",
        block: Block,
        offset: int,
        nbytes: int,
        base: object = None,
    ) -> None:
        self.memory, self.block, self.offset, self.nbytes = memory, block, offset, nbytes
        self.address = memory.address_of(block) + offset
        # A view keeps its buffer, and so the block, out of the pool.
        self._base = base

    def write(self, data: Bytes, offset: int = 0) -> None:
        self.memory.check_process()
        self.check_range(offset, data.nbytes)
        if data.nbytes:
            self.memory.upload(self.block, self.offset + offset, flat_bytes(data))

    def read(self, nbytes: int | None = None) -> Bytes:
        self.memory.check_process()
        self.check_range(0, nbytes or 0)
        data = np.empty(self.nbytes if nbytes is None else nbytes, np.uint8)
        if data.nbytes:
            self.memory.download(self.block, self.offset, data)
        return data

    def view(self, offset: int, nbytes: int) -> "DeviceBuffer[Block]":
        self.check_range(offset, nbytes)
        return DeviceBuffer(self.memory, self.block, self.offset + offset, nbytes, self)

    def copy_from(self, other: Buffer) -> None:
        if not (isinstance(other, DeviceBuffer) and other.memory is self.memory):
            super().copy_from(other)
        elif other.nbytes:
            self.memory.check_process()
            self.check_range(0, other.nbytes)
            self.memory.copy(self.block, self.offset, other.block, other.offset, other.nbytes)


class DeviceMemory(PooledMemory[Block]):
    """A back end supplies `reserve` and the three copies, which happen in the queue's order."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._addresses = weakref.WeakKeyDictionary[Block, int]()
        self._process = os.getpid()

    def check_process(self) -> None:
        expect_process(self._process)

    @abstractmethod
    def upload(self, block: Block, offset: int, data: Bytes) -> None:
        """`data` may change as soon as this returns."""

    @abstractmethod
    def download(self, block: Block, offset: int, data: Bytes) -> None: ...

    @abstractmethod
    def copy(self, target: Block, to: int, source: Block, offset: int, nbytes: int) -> None: ...

    def address_of(self, block: Block) -> int:
        """Where a driver hides addresses, a number that no other block has ever had."""
        if block not in self._addresses:
            self._addresses[block] = next(_addresses) % (1 << 63)
        return self._addresses[block]

    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> DeviceBuffer[Block]:
        self.check_process()
        block = self.take(nbytes)
        buffer = DeviceBuffer(self, block, 0, nbytes)
        weakref.finalize(buffer, self.release, block, nbytes).atexit = False
        return buffer
