"""Lines of training data, read as people save them and checked one by one."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec

from tilework.errors import ArgumentError, FormatError, NotFoundError

# A file of JSON lines, or the objects that its lines would hold.
Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

# A role that is misspelled would take a reply out of the loss.
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_FORMS = (
    'Write each line as {"text": "..."}, or as {"messages": [{"role": "user", "content": "..."}, '
    '{"role": "assistant", "content": "..."}]}.'
)


class _Turn(msgspec.Struct):
    role: str
    content: str | list[Any] | None = None
    tool_calls: list[Any] | None = None
    weight: Literal[0, 1] | None = None


class Record(msgspec.Struct):
    """A conversation, or else a text. Other fields are ignored."""

    messages: list[dict[str, Any]] | None = None
    text: str | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def numbered_lines(data: Data) -> Iterator[tuple[int, object]]:
    """Each line that is not blank, not yet parsed, with the number that an editor shows."""
    if isinstance(data, str | os.PathLike):
        text = _read(Path(data).expanduser())
        if text.lstrip().startswith("["):
            raise FormatError(f"{data} is a JSON list. Write its objects alone, one on each line.")
        # Unlike `splitlines`, this leaves the separators that a JSON string may hold.
        lines = io.StringIO(text, newline=None)
        # Files that were joined have a byte order mark each.
        bare = (line.lstrip("\ufeff").strip() for line in lines)
        return ((number, line) for number, line in enumerate(bare, 1) if line)
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        raise ArgumentError(
            f"The data is a {type(data).__name__}. Give a file's path, or a list of dictionaries."
        )
    return enumerate(data, 1)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        number = len(io.StringIO(f"{before}.", newline=None).readlines())
        raise FormatError(
            f"{path}, line {number}: It is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from error


def parse_record(line: object) -> Record:
    try:
        record = msgspec.convert(json.loads(line) if isinstance(line, str) else line, Record)
    except json.JSONDecodeError as error:
        raise FormatError(
            f"It is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}. "
            "Write one whole object on each line."
        ) from error
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise FormatError(f"{error}. {_FORMS}") from error
    if not record.messages and not (record.text or "").strip():
        raise FormatError(f"It has neither messages nor a text. {_FORMS}")
    for number, message in enumerate(record.messages or (), 1):
        _check_message(message, number)
    return record


def _check_message(message: dict[str, Any], number: int) -> None:
    try:
        turn = msgspec.convert(message, _Turn)
    except msgspec.ValidationError as error:
        raise FormatError(f"Message {number} is wrong: {error}. {_FORMS}") from error
    if turn.role not in _ROLES:
        raise FormatError(
            f"Message {number} has the role {turn.role!r}. Use one of {', '.join(_ROLES)}."
        )
    if turn.content is None and not turn.tool_calls:
        raise FormatError(f"Message {number} has no content. {_FORMS}")
