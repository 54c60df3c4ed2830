"""Tensors in safetensors files.

What the format cannot describe is stored as bytes, and described in the file's metadata.
"""

import os
from collections.abc import Mapping
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from tilework.dtypes import DType, ElementType, storage_bytes
from tilework.errors import ArgumentError, FormatError, TileworkError
from tilework.formats import safetensors
from tilework.formats.safetensors import StoredTensor
from tilework.ir import TensorType
from tilework.ir.graph import check_type
from tilework.ir.values import decode_hook, encode_hook
from tilework.runtime import Device, HostBuffer, get_device
from tilework.tensor.exchange import stored_bytes
from tilework.tensor.tensor import DeviceLike, Tensor, evaluate

__all__ = ["load", "load_metadata", "save"]

FORMAT_VERSION = 1
_METADATA_KEY, _SINGLE_NAME = "tilework", "tensor"

PathLike = str | os.PathLike[str]


class _Type(msgspec.Struct):
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    dtype: ElementType


class _Version(msgspec.Struct):
    version: int


class _Notes(_Version):
    # Whether one tensor was saved, rather than a dictionary.
    is_single: bool = False
    # The true types of the tensors that are stored as bytes.
    types: dict[str, _Type] = {}


def save(
    path: PathLike,
    tensors: Tensor | Mapping[str, Tensor],
    /,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a tensor, or tensors by name. The file appears whole, or not at all."""
    path, metadata = _path(path), _checked("metadata", {} if metadata is None else metadata, str)
    notes = _Notes(FORMAT_VERSION, isinstance(tensors, Tensor))
    named = _checked("tensors", {_SINGLE_NAME: tensors} if notes.is_single else tensors, Tensor)
    for key, mapping in ((_METADATA_KEY, metadata), (safetensors.METADATA_KEY, named)):
        if key in mapping:
            raise ArgumentError(f"The name {key!r} is reserved. Choose another.")
    evaluate(*named.values())

    types = {}
    for name, x in named.items():
        if isinstance(x.dtype, DType) and safetensors.can_hold(x.dtype, x.shape):
            types[name] = x.dtype, x.shape
        else:
            types[name], notes.types[name] = (DType.UINT8, (x.nbytes,)), _Type(x.shape, x.dtype)
    if notes != _Notes(FORMAT_VERSION):
        metadata[_METADATA_KEY] = msgspec.json.encode(notes, enc_hook=encode_hook).decode()
    safetensors.write_file(path, types, lambda name: stored_bytes(named[name]).data, metadata)


def load(path: PathLike, /, *, device: DeviceLike = None) -> Any:
    """The tensor, or the dictionary of them, that a safetensors file holds. No code from it runs.

    The tensors are read into memory, so they do not depend on the file afterwards.
    """
    path, device = _path(path), get_device(device)
    with safetensors.open_file(path) as (file, header):
        notes = _read_notes(header, path)
        tensors = {
            name: _read(file, stored, notes.types.get(name), device)
            for name, stored in header.tensors.items()
        }
    return tensors[_SINGLE_NAME] if notes.is_single and [*tensors] == [_SINGLE_NAME] else tensors


def load_metadata(path: PathLike, /) -> dict[str, str]:
    """The `metadata` that a safetensors file was saved with."""
    with safetensors.open_file(_path(path)) as (_, header):
        return {key: text for key, text in header.metadata.items() if key != _METADATA_KEY}


def _read(
    file: BufferedReader, stored: StoredTensor, noted: _Type | None, device: Device
) -> Tensor:
    true = noted or stored
    buffer = device.device_memory.allocate(stored.nbytes, true.dtype)
    if isinstance(buffer, HostBuffer):
        stored.read_into(file, buffer.array)
    else:
        buffer.write(stored.read_into(file, np.empty(stored.nbytes, np.uint8)))
    return Tensor.from_buffer(buffer, true.shape, true.dtype, device, owned=True)


def _read_notes(header: safetensors.Header, path: Path) -> _Notes:
    if (text := header.metadata.get(_METADATA_KEY)) is None:
        return _Notes(FORMAT_VERSION)
    try:
        if (version := msgspec.json.decode(text, type=_Version).version) != FORMAT_VERSION:
            raise FormatError(f"it has version {version}, not {FORMAT_VERSION}.")
        notes = msgspec.json.decode(text, type=_Notes, dec_hook=decode_hook)
        for name, stored in header.tensors.items():
            if noted := notes.types.get(name):
                type = check_type(TensorType(noted.shape, noted.dtype))
                if storage_bytes(noted.dtype, noted.shape) != stored.nbytes:
                    raise FormatError(f"{name} is {type}, but takes {stored.nbytes:,} bytes.")
    except (TileworkError, msgspec.DecodeError, RecursionError) as error:
        raise FormatError(
            f"Cannot use Tilework's metadata in {path}: {str(error).rstrip('.')}. "
            "Load it with the version and the formats that saved it, or save it again."
        ) from error
    return notes


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected a path, not a {type(path).__name__}. The path comes first.")
    return Path(path)


def _checked(what: str, mapping: object, kind: type) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"Cannot save a {type(mapping).__name__} as {what}. Pass a dictionary.")
    for key, value in mapping.items():
        if not isinstance(key, str) or not isinstance(value, kind):
            raise ArgumentError(
                f"The {what} map {key!r} to a {type(value).__name__}. "
                f"Map each name, a str, to a {kind.__name__}."
            )
    return dict(mapping)
