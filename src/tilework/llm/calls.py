"""Finding tool calls in a reply as its text arrives."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tilework.llm.pieces import first_possible
from tilework.llm.tools import CallFormat, Toolbox, ToolCall

_STRUCTURE = re.compile(r'[][{}"\\]')


class _Written(msgspec.Struct):
    """Models mix the formats' keys up, and some write the arguments as a string of JSON."""

    name: str
    arguments: dict[str, Any] | str | None = None
    parameters: dict[str, Any] | str | None = None


class _Brackets:
    """Tells when a JSON object or list has closed, looking at each of its characters once."""

    def __init__(self) -> None:
        self._depth, self._is_in_string = 0, False
        # Counted from the start of the next text.
        self._escaped = -1

    def close_in(self, text: str) -> bool:
        for mark in _STRUCTURE.finditer(text):
            if mark.start() == self._escaped:
                continue
            if mark[0] == '"':
                self._is_in_string = not self._is_in_string
            elif mark[0] == "\\":
                self._escaped = mark.end()
            elif not self._is_in_string:
                self._depth += 1 if mark[0] in "{[" else -1
                if not self._depth:
                    return True
        self._escaped -= len(text)
        return False


class CallParser:
    """Splits a reply into text and calls, in the same way however it is cut into pieces.

    What is not a whole call of a known tool stays text. The reply is done when anything but a call
    follows one, since a model that goes on makes the results up.
    """

    def __init__(self, format: CallFormat, toolbox: Toolbox) -> None:
        self._format = format
        self._names = {tool.name for tool in toolbox.callable}
        self._is_parallel = toolbox.is_parallel
        self._held = ""
        # Those of a call that is being written, and its pieces since the held text.
        self._open: _Brackets | None = None
        self._pieces: list[str] = []
        self._is_at_start, self._is_after_call = True, False
        self.has_called = self.is_done = False

    def push(self, piece: str, *, last: bool = False) -> Iterator[str | ToolCall]:
        self._pieces.append(piece)
        if self._open is not None and not last and not self._open.close_in(piece):
            return
        self._held, self._pieces, self._open = self._held + "".join(self._pieces), [], None
        while not self.is_done and self._pass_closer():
            start, is_opened = self._find_opener()
            if text := self._held[:start].rstrip() if is_opened or not last else self._held:
                yield self._take(len(text))
            if not is_opened:
                return
            after = start - len(text) + len(self._format.opener)
            body = self._held[after:].lstrip()
            try:
                length = json.JSONDecoder().raw_decode(body)[1]
            except (ValueError, RecursionError):
                brackets = _Brackets()
                if not last and body[:1] in "{[" and not brackets.close_in(body):
                    self._open = brackets if body else None
                    return
                length = 0
            if calls := self._calls(body[:length]):
                self._held, self._is_after_call, self.has_called = body[length:], True, True
                self.is_done = not self._is_parallel
                yield from calls[: 1 if self.is_done else None]
            else:
                yield self._take(after)

    def _take(self, length: int) -> str:
        text, self._held, self._is_at_start = self._held[:length], self._held[length:], False
        return text

    def _pass_closer(self) -> bool:
        """After a call, go to the next one. False if there is none, or none yet."""
        if self._is_after_call:
            opener, closer, held = self._format.opener, self._format.closer, self._held.lstrip()
            rest = held.removeprefix(closer).lstrip()
            if not rest.startswith(opener):
                self.is_done = not (closer.startswith(held) or opener.startswith(rest))
                return False
            self._held, self._is_after_call = rest, False
        return True

    def _find_opener(self) -> tuple[int, bool]:
        """Where a call starts, or else where one still could, and which of the two it is."""
        opener, held = self._format.opener, self._held
        if not opener:
            is_opened = self._is_at_start and held.lstrip().startswith("{")
            return 0 if is_opened else len(held), is_opened
        if (start := held.find(opener)) >= 0:
            return start, True
        return first_possible([opener], held), False

    def _calls(self, text: str) -> list[ToolCall]:
        try:
            found = msgspec.json.decode(text.encode(), type=_Written | list[_Written])
            written = found if isinstance(found, list) else [found]
            calls = [ToolCall(f"call_{os.urandom(12).hex()}", x.name, _given(x)) for x in written]
        except (msgspec.DecodeError, RecursionError):
            return []
        return calls if all(call.name in self._names for call in calls) else []


def _given(call: _Written) -> dict[str, Any]:
    given = call.arguments or call.parameters or {}
    return msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
