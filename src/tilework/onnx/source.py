"""Where a model's bytes come from: a file or memory, and the files of its external data."""

import hashlib
import os
import stat
import weakref
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from tilework.dtypes import Array
from tilework.errors import ArgumentError, FormatError, NotFoundError

# Up to this size a file is read at once, and known by its contents.
_SMALL_BYTES = 1 << 20


class File:
    """A file as it was when it was opened. It may be renamed or deleted afterwards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise NotFoundError("it is not a regular file")
            self._descriptor = os.open(path, os.O_RDONLY)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise NotFoundError(f"Cannot open {path}: {reason}. Check the path.") from None
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self._contents: Array | None = None
        # A copy that keeps the size and the modification time still has another change time.
        self.identity: object = str(path.resolve()), self.size, self._modified, status.st_ctime_ns
        if self.size <= _SMALL_BYTES:
            self._contents = self.read(0, self.size)
            self.identity = hashlib.sha256(self._contents.data).digest()

    def read(self, offset: int, length: int) -> Array:
        if self._contents is not None:
            return self._contents[offset : offset + length]
        data, done = np.empty(length, np.uint8), 0
        while count := os.preadv(self._descriptor, [data[done:].data], offset + done):
            done += count
        status = os.fstat(self._descriptor)
        if done < length or (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise FormatError(f"{self.path} has changed since it was loaded. Load it again.")
        return data


class Source:
    """A path, a `ModelProto`, or the bytes of one."""

    def __init__(self, model: Any) -> None:
        self._file: File | None = None
        self._external: dict[str, File] = {}
        if isinstance(model, str | os.PathLike):
            self._file = File(Path(os.fsdecode(model)).absolute())
            self.name, self.identity = str(self._file.path), self._file.identity
        else:
            self._bytes = _serialize(model)
            self.name, self.identity = "The model", hashlib.sha256(self._bytes).digest()

    @property
    def locations(self) -> tuple[str, ...]:
        """Those of the external data that has been asked for."""
        return tuple(sorted(self._external))

    def read(self) -> memoryview:
        if self._file is None:
            return memoryview(self._bytes)
        return self._file.read(0, self._file.size).data

    def external(self, location: str) -> File:
        if location not in self._external:
            self._external[location] = File(self._locate(location))
        return self._external[location]

    def _locate(self, location: str) -> Path:
        if self._file is None:
            raise ArgumentError(f"The model has external data in {location!r}. Load it by path.")
        spellings = PurePosixPath(location), PureWindowsPath(location)
        is_plain = "\0" not in location and not any(x.anchor or ".." in x.parts for x in spellings)
        model = self._file.path
        # In a hub snapshot, the model and its data are both links into one folder of blobs.
        folders = model.parent.resolve(), model.resolve().parent
        path = model.parent / location
        if not (is_plain and any(map(Path(os.path.realpath(path)).is_relative_to, folders))):
            raise FormatError(
                f"{self.name} has external data at {location!r}, which may lie outside its folder. "
                "Save the data beside the model, under a relative location without `..`."
            )
        return path


def _serialize(model: Any) -> bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if type(model).__name__ != "ModelProto":
        kind = type(model).__name__
        raise ArgumentError(f"Cannot load a {kind}. Give a path, a ModelProto, or its bytes.")
    from google.protobuf.message import EncodeError

    try:
        serialized: bytes = model.SerializeToString()
    except (EncodeError, ValueError):
        raise ArgumentError(
            "A ModelProto cannot pass 2 GB. Save it with external data, and load it by path."
        ) from None
    return serialized
