"""The disk cache, shared by threads and processes. Any fault in it is only a miss.

An entry is one file: a payload, a header, then a trailer with their lengths and a checksum. The
payload comes first so that it is aligned for mapping, and is the one part that is not checksummed.
A small entry is all header.
"""

import functools
import hashlib
import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

from tilework import settings
from tilework.errors import NotFoundError
from tilework.runtime.host import Bytes, map_anonymous, map_file, settle_file

# Writes a payload to the file and returns a header.
Writer = Callable[[BinaryIO], bytes]

_TRAILER = struct.Struct("<QQ32s")


class Stored(NamedTuple):
    """An entry's file."""

    used_ns: int
    nbytes: int
    path: Path


class DiskCache:
    """Entries in `folder`, of which the least recently used go when they pass `limit` bytes.

    A sealed one is never written, and refuses to build what it lacks.
    """

    def __init__(self, folder: Path, limit: int, is_sealed: bool = False) -> None:
        self.folder = folder
        self.limit = limit
        self.is_sealed = is_sealed
        # The bytes that may be written before the folder has to be measured again.
        self._allowance = 0

    @staticmethod
    def instance() -> "DiskCache":
        """The cache that the settings name at this moment."""
        folder = settings.cache_folder() / "entries"
        return _shared(folder, settings.cache_bytes(), settings.is_cache_sealed())

    @staticmethod
    def key(*parts: object) -> str:
        """A digest of everything that shapes an entry: any values that msgspec can encode."""
        return hashlib.sha256(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest()

    def get(self, key: str) -> bytes | None:
        """The bytes under a key, or None for a miss."""
        entry = self.map(key)
        return None if entry is None else entry[0]

    def get_or_build(self, key: str, build: Callable[[], bytes]) -> bytes:
        """The entry's bytes. On a miss one caller builds them, and the others wait for it."""
        build_once = functools.cache(build)
        return self.map_or_build(key, lambda _: build_once())[0]

    def put(self, key: str, data: bytes) -> None:
        """Add or replace an entry, if the cache can be written."""
        if self.is_writable:
            with suppress(OSError), self._lock(key):
                self._build(key, lambda _: data)

    @property
    def is_writable(self) -> bool:
        """Whether it exists, and can gain entries."""
        return not self.is_sealed and os.access(self.folder, os.W_OK)

    def remember(self, key: str, find: Callable[[], bytes]) -> bytes:
        """As `get_or_build`, for a fact about this machine, which a sealed cache cannot know."""
        return (self.get(key) or find()) if self.is_sealed else self.get_or_build(key, find)

    def map(self, key: str) -> tuple[bytes, Bytes] | None:
        """The entry's header, and its payload mapped read-only. It takes no lock."""
        path = self._path(key, "entry")
        try:
            entry = _read(path, key)
        except OSError:
            return None
        if not self.is_sealed:
            # Eviction goes by modification time, since many file systems do not record access.
            with suppress(OSError):
                os.utime(path)
        return entry

    def map_or_build(self, key: str, write: Writer) -> tuple[bytes, Bytes]:
        """As `map`, with `write` making the entry on a miss.

        If the disk fails or fills, `write` is called afresh on a file in memory.
        """
        if entry := self.map(key):
            return entry
        if self.is_sealed:
            raise NotFoundError(
                f"The sealed cache in {self.folder.parent} lacks an entry, or this user cannot "
                "read it. Run `tilework prepare` with the same model, options, packages and "
                "TILEWORK_ISA, or unset TILEWORK_CACHE_SEALED."
            )
        if self._allowance <= 0:
            # Before the build, which may need their room, or be killed in its turn.
            self._remove_leftovers()
        with suppress(OSError), self._lock(key):
            if entry := self.map(key) or self._build(key, write):
                return entry
        return _build_in_memory(write)

    def entries(self) -> list[Stored]:
        """Least recently used first."""
        found = []
        for path in self.folder.glob("*.entry"):
            with suppress(OSError):
                status = path.stat()
                found.append(Stored(status.st_mtime_ns, status.st_size, path))
        return sorted(found)

    def clear(self) -> int:
        """Remove the entries, and give the number that could not be. Mapped payloads stay valid."""
        self._remove_leftovers()
        return sum(not _remove(entry.path) for entry in self.entries())

    def _path(self, key: str, kind: str) -> Path:
        return self.folder / f"{key}.{kind}"

    @contextmanager
    def _lock(self, key: str, timeout: float = -1) -> Iterator[None]:
        """The lock only saves work: two builders at once would still publish whole entries."""
        import filelock

        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._path(key, "lock")
        with filelock.FileLock(path, timeout):
            try:
                yield
            finally:
                _remove(path)

    def _build(self, key: str, write: Writer) -> tuple[bytes, Bytes] | None:
        partial = self._path(key, f"{os.urandom(8).hex()}.partial")
        try:
            # Windows renames no file that is open or mapped, so it is read afresh.
            if (nbytes := _write(partial, key, write)) > self.limit:
                return _read(partial, key)
            entry = _read(partial.replace(self._path(key, "entry")), key)
            self._account(nbytes)
            return entry
        finally:
            _remove(partial)

    def _account(self, nbytes: int) -> None:
        self._allowance -= nbytes
        if self._allowance < 0:
            # Other processes write here too, so look again before long even if there is room.
            self._allowance = min(self.limit - self._evict(), self.limit // 16)

    def _evict(self) -> int:
        """Bring the entries within the limit, and return their total size."""
        entries = self.entries()
        total = sum(entry.nbytes for entry in entries)
        # Making room to spare keeps a full cache from being measured at every write.
        goal = self.limit if total <= self.limit else self.limit * 7 // 8
        for entry in entries[:-1]:
            if total > goal and _remove(entry.path):
                total -= entry.nbytes
        return total

    def _remove_leftovers(self) -> None:
        """A builder that was killed leaves its files behind, but no longer holds its lock."""
        for path in [*self.folder.glob("*.partial"), *self.folder.glob("*.lock")]:
            with suppress(OSError), self._lock(path.name.partition(".")[0], timeout=0):
                # A lock's own file goes as it is released.
                if path.suffix == ".partial":
                    _remove(path)


_shared = functools.cache(DiskCache)


def _checksum(key: str, length: int, header: bytes) -> bytes:
    return hashlib.sha256(f"{key} {length} ".encode() + header).digest()


def _write(path: Path, key: str, write: Writer) -> int:
    with path.open("x+b") as file:
        header = write(file)
        length = file.seek(0, os.SEEK_END)
        file.write(header + _TRAILER.pack(length, len(header), _checksum(key, length, header)))
        file.flush()
        if length:
            # No checksum would notice a payload that a power cut had left unwritten.
            settle_file(file.fileno(), length)
        return file.tell()


def _read(path: Path, key: str) -> tuple[bytes, Bytes] | None:
    with path.open("rb") as file:
        body = file.seek(0, os.SEEK_END) - _TRAILER.size
        if body < 0:
            return None
        file.seek(body)
        length, header_length, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
        if length + header_length != body:
            return None
        file.seek(length)
        header = file.read(header_length)
        if checksum != _checksum(key, length, header):
            return None
        return header, map_file(file.fileno(), length)


def _remove(path: Path) -> bool:
    """Windows removes no file that some process has open or mapped."""
    with suppress(OSError):
        path.unlink(missing_ok=True)
        return True
    return False


def _build_in_memory(write: Writer) -> tuple[bytes, Bytes]:
    file = io.BytesIO()
    header = write(file)
    aligned = map_anonymous(file.seek(0, os.SEEK_END))
    aligned[:] = file.getbuffer()
    return header, np.frombuffer(aligned.toreadonly(), np.uint8)
