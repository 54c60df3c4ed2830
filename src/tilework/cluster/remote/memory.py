"""Buffers in an actor's device."""

import numpy as np

from tilework.cluster.remote.host import Span
from tilework.cluster.remote.link import Handle, Link
from tilework.dtypes import ElementType
from tilework.errors import ArgumentError
from tilework.runtime import Buffer, MemoryResource, MemoryUsage
from tilework.runtime.host import Bytes
from tilework.runtime.memory import flat_bytes

# From here on a round trip costs less than the work, so an error may as well come at once.
_LARGE_BYTES = 256 << 10
# The most in one message, so that Ray's object store never has to hold a whole tensor.
_PIECE_BYTES = 32 << 20


class RemoteBuffer(Buffer):
    __slots__ = ("_handle", "_link", "span")

    def __init__(self, link: Link, handle: Handle, offset: int, nbytes: int) -> None:
        self._link, self._handle = link, handle
        self.span: Span = handle.number, offset, nbytes
        self.address, self.nbytes = offset, nbytes

    def write(self, data: Bytes, offset: int = 0) -> None:
        self.check_range(offset, data.nbytes)
        data, number, offset = flat_bytes(data), self._handle.number, self.address + offset
        if data.nbytes < _LARGE_BYTES:
            self._link.tell("write", number, offset, data.copy())
            return
        for start in range(0, data.nbytes, _PIECE_BYTES):
            self._link.ask("write", number, offset + start, data[start : start + _PIECE_BYTES])

    def read(self, nbytes: int | None = None) -> Bytes:
        nbytes = self.nbytes if nbytes is None else nbytes
        self.check_range(0, nbytes)
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, _PIECE_BYTES):
            piece = self.view(start, min(nbytes - start, _PIECE_BYTES))
            data[start : start + _PIECE_BYTES] = self._link.ask("read", piece.span)
        return data

    def view(self, offset: int, nbytes: int) -> "RemoteBuffer":
        self.check_range(offset, nbytes)
        return RemoteBuffer(self._link, self._handle, self.address + offset, nbytes)

    def copy_from(self, other: Buffer) -> None:
        if isinstance(other, RemoteBuffer) and other._link is self._link:
            self.check_range(0, other.nbytes)
            self._link.tell("copy", self._handle.number, self.address, other.span)
        else:
            super().copy_from(other)


class RemoteMemory(MemoryResource):
    def __init__(self, link: Link, capacity: int) -> None:
        self._link, self.capacity = link, capacity

    def allocate(self, nbytes: int, dtype: ElementType | None = None) -> RemoteBuffer:
        if nbytes < 0:
            raise ArgumentError(f"A buffer cannot have {nbytes} bytes.")
        handle = self._link.handle()
        send = self._link.tell if nbytes < _LARGE_BYTES else self._link.ask
        send("allocate", handle.number, nbytes)
        return RemoteBuffer(self._link, handle, 0, nbytes)

    @property
    def usage(self) -> MemoryUsage:
        usage: MemoryUsage = self._link.ask("usage")
        return usage

    def trim(self) -> None:
        self._link.ask("trim")
