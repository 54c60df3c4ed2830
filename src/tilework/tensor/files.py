"""Tensors in safetensors files."""

import os
from collections.abc import Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.formats import safetensors
from tilework.formats.notes import FORMAT_VERSION, NOTES_KEY, NotedType, Notes, read_notes
from tilework.formats.stored import StoredTensor
from tilework.ir.values import encode_hook
from tilework.runtime import Device, HostBuffer, get_device
from tilework.tensor.lazy import stream
from tilework.tensor.tensor import DeviceLike, Tensor, evaluate

__all__ = ["load", "load_metadata", "save"]

_SINGLE_NAME = "tensor"

PathLike = str | os.PathLike[str]


def save(
    path: PathLike,
    tensors: Tensor | Mapping[str, Tensor],
    /,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a tensor, or tensors by name. The file appears whole, or not at all."""
    path, metadata = _path(path), _checked("metadata", {} if metadata is None else metadata, str)
    notes = Notes(FORMAT_VERSION, isinstance(tensors, Tensor))
    named = _checked("tensors", {_SINGLE_NAME: tensors} if notes.is_single else tensors, Tensor)
    for key, mapping in ((NOTES_KEY, metadata), (safetensors.METADATA_KEY, named)):
        if key in mapping:
            raise ArgumentError(f"The name {key!r} is reserved. Choose another.")
    evaluate(*named.values())

    types = {}
    for name, x in named.items():
        if isinstance(x.dtype, DType) and safetensors.can_hold(x.dtype, x.shape):
            types[name] = x.dtype, x.shape
        else:
            types[name], notes.types[name] = (DType.UINT8, (x.nbytes,)), NotedType(x.shape, x.dtype)
    if notes != Notes(FORMAT_VERSION):
        metadata[NOTES_KEY] = msgspec.json.encode(notes, enc_hook=encode_hook).decode()
    # A view would end a tensor's claim to its buffer, and the next write would copy all of them.
    safetensors.write_file(path, types, lambda name: stream.read(named[name].value).data, metadata)


def load(path: PathLike, /, *, device: DeviceLike = None) -> Any:
    """The tensor, or the dictionary of them, that a safetensors file holds. No code from it runs.

    The tensors are read into memory, so they do not depend on the file afterwards.
    """
    path, device = _path(path), get_device(device)
    with safetensors.open_file(path) as (file, header):
        notes, stored = read_notes(header, path)
        tensors = {name: _read(file, x, device) for name, x in stored.items()}
    return tensors[_SINGLE_NAME] if notes.is_single and [*tensors] == [_SINGLE_NAME] else tensors


def load_metadata(path: PathLike, /) -> dict[str, str]:
    """The `metadata` that a safetensors file was saved with."""
    with safetensors.open_file(_path(path)) as (_, header):
        return {key: text for key, text in header.metadata.items() if key != NOTES_KEY}


def _read(file: BufferedReader, stored: StoredTensor, device: Device) -> Tensor:
    buffer = device.device_memory.allocate(stored.nbytes, stored.dtype)
    if isinstance(buffer, HostBuffer):
        stored.read_into(file, buffer.array)
    else:
        buffer.write(stored.read_into(file, np.empty(stored.nbytes, np.uint8)))
    return Tensor.from_buffer(buffer, stored.shape, stored.dtype, device, owned=True)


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
