"""Files that appear whole or not at all, whatever stops their writer."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilework.errors import FileError, NotFoundError

# The ending of a hidden file that is still being written, and of its lock.
PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place and the permissions of `path` once it is on the disk."""
    target = Path(os.path.realpath(path))
    try:
        if not target.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "Its folder does not exist")
        if target.exists() and not target.is_file():
            raise OSError(0, "It is not an ordinary file")
        with staging(target.parent, target.name) as partial:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        raise unwritable(path, error) from error


@contextmanager
def staging(folder: Path, name: str) -> Iterator[Path]:
    """A hidden path in `folder`, for the file or folder that is to become `name`.

    Whatever is there at the end is removed. What a killed writer left, the next one removes.
    """
    import filelock

    stem = f".{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
    lock = folder / f"{stem}{PARTIAL}"
    with ExitStack() as cleanup:
        was_used = os.path.lexists(lock)
        try:
            cleanup.enter_context(filelock.FileLock(lock, timeout=0))
        except OSError:
            # Another writer is alive, or the disk has no locks. No one removes a name like this.
            stem = ""
        else:
            cleanup.callback(_remove, lock)
            for leftover in folder.glob(f"{stem}.*{PARTIAL}") if was_used else ():
                _remove(leftover)
        partial = folder / f"{stem}.{os.urandom(8).hex()}{PARTIAL}"
        cleanup.callback(_remove, partial)
        yield partial


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def unwritable(path: Path, error: OSError) -> NotFoundError | FileError:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else FileError
    remedy = "Free some space, or use another disk"
    remedy = remedy if is_full(error) else "Name a place you may write to"
    return kind(f"Cannot write {path}: {error.strerror}. {remedy}.")


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
