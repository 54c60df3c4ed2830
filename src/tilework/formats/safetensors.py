"""Safetensors files as bytes, so that every element type reads and writes alike."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tilework.dtypes import DType
from tilework.errors import FormatError, NotFoundError
from tilework.formats.stored import StoredTensor
from tilework.formats.text_files import REPAIR, is_present, unreadable
from tilework.ir.validation import MOST_DIMENSIONS, MOST_ELEMENTS
from tilework.writing import replacing

METADATA_KEY = "__metadata__"
_LENGTH_BYTES, _LONGEST_HEADER = 8, 100_000_000
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_DTYPES = {
    name: DType.parse(name)
    for name in "BOOL U8 U16 U32 U64 I8 I16 I32 I64 F4 F8_E4M3 F8_E5M2 BF16 F16 F32 F64".split()  # noqa: SIM905
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MOST_DIMENSIONS)]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class Header:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


@contextmanager
def open_file(path: Path) -> Iterator[tuple[BufferedReader, Header]]:
    """A file and its header, having checked that each tensor's bytes are all there."""
    if not is_present(path):
        raise NotFoundError(f"Cannot read {path}: there is no such file. Check the path.")
    try:
        with path.open("rb") as file:
            yield file, _parse(file, path)
    except OSError as error:
        raise unreadable(path, error) from error


def read_header(path: Path) -> Header:
    with open_file(path) as (_, header):
        return header


def _parse(file: BufferedReader, path: Path) -> Header:
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if _LENGTH_BYTES + length > size or length > _LONGEST_HEADER:
        raise FormatError(f"{path} is cut short, or is not a safetensors file. {REPAIR}")
    try:
        header = msgspec.json.decode(file.read(length), type=dict[str, object])
        metadata = msgspec.convert(header.pop(METADATA_KEY, None) or {}, dict[str, str])
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(path, str(error)) from error

    tensors, position = {}, _LENGTH_BYTES + length
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if (dtype := _DTYPES.get(entry.dtype)) is None:
            raise FormatError(
                f"{name} in {path} has the type {entry.dtype}, which Tilework lacks. "
                f"Save it as one of {', '.join(_DTYPES)}."
            )
        start, end = (_LENGTH_BYTES + length + offset for offset in entry.data_offsets)
        if end > size:
            raise FormatError(
                f"{path} is cut short: it has {size:,} bytes, and {name} ends at {end:,}. {REPAIR}"
            )
        is_huge = math.prod(filter(None, entry.shape)) > MOST_ELEMENTS
        if is_huge or end - start != dtype.nbytes(math.prod(entry.shape)):
            raise _damaged(
                path, f"{name} is {dtype} of shape {entry.shape}, but takes {end - start:,} bytes"
            )
        if start != position:
            raise _damaged(path, f"{name} does not start where the tensor before it ends")
        tensors[name] = StoredTensor(name, dtype, entry.shape, path, start, end - start)
        position = end
    if position != size:
        raise _damaged(path, f"no tensor has the last {size - position:,} bytes")
    return Header({name: tensors[name] for name in entries}, metadata)


def _damaged(path: Path, reason: str) -> FormatError:
    return FormatError(f"{path} has a damaged header: {reason}. {REPAIR}")


def can_hold(dtype: DType, shape: Sequence[int]) -> bool:
    """PyTorch reads 4-bit elements in pairs along the last axis."""
    return dtype in _NAMES and not (dtype.is_packed and math.prod(shape[-1:]) % 2)


def write_file(
    path: Path,
    types: Mapping[str, tuple[DType, tuple[int, ...]]],
    read: Callable[[str], memoryview],
    metadata: Mapping[str, str],
) -> None:
    """Write tensors of these types. `read` gives their bytes, and is asked for one at a time."""
    header: dict[str, Any] = {METADATA_KEY: metadata} if metadata else {}
    header |= dict.fromkeys(types)
    # The format allows no gaps. With the widest types first, every tensor is aligned without any.
    order, position = sorted(types, key=lambda name: -types[name][0].alignment), 0
    for name in order:
        dtype, shape = types[name]
        start, position = position, position + dtype.nbytes(math.prod(shape))
        header[name] = _Entry(_NAMES[dtype], shape, (start, position))
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with replacing(path) as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        file.writelines(map(read, order))
