"""The small files of a checkpoint, read as editors on any system save them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from tilework.errors import FormatError, NotFoundError, UnsupportedError

T = TypeVar("T")

REPAIR = "Download or copy the file again."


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
        settings = json.loads(text)
    # Also a number of too many digits, or lists that are nested too deeply.
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{path} is not valid JSON: {error}. Correct it, or copy it again."
        ) from error
    return checked(settings, schema, path)


def checked(settings: object, schema: type[T], path: Path) -> T:
    try:
        return msgspec.convert(settings, schema, str_keys=True)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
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


def is_present(path: Path) -> bool:
    """Whether a model has this file. A pipe or a device in its place could be read for ever."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise unreadable(path, OSError(0, "It is not an ordinary file"))
    return os.path.exists(path)


def unreadable(path: Path, error: OSError) -> NotFoundError:
    return NotFoundError(f"Cannot read {path}: {error.strerror}. {REPAIR}")
