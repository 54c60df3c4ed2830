"""Where a model's bytes come from: a file or memory, and the files of its external data."""

import errno
import hashlib
import os
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from tilework.dtypes import Array
from tilework.errors import ArgumentError, FileError, FormatError, NotFoundError
from tilework.runtime.host import map_file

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
            close = weakref.finalize(self, os.close, self._descriptor)
            status = os.fstat(self._descriptor)
            self._contents = map_file(self._descriptor, status.st_size)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise FileError(
                    f"Cannot open {path}: too many files are open. Raise `ulimit -n`, or save "
                    "the model's external data as one file."
                ) from None
            reason = getattr(error, "strerror", None) or error
            raise NotFoundError(f"Cannot open {path}: {reason}. Check the path.") from None
        self._version = status.st_size, status.st_mtime_ns
        # A copy that keeps the size and the modification time still has another change time.
        self.identity: object = str(path.resolve()), *self._version, status.st_ctime_ns
        if status.st_size <= _SMALL_BYTES:
            self._contents = self._contents.copy()
            self.identity = hashlib.sha256(self._contents.data).digest()
            # A model may have a file for each of thousands of tensors.
            close()

    def read(self) -> Array:
        """Its bytes, which may be mapped. Call this again before using them at a later time."""
        if self._contents.size > _SMALL_BYTES:
            status = os.fstat(self._descriptor)
            if (status.st_size, status.st_mtime_ns) != self._version:
                raise FormatError(f"{self.path} has changed since it was loaded. Load it again.")
        return self._contents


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
        return memoryview(self._bytes) if self._file is None else self._file.read().data

    def check_external(self) -> None:
        """A parsed model has copied all but its external data, which must not have changed."""
        for file in self._external.values():
            file.read()

    def external(self, location: str) -> File:
        if location not in self._external:
            self._external[location] = File(self._locate(location))
        return self._external[location]

    def _locate(self, location: str) -> Path:
        if self._file is None:
            raise ArgumentError(f"The model has external data in {location!r}. Load it by path.")
        spellings = PurePosixPath(location), PureWindowsPath(location)
        is_plain = "\0" not in location and not any(x.anchor or ".." in x.parts for x in spellings)
        path, folders = self._file.path.parent / location, _data_folders(self._file.path)
        if not (is_plain and any(map(Path(os.path.realpath(path)).is_relative_to, folders))):
            raise FormatError(
                f"{self.name} has external data at {location!r}, which may lie outside its folder. "
                "Save the data beside the model, under a relative location without `..`."
            )
        return path


def _data_folders(model: Path) -> Iterator[Path]:
    """Where the links beside a model may lead."""
    yield (folder := model.parent.resolve())
    yield model.resolve().parent
    # A hub snapshot's files are blobs of its repository, or blobs that the whole cache shares.
    for ancestor in folder.parents:
        if ancestor.name == "snapshots" and "--" in (repository := ancestor.parent).name:
            yield from (repository / "blobs", repository.parent / "blobs")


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
