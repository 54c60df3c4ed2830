"""Knowing a large file by its contents, so that what is cached for it also serves its copies."""

import functools
import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilework.errors import FormatError
from tilework.formats.text_files import unreadable
from tilework.runtime import DiskCache

# Pieces are hashed apart, so that threads can share the work.
_PIECE = 8 << 20
_MOST_THREADS = 8
# Small reads stay in the processor's cache, and leave the allocator nothing to keep.
_STEP = 1 << 16
_SAMPLES, _SAMPLE = 1024, 4096


def file_digest(path: Path) -> str:
    """The file is read only if neither this process nor the cache has seen it as it now is."""
    try:
        status = path.stat()
        # A program can set the time of the last write back, but not that of the last change.
        return _digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise unreadable(path, error) from error


def check_unchanged(before: object, now: object) -> None:
    """An entry built from new weights under the old ones' digest would serve all their copies."""
    if now != before:
        raise FormatError("The model's weights changed while they were read. Load it again.")


@functools.lru_cache(maxsize=1024)
def _digest(path: str, size: int, written: int, changed: int) -> str:
    cache = DiskCache.instance()

    def find() -> bytes:
        # Unpacking an image gives a file a new time of change, and may round the time of its last
        # write. A cache that cannot learn those knows the file by the rest, and by a sample.
        sample = _hash(path, range(0, size, max(size // _SAMPLES, _STEP)), _SAMPLE)
        key = DiskCache.key("shipped digest", path, size, written // 10**9, sample)
        if not cache.is_writable and (digest := cache.get(key)):
            return digest
        with ThreadPoolExecutor(_MOST_THREADS) as threads:
            pieces = (range(start, start + _PIECE, _STEP) for start in range(0, size, _PIECE))
            digests = threads.map(lambda piece: _hash(path, piece, _STEP), pieces)
            digest = hashlib.sha256(b"".join(digests)).digest()
        cache.put(key, digest)
        return digest

    return cache.remember(DiskCache.key("digest", path, size, written, changed), find).hex()


def _hash(path: str, offsets: range, length: int) -> bytes:
    total = hashlib.sha256()
    with open(path, "rb") as file:
        for offset in offsets:
            file.seek(offset)
            total.update(file.read(length))
    return total.digest()
