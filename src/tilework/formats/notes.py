"""What safetensors cannot describe is stored as bytes, and described in the file's metadata."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from tilework.dtypes import ElementType, storage_bytes
from tilework.errors import FormatError, TileworkError
from tilework.formats.safetensors import Header
from tilework.formats.stored import StoredTensor
from tilework.ir import TensorType
from tilework.ir.graph import check_type
from tilework.ir.validation import check_sizes
from tilework.ir.values import decode_hook

FORMAT_VERSION = 1
NOTES_KEY = "tilework"


class NotedType(msgspec.Struct):
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    dtype: ElementType


class _Version(msgspec.Struct):
    version: int


class Notes(_Version):
    # Whether one tensor was saved, rather than a dictionary.
    is_single: bool = False
    # The true types of the tensors that are stored as bytes.
    types: dict[str, NotedType] = {}


def read_notes(header: Header, path: Path) -> tuple[Notes, dict[str, StoredTensor]]:
    """The file's notes, and its tensors in their true types."""
    tensors = dict(header.tensors)
    if (text := header.metadata.get(NOTES_KEY)) is None:
        return Notes(FORMAT_VERSION), tensors
    try:
        if (version := msgspec.json.decode(text, type=_Version).version) != FORMAT_VERSION:
            raise FormatError(f"it has version {version}, not {FORMAT_VERSION}.")
        notes = msgspec.json.decode(text, type=Notes, dec_hook=decode_hook)
        for name, stored in header.tensors.items():
            if noted := notes.types.get(name):
                check_sizes(type := TensorType(noted.shape, noted.dtype))
                check_type(type)
                if storage_bytes(noted.dtype, noted.shape) != stored.nbytes:
                    raise FormatError(f"{name} is {type}, but takes {stored.nbytes:,} bytes.")
                tensors[name] = replace(stored, dtype=noted.dtype, shape=noted.shape)
    except (TileworkError, msgspec.DecodeError, RecursionError) as error:
        raise FormatError(
            f"Cannot use Tilework's metadata in {path}: {str(error).rstrip('.')}. "
            "Load it with the version and the formats that saved it, or save it again."
        ) from error
    return notes, tensors
