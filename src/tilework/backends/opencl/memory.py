"""An OpenCL device's memory, and the pinned memory that transfers go through."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from tilework.backends.gpu import DeviceMemory
from tilework.backends.gpu.memory import TRANSFER_BYTES
from tilework.errors import DeviceError, OutOfMemoryError
from tilework.runtime.host import Bytes, usable_memory
from tilework.runtime.memory import ALIGNMENT, HostMemory


@contextmanager
def driver_errors(action: str) -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise OutOfMemoryError(
            f"The OpenCL device has too little memory to {action}. Let go of some tensors."
        ) from error
    except cl.Error as error:
        raise DeviceError(
            f"The OpenCL driver failed to {action}. Update it, or use another device. {error}"
        ) from error


def _committed_buffer(queue: cl.CommandQueue, flags: int, nbytes: int) -> cl.Buffer:
    """Drivers allocate at first use, so this uses the buffer before it is trusted."""
    try:
        buffer = cl.Buffer(queue.context, flags, nbytes)
        cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.uint8), 0, 1).wait()
    except cl.Error as error:
        if error.code in (cl.status_code.OUT_OF_RESOURCES, cl.status_code.OUT_OF_HOST_MEMORY):
            raise MemoryError from error
        raise
    return buffer


class PinnedMemory(HostMemory):
    """OpenCL's way to pages that stay where they are is to map a buffer allocated on the host."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        super().__init__(device_accessible=True)
        self._queue = queue

    def reserve_bytes(self, nbytes: int) -> memoryview:
        size, access = nbytes + ALIGNMENT, cl.map_flags.READ | cl.map_flags.WRITE
        # pyopencl's declaration leaves out the event that comes with the array.
        map_buffer: Any = cl.enqueue_map_buffer
        with driver_errors("pin memory"):
            buffer = _committed_buffer(self._queue, cl.mem_flags.ALLOC_HOST_PTR, size)
            array, _ = map_buffer(self._queue, buffer, access, 0, (size,), np.uint8)
        return memoryview(array)[-array.ctypes.data % ALIGNMENT :]


@dataclass(eq=False)
class Block:
    """Unlike the driver's object, it never equals one that has since taken its handle."""

    buffer: cl.Buffer


class OpenClMemory(DeviceMemory[Block]):
    def __init__(self, queue: cl.CommandQueue, pinned: PinnedMemory) -> None:
        device = queue.device
        is_shared = device.type & cl.device_type.CPU
        super().__init__(min(device.global_mem_size, usable_memory() if is_shared else 1 << 63))
        self._queue, self._pinned = queue, pinned
        self._largest = device.max_mem_alloc_size

    def take(self, nbytes: int) -> Block:
        if self._largest < nbytes <= self.capacity:
            raise OutOfMemoryError(
                f"Cannot allocate {nbytes / 1e6:,.0f} MB: this OpenCL device holds at most "
                f"{self._largest / 1e6:,.0f} MB in one buffer. Split the tensor, or use a "
                "narrower type."
            )
        return super().take(nbytes)

    def reserve(self, nbytes: int) -> Block:
        # The pool rounds sizes up, which must not take one past the limit.
        nbytes, usage = min(nbytes, self._largest), self.usage
        # A driver that is backed by the host's pages never refuses, and the process is killed.
        if usage.used_bytes + usage.pooled_bytes + nbytes > self.capacity:
            raise MemoryError
        with driver_errors("allocate a buffer"):
            return Block(_committed_buffer(self._queue, cl.mem_flags.READ_WRITE, nbytes))

    def upload(self, block: Block, offset: int, data: Bytes) -> None:
        with driver_errors("copy to the device"):
            for start, part, staged in self._staged(data):
                staged[:] = part
                cl.enqueue_copy(self._queue, block.buffer, staged, dst_offset=offset + start)

    def download(self, block: Block, offset: int, data: Bytes) -> None:
        with driver_errors("finish its kernels and copy from the device"):
            for start, part, staged in self._staged(data):
                cl.enqueue_copy(self._queue, staged, block.buffer, src_offset=offset + start)
                part[:] = staged

    def copy(self, target: Block, to: int, source: Block, offset: int, nbytes: int) -> None:
        with driver_errors("copy a buffer"):
            cl.enqueue_copy(
                self._queue,
                target.buffer,
                source.buffer,
                byte_count=nbytes,
                src_offset=offset,
                dst_offset=to,
            )

    def _staged(self, data: Bytes) -> Iterator[tuple[int, Bytes, Bytes]]:
        """Each part of `data`, with where it starts and pinned memory of its size."""
        pinned = self._pinned.allocate(min(data.nbytes, TRANSFER_BYTES)).array
        for start in range(0, data.nbytes, TRANSFER_BYTES):
            part = data[start : start + TRANSFER_BYTES]
            yield start, part, pinned[: part.nbytes]
