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
def _digest(path: str, size: int, *times: int) -> str:
    def read() -> bytes:
        with ThreadPoolExecutor(_MOST_THREADS) as threads:
            pieces = threads.map(functools.partial(_piece, path), range(0, size, _PIECE))
            return hashlib.sha256(b"".join(pieces)).digest()

    return DiskCache.instance().remember(DiskCache.key("digest", path, size, times), read).hex()


def _piece(path: str, start: int) -> bytes:
    # In small reads, which stay in the processor's cache and leave the allocator nothing to keep.
    total, step = hashlib.sha256(), _PIECE // 128
    with open(path, "rb") as file:
        file.seek(start)
        for _ in range(_PIECE // step):
            total.update(file.read(step))
    return total.digest()
