"""Tensors that lie in files, and are read only when they are asked for."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np

from tilework.dtypes import Array, DType, ElementType, from_storage, storage_bytes
from tilework.errors import FormatError


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file. Its bytes are as Tilework stores its type."""

    key: str
    dtype: ElementType
    shape: tuple[int, ...]
    path: Path
    offset: int
    nbytes: int

    def read(self) -> memoryview:
        """Map the bytes. They leave the process's memory when the view is dropped."""
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapping)[self.offset : self.offset + self.nbytes]

    def read_into(self, file: BufferedReader, data: Array) -> Array:
        """Unlike a mapping, this cannot crash if the file shrinks meanwhile."""
        file.seek(self.offset)
        if file.readinto(data.data) != self.nbytes:
            raise FormatError(f"{self.path} was cut short while it was read. Load it again.")
        return data

    def rows(self) -> Array:
        """The bytes of each index along the first axis, for a type without outer scales."""
        return np.frombuffer(self.read(), np.uint8).reshape(self.shape[0], -1)

    def values(self) -> Array:
        if not isinstance(self.dtype, DType):
            raise FormatError(f"{self.key} in {self.path} is quantized. Store it as plain numbers.")
        return from_storage(np.frombuffer(self.read(), np.uint8), self.dtype, self.shape)

    def relaid(
        self,
        assemble: Callable[[], Array],
        dtype: ElementType | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> "StoredTensor":
        """A tensor whose bytes are those of the array that `assemble` makes at each reading."""
        dtype, shape = dtype or self.dtype, shape or self.shape
        nbytes = storage_bytes(dtype, shape)
        return _Relaid(self.key, dtype, shape, self.path, self.offset, nbytes, assemble)


@dataclass(frozen=True)
class _Relaid(StoredTensor):
    assemble: Callable[[], Array]

    def read(self) -> memoryview:
        return self.assemble().ravel().view(np.uint8).data
