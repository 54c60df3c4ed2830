"""The memory that the operating system gives this process: how much, and in which pages."""

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

HUGE_PAGE = 2 << 20
# Below this, rounding up to whole huge pages would waste more than a quarter of the memory.
_HUGE_PAGES_FROM = 4 * HUGE_PAGE
# Windows has no `fork`, and would reserve room for both the pages and their copies.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes that this process may use: the machine's, or its container's limit if lower."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for file in _limit_files(root):
        # A group without a limit has no such file, or "max" in it.
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """The memory limits of this process's control groups (v1 and v2) and of those above them."""
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    yield root / "sys/fs/cgroup" / level / "memory.max"
                elif "memory" in controllers.split(","):
                    yield root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes"


def map_anonymous(nbytes: int) -> memoryview:
    """Fresh pages, which cost nothing until they are touched and which `fork` does not share."""
    if nbytes < _HUGE_PAGES_FROM:
        return memoryview(mmap.mmap(-1, max(nbytes, 1), access=_PRIVATE))[:nbytes]
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, access=_PRIVATE)
    _ask_for_huge_pages(mapping)
    start = -np.frombuffer(mapping, np.uint8).ctypes.data % HUGE_PAGE
    return memoryview(mapping)[start : start + nbytes]


def map_file(descriptor: int, nbytes: int) -> Bytes:
    """The start of an open file, read-only. It stays valid if the file is closed or removed."""
    if nbytes == 0:
        return np.frombuffer(b"", np.uint8)
    mapping = mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_READ)
    if nbytes >= _HUGE_PAGES_FROM:
        _ask_for_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def settle_file(descriptor: int, nbytes: int) -> None:
    """Get a file that was just written onto the disk, and ready it for `map_file`."""
    os.fsync(descriptor)
    if sys.platform == "linux" and nbytes >= _HUGE_PAGES_FROM:
        # Writing leaves it cached in small pages. Read back, it comes in huge ones.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if sys.platform == "linux":
        # A kernel built without transparent huge pages refuses the advice.
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
