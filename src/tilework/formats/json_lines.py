"""Files of JSON lines, read a line at a time as editors on any system save them."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path

from tilework.errors import FormatError, NotFoundError

# Stands for bytes that are not text, so that they spoil only their own line. No text decodes to it.
_NOT_TEXT = "\udcff"
codecs.register_error("tilework.mark", lambda error: (_NOT_TEXT, error.end))  # type: ignore[attr-defined]


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, not yet parsed, with the number that an editor shows."""
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "tilework.mark")
            for number, line in enumerate(text, 1):
                # Files that were joined have a byte order mark each.
                if bare := line.lstrip("\ufeff").strip():
                    yield number, bare
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def parse_line(line: str) -> object:
    if _NOT_TEXT in line:
        raise FormatError("It is not UTF-8 text. Save it as UTF-8.")
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise FormatError(
            f"It is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}. "
            "Write one whole object on each line."
        ) from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"It cannot be read as JSON: {error}.") from error
