"""Lines of training data, read as people save them and checked one by one."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec

from tilework.errors import ArgumentError, FormatError
from tilework.formats.json_lines import parse_line, read_lines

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
        return read_lines(Path(os.path.expanduser(data)))
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        raise ArgumentError(
            f"The data is a {type(data).__name__}. Give a file's path, or a list of dictionaries."
        )
    return enumerate(data, 1)


def parse_record(line: object) -> Record:
    try:
        record = msgspec.convert(parse_line(line) if isinstance(line, str) else line, Record)
    except (msgspec.ValidationError, RecursionError) as error:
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
