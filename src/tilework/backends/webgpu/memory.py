"""Device memory as chunks that each fit in a binding, and that are copied in whole words."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import wgpu

from tilework.backends.gpu import DeviceBuffer, DeviceMemory
from tilework.runtime.host import Bytes, usable_memory
from tilework.runtime.locks import ForkSafeLock

_WORD = 4
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
# wgpu stages each transfer in pinned memory of its own, of which there may be little.
_LARGEST_TRANSFER = 32 << 20


class Block:
    def __init__(self, chunks: list[Any]) -> None:
        self.chunks = chunks
        # A cached bind group would keep the memory otherwise.
        for chunk in chunks:
            weakref.finalize(self, chunk.destroy).atexit = False


class WebGpuMemory(DeviceMemory[Block]):
    def __init__(self, device: Any) -> None:
        # WebGPU does not tell how much memory there is. Apple's GPUs share the host's.
        super().__init__(usable_memory())
        self._device, limits = device, device.limits
        # Shaders count a chunk's bytes in 32 bits.
        most = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 1 << 31)
        self.chunk_bytes: int = 1 << most.bit_length() - 1
        # Nothing may come between reading a word and writing it back with some bytes changed.
        self._queue_lock = ForkSafeLock()

    def reserve(self, nbytes: int) -> Block:
        sizes = (min(left, self.chunk_bytes) for left in range(nbytes, 0, -self.chunk_bytes))
        # wgpu's error for a lack of memory is a `MemoryError`.
        return Block([self._device.create_buffer(size=size, usage=_USAGE) for size in sizes])

    def locate(self, buffer: DeviceBuffer[Block]) -> tuple[list[Any], int]:
        """The chunks that a buffer covers, and where in the first it starts."""
        chunks = buffer.block.chunks
        # An empty buffer needs a binding too, and may lie at the very end of its block.
        first = min(buffer.offset // self.chunk_bytes, len(chunks) - 1)
        last = max((buffer.offset + buffer.nbytes - 1) // self.chunk_bytes, first)
        return chunks[first : last + 1], buffer.offset - first * self.chunk_bytes

    def submit(self, encoder: Any) -> None:
        with self._queue_lock:
            self._device.queue.submit([encoder.finish()])

    def upload(self, block: Block, offset: int, data: Bytes) -> None:
        queue = self._device.queue
        for chunk, start, part in self._pieces(block, offset, data.nbytes):
            words, end = data[part], start + part.stop - part.start
            with self._queue_lock:
                if start % _WORD or end % _WORD:
                    before = self._read(chunk, start - start % _WORD, start % _WORD)
                    words = np.concatenate([before, words, self._read(chunk, end, -end % _WORD)])
                queue.write_buffer(chunk, start - start % _WORD, words)
                # A write keeps its staging memory until it has been submitted.
                queue.submit([])

    def download(self, block: Block, offset: int, data: Bytes) -> None:
        for chunk, start, part in self._pieces(block, offset, data.nbytes):
            data[part] = self._read(chunk, start, part.stop - part.start)

    def copy(self, target: Block, to: int, source: Block, offset: int, nbytes: int) -> None:
        # The device copies only whole words, and not within a buffer. The host does the rest.
        is_direct = target is not source and to % _WORD == offset % _WORD == 0
        direct = nbytes - nbytes % _WORD if is_direct else 0
        encoder = self._device.create_command_encoder()
        for origin, start, part in self._pieces(source, offset, direct):
            for chunk, at, run in self._pieces(target, to + part.start, part.stop - part.start):
                size = run.stop - run.start
                encoder.copy_buffer_to_buffer(origin, start + run.start, chunk, at, size)
        self.submit(encoder)
        rest = np.empty(nbytes - direct, np.uint8)
        self.download(source, offset + direct, rest)
        self.upload(target, to + direct, rest)

    def _pieces(self, block: Block, offset: int, nbytes: int) -> Iterator[tuple[Any, int, slice]]:
        """Cuts a range into transfers: a chunk, a place in it, and the part of the range there."""
        step, done = min(self.chunk_bytes, _LARGEST_TRANSFER), 0
        while done < nbytes:
            chunk, start = divmod(offset + done, self.chunk_bytes)
            size = min(nbytes - done, step - start % step)
            yield block.chunks[chunk], start, slice(done, done + size)
            done += size

    def _read(self, chunk: Any, start: int, nbytes: int) -> Bytes:
        if not nbytes:
            return np.empty(0, np.uint8)
        before, after = start % _WORD, -(start + nbytes) % _WORD
        with self._queue_lock:
            words = self._device.queue.read_buffer(chunk, start - before, before + nbytes + after)
        return np.frombuffer(words, np.uint8, nbytes, before)
