"""Safetensors files as mapped bytes, so that every element type reads alike."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from tilework.dtypes import DType
from tilework.errors import FormatError
from tilework.formats.text_files import REPAIR, unreadable

_LENGTH_BYTES = 8
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file."""

    key: str
    dtype: DType
    shape: tuple[int, ...]
    path: Path
    offset: int
    nbytes: int

    def read(self) -> memoryview:
        """Map the bytes. They leave the process's memory when the view is dropped."""
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapping)[self.offset : self.offset + self.nbytes]


def read_header(path: Path) -> dict[str, StoredTensor]:
    """List a file's tensors, having checked that each one's bytes are all there."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if _LENGTH_BYTES + length > size:
                raise FormatError(f"{path} is cut short, or is not a safetensors file. {REPAIR}")
            header = msgspec.json.decode(file.read(length), type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except OSError as error:
        raise unreadable(path, error) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{path} has a damaged header: {error}. {REPAIR}") from error

    tensors = {}
    for name, entry in entries.items():
        dtype = DType.parse(entry.dtype)
        start, end = (_LENGTH_BYTES + length + offset for offset in entry.data_offsets)
        if end > size:
            raise FormatError(
                f"{path} is cut short: it has {size:,} bytes, and {name} ends at {end:,}. {REPAIR}"
            )
        if end - start != (math.prod(entry.shape) * dtype.bits + 7) // 8:
            raise FormatError(
                f"{path} has a damaged header: {name} is {dtype} of shape {entry.shape}, "
                f"but takes {end - start:,} bytes. {REPAIR}"
            )
        tensors[name] = StoredTensor(name, dtype, entry.shape, path, start, end - start)
    return tensors
