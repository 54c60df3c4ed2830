"""The small files of a checkpoint, read as editors on any system save them."""

import json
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


def unreadable(path: Path, error: OSError) -> NotFoundError:
    return NotFoundError(f"Cannot read {path}: {error.strerror}. {REPAIR}")
