"""The small files of a checkpoint, read as editors on any system save them."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from tilework.errors import FileError, FormatError, NotFoundError, UnsupportedError

T = TypeVar("T")

REPAIR = "Download or copy the file again."
# The ending of a file that is still being written.
PARTIAL = ".partial"


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not text: {error}. {REPAIR}") from error


def parse_json(text: str, schema: type[T], path: Path) -> T:
    """Parse the text of the file at `path`, and check it against `schema`."""
    try:
        # Python writes NaN and Infinity into JSON files, and only its own parser reads them.
        return checked(json.loads(text), schema, path)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path} is not valid JSON: {error}. {REPAIR}") from error


def checked(settings: object, schema: type[T], path: Path) -> T:
    try:
        return msgspec.convert(settings, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} has a wrong setting: {error}. Correct it.") from error


def refuse_settings(
    settings: Mapping[str, object], neutral: Mapping[str, object], where: object
) -> None:
    """`neutral` has each setting that is not implemented, with the value that does nothing."""
    for name, value in neutral.items():
        if settings.get(name) not in (None, value):
            raise UnsupportedError(
                f"{where} sets {name} to {settings[name]!r}, which is not supported and would "
                "change the results. Choose a checkpoint without it."
            )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place and the permissions of `path` once it is on the disk."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{os.urandom(8).hex()}{PARTIAL}"
    try:
        if target.exists() and not target.is_file():
            raise OSError(0, "It is not an ordinary file")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


def unreadable(path: Path, error: OSError) -> NotFoundError:
    return NotFoundError(f"Cannot read {path}: {error.strerror}. {REPAIR}")


def unwritable(path: Path, error: OSError) -> NotFoundError | FileError:
    kind = NotFoundError if isinstance(error, FileNotFoundError) else FileError
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space, or use another disk" if is_full else "Name a place you may write to"
    return kind(f"Cannot write {path}: {error.strerror}. {remedy}.")
