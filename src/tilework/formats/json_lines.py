"""Files of JSON lines, read a line at a time as editors on any system save them."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tilework.errors import FormatError, NotFoundError

_LIST_OF_OBJECTS = re.compile(r"\[\s*(\{|$)")
# Stands for bytes that are not text, so that they spoil only their own line. No text decodes to it.
_NOT_TEXT = "\udcff"
codecs.register_error("tilework.mark", lambda error: (_NOT_TEXT, error.end))


def as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32 with any line endings, whatever the locale."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "tilework.mark")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, not yet parsed, with the number that an editor shows."""
    try:
        with path.open("rb") as file, as_text(file) as text:
            # Files that were joined have a byte order mark each.
            bare = (line.lstrip("\ufeff").strip() for line in text)
            numbered = ((number, line) for number, line in enumerate(bare, 1) if line)
            for number, line in itertools.islice(numbered, 1):
                if _LIST_OF_OBJECTS.match(line):
                    raise FormatError(
                        f"{path} is a JSON list. Write its objects alone, one on each line."
                    )
                yield number, line
            yield from numbered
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
